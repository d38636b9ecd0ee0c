"""`eval` and `calibrate` under `revise`, and on tool calls."""

import json

import pytest

from guardrail import Answer, Guard, ToolCall
from guardrail.calibration import NotCertified, calibrate
from guardrail.checkers.prompts import Prompt
from guardrail.evaluation import evaluate
from tests.evaluation.test_judge import written

PRICE, WRONG, MENDED = "Rooms cost 90 euros.", "Dogs stay for free.", "Dogs cost 10 euros."
REVISING = {
    "name": "hotel",
    "detectors": {"grounding": {}},
    "rules": [{"name": "doubt", "when": {"unsupported": {"above": 0.5}}, "action": "revise"}],
    "on_tool_call": "check",
}


class Mender:
    """A judge that doubts what is free or costs 849, and has a replacement for it."""

    name = "mender"

    def __init__(self, replacement=MENDED):
        self.replacement, self.calls = replacement, 0

    async def generate(self, request):
        self.calls += 1
        if not (prompt := Prompt.read(request.messages)):
            return Answer("", tool_calls=(ToolCall("refund", '{"sum": 84.9}', "b"),))
        rows = [
            [n, "main", 95, 1, "Not so.", self.replacement]
            if "free" in part or "849" in part
            else [n, "main", 0, 1]
            for n, part in prompt.parts.items()
        ]
        return Answer(json.dumps({"id": prompt.id, "parts": [*rows, [0, "side", 99]]}))


def rows(count):
    """Every second one is wrong."""
    asked = [{"question": f"And room {n}?", "context": f"{PRICE} {MENDED}"} for n in range(count)]
    wrong = {"response": f"{PRICE} {WRONG}", "spans": [[21, 40]]}
    return [
        row | (wrong if n % 2 else {"response": PRICE, "spans": []}) for n, row in enumerate(asked)
    ]


def labelled(path, correct):
    return [
        row | {"mended": row["mended"] | {"correct": correct}} if "mended" in row else row
        for row in written(path)
    ]


def test_a_mended_answer_is_reported_as_mended_and_not_as_right(tmp_path):
    out, report = tmp_path / "out.jsonl", tmp_path / "report.html"
    found = evaluate(rows(2), REVISING, model=Mender(), out=out, report=report)
    assert found.summary[0] == "Wrong answers stopped or mended: 100%, or 1 of 1 (1 mended)."
    [own] = [each for each in found.thresholds[0].results if each.threshold == 0.5]
    assert own.least_coverage == own.coverage == found.overall.coverage.value
    assert "Mended does not mean right" in " ".join(found.summary)
    assert WRONG in report.read_text() and f"<b>{PRICE} {MENDED}</b>" in report.read_text()
    assert evaluate(rows(2)[1:], REVISING, model=Mender()).overall.error_allowed is None
    assert evaluate(labelled(out, True)[1:], REVISING).overall.error_allowed.value == 0
    assert evaluate(labelled(out, False), REVISING).overall.wrong_drafts == {"missed": 1}


def test_a_mend_that_leaves_the_wrong_text_in_catches_nothing():
    row = rows(2)[1] | {"spans": [[11, 13]]}
    assert evaluate([row], REVISING, model=Mender()).overall.wrong_caught.value == 0


@pytest.mark.parametrize(
    ("replacement", "action"), [(MENDED, "revise"), ("Cats are free.", "abstain")]
)
def test_a_recording_replays_the_second_check(replacement, action, tmp_path):
    live = evaluate(rows(2)[1:], REVISING, model=Mender(replacement), out=tmp_path / "out").overall
    assert (live.actions, live.calls.value) == ({action: 1}, 2)
    assert evaluate(tmp_path / "out", REVISING).overall == live


def test_a_recording_without_a_second_check_gets_one_or_says_that_it_has_none(tmp_path):
    trimming = REVISING | {"rules": [REVISING["rules"][0] | {"action": "trim"}]}
    evaluate(rows(2)[1:], trimming, model=Mender(), out=tmp_path / "out")
    assert "could not be mended" in evaluate(tmp_path / "out", REVISING).notes[-1]
    model = Mender()
    assert evaluate(tmp_path / "out", REVISING, model=model).overall.actions == {"revise": 1}
    assert model.calls == 1


def test_a_mended_answer_certifies_only_with_a_label_of_its_own(tmp_path):
    evaluate(rows(24), REVISING, model=Mender(), out=tmp_path / "out")
    with pytest.raises(NotCertified, match="were mended, and count as wrong") as caught:
        calibrate(tmp_path / "out", REVISING, max_error=0.2)
    assert "probes" not in str(caught.value)
    proof = calibrate(labelled(tmp_path / "out", True), REVISING, max_error=0.2).certificate
    assert (proof.released, proof.wrong) == (14, 0)


def test_a_reviewers_label_is_about_the_mended_text():
    guard = Guard(REVISING | {"review": {"spot_check": 1}}, model=Mender())
    for row in rows(24):
        served = guard.check(row["question"], row["response"], context=row["context"])
        guard.audit.label(served.id, True)
    proof = calibrate(guard.audit, REVISING, max_error=0.2, model=Mender()).certificate
    assert (proof.released, proof.wrong) == (14, 0)
    found = evaluate([entry.document() for entry in guard.audit.entries()], guard.policy).overall
    assert found.error_allowed.value == 0
    assert found.wrong_caught is None  # nobody said that those drafts were wrong


def calls(count):
    sums = [849 if n % 2 else 84.9 for n in range(count)]
    return [
        {"question": f"Refund order {n} of 84.90.", "correct": amount != 849}
        | {"call": {"name": "refund", "arguments": {"sum": amount}}}
        for n, amount in enumerate(sums)
    ]


def test_a_given_call_is_checked_and_never_sent_back(tmp_path):
    model = Mender()
    found = evaluate(calls(2), REVISING, model=model, out=tmp_path / "out").overall
    assert (found.wrong_drafts, found.right_drafts, model.calls) == (
        {"withheld": 1},
        {"whole": 1},
        2,
    )
    assert evaluate(tmp_path / "out", REVISING).overall == found


def test_calls_that_the_policy_passes_are_neither_caught_nor_certified():
    passing = REVISING | {"on_tool_call": "pass"}
    found = evaluate(calls(2), passing, model=Mender())
    assert (found.overall.wrong_caught, found.overall.error_allowed.value) == (None, 0.5)
    assert "2 rows that the policy does not check" in found.summary[-1]
    made = calibrate([*rows(10), *calls(2)], passing, model=Mender())
    assert made.rows == 10 and "2 rows are tool calls" in made.remarks[0]


def test_checked_calls_can_be_certified():
    proof = calibrate(calls(40), REVISING, max_error=0.3, model=Mender()).certificate
    assert (proof.rows, proof.wrong) == (30, 0) and 10 < proof.released < 20
