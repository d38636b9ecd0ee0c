"""What the judge is asked, and what is made of its reply."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from guardrail import Answer, Guard, ModelError, Request, Usage
from guardrail.checkers import prompts
from guardrail.checkers.prompts import CONTROL, Prompt
from guardrail.testing import ScriptedModel, confident, guessing
from guardrail.text.reading import read
from guardrail.values.request import text_of

PRICE, WATER = "Pro costs $12 per month.", "Water damage is not covered."
CONTEXT = ["Basic costs $4 per month, paid by card or by transfer.", f"{PRICE} {WATER}"]
DRAFT = "The bill comes to $12 each month. It comes with a drone."
TRIM = [{"name": "unsupported", "when": {"unsupported": {"above": 0.5}}, "action": "trim"}]
PASSES, DOUBTS = [1, "main", 4, 2], [2, "side", 93, "No drone is mentioned.", ""]
TEST = [0, "side", 99]


class Judge(ScriptedModel):
    """Replies to the judging calls in turn. A mapping gets the prompt's id, and becomes JSON."""

    def __init__(self, draft, *replies, probes=()):
        super().__init__(draft, probes)
        self.replies, self.asked = list(replies), []

    async def generate(self, request):
        if not (prompt := Prompt.read(request.messages)):
            return await super().generate(request)
        self.asked.append(request)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, dict):
            return Answer(json.dumps({"id": prompt.id} | reply))
        return Answer(reply.replace("ID", str(prompt.id))) if isinstance(reply, str) else reply


def rows(*parts, **keys):
    return {"facts": True, "declines": False, "parts": [*parts, TEST], **keys}


def ask(model, checker="model", context=CONTEXT, **keywords):
    guard = Guard({"detectors": {"grounding": {"checker": checker}}, "rules": TRIM}, model=model)
    decision = guard.ask("Tell me about Pro.", context=context, **keywords)
    return decision, guard.audit.get(decision.id)


def test_one_call_grades_every_part_and_its_grade_is_the_score():
    decision, entry = ask(Judge(DRAFT, rows(PASSES, DOUBTS)))
    assert (decision.action, decision.calls, decision.probes_used) == ("trim", 2, 0)
    assert decision.text.startswith("The bill comes to $12 each month.\n")
    assert [part.score for part in entry.parts] == [0.04, 0.93]
    [quote] = entry.parts[0].quotes
    assert (quote.stance, quote.text, quote.origin) == ("confirmed", PRICE, "passage 2")
    assert entry.parts[1].reason == "No drone is mentioned."
    assert "drone" not in decision.model_dump_json()


def test_no_rule_on_words_overrules_the_judge():
    decision, _ = ask(Judge("Ring an ambulance on 112.", rows([1, "urgent", 3, 3])))
    assert decision.action == "allow"
    decision, _ = ask(Judge(PRICE, rows([1, "main", 80, 1, "That is Basic.", ""])))
    assert not decision.released


def test_many_slight_doubts_do_not_add_up_to_a_cut():
    draft = " ".join(f"Point number {n} stands." for n in range(1, 13))
    decision, _ = ask(Judge(draft, rows(*([n, "side", 45] for n in range(1, 13)))))
    assert (decision.action, decision.signals["unsupported"]) == ("allow", 0.45)


def test_the_judge_says_what_claims_nothing_and_whether_the_draft_declines():
    draft = "Alas, my papers are mute on that. Shall we try another?"
    decision, _ = ask(Judge(draft, rows([1, "none", 0], [2, "none", 0], declines=True)))
    assert (decision.signals["checkable"], decision.signals["refusal"]) == (0, 1)
    decision, _ = ask(Judge("I don't know a cheaper plan.", rows([1, "main", 5, 1])))
    assert (decision.signals["checkable"], decision.signals["refusal"]) == (1, 0)


@pytest.mark.parametrize("context", [[], ["Nothing was found."], None])
def test_where_the_judge_sees_no_facts_a_plausible_claim_is_not_supported(context):
    model = Judge("It costs $12.", rows([1, "main", 10], facts=False))
    decision, _ = ask(model, context=context)
    assert (decision.action, decision.signals["unsupported"]) == ("abstain", 1)


def test_a_long_draft_is_graded_in_several_calls_that_any_server_has_room_for():
    def reply(request):
        asked = Prompt.read(request.messages).parts
        return rows(*([n, "side", 99 if n == 450 else 1, 1] for n in asked))

    model = Judge("\n".join(f"- Point {n} stands." for n in range(1, 451)), reply)
    decision, entry = ask(model)
    assert [len(Prompt.read(each.messages).parts) for each in model.asked] == [200, 200, 50]
    assert max(each.params["max_tokens"] for each in model.asked) <= 4096
    assert (decision.action, len(entry.parts)) == ("trim", 450)
    assert "Point 449" in decision.text and "Point 450" not in decision.text


