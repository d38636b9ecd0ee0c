"""Labels with spans, releasing the rest of a draft, careful corrections, and several reviewers."""

import json
from dataclasses import replace
from datetime import timedelta

import pytest

from guardrail import InputError, Request
from guardrail.audit import AlreadyResolved, AuditLog
from guardrail.audit.review import queue
from guardrail.testing import confident
from guardrail.values.answer import Answer, ToolCall
from tests.audit.traffic import commit, judged, record, sql
from tests.policies import policy

FACTS = ["Returns are free for 30 days.", "Shipping costs $99.", "Refunds take five days."]
DRAFT = "<think>Hm.</think>" + " ".join(FACTS)
WRONG = (DRAFT.index(FACTS[1]), DRAFT.index(FACTS[1]) + len(FACTS[1]))
PRICE = (DRAFT.index("$99"), DRAFT.index("$99") + 3)
WAITING = {"action": "escalate", "awaits_review": True, "released": False}
CALL = ToolCall("refund", '{"order": 7}', "call-1")


def waiting(log, draft=None, request=None, **changes):
    one = replace(record(**WAITING, **changes), draft=draft or Answer(DRAFT))
    return commit(log, [replace(one, request=request or one.request)])[0]


def trimmed(log, **changes):
    """A spot check of an answer from which `trim` cut the wrong sentence."""
    like = judged(policy(review={"spot_check": 1}), confident(DRAFT))
    text = f"{FACTS[0]} {FACTS[2]}\n\nSomething was left out."
    return commit(log, [record(like, action="trim", removed=(WRONG,), text=text, **changes)])[0]


def test_a_reviewer_marks_a_part_and_releases_the_rest(log):
    one = waiting(log)

    outcome = log.resolve(one, "trim", spans=[PRICE], reviewer="kim")

    assert (outcome.status, outcome.released) == ("trimmed", True)
    assert outcome.text.startswith(f"{FACTS[0]} {FACTS[2]}\n\nPart of this answer was left out")
    (entry,) = log.labelled()
    assert (entry.correct, entry.spans, entry.review.spans) == (False, (PRICE,), (PRICE,))
    assert entry.document()["spans"] == [list(PRICE)]
    with pytest.raises(AlreadyResolved, match="trimmed by kim"):
        log.resolve(one, "approve")
    assert (log.erase(one), log.get(one).spans, log.verify().ok) == (1, (PRICE,), True)


def test_a_verdict_that_is_not_what_was_meant_leaves_the_draft_waiting(log):
    one = waiting(log)

    for verdict, given, problem in [
        ("trim", {}, "needs spans"),
        ("trim", {"spans": [(0, len(DRAFT))]}, "nothing of substance"),
        ("approve", {"spans": [PRICE]}, "marked as wrong"),
        ("correct", {"text": "\r\n".join(FACTS)}, "same as the draft"),
        *(("reject", {"spans": s}, "no stretch") for s in ([(5, 5)], [(-1, 4)], [(0, 999)])),
        *(("reject", {"spans": s}, "pairs of whole") for s in ([3, 4], "34", [(1.0, 2)], 7)),
    ]:
        with pytest.raises(InputError, match=problem):
            log.resolve(one, verdict, **given)

    assert log.outcome(one).status == "pending"


def test_the_latest_label_gives_the_spans(log):
    one = waiting(log)

    log.label(one, False, spans=[[30, 40], [18, 35]])
    assert log.get(one).spans == ((18, 40),)
    log.label(one, False, note="Seen twice.")
    assert log.get(one).spans == ((18, 40),)
    log.label(one, True)
    assert log.get(one).spans is None
    with pytest.raises(InputError, match="still in the answer"):
        log.label(one, True, spans=[PRICE])


def test_spans_in_what_was_cut_outlast_a_second_label_of_wrong(log):
    log.label(one := trimmed(log), False, spans=[PRICE])
    log.label(one, False, note="See the price list.")
    assert (log.get(one).spans, log.get(one).answer_correct) == ((PRICE,), False)


def test_a_users_spans_are_moved_from_what_was_served_to_the_draft(log):
    (whole,), cut = commit(log, [judged(model=confident(DRAFT))]), trimmed(log)

    for one in (whole, cut):
        start = log.outcome(one).text.index("five")
        log.feedback(one, False, spans=[(start, start + 4)])
        assert [DRAFT[slice(*span)] for span in log.get(one).spans] == ["five"]
    with pytest.raises(InputError, match="none of the model's words"):
        log.feedback(cut, False, spans=[(60, 65)])


