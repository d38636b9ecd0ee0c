"""Answer a batch of calls on a loaded model, and decide which answers are written together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from guardrail.base.errors import InputError, ModelError
from guardrail.values.answer import Answer, Usage

from .batching import Call
from .evidence import Head, HeadOutput, borrowed, recording
from .inputs import Inputs, Picture, Prompt, summarise
from .loading import runnable
from .passes import Ending, Generation, Passes, Sampling, ending, left_out, settled
from .prompts import Chat, template_options

_MOST_BATCH_TOKENS = 16_384
"""Bounds the memory that a batch's attention cache takes."""
_STEP_COST = 8
"""Generating one token takes at least as long as reading this many prompt tokens."""


class Engine:
    def __init__(self, model: Any, processor: Any, split_images: bool | None) -> None:
        self._model = model = runnable(model)
        self._chat = chat = Chat(processor)
        self._head = Head(model, chat)
        self._inputs = Inputs(model, processor, chat, split_images)
        ends = model.generation_config.eos_token_id
        self._ends = {chat.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        padding = chat.tokenizer.pad_token_id or chat.tokenizer.eos_token_id or 0
        self._passes = Passes(model, self._inputs, self._head, padding)

    def run(self, calls: Iterable[Call]) -> None:
        """Give every call an answer or an error. One call's failure does not fail the others."""
        with borrowed(self._model):
            taken, rows = [], []
            for call in calls:
                taken.append(call)
                try:
                    rows += [] if call.over else self._begin(call)
                except Exception as error:  # raised again in its caller
                    call.settle(_explained(error))
            waiting = _batches(rows, self._inputs.context, self._passes.shared)
            while waiting:
                if batch := [row for row in waiting.pop(0) if not row.call.over]:
                    waiting[:0] = self._attempt(batch, taken)

    def _begin(self, call: Call) -> list[Generation]:
        """Trace the call's given answer, or else return the batch row to generate."""
        request = call.request
        may_think = call.given is None and request.purpose != "aside"
        options = template_options(request.params, may_think)
        row = self._row(call, self._inputs.prompt(request, options))
        if call.given is None:
            return [row]
        tokens = self._chat.continuation(request.messages, options, call.given)
        call.settle(self._read(row, call.given, tokens))
        return []

    def _row(self, call: Call, prompt: Prompt) -> Generation:
        sampling = Sampling.of(call.request.params, self._model.generation_config, call.seed)
        most = min(sampling.max_tokens, self._inputs.context - len(prompt.ids))
        return Generation(call, prompt, replace(sampling, max_tokens=most))

    def _attempt(self, rows: list[Generation], calls: Sequence[Call]) -> list[list[Generation]]:
        """Generate a batch. If it fails, as when out of memory, return its halves to retry."""
        try:
            self._write(rows, calls)
        except Exception as error:  # raised again in its caller
            if len(rows) > 1:
                fresh = [self._row(row.call, row.prompt) for row in rows]
                return [fresh[: len(rows) // 2], fresh[len(rows) // 2 :]]
            rows[0].call.settle(_explained(error))
        return []

    def _write(self, rows: Sequence[Generation], calls: Sequence[Call]) -> None:
        shared = self._passes.shared([row.prompt for row in rows])
        with self._recording(rows[0].prompt, passes=2 if shared else 1) as states:

            def look(row: Generation, tokens: list[int]) -> None:
                for call in calls:  # a short answer does not wait for a long one
                    call.deliver()
                if end := ending(tokens, row.sampling, self._chat, self._ends):
                    seen = self._input_features(row.prompt, states, rows.index(row), shared)
                    row.call.settle(self._answer(row, end, seen))
                elif row.call.on_text:
                    text = row.prompt.opening + self._chat.decode(tokens)
                    row.call.on_text(settled(text, row.sampling.stop))

            self._passes.write(rows, look)
        for row in rows:  # fail the rows that the model cut off, such as by its max_time
            row.call.settle(ModelError("the model's generation config ended the answer early"))

    def _answer(self, row: Generation, end: Ending, seen: list[torch.Tensor]) -> Answer:
        ignored = left_out(row.call.request.params)
        answer = Answer(
            (row.prompt.opening + end.text).strip(),
            "length" if end.is_cut_off else "stop",
            Usage(len(row.prompt.ids), len(end.tokens)),
            notes=tuple(f"the local model does not take {n}; it was left out" for n in ignored),
        )
        if not row.is_read:
            return answer
        reading = HeadOutput(*map(torch.cat, zip(*row.readings, strict=True)))
        pieces = self._chat.pieces(end.tokens)
        pieces[:1] = [row.prompt.opening + first for first in pieces[:1]]
        if row.is_traced:
            trace = self._head.trace(reading, end.tokens, end.by_end_token, seen)
            answer = replace(answer, trace=replace(trace, tokens=tuple(pieces)))
        if row.sampling.alternatives is not None:
            own = reading.on_host(slice(len(pieces)))
            answer = replace(
                answer,
                top_logprobs=self._head.alternatives(own, row.sampling.alternatives),
                token_logprobs=tuple(zip(pieces, own.token_logprob.tolist(), strict=True)),
            )
        return answer

    def _read(self, row: Generation, text: str, tokens: list[int]) -> Answer:
        prompt = row.prompt
        self._inputs.check_length(len(prompt.ids) + len(tokens))
        with self._recording(prompt, passes=1) as states:
            reading = self._passes.read(prompt, tokens)
        if not self._inputs.sees:
            states = [states[0][:, : len(prompt.ids)]]
        ended = len(tokens) != row.sampling.max_tokens  # as a draft of this length would have
        trace = self._head.trace(reading, tokens, ended, self._input_features(prompt, states, 0, 0))
        return Answer(text, usage=Usage(len(prompt.ids) + len(tokens)), trace=trace)

    def _recording(self, prompt: Prompt, passes: int) -> AbstractContextManager[list[torch.Tensor]]:
        """Record the middle block's states, unless that was done as the pictures were encoded."""
        inputs = self._inputs
        if inputs.sees and prompt.is_separable:
            return nullcontext([])
        return recording(inputs.block, summarise if inputs.sees else lambda states: states, passes)

    def _input_features(
        self, prompt: Prompt, states: list[torch.Tensor], row: int, shared: int
    ) -> list[torch.Tensor]:
        """The summaries of a prompt's images or, for a text model, of its question."""
        if self._inputs.sees:
            return states or [picture.summary for picture in prompt.pictures]
        own = states[-1][row, shared - len(prompt.ids) :]
        whole = torch.cat([states[0][0], own]) if shared else own
        return [summarise(whole[min(prompt.question_start, len(whole) - 1) :])]


def _explained(error: Exception) -> Exception:
    """Convert an out-of-memory error to a `ModelError` that keeps no tensors alive."""
    # A CPU's allocator and Apple's raise a plain RuntimeError.
    says_so = any(words in str(error) for words in ("can't allocate memory", "out of memory"))
    if isinstance(error, InputError) or not (
        says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)
    ):
        return error
    return ModelError(
        "the local model ran out of memory on this request. Send a shorter prompt, or fewer or "
        "smaller images, or lower max_tokens.",
        status=507,
    )


def _batches(
    rows: Sequence[Generation], context: int, shared: Callable[[Sequence[Prompt]], int]
) -> list[list[Generation]]:
    """The rows in batches, the quickest first. `shared` counts the tokens read once for all.

    Rows with different images share no prefix, so each reads its own. Rows with the same images get
    their own batch if sharing saves more than the extra steps cost, as with yes-or-no questions.
    """
    by_scene: dict[tuple[Picture, ...], list[Generation]] = defaultdict(list)
    for row in rows:
        by_scene[row.prompt.pictures].append(row)
    groups: list[list[Generation]] = [[]]
    for pictures, group in by_scene.items():
        saved = (len(group) - 1) * shared([row.prompt for row in group])
        if not pictures or saved > _STEP_COST * _longest(group):
            groups.append(group)
        else:
            groups[0] += group
    return sorted((batch for group in groups for batch in _split(group, context)), key=_longest)


def _split(rows: Sequence[Generation], context: int) -> Iterator[list[Generation]]:
    batch: list[Generation] = []
    for row in sorted(rows, key=lambda row: len(row.prompt.ids)):
        if batch and not _fit_together([*batch, row], context):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _fit_together(rows: Sequence[Generation], context: int) -> bool:
    width = len(rows[-1].prompt.ids) + _longest(rows)
    is_separable = all(row.prompt.is_separable for row in rows)
    return is_separable and width <= min(context, _MOST_BATCH_TOKENS // len(rows))


def _longest(rows: Sequence[Generation]) -> int:
    return max(row.sampling.max_tokens for row in rows)
