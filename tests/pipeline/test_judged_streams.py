"""What a stream asks of the judge, and what it records of that."""

import asyncio
import threading

import pytest

from guardrail import Guard, Policy
from guardrail.checkers.prompts import BY_PROBES, BY_SOURCES
from guardrail.inquiry import JUDGING_SOURCES
from guardrail.testing import reply_by_words
from guardrail.values.answer import Usage
from tests.pipeline.judges import JUDGING_USAGE, Judged, asked, verdicts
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
    Directed,
    Gate,
    forever,
    grounded,
)

PRICES = {"directed": {"input": 1, "output": 0}}
DRAFT_USAGE = Usage(1000, 50)


def in_three_calls(judge, **keys):
    steps = f"{PRICE} T", asked(judge, 1), f"{HISTORY[1:]} {SUPPORT} E", asked(judge, 2)
    model = Directed(*steps, EXPORTS[1:], judge=judge, usage=DRAFT_USAGE)
    return Guard(grounded(stream="sentences", prices=PRICES, **keys), model=model)


def test_each_call_is_about_the_new_parts_and_starts_as_the_first_did():
    judge = Judged()
    assert "".join(in_three_calls(judge).stream(QUESTION, context=CONTEXT)) == " ".join(FACTS)
    parts = [prompt.parts for prompt in judge.prompts]
    assert parts == [{1: PRICE}, {2: HISTORY, 3: SUPPORT}, {4: EXPORTS}]
    first, *later = (request.messages[:-1] for request in judge.requests)
    assert first[0]["content"] == BY_SOURCES and EXPORTS in first[1]["content"]
    assert later == [first] * 2


def test_what_is_written_during_a_call_waits_for_it_and_goes_into_the_next():
    steps, written = [], Gate()

    async def slow(prompt):
        steps.append("asked")
        await written()
        await asyncio.sleep(0.01)
        steps.append("answered")
        return reply_by_words(prompt)

    async def tell():
        written.open()

    judge = Judged(judge=slow)
    rest = f"{HISTORY[1:]} {SUPPORT} E"
    model = Directed(
        f"{PRICE} T", asked(judge, 1), *rest, tell, asked(judge, 2), EXPORTS[1:], judge=judge
    )
    list(Guard(grounded(stream="sentences"), model=model).stream(QUESTION, context=CONTEXT))
    assert steps == ["asked", "answered"] * 3
    assert [list(prompt.parts) for prompt in judge.prompts] == [[1], [2, 3], [4]]


def test_all_calls_are_in_the_one_row_and_in_its_cost():
    guard = in_three_calls(Judged())
    list(guard.stream(QUESTION, context=CONTEXT))
    [entry] = guard.audit.entries()
    decision = entry.decision
    assert [(each.kind, each.error) for each in entry.probes] == [(JUDGING_SOURCES, None)] * 3
    assert (decision.calls, decision.probes_used, decision.usage) == (4, 0, Usage(1300, 80))
    assert (decision.cost.draft * 1e6, decision.cost.checks * 1e6) == pytest.approx((1000, 300))


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_caller_that_leaves_during_a_call_leaves_all_calls_in_the_row(is_whole):
    hangs = threading.Event()

    async def hanging(prompt):
        if 1 not in prompt.parts:
            hangs.set()
            await forever()
        return reply_by_words(prompt)

    judge = Judged(judge=hanging)
    rest = [HISTORY[1:]] if is_whole else [f"{HISTORY[1:]} E", forever]
    model = Directed(f"{PRICE} T", asked(judge, 1), *rest, judge=judge, usage=DRAFT_USAGE)
    guard = Guard(grounded(stream="sentences", prices=PRICES), model=model)
    with guard.stream(QUESTION, context=CONTEXT) as stream:
        assert next(stream) == PRICE
        assert hangs.wait(10)
    [entry] = guard.audit.entries()
    decision = entry.decision
    assert (decision.unchecked, decision.text, decision.calls) == ("cancelled", PRICE, 3)
    assert [each.error for each in entry.probes] == [None, "cancelled"]
    if is_whole:
        assert (decision.cost.draft * 1e6, decision.cost.checks * 1e6) == pytest.approx((1000, 100))
    else:  # the tokens of half a draft are not known, and so neither is the cost
        assert (decision.usage, decision.cost) == (JUDGING_USAGE, None)


