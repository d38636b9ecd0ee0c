"""Measure a policy on your own data."""

from guardrail.evaluation.api import evaluate
from guardrail.evaluation.results import Estimate, Evaluation, Metrics, SignalMetrics

__all__ = ["Estimate", "Evaluation", "Metrics", "SignalMetrics", "evaluate"]
