"""Mistakes that a caller may want to tell apart."""

from guardrail.base.errors import InputError


class UnknownDecision(InputError):
    """The log holds no decision with that id."""


class AlreadyResolved(InputError):
    """Someone else reviewed the draft first."""
