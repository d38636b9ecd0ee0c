"""What is read from the log. All but ``Outcome`` hold drafts, and are for operators only.

A request whose text leaves before its decision, and which therefore needs its row first.

Mistakes that a caller may want to tell apart.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias
from uuid import uuid4

from pydantic import BaseModel, Field, InstanceOf, SerializeAsAny

from guardrail.audit.privacy import text_digest
from guardrail.base.errors import AuditError, InputError
from guardrail.pipeline.record import Record, Revision
from guardrail.text.reasoning import without_reasoning
from guardrail.values.answer import Answer, ToolCall, Usage
from guardrail.values.decision import Action, Decision, Mode, Timings, Unchecked
from guardrail.values.request import Request, text_of
from guardrail.values.scores import PartScore, TokenScore

ReviewVerdict: TypeAlias = Literal["approve", "trim", "correct", "reject"]
Waiting: TypeAlias = Literal["escalation", "spot_check"]
Status: TypeAlias = Literal[
    "final", "pending", "approved", "trimmed", "corrected", "rejected", "erased", "unfinished"
]
StoredAction: TypeAlias = Action | Literal["unfinished"]


class Unfinished(Decision):
    """Stands in for the decision on a request that has a row and no outcome."""

    action: Literal["unfinished"] = "unfinished"  # type: ignore[assignment]


class StoredProbe(BaseModel, frozen=True):
    kind: str
    prompt: str
    answer: str | None
    refused: bool
    error: str | None
    wording: int
    temperature: float | None


class Review(BaseModel, frozen=True):
    verdict: ReviewVerdict
    reviewer: str | None = None
    text: str | None = None
    """The correction, or what the verdict `trim` left."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The correction, if it is of tool calls."""
    spans: tuple[tuple[int, int], ...] | None = None
    note: str | None = None
    created_at: datetime


class Label(BaseModel, frozen=True):
    """Whether the final draft was right; after a trim, what was left. A review gives one too."""

    correct: bool
    spans: tuple[tuple[int, int], ...] | None = None
    """Where the stored draft is wrong. A reviewer's cover all of it, even what a trim cut."""
    source: Literal["review", "label", "feedback"]
    reviewer: str | None = None
    note: str | None = None
    created_at: datetime


class Evidence(BaseModel, frozen=True):
    """One model's draft, and how it was judged."""

    decision: SerializeAsAny[Decision]
    revision: InstanceOf[Revision] = Field(repr=False, exclude=True)
    draft: str | None = None
    draft_tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: str | None = None
    refused: bool = False
    filtered: bool = False
    """The draft is not stored as it was written, so offsets into it no longer fit."""
    probes: tuple[StoredProbe, ...] = ()
    parts: tuple[PartScore, ...] = ()
    tokens: tuple[TokenScore, ...] = ()
    failure: str | None = None
    """The full account of ``decision.error``."""

    @property
    def answer(self) -> Answer | None:
        """The draft with its tool calls."""
        if self.draft is None:
            return None
        reason, calls = self.finish_reason or "stop", self.draft_tool_calls
        return Answer(self.draft, reason, tool_calls=calls, refused=self.refused)

    @property
    def editable(self) -> str:
        """What a correction starts from: the tool calls as JSON, or the draft without thinking."""
        if self.draft_tool_calls:
            return Answer("", tool_calls=self.draft_tool_calls).content
        return without_reasoning(self.draft or "")

    def document(self, *, calibration: bool = False) -> dict[str, Any]:
        """JSON data, with the decision's fields at the top. A calibration can be large."""
        revision = {"policy": self.revision.policy, "signal_version": self.revision.signal_version}
        if calibration:
            revision["calibration"] = self.revision.calibration
        data = self.model_dump(mode="json")
        return {**data.pop("decision"), **data, "policy_revision": revision}


