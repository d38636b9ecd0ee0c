"""The audit log: every decision with its evidence, and what operators do with them."""

from guardrail.audit.analytics.bound import ErrorBound
from guardrail.audit.analytics.drift import Drift
from guardrail.audit.analytics.replay import Replay
from guardrail.audit.analytics.stats import EnforcementForecast, Stats
from guardrail.audit.entry import (
    AlreadyResolved,
    CopiesRemain,
    Entry,
    Outcome,
    Summary,
    UnknownDecision,
)
from guardrail.audit.log import AuditLog
from guardrail.audit.review.labels import NewLabel
from guardrail.audit.storage.query import Filter
from guardrail.audit.storage.verify import Verification

__all__ = [
    "AlreadyResolved",
    "AuditLog",
    "CopiesRemain",
    "Drift",
    "EnforcementForecast",
    "Entry",
    "ErrorBound",
    "Filter",
    "NewLabel",
    "Outcome",
    "Replay",
    "Stats",
    "Summary",
    "UnknownDecision",
    "Verification",
]
