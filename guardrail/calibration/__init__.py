"""Percentiles, risk and certified thresholds, fitted to one model and one kind of traffic."""

from guardrail.base.errors import NotCertified
from guardrail.calibration.api import calibrate
from guardrail.policy.calibration import Calibration

__all__ = ["Calibration", "NotCertified", "calibrate"]