@pytest.mark.parametrize(
    ("method", "says", "spans", "answer", "draft"),
    [
        ("label", True, None, True, None),
        ("label", False, None, False, False),
        ("label", True, [PRICE], True, False),
        ("label", False, [PRICE], True, False),
        ("label", False, [PRICE, (18, 25)], False, False),
        ("resolve", "approve", [PRICE], True, False),
        ("resolve", "reject", [PRICE], False, False),
        ("resolve", "trim", [PRICE], True, False),
        ("resolve", "trim", [PRICE, (18, 25)], False, False),
    ],
)
def test_a_label_is_about_the_answer_and_reads_the_same_everywhere(
    method, says, spans, answer, draft
):
    log = AuditLog()
    getattr(log, method)(one := trimmed(log), says, spans=spans)

    entry, (listed,), (stats,), (bound,) = log.get(one), log.list(), log.stats(), log.bounds()

    assert {entry.answer_correct, listed.correct, not stats.error.wrong, not bound.wrong} == {
        answer
    }
    assert entry.draft_correct is draft


@pytest.mark.parametrize(("mode", "answer"), [("enforce", True), ("monitor", None)])
def test_feedback_says_nothing_of_an_edit_that_the_user_never_saw(log, mode, answer):
    log.feedback(one := trimmed(log, mode=mode), True)

    assert log.get(one).answer_correct is log.list()[0].correct is answer


def test_a_correction_that_a_program_reads_must_be_json(log):
    request = Request.of("The price?", params={"response_format": {"type": "json_object"}})
    one = waiting(log, Answer('{"price": 99}'), request)

    for broken in ('{"price": 9', '{"price": NaN}', "Nine."):
        with pytest.raises(InputError, match="not JSON"):
            log.resolve(one, "correct", text=broken)

    assert log.resolve(one, "correct", text='{"price": 9}').text == '{"price": 9}'


def test_a_tool_call_is_corrected_as_a_tool_call_or_in_words(log):
    one, other = (waiting(log, Answer("", tool_calls=(CALL,))) for _ in range(2))
    typed = log.get(one).editable

    for broken, problem in ((typed[:-1], "not JSON"), (typed.replace("ref", "f"), "no such call")):
        with pytest.raises(InputError, match=problem):
            log.resolve(one, "correct", text=broken)
    outcome = log.resolve(one, "correct", text=typed.replace("7", "8"))

    assert (outcome.text, outcome.tool_calls) == ("", (replace(CALL, arguments='{"order": 8}'),))
    assert log.resolve(other, "correct", text="Please call us.").text == "Please call us."


def test_reviewers_get_different_drafts_and_keep_their_place(log, monkeypatch):
    first, second, third = (waiting(log) for _ in range(3))

    assert [log.claim(name) for name in ("kim", "lee", "kim", "lee")] == [first, second] * 2
    assert [summary.claimed_by for summary in log.queue()] == ["kim", "lee", None]
    assert log.claim("kim", second) is None
    assert log.claim("kim", after=first) == third
    assert log.claim("kim") == third
    assert log.claim("kim", session="another browser") == first
    assert log.claim("max") is None
    log.resolve(third, "approve", reviewer="kim")
    assert log.claim("kim", after=third) is None

    monkeypatch.setattr(queue, "_HOLD", timedelta(0))
    assert log.claim("lee") == log.claim("max") == second
    assert log.verify().ok


def test_each_policy_has_a_queue_of_its_own(log):
    ours, theirs = waiting(log, policy="ours"), waiting(log, policy="theirs")

    assert [summary.id for summary in log.queue(policy="ours")] == [ours]
    assert log.queue_size(policy="theirs") == {"escalation": 1, "spot_check": 0}
    assert log.claim("kim", policy="theirs") == theirs
    sql("UPDATE guardrail_queue SET policy = 'nobody'")
    assert not log.verify().ok


def test_spans_on_the_command_line(guardrail):
    one = waiting(log := AuditLog())

    assert guardrail("review", "label", one, "wrong", "--span", "18:25", "--span", "30-33")[0] == 0
    assert log.get(one).spans == ((18, 25), (30, 33))
    for flag, value, problem in [
        ("--span", "x", "START:END"),
        ("--quote", "days", "2 times"),
        ("--quote", "weeks", "0 times"),
    ]:
        status, _, said = guardrail("review", "label", one, "wrong", flag, value)
        assert (status, problem in said) == (2, True)
    _, printed, _ = guardrail("review", "resolve", one, "trim", "--quote", "$99", "--json")
    assert json.loads(printed)["text"].startswith(f"{FACTS[0]} {FACTS[2]}")
    assert f"{PRICE[0]}:{PRICE[1]} $99" in guardrail("audit", "show", one)[1]
