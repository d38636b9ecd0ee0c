"""Group commit: all the records that arrive during one transaction share the next."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TypeAlias

from guardrail.audit import forking
from guardrail.audit.chain import Chain
from guardrail.audit.database import Refused
from guardrail.audit.encode import Encoded, Encoder
from guardrail.audit.store import store
from guardrail.base.errors import AuditError, GuardrailError
from guardrail.judging.record import Record
from guardrail.values.request import Request

_BATCH = 200
_IDLE_SECONDS = 2
_LARGE = 500_000
_VALUE = 50  # characters that take as long to store as one small value

Receipt: TypeAlias = Future[str | None]
"""Gives why a record was not stored. An exception would carry frames that hold its text."""
Job: TypeAlias = tuple[Record | None, Receipt]
"""Without a record, it is a trial write."""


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
        self._waiting: deque[Job] = deque()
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
        receipt: Receipt = Future()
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

    def _withdraw(self, receipt: Receipt) -> None:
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

    def _next_batch(self) -> list[Job]:
        with self._arrived:
            self._is_running = bool(self._arrived.wait_for(lambda: self._waiting, _IDLE_SECONDS))
            return [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]

    def _write(self, batch: Sequence[tuple[Encoded | None, Receipt]]) -> None:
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
    """Whether it takes long enough to encode that other rows should not wait behind it."""
    left, unseen = _LARGE, list[object]((request.messages, request.params, request.context))
    while unseen and left > 0:
        value = unseen.pop()
        if isinstance(value, str):
            left -= len(value)
        elif isinstance(value, dict | list | tuple):
            left -= _VALUE * len(value)
            unseen += value.values() if isinstance(value, dict) else value
    return left <= 0


def _problem(error: BaseException) -> str:
    if isinstance(error, GuardrailError):
        return str(error)
    return f"the decision could not be stored: {type(error).__name__}"
