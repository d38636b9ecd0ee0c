"""Decode stored rows into entries and summaries, with a few queries for a whole page.

A stored policy stays plain data: building a `Policy` would import names that the database supplies.
"""

from __future__ import annotations

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from itertools import accumulate, starmap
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
from guardrail.audit.storage.query import Filter, Selection, StoredRow, rows
from guardrail.audit.storage.schema import (
    UNFINISHED,
    blobs,
    contents,
    decisions,
    events,
    links,
    queue,
    revisions,
)
from guardrail.base.errors import AuditError
from guardrail.pipeline.record import Revision
from guardrail.policy.calibration import Calibration
from guardrail.values.scores import Excerpt, PartScore, Quote

TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
_DAMAGED = "in the audit log is damaged. Run: guardrail audit verify"
_PAGE = 100
_PAGE_BYTES = 16_000_000
_JSON = dict[str, type](signals=dict, details=dict, tags=dict, body=dict, not_needed=list)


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
_WHOLE = (
    sa.select(decisions, CORRECT, REVIEWED.label("reviewed"), queue.c.kind.label("waiting"))
    .add_columns(contents.c.salt, contents.c.question, contents.c.draft, contents.c.tags)
    .add_columns(contents.c.body, queue.c.reviewer, queue.c.held_until)
    .outerjoin_from(decisions, contents, contents.c.seq == decisions.c.seq)
    .outerjoin_from(decisions, queue, queue.c.seq == decisions.c.seq)
)


class Reader:
    """Reads entries or some of their columns, and caches their policy revisions."""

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
                raise AuditError(f"a policy revision {_DAMAGED}") from None
            if len(self._revisions) >= 64:
                self._revisions.clear()
            self._revisions[digest] = revision
        return revision

    def scan(
        self,
        where: Filter | None,
        *columns: Any,
        limit: int | None = None,
        only: Sequence[sa.ColumnElement[bool]] = (),
    ) -> Iterator[StoredRow]:
        """Yield the chosen, finished decisions' columns, newest first and with their JSON parsed.

        A column is an expression, or the name of one in `decisions`.
        """
        selection = Selection(self.database, where, decisions.c.action != UNFINISHED, *only)
        named = (decisions.c[each] if isinstance(each, str) else each for each in columns)
        for page in selection.pages(*named, newest_first=True, limit=limit):
            yield from map(_parsed, page)

    def stream(self, where: Filter | None, *only: sa.ColumnElement[bool]) -> Iterator[Entry]:
        """Yield the chosen entries, oldest first."""
        for page in Selection(self.database, where, *only).pages(newest_first=False):
            yield from self.by_seq([row["seq"] for row in page])

    def by_seq(self, seqs: Sequence[int]) -> Iterator[Entry]:
        """Yield the entries with these row numbers, skipping any that were pruned."""
        while seqs:
            with self.database.reading() as connection:
                size = _page_size(connection, seqs[:_PAGE])
                entries = self.entries(connection, seqs[:size])
            yield from entries
            seqs = seqs[size:]

    def entries(self, connection: sa.Connection, seqs: Sequence[int]) -> list[Entry]:
        query = sa.select(events, contents.c.body).order_by(events.c.seq)
        query = query.outerjoin_from(events, contents, contents.c.seq == events.c.seq)
        query = query.where(events.c.decision_seq.in_(seqs), events.c.correct.isnot(None))
        page, labels = _decisions(connection, seqs), list(map(_parsed, rows(connection, query)))
        bodies = [row["body"] for row in (*page, *labels)]
        data = blob_data(connection, map(blob_digests, bodies))
        for body in bodies:
            restore_blobs(body, data)
        by_decision = defaultdict(list)
        for label in labels:
            fields = label | label["details"] | label["body"] | {"source": label["kind"]}
            by_decision[label["decision_seq"]].append(fields)
        return [self._entry(connection, row, by_decision[row["seq"]]) for row in page]

    def _entry(self, connection: sa.Connection, row: StoredRow, labels: list[StoredRow]) -> Entry:
        with _readable(row):
            body, details = row["body"], row["details"]
            evidence = self._evidence(connection, row | details | _unpacked(row), body)
            second = details.get("escalation")
            escalation = second and self._evidence(connection, second, body.get("escalation", {}))
            evidence["decision"]["escalation"] = escalation and escalation["decision"]
            if row["action"] == UNFINISHED:
                evidence["decision"] = Unfinished(**evidence["decision"])
            reviewed = [one for one in labels if one["source"] != "feedback"]
            latest = (reviewed or labels or [{}])[-1]
            fields = {
                **{name: row[name] for name in ("seq", "sampled", "waiting", "tags")},
                "stored": body.get("store", "erased"),
                "params": json.loads(body.get("params", "{}")),
                "trace_id": details["trace_id"],
                "escalation": escalation,
                "review": next((one for one in labels if one["source"] == "review"), None),
                "labels": labels,
                "correct": latest.get("correct"),
                "spans": latest.get("spans"),
                "salt": row["salt"] if body.get("store") == "digests" else None,
            }
            return Entry.model_validate(evidence | fields)

    def _evidence(self, connection: sa.Connection, facts: StoredRow, body: StoredRow) -> StoredRow:
        """Return the fields of an `Evidence`. Most are in the body, under their own names."""
        erased = {"text": "", "error": "erased" if facts["failed"] else None}
        draft = body.get("draft") or {}
        return body | {
            "decision": facts | body.get("decision", erased),
            "revision": self.revision(facts["revision_digest"], connection),
            "draft": draft.get("text"),
            "draft_tool_calls": draft.get("tool_calls", ()),
            "finish_reason": draft.get("finish_reason"),
            "refused": draft.get("refused", False),
            **{name: _with_parts(body.get(name)) for name in ("mended", "doubted_call")},
            "parts": [_part(part) for part in body.get("parts", ())],
            "tokens": [{"text": text, "scores": scores} for text, scores in body.get("tokens", ())],
        }


