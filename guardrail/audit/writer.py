"""Group commit: all the records that arrive during one transaction share the next."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TypeAlias

from guardrail.audit import forking, schema
from guardrail.audit.chain import Chain
from guardrail.audit.database import Refused
from guardrail.audit.encode import Encoded, Encoder
from guardrail.base.errors import AuditError, GuardrailError
from guardrail.judging.record import Record

_BATCH = 200
_IDLE_SECONDS = 2

Receipt: TypeAlias = Future[str | None]
"""Gives why a record was not stored. An exception would carry frames that hold its text."""


class Writer:
    """One thread writes for all threads and event loops. It ends when it has been idle a while."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._encoder = Encoder()
        self.after_fork()
        forking.watch(self)

    def before_fork(self) -> None:
        """The parent goes on writing what is waiting."""

    def after_fork(self) -> None:
        self._waiting: deque[tuple[Record, Receipt]] = deque()
        self._arrived = threading.Condition()
        self._is_running = False

    async def commit(self, record: Record) -> None:
        receipt: Receipt = Future()
        with self._arrived:
            self._waiting.append((record, receipt))
            self._arrived.notify()
            if not self._is_running:
                threading.Thread(target=self._run, name="guardrail-audit", daemon=True).start()
                self._is_running = True
        database = self._chain.database
        # Unlike a timeout, this leaves the record to be written if the caller is cancelled.
        await asyncio.wait([asyncio.wrap_future(receipt)], timeout=database.timeout)
        if not receipt.done():
            self._withdraw(receipt)
            raise AuditError(
                f"the audit log at {database.name} did not answer within {database.timeout:g} s"
            )
        if problem := receipt.result():
            raise AuditError(problem)

    def _withdraw(self, receipt: Receipt) -> None:
        with self._arrived:
            self._waiting = deque(job for job in self._waiting if job[1] is not receipt)

    def _run(self) -> None:
        while jobs := self._next_batch():
            ready = []
            for record, receipt in jobs:
                try:
                    ready.append((self._encoder.encode(record), receipt))
                except BaseException as error:  # a redactor may even call sys.exit
                    receipt.set_result(_problem(error))
            if ready:
                self._write(ready)

    def _next_batch(self) -> list[tuple[Record, Receipt]]:
        with self._arrived:
            self._is_running = bool(self._arrived.wait_for(lambda: self._waiting, _IDLE_SECONDS))
            return [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]

    def _write(self, batch: Sequence[tuple[Encoded, Receipt]]) -> None:
        problem = None
        try:
            store(self._chain, [encoded for encoded, _ in batch])
        except Exception as error:
            # Write a refused batch again one by one, so that only the bad record fails.
            if isinstance(error, Refused) and len(batch) > 1:
                for job in batch:
                    self._write([job])
                return
            problem = _problem(error)
        for _, receipt in batch:
            receipt.set_result(problem)


def store(chain: Chain, batch: Sequence[Encoded]) -> None:
    """Write decisions in one transaction."""
    revisions = {revision.digest: revision for one in batch for revision in one.revisions}
    with chain.appending() as end:
        # Remembered by connection, so that a database which was replaced gets them again.
        stored = end.connection.info.setdefault("revisions", set())
        for digest in revisions.keys() - stored:
            revision = revisions[digest]
            end.add(schema.revisions, digest=digest, id=revision.id, document=revision.document)
        for encoded in batch:
            seq = end.append(schema.decisions, encoded.row, encoded.content)
            if encoded.row["awaits_review"]:
                end.add(schema.queue, seq=seq, kind="escalation")
            elif encoded.row["sampled"]:
                end.add(schema.queue, seq=seq, kind="spot_check")
    stored.update(revisions)


def _problem(error: BaseException) -> str:
    if isinstance(error, GuardrailError):
        return str(error)
    return f"the decision could not be stored: {type(error).__name__}"