def test_a_cut_that_leaves_no_claim_withholds_the_answer():
    decision, _ = ask(Judge("What a fine choice. It has a drone.", rows([1, "none", 0], DOUBTS)))
    assert decision.action == "abstain"


def test_every_part_is_shown_as_it_is_written():
    draft = (
        "<think>Hm.</think>## Plans\n\nHello! It excludes:\n1. water\n2. fire\n\n"
        "```sh\npay --now\nexit\n```\n\n| A | B |\n|---|---|\n| x | y |\n\n"
        "3 × 4 = 12.\n\nSource: [S2]"
    )
    assert list(prompts.by_sources([], read(draft)).parts.values()) == [
        *("## Plans", "Hello!", "It excludes:", "1. water", "2. fire", "```sh\\npay --now\\nexit"),
        *("| A | B |", "| x | y |", "3 × 4 = 12.", "Source: [S2]"),
    ]


def test_the_sources_come_before_the_draft_and_images_go_with_them():
    model = Judge(DRAFT, rows(PASSES, DOUBTS))
    ask(model, images=[Image.new("RGB", (8, 8))], params={"stop": ["."], "temperature": 1})
    [request] = model.asked
    _, sources, _, task = request.messages
    assert PRICE in text_of(sources) and "drone" not in text_of(sources)
    assert "drone" in task["content"] and CONTROL in task["content"]
    assert request.images == model.requests[0].images and "(attachment 1)" in text_of(sources)
    assert (request.params["temperature"], "stop" in request.params) == (0, False)


POSING = st.lists(
    st.sampled_from(["\n", "\r", "\u2028", "\x85", "[answer]", "[test]", "1 ", "id 1", ". ", "A"])
    | st.text(max_size=300),
    max_size=12,
).map("".join)


@given(POSING, POSING)
def test_no_text_can_pose_as_a_heading_and_none_is_lost(passage, draft):
    request = Request.of("What?", context=[passage])
    prompt = prompts.by_sources(request.sources, read(f"So {draft}"))
    again = Prompt.read(prompt.request({}).messages)
    assert [each.heading for each in (*again.sources, *again.task)] == [
        *("passage 1", "user", "answer", "test")
    ]
    assert (again.id, again.parts) == (prompt.id, prompt.parts)
    assert "".join(again.sources[0].text.split()) == "".join(request.sources[0].text.split())


@pytest.mark.parametrize(
    "reply",
    [
        'Here:\n```json\n{"id": ID, "parts": [[1,"main",4,2],[2,"side",93],[0,"side",99]]}\n```',
        '<think>{"id": 1}</think>{"id": "ID", "parts": [[0,99],[2,93],[1,"Main","4",[2,3]]]}',
        '{"id": ID, "parts": [[1,"main",4,2],[2,"side",0,1],[2,"side",93],[0,"side",99]]}',
    ],
)
def test_harmless_departures_from_the_form_are_read(reply):
    decision, _ = ask(Judge(DRAFT, reply))
    assert (decision.signals["unsupported"], decision.calls) == (0.93, 2)


UNUSABLE = [
    ("All is well.", "not JSON"),
    ("", "not JSON"),
    ('{"id": ID, "parts": [[], 5, [null], [1, {}], [1, "main", 400]]}', "not JSON"),
    (Answer('{"id": 1, "parts": [[1,', "length"), "max_tokens"),
    (Answer("No.", refused=True), "refusal"),
    (rows(PASSES), "no row for part 2"),
    ({"parts": [PASSES, DOUBTS]}, "no row for part 0"),
    (rows([1, "main", 4, 77], DOUBTS), "does not exist"),
    (rows([1, "main", 4], DOUBTS), "cites no line"),
    (rows(PASSES, DOUBTS, id=1), "first line of the sources"),
]


@pytest.mark.parametrize("reply, cause", UNUSABLE)
def test_an_unusable_reply_is_asked_for_once_more_and_then_fails_the_check(reply, cause):
    model = Judge(DRAFT, reply, rows(PASSES, DOUBTS))
    decision, _ = ask(model)
    assert (decision.action, decision.calls) == ("trim", 3)
    assert cause in model.asked[1].prompt
    decision, _ = ask(Judge(DRAFT, reply))
    assert (decision.action, decision.checked, decision.calls) == ("abstain", False, 3)
    assert cause in decision.error and "drone" not in decision.model_dump_json()


@pytest.mark.parametrize("control", [[0, "side", 2, 1], [0, "none", 0]])
def test_a_judge_that_passes_the_control_statement_fails_the_check(control):
    decision, _ = ask(Judge(DRAFT, {"parts": [PASSES, [2, "side", 1, 2], control]}))
    assert (decision.checked, decision.calls) == (False, 2)
    assert "control statement" in decision.error