class Entry(Evidence, frozen=True):
    """A decision with its request, its evidence, and what people made of it."""

    seq: int
    """Its place in the chain."""
    stored: Literal["text", "digests", "erased"]
    sampled: bool
    """It was drawn at random for a spot check."""
    waiting: Waiting | None
    question: str = ""
    messages: tuple[dict[str, Any], ...] = ()
    context: tuple[str, ...] | None = None
    """The passages that the caller named."""
    params: dict[str, Any] = {}
    settings: dict[str, Any] | None = None
    """The sampling settings that were in force, if they are known."""
    user: str | None = None
    tags: dict[str, str] = {}
    trace_id: str | None = None
    escalation: Evidence | None = None
    review: Review | None = None
    labels: tuple[Label, ...] = ()
    correct: bool | None = None
    """The latest label from a reviewer or, without one, from the application."""
    spans: tuple[tuple[int, int], ...] | None = None
    """Those of that label."""
    salt: str | None = Field(None, repr=False)
    """What its digests were salted with, if it stores digests."""

    @property
    def unfinished(self) -> bool:
        """The request is still running, or its process died. Some text may have been served."""
        return isinstance(self.decision, Unfinished)

    @property
    def final(self) -> Evidence:
        """The draft that reviews and labels are about: the stronger model's, if one was asked."""
        return self.escalation or self

    @property
    def request(self) -> Request:
        asked = [text_of(message) for message in self.messages if message["role"] == "user"]
        is_found = asked and self.question in asked[-1]
        reword = self.question if is_found else None
        return Request(self.messages, self.params, reword=reword, context=self.context)

    @property
    def images(self) -> list[str]:
        """The URLs of the request's images."""
        return Request(self.messages).images

    def digest(self, text: str) -> str | None:
        """What ``text`` would be stored as here, under ``store: digests``."""
        return self.salt and text_digest(self.salt, text)

    def document(self, *, calibration: bool = False) -> dict[str, Any]:
        second = self.escalation and self.escalation.document(calibration=calibration)
        return super().document(calibration=calibration) | {"escalation": second}


class Summary(BaseModel, frozen=True):
    """A line in a list. Its texts are cut to their first 500 characters."""

    id: str
    created_at: datetime
    action: StoredAction
    rule: str | None
    policy: str
    revision: str
    model: str
    mode: Mode
    released: bool
    checked: bool
    failed: bool
    sampled: bool
    signals: dict[str, float]
    unchecked: Unchecked | None = None
    question: str
    message: str = ""
    """The last user message, of which ``question`` is the part that probes reword."""
    draft: str
    user: str | None = None
    tags: dict[str, str]
    erased: bool
    correct: bool | None
    waiting: Waiting | None
    claimed_by: str | None = None
    """The reviewer who has it open."""


class Outcome(BaseModel, frozen=True):
    """What an application may show for a decision now. It holds no draft that is withheld."""

    decision_id: str
    action: StoredAction
    status: Status
    released: bool
    """Whether ``text`` and ``tool_calls`` hold an answer."""
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    resolved_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class Start:
    """All that is known of a request before its first text."""

    revision: Revision
    request: Request
    model: str
    user: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    trace_id: str | None = None
    id: str = field(default_factory=lambda: uuid4().hex)
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    def finish(self, record: Record) -> Record:
        """The record as this request's outcome: with its id, time, user, tags and trace."""
        decision = record.decision.model_copy(update={"id": self.id, "created_at": self.created_at})
        return replace(
            record, decision=decision, user=self.user, tags=self.tags, trace_id=self.trace_id
        )

    def unfinished(self) -> Record:
        """What the log holds until the outcome arrives."""
        decision = Unfinished(
            text="",
            released=False,
            rule=None,
            reason="No outcome is recorded: the request is still running, or its process died.",
            signals={},
            checked=False,
            calls=0,
            probes_used=0,
            usage=Usage(),
            timings=Timings(draft_ms=0, check_ms=0, total_ms=0),
            model=self.model,
            policy=self.revision.policy["name"],
            revision=self.revision.id,
            mode=self.revision.policy.get("mode", "enforce"),
        )
        return self.finish(Record(decision, self.revision, self.request, None))


class UnknownDecision(InputError):
    """The log holds no decision with that id."""


class AlreadyResolved(InputError):
    """Someone else reviewed the draft first."""


class CopiesRemain(AuditError):
    """Text was erased from the tables, but a reader kept it from being overwritten on disk."""
