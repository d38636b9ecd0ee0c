"""The values that go into and come out of the audit log, and its errors.

All but `Outcome` can hold a withheld draft, and so are for operators only.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias
from uuid import uuid4

from pydantic import BaseModel, Field, InstanceOf, SerializeAsAny, computed_field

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

STATUS_AFTER: dict[ReviewVerdict, Status] = {
    "approve": "approved",
    "trim": "trimmed",
    "correct": "corrected",
    "reject": "rejected",
}
_REJECTED = "I cannot answer that."


class Unfinished(Decision):
    """A placeholder for the decision on a request that is logged but has no outcome yet."""

    action: Literal["unfinished"] = "unfinished"  # type: ignore[assignment]


class StoredProbe(BaseModel, frozen=True):
    """A call that a detector made, to reword a question, sample an answer or ask the judge."""

    kind: str
    prompt: str
    answer: str | None
    refused: bool
    error: str | None
    wording: int
    temperature: float | None


class Review(BaseModel, frozen=True):
    """A reviewer's verdict on a draft that was waiting."""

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
    """Whether the answer was right, after any `trim` or `revise`. A review also adds one."""

    correct: bool
    spans: tuple[tuple[int, int], ...] | None = None
    """Where the stored draft is wrong, including text that was cut or replaced."""
    rest_correct: bool | None = Field(None, exclude=True)
    """True if only the `spans` were called wrong, and all of them were cut."""
    source: Literal["review", "label", "feedback"]
    reviewer: str | None = None
    note: str | None = None
    created_at: datetime


class StoredAttempt(BaseModel, frozen=True):
    """Another text that was checked for the same request, with what the detectors found."""

    draft: str
    tool_calls: tuple[ToolCall, ...]
    parts: tuple[PartScore, ...]
    signals: dict[str, float]


def is_doubtful(part: PartScore) -> bool:
    """Whether an operator should look at a part: it is doubted, or some evidence is against it."""
    return part.is_doubted or any(quote.stance == "contradicted" for quote in part.quotes)


class Evidence(BaseModel, frozen=True):
    """One model's draft, with the decision on it and what the detectors found."""

    decision: SerializeAsAny[Decision]
    """The decision, as it was stored."""
    revision: InstanceOf[Revision] = Field(repr=False, exclude=True)
    """The policy and calibration that were in force."""
    draft: str | None = None
    """The model's whole answer with any reasoning, or `None` if there is none or it was erased."""
    draft_tool_calls: tuple[ToolCall, ...] = ()
    """The tool calls in the draft."""
    edited: str | None = None
    """The text after a `trim` or `revise`, without its note, even if the mode did not serve it."""
    mended: StoredAttempt | None = None
    """The draft with its replacements, and the second check of it, whether or not it passed."""
    doubted_call: StoredAttempt | None = None
    """The first reply, if its tool call went back to the model. `draft` is then the second."""
    finish_reason: str | None = None
    """Why the model stopped."""
    refused: bool = False
    """Whether the provider marked the draft as a refusal."""
    filtered: bool = False
    """Whether the stored draft differs from the written one, so that offsets no longer fit it."""
    probes: tuple[StoredProbe, ...] = ()
    """The detectors' calls and their answers, including the judge's."""
    parts: tuple[PartScore, ...] = ()
    """The scores and evidence of each part, such as a sentence, once for each detector.

    Offsets are into the draft as it was written. A `reason` can repeat withheld text. Entries of
    signal version 1 have only `label`, `text` and `score`.
    """
    tokens: tuple[TokenScore, ...] = ()
    """The scores of each token, from a detector that gives them."""
    failure: str | None = None
    """The full description of `decision.error`."""

    @property
    def answer(self) -> Answer | None:
        """The draft with its tool calls."""
        if self.draft is None:
            return None
        reason, calls = self.finish_reason or "stop", self.draft_tool_calls
        return Answer(self.draft, reason, tool_calls=calls, refused=self.refused)

    @property
    def has_failed(self) -> bool:
        """Whether the model gave no draft, or broke off."""
        return self.decision.error is not None and self.finish_reason in (None, "error")

    def fate(self, part: PartScore) -> Literal["cut", "replaced", ""]:
        """Say what `trim` or `revise` did to one of `parts`."""

        def is_in(spans: Iterable[tuple[int, int]]) -> bool:
            return part.start is not None and any(start <= part.start < end for start, end in spans)

        decision = self.decision
        return "replaced" if is_in(decision.replaced) else "cut" if is_in(decision.removed) else ""

    @property
    def editable(self) -> str:
        """The text that a reviewer edits: tool calls as JSON, or the draft without reasoning."""
        if self.draft_tool_calls:
            return Answer("", tool_calls=self.draft_tool_calls).content
        return without_reasoning(self.draft or "")

    def document(self, *, calibration: bool = False) -> dict[str, Any]:
        """Return JSON data with the decision's fields at the top, and the `calibration` if true."""
        revision = {"policy": self.revision.policy, "signal_version": self.revision.signal_version}
        if calibration:
            revision["calibration"] = self.revision.calibration
        data = self.model_dump(mode="json")
        return {**data.pop("decision"), **data, "policy_revision": revision}


