"""Write one request's row in the audit log, however the request ends."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from guardrail.audit.entry import Start
from guardrail.audit.log import AuditLog
from guardrail.base.errors import AuditError
from guardrail.pipeline import telemetry
from guardrail.pipeline.backlog import Backlog
from guardrail.pipeline.drafting import LiveDraft
from guardrail.pipeline.record import Record
from guardrail.values.answer import Piece
from guardrail.values.decision import Decision

_log = logging.getLogger("guardrail")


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

    async def begin_beside(
        self, pieces: AsyncGenerator[Piece, None]
    ) -> AsyncGenerator[Piece, None]:
        """Open the audit row while the model is called, and hold back pieces until it is open."""
        begun = asyncio.create_task(self.audit.begin(self.start))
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
        """Write the outcome, and return the record with the request's id, user and tags."""
        record = self.start.finish(record)
        self.decision = record.decision
        try:
            await self.audit.commit(record)
        except asyncio.CancelledError:  # the log writes it all the same
            self.report(record.decision)
            raise
        self.report(record.decision)
        return record

    async def check_later(self, draft: LiveDraft) -> Record:
        """Leave the check and the outcome to the backlog, or record that it has no room."""
        pending = self.start.finish(draft.unchecked("pending"))
        self.decision = pending.decision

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
            await asyncio.wrap_future(self.backlog.store(self.if_cancelled(), self._commit_late))

    async def _commit_late(self, record: Record) -> None:
        try:
            await self.commit(record)
        except AuditError as error:  # nobody is there to catch it
            _log.error("the outcome of the request %s was not recorded: %s", self.start.id, error)
