"""One request's way to its row, in each of the three orders in which text and check can come."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeAlias

from guardrail.audit import AuditLog
from guardrail.audit.entry import Start
from guardrail.base.errors import AuditError
from guardrail.base.memory import with_memory
from guardrail.pipeline import telemetry
from guardrail.pipeline.backlog import Backlog
from guardrail.pipeline.drafting import Drafting
from guardrail.pipeline.escalation import Escalations
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import Record
from guardrail.pipeline.sentences import Sentences
from guardrail.text.unfinished import starts_in_thought
from guardrail.values.answer import Answer, Piece
from guardrail.values.decision import Decision

Send: TypeAlias = Callable[[Piece], None]

_log = logging.getLogger("guardrail")


@dataclass
class Exchange:
    """Each public method returns once the log has what the caller may then be given."""

    start: Start
    judge: Pipeline
    audit: AuditLog
    backlog: Backlog
    report: Callable[[Decision], None]
    """Gets the decision when it is in the log."""

    async def whole(self, escalations: Escalations, given: Answer | None) -> Record:
        """Check, record, and then release."""
        start, known = self.start, list[Record]()
        try:
            record = await self.judge.run(
                start.request, given=given, tags=start.tags, on_cancel=known.append
            )
            known.append(record)  # the caller may yet leave during an escalation
            record = await escalations.follow(record)
        except asyncio.CancelledError:
            if known:
                await self._commit_anyway(known[-1])
            raise
        return await self._commit(record)

    @with_memory(4)  # the sources' index, and the latest starts of the draft
    async def by_sentence(self, send: Send, thinkers: set[str]) -> Record:
        """Begin the row, release each part that passes, and record the outcome.

        ``thinkers`` are the models that were seen to start a draft with unmarked thinking.
        """
        drafting = Drafting(self.judge, self.start.request, self.start.tags)
        thinks = drafting.model in thinkers
        sentences = Sentences(drafting, self.judge.policy, opens_thinking=thinks)
        try:
            async with aclosing(self._pieces(drafting, streamed=True)) as pieces:
                async for _ in pieces:
                    if text := await sentences.advance():
                        send(Piece(text))
                    if sentences.ended:
                        break
            record = sentences.ended or await drafting.concluded()
        except asyncio.CancelledError:
            await self._commit_anyway(sentences.outcome(drafting.abandoned()))
            raise
        if starts_in_thought(drafting.text):
            thinkers.add(drafting.model)
        return await self._commit(sentences.outcome(record))

    async def monitored(self, send: Send | None) -> Record:
        """Begin the row, release the draft as it comes, and leave the check to the backlog."""
        drafting = Drafting(self.judge, self.start.request, self.start.tags)
        try:
            async with aclosing(self._pieces(drafting, streamed=send is not None)) as pieces:
                async for piece in pieces:
                    if send:
                        send(piece)
        except asyncio.CancelledError:
            await self._commit_anyway(drafting.abandoned())
            raise
        if drafting.error:
            return await self._commit(await drafting.concluded())
        if secrets.SystemRandom().random() >= self.judge.policy.sample:
            return await self._commit(drafting.unchecked("not_sampled"))
        pending = self.start.finish(drafting.unchecked("pending"))
        if self.backlog.add(lambda: self._check(drafting), self._commit_late):
            return pending
        return await self._commit(drafting.unchecked("dropped"))

    async def _pieces(self, drafting: Drafting, *, streamed: bool) -> AsyncGenerator[Piece, None]:
        """The row is written while the model is awaited, and no piece comes before it."""
        begun = asyncio.create_task(self.audit.begin(self.start))
        try:
            async with aclosing(drafting.pieces(streamed=streamed)) as pieces:
                async for piece in pieces:
                    await begun
                    yield piece
            await begun
        finally:
            if not begun.cancel() and not begun.cancelled():
                begun.exception()  # raised above, or no longer of interest

    async def _check(self, drafting: Drafting) -> Record:
        with telemetry.span("check", {"guardrail.policy": self.judge.policy.name}) as span:
            record = self.start.finish(await drafting.concluded())
            span.update(telemetry.attributes(record.decision))
        return record

    async def _commit(self, record: Record) -> Record:
        record = self.start.finish(record)
        try:
            await self.audit.commit(record)
        except asyncio.CancelledError:  # the log writes it all the same
            self.report(record.decision)
            raise
        self.report(record.decision)
        return record

    async def _commit_anyway(self, record: Record) -> None:
        """For a caller that has left, and whose task may be cancelled again at every step."""
        await asyncio.wrap_future(self.backlog.store(record, self._commit_late))

    async def _commit_late(self, record: Record) -> None:
        try:
            await self._commit(record)
        except AuditError as error:  # nobody is there to catch it
            _log.error("the outcome of the request %s was not recorded: %s", self.start.id, error)
