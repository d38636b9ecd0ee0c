"""Decode stored rows into entries and summaries, with a few queries for a whole page.

A stored policy stays plain data: building a `Policy` would import names that the database supplies.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from itertools import starmap
from typing import Any

import sqlalchemy as sa
from pydantic import ValidationError

from guardrail.audit.entry import Entry, Summary, Unfinished
from guardrail.audit.storage.content import (
    EXCERPT,
    blob_digests,
    keep_blobs,
    message_of,
    restore_blobs,
)
from guardrail.audit.storage.database import Database
from guardrail.audit.storage.query import Selection, StoredRow, rows
from guardrail.audit.storage.schema import (
    UNFINISHED,
    blobs,
    contents,
    decisions,
    events,
    queue,
    revisions,
)
from guardrail.base.errors import AuditError
from guardrail.pipeline.record import Revision
from guardrail.policy.calibration import Calibration
from guardrail.values.scores import Excerpt, PartScore, Quote

TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
_PAGE = 100
_PAGE_BYTES = 16_000_000


def _latest_label(says: Any, *sources: str) -> sa.ScalarSelect[Any]:
    """What a decision's latest label from these sources says, as a column."""
    # `|| ''` keeps the planner off the index of kinds, under which it would read every label.
    mine = events.c.decision_seq == decisions.c.seq, (events.c.kind + "").in_(sources)
    query = sa.select(says).where(*mine).order_by(events.c.seq.desc())
    return query.limit(1).correlate(decisions).scalar_subquery()


REVIEWED = _latest_label(
    sa.func.coalesce(events.c.rest_correct, events.c.correct), "review", "label"
)
"""`Entry.answer_correct` as a column, if a reviewer gave the label."""
CORRECT = sa.func.coalesce(REVIEWED, _latest_label(events.c.correct, "feedback")).label("correct")
TAGS = sa.select(contents.c.tags).where(contents.c.seq == decisions.c.seq).scalar_subquery()
_LATER = (
    sa.select(decisions.c.seq, CORRECT, queue.c.kind.label("waiting"))
    .add_columns(contents.c.salt, contents.c.question, contents.c.draft, contents.c.tags)
    .add_columns(contents.c.body, queue.c.reviewer, queue.c.held_until)
    .outerjoin_from(decisions, contents, contents.c.seq == decisions.c.seq)
    .outerjoin_from(decisions, queue, queue.c.seq == decisions.c.seq)
)


