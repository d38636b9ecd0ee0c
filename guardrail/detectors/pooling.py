"""Pool the scores of a draft's tokens into scores of its parts, and of the whole.

Tokens that carry no content, such as articles and punctuation, get no weight in `doubt` pooling.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guardrail.text.language import language_of
from guardrail.text.reading import Reading
from guardrail.text.reasoning import reasoning_spans
from guardrail.text.words import normalise
from guardrail.values.scores import PartScore

# The first branch is an option's letter, as in "A." or "(I)", which is no article or pronoun.
_WORD = re.compile(r"(?P<letter>\b[A-Z](?=[.):]|$))|\w+")

Pooling = Literal["doubt", "mean", "max"]
Columns: TypeAlias = Mapping[str, NDArray[np.float64]]
"""Each signal's value at each token. Pooling by doubt needs `surprise`, 1 - p(token)."""
_MOST_SKIPPED = 16
"""How far ahead in the text a token is looked for, if the tokens do not spell the text out."""


def pool(
    tokens: Sequence[str], columns: Columns, pooling: Pooling, among: Sequence[int]
) -> dict[str, float]:
    """Each signal over the tokens at `among`: weighted by doubt, their mean, or the worst."""
    own = {name: values[list(among)] for name, values in columns.items()}
    if pooling == "max":
        return {name: float(values.max()) for name, values in own.items()}
    weights = None
    if pooling == "doubt":
        # Whether to begin with "The" is a doubt about the wording, not about the answer.
        weights = (own["surprise"] + 1e-9) * substantive([tokens[index] for index in among])
    return {name: float(np.average(values, weights=weights)) for name, values in own.items()}


def by_part(
    tokens: Sequence[str], columns: Columns, pooling: Pooling, reading: Reading, shown: str
) -> tuple[PartScore, ...]:
    """Pool the token scores of each statement. The signal named `shown` becomes its `score`.

    A statement with no tokens of its own, such as a tool call's argument, gets the whole answer's.
    """
    starts, ends = _offsets(tokens, reading.text).T
    scored = []
    for part in reading.statements:
        own = np.flatnonzero((starts < part.end) & (part.start < ends)).tolist()
        signals = pool(tokens, columns, pooling, own or said(tokens))
        written = part.written_in(reading.text)
        scored.append(PartScore(part.label, written, signals[shown], part.start, part.end, signals))
    return tuple(scored)


def said(tokens: Sequence[str]) -> list[int]:
    """Return the indexes of the tokens outside the model's thinking, or of all if none is."""
    thinking = reasoning_spans("".join(tokens))
    ends = accumulate(map(len, tokens))
    outside = [
        index
        for index, end in enumerate(ends)
        if not any(first < end + (not tokens[index]) <= last for first, last in thinking)
    ]
    return outside or list(range(len(tokens)))


def _offsets(tokens: Sequence[str], text: str) -> NDArray[np.int_]:
    """Each token's [start, end) in the text. One with no text is the next character's start."""
    spans, at = [], 0
    if (stripped := "".join(tokens).find(text)) >= 0:
        edges = pairwise(accumulate(map(len, tokens), initial=-stripped))
        spans = [(start, max(end, start + 1)) for start, end in edges]
    else:
        outside = set(said(tokens)) if not reasoning_spans(text) else range(len(tokens))
        for index, token in enumerate(tokens):
            found = text.find(token.strip(), at, at + len(token) + _MOST_SKIPPED)
            if found < 0 or not token.strip() or index not in outside:
                spans.append((-1, -1))
            else:
                at = found + len(token.strip())
                spans.append((found, at))
    return np.array(spans, dtype=int).reshape(-1, 2)


def substantive(tokens: Sequence[str]) -> list[bool]:
    """Whether each token is part of a word other than "the", "is" and their like.

    If none is, the answer consists of such words, and then they all count.
    """
    text = "".join(tokens)
    grammar = language_of(text).grammar
    marks = bytearray(len(text))
    for word in _WORD.finditer(text):
        if word["letter"] or normalise(word[0]) not in grammar:
            marks[word.start() : word.end()] = b"\1" * len(word[0])
    ends = accumulate(map(len, tokens))
    # A token with no text of its own is the start of the next character.
    found = [
        any(marks[end - len(token) : end + (not token)])
        for token, end in zip(tokens, ends, strict=True)
    ]
    return found if any(found) else [True] * len(tokens)
