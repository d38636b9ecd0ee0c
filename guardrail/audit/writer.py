"""Write decisions by group commit: all that arrive during one transaction share the next."""

from __future__ import annotations

import asyncio
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import is_dataclass
from typing import Any, TypeAlias

import sqlalchemy as sa
from pydantic import BaseModel

from guardrail.audit import retention
from guardrail.audit.storage import search
from guardrail.audit.storage.chain import Appender, Chain
from guardrail.audit.storage.database import Refused, watch_forks
from guardrail.audit.storage.encode import Encoded, Encoder
from guardrail.audit.storage.query import StoredRow, rows
from guardrail.audit.storage.schema import UNFINISHED, contents, decisions, queue, revisions
from guardrail.base.errors import AuditError, GuardrailError
from guardrail.pipeline.record import Record, Revision

_Indexed: TypeAlias = tuple[Mapping[str, Any], list[str]]
"""A row, and its terms for the search index."""
_STORED = (
    sa.select(decisions, contents.c.seq.is_(None).label("is_erased"))
    .outerjoin_from(decisions, contents, contents.c.seq == decisions.c.seq)
    .where(decisions.c.id.in_(sa.bindparam("ids", expanding=True)))
)


_BATCH = 200
_IDLE_SECONDS = 2
_VALUE = 50  # the bytes that a small value takes, or that take as long to store
_Receipt: TypeAlias = Future[AuditError | None]
"""Resolves to an error or None. The error is a fresh one: a traceback would expose the record."""
_Job: TypeAlias = tuple[Record | None, _Receipt]


class Unavailable(AuditError):
    """The database took no write, through no fault of the record, so a later one may succeed."""


