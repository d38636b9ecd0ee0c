"""The audit log: every decision with its evidence, and what operators do with them."""

from guardrail.audit.drift import Drift
from guardrail.audit.entry import Entry, Outcome, Summary
from guardrail.audit.errors import AlreadyResolved, CopiesRemain, UnknownDecision
from guardrail.audit.log import AuditLog
from guardrail.audit.query import Filter
from guardrail.audit.replay import Replay
from guardrail.audit.stats import Stats
from guardrail.audit.verify import Verification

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
