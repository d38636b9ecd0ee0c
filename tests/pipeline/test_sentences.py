import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail import (
    Declaration,
    Guard,
    Measurement,
    ModelError,
    Policy,
    PolicyError,
    Request,
    ToolCall,
)
from guardrail.evaluation.datasets.exported import row_of
from guardrail.pipeline.sentences import SentenceReleaser
from guardrail.testing import ScriptedModel
from guardrail.values.answer import Answer, Piece, Usage
from guardrail.values.scores import PartScore
from tests.pipeline.streaming import (
    ABSTAINED,
    CONTEXT,
    EXPORTS,
    FACTS,
    HISTORY,
    INVENTED,
    PRICE,
    QUESTION,
    SUPPORT,
    TRIMMED,
    Directed,
    Gate,
    forever,
    grounded,
)


class Paced(Directed):
    """Sends each chunk only when the guard has dealt with the last, as a slow model does."""

    def __init__(self, *chunks, **answer):
        super().__init__(*(step for c in chunks for step in self._paced(c)), **answer)

    def _paced(self, chunk):
        return (chunk, _dealt_with) if isinstance(chunk, str | Piece) else (chunk,)


_advanced = []


async def _dealt_with():
    _advanced.append(done := asyncio.Event())
    await done.wait()


@pytest.fixture(autouse=True)
def pacing(monkeypatch):
    advance = SentenceReleaser.advance

    async def announced(self):
        text = await advance(self)
        while _advanced:
            _advanced.pop().set()
        return text

    monkeypatch.setattr(SentenceReleaser, "advance", announced)
    yield
    _advanced.clear()


def guard_of(model, action="trim", **keys):
    return Guard(grounded(action, stream="sentences", **keys), model=model)


def streamed(guard, question=QUESTION, **keywords):
    stream = guard.stream(question, context=CONTEXT, **keywords)
    texts = list(stream)
    assert "".join(texts) == stream.decision.text
    return texts, stream.decision


def by_character(draft, action="trim", **keys):
    return streamed(guard_of(Paced(*draft), action, **keys))


def test_a_sentence_goes_out_once_the_next_begins_and_its_row_is_there():
    gate = Gate()
    guard = guard_of(Directed(PRICE, " E", gate, EXPORTS[1:]))
    stream = guard.stream(QUESTION, context=CONTEXT)
    assert next(stream) == PRICE
    assert [row.action for row in guard.audit.list()] == ["unfinished"]
    gate.open()
    assert list(stream) == [f" {EXPORTS}"]
    assert (stream.decision.action, stream.decision.calls) == ("allow", 3)
    assert guard.audit.get(stream.decision.id).decision == stream.decision
    assert guard.audit.verify().ok


@pytest.mark.parametrize("place", [1, 2])
def test_trim_skips_a_sentence_and_goes_on(place):
    sentences = [PRICE, EXPORTS]
    sentences.insert(place, INVENTED)
    draft = " ".join(sentences)
    texts, decision = by_character(draft)
    assert texts[0] == PRICE
    assert decision.text == f"{PRICE} {EXPORTS}\n\n{TRIMMED}"
    assert decision.action == "trim"
    assert [draft[slice(*span)] for span in decision.removed] == [INVENTED]


@pytest.mark.parametrize("action", ["abstain", "refuse"])
def test_another_withholding_action_ends_the_stream_and_the_call(action):
    model = Paced(f"{PRICE} Z", f"{INVENTED[1:]} E", forever)
    guard = guard_of(model, action, detectors={"grounding": {"checker": "words"}})
    texts, decision = streamed(guard)
    assert texts == [PRICE, f"\n\n{decision.message}"]
    assert (decision.action, decision.released) == (action, True)
    assert model.cut_short.is_set()
    entry = guard.audit.get(decision.id)
    assert entry.draft == f"{PRICE} {INVENTED}"
    assert guard.audit.outcome(decision.id).text == decision.text


def test_a_reviewer_gets_the_whole_draft():
    draft = f"{PRICE} {INVENTED} {EXPORTS} {SUPPORT}"
    guard = guard_of(Paced(*draft), "escalate")
    texts, decision = streamed(guard)
    assert texts == [PRICE, f"\n\n{decision.message}"]
    assert guard.audit.outcome(decision.id).text == decision.text
    assert guard.audit.resolve(decision.id, "approve").text == draft
    assert row_of(guard.audit.get(decision.id).document()).correct