class Reader:
    """Reads whole entries, and caches the policy revisions that they refer to."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._revisions: dict[str, Revision] = {}

    def revision(self, digest: str, connection: sa.Connection | None = None) -> Revision:
        """Return a stored revision. Inside a transaction, pass its `connection`."""
        if (revision := self._revisions.get(digest)) is None:
            query = sa.select(revisions.c.document).where(revisions.c.digest == digest)
            with nullcontext(connection) if connection else self.database.reading() as opened:
                document = opened.scalar(query)
            try:
                revision = Revision(**json.loads(document or ""))
            except (ValueError, TypeError):
                raise AuditError(_damaged("a policy revision")) from None
            if len(self._revisions) >= 64:
                self._revisions.clear()
            self._revisions[digest] = revision
        return revision

    def stream(self, selection: Selection) -> Iterator[Entry]:
        """The chosen entries, oldest first, a page per transaction."""
        last, size = None, _PAGE
        while True:
            with self.database.reading() as connection:
                query = selection.page([decisions], size, last, newest_first=False)
                if not (page := rows(connection, query)):
                    return
                entries = self.entries(connection, page)
            yield from entries
            last, size = page[len(entries) - 1], min(_PAGE, 2 * len(entries))

    def by_seq(self, seqs: Sequence[int]) -> Iterator[Entry]:
        """Yield the entries with these row numbers, skipping any that were pruned."""
        while seqs:
            with self.database.reading() as connection:
                found = _by_seq(connection, decisions.select(), seqs[:_PAGE])
                page = [found[seq] for seq in seqs[:_PAGE] if seq in found]
                entries = self.entries(connection, page) if page else []
            yield from entries
            seqs = seqs[seqs.index(entries[-1].seq) + 1 :] if entries else seqs[_PAGE:]

    def entries(self, connection: sa.Connection, page: Sequence[StoredRow]) -> list[Entry]:
        """Decode the page's rows, stopping early if their blobs exceed the size limit."""
        seqs = [row["seq"] for row in page]
        later = _by_seq(connection, _LATER, seqs)
        happened = defaultdict(list)
        query = sa.select(events, contents.c.body).where(events.c.decision_seq.in_(seqs))
        query = query.outerjoin_from(events, contents, contents.c.seq == events.c.seq)
        for event in rows(connection, query.order_by(events.c.seq)):
            happened[event["decision_seq"]].append(_with_body(event))
        whole = [_with_body(row | later[row["seq"]]) for row in page]
        bodies = [[one["body"] for one in (row, *happened[row["seq"]])] for row in whole]
        count = _fill(connection, bodies)
        return [self._entry(connection, row, happened[row["seq"]]) for row in whole[:count]]

    def _entry(self, connection: sa.Connection, row: StoredRow, happened: list[StoredRow]) -> Entry:
        with _readable(row):
            body, details = row["body"], json.loads(row["details"])
            data = self._evidence(connection, row | details | _unpacked(row), body)
            second = details.get("escalation")
            escalation = second and self._evidence(connection, second, body.get("escalation", {}))
            data["decision"]["escalation"] = escalation and escalation["decision"]
            if row["action"] == UNFINISHED:
                data["decision"] = Unfinished(**data["decision"])
            labels = [_label(event) for event in happened if event["correct"] is not None]
            reviewed = [one for one in labels if one["source"] != "feedback"]
            latest = (reviewed or labels or [{}])[-1]
            return Entry(
                **data,
                **{name: row[name] for name in ("seq", "sampled", "waiting")},
                **{name: body[name] for name in ("question", "messages", "user") if body},
                stored=body.get("store", "erased"),
                context=body.get("context"),
                params=json.loads(body.get("params", "{}")),
                tags=json.loads(row["tags"] or "{}"),
                trace_id=details["trace_id"],
                escalation=escalation,
                review=next((one for one in labels if one["source"] == "review"), None),
                labels=tuple(labels),
                correct=latest.get("correct"),
                spans=latest.get("spans"),
                settings=body.get("settings"),
                salt=row["salt"] if body.get("store") == "digests" else None,
            )

    def _evidence(
        self, connection: sa.Connection, facts: StoredRow, body: StoredRow
    ) -> dict[str, Any]:
        erased = {"text": "", "error": "erased" if facts["failed"] else None}
        draft = body.get("draft") or {}
        return {
            "decision": facts | body.get("decision", erased),
            "revision": self.revision(facts["revision_digest"], connection),
            "draft": draft.get("text"),
            "draft_tool_calls": draft.get("tool_calls", ()),
            "finish_reason": draft.get("finish_reason"),
            "refused": draft.get("refused", False),
            "edited": body.get("edited"),
            **{name: _with_parts(body.get(name)) for name in ("mended", "doubted_call")},
            "filtered": body.get("filtered", False),
            "probes": body.get("probes", ()),
            "parts": [_part(part) for part in body.get("parts", ())],
            "tokens": [{"text": text, "scores": scores} for text, scores in body.get("tokens", ())],
            "failure": body.get("failure"),
        }


def summaries(connection: sa.Connection, seqs: Sequence[int]) -> list[Summary]:
    query = _LATER.add_columns(*(column for column in decisions.c if column.name != "seq"))
    found = _by_seq(connection, query, seqs)
    page = [_with_body(found[seq]) for seq in seqs if seq in found]
    start = sa.func.substr(blobs.c.data, 1, 4 * EXCERPT)  # a character has up to four bytes
    texts = blob_data(
        connection, [keep_blobs(row["body"], "user", "decision") for row in page], start
    )
    return [_summary(row, texts) for row in page]


