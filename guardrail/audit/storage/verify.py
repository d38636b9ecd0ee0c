"""Verify the hash chain a page at a time, and name the first row that is not as it was written.

Each row's texts, images, policy revisions and review queue entry are checked with it.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, TypeAlias

import sqlalchemy as sa
from pydantic import BaseModel

from guardrail.audit.storage import schema
from guardrail.audit.storage.chain import KEY, OLD_KEYS, START, Chain, SigningKeys, row_digest
from guardrail.audit.storage.content import content_digest, is_blob, sha256
from guardrail.audit.storage.query import StoredRow, rows
from guardrail.base.errors import InputError

_Kind: TypeAlias = Literal["changed", "removed", "inserted", "unverifiable"]
_Chained: TypeAlias = tuple[sa.Table, StoredRow]

_PAGE = 1000


class Fault(BaseModel, frozen=True):
    """The first row that was changed, removed or inserted, or that cannot be verified."""

    kind: _Kind
    seq: int
    decision_id: str | None
    message: str


class Verification(BaseModel, frozen=True):
    """The result of `AuditLog.verify`."""

    ok: bool
    """Whether the whole chain is intact."""
    rows: int
    """The number of decisions and events that were found intact."""
    head: str
    """The last intact row, as `seq:hash`. Save it elsewhere, and pass it to a later `verify`."""
    keyed_from: int | None
    """The first row that a key signed. It protects the earlier rows as they stood then."""
    pruned_through: int
    """The last row that was pruned, or 0."""
    fault: Fault | None
    """The `kind`, `seq`, `decision_id` and `message` of the first fault."""


def verify(chain: Chain, saved: str | None, progress: Callable[[int], None] | None) -> Verification:
    walk, fault = _Walk(chain.keys, None if saved is None else _parse_head(saved)), None
    try:
        is_done = False
        while not is_done:
            with chain.database.reading() as connection:
                is_done = walk.next_page(connection)
            if progress:
                progress(walk.count)
    except _Broken as broken:
        fault = broken.fault
    return Verification(
        ok=fault is None,
        rows=walk.count,
        head=f"{walk.seq}:{walk.hash}",
        keyed_from=walk.keyed_from,
        pruned_through=walk.pruned,
        fault=fault,
    )


class _Broken(Exception):
    def __init__(self, kind: _Kind, row: StoredRow, why: str) -> None:
        name = f"row {row['seq']}" + (f" (decision {row['id']})" if "id" in row else "")
        verb = "cannot be verified" if kind == "unverifiable" else f"was {kind}"
        message = f"{name} {verb}: {why}"
        decision_id = str(row["id"]) if "id" in row else None
        self.fault = Fault(kind=kind, seq=row["seq"], decision_id=decision_id, message=message)


def _parse_head(text: str) -> tuple[int, str]:
    if not (match := re.fullmatch(r"(\d{1,18}):([0-9a-f]{64})", text.strip().lower())):
        raise InputError(
            "a head is a row's number and its hash, as `audit verify` prints it: 12:9f…"
        )
    return int(match[1]), match[2]


class _Walk:
    """Walks the chain with one transaction per page, so others can write and prune meanwhile."""

    def __init__(self, keys: SigningKeys, saved: tuple[int, str] | None) -> None:
        self._keys = keys
        self._saved = saved
        self._intact: set[str] = set()
        self.seq, self.hash = 0, START
        self.count = self.pruned = 0
        self.keyed_from: int | None = None

    def next_page(self, connection: sa.Connection) -> bool:
        """Check the next page of rows, and return whether it was the last."""
        self._skip_pruned(connection)
        head = next(iter(rows(connection, schema.head.select())), None)
        page = sorted(self._next_rows(connection), key=lambda chained: chained[1]["seq"])[:_PAGE]
        dependent = _DependentRows(connection, [row for _, row in page], self._intact, self.pruned)
        chained = [(table, dependent.as_chained(row)) for table, row in page]
        for index, (_, row) in enumerate(page):
            if head and isinstance(head["seq"], int) and row["seq"] > head["seq"]:
                raise _Broken("inserted", row, "it lies beyond the end of the chain")
            self._check_link(*chained[index], chained[index + 1 : index + 2])
            if why := dependent.fault(row):
                raise _Broken("changed", row, why)
            self.seq, self.hash, self.count = row["seq"], row["hash"], self.count + 1
            self._check_saved(row)
        if len(page) < _PAGE:
            self._check_end(head)
        return len(page) < _PAGE

    def _next_rows(self, connection: sa.Connection) -> Iterator[_Chained]:
        for table in (schema.decisions, schema.events):
            query = table.select().order_by(table.c.seq).limit(_PAGE)
            if self.count and self.seq > self.pruned:  # else look for rows before the start too
                query = query.where(table.c.seq > self.seq)
            yield from ((table, row) for row in rows(connection, query))

    def _skip_pruned(self, connection: sa.Connection) -> None:
        """Start where the latest pruning ended. That event is checked in its turn, like any row."""
        events = schema.events
        query = events.select().where(events.c.kind == "prune").order_by(events.c.seq.desc())
        for event in rows(connection, query.limit(1)):
            try:
                details = json.loads(event["details"])
                self.pruned, its_hash = int(details["through"]), str(details["hash"])
            except (ValueError, LookupError, TypeError):
                raise _Broken("changed", event, "it no longer says what was pruned") from None
            if self.pruned >= event["seq"]:
                raise _Broken("inserted", event, "it claims to have pruned itself")
            if self.pruned > self.seq:
                self.seq, self.hash = self.pruned, its_hash
        self._check_saved({"seq": self.seq})

    def _check_link(self, table: sa.Table, row: StoredRow, following: list[_Chained]) -> None:
        if row["seq"] <= self.seq:
            raise _Broken("inserted", row, "its place in the chain is taken")
        if row["seq"] > self.seq + 1:
            raise _Broken("removed", {"seq": self.seq + 1}, f"the next is row {row['seq']}")
        if row["key_id"] is None and self.keyed_from:
            raise _Broken("changed", row, "it is not keyed, as the rows before it are")
        if row["key_id"] is not None and row["key_id"] not in self._keys.known:
            why = f"its key (fingerprint {row['key_id']}) is in neither {KEY} nor {OLD_KEYS}"
            raise _Broken("unverifiable", row, why)
        if not self._follows(table, row):
            if any(self._follows(t, other | {"seq": row["seq"]}) for t, other in following):
                raise _Broken("inserted", row, "the chain goes on without it")
            raise _Broken("changed", row, "it does not match its hash")
        if row["key_id"] and not self.keyed_from:
            self.keyed_from = row["seq"]

    def _follows(self, table: sa.Table, row: StoredRow) -> bool:
        can_sign = row["key_id"] is None or row["key_id"] in self._keys.known
        return can_sign and self._keys.link(self.hash, table, row) == row["hash"]

    def _check_saved(self, row: StoredRow) -> None:
        if self._saved is None or self._saved[0] > self.seq:
            return
        (seq, its_hash), self._saved = self._saved, None
        if seq < self.seq and seq:
            why = "the saved head names it, but it has been pruned. Give a later head"
            raise _Broken("unverifiable", {"seq": seq}, why)
        if seq and its_hash != self.hash:
            why = "it does not match the saved head, so it or a row before it was rewritten"
            raise _Broken("changed", row, why)

    def _check_end(self, head: StoredRow | None) -> None:
        last, missing = {"seq": self.seq}, {"seq": self.seq + 1}
        if self._saved:
            raise _Broken("removed", missing, f"the saved head is row {self._saved[0]}")
        if head is None:
            raise _Broken("unverifiable", last, "the log's own head was removed")
        if head["seq"] != self.seq:
            raise _Broken("removed", missing, f"the chain went on to row {head['seq']}")
        if head["hash"] != self.hash:
            raise _Broken("changed", last, "it does not match the log's own head")
        key_id = head["key_id"]
        if self.count and self._keys.current and not self.keyed_from:
            why = f"{KEY} is set, but no row is keyed. Unless the key is new, they were rewritten"
            raise _Broken("unverifiable", last, why)
        if self.keyed_from and not (
            key_id in self._keys.known
            and head["seal"] == self._keys.seal(key_id, self.seq, self.hash)
        ):
            raise _Broken("removed", missing, "the end of the chain was moved without the key")


class _DependentRows:
    """The rows of other tables that a page of the chain protects by their digests."""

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
        """Return the row as it was hashed, before an outcome event filled it in."""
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
