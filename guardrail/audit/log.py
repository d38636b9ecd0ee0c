"""`AuditLog`: the one entry point for writing, reading, reviewing and maintaining the log."""

from __future__ import annotations

import builtins
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, Self, TextIO, TypeAlias

import sqlalchemy as sa

from guardrail.audit import export, privacy, retention
from guardrail.audit.analytics.bound import ErrorBound, bounds
from guardrail.audit.analytics.drift import Drift, drift
from guardrail.audit.analytics.replay import Replay, replay
from guardrail.audit.analytics.stats import Stats, stats
from guardrail.audit.entry import Entry, Outcome, ReviewVerdict, Start, Summary, Waiting
from guardrail.audit.review import labels, webhooks
from guardrail.audit.review.labels import NewLabel, Spans
from guardrail.audit.review.queue import ReviewQueue, resolve
from guardrail.audit.storage import decode, query, schema
from guardrail.audit.storage.chain import Chain, SigningKeys
from guardrail.audit.storage.content import user_link
from guardrail.audit.storage.database import Database
from guardrail.audit.storage.query import Filter, Selection, Time
from guardrail.audit.storage.verify import Verification, verify
from guardrail.audit.writer import Writer, size_of
from guardrail.base.errors import InputError, PolicyError, unknown
from guardrail.pipeline.record import Record, Revision
from guardrail.policy.calibration import Calibration
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.policy.settings import AuditSettings

Progress: TypeAlias = Callable[[int], None] | None
"""A callback that is called now and then with the number of rows done."""
_URL_VARIABLE = "GUARDRAIL_AUDIT_URL"
_LARGE = 500_000
"""A request of this many bytes is so slow to encode that other rows should not wait behind it."""


