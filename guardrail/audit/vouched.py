"""Check what chained rows vouch for: their texts, blobs, revisions, outcomes and queue places."""

from __future__ import annotations

import json
from collections import defaultdict
from contextlib import suppress

import sqlalchemy as sa

from guardrail.audit import schema
from guardrail.audit.chain import row_digest
from guardrail.audit.content import content_digest, is_blob, sha256
from guardrail.audit.query import StoredRow, rows


class VouchedRows:
    """What a page of chained rows vouches for in the other tables."""

    def __init__(
        self, connection: sa.Connection, page: list[StoredRow], intact: set[str], pruned: int
    ) -> None:
        self._connection = connection
        self._intact = intact
        self._pruned = pruned
        span = (page[0]["seq"], page[-1]["seq"]) if page else (1, 0)

        def within(table: sa.Table) -> list[StoredRow]:
            return rows(connection, table.select().where(table.c.seq.between(*span)))

        self._contents = {row["seq"]: row for row in within(schema.contents)}
        self._queued = {row["seq"]: (row["kind"], row["policy"]) for row in within(schema.queue)}
        self._links = defaultdict(list)
        for link in within(schema.links):
            self._links[link["seq"]].append(link)
        about, kind = schema.events.c.decision_seq, schema.events.c.kind
        earlier = {row["decision_seq"] for row in page if row.get("decision_seq")}
        self._events = defaultdict(set)
        for chosen in (about.between(*span), about.in_(earlier)):
            for seq, name in connection.execute(sa.select(about, kind).where(chosen)):
                self._events[seq].add(name)
        self._outcomes: dict[int, tuple[StoredRow, str]] = {}
        # `|| ''` keeps the planner off the index of kinds, under which it would read every outcome.
        query = sa.select(about, schema.events.c.details).where(kind + "" == "outcome")
        for seq, text in connection.execute(query.where(about.between(*span))):
            with suppress(ValueError, LookupError, TypeError):  # its row then fails its hash
                details = json.loads(text)
                self._outcomes[seq] = dict(details["was"]), details["now"]

    def as_chained(self, row: StoredRow) -> StoredRow:
        """A row as it was hashed, before any outcome filled it in."""
        outcome = self._outcomes.get(row["seq"])
        return row | outcome[0] if outcome else row

    def fault(self, row: StoredRow) -> str | None:
        if (outcome := self._outcomes.get(row["seq"])) and outcome[1] != row_digest(row):
            return "it does not match its outcome in the chain"
        is_decision = "id" in row
        subject = row["seq"] if is_decision else row["decision_seq"] or 0
        content, links = self._contents.get(row["seq"]), self._links[row["seq"]]
        digests = [str(link["digest"]) for link in links]
        if content is None:
            is_erased = subject <= self._pruned or "erase" in self._events[subject]
            if row["content_digest"] and not is_erased:
                return "its text is gone, and no erasure accounts for that"
        elif content_digest(content, digests) != row["content_digest"]:
            return "its text, user or tags do not match their digest"
        if any(content is None or link["created_at"] != row["created_at"] for link in links):
            return "its links to a user or to tags are not its own"
        if not all(self._is_intact(schema.blobs.c.data, d) for d in digests if is_blob(d)):
            return "an image or a long text of it does not match its digest"
        return self._decision_fault(row) if is_decision else None

    def _decision_fault(self, row: StoredRow) -> str | None:
        digests = [row["revision_digest"]]
        if '"escalation"' in row["details"] and (
            second := json.loads(row["details"]).get("escalation")
        ):
            digests.append(second["revision_digest"])
        if not all(self._is_intact(schema.revisions.c.document, digest) for digest in digests):
            return "its policy revision does not match its digest"
        happened, due = self._events[row["seq"]], None
        if row["awaits_review"]:
            due = None if happened & {"review", "erase"} else "escalation"
        elif row["sampled"]:
            due = None if happened & {"review", "erase", "label"} else "spot_check"
        if self._queued.get(row["seq"]) != (due and (due, row["policy"])):
            return "it was taken off the review queue, or put on it"
        return None

    def _is_intact(self, column: sa.Column[object], digest: str) -> bool:
        if (name := f"{column.name} {digest}") not in self._intact:
            data = self._connection.scalar(sa.select(column).where(column.table.c.digest == digest))
            data = data.encode() if isinstance(data, str) else data
            if not isinstance(data, bytes) or sha256(data) != digest:
                return False
            if len(self._intact) >= 10_000:
                self._intact.clear()
            self._intact.add(name)
        return True