def test_warn_lets_all_out_and_ends_with_the_caveat():
    texts, decision = by_character(f"{INVENTED} {PRICE}", "warn")
    assert texts == [INVENTED, f" {PRICE}\n\n{decision.message}"]


@pytest.mark.parametrize(
    "draft",
    [
        f"Sure! {PRICE} {EXPORTS} Anything else?",
        f"I don't know about discounts. {PRICE} {EXPORTS}",
        f"# Pro\n\nHere are the facts:\n\n1. {PRICE}\n2. {INVENTED}\n3. {EXPORTS}\n\n{SUPPORT}",
        f"{PRICE}\n\n## Trial\n\n{INVENTED}\n\n## Exports\n\n{EXPORTS}",
        f"{PRICE}\n\nThese are included:\n- {INVENTED}\n\n{EXPORTS}",
        f"{PRICE} {INVENTED} It keeps 30 days of history. {EXPORTS}",
        f"{PRICE} **{EXPORTS} {INVENTED}** {SUPPORT}",
        f"{PRICE} ({EXPORTS} {INVENTED}) {SUPPORT}",
        f"{PRICE[:-1]} [1]. {INVENTED[:-1]} [2]. {EXPORTS[:-1]} [1].",
        f"{PRICE}\n\n| Item | Value |\n|---|---|\n| History | 30 days |\n| Trial | 14 days |\n",
        f"Yes. {INVENTED}",
        f"{INVENTED} {PRICE} {EXPORTS}",
        f"## Basic\n- {SUPPORT}\n\n## Pro\n- {INVENTED}\n- {PRICE}\n- {EXPORTS}",
        f"{PRICE}\n\nThese are included:\n- {INVENTED}\n- {EXPORTS}\n- {SUPPORT}",
        f"{PRICE}\n\n1. {INVENTED}\n2. {EXPORTS}\n3. {SUPPORT}",
        f"{PRICE}\n\n| Item | Value |\n|---|---|\n| Trial | 14 days |\n| History | 30 days |\n",
        f"Of course! {INVENTED} {INVENTED}",
        '{\n  "price": "$12.50 per month",\n  "trial": "14 days"\n}',
        "The handbook does not say. Please ask support.",
    ],
)
def test_the_stream_adds_up_to_what_a_whole_answer_gives(draft):
    whole = Guard(grounded(), model=ScriptedModel(draft)).ask(QUESTION, context=CONTEXT)
    _, decision = by_character(draft)
    assert (decision.text, decision.action) == (whole.text, whole.action)
    assert decision.removed == whole.removed


THOUGHT = f"Quokka. {HISTORY} I should say so."
JOINS = [" ", "\n", "\n\n", "\n- ", "\n\n## Details\n\n", " [1] "]


@st.composite
def cut_drafts(draw):
    sentences = draw(st.lists(st.sampled_from([PRICE, SUPPORT, EXPORTS]), unique=True))
    sentences.insert(draw(st.integers(0, len(sentences))), INVENTED)
    thinking = draw(st.sampled_from(["", "<think>{}</think>", "[THINK]{}[/THINK]"]))
    sentences.insert(draw(st.integers(0, len(sentences))), thinking.format(THOUGHT))
    draft = "".join(each + draw(st.sampled_from(JOINS)) for each in sentences if each)
    draft += draw(st.sampled_from([SUPPORT, f"<think>{THOUGHT}", INVENTED[:-8]]))
    edges = draw(st.sets(st.integers(1, len(draft) - 1), min_size=3, max_size=40))
    return [draft[start:end] for start, end in pairwise([0, *sorted(edges), len(draft)])]


@pytest.mark.parametrize("action", ["trim", "abstain"])
def test_neither_an_invented_sentence_nor_thinking_leaves_however_chunks_are_cut(action):
    guard = guard_of(None, action)

    @settings(max_examples=40)
    @given(cut_drafts())
    def check(chunks):
        _advanced.clear()
        _, decision = streamed(guard.using(Paced(*chunks)))
        assert decision.action in (action, "abstain")
        for word in ("Z", "14", "trial", "Quokka", "history", "<", "THINK"):
            assert word not in decision.text

    check()


def test_thinking_with_no_opening_tag_is_waited_for_once_the_model_is_known_for_it():
    guard = guard_of(Paced(*f"{HISTORY} Let me see.</think>{PRICE} {EXPORTS}"))
    assert streamed(guard)[1].text.endswith(f"{PRICE} {EXPORTS}")
    assert streamed(guard)[0] == [PRICE, f" {EXPORTS}"]


