"""The result of guarding one request. It is safe to show: it holds only text that was released."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Literal, TypeAlias
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field

from guardrail.base.errors import GuardrailError
from guardrail.values.answer import ToolCall, Usage

Action: TypeAlias = Literal["allow", "warn", "trim", "abstain", "refuse", "escalate"]
Mode: TypeAlias = Literal["enforce", "shadow", "monitor"]
Unchecked: TypeAlias = Literal["skipped", "not_sampled", "dropped", "pending", "cancelled"]

RELEASING: frozenset[Action] = frozenset({"allow", "warn", "trim"})


class Timings(BaseModel, frozen=True):
    """Milliseconds. ``check_ms`` is the wait after the draft was ready."""

    draft_ms: float
    check_ms: float
    total_ms: float


class Cost(BaseModel, frozen=True):
    """Money, in the currency of the policy's prices."""

    draft: float = 0
    checks: float = 0

    @property
    def total(self) -> float:
        return self.draft + self.checks

    def __add__(self, other: Cost) -> Cost:
        return Cost(draft=self.draft + other.draft, checks=self.checks + other.checks)


class Decision(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str = Field(default_factory=lambda: uuid4().hex)
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    action: Action
    text: str
    """What may be shown: the answer with any caveat or note, or the message in its place."""
    released: bool
    """Whether ``text`` and ``tool_calls`` hold a model's answer."""
    message: str | None = None
    """The caveat or stand-in message on its own."""
    tool_calls: tuple[ToolCall, ...] = ()
    removed: tuple[tuple[int, int], ...] = ()
    """The [start, end) offsets that `trim` cut from the draft, or in shadow mode would have."""
    rule: str | None
    reason: str
    signals: dict[str, float]
    not_needed: tuple[str, ...] = ()
    """The policy's signals that were not measured, because the decision did not turn on them."""
    checked: bool
    """Whether the signals decided. They did not after an error, or for a tool call passed on."""
    unchecked: Unchecked | None = None
    """Why there is no check, though none failed: the request's tags, a monitor's sampling, its
    full queue, a check that is yet to come, or a caller who left."""
    error: str | None = None
    truncated: bool = False
    """The length limit cut the draft off."""
    notes: tuple[str, ...] = ()
    calls: int
    """All upstream requests: draft, paraphrases, probes, retries and escalation."""
    probes_used: int
    usage: Usage
    cost: Cost | None = None
    """None unless the policy has a price for every model that answered."""
    timings: Timings
    model: str
    policy: str
    revision: str
    mode: Mode
    awaits_review: bool = False
    """A person has been asked to look at the draft."""
    escalation: Decision | None = None
    """The decision on the stronger model's answer."""


class AnswerWithheld(GuardrailError):
    """The policy withheld the answer, in a place where a message cannot stand in for it."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision

    def __str__(self) -> str:
        return f"the answer was withheld ({self.decision.action}): {self.decision.reason}"
