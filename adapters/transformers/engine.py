"""Answer a batch of calls on a loaded model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from guardrail.base.errors import InputError, ModelError, PolicyError
from guardrail.values.answer import Answer, Usage

from .batching import Call
from .evidence import Head, HeadOutput
from .hooks import borrowed, recording
from .inputs import Inputs, Prompt, summarise
from .passes import Generation, Passes
from .prompts import Chat
from .sampling import Sampling, left_out

_MOST_BATCH_TOKENS = 16_384
"""Bounds the memory that a batch's attention cache takes."""


class Engine:
    def __init__(self, model: Any, processor: Any, split_images: bool | None) -> None:
        if not hasattr(model, "generate") or model.config.is_encoder_decoder:
            raise PolicyError(
                f"{type(model).__name__} is not a decoder-only model that generates text. "
                "Load it with AutoModelForCausalLM or AutoModelForImageTextToText."
            )
        self._model = model
        self._chat = chat = Chat(processor)
        self._head = Head(model, chat)
        self._inputs = Inputs(model, processor, chat, split_images)
        ends = model.generation_config.eos_token_id
        self._ends = {chat.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        padding = chat.tokenizer.pad_token_id or chat.tokenizer.eos_token_id or 0
        self._passes = Passes(model, self._inputs, self._head, padding)

    def run(self, calls: Sequence[Call]) -> None:
        """Settle every call. They all have the same images."""
        with borrowed(self._model):
            rows = []
            for call in calls:
                try:
                    prompt = self._inputs.prompt(call.request)
                    if call.given is not None:
                        call.settle(self._read(call, prompt, call.given))
                    else:
                        rows.append(Generation(call, prompt, self._sampling(call, prompt)))
                except InputError as error:
                    call.settle(error)
            for batch in self._batches(rows):
                self._write(batch, calls)

    def _sampling(self, call: Call, prompt: Prompt) -> Sampling:
        sampling = Sampling.of(call.request.params, self._model.generation_config)
        room = self._inputs.context - len(prompt.ids)
        return replace(sampling, max_tokens=min(sampling.max_tokens, room))

    def _batches(self, rows: Sequence[Generation]) -> list[list[Generation]]:
        batches: list[list[Generation]] = []
        for row in sorted(rows, key=lambda row: len(row.prompt.ids)):
            if batches and self._fit_together([*batches[-1], row]):
                batches[-1].append(row)
            else:
                batches.append([row])
        return batches

    def _fit_together(self, rows: Sequence[Generation]) -> bool:
        width = len(rows[-1].prompt.ids) + max(row.sampling.max_tokens for row in rows)
        most = min(self._inputs.context, _MOST_BATCH_TOKENS // len(rows))
        return self._inputs.separable and width <= most

    def _write(self, rows: Sequence[Generation], calls: Sequence[Call]) -> None:
        shared = self._passes.shared([row.prompt for row in rows])
        with self._recording(passes=2 if shared else 1) as states:

            def look(row: Generation, tokens: list[int]) -> None:
                for call in calls:  # a short answer does not wait for a long one
                    call.deliver()
                if ending := self._ending(row.sampling, tokens):
                    answer, kept = ending
                    if row.is_traced:
                        reading = HeadOutput(*map(torch.cat, zip(*row.readings, strict=True)))
                        seen = self._input_features(row.prompt, states, rows.index(row), shared)
                        answer = replace(answer, trace=self._head.trace(reading, kept, seen))
                    row.call.settle(_with_usage(answer, row.call, row.prompt, len(kept)))

            self._passes.write(rows, look)
        for row in rows:  # fail the rows that the model cut off, such as by its max_time
            row.call.settle(ModelError("the model's generation config ended the answer early"))

    def _read(self, call: Call, prompt: Prompt, text: str) -> Answer:
        tokens = self._chat.continuation(call.request.messages, text)
        self._inputs.check_length(len(prompt.ids) + len(tokens))
        with self._recording(passes=1) as states:
            reading = self._passes.read(prompt, tokens)
        if not self._inputs.sees:
            states = [states[0][:, : len(prompt.ids)]]
        trace = self._head.trace(reading, tokens, self._input_features(prompt, states, 0, 0))
        return Answer(text, usage=Usage(len(prompt.ids) + len(tokens)), trace=trace)

    def _ending(self, sampling: Sampling, tokens: list[int]) -> tuple[Answer, list[int]] | None:
        """The answer and its own tokens, if it is complete."""
        tokens = tokens[: sampling.max_tokens]
        end = next((index for index, token in enumerate(tokens) if token in self._ends), None)
        is_complete = end is not None or len(tokens) == sampling.max_tokens
        if not (is_complete or sampling.stop):
            return None
        tokens = tokens[:end]
        text = self._chat.decode(tokens)
        if stops := [text.index(stop) for stop in sampling.stop if stop in text]:
            starts = accumulate(map(len, self._chat.pieces(tokens)), initial=0)
            kept = sum(start < min(stops) for start in starts)
            return Answer(text[: min(stops)].strip()), tokens[:kept]
        if not is_complete:
            return None
        return Answer(text.strip(), "length" if end is None else "stop"), tokens

    def _recording(self, passes: int) -> AbstractContextManager[list[torch.Tensor]]:
        """Record the middle block's states, unless `Inputs` does so as it encodes an image."""
        inputs = self._inputs
        if inputs.sees and inputs.separable:
            return nullcontext([])
        return recording(inputs.block, summarise if inputs.sees else lambda states: states, passes)

    def _input_features(
        self, prompt: Prompt, states: list[torch.Tensor], row: int, shared: int
    ) -> list[torch.Tensor]:
        """The summaries of a prompt's images or, for a text model, of its question."""
        if self._inputs.sees:
            return states or [p.summary for p in prompt.images if p.summary is not None]
        own = states[-1][row, shared - len(prompt.ids) :]
        whole = torch.cat([states[0][0], own]) if shared else own
        return [summarise(whole[min(prompt.question_start, len(whole) - 1) :])]


def _with_usage(answer: Answer, call: Call, prompt: Prompt, written: int) -> Answer:
    ignored = left_out(call.request.params)
    notes = tuple(f"the local model does not take {name}; it was left out" for name in ignored)
    return replace(answer, usage=Usage(len(prompt.ids), written), notes=notes)