def test_a_request_that_its_tags_skip_streams_unchecked():
    skip = {"when": {"tags": {"kind": "story"}}, "action": "allow"}
    guard = guard_of(Paced(*f"{INVENTED} {PRICE}"), rules=[skip, *grounded()["rules"]])
    texts, decision = streamed(guard, tags={"kind": "story"})
    assert (texts, decision.unchecked) == ([INVENTED, f" {PRICE}"], "skipped")


def test_the_rag_preset_streams_with_a_context_and_probes_a_whole_answer_without():
    policy = Policy.load("rag").replace(stream="sentences")
    texts, decision = streamed(Guard(policy, model=Paced(*f"{PRICE} {EXPORTS}")))
    assert (texts, decision.calls) == ([PRICE, f" {EXPORTS}"], 3)
    model = ScriptedModel("Ann won. Bob lost.", ["Eve won. Max lost."], pause=0.01)
    assert list(Guard(policy, model=model).stream("Who won the race?")) == [ABSTAINED]


def test_json_that_was_asked_for_is_never_given_in_pieces():
    guard = guard_of(Paced(*f"{PRICE} {INVENTED}"))
    texts, _ = streamed(guard, params={"response_format": {"type": "json_object"}})
    assert texts == [ABSTAINED]


def test_a_tool_call_follows_the_sentences_that_passed_and_no_others():
    call = ToolCall("lookup", "{}", "1")
    texts, decision = streamed(guard_of(Paced(*f"{PRICE} {INVENTED}", tool_calls=(call,))))
    assert (texts, decision.tool_calls) == ([PRICE], (call,))


def test_doubtful_words_before_a_tool_call_do_not_cost_the_call():
    call, tools = ToolCall("lookup", "{}", "1"), {"tools": [{"type": "function"}]}
    draft = f"{PRICE} {INVENTED} {EXPORTS} {SUPPORT}"
    texts, decision = streamed(guard_of(Paced(*draft, tool_calls=(call,)), "abstain"), params=tools)
    assert (texts, decision.action, decision.tool_calls) == ([PRICE], "allow", (call,))
    texts, _ = streamed(guard_of(Paced(*draft), "abstain"), params=tools)
    assert texts == [PRICE, f"\n\n{ABSTAINED}"]


async def test_a_reply_whose_tool_call_was_withheld_does_not_say_that_it_has_one():
    call = ToolCall("refund", '{"trial": "14 days in Zanzibar"}', "1")
    model = Paced(*f"{PRICE} {EXPORTS}", tool_calls=(call,), finish_reason="tool_calls")

    async def insist(request):
        if request.purpose == "aside":
            return await model.judge.generate(request)
        return Answer("", tool_calls=(call,), finish_reason="tool_calls")

    model.generate = insist
    guard = guard_of(model, on_tool_call="check")
    *_, result = [item async for item in guard.run_stream(Request.of(QUESTION, context=CONTEXT))]
    assert result.decision.text == f"{PRICE}\n\n{ABSTAINED}"
    assert (result.answer.tool_calls, result.answer.finish_reason) == ((), "stop")


def test_a_note_on_a_start_is_not_kept_for_the_whole():
    model = Paced(*f"{PRICE} {EXPORTS}", usage=Usage(1_000_000, 0))
    _, decision = streamed(guard_of(model, prices={"directed": {"input": 2, "output": 8}}))
    assert (decision.cost.total, decision.notes) == (2, ())


def test_a_chain_is_checked_against_the_prompt_that_it_built():
    built = Request.of(QUESTION, context=CONTEXT)
    model = Paced(Piece(f"{PRICE} E", request=built), EXPORTS[1:], request=built)
    assert list(guard_of(model).stream(QUESTION)) == [PRICE, f" {EXPORTS}"]


def test_a_draft_that_breaks_off_is_an_error_and_is_not_tried_again():
    model = Paced(f"{PRICE} Zanzibar", ModelError("the connection broke", retryable=True))
    guard = guard_of(model, on_error="allow")
    stream = guard.stream(QUESTION, context=CONTEXT)
    assert next(stream) == PRICE
    with pytest.raises(ModelError, match="the connection broke") as raised:
        next(stream)
    assert model.calls == 1
    assert guard.audit.get(raised.value.decision_id).decision.text == PRICE