class AuditLog:
    """A tamper-evident log of decisions in SQLite or PostgreSQL, safe across threads and processes.

    The log holds withheld drafts, so it is for operators: pass only an `Outcome` on to a user.
    Nothing is opened until first use, which also runs any migration. Its tables start with
    `guardrail_`, and several policies can share them. SQLite needs FTS5. Every method raises
    `AuditError` if the database fails, and `UnknownDecision` for an id that it does not hold.

    A page of decisions takes about the same time at any size of log. `stats`, `export` and `replay`
    read every decision that their filter chooses, in constant memory.

    The database's URL is never stored. The values of `OPENAI_API_KEY` and of settings such as
    `api_key` and `default_headers` are stored as `[key]`. Under a redactor, a part, quote or reason
    with hidden words is stored empty, as are the judge's prompt and reply if the redactor changed
    the draft, a source or a probe's answer.

    Args:
        url: The database. By default `GUARDRAIL_AUDIT_URL`, or else `sqlite:///guardrail.db`.
        key: The secret that signs the hash chain. By default `GUARDRAIL_AUDIT_KEY`.
        timeout: How many seconds a decision waits for its row. A row that timed out may still
            arrive, so a row can lack its answer, but an answer never lacks its row.
        create: Whether to create a log that does not exist. If not, using one is an `InputError`.

    Raises:
        PolicyError: The URL names neither SQLite nor PostgreSQL, or the driver is missing.
    """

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
        self._is_from_environment = url == os.environ.get(_URL_VARIABLE)
        self._options = {"key": key, "timeout": timeout, "create": create}
        self._database = Database(url, timeout=timeout, create=create)
        self._chain = Chain(self._database, SigningKeys.of(key))
        self._writer, self._writer_of_large = Writer(self._chain), Writer(self._chain)
        self._reader = decode.Reader(self._database)

    @classmethod
    def for_policy(
        cls, policy: PolicyLike, audit: Self | str | None = None, *, create: bool = True
    ) -> Self:
        """Open the log that a guard with this policy would use, and load the policy's redactor.

        Args:
            policy: A policy, or anything that `Policy.load` takes.
            audit: A log or a URL, in place of `GUARDRAIL_AUDIT_URL` and the policy's `audit.url`.
            create: Whether to create a log that does not exist.

        Raises:
            PolicyError: The policy or its redactor does not load.
        """
        settings = Policy.load(policy).audit
        privacy.load_redactor(settings.redactor)
        if isinstance(audit, AuditLog):
            return audit
        return cls(audit or os.environ.get(_URL_VARIABLE) or settings.url, create=create)

    def __repr__(self) -> str:
        return f"AuditLog({self._database.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without secrets from the environment, which are read again on unpickling."""
        database = self._database
        is_secret = self._is_from_environment and not database.is_sqlite
        return _reopen, (type(self), None if is_secret else database.address, self._options)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def commit(self, record: Record) -> None:
        """Write a decision's `record`, and return once it is on disk. A guard calls this."""
        await self._write(record)

    async def begin(self, start: Start) -> None:
        """Write a request's `start` before its decision. It is unfinished until `commit`."""
        await self._write(start.unfinished())

    async def _write(self, record: Record) -> None:
        writer = self._writer if size_of(record.request, _LARGE) < _LARGE else self._writer_of_large
        await writer.write(record, self._database.timeout)

    async def ready(self, *, fresh: bool = False) -> None:
        """Raise `AuditError` if the log cannot be written because it is full, locked or read-only.

        This costs nothing while decisions are being written, and otherwise one trial write.

        Args:
            fresh: For a health check: trust only the last second's writes, and wait only 2 seconds.
        """
        timeout = self._database.timeout
        await (self._writer.ready(1, min(2, timeout)) if fresh else self._writer.ready(10, timeout))

    def ping(self) -> None:
        """Raise `AuditError` unless the log can be reached, with the right schema and key."""
        self._chain.check()

    def close(self) -> None:
        """Close idle connections. Further use opens new ones."""
        self._database.close()

    def get(self, decision_id: str) -> Entry:
        """Return the decision with this `decision_id`, with its request, evidence and labels."""
        with self._database.reading() as connection:
            return self._entry(connection, decision_id)

    def complete_id(self, start: str) -> str:
        """Return the one id that begins with `start`. Only operators should use short ids.

        Raises:
            InputError: No id or several begin that way, or `start` has fewer than 4 characters.
        """
        with self._database.reading() as connection:
            return query.complete_id(connection, start)

    def list(
        self, where: Filter | None = None, limit: int = 50, before: str | None = None
    ) -> builtins.list[Summary]:
        """Return a page of decisions, newest first.

        Args:
            where: Which decisions to use. By default all.
            limit: The size of the page, up to 10,000.
            before: The id of the last decision on the previous page.
        """
        with self._database.reading() as connection:
            last = query.decision_row(connection, before) if before else None
            page = Selection(self._database, where).newest(connection, _limit(limit), last)
            return decode.summaries(connection, page)

    def entries(self, where: Filter | None = None) -> Iterator[Entry]:
        """Yield the full entries that match `where`, oldest first."""
        return self._reader.stream(where)

    def labelled(self, where: Filter | None = None) -> Iterator[Entry]:
        """Yield the entries that `where` chooses and that have a label and text, for calibration.

        Here `sampled` is true only for a spot check that a reviewer labelled. Feedback is never
        a random sample, since users choose when to give it.
        """
        events = schema.events.c
        labelled = sa.select(events.decision_seq).where(events.correct.isnot(None))
        for entry in self._reader.stream(where, schema.decisions.c.seq.in_(labelled)):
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
        """Write entries to a file, oldest first.

        Args:
            out: An open text file.
            where: Which decisions to use. By default all.
            format: `jsonl` gives the decision's fields with `messages`, `context`, `params`,
                `settings`, `draft`, `probes`, `parts`, `tokens`, `review`, `labels`, `spans` and
                `policy_revision`. `csv` gives a column for each signal, and no probes, parts or
                images. A cell that looks like a formula gets a leading apostrophe.
            progress: Called now and then with the number of rows done.

        Returns:
            The number of entries written.
        """
        if format not in ("jsonl", "csv"):
            raise InputError(unknown("format", format, ("jsonl", "csv")))
        count = 0

        def entries() -> Iterator[Entry]:
            nonlocal count
            for count, entry in enumerate(self.entries(where), 1):
                yield entry
                if progress and count % 1000 == 0:
                    progress(count)

        if format == "jsonl":
            export.write_json_lines(entries(), out)
        else:
            stored = self._reader.scan(where, "signals")
            signals = {name for row in stored for name in row["signals"]}
            export.write_csv(entries(), sorted(signals), out)
        return count

    def queue(
        self,
        kind: Waiting | None = None,
        limit: int = 50,
        after: str | None = None,
        *,
        policy: str | None = None,
    ) -> builtins.list[Summary]:
        """Return a page of the drafts that wait for a reviewer, oldest first.

        Args:
            kind: `escalation` or `spot_check`. By default both.
            limit: The size of the page, up to 10,000.
            after: The id of the last decision on the previous page.
            policy: The name of one policy. By default all.
        """
        queue = ReviewQueue(kind, policy)
        with self._database.reading() as connection:
            later = schema.queue.c.seq > (_place(connection, after) or 0)
            return decode.summaries(connection, queue.page(connection, _limit(limit), later))

    def queue_size(self, *, policy: str | None = None) -> dict[str, int]:
        """Count the waiting escalations and spot checks, of the named `policy` or of all."""
        with self._database.reading() as connection:
            return ReviewQueue(policy=policy).sizes(connection)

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
        """Reserve a waiting draft for ten minutes, so that other reviewers are given another.

        Args:
            reviewer: The reviewer's name.
            decision_id: The draft to reserve. By default the one that this reviewer holds already,
                or else the oldest free one.
            session: Tells apart reviewers who have the same name.
            kind: `escalation` or `spot_check`. By default both.
            policy: The name of one policy. By default all.
            after: Reserve the first free draft after this id.

        Returns:
            The id of the reserved decision, or `None` if none is free.
        """
        queue = ReviewQueue(kind, policy)
        with self._chain.appending() as appender:
            places = (_place(appender.connection, one) for one in (decision_id, after))
            seq = queue.claim(appender.connection, reviewer, session or reviewer, *places)
            ids = sa.select(schema.decisions.c.id).where(schema.decisions.c.seq == seq)
            claimed: str | None = appender.connection.scalar(ids)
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
        """Record a reviewer's verdict on a waiting draft.

        Args:
            decision_id: The decision's id.
            verdict: `approve`, `trim`, `correct` or `reject`.
            reviewer: The reviewer's name.
            text: The correction. To correct a tool call, edit `entry.final.editable`, which has the
                form `{"name": {arguments}}`. A correction in words replaces the call.
            spans: What is wrong in the draft, as for `label`. `trim` releases the rest.
            note: A comment for other operators.
            deliver: Whether to try the webhook once now. The method `deliver` makes the retries.

        Returns:
            What the application may now show.

        Raises:
            AlreadyResolved: Someone else reviewed the draft first.
            InputError: The draft is not waiting, `text` or `spans` do not fit the verdict, or a
                trim would leave nothing or cut into code or JSON.
        """
        with self._chain.appending() as appender:
            entry = self._entry(appender.connection, decision_id)
            resolve(appender, entry, verdict, text=text, spans=spans, reviewer=reviewer, note=note)
        if deliver and entry.waiting == "escalation":
            webhooks.deliver(self._database, self.get, only=entry.seq)
        return self.outcome(decision_id)

    def outcome(self, decision_id: str) -> Outcome:
        """Return what the application may show now for the decision with this `decision_id`."""
        return self.get(decision_id).outcome

    def label(
        self,
        decision_id: str,
        correct: bool,
        *,
        spans: Spans | None = None,
        reviewer: str | None = None,
        note: str | None = None,
    ) -> None:
        """Record whether an answer is right. The latest label counts.

        The answer is the draft after any `trim` or `revise`, even if the mode did not serve it.
        After an escalation to a model, it is that model's.

        Args:
            decision_id: The decision's id.
            correct: Whether the answer is right.
            spans: Up to 1,000 `[start, end)` offsets of all that is wrong in the stored draft. If
                `trim` cut them all, the answer counts as right. By default, the spans of the
                label before are kept, unless this one calls a wrong answer right.
            reviewer: The reviewer's name.
            note: A comment for other operators.

        Raises:
            InputError: The decision has no draft, or the spans do not fit it.
        """
        self.label_all([NewLabel(decision_id, correct, spans, reviewer, note, only_spans=True)])

    def label_all(self, new: Iterable[NewLabel]) -> None:
        """Record all the `new` labels, or else none. Decisions are not written meanwhile.

        Raises:
            InputError: A label does not fit its decision, as for `label`.
        """
        self._label("label", new)

    def feedback(
        self,
        decision_id: str,
        correct: bool,
        *,
        spans: Spans | None = None,
        note: str | None = None,
    ) -> None:
        """Record a user's label. It counts only where no reviewer gave one, never as a spot check.

        Args:
            decision_id: The decision's id.
            correct: Whether the answer was right.
            spans: `[start, end)` offsets of what is wrong in the text that the user got.
            note: The user's comment.

        Raises:
            InputError: The decision has no draft, or the spans do not fit the answer.
        """
        self._label("feedback", [NewLabel(decision_id, correct, spans, note=note)])

    def deliver(self, *, force: bool = False) -> webhooks.Deliveries:
        """Send the webhooks that are due or, with `force`, all that are undelivered.

        Returns:
            The numbers `delivered`, `failed` and still `pending`, and the `errors`.
        """
        return webhooks.deliver(self._database, self.get, force=force)

    def stats(self, where: Filter | None = None, by: str | None = None) -> builtins.list[Stats]:
        """Return totals of the decisions, one `Stats` for each group.

        Args:
            where: Which decisions to use. By default all.
            by: `minute`, `hour`, `day` or `month` in UTC; `policy`, `revision`, `model`, `rule`,
                `action` or `mode`; or `tag:KEY`. By default there is one group.
        """
        return stats(self._reader, where, by)

    def bounds(
        self,
        where: Filter | None = None,
        *,
        revision: Revision | None = None,
        confidence: float = 0.9,
        max_error: float | None = None,
    ) -> builtins.list[ErrorBound]:
        """Bound the share of served answers that are wrong, for each policy and model.

        Args:
            where: Which decisions to use. By default all.
            revision: The policy as it stands, such as `guard.revision`. By default, as it was at
                its latest decision.
            confidence: The chance that a bound is never too low, however often you look.
            max_error: The target to count labels for. By default the next of 10%, 5%, 2% and 1%.

        Raises:
            InputError: `confidence` or `max_error` is not a share.
        """
        return bounds(self._reader, where or Filter(), revision, confidence, max_error)

    def failures(self, where: Filter | None = None) -> builtins.list[tuple[str, int]]:
        """Return the five commonest errors, with counts, among the latest 200 that `where` has."""
        failed = self.list(replace(where or Filter(), failed=True), 200)
        return Counter(summary.error or "erased" for summary in failed).most_common(5)

    def signals(
        self, where: Filter | None = None, limit: int = 5000
    ) -> dict[str, builtins.list[float]]:
        """Return each signal's values in the latest `limit` decisions of `where`, newest first."""
        values = defaultdict(list)
        for row in self._reader.scan(where, "signals", limit=limit):
            for name, value in row["signals"].items():
                values[name].append(value)
        return dict(values)

    def drift(
        self, where: Filter | None = None, *, window: int = 1000, false_alarm_rate: float = 0.01
    ) -> builtins.list[Drift]:
        """Test recent traffic against its calibration, and return one `Drift` for each policy.

        Args:
            where: Which decisions to use. By default all.
            window: How many checked decisions, and how many spot checks, to test for each policy.
            false_alarm_rate: The chance of an alarm for a policy whose traffic has not changed.
        """
        return drift(self._reader, where or Filter(), window, false_alarm_rate)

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
        """Report what another policy would have done with past traffic, without calling a model.

        Args:
            policy: The policy to try.
            where: Which decisions to use. By default all.
            examples: How many decisions to give as examples of each change.
            limit: Use only this many of the latest decisions.
            calibration: Replaces the policy's calibration file.
            progress: Called now and then with the number of rows done.

        Raises:
            PolicyError: The policy does not load, or the calibration was made for another.
        """
        tried = Policy.load(policy)
        return replay(self._reader, tried, calibration, where, _limit(examples), limit, progress)

    def verify(self, head: str | None = None, *, progress: Progress = None) -> Verification:
        """Read the whole hash chain, and report the first row that is not as it was written.

        Args:
            head: The `head` of an earlier verification, which the chain must pass through.
            progress: Called now and then with the number of rows done.
        """
        return verify(self._chain, head, progress)

    def erase(self, decision_id: str | None = None, *, user: str | None = None) -> int:
        """Remove the texts, images, user and tags of one decision, or of all of a user's.

        Actions, signals, costs and labels stay. On SQLite this rewrites the search index.

        Args:
            decision_id: The decision to erase.
            user: The user whose decisions to erase. Give either this or `decision_id`.

        Returns:
            The number of decisions erased.

        Raises:
            CopiesRemain: A reader kept SQLite from overwriting the text on disk.
        """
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
        """Remove old decisions altogether, even those that wait for review.

        On SQLite this rewrites the search index.

        Args:
            older_than: A time, or an age such as `90d`.

        Returns:
            How many `decisions` were removed, how many were `unreviewed`, how many more could only
            be `erased`, and whether `copies_remain` on disk.
        """
        return retention.prune(self._chain, query.moment(older_than))

    def _entry(self, connection: sa.Connection, decision_id: str) -> Entry:
        seq = query.decision_row(connection, decision_id)["seq"]
        return self._reader.entries(connection, [seq])[0]

    def _label(self, kind: str, new: Iterable[NewLabel]) -> None:
        with self._chain.appending() as appender:
            for label in new:
                entry = self._entry(appender.connection, label.decision_id)
                labels.add(appender, entry, kind, label)


def _place(connection: sa.Connection, decision_id: str | None) -> int | None:
    return query.decision_row(connection, decision_id)["seq"] if decision_id else None


def _limit(limit: int) -> int:
    if not 0 <= limit <= 10_000:
        raise InputError(f"a page holds 0 to 10,000 decisions, not {limit:,}. For more, export.")
    return limit


def _reopen(kind: type[AuditLog], url: str | None, options: dict[str, Any]) -> AuditLog:
    if not (url or os.environ.get(_URL_VARIABLE)):
        raise PolicyError(f"this copy's audit log was named by {_URL_VARIABLE}. Set it here too.")
    return kind(url, **options)
