"""A request whose text leaves before its decision, and which therefore needs its row first."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from uuid import uuid4

from guardrail.audit.entry import Unfinished
from guardrail.judging.record import Record, Revision
from guardrail.values.answer import Usage
from guardrail.values.decision import Timings
from guardrail.values.request import Request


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
