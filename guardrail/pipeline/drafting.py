"""A draft that is asked for apart from its check, so that it can be served while it is written."""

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
from guardrail.pipeline.findings import Findings
from guardrail.pipeline.pipeline import Pipeline, abandoned
from guardrail.pipeline.record import Record
from guardrail.policy.decide import Tags, Verdict
from guardrail.text.words import well_formed
from guardrail.values.answer import Answer, Piece
from guardrail.values.decision import Timings, Unchecked
from guardrail.values.model import Model, Streaming
from guardrail.values.request import Request


class Drafting:
    """One request's draft and checks, on one meter."""

    def __init__(self, judge: Pipeline, request: Request, tags: Tags) -> None:
        self.request = request
        self.text = ""
        """What has arrived so far."""
        self.whole: Answer | None = None
        self.error: GuardrailError | None = None
        """Why there will be no whole draft."""
        self._judge, self._tags = judge, tags
        self._upstream = judge.upstream(request)
        self._found = Findings(judge.policy, request, tags)
        self._pieces: list[Piece] = []  # those that a check needs more of than the text
        self._memory: dict[object, Any] = {}
        self._asides: tuple[Probe, ...] = ()  # those of all the checks so far
        self._started_at = time.perf_counter()
        self._drafted_at: float | None = None

    @property
    def model(self) -> str:
        return self._upstream.model.name

    async def pieces(self, *, streamed: bool = True) -> AsyncGenerator[Piece, None]:
        """Ask for the draft. When this ends, there is ``whole`` or ``error``."""
        items: AsyncGenerator[Piece | None, None] = relayed(partial(self._draft, streamed=streamed))
        async with aclosing(items):
            async for item in items:
                if item is not None:
                    yield item

    def so_far(self, end: int | None = None) -> Answer:
        """The start of the draft, as an answer of its own."""
        pieces = self._pieces
        return Answer(
            self.text[:end],
            request=next((piece.request for piece in pieces if piece.request), None),
            top_logprobs=tuple(each for piece in pieces for each in piece.top_logprobs),
            token_logprobs=tuple(each for piece in pieces for each in piece.token_logprobs),
        )

    async def judged(self, draft: Answer) -> Record:
        record = await self._judge.run(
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

    async def concluded(self) -> Record:
        """Judge the whole draft. Half of one is no answer, whatever ``on_error`` says."""
        if self.whole:
            return await self.judged(self.whole)
        assert self.error
        verdict = self._found.failed(self.error)
        if fragment := self._keep_draft():
            self._found.draft = replace(fragment, finish_reason="error")
            verdict = Verdict("abstain", f"The draft broke off: {str(self.error).rstrip('.')}.")
        return replace(self._record(verdict), draft_error=self.error)

    def unchecked(self, why: Unchecked) -> Record:
        self._keep_draft()
        return self._record(self._found.left_out(why))

    def abandoned(self) -> Record:
        self._keep_draft()
        return self._record(abandoned(self._found))

    async def _draft(self, send: Callable[[Piece], None], streamed: bool) -> None:
        """A stream may take any time, if it is never silent for as long as the deadline."""
        policy, loop = self._judge.policy, asyncio.get_running_loop()
        seconds = policy.deadline_seconds

        def hear(piece: Piece) -> None:
            if not silence.expired():
                silence.reschedule(loop.time() + seconds)
            self.text += piece.text
            if is_enforced and (piece.request or piece.top_logprobs or piece.token_logprobs):
                self._pieces.append(piece)
            send(piece)

        is_enforced = policy.mode == "enforce"
        self.error = await self._judge.unready(with_checks=is_enforced)
        if self.error:
            return
        upstream = self._upstream
        upstream.deadline = loop.time() + seconds
        if streamed and isinstance(upstream.model, Streaming):
            upstream.model = _Heard(upstream.model, upstream.model.stream, hear)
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
        self._found.draft = self.whole or (self.so_far() if self.text else None)
        return self._found.draft

    def _record(self, verdict: Verdict) -> Record:
        record = self._judge.record(self._found, verdict, self._asides, self._upstream.meter)
        return self._as_drafted(record)

    def _as_drafted(self, record: Record) -> Record:
        """With the request's own times. The tokens of a call that was cut short are not known."""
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


def amended(record: Record, **changes: Any) -> Record:
    """The record, with some fields of its decision changed."""
    return replace(record, decision=record.decision.model_copy(update=changes))


class _Heard:
    """Stands for a model in ``Upstream``, which so retries, counts and traces a stream too."""

    def __init__(
        self,
        model: Model,
        stream: Callable[[Request], AsyncGenerator[Piece | Answer, None]],
        hear: Callable[[Piece], None],
    ) -> None:
        self._model, self._stream, self._hear = model, stream, hear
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
                    self._hear(replace(item, text=well_formed(item.text)))
        except ModelError as error:
            error.retryable &= not has_begun  # another attempt would say other things
            raise
        raise ModelError(f"the stream of {self.name} ended with no whole answer")
