import pytest

from guardrail import Declaration, InputError, Policy
from guardrail.calibration import NotCertified, calibrate
from guardrail.calibration.samples import from_rows, observe
from guardrail.detectors.contract import Measurement
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.runner import score
from guardrail.evaluation.simulation import simulate
from guardrail.pipeline.pipeline import Pipeline
from guardrail.testing import confident
from tests.calibration.rows import RISKY, certifying, recorded
from tests.policies import policy


def test_a_certificate_rests_on_rows_that_were_not_fitted_to(calibration):
    proof = calibration.certificate
    assert (calibration.rows, proof.rows) == (38, 112)
    assert proof.wrong / proof.released < proof.max_error
    assert calibration.expected.coverage == proof.released / proof.rows > 0.5
    assert calibration.expected.calls == pytest.approx(calibration.expected.probes + 1)


async def test_the_guard_does_what_the_certificate_assumed(calibration):
    rules, rows = Policy.load(certifying()), Rows(recorded(40, seed=1))
    plain = Pipeline(rules.replace(rules=[]))
    used = set()
    for sample in await from_rows(plain, rows, None, 4, lambda *_: None):
        assumed = simulate(rules, calibration, await observe(plain, sample, [1, 3]))
        made = (await score(Pipeline(rules, calibration=calibration), sample.row)).decision
        assert (made.action, made.probes_used) == (assumed.verdict.action, assumed.reading.probes)
        assert made.signals["risk"] == assumed.risk
        used.add(made.probes_used)
    assert len(used) > 1


def test_unlabelled_rows_give_percentiles_and_no_risk():
    made = calibrate(recorded(40, labelled=False), policy())
    assert made.threshold("disagreement", "p25") == 0
    assert made.threshold("disagreement", "p95") == 1
    assert made.risk_model is made.certificate is None


def test_the_order_of_the_rows_changes_nothing():
    first, second = (calibrate(recorded(45)[::s], certifying(), max_error=0.5) for s in (1, -1))
    assert first.certificate.model_dump() == pytest.approx(second.certificate.model_dump())


def test_failure_says_what_can_be_certified_and_that_then_succeeds():
    with pytest.raises(NotCertified, match=r"support --max-error .* more labelled rows") as caught:
        calibrate(recorded(45), certifying(), max_error=0.08)
    made = calibrate(recorded(45), certifying(), max_error=caught.value.max_error)
    assert made.expected.coverage == caught.value.coverage
    assert caught.value.more_rows > 0


@pytest.mark.parametrize(
    "keys",
    [
        {"rules": [{"when": {"disagreement": {"above": 0.5}}, "action": "warn"}, RISKY]},
        {"rules": [{**RISKY, "action": "warn"}]},
        {"rules": []},
    ],
)
def test_answers_that_other_rules_release_count(keys):
    with pytest.raises(NotCertified):
        calibrate(recorded(60), certifying(**keys), max_error=0.25)


def test_answers_that_on_error_releases_count():
    rows = recorded(90)
    for row in rows[::3]:
        row |= {"correct": False, "variants": [{**row["variants"][0], "responses": [""]}]}
    made = calibrate(rows, certifying(), max_error=0.3)
    assert made.remarks[0].startswith("30 rows could not be checked")
    with pytest.raises(NotCertified):
        calibrate(rows, certifying(on_error="allow"), max_error=0.3)


@pytest.mark.parametrize("field", ["image", "question"])
def test_rows_about_one_image_or_question_count_once(field):
    rows = [row | {field: f"{row['id'] // 2}.jpg"} for row in recorded(60)]
    assert calibrate(rows, certifying(), max_error=0.6).certificate.rows == 20


class Novelty:
    """1 for a draft that it was not fitted to."""

    declaration = Declaration(signals=("novelty",))

    def __init__(self, seen=()):
        self.seen = seen

    def fit(self, drafts):
        return {"seen": sorted({draft.text for draft in drafts})}

    def fitted(self, state):
        return Novelty(state["seen"])

    async def measure(self, inquiry):
        return Measurement({"novelty": inquiry.draft.text not in self.seen})


def test_percentiles_come_from_baselines_that_had_not_seen_the_image():
    rows = [r | {"image": f"{r['id'] // 2}.jpg", "response": r["id"] // 2} for r in recorded(30)]
    made = calibrate(rows, {"detectors": {"novelty": Novelty()}})
    assert len(made.baselines["novelty"]["seen"]) == 15
    assert made.threshold("novelty", "p1") == 1


def test_a_recording_spares_the_second_run_every_call(tmp_path):
    model = confident("Eliot")
    rows = [{"question": f"Who wrote book {n}?", "answers": ["Eliot"]} for n in range(30)]
    settings = {"model": model, "record": tmp_path / "paid.jsonl"}
    with pytest.raises(NotCertified):
        calibrate(rows, certifying(), max_error=0.05, **settings)
    paid = len(model.requests)
    assert calibrate(rows, certifying(), max_error=0.2, **settings).expected.coverage == 1
    assert len(model.requests) == paid > 0


def stopped_early(rows):
    return [row | {"variants": row["variants"][: 1 if row["id"] % 2 else 5]} for row in rows]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (recorded(20), {}, "--max-error 0.1"),
        (recorded(20), {"max_error": 10}, "Did you mean 0.1"),
        (recorded(20), {"max_error": float("nan")}, "above 0 and below 1"),
        (recorded(20), {"max_error": 0.1, "confidence": 90}, "Did you mean 0.9"),
        (recorded(20, labelled=False), {"max_error": 0.1}, "no row has one"),
        (stopped_early(recorded(40)), {"max_error": 0.5}, "recorded with early stopping"),
        ([row | {"model": row["id"] % 2} for row in recorded(20)], {"max_error": 0.1}, "one model"),
    ],
)
def test_wrong_input_is_explained(rows, settings, message):
    with pytest.raises(InputError, match=message):
        calibrate(rows, certifying(), **settings)


def test_a_handful_of_rows_is_too_few():
    with pytest.raises(NotCertified, match="needs 27 more"):
        calibrate(recorded(5), certifying(), max_error=0.1)
    with pytest.raises(InputError, match="at least 10"):
        calibrate(recorded(5), policy())
