"""Evaluating and certifying a policy that trims by `grounding`. `words` needs no model."""

import json

import pytest

from guardrail import Guard, Policy
from guardrail.calibration import calibrate
from guardrail.evaluation import evaluate
from guardrail.testing import confident
from tests.calibration.rows import RISKY

RIGHT, INVENTED = "Breakfast starts at seven. Dogs are welcome.", "The sauna costs 450 euros."
CONTEXT = "Breakfast starts at seven. Dogs are welcome. The garden is open all day."
BY_WORDS = {"grounding": {"checker": "words"}}
RAG = Policy.load("rag")
RAG = RAG.replace(detectors=RAG.detectors | BY_WORDS)
TRIMMING = {
    "detectors": BY_WORDS,
    "rules": [{**RISKY, "action": "trim"}],
    "calibration": "calibration.json",
}


def row(number, is_wrong, **fields):
    response = f"{RIGHT} {INVENTED}" if is_wrong else RIGHT
    spans = [[len(RIGHT) + 1, len(response)]] if is_wrong else []
    asked = {"id": number, "question": f"What about stay {number}?", "context": CONTEXT}
    return asked | {"response": response, "spans": spans, **fields}


def test_eval_trims_with_no_key_and_its_output_is_data_again(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    rows = [row(0, False), row(1, True), row(2, True, spans=None, correct=False)]
    out, report = tmp_path / "out.jsonl", tmp_path / "report.html"
    overall = evaluate(rows, RAG, out=out, report=report).overall
    assert (overall.actions, overall.calls.value) == ({"allow": 1, "trim": 2}, 0)
    assert (overall.error_allowed.value, overall.right_text_kept.value) == (1 / 3, 1)
    trimmed = json.loads(out.read_text().splitlines()[1])
    assert trimmed["removed"] == rows[1]["spans"]
    assert trimmed["text"].startswith(f"{RIGHT}\n\n")
    assert "Right text kept" in report.read_text()
    assert evaluate(out, RAG).overall == overall


def test_rows_of_one_source_are_drawn_together():
    def width(source):
        rows = [row(n, n % 10 < 5, source=source(n)) for n in range(40)]
        error = evaluate(rows, RAG).overall.error_unguarded
        return error.high - error.low

    assert width(lambda n: n % 10) > 1.5 * width(lambda n: n)


def test_a_certified_trim_cuts_the_invented_sentence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row(n, n % 3 == 0, source=n // 3) for n in range(90)]
    made = calibrate(rows, TRIMMING, max_error=0.2)
    proof = made.certificate
    assert (proof.rows, proof.released, proof.wrong) == (20, 60, 0)
    assert proof.evidence.startswith("It was tested on 20 sources. The policy released 60 of their")
    made.save("calibration.json")
    guard = Guard(Policy.load(TRIMMING), model=confident(f"{RIGHT} {INVENTED}"))
    decision = guard.ask("What about my stay?", context=CONTEXT)
    assert (decision.action, decision.text.splitlines()[0]) == ("trim", RIGHT)


@pytest.mark.parametrize("has_spans", [True, False])
def test_words_learns_what_these_labels_allow(has_spans, tmp_path):
    """Here an added pleasantry is no fault, though the context lacks it."""
    added = f"{RIGHT} Most guests enjoy a quiet morning stroll in the garden."
    rows = [row(n, False, response=added) for n in range(20)] + [row(n, True) for n in range(5)]
    if not has_spans:
        rows = [each | {"spans": None, "correct": not each["spans"]} for each in rows]
    plain = {"detectors": BY_WORDS}
    calibrate(rows, plain).save(tmp_path / "made.json")
    before, after = (
        Guard(policy, model=confident(added)).ask("What about it?", context=CONTEXT)
        for policy in (plain, plain | {"calibration": str(tmp_path / "made.json")})
    )
    assert after.signals["unsupported"] < before.signals["unsupported"] - 0.01


def test_a_trimmed_answer_that_was_labelled_right_teaches_what_was_cut():
    policy = Policy.load("rag").replace(review={"spot_check": 1})
    for text in (RIGHT, f"{RIGHT} {INVENTED}"):
        guard = Guard(policy, model=confident(text))
        for number in range(15):
            guard.audit.label(guard.ask(f"What about stay {number}?", context=CONTEXT).id, True)
    untrimmed = calibrate(guard.audit, policy.replace(rules=()), model=confident(RIGHT))
    assert untrimmed.expected.error == 0.5
    assert calibrate(guard.audit, policy, model=confident(RIGHT)).expected.error == 0


def test_a_reviewers_spans_certify_a_trim_from_the_log():
    watching = {"name": "shop", "detectors": BY_WORDS, "review": {"spot_check": 1}}
    guard = Guard(
        watching | {"rules": [{"when": {"unsupported": {"above": 0.5}}, "action": "trim"}]}
    )
    for number in range(24):
        each = row(number, number % 2)
        decision = guard.check(each["question"], each["response"], context=CONTEXT)
        guard.audit.label(decision.id, not each["spans"], spans=each["spans"] or None)
    made = calibrate(guard.audit, watching | TRIMMING, max_error=0.2)
    assert made.valid_for.model is None
    assert (made.certificate.released, made.certificate.wrong) == (14, 0)
    assert made.expected.actions["trim"] > 0.2
    [unknown] = guard.audit.replay(watching | TRIMMING, calibration=made).unknown
    assert unknown.reason.endswith("and grounding had another calibration's baseline")
