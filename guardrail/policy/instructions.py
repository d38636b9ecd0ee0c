"""Tell an application's instructions from what it fills in beside them, such as passages.

A system prompt is cut into pieces, which are sentences, lines and labels. A template has the
digests of those pieces that every prompt of its kind shares, and a slot wherever they differ.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Annotated, TypeAlias

from pydantic import Field

from guardrail.values.request import Request, text_of

Template: TypeAlias = Annotated[str, Field(pattern=r"^(?:[0-9a-f]{8} |[*+])*$")]
_Prompt: TypeAlias = tuple[str, ...]

_ANYTHING, _CONTEXT = "*", "+"
_BREAK = re.compile(r"[\n<>。：]|(?<=[.!?:])\s")
_MOMENT = re.compile(r"\b\d{4}-\d\d-\d\d(?:T[\d:.+Z-]+)?|\b\d\d:\d\d:\d\d[\d.]*")
_FEWEST_VARIANTS = 3  # two prompts that differ are as likely two sets of instructions
_MOST_TEMPLATES = 100


def templates(requests: Iterable[Request]) -> tuple[str, ...]:
    """The templates that these requests' system prompts were filled into."""
    left = list(dict.fromkeys(map(_prompt, requests)))
    found: list[str] = []
    while shared := _most_shared(left):
        found.append(_template([prompt for prompt in left if shared in prompt]))
        left = [prompt for prompt in left if shared not in prompt]
    if not found and len(left) > _FEWEST_VARIANTS**2:  # passages, with no instructions at all
        return (_ANYTHING,)
    return tuple(sorted([*found, *map("".join, left)][:_MOST_TEMPLATES]))


def follows(request: Request, templates: Iterable[str]) -> bool:
    """Whether the request's system prompt fits one of the templates."""
    prompt = "".join(_prompt(request)).replace(_CONTEXT, "")
    context = _ANYTHING if request.context is None else ""
    return any(fnmatchcase(prompt, each.replace(_CONTEXT, context)) for each in templates)


def _prompt(request: Request) -> _Prompt:
    """Return the digests of the system prompt's pieces, with one mark for each run of context."""
    # A row's context includes its instructions, since they too can support an answer.
    whole = set(map(text_of, request.messages))
    named = [text for text in request.context or () if text not in whole]
    context = {piece for text in named for piece in _pieces(text)}
    marked = (_CONTEXT if piece in context else piece for piece in _pieces(request.system_prompt))
    return tuple(piece for piece, _ in groupby(marked))


def _pieces(text: str) -> Iterator[str]:
    for piece in _BREAK.split(_MOMENT.sub("now", text)):
        if words := " ".join(piece.split()):
            yield hashlib.sha256(words.encode(errors="replace")).hexdigest()[:8] + " "


def _most_shared(prompts: Sequence[_Prompt]) -> str | None:
    counts = Counter(piece for prompt in prompts for piece in _once(prompt))
    piece, count = next(iter(counts.most_common(1)), (None, 0))
    return piece if count >= _FEWEST_VARIANTS else None


def _once(prompt: _Prompt) -> list[str]:
    """Return the pieces that occur once. Repeated ones, such as labels, belong to the passages."""
    return [piece for piece, count in Counter(prompt).items() if count == 1 and piece != _CONTEXT]


def _template(prompts: Sequence[_Prompt]) -> str:
    fixed = _once(prompts[0])
    for prompt in prompts[1:]:
        fixed = _in_order(fixed, prompt)
    gaps = zip(*(_gaps(prompt, fixed) for prompt in prompts), strict=True)
    fillings = (set[str]().union(*gap) for gap in gaps)
    slots = [_ANYTHING if pieces - {_CONTEXT} else "".join(pieces) for pieces in fillings]
    return "".join(slot + piece for slot, piece in zip(slots, [*fixed, ""], strict=True))


def _in_order(pieces: Sequence[str], prompt: _Prompt) -> list[str]:
    """Those of the pieces that the prompt has once, in the same order."""
    places = {piece: place for place, piece in enumerate(_once(prompt))}
    kept, last = [], -1
    for piece in pieces:
        if places.get(piece, -1) > last:
            kept.append(piece)
            last = places[piece]
    return kept


def _gaps(prompt: _Prompt, fixed: Sequence[str]) -> list[set[str]]:
    """Return the pieces that come before each fixed piece, and after the last."""
    gaps: list[set[str]] = [set()]
    ends = set(fixed)
    for piece in prompt:
        if piece in ends:
            gaps.append(set())
        else:
            gaps[-1].add(piece)
    return gaps