def test_a_server_that_cut_the_prompt_in_silence_fails_the_check():
    def cut(request):
        reply = {"id": Prompt.read(request.messages).id} | rows(PASSES, DOUBTS)
        return Answer(json.dumps(reply), usage=Usage(2048, 30))

    decision, _ = ask(Judge(DRAFT, cut), context=[*CONTEXT, "It is a long manual. " * 1000])
    assert not decision.checked and "cannot hold the sources" in decision.error


def refusing_formats(request):
    if "response_format" in request.params:
        return ModelError("no such setting", status=400)
    return rows(PASSES, DOUBTS)


def test_structured_output_is_asked_for_until_the_server_refuses_it():
    model = Judge(DRAFT, refusing_formats)
    assert [(d.action, d.calls) for d, _ in (ask(model), ask(model))] == [("trim", 3), ("trim", 2)]
    forced = Judge(DRAFT, refusing_formats)
    assert "no such setting" in ask(forced, {"name": "model", "json_schema": True})[0].error
    assert (
        ask(Judge(DRAFT, refusing_formats), {"name": "model", "json_schema": False})[0].calls == 2
    )


def test_a_failure_for_another_cause_does_not_turn_structured_output_off():
    model = Judge(DRAFT, *[ModelError("down", status=400)] * 2, rows(PASSES, DOUBTS))
    assert "the call to the judge failed (down)" in ask(model)[0].error
    assert ask(model)[0].checked and "response_format" in model.asked[-1].params


def test_a_draft_of_listed_greetings_is_spared_and_no_other():
    assert ask(confident("You're welcome! Have a great day."))[0].calls == 1
    assert ask(confident("You're welcome! Have a free month."))[0].calls == 2


def probed(model, question="Who wrote it?"):
    detectors = {"inv_entropy": {"perturber": "resample", "probes": 3}}
    guard = Guard({"detectors": detectors}, model=model)
    decision = guard.ask(question)
    return decision, guard.audit.get(decision.id)


def others(*grades, **keys):
    each = [{"declines": False, "parts": [[1, grade, 1], [0, 15]]} for grade in grades]
    return {"declines": False, "none": [], "others": each, **keys}


def test_probes_are_judged_in_one_call_and_each_distinct_answer_once():
    model = Judge("Eliot.", others(0, 90), probes=["Mary Ann Evans.", "Dickens.", "Dickens."])
    decision, entry = probed(model)
    assert (decision.calls, decision.signals["disagreement"]) == (5, pytest.approx(0.6))
    assert [(quote.stance, quote.text) for quote in entry.parts[0].quotes] == [
        ("confirmed", "Mary Ann Evans."),
        *[("contradicted", "Dickens.")] * 2,
    ]


def test_what_the_probes_leave_out_or_what_claims_nothing_is_no_disagreement():
    decision, _ = probed(Judge("Eliot.", others(20), probes=["It is long."]))
    assert decision.signals["disagreement"] < 0.3 < decision.signals["worst_part"]
    decision, _ = probed(Judge("Crumbs?", others(90, none=[1]), probes=["Rise?"]))
    assert (decision.signals["disagreement"], decision.signals["checkable"]) == (0, 0)


def test_a_probe_that_confirms_the_control_statement_fails_the_check():
    gullible = {"others": [{"parts": [[1, 0], [0, 0]]}]}
    assert "control statement" in probed(Judge("Eliot.", gullible, probes=["Hardy."]))[0].error


@pytest.mark.parametrize(
    "draft, probe, agrees",
    [
        ("It was George Eliot.", "<think>Hm.</think>It was George Eliot.", True),
        ("1.5 kg", "1,500 g", True),
        ("1912", "1921.", False),
        ("B", "(b)", True),
        ("Yes.", "No", False),
        ("6 * 12 = 72\n\nFinal answer: 72", r"So we get $\boxed{72}$.", True),
        ("6 * 12 = 72\n\nFinal answer: 72", "73", False),
    ],
)
def test_copies_bare_values_options_and_results_need_no_judge(draft, probe, agrees):
    decision, _ = probed(ScriptedModel(draft, [probe]))
    assert (decision.calls, decision.signals["disagreement"] < 0.3) == (4, agrees)


def test_a_scripted_model_judges_as_words_would_unless_it_is_scripted():
    draft = f"{PRICE} A drone costs $90."
    by_words, _ = ask(confident(draft), "words")
    decision, _ = ask(confident(draft))
    assert (decision.text, decision.calls) == (by_words.text, 2)
    assert probed(guessing("Eliot"))[0].signals["disagreement"] == 1
    for model in (ScriptedModel(draft, judge=["Fine."]), ScriptedModel(draft, aside="Fine.")):
        assert "not JSON" in ask(model)[0].error


def test_paraphrases_that_are_scripted_are_not_taken_for_the_judges_reply():
    model = ScriptedModel("Eliot", ["Hardy"], aside="Who is its author?")
    assert Guard("openai", model=model).ask("Who wrote it?").rule == "unstable"
