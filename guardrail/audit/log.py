"""The audit log's public face. The work is done in the modules beside it.

Open a log, and commit to it: the part of ``AuditLog`` that a guard uses.
"""

from __future__ import annotations

import builtins
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self, TextIO, TypeAlias

import sqlalchemy as sa

from guardrail.audit import export, privacy, retention
from guardrail.audit.analytics.drift import Drift, drift
from guardrail.audit.analytics.replay import Replay, replay
from guardrail.audit.analytics.stats import Stats, stats
from guardrail.audit.entry import Entry, Outcome, ReviewVerdict, Start, Summary, Waiting
from guardrail.audit.integrity.chain import Chain, SigningKeys
from guardrail.audit.integrity.verify import Verification, verify
from guardrail.audit.review import verdicts as queueing
from guardrail.audit.review import verdicts as review
from guardrail.audit.review import webhooks
from guardrail.audit.review.spans import Spans
from guardrail.audit.storage import decode, query, schema
from guardrail.audit.storage.content import user_link
from guardrail.audit.storage.database import Database
from guardrail.audit.storage.query import Filter, Selection, Time
from guardrail.audit.writer import Writer, is_large
from guardrail.base.errors import InputError, PolicyError, unknown
from guardrail.pipeline.record import Record, Revision
from guardrail.policy.calibration import Calibration
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.policy.settings import AuditSettings
from guardrail.values.request import Request

_URL_VARIABLE = "GUARDRAIL_AUDIT_URL"


class OpenLog:
    def __init__(
        self,
        url: str | None = None,
        *,
        key: str | None = None,
        timeout: float = 30,
        create: bool = True,
    ) -> None:
        if not isinstance(url, str | None):
            raise PolicyError('an audit log is given by its URL, such as "sqlite:///guardrail.db"')
        url = url or os.environ.get(_URL_VARIABLE) or AuditSettings().url
        self._is_environments = url == os.environ.get(_URL_VARIABLE)
        self._options = {"key": key, "timeout": timeout, "create": create}
        self._database = Database(url, timeout=timeout, create=create)
        self._chain = Chain(self._database, SigningKeys.of(key))
        self._writer, self._writer_of_large = Writer(self._chain), Writer(self._chain)
        self._reader = decode.Reader()

    @classmethod
    def for_policy(
        cls, policy: PolicyLike, audit: Self | str | None = None, *, create: bool = True
    ) -> Self:
        """The log that a guard would use: ``audit``, else the environment's, else the policy's."""
        settings = Policy.load(policy).audit
        privacy.load_redactor(settings.redactor)
        if isinstance(audit, OpenLog):
            return audit
        return cls(audit or os.environ.get(_URL_VARIABLE) or settings.url, create=create)

    def __repr__(self) -> str:
        return f"AuditLog({self._database.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds no secret from the environment: that is read again where it is loaded."""
        database = self._database
        is_secret = self._is_environments and not database.is_sqlite
        return _reopen, (type(self), None if is_secret else database.address, self._options)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def commit(self, record: Record) -> None:
        """Return once the decision is on disk, or raise ``AuditError``."""
        await self._writer_for(record.request).commit(record)

    async def begin(self, start: Start) -> None:
        """Commit a request's row before its decision. It is unfinished until `commit`."""
        await self._writer_for(start.request).commit(start.unfinished())

    def _writer_for(self, request: Request) -> Writer:
        return self._writer_of_large if is_large(request) else self._writer

    async def ready(self, *, fresh: bool = False) -> None:
        """Raise ``AuditError`` if the log cannot be written: it is full, locked or read-only.

        This costs nothing while decisions are being written, and else one trial write. ``fresh``
        is for a health check: it trusts only the last second's writes, and waits only 2 seconds.
        """
        timeout = self._database.timeout
        await (self._writer.ready(1, min(2, timeout)) if fresh else self._writer.ready(10, timeout))

    def ping(self) -> None:
        """Raise ``AuditError`` unless the log can be reached, with the right schema and key."""
        self._chain.check()

    def close(self) -> None:
        """Close idle connections. Further use opens new ones."""
        self._database.close()


def _reopen(kind: type[OpenLog], url: str | None, options: dict[str, Any]) -> OpenLog:
    if not (url or os.environ.get(_URL_VARIABLE)):
        raise PolicyError(f"this copy's audit log was named by {_URL_VARIABLE}. Set it here too.")
    return kind(url, **options)


Progress: TypeAlias = Callable[[int], None] | None
"""Is told now and then how many rows are done."""


