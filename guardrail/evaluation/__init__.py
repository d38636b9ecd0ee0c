"""Measure a policy on your own data."""

from guardrail.evaluation.api import SAMPLE, evaluate
from guardrail.evaluation.results import Estimate, Evaluation, Metrics, SignalMetrics

__all__ = ["SAMPLE", "Estimate", "Evaluation", "Metrics", "SignalMetrics", "evaluate"]
