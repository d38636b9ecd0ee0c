"""Measure answer similarity, the word overlap of prompts, and evasion, all without a model."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from guardrail.base.concurrency import stop_if_abandoned
from guardrail.text.comparison import Claim, compare
from guardrail.text.declining import declines, without_disclaimer
from guardrail.text.language import language_of
from guardrail.text.reading import Reading, read
from guardrail.text.reasoning import without_reasoning
from guardrail.text.words import words

T = TypeVar("T")


class AddedWords:
    """Compare what each answer adds to the question.

    Chat models echo the question, so whole sentences look alike even when their facts differ.
    The score is the share of the shorter answer's new words that the longer one has too, cut to
    a fifth if one has another name or number in the same place. Opposite verdicts (yes and no, two
    options, a statement and its negation) score 0.
    """

    def __call__(self, texts: Sequence[str], question: str) -> NDArray[np.float64]:
        """The symmetric matrix of similarities, from 0 to 1. An empty answer agrees with none."""
        distinct = {text: i for i, text in enumerate(dict.fromkeys(texts))}
        readings = _read_alike(list(distinct), question)
        matrix = _pairwise(readings, lambda a, b: agreement(a, b, question))
        np.fill_diagonal(matrix, [bool(text.strip()) for text in distinct])
        rows = np.array([distinct[text] for text in texts], dtype=np.intp)
        matrix = matrix[np.ix_(rows, rows)]
        np.fill_diagonal(matrix, 1)
        return matrix


def _read_alike(texts: Sequence[str], question: str) -> list[Reading]:
    """Split all answers in the longest one's language, so that their stems are comparable."""
    longest = max(
        (without_reasoning(text) for text in texts), key=lambda t: (len(t), t), default=""
    )
    language = language_of(longest, language_of(question))
    return [read(text, question, language) for text in texts]


def word_overlap(texts: Sequence[str]) -> NDArray[np.float64]:
    """(1 + Jaccard) / 2 between the texts' sets of words, where Jaccard = |A ∩ B| / |A ∪ B|."""
    sets = [set(words(text)) for text in texts]
    return (1 + _pairwise(sets, _jaccard)) / 2


def _jaccard(a: set[str], b: set[str]) -> float:
    return len(a & b) / len(a | b) if a or b else 1


def _pairwise(items: Sequence[T], score: Callable[[T, T], float]) -> NDArray[np.float64]:
    matrix = np.eye(len(items))
    for (i, a), (j, b) in combinations(enumerate(items), 2):
        stop_if_abandoned()
        matrix[i, j] = matrix[j, i] = score(a, b)
    return matrix


def agreement(a: Reading, b: Reading, question: str) -> float:
    """How far two answers agree, from 0 to 1."""
    a, b = sorted((a, b), key=lambda reading: reading.text)  # so that their order does not matter
    return compare(a, b, question).agreement


def evasion(draft: str, question: str) -> float:
    """How far the draft's first statement is from a direct answer.

    1 if it declines or denies the premise ("There is no such film"); 0.5 if it hedges, or has no
    verdict and no new name or number; else 0.
    """
    reading = read(without_disclaimer(draft), question)
    first = Claim((reading.statements or reading.parts)[:1], question, reading.language)
    has_verdict = first.says_yes is not None or first.choice is not None
    if first.denials and not has_verdict and first.implies_yes is not False:
        return 1.0
    return max(declines(draft), 0.0 if has_verdict or first.facts else 0.5)
