"""Percentiles, risk and certified thresholds, fitted to one model and one kind of traffic."""

from guardrail.calibration.api import calibrate
from guardrail.calibration.file import Calibration
from guardrail.errors import NotCertified

__all__ = ["Calibration", "NotCertified", "calibrate"]
