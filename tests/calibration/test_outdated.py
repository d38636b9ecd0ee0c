"""A calibration from before a signal was corrected works, and says what may no longer hold."""

from pathlib import Path

import pytest

from guardrail import Policy
from guardrail.pipeline.pipeline import load_calibration
from guardrail.policy.policy import presets
from tests.calibration.rows import certifying

RELEASED = Policy.load(Path(__file__).parents[1] / "released/bb7c217/policy.yaml")


def test_released_certificate_names_the_signals_and_the_command():
    note = load_calibration(RELEASED).outdated(RELEASED, "my policy.yaml")
    assert "disagreement" in note
    assert "its certificate may no longer hold" in note
    assert "`guardrail calibrate DATA --policy 'my policy.yaml' --max-error 0.2 --conf" in note


def test_fresh_calibration_is_not_outdated(calibration):
    assert calibration.outdated(Policy.load(certifying())) is None


@pytest.mark.parametrize("name", presets())
def test_presets_are_not_outdated(name):
    policy = Policy.load(name)
    calibration = load_calibration(policy)
    assert calibration is None or calibration.outdated(policy) is None


@pytest.mark.parametrize(("threshold", "is_outdated"), [(20, False), ("p95", True)])
def test_without_a_certificate_only_fitted_thresholds_count(threshold, is_outdated):
    rule = {"when": {"answer_length": {"above": threshold}}, "action": "warn"}
    policy = Policy.load("local-text").replace(rules=[rule])
    shipped = load_calibration(policy)
    older = {"valid_for": shipped.valid_for.model_copy(update={"signal_version": 1})}
    assert bool(shipped.model_copy(update=older).outdated(policy)) is is_outdated
