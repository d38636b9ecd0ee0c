"""Which of a model's tokens say something, and which only word it."""

import re
from collections.abc import Sequence
from itertools import accumulate

from guardrail.text.language import language_of
from guardrail.text.words import normalise

# The first branch is an option's letter, as in "A." or "(I)", which is no article or pronoun.
_WORD = re.compile(r"(?P<letter>\b[A-Z](?=[.):]|$))|\w+")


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