class Writer:
    """One thread writes for all threads and event loops. It ends when it has been idle a while."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._encoder = Encoder()
        self.after_fork()
        watch_forks(self)

    def before_fork(self) -> None:
        """Do nothing, as the parent process keeps writing the queued records."""

    def after_fork(self) -> None:
        self._waiting: deque[_Job] = deque()
        self._arrived = threading.Condition()
        self._is_running = False
        self._written_at = -math.inf

    async def ready(self, trusted_seconds: float, wait_seconds: float) -> None:
        """Make a trial write, unless the latest write succeeded and is recent enough to trust."""
        if time.monotonic() - self._written_at > trusted_seconds:
            await self.write(None, wait_seconds)

    async def write(self, record: Record | None, seconds: float) -> None:
        """Queue a record or a trial write, and wait up to `seconds` for its commit."""
        receipt: _Receipt = Future()
        with self._arrived:
            self._waiting.append((record, receipt))
            self._arrived.notify()
            if not self._is_running:
                threading.Thread(target=self._run, name="guardrail-audit", daemon=True).start()
                self._is_running = True
        # Unlike a timeout, this leaves the record to be written if the caller is cancelled.
        await asyncio.wait([asyncio.wrap_future(receipt)], timeout=seconds)
        if not receipt.done():
            with self._arrived:
                self._waiting = deque(job for job in self._waiting if job[1] is not receipt)
            self._written_at = -math.inf
            name = self._chain.database.name
            raise Unavailable(f"the audit log at {name} did not answer within {seconds:g} s")
        if problem := receipt.result():
            raise problem

    def _run(self) -> None:
        while jobs := self._next_batch():
            ready = []
            for record, receipt in jobs:
                try:
                    ready.append((self._encoder.encode(record) if record else None, receipt))
                except BaseException as error:  # a redactor may even call sys.exit
                    receipt.set_result(AuditError(_problem(error)))
            if ready:
                self._write(ready)

    def _next_batch(self) -> list[_Job]:
        with self._arrived:
            self._is_running = bool(self._arrived.wait_for(lambda: self._waiting, _IDLE_SECONDS))
            return [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]

    def _write(self, batch: Sequence[tuple[Encoded | None, _Receipt]]) -> None:
        kind: type[AuditError] = AuditError
        problem = None
        try:
            if records := [encoded for encoded, _ in batch if encoded]:
                store(self._chain, records)
            else:
                self._chain.try_writing()
            self._written_at = time.monotonic()
        except Exception as error:
            if isinstance(error, AuditError) and not isinstance(error, Refused):
                kind, self._written_at = Unavailable, -math.inf
            elif len(batch) > 1:  # write it again one by one, so that only the bad record fails
                for job in batch:
                    self._write([job])
                return
            problem = _problem(error)
        for _, receipt in batch:
            receipt.set_result(kind(problem) if problem else None)


def size_of(value: object, most: int) -> int:
    """Estimate the bytes that a request or a record holds, counting no further than `most`."""
    size, unseen, seen = 0, [value], set()
    while unseen and size < most:
        if id(value := unseen.pop()) in seen or isinstance(value, Revision | type):
            continue
        seen.add(id(value))
        size += sys.getsizeof(value)
        if isinstance(value, BaseModel) or is_dataclass(value):
            value = getattr(value, "__dict__", ())
        if isinstance(value, dict | list | tuple):
            size += _VALUE * len(value)
            unseen += value.values() if isinstance(value, dict) else value
    return size


def store(chain: Chain, batch: Sequence[Encoded]) -> None:
    """Write decisions in one transaction, as new rows or into their requests' unfinished rows.

    A start that follows its outcome changes nothing, nor does an outcome that is sent again because
    its first write was never confirmed. Another request with the same id is refused.
    """
    used = {revision["digest"]: revision for one in batch for revision in one.revisions}
    latest: dict[tuple[str, object], Encoded] = {}
    for one in batch:
        if (key := (one.row["id"], one.row["created_at"])) not in latest or one.is_decided:
            latest[key] = one
    with chain.appending() as appender:
        # Cached per connection, so that revisions are written again if the database is replaced.
        stored = appender.connection.info.setdefault("revisions", set())
        for digest in used.keys() - stored:
            appender.add(revisions, **used[digest])
        found = rows(appender.connection, _STORED, ids=sorted(id for id, _ in latest))
        decided = {one.row["id"] for one in batch if one.is_decided}
        begun = {r["id"]: r for r in found if r["action"] == UNFINISHED and r["id"] in decided}
        written = {(row["id"], row["created_at"]) for row in found}
        if begun:
            still_used = {digest for one in batch for digest in one.content.blobs}
            seqs = [row["seq"] for row in begun.values()]
            retention.remove_contents(appender.connection, seqs, still_used)
            search.remove(appender.connection, begun.values())
        indexed = []
        for key, encoded in latest.items():
            if encoded.is_decided and (row := begun.pop(encoded.row["id"], None)):
                indexed.append(_finish(appender, row, encoded))
            elif key not in written:
                seq = appender.append(decisions, encoded.row, encoded.content)
                indexed.append(_place(appender, {**encoded.row, "seq": seq}, encoded))
        search.add(appender.connection, indexed)
    stored.update(used)


def _finish(appender: Appender, row: StoredRow, encoded: Encoded) -> _Indexed:
    is_erased = row.pop("is_erased")  # an erasure also holds for text that arrives after it
    finished = appender.finish(row, encoded.row, encoded.content.digest)
    if is_erased:
        return finished, search.of_row(finished)
    appender.add_content(finished, encoded.content)
    return _place(appender, finished, encoded)


def _place(appender: Appender, row: Mapping[str, Any], encoded: Encoded) -> _Indexed:
    """Queue a decision for review, if it is due for one."""
    if row["awaits_review"] or row["sampled"]:
        kind = "escalation" if row["awaits_review"] else "spot_check"
        appender.add(queue, seq=row["seq"], kind=kind, policy=row["policy"])
    return row, [*search.of_row(row, encoded.content.links), *encoded.words]


def _problem(error: BaseException) -> str:
    if isinstance(error, GuardrailError):
        return str(error)
    return f"the decision could not be stored: {type(error).__name__}"
