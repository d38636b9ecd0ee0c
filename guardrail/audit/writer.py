"""Write decisions by group commit: all that arrive during one transaction share the next."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias

import sqlalchemy as sa

from guardrail.audit import retention
from guardrail.audit.integrity.chain import Appender, Chain
from guardrail.audit.storage import search
from guardrail.audit.storage.database import Refused, watch_forks
from guardrail.audit.storage.encode import Encoded, Encoder
from guardrail.audit.storage.query import StoredRow, rows
from guardrail.audit.storage.schema import UNFINISHED, contents, decisions, queue, revisions
from guardrail.base.errors import AuditError, GuardrailError
from guardrail.pipeline.record import Record
from guardrail.values.request import Request

_Indexed: TypeAlias = tuple[Mapping[str, Any], list[str]]
"""A row, and its terms for the search index."""
_STORED = (
    sa.select(decisions, contents.c.seq.is_(None).label("is_erased"))
    .outerjoin_from(decisions, contents, contents.c.seq == decisions.c.seq)
    .where(decisions.c.id.in_(sa.bindparam("ids", expanding=True)))
)


_BATCH = 200
_IDLE_SECONDS = 2
_LARGE = 500_000
_VALUE = 50  # characters that take as long to store as one small value
_Receipt: TypeAlias = Future[str | None]
"""Resolves to an error message or None. An exception's traceback would expose the record."""
_Job: TypeAlias = tuple[Record | None, _Receipt]
"""A job without a record is a trial write."""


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

    async def commit(self, record: Record) -> None:
        await self._submit(record, self._chain.database.timeout)

    async def ready(self, trusted_seconds: float, wait_seconds: float) -> None:
        """Make a trial write, unless the latest write succeeded and is recent enough to trust."""
        if time.monotonic() - self._written_at > trusted_seconds:
            await self._submit(None, wait_seconds)

    async def _submit(self, record: Record | None, seconds: float) -> None:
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
            self._withdraw(receipt)
            self._written_at = -math.inf
            name = self._chain.database.name
            raise AuditError(f"the audit log at {name} did not answer within {seconds:g} s")
        if problem := receipt.result():
            raise AuditError(problem)

    def _withdraw(self, receipt: _Receipt) -> None:
        with self._arrived:
            self._waiting = deque(job for job in self._waiting if job[1] is not receipt)

    def _run(self) -> None:
        while jobs := self._next_batch():
            ready = []
            for record, receipt in jobs:
                try:
                    ready.append((self._encoder.encode(record) if record else None, receipt))
                except BaseException as error:  # a redactor may even call sys.exit
                    receipt.set_result(_problem(error))
            if ready:
                self._write(ready)

    def _next_batch(self) -> list[_Job]:
        with self._arrived:
            self._is_running = bool(self._arrived.wait_for(lambda: self._waiting, _IDLE_SECONDS))
            return [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]

    def _write(self, batch: Sequence[tuple[Encoded | None, _Receipt]]) -> None:
        problem = None
        try:
            if records := [encoded for encoded, _ in batch if encoded]:
                store(self._chain, records)
            else:
                self._chain.try_writing()
            self._written_at = time.monotonic()
        except Exception as error:
            # Write a refused batch again one by one, so that only the bad record fails.
            if isinstance(error, Refused) and len(batch) > 1:
                for job in batch:
                    self._write([job])
                return
            if not isinstance(error, Refused):
                self._written_at = -math.inf
            problem = _problem(error)
        for _, receipt in batch:
            receipt.set_result(problem)


def is_large(request: Request) -> bool:
    """Tell whether a request is so slow to encode that other rows should not wait behind it."""
    left, unseen = _LARGE, list[object]((request.messages, request.params, request.context))
    while unseen and left > 0:
        value = unseen.pop()
        if isinstance(value, str):
            left -= len(value)
        elif isinstance(value, dict | list | tuple):
            left -= _VALUE * len(value)
            unseen += value.values() if isinstance(value, dict) else value
    return left <= 0


def store(chain: Chain, batch: Sequence[Encoded]) -> None:
    """Write decisions in one transaction, as new rows or into their requests' unfinished rows."""
    used = {revision.digest: revision for one in batch for revision in one.revisions}
    decided = {one.row["id"] for one in batch if one.row["action"] != UNFINISHED}
    times = {one.row["id"]: one.row["created_at"] for one in batch}
    with chain.appending() as end:
        # Cached per connection, so that revisions are written again if the database is replaced.
        stored = end.connection.info.setdefault("revisions", set())
        for digest in used.keys() - stored:
            end.add(revisions, digest=digest, id=used[digest].id, document=used[digest].document)
        found = rows(end.connection, _STORED, ids=sorted(times))
        begun = {r["id"]: r for r in found if r["action"] == UNFINISHED and r["id"] in decided}
        # A decision may be written before its large start row. Other duplicate ids are refused.
        decided.update(r["id"] for r in found if r["created_at"] == times[r["id"]])
        if begun:
            still_used = {digest for one in batch for digest in one.content.blobs}
            retention.remove_contents(
                end.connection, [r["seq"] for r in begun.values()], still_used
            )
            search.remove(end.connection, begun.values())
        indexed = []
        for encoded in batch:
            if encoded.row["action"] == UNFINISHED and encoded.row["id"] in decided:
                continue  # its outcome is here already
            if row := begun.pop(encoded.row["id"], None):
                indexed.append(_finish(end, row, encoded))
            else:
                seq = end.append(decisions, encoded.row, encoded.content)
                indexed.append(_place(end, {**encoded.row, "seq": seq}, encoded))
        search.add(end.connection, indexed)
    stored.update(used)


def _finish(end: Appender, row: StoredRow, encoded: Encoded) -> _Indexed:
    is_erased = row.pop("is_erased")  # an erasure also holds for text that arrives after it
    finished = end.finish(row, encoded.row, encoded.content.digest)
    if is_erased:
        return finished, search.of_row(finished)
    end.add_content(finished, encoded.content)
    return _place(end, finished, encoded)


def _place(end: Appender, row: Mapping[str, Any], encoded: Encoded) -> _Indexed:
    """Queue a decision for review, if it is due for one."""
    if row["awaits_review"] or row["sampled"]:
        kind = "escalation" if row["awaits_review"] else "spot_check"
        end.add(queue, seq=row["seq"], kind=kind, policy=row["policy"])
    return row, [*search.of_row(row, encoded.content.links), *encoded.words]


def _problem(error: BaseException) -> str:
    if isinstance(error, GuardrailError):
        return str(error)
    return f"the decision could not be stored: {type(error).__name__}"
