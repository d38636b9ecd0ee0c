"""What a row's tokens say so far: a complete answer, or the text that may be streamed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate

from .prompts import PARTIAL_CHARACTER, Chat
from .sampling import Sampling


@dataclass(frozen=True)
class Ending:
    text: str
    tokens: list[int]
    """The answer's own, without the end token or a stop string."""
    is_cut_off: bool = False
    by_end_token: bool = False


def ending(
    tokens: list[int], sampling: Sampling, chat: Chat, ends: Collection[int]
) -> Ending | None:
    """How the answer ends, if it is complete."""
    tokens = tokens[: sampling.max_tokens]
    end = next((index for index, token in enumerate(tokens) if token in ends), None)
    is_complete = end is not None or len(tokens) == sampling.max_tokens
    if not (is_complete or sampling.stop):
        return None
    tokens = tokens[:end]
    text = chat.decode(tokens)
    if stops := [text.index(stop) for stop in sampling.stop if stop in text]:
        starts = accumulate(map(len, chat.pieces(tokens)), initial=0)
        return Ending(text[: min(stops)], tokens[: sum(start < min(stops) for start in starts)])
    if not is_complete:
        return None
    return Ending(text, tokens, is_cut_off=end is None, by_end_token=end is not None)


def settled(text: str, stops: Collection[str]) -> str:
    """As much of an unfinished text as the answer is sure to start with."""
    text = text.rstrip(PARTIAL_CHARACTER)
    begun = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
    return text[: len(text) - max(begun, default=0)].strip()
