import pytest

from guardrail import Guard, InputError
from guardrail.calibration import calibrate
from guardrail.testing import confident, guessing
from tests.calibration.rows import certifying
from tests.policies import on_disagreement, policy


def serve(count, model, *, correct, spot_check=1, escalate_to=None, **keys):
    rules = policy({"probes": 5}, review={"spot_check": spot_check}, **keys)
    guard = Guard(rules, model=model, escalate_to=escalate_to)
    for number in range(count):
        guard.audit.label(guard.ask(f"Who wrote book {number}?").id, correct)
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