def summaries(connection: sa.Connection, seqs: Sequence[int]) -> list[Summary]:
    page = _decisions(connection, seqs)
    start = sa.func.substr(blobs.c.data, 1, 4 * EXCERPT)  # a character has up to four bytes
    needed = [keep_blobs(row["body"], "user", "decision") for row in page]
    texts = blob_data(connection, needed, start)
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
        is_edit_unseen = row["mode"] != "enforce" and "removed" in row["details"]
        decoded = {
            "correct": row["reviewed" if is_edit_unseen else "correct"],
            "message": message_of(body)[:EXCERPT] if body.get("store") == "text" else "",
            "user": body.get("user"),
            "error": body.get("decision", {}).get("error"),
            "claimed_by": row["reviewer"] if is_held else None,
            "question": row["question"] or "",
            "draft": row["draft"] or "",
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
        "retried": bool(row["retried"]),
        "usage": {name: row[name] or 0 for name in TOKENS},
        "cost": None if row["draft_cost"] is None else cost,
    }


def _parsed(row: StoredRow) -> StoredRow:
    """Parse the columns that hold JSON. One that is NULL, as after an erasure, is empty."""
    with _readable(row):
        for name in _JSON.keys() & row.keys():
            row[name] = _JSON[name](json.loads(row[name]) if row[name] else ())
    return row


def _decisions(connection: sa.Connection, seqs: Sequence[int]) -> list[StoredRow]:
    """Return those of these decisions that exist, in the same order, with their contents."""
    found = {row["seq"]: row for row in rows(connection, _WHOLE.where(decisions.c.seq.in_(seqs)))}
    return [_parsed(found[seq]) for seq in seqs if seq in found]


def _page_size(connection: sa.Connection, seqs: Sequence[int]) -> int:
    """Count the first of these decisions, up to the one whose blobs fill a page."""
    size = sa.select(sa.func.length(blobs.c.data)).where(blobs.c.digest == links.c.digest)
    query = sa.select(links.c.seq, sa.func.sum(size.scalar_subquery())).where(links.c.seq.in_(seqs))
    sizes = {row[0]: row[1] for row in connection.execute(query.group_by(links.c.seq))}
    totals = list(accumulate(sizes.get(seq) or 0 for seq in seqs))
    return min(bisect_left(totals, _PAGE_BYTES) + 1, len(seqs))


@contextmanager
def _readable(row: StoredRow) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise AuditError(f"row {row['seq']} {_DAMAGED}") from None
