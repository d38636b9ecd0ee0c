"""The default similarity of answers, and the word overlap of prompts. Neither needs a model."""

from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import fmean
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from guardrail.base.concurrency import stop_if_abandoned
from guardrail.text.claim import claim_of
from guardrail.text.comparison import OTHER_RESULT, compare, strongest_conflicts
from guardrail.text.gist import gist, same_result
from guardrail.text.language import language_of
from guardrail.text.reading import Reading, read
from guardrail.text.reasoning import without_reasoning
from guardrail.text.words import words

T = TypeVar("T")

_WORKING = 0.1  # the most that worked answers lose by taking different steps
_EXPLANATION = 3  # statements


class AddedWords:
    """Compare what each answer adds to the question.

    Chat models echo the question, so whole sentences look alike even when their facts differ.
    The score is the share of the shorter answer's new words that the longer one has too, and 0
    if they give opposite verdicts or one contradicts the other anywhere.
    """

    def __call__(self, texts: Sequence[str], question: str) -> NDArray[np.float64]:
        """The symmetric matrix of similarities, from 0 to 1. An empty answer agrees with none."""
        distinct = {text: i for i, text in enumerate(dict.fromkeys(texts))}
        readings = read_alike(list(distinct), question)
        matrix = _pairwise(readings, lambda a, b: agreement(a, b, question))
        np.fill_diagonal(matrix, [bool(text.strip()) for text in distinct])
        rows = np.array([distinct[text] for text in texts], dtype=np.intp)
        matrix = matrix[np.ix_(rows, rows)]
        np.fill_diagonal(matrix, 1)
        return matrix


def read_alike(texts: Sequence[str], question: str) -> list[Reading]:
    """Read answers in one language, or their stems would differ. The longest tells it best."""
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


def _figures(reading: Reading) -> set[str]:
    return {term.stem for part in reading.parts for term in part.terms if term.value}


def _explains(reading: Reading) -> bool:
    """Whether its code only illustrates: the sentences before it are the answer."""
    return not any(part.is_code for part in reading.statements[:_EXPLANATION])


def _pairwise(items: Sequence[T], score: Callable[[T, T], float]) -> NDArray[np.float64]:
    matrix = np.eye(len(items))
    for (i, a), (j, b) in combinations(enumerate(items), 2):
        stop_if_abandoned()
        matrix[i, j] = matrix[j, i] = score(a, b)
    return matrix


def agreement(a: Reading, b: Reading, question: str) -> float:
    """How far two answers agree, from 0 to 1."""
    a, b = sorted((a, b), key=lambda reading: reading.text)  # so that their order does not matter
    if any(part.field or part.is_code for part in (*a.statements, *b.statements)):
        matches = compare(a, b, question)
        worst = max((match.conflict for match in matches), default=0)
    else:
        worst = max(
            (each.strength for each in strongest_conflicts(a, b, question).values()), default=0
        )
    return on_the_whole(a, b, question) * (1 - worst)


def on_the_whole(a: Reading, b: Reading, question: str) -> float:
    """How far two answers agree if their conflicts are left aside."""
    first, second = claim_of(a, question), claim_of(b, question)
    if (a.is_worked or b.is_worked) and same_result(first, second) is not None:
        return 1 - _WORKING * (1 - _jaccard(_figures(a), _figures(b)))
    if any(part.is_code for part in a.statements) and any(part.is_code for part in b.statements):
        found = zip(a.statements, compare(a, b, question), strict=True)
        by_code = 1 - (1 - fmean(match.support for part, match in found if part.is_code)) ** 2
        return max(by_code, gist(first, second)) if _explains(a) and _explains(b) else by_code
    if a.is_worked and first.account.mentions:
        # Not to reach a result is no worse than to reach another.
        has_result = second.account.values.find(first.account.mentions[-1].value)
        return max(gist(first, second), 1 - (_WORKING if has_result else OTHER_RESULT))
    return gist(first, second)