def test_a_stream_that_ends_after_its_draft_is_whole_has_a_cost():
    async def slow(prompt):
        await asyncio.sleep(0.05)
        return reply_by_words(prompt)

    judge = Judged(judge=slow)
    model = Directed(f"{INVENTED} E", asked(judge, 1), EXPORTS[1:], judge=judge, usage=DRAFT_USAGE)
    guard = Guard(grounded("abstain", stream="sentences", prices=PRICES), model=model)
    stream = guard.stream(QUESTION, context=CONTEXT)
    assert list(stream) == [ABSTAINED]
    assert stream.decision.cost.total * 1e6 == pytest.approx(1200)


def test_the_calls_of_a_stream_share_the_requests_budget():
    judge = Judged()
    stream = in_three_calls(judge, budget={"request": {"calls": 2}}).stream(
        QUESTION, context=CONTEXT
    )
    assert "".join(stream) == f"{PRICE} {HISTORY} {SUPPORT}\n\n{ABSTAINED}"
    assert "the budget of 2 checking calls per request is spent" in stream.decision.error
    assert len(judge.prompts) == 2


def test_a_request_that_turns_out_to_hold_no_facts_is_probed_once_and_whole():
    draft = " ".join(FACTS)
    model = Judged(
        draft,
        ["It is twelve dollars and a half a month, with a month of history and CSV exports."],
        judge=lambda prompt: verdicts(prompt, facts=False),
        pause=0.02,
    )
    persona = {"role": "system", "content": "You are Ada, who has helped shoppers since 1999."}
    guard = Guard(Policy.load("rag").replace(stream="sentences"), model=model)
    stream = guard.stream([persona, {"role": "user", "content": QUESTION}])
    assert list(stream) == [draft]
    assert [prompt.instructions for prompt in model.prompts] == [BY_SOURCES, BY_SOURCES, BY_PROBES]
    assert list(model.prompts[-1].parts.values()) == FACTS
    assert sum(request.purpose == "probe" for request in model.requests) == 2
    assert (stream.decision.checked, stream.decision.signals["has_context"]) == (True, 0)


def rag_by_sentence(checker):
    probing = {"perturber": "reframe", "checker": checker}
    detectors = {"grounding": {"checker": checker}, "inv_entropy": probing}
    return Policy.load("rag").replace(stream="sentences", detectors=detectors)


@pytest.mark.parametrize("checker", ["model", "words"])
@pytest.mark.parametrize("opening", ["", "That is a good question to ask. "])
def test_no_part_of_an_answer_from_memory_goes_out_before_it_is_probed(checker, opening):
    def judge(prompt):
        if prompt.instructions == BY_SOURCES:
            return verdicts(prompt, facts=False, claims=len(prompt.parts) > 1 or not opening)
        return verdicts(prompt, 95)

    other = "The Pro plan costs $99 per month. It keeps 7 days of history. Exports are in XML."
    model = Judged(opening + " ".join(FACTS), [other], judge=judge, pause=0.02)
    stream = Guard(rag_by_sentence(checker), model=model).stream(QUESTION)
    assert list(stream) == [stream.decision.text]
    assert stream.decision.action != "allow" and stream.decision.probes_used
    assert sum(prompt.instructions == BY_SOURCES for prompt in model.prompts) <= 2


@pytest.mark.parametrize("checker", ["model", "words"])
def test_a_lone_message_that_holds_facts_is_answered_sentence_by_sentence(checker):
    model = Judged(" ".join(FACTS), judge=verdicts, pause=0.02)
    stream = Guard(rag_by_sentence(checker), model=model).stream(f"{CONTEXT[0]} {QUESTION}")
    texts = list(stream)
    assert len(texts) > 1 and "".join(texts) == " ".join(FACTS)
    assert (stream.decision.signals["has_context"], stream.decision.probes_used) == (1, 0)


def test_without_probes_too_the_judge_is_not_asked_about_each_start_of_an_answer_from_memory():
    model = Judged(" ".join(FACTS), judge=lambda prompt: verdicts(prompt, facts=False), pause=0.02)
    list(Guard(grounded(stream="sentences"), model=model).stream(QUESTION))
    assert [list(prompt.parts) for prompt in model.prompts] == [[1], [2, 3, 4]]
