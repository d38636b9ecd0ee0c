"""Write one request's row: before any text leaves, and with its outcome whenever that is known."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from guardrail.audit.entry import Start
from guardrail.audit.log import AuditLog
from guardrail.audit.writer import Unavailable, size_of
from guardrail.base.errors import AuditError
from guardrail.pipeline import telemetry
from guardrail.pipeline.backlog import Backlog, outcomes
from guardrail.pipeline.drafting import LiveDraft
from guardrail.pipeline.record import Record
from guardrail.values.answer import Piece
from guardrail.values.decision import Decision

_log = logging.getLogger("guardrail")

_RETRY_SECONDS = 0.5
_CANCELLED_WAIT_SECONDS = 10


@dataclass
class AuditRow:
    """Writes one request's row in the audit log."""

    start: Start
    audit: AuditLog
    backlog: Backlog
    report: Callable[[Decision], None]
    """Gets the decision when it is in the log."""
    if_cancelled: Callable[[], Record] | None = None
    """Builds the record of the work done so far, if the caller cancels."""
    decision: Decision | None = None
    """The decision that is being written, or the placeholder for a pending check."""
    is_begun: bool = False
    """Whether the request is in the log, so that its text may have been served."""

    async def begin_beside(
        self, pieces: AsyncGenerator[Piece, None]
    ) -> AsyncGenerator[Piece, None]:
        """Open the audit row while the model is called, and hold back pieces until it is open."""
        begun = asyncio.create_task(self._begin())
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    await begun
                    yield piece
            await begun
        finally:
            if not begun.cancel() and not begun.cancelled():
                begun.exception()  # raised above, or no longer of interest

    async def commit(self, record: Record) -> Record:
        """Write the outcome, and return the record with the request's id, user and tags.

        If the row was begun and the database has gone away since, the backlog keeps the outcome.
        """
        record = self._finish(record)
        try:
            await self.audit.commit(record)
        except Unavailable:
            if not self.is_begun:
                raise
            self.backlog.store(record, self._commit_late)
        except asyncio.CancelledError:  # nobody would learn whether the write succeeded
            self.backlog.store(record, self._commit_late)
            raise
        else:
            self.report(record.decision)
        return record

    async def check_later(self, draft: LiveDraft) -> Record:
        """Leave the check and the outcome to the backlog, or record that it has no room."""
        pending = self._finish(draft.unchecked("pending"))

        async def check() -> Record:
            with telemetry.span("check", {"guardrail.policy": pending.decision.policy}) as span:
                record = self.start.finish(await draft.check_whole())
                span.update(telemetry.attributes(record.decision))
            return record

        if self.backlog.add(check, self._commit_late):
            return pending
        return await self.commit(draft.unchecked("dropped"))

    async def commit_cancelled(self) -> None:
        """Record a cancelled request from the backlog, where it cannot be cancelled again."""
        if self.if_cancelled and not self.decision:
            stored = self.backlog.store(self._finish(self.if_cancelled()), self._commit_late)
            await asyncio.wait([asyncio.wrap_future(stored)], timeout=_CANCELLED_WAIT_SECONDS)

    async def _begin(self) -> None:
        await self.audit.begin(self.start)
        self.is_begun = True

    def _finish(self, record: Record) -> Record:
        record = self.start.finish(record)
        self.decision, self.if_cancelled = record.decision, None
        return record

    async def _commit_late(self, record: Record) -> bool:
        """Write an outcome that no caller waits for, and say whether that worked."""
        try:
            try:
                await self.audit.commit(record)
            except Unavailable as outage:
                await self._commit_after(outage, record)
        except AuditError as error:
            _log.error("the outcome of the request %s was not recorded: %s", self.start.id, error)
            return False
        self.report(record.decision)
        return True

    async def _commit_after(self, outage: Unavailable, record: Record) -> None:
        with outcomes.keeping(size_of(record, sys.maxsize), str(outage)):
            while True:
                await asyncio.sleep(_RETRY_SECONDS)
                with suppress(Unavailable):
                    await self.audit.ready()  # far cheaper than encoding the record again
                    return await self.audit.commit(record)