class Entry(Evidence, frozen=True):
    """A stored decision with its request, its evidence, and any review and labels."""

    seq: int
    """Its row number in the hash chain."""
    stored: Literal["text", "digests", "erased"]
    """The form in which its texts are kept."""
    sampled: bool
    """Whether it was drawn at random for a spot check."""
    waiting: Waiting | None
    """Why it is in the review queue, if it is."""
    question: str = ""
    """The part of the last user message that probes reword."""
    messages: tuple[dict[str, Any], ...] = ()
    """The request's chat messages."""
    context: tuple[str, ...] | None = None
    """The context passages that the caller passed."""
    params: dict[str, Any] = {}
    """The request's own model parameters."""
    settings: dict[str, Any] | None = None
    """The sampling settings that were in force, if they are known."""
    user: str | None = None
    """The user that the caller passed."""
    tags: dict[str, str] = {}
    """The tags that the caller passed."""
    trace_id: str | None = None
    """The OpenTelemetry trace of the request."""
    escalation: Evidence | None = None
    """The stronger model's draft and its evidence, if one was asked."""
    review: Review | None = None
    """The reviewer's verdict, if there is one."""
    labels: tuple[Label, ...] = ()
    """All labels, oldest first."""
    correct: bool | None = None
    """The latest label from a reviewer or, without one, from the application, as it was given."""
    spans: tuple[tuple[int, int], ...] | None = None
    """Where that label says that the draft is wrong."""
    salt: str | None = Field(None, repr=False)
    """The salt of its digests, under `store: digests`."""

    @property
    def label(self) -> Label | None:
        """The label that counts: a reviewer's latest or, without one, the application's."""
        reviewed = [label for label in self.labels if label.source != "feedback"]
        return next(reversed(reviewed or self.labels), None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def answer_correct(self) -> bool | None:
        """Whether the answer is right: the draft after any `trim` or `revise`, in every mode."""
        label, decision = self.label, self.decision
        is_edit_unseen = decision.removed and decision.mode != "enforce"
        if label is None or (is_edit_unseen and label.source == "feedback"):
            return None
        return label.rest_correct or label.correct

    @computed_field  # type: ignore[prop-decorator]
    @property
    def draft_correct(self) -> bool | None:
        """Whether the draft was right as the model wrote it, or `None` if no label tells."""
        # An escalation's verdict is about the whole draft, even if its stream was broken off.
        is_verdict = self.decision.awaits_review and self.label and self.label.source == "review"
        if self.answer_correct is None or is_verdict or not self.decision.removed:
            return self.correct
        is_wrong = self.spans or not (self.answer_correct or self.decision.replaced)
        return False if is_wrong else None

    @property
    def outcome(self) -> Outcome:
        """What the caller may be shown now. Reviewing a spot check does not change that."""
        decision, review, answer = self.decision, self.review, self.final.answer
        shown: dict[str, Any] = {"status": "final", "released": False, "text": ""}
        if self.stored == "erased":
            shown["status"] = "erased"
        elif self.unfinished:
            shown["status"] = "unfinished"
        elif not (decision.awaits_review and review):
            shown["status"] = "pending" if decision.awaits_review else "final"
            if not decision.released:
                shown["text"] = decision.message or ""
            elif self.stored == "text":
                shown.update(released=True, text=decision.text, tool_calls=decision.tool_calls)
        else:
            shown.update(status=STATUS_AFTER[review.verdict], resolved_at=review.created_at)
            if review.verdict == "approve" and answer:
                text = without_reasoning(answer.text)
                shown.update(released=True, text=text, tool_calls=answer.tool_calls)
            elif review.tool_calls:
                shown.update(released=True, tool_calls=review.tool_calls)
            else:
                shown.update(released=review.text is not None, text=review.text or _REJECTED)
        return Outcome(decision_id=decision.id, action=decision.action, **shown)

    @property
    def delivered(self) -> str:
        """The text that the caller got. One who left, or got an error, saw no message."""
        text, decision = self.outcome.text, self.decision
        is_cut_short = self.has_failed or decision.unchecked == "cancelled"
        return text.removesuffix(decision.message or "").rstrip() if is_cut_short else text

    @property
    def unfinished(self) -> bool:
        """Whether the request is still running or its process died. Text may have been served."""
        return isinstance(self.decision, Unfinished)

    @property
    def final(self) -> Evidence:
        """The draft that reviews and labels are about: the stronger model's, if one was asked."""
        return self.escalation or self

    @property
    def request(self) -> Request:
        """The request, rebuilt from what is stored."""
        asked = [text_of(message) for message in self.messages if message["role"] == "user"]
        is_found = asked and self.question in asked[-1]
        reword = self.question if is_found else None
        return Request(self.messages, self.params, reword=reword, context=self.context)

    @property
    def images(self) -> list[str]:
        """The URLs of the request's images."""
        return Request(self.messages).images

    def digest(self, text: str) -> str | None:
        """Return what `text` would be stored as under `store: digests`, or else `None`.

        `entry.digest(text) == entry.draft` proves what a draft was.
        """
        return self.salt and text_digest(self.salt, text)

    def document(self, *, calibration: bool = False) -> dict[str, Any]:
        """Return the entry as JSON data, as exported, with its `calibration` if that is true."""
        second = self.escalation and self.escalation.document(calibration=calibration)
        return super().document(calibration=calibration) | {"escalation": second}


class Summary(BaseModel, frozen=True):
    """One line in a list of decisions, with its texts cut to their first 500 characters.

    The fields that are not described here mean the same as in `Decision` and `Entry`.
    """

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
    """Whether the decision has an error."""
    error: str | None = None
    sampled: bool
    signals: dict[str, float]
    unchecked: Unchecked | None = None
    question: str
    message: str = ""
    """The last user message, of which `question` is the part that probes reword."""
    draft: str
    user: str | None = None
    tags: dict[str, str]
    erased: bool
    """Whether its texts were erased."""
    correct: bool | None
    """Whether the answer is labelled as right, as in `Entry.answer_correct`."""
    waiting: Waiting | None
    claimed_by: str | None = None
    """The reviewer who has reserved it."""


class Outcome(BaseModel, frozen=True):
    """What an application may show for a decision now. It holds no draft that is withheld."""

    decision_id: str
    """The decision's id."""
    action: StoredAction
    """The action that the policy took."""
    status: Status
    """`final` if no person was asked, `pending` while one is awaited, and then the review's result.

    It is `erased` after an erasure, and `unfinished` while no decision is recorded.
    """
    released: bool
    """Whether `text` and `tool_calls` hold an answer."""
    text: str
    """The answer, or the message that stands in for it, such as the holding message.

    It is empty if the status is `erased` or `unfinished`. Under `store: digests` it has no answer.
    """
    tool_calls: tuple[ToolCall, ...] = ()
    """The tool calls that are released."""
    resolved_at: datetime | None = None
    """When a reviewer gave the verdict."""


@dataclass(frozen=True, kw_only=True)
class Start:
    """A request that is logged before its decision, because its text is released first."""

    revision: Revision
    request: Request
    model: str
    user: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    trace_id: str | None = None
    id: str = field(default_factory=lambda: uuid4().hex)
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    def finish(self, record: Record) -> Record:
        """Return the record with this request's id, time, user, tags and trace id."""
        decision = record.decision.model_copy(update={"id": self.id, "created_at": self.created_at})
        return replace(
            record, decision=decision, user=self.user, tags=self.tags, trace_id=self.trace_id
        )

    def unfinished(self) -> Record:
        """Return the placeholder record that the log holds until the decision is made."""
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