def calibration_of(revision: Revision) -> Calibration | None:
    if revision.calibration is None:
        return None
    try:
        return Calibration.model_validate(revision.calibration)
    except ValidationError:
        raise AuditError(
            f'a stored calibration of "{revision.policy["name"]}" cannot be read. '
            "If a newer release wrote it, upgrade; else run: guardrail audit verify"
        ) from None


def blob_data(
    connection: sa.Connection, needs: Iterable[Iterable[str]], column: Any = blobs.c.data
) -> Mapping[str, Any]:
    digests = sorted({digest for need in needs for digest in need})
    found: dict[str, Any] = {}
    for start in range(0, len(digests), 5000):  # a statement has a limit on parameters
        wanted = blobs.c.digest.in_(digests[start : start + 5000])
        query = sa.select(blobs.c.digest, column).where(wanted)
        found |= {row[0]: row[1] for row in connection.execute(query)}
    return found


def _summary(row: StoredRow, texts: Mapping[str, bytes]) -> Summary:
    with _readable(row):
        restore_blobs(body := row["body"], texts)
        is_held = row["held_until"] and row["held_until"] > datetime.now(UTC)
        decoded = {
            "message": message_of(body)[:EXCERPT] if body.get("store") == "text" else "",
            "user": body.get("user"),
            "error": body.get("decision", {}).get("error"),
            "claimed_by": row["reviewer"] if is_held else None,
            "signals": json.loads(row["signals"]),
            "question": row["question"] or "",
            "draft": row["draft"] or "",
            "tags": json.loads(row["tags"] or "{}"),
            "erased": row["salt"] is None,
        }
        return Summary.model_validate(row | decoded)


def _part(stored: Sequence[Any]) -> PartScore:
    part = PartScore(*stored)
    quotes, excerpts = starmap(Quote, part.quotes), starmap(Excerpt, part.excerpts)  # type: ignore[arg-type]
    return replace(part, quotes=tuple(quotes), excerpts=tuple(excerpts))


def _with_parts(attempt: StoredRow | None) -> StoredRow | None:
    return attempt and attempt | {"parts": [_part(part) for part in attempt["parts"]]}


def _unpacked(row: StoredRow) -> dict[str, Any]:
    """The fields of a decision that its columns hold in another form."""
    cost = {"draft": row["draft_cost"], "checks": row["check_cost"]}
    return {
        "signals": json.loads(row["signals"]),
        "retried": bool(row["retried"]),
        "not_needed": json.loads(row["not_needed"] or "[]"),
        "usage": {name: row[name] or 0 for name in TOKENS},
        "cost": None if row["draft_cost"] is None else cost,
    }


def _label(event: StoredRow) -> Any:
    details = json.loads(event["details"])
    return {**event, **details, **event["body"], "source": event["kind"]}


def _with_body(row: StoredRow) -> StoredRow:
    with _readable(row):
        return row | {"body": dict(json.loads(row["body"] or "{}"))}


def _by_seq(connection: sa.Connection, query: Any, seqs: Sequence[int]) -> dict[int, StoredRow]:
    return {row["seq"]: row for row in rows(connection, query.where(decisions.c.seq.in_(seqs)))}


def _fill(connection: sa.Connection, bodies: Sequence[Sequence[StoredRow]]) -> int:
    """Restore blobs in as many groups of bodies as fit in a page, and return that number."""
    needs = [[digest for body in group for digest in blob_digests(body)] for group in bodies]
    sizes = blob_data(connection, needs, sa.func.length(blobs.c.data))
    count = total = 0
    while count < len(needs) and total < _PAGE_BYTES:
        total += sum(sizes.get(digest, 0) for digest in needs[count])
        count += 1
    data = blob_data(connection, needs[:count])
    for group in bodies[:count]:
        for body in group:
            restore_blobs(body, data)
    return count


@contextmanager
def _readable(row: StoredRow) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise AuditError(_damaged(f"row {row['seq']}")) from None


def _damaged(what: str) -> str:
    return f"{what} in the audit log is damaged. Run: guardrail audit verify"
