"""Policies: from YAML to a validated `Policy`, and from signals to an action."""

from guardrail.policy.policy import Policy

__all__ = ["Policy"]
