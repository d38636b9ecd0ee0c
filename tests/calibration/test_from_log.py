import pytest

from guardrail import Guard, InputError, Policy
from guardrail.audit import Filter
from guardrail.calibration import NotCertified, calibrate
from guardrail.evaluation import evaluate
from guardrail.testing import confident, guessing
from tests.calibration.rows import certifying
from tests.policies import on_disagreement, policy


def serve(count, model, *, correct, spot_check=1, escalate_to=None, **keys):
    rules = policy({"probes": 5}, review={"spot_check": spot_check}, **keys)
    guard = Guard(rules, model=model, escalate_to=escalate_to)
    for number in range(count):
        guard.audit.label(
            guard.ask(f"Who wrote {'book' if spot_check else 'poem'} {number}?").id, correct
        )
    return guard.audit


def test_only_spot_checks_certify_and_their_stored_probes_are_used():
    serve(30, confident("Eliot"), correct=True)
    log = serve(8, guessing("Eliot"), correct=False, spot_check=0)
    model = confident("unused")
    made = calibrate(log, certifying(), max_error=0.2, model=model)
    assert (made.rows, made.certificate.rows, made.certificate.wrong) == (10, 20, 0)
    assert made.risk_model.weights["disagreement"] > 0  # learned from the chosen labels
    assert made.threshold("disagreement", "p99") == 0
    assert model.requests == []


def test_chosen_labels_alone_certify_nothing():
    log = serve(12, confident("Eliot"), correct=True, spot_check=0)
    with pytest.raises(InputError, match="only spot checks"):
        calibrate(log, certifying(), max_error=0.5)


def test_labels_that_are_not_spot_checks_get_the_reason_and_the_remedy():
    log = serve(12, confident("Eliot"), correct=True, spot_check=0)
    with pytest.raises(InputError, match=r"none of the 12 labelled .* `review: {spot_check"):
        calibrate(log, policy({"probes": 5}))
    serve(2, confident("Eliot"), correct=True)
    with pytest.raises(InputError, match=r"has 2\..* 12 are not spot checks.* `review: {spot"):
        calibrate(log, policy({"probes": 5}))


def test_drafts_that_may_have_stopped_early_are_probed_afresh(file):
    log = serve(
        10, confident("Eliot"), correct=True, rules=certifying()["rules"], calibration=str(file)
    )
    model = confident("Eliot")
    assert calibrate(log, policy({"probes": 5}), model=model).rows == 10
    assert [request.purpose for request in model.requests] == ["probe"] * 50


def test_the_label_of_a_stronger_model_is_not_credited_to_the_first_draft():
    rules = on_disagreement("escalate", to={"provider": "openai", "name": "strong"})
    log = serve(10, guessing("Eliot"), correct=True, rules=rules, escalate_to=confident("Evans"))
    assert calibrate(log, policy({"probes": 5}, rules=[])).expected.error == 1


def test_other_policies_labels_are_not_used():
    log = serve(1, confident("Eliot"), correct=True, name="other")
    with pytest.raises(InputError, match='no labelled decision of the policy "test"'):
        calibrate(log, policy())


def test_a_log_of_another_model_names_that_model():
    log = serve(1, confident("Eliot"), correct=True)
    with pytest.raises(InputError, match='"gpt-4o-mini", but only by "scripted"'):
        calibrate(log, policy(model={"provider": "openai", "name": "gpt-4o-mini"}))


def exported(log, path, **options):
    with path.open("w", newline="") as file:
        log.export(file, **options)
    return path


def test_spot_checks_that_wait_count_as_wrong():
    log = serve(35, confident("Eliot"), correct=True)
    guard = Guard(policy({"probes": 5}, review={"spot_check": 1}), model=confident("Evans"))
    hard = [guard.ask(f"Who wrote play {number}?").id for number in range(15)]
    for decision_id in hard[::2]:
        log.feedback(decision_id, True)
    with pytest.raises(NotCertified, match=r"^15 spot checks wait for a label"):
        calibrate(log, certifying(), max_error=0.1)
    before = Filter(until=log.get(hard[0]).decision.created_at)
    assert calibrate(log, certifying(), max_error=0.1, where=before).certificate.rows == 25


def test_a_question_that_a_monitor_repeats_counts_once():
    guard = Guard(policy({"probes": 5}, review={"spot_check": 1}), model=confident("Eliot"))
    for _ in range(20):
        guard.audit.label(guard.ask("Who wrote Middlemarch?").id, True)
    with pytest.raises(NotCertified, match=r"from 1 labelled .* needs 31 more") as caught:
        calibrate(guard.audit, certifying(), max_error=0.1)
    assert caught.value.more_rows == 31


def test_an_export_calibrates_as_its_log_does(tmp_path):
    serve(21, confident("Eliot"), correct=True)
    log = serve(3, guessing("Eliot"), correct=False, spot_check=0)
    Guard(policy({"probes": 5}), model=guessing("Eliot")).ask("Who has no label?")
    made = calibrate(log, certifying(), max_error=0.2).document()
    export, out = exported(log, tmp_path / "export.jsonl"), tmp_path / "out.jsonl"
    evaluate(export, policy({"probes": 5}), out=out)
    for data in (export, out):
        assert calibrate(data, certifying(), max_error=0.2).document() == made


def test_a_csv_export_gives_percentiles_and_no_certificate(tmp_path):
    table = exported(serve(12, confident("=1"), correct=True), tmp_path / "a.csv", format="csv")
    assert calibrate(table, policy(), model=confident("=1")).threshold("disagreement", "p99") == 0
    with pytest.raises(NotCertified, match="export JSON Lines"):
        calibrate(table, certifying(), max_error=0.5, model=confident("=1"))


def test_drafts_that_were_measured_as_needed_are_probed_afresh():
    log = serve(10, confident("Eliot"), correct=True, measure="as_needed")
    with pytest.raises(InputError, match="must be probed again"):
        calibrate(log, policy({"probes": 5}))
    model = confident("Eliot")
    assert calibrate(log, policy({"probes": 5}), model=model).rows == 10
    assert len(model.requests) == 50


def test_a_certificate_says_when_it_is_not_in_force(calibration):
    rules = Policy.load(certifying())
    assert calibration.why_not_in_force(rules) is None
    assert "shadow mode" in calibration.why_not_in_force(rules.replace(mode="shadow"))