class AuditLog(OpenLog):
    """A log in SQLite or PostgreSQL, for any number of threads and processes.

    Nothing is opened until first use. ``url`` and ``key`` default to ``GUARDRAIL_AUDIT_URL`` and
    ``GUARDRAIL_AUDIT_KEY``. ``timeout`` is how many seconds a decision waits for its row. With
    ``create=False``, a log that does not exist yet is an error.
    """

    def get(self, decision_id: str) -> Entry:
        """A decision with all its evidence, or ``UnknownDecision``."""
        with self._database.reading() as connection:
            return self._entry(connection, decision_id)

    def complete_id(self, start: str) -> str:
        """The one id that starts like this. It is for operators: a short id can be guessed."""
        with self._database.reading() as connection:
            return query.complete_id(connection, start)

    def list(
        self, where: Filter | None = None, limit: int = 50, before: str | None = None
    ) -> builtins.list[Summary]:
        """A page of decisions, newest first. For the next, give the last one's id as ``before``."""
        with self._database.reading() as connection:
            last = query.decision_row(connection, before) if before else None
            page = self._select(where).newest(connection, _limit(limit), last)
            return decode.summaries(connection, page)

    def entries(self, where: Filter | None = None) -> Iterator[Entry]:
        """Stream whole entries, oldest first."""
        return self._reader.stream(self._database, self._select(where))

    def labelled(self, where: Filter | None = None) -> Iterator[Entry]:
        """Stream the entries that have a label and their text, for calibration.

        Here ``sampled`` holds only for a spot check that a reviewer labelled. Feedback is never
        a random sample, since users choose when to give it.
        """
        judged = sa.select(schema.events.c.decision_seq).where(schema.events.c.correct.isnot(None))
        selection = self._select(where, schema.decisions.c.seq.in_(judged))
        for entry in self._reader.stream(self._database, selection):
            is_whole = entry.final.draft is not None and entry.decision.unchecked != "cancelled"
            if entry.stored == "text" and is_whole:
                is_reviewed = any(label.source != "feedback" for label in entry.labels)
                yield entry.model_copy(update={"sampled": entry.sampled and is_reviewed})

    def export(
        self,
        out: TextIO,
        where: Filter | None = None,
        *,
        format: Literal["jsonl", "csv"] = "jsonl",
        progress: Progress = None,
    ) -> int:
        """Write entries to an open file, oldest first, and return their number."""
        if format not in ("jsonl", "csv"):
            raise InputError(unknown("format", format, ("jsonl", "csv")))
        entries = export.counted(self.entries(where), progress)
        if format == "jsonl":
            return export.write_json_lines(entries, out)
        stored = query.scan(self._database, where, ["signals"])
        signals = {name for row in stored for name in json.loads(row["signals"])}
        return export.write_csv(entries, sorted(signals), out)

    def queue(
        self,
        kind: Waiting | None = None,
        limit: int = 50,
        after: str | None = None,
        *,
        policy: str | None = None,
    ) -> builtins.list[Summary]:
        """A page of the drafts that wait for a reviewer, oldest first."""
        line = queueing.Line(kind, policy)
        with self._database.reading() as connection:
            later = schema.queue.c.seq > (_place(connection, after) or 0)
            return decode.summaries(connection, line.page(connection, _limit(limit), later))

    def queue_size(self, *, policy: str | None = None) -> dict[str, int]:
        with self._database.reading() as connection:
            return queueing.Line(policy=policy).sizes(connection)

    def claim(
        self,
        reviewer: str,
        decision_id: str | None = None,
        *,
        session: str | None = None,
        kind: Waiting | None = None,
        policy: str | None = None,
        after: str | None = None,
    ) -> str | None:
        """Hold a waiting draft for ten minutes, so that others are given another. Return its id.

        That is ``decision_id``, or the first free one ``after`` an id, or the one held already, or
        the oldest free one. ``session`` tells apart reviewers of one name.
        """
        line = queueing.Line(kind, policy)
        with self._chain.appending() as end:
            places = (_place(end.connection, one) for one in (decision_id, after))
            seq = queueing.claim(end.connection, line, reviewer, session or reviewer, *places)
            ids = sa.select(schema.decisions.c.id).where(schema.decisions.c.seq == seq)
            claimed: str | None = end.connection.scalar(ids)
            return claimed

    def resolve(
        self,
        decision_id: str,
        verdict: ReviewVerdict,
        *,
        reviewer: str | None = None,
        text: str | None = None,
        spans: Spans | None = None,
        note: str | None = None,
        deliver: bool = True,
    ) -> Outcome:
        """Approve, trim, correct or reject a waiting draft, or raise ``AlreadyResolved``.

        ``spans`` mark what is wrong in it, and `trim` releases the rest. The webhook is tried once,
        unless ``deliver`` is false. Retries are the job of `deliver`.
        """
        with self._chain.appending() as end:
            entry = self._entry(end.connection, decision_id)
            review.resolve(end, entry, verdict, text, review.Remarks(reviewer, note, spans))
        if deliver and entry.waiting == "escalation":
            webhooks.deliver(self._database, self._to_deliver, only=entry.seq)
        return self.outcome(decision_id)

    def outcome(self, decision_id: str) -> Outcome:
        """What the application may show now."""
        return review.outcome(self.get(decision_id))

    def label(
        self,
        decision_id: str,
        correct: bool,
        *,
        spans: Spans | None = None,
        reviewer: str | None = None,
        note: str | None = None,
    ) -> None:
        """Say whether a draft was right and, with ``spans``, where not. The latest label counts."""
        self._label(decision_id, "label", correct, review.Remarks(reviewer, note, spans))

    def feedback(
        self,
        decision_id: str,
        correct: bool,
        *,
        spans: Spans | None = None,
        note: str | None = None,
    ) -> None:
        """A user's label, with ``spans`` into the text they got. It is never a spot check."""
        self._label(decision_id, "feedback", correct, review.Remarks(None, note, spans))

    def deliver(self, *, force: bool = False) -> webhooks.Deliveries:
        """Send the webhooks that are due or, with ``force``, all that are undelivered."""
        return webhooks.deliver(self._database, self._to_deliver, force=force)

    def stats(self, where: Filter | None = None, by: str | None = None) -> builtins.list[Stats]:
        """Totals, as a whole or by a period such as "day", a column such as "model", or tag:KEY."""
        return stats(self._database, where, by)

    def signals(
        self, where: Filter | None = None, limit: int = 5000
    ) -> dict[str, builtins.list[float]]:
        """Each signal's values in the latest decisions, newest first."""
        values = defaultdict(list)
        for row in query.scan(self._database, where, ["signals"], limit=limit):
            for name, value in json.loads(row["signals"]).items():
                values[name].append(value)
        return dict(values)

    def drift(
        self, where: Filter | None = None, *, window: int = 1000, false_alarm_rate: float = 0.01
    ) -> builtins.list[Drift]:
        """Test each policy's latest ``window`` decisions against its calibration."""
        return drift(self._database, where or Filter(), window, false_alarm_rate)

    def replay(
        self,
        policy: PolicyLike,
        where: Filter | None = None,
        *,
        examples: int = 3,
        limit: int | None = None,
        calibration: Calibration | None = None,
        progress: Progress = None,
    ) -> Replay:
        """What ``policy`` would have changed in all, or the latest ``limit``, decisions.

        ``calibration`` takes the place of the policy's file.
        """
        tried = Policy.load(policy)
        return replay(self._database, tried, calibration, where, _limit(examples), limit, progress)

    def verify(self, head: str | None = None, *, progress: Progress = None) -> Verification:
        """Check the whole chain, and that it passes through a ``head`` from an earlier check."""
        return verify(self._chain, head, progress)

    def erase(self, decision_id: str | None = None, *, user: str | None = None) -> int:
        """Remove all that is textual or personal of a decision, or of a user's. Say of how many."""
        if (decision_id is None) == (user is None):
            raise InputError("say what to erase: either a decision's id or a user")
        seq, links = schema.decisions.c.seq, schema.links.c
        if user is not None:
            theirs = sa.select(links.seq).where(links.digest == user_link(user))
            return retention.erase(self._chain, seq.in_(theirs))
        with self._database.reading() as connection:
            row = query.decision_row(connection, str(decision_id))
        return retention.erase(self._chain, seq == row["seq"])

    def prune(self, older_than: Time) -> retention.Pruned:
        """Remove the decisions from before a moment, or older than an age such as "90d"."""
        return retention.prune(self._chain, query.moment(older_than))

    def _select(self, where: Filter | None, *conditions: Any) -> Selection:
        return Selection(where, *conditions, is_sqlite=self._database.is_sqlite)

    def _entry(self, connection: sa.Connection, decision_id: str) -> Entry:
        return self._reader.entries(connection, [query.decision_row(connection, decision_id)])[0]

    def _label(self, decision_id: str, kind: str, correct: bool, remarks: review.Remarks) -> None:
        with self._chain.appending() as end:
            review.label(end, self._entry(end.connection, decision_id), kind, correct, remarks)

    def _to_deliver(self, decision_id: str) -> tuple[Outcome, Revision]:
        entry = self.get(decision_id)
        return review.outcome(entry), entry.revision


def _place(connection: sa.Connection, decision_id: str | None) -> int | None:
    return query.decision_row(connection, decision_id)["seq"] if decision_id else None


def _limit(limit: int) -> int:
    if not 0 <= limit <= 10_000:
        raise InputError(f"a page holds 0 to 10,000 decisions, not {limit:,}. For more, export.")
    return limit
