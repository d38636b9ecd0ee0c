"""Percentiles, risk and certified thresholds, fitted to one model and one kind of traffic."""

from guardrail.calibration.file import Calibration

__all__ = ["Calibration"]
