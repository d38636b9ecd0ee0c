"""The result of guarding one request. It is safe to show: it holds only text that was released."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Literal, TypeAlias
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field

from guardrail.base.errors import GuardrailError
from guardrail.values.answer import ToolCall, Usage

Action: TypeAlias = Literal["allow", "warn", "trim", "revise", "abstain", "refuse", "escalate"]
Mode: TypeAlias = Literal["enforce", "shadow", "monitor"]
Unchecked: TypeAlias = Literal["skipped", "not_sampled", "dropped", "pending", "cancelled"]

RELEASING: frozenset[Action] = frozenset({"allow", "warn", "trim", "revise"})
BY_PART: frozenset[Action] = frozenset({"trim", "revise"})
"""The actions that change parts of an answer, and release the rest."""

Effect: TypeAlias = Literal[
    "whole", "revised", "trimmed", "withheld", "escalated", "check_failed", "no_draft"
]
_EFFECTS: dict[str, Effect] = {
    "allow": "whole",
    "warn": "whole",
    "revise": "revised",
    "trim": "trimmed",
    "escalate": "escalated",
}


def effect_of(action: str, *, failed: bool, has_draft: bool) -> Effect:
    """Say what enforcing does with a request. A failure is never counted as the rules' doing."""
    if failed:
        return "check_failed" if has_draft else "no_draft"
    return _EFFECTS.get(action, "withheld")


class Timings(BaseModel, frozen=True):
    """Milliseconds. `check_ms` is the wait after the draft was ready."""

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


class Citation(BaseModel, frozen=True):
    """Where a served part has its support. A part has one for each stretch of evidence."""

    start: int
    end: int
    """The [start, end) offsets of the part in `Decision.text`."""
    passage: int | None = None
    """The index, from 0, of the passage in `context` that supports it."""
    message: int | None = None
    """Or else the index, from 0, of the message that does, such as a tool's result."""
    source_start: int
    source_end: int
    """The offsets of the evidence in the text of that passage or message."""


class Decision(BaseModel):
    """What the guard decided about one answer, and the text that may be shown.

    It is frozen, and safe to show: `model_dump_json()` holds no withheld text. The judge's reasons
    may quote the draft, so they are in the audit log only.
    """

    model_config = ConfigDict(frozen=True)

    id: str = Field(default_factory=lambda: uuid4().hex)
    """The key to the decision's row in the audit log."""
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    """When the request came, in UTC."""
    action: Action
    """What the policy chose. In shadow and monitor mode it is recorded, and not carried out.

    A `revise` that could only cut comes to `trim`, and either may come to `abstain`.
    """
    text: str
    """What may be shown: the answer with any caveat or note, or the message in its place."""
    released: bool
    """Whether `text` and `tool_calls` hold a model's answer."""
    message: str | None = None
    """The caveat or stand-in message on its own."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The tool calls that were released."""
    removed: tuple[tuple[int, int], ...] = ()
    """The [start, end) offsets of the draft's parts that were cut or replaced, or in shadow mode
    would have been."""
    replaced: tuple[tuple[int, int], ...] = ()
    """Those of `removed` that `revise` wrote anew."""
    citations: tuple[Citation, ...] = ()
    """Where the parts of `text` have their support, as far as the checker found it."""
    retried: bool = False
    """A doubted tool call went back to the model, and this decision is about its second reply."""
    rule: str | None
    """The name of the rule that matched, if one did."""
    reason: str
    """Why this action was chosen, with the values and thresholds."""
    signals: dict[str, float]
    """The value of each signal that was measured."""
    not_needed: tuple[str, ...] = ()
    """The policy's signals that were not measured, as the decision did not depend on them."""
    checked: bool
    """Whether the signals decided. They did not after an error, or for a tool call passed on."""
    unchecked: Unchecked | None = None
    """Why there is no check, though none failed: the request's tags, a monitor's sampling, its
    full queue, a check that is yet to come, or a caller who left."""
    error: str | None = None
    """Why the check failed, if it did. The action is then the policy's `on_error`."""
    truncated: bool = False
    """The length limit cut the draft off."""
    notes: tuple[str, ...] = ()
    """Remarks on how the decision was made, such as a calibration that does not fit."""
    calls: int
    """All upstream requests: draft, paraphrases, probes, the judge, retries and escalation."""
    probes_used: int
    """How many probes were answered. A probe asks the model the same question again."""
    usage: Usage
    """The tokens of all calls."""
    cost: Cost | None = None
    """`draft`, `checks` and `total`; None unless every model that answered has a price."""
    timings: Timings
    """`draft_ms`, `check_ms` (the wait after the draft) and `total_ms`."""
    model: str
    """The name of the model that wrote the draft."""
    policy: str
    """The policy's name."""
    revision: str
    """A digest of the policy, its calibration and the version of the signals."""
    mode: Mode
    """The policy's mode: `enforce`, `shadow` or `monitor`."""
    awaits_review: bool = False
    """A person has been asked to look at the draft."""
    escalation: Decision | None = None
    """The decision on the stronger model's answer."""


class AnswerWithheld(GuardrailError):
    """The policy withheld the answer, in a place where a message cannot stand in for it.

    Only the LangChain wrappers raise it.

    Args:
        decision: The decision that withheld the answer. It is kept as `decision`.
    """

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision

    def __str__(self) -> str:
        return f"the answer was withheld ({self.decision.action}): {self.decision.reason}"