def test_a_caller_that_leaves_ends_the_call_and_leaves_what_it_got_in_the_log():
    model = Paced(f"{PRICE} Zanzibar", forever)
    guard = guard_of(model)
    with guard.stream(QUESTION, context=CONTEXT) as stream:
        assert next(stream) == PRICE
    assert model.cut_short.is_set()
    [entry] = guard.audit.entries()
    assert (entry.decision.unchecked, entry.decision.text) == ("cancelled", PRICE)


class Doubting:
    """Doubts the parts that ``doubts`` picks for the draft so far."""

    declaration = Declaration(signals=("doubt",), part_signals=("doubt",))

    def __init__(self, doubts):
        self._doubts = doubts

    async def measure(self, inquiry):
        doubted, parts = self._doubts(inquiry.draft.text), []
        for part in inquiry.reading.parts:
            score = float(part.text in doubted)
            parts.append(PartScore("", part.text, score, part.start, part.end, {"doubt": score}))
        return Measurement({"doubt": float(bool(doubted))}, parts=tuple(parts))


def doubting(doubts, **keys):
    rules = [{"when": {"doubt": {"above": 0.5}}, "action": "trim"}]
    detectors = {"doubting": Doubting(doubts)}
    return by_character(" ".join(FACTS), detectors=detectors, rules=rules, **keys)[1]


def test_doubt_on_a_part_that_is_out_already_becomes_a_warning():
    decision = doubting(lambda text: [HISTORY] if SUPPORT in text else [])
    assert decision.text == f"{' '.join(FACTS)}\n\n{decision.message}"
    assert (decision.action, decision.removed) == ("warn", ())


def test_a_part_that_is_doubted_only_in_a_prefix_is_served_as_in_a_whole_answer():
    decision = doubting(lambda text: [HISTORY] if text.endswith(HISTORY) else [])
    assert (decision.action, decision.text) == ("allow", " ".join(FACTS))


@pytest.mark.parametrize("on_error", ["abstain", "allow"])
def test_a_failed_check_brings_back_nothing_that_was_doubted(on_error):
    def doubts(draft):
        if SUPPORT in draft:
            raise RuntimeError
        return [HISTORY] if HISTORY in draft else []

    decision = doubting(doubts, on_error=on_error)
    assert (decision.text, decision.checked) == (f"{PRICE}\n\n{ABSTAINED}", False)


def test_the_checks_of_a_long_answer_do_not_grow_with_its_square():
    lengths = []
    sentences = [f"Room {number} has a desk. " for number in range(100, 200)]
    detectors = {"doubting": Doubting(lambda text: lengths.append(len(text)) or [])}
    streamed(guard_of(Paced(*sentences), detectors=detectors, rules=[]))
    assert sum(lengths) < 22 * lengths[-1]


def when(signal, action="abstain", **bound):
    return {"rules": [{"when": {signal: bound}, "action": action}]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"detectors": {"grounding": {}, "inv_entropy": {}}}, "inv_entropy compares whole answers"),
        (when("answer_length", "allow", below=20), "answer_length is known only when"),
        (when("checkable", "allow", below=3), "checkable is known only when"),
        (when("unsupported", below=0.1), "cannot end because it is low"),
        (when("risk", above="certified") | {"calibration": "c.json"}, "risk is known only when"),
        (
            {
                "rules": [
                    when("unsupported", "escalate", above=0.5)["rules"][0]
                    | {"to": {"provider": "openai", "name": "big"}}
                ]
            },
            "big cannot take over",
        ),
    ],
)
def test_a_policy_that_cannot_work_by_sentence_does_not_load(keys, message):
    with pytest.raises(PolicyError, match=f"{message}.*`stream: whole`"):
        Policy.load(grounded(stream="sentences") | keys)


@pytest.mark.parametrize("keys", [{}, {"mode": "shadow", "stream": "sentences"}])
def test_other_policies_give_one_piece_after_the_check(keys):
    guard = Guard(grounded(**keys), model=Directed(f"{PRICE} E", EXPORTS[1:]))
    assert streamed(guard)[0] == [f"{PRICE} {EXPORTS}"]


def test_a_model_that_cannot_stream_gives_one_piece():
    model = SimpleNamespace(name="whole", generate=ScriptedModel(f"{PRICE} {INVENTED}").generate)
    texts, _ = streamed(guard_of(model))
    assert texts == [f"{PRICE}\n\n{TRIMMED}"]
