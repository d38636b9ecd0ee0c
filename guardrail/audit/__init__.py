"""The audit log: every decision with its evidence, and what operators do with them."""

from guardrail.audit.analytics.drift import Drift
from guardrail.audit.analytics.replay import Replay
from guardrail.audit.analytics.stats import Stats
from guardrail.audit.entry import (
    AlreadyResolved,
    CopiesRemain,
    Entry,
    Outcome,
    Summary,
    UnknownDecision,
)
from guardrail.audit.integrity.verify import Verification
from guardrail.audit.log import AuditLog
from guardrail.audit.storage.query import Filter

__all__ = [
    "AlreadyResolved",
    "AuditLog",
    "CopiesRemain",
    "Drift",
    "Entry",
    "Filter",
    "Outcome",
    "Replay",
    "Stats",
    "Summary",
    "UnknownDecision",
    "Verification",
]
