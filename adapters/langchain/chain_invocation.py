"""One input to a chain, which keeps its own settings and is only ever asked that input."""

import copy
from dataclasses import replace
from typing import Any, cast

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessageChunk
from langchain_core.runnables import Runnable

from guardrail.base.errors import PolicyError
from guardrail.values.answer import Answer, Piece
from guardrail.values.model import Model
from guardrail.values.request import Request

from .chain_io import ChainInput, added_up, answer_in_chunk, read_output, with_answer
from .hidden_calls import ModelRun, Watcher, detached, invoke, stream
from .invocation import Invocation
from .judge import OUT_OF_REACH, candidates, may_answer_unseen, writer_among
from .messages import read_chunk
from .model import RunnableModel
from .params import Rejected, sampling_settings, tuned, uncached
from .probes import RepeatTripwire, disarmed, disarmed_arguments
from .runnables import answering_model, parses, replace_models, walk
from .streaming import Send


class ChainInvocation(Invocation):
    takes_asides = False

    def __init__(
        self,
        chain: Runnable[Any, Any],
        request: Request,
        given: ChainInput,
        arguments: dict[str, Any],
        output_key: str | None,
        rejected: Rejected,
    ) -> None:
        super().__init__(chain, request, given.messages, arguments, rejected)
        self._drafting = chain
        """The chain as it was asked for the draft."""
        self._writer: ModelRun | None = None
        self._judge: Model | None = None
        self._config = detached()
        self._given, self._output_key = given, output_key
        self._for_probes = given.snapshot()
        self._gives_text = False
        self._watcher = Watcher(request)
        """That of the draft."""
        self._sent: Request | None = None

    @property
    def judge(self) -> Model:  # type: ignore[override]
        """The model that wrote the draft. If none is known, this one, which refuses to judge."""
        self._judge = self._judge or self._find_judge()
        return self._judge or self

    def _find_judge(self) -> Model | None:
        if self._writer:
            writer = writer_among(candidates(self._drafting, self._config), self._writer)
        elif self._drafted.is_set() or self._sent:
            found = candidates(self._drafting, self._config)
            writer = found[0] if len(found) == 1 and may_answer_unseen(found[0].model) else None
        else:
            writer = None
        if writer is None:
            return None
        judge = RunnableModel(writer.bound, self._rejected)
        is_lasting = any(part is writer.model for part in walk(self._runnable))
        # What is learnt of a copy would be lost with it.
        judge.service = RunnableModel(writer.model).service if is_lasting else self.service
        return judge

    async def _aside(self, request: Request) -> Answer:
        raise PolicyError(OUT_OF_REACH)

    async def _repeat(self, request: Request) -> Answer:
        chain, value, arguments = self._runnable, self._given.whole, dict(self._arguments)
        if request.purpose == "probe":
            chain = replace_models(disarmed(chain, arguments), uncached)
            value = self._for_probes.reworded(self.request, request)
            arguments = disarmed_arguments(arguments)
        elif settings := sampling_settings(self._added(request)):  # such as a detector's logprobs
            answering = answering_model(chain)[0]
            chain = replace_models(chain, lambda m: tuned(m, settings) if m is answering else m)

        async def ask() -> Answer:
            is_streamed = self._send_chunk and request.purpose == "draft"
            run = self._stream if is_streamed else invoke
            return read_output(await run(chain, copy.copy(value), **arguments), self._output_key)

        if request.purpose != "draft":
            return await self._observe(Watcher(request), ask, RepeatTripwire())
        self._watcher, self._drafting = Watcher(request), chain
        answer = await self._observe(self._watcher, ask, RepeatTripwire())
        self._writer, self._judge = self._watcher.writer_of(answer), None
        return replace(answer, request=self._as_sent(self._watcher.prompt_for(answer)))

    async def _stream(self, chain: Runnable[Any, Any], value: Any, /, **arguments: Any) -> Any:
        chunks: list[Any] = []

        def keep_and_send(chunk: Any) -> None:
            chunks.append(chunk)
            cast("Send", self._send_chunk)(chunk)

        await stream(chain, value, keep_and_send, **arguments)
        return added_up(chunks)

    def _is_read_whole(self) -> bool:
        return super()._is_read_whole() or parses(self._runnable)

    def _listeners(self) -> list[BaseCallbackHandler]:
        """None: the answer is the chain's output, which its later steps may have changed."""
        return []

    def _piece(self, chunk: Any) -> Piece:
        value = answer_in_chunk(chunk, self._output_key)
        self._gives_text |= isinstance(value, str)
        text = value if isinstance(value, str) else ""
        piece = read_chunk(value) if isinstance(value, AIMessageChunk) else Piece(str(text))
        if piece.text and self._sent is None:
            self._writer = self._watcher.writer_of(Answer(piece.text))
            self._sent = self._as_sent(self._watcher.prompt_for(Answer(piece.text)))
        return replace(piece, native=chunk, request=self._sent)

    def _chunk(self, piece: Piece) -> Any:
        if piece.native is None:
            answer = piece.text if self._gives_text else AIMessageChunk(content=piece.text)
            return with_answer({}, self._output_key, answer)
        value = answer_in_chunk(piece.native, self._output_key)
        if not isinstance(value, AIMessageChunk):
            return piece.native
        answer = super()._chunk(replace(piece, native=value))
        return with_answer(piece.native, self._output_key, answer)
