"""Mistakes that a caller may want to tell apart."""

from guardrail.base.errors import AuditError, InputError


class UnknownDecision(InputError):
    """The log holds no decision with that id."""


class AlreadyResolved(InputError):
    """Someone else reviewed the draft first."""


class CopiesRemain(AuditError):
    """Text was erased from the tables, but a reader kept it from being overwritten on disk."""
