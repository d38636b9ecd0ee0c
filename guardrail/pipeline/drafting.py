"""Generate a draft separately from its check, so that it can be served while it is written."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from guardrail.base.concurrency import relayed
from guardrail.base.errors import GuardrailError, ModelError
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import Record
from guardrail.pipeline.run import RequestState
from guardrail.policy.decide import RuleOutcome, Tags
from guardrail.values.answer import Answer, Piece
from guardrail.values.decision import Unchecked
from guardrail.values.request import Request

PATIENCE = 600
"""The seconds that a monitor waits for a draft, which is as long as providers' own clients do."""


class LiveDraft:
    """A draft while the model writes it. Its call and all checks of it share one state."""

    def __init__(self, pipeline: Pipeline, request: Request, tags: Tags) -> None:
        self.request = request
        self.text = ""
        """What has arrived so far."""
        self.whole: Answer | None = None
        self.error: GuardrailError | None = None
        """Why there will be no whole draft."""
        self._pipeline, self._tags = pipeline, tags
        self._upstream = pipeline.upstream(request, pipeline.model)
        self._state = RequestState(self._upstream.meter, is_live=True)
        self._pieces: list[Piece] = []  # only those that carry logprobs or a chain's prompt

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
        is_prefix = draft is not self.whole
        return await self._pipeline.run(
            self.request, given=draft, tags=self._tags, state=self._state, is_prefix=is_prefix
        )

    async def check_whole(self) -> Record:
        """Check the whole draft. One that broke off abstains, whatever `on_error` says."""
        if self.whole:
            return await self.check(self.whole)
        assert self.error
        run = self._pipeline.new_run(self.request, self._upstream, self._tags, self._state)
        run.fail(self.error)
        if self.text:
            run.draft = replace(self.so_far(), finish_reason="error")
            cause = str(self.error).rstrip(".")
            run.outcome = RuleOutcome("abstain", f"The draft broke off: {cause}.")
        return replace(run.finish(), draft_error=self.error)

    def unchecked(self, why: Unchecked) -> Record:
        """Make the record of a draft, or of as much as there is of it, that gets no check."""
        run = self._pipeline.new_run(self.request, self._upstream, self._tags, self._state)
        run.draft = self.whole or (self.so_far() if self.text else None)
        run.leave_unchecked(why)
        return run.finish()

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
        self.error = await self._pipeline.try_to_prepare(None, with_checks=is_enforced)
        if self.error:
            return
        self._upstream.deadline = loop.time() + seconds
        self._upstream.on_piece = on_piece if streamed else None
        try:
            async with asyncio.timeout(seconds) as silence:
                self.whole = await self._upstream.draft()
            self._state.drafted_at = time.perf_counter()
        except TimeoutError:
            late = "fell silent for" if self.text else "did not answer within"
            self.error = ModelError(f"the model {late} {seconds:g} s", status=504)
        except GuardrailError as error:
            self.error = error
