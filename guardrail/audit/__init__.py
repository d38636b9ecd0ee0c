"""The audit log: every decision with its evidence, and what operators do with them."""

from guardrail.audit.log import AuditLog

__all__ = ["AuditLog"]
