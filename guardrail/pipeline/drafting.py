"""Generate a draft separately from its check, so that it can be served while it is written."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from guardrail.base.concurrency import relayed
from guardrail.base.errors import GuardrailError, ModelError
from guardrail.inquiry import Probe
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import Record, amended
from guardrail.policy.decide import RuleOutcome, Tags
from guardrail.text.words import well_formed
from guardrail.values.answer import Answer, Piece
from guardrail.values.decision import Timings, Unchecked
from guardrail.values.model import Model, Streaming
from guardrail.values.request import Request

PATIENCE = 600
"""The seconds that a monitor waits for a draft, which is as long as providers' own clients do."""


class LiveDraft:
    """A draft while the model writes it. Its call and all checks of it share one meter."""

    def __init__(self, pipeline: Pipeline, request: Request, tags: Tags) -> None:
        self.request = request
        self.text = ""
        """What has arrived so far."""
        self.whole: Answer | None = None
        self.error: GuardrailError | None = None
        """Why there will be no whole draft."""
        self._pipeline, self._tags = pipeline, tags
        self._upstream = pipeline.upstream(request)
        self._run = pipeline.new_run(request, self._upstream, tags)  # for an end without a check
        self._pieces: list[Piece] = []  # only those that carry logprobs or a chain's prompt
        self._memory: dict[object, Any] = {}
        self._asides: tuple[Probe, ...] = ()  # the extra calls of all the checks so far
        self._started_at = time.perf_counter()
        self._drafted_at: float | None = None

    @property
    def model(self) -> str:
        return self._upstream.model.name

    async def pieces(self, *, streamed: bool = True) -> AsyncGenerator[Piece, None]:
        """Request the draft and yield its pieces. Afterwards, `whole` or `error` is set."""
        items: AsyncGenerator[Piece | None, None] = relayed(partial(self._draft, streamed=streamed))
        async with aclosing(items):
            async for item in items:
                if item is not None:
                    yield item

    def so_far(self, end: int | None = None) -> Answer:
        """Return the text received so far, up to the offset `end`, as an `Answer`."""
        pieces = self._pieces
        return Answer(
            self.text[:end],
            request=next((piece.request for piece in pieces if piece.request), None),
            top_logprobs=tuple(each for piece in pieces for each in piece.top_logprobs),
            token_logprobs=tuple(each for piece in pieces for each in piece.token_logprobs),
        )

    async def check(self, draft: Answer) -> Record:
        """Run the pipeline on the whole draft, or on a prefix of it."""
        record = await self._pipeline.run(
            self.request,
            given=draft,
            tags=self._tags,
            drafted_on=self._upstream.meter,
            memory=self._memory,
            is_start=draft is not self.whole,
            on_cancel=self._keep_asides,
        )
        self._keep_asides(record)
        return self._as_drafted(replace(record, probes=self._asides))

    async def check_whole(self) -> Record:
        """Check the whole draft. One that broke off abstains, whatever `on_error` says."""
        if self.whole:
            return await self.check(self.whole)
        assert self.error
        self._run.fail(self.error)
        if fragment := self._keep_draft():
            self._run.draft = replace(fragment, finish_reason="error")
            cause = str(self.error).rstrip(".")
            self._run.outcome = RuleOutcome("abstain", f"The draft broke off: {cause}.")
        return replace(self._as_drafted(self._run.finish(self._asides)), draft_error=self.error)

    def unchecked(self, why: Unchecked) -> Record:
        """Make the record of a draft, or of as much as there is of it, that gets no check."""
        self._keep_draft()
        self._run.leave_unchecked(why)
        return self._as_drafted(self._run.finish(self._asides))

    async def _draft(self, send: Callable[[Piece], None], streamed: bool) -> None:
        """Call the model. For a stream, the deadline limits each silence, not the total time."""
        policy, loop = self._pipeline.policy, asyncio.get_running_loop()
        seconds = max(policy.deadline_seconds, PATIENCE if policy.mode == "monitor" else 0)

        def on_piece(piece: Piece) -> None:
            if not silence.expired():
                silence.reschedule(loop.time() + seconds)
            self.text += piece.text
            if is_enforced and (piece.request or piece.top_logprobs or piece.token_logprobs):
                self._pieces.append(piece)
            send(piece)

        is_enforced = policy.mode == "enforce"
        self.error = await self._pipeline.unready(with_checks=is_enforced)
        if self.error:
            return
        upstream = self._upstream
        upstream.deadline = loop.time() + seconds
        if streamed and isinstance(upstream.model, Streaming):
            upstream.model = _StreamedModel(upstream.model, upstream.model.stream, on_piece)
        try:
            async with asyncio.timeout(seconds) as silence:
                self.whole = await upstream.draft()
            self._drafted_at = time.perf_counter()
        except TimeoutError:
            late = "fell silent for" if self.text else "did not answer within"
            self.error = ModelError(f"the model {late} {seconds:g} s", status=504)
        except GuardrailError as error:
            self.error = error

    def _keep_asides(self, record: Record) -> None:
        self._asides += record.probes

    def _keep_draft(self) -> Answer | None:
        self._run.draft = self.whole or (self.so_far() if self.text else None)
        return self._run.draft

    def _as_drafted(self, record: Record) -> Record:
        """Put the whole request's timings in the record. An unfinished draft has no known cost."""
        now = time.perf_counter()
        draft_ms, total_ms = (
            round(1000 * (at - self._started_at), 1) for at in (self._drafted_at or now, now)
        )
        check_ms = round(total_ms - draft_ms, 1)
        return amended(
            record,
            timings=Timings(draft_ms=draft_ms, check_ms=check_ms, total_ms=total_ms),
            cost=record.decision.cost if self.whole else None,
        )


class _StreamedModel:
    """Wraps a stream as `generate`, so that `Upstream` retries, counts and traces it too."""

    def __init__(
        self,
        model: Model,
        stream: Callable[[Request], AsyncGenerator[Piece | Answer, None]],
        on_piece: Callable[[Piece], None],
    ) -> None:
        self._model, self._stream, self._on_piece = model, stream, on_piece
        self.service = getattr(model, "service", model)

    @property
    def name(self) -> str:
        return self._model.name

    async def generate(self, request: Request) -> Answer:
        has_begun = False
        try:
            async with aclosing(self._stream(request)) as items:
                async for item in items:
                    if isinstance(item, Answer):
                        return item
                    has_begun = True
                    self._on_piece(replace(item, text=well_formed(item.text)))
        except ModelError as error:
            error.retryable &= not has_begun  # a retry would not continue the same text
            raise
        raise ModelError(f"the stream of {self.name} ended with no whole answer")
