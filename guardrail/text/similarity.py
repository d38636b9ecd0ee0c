"""The default similarity of answers, and the word overlap of prompts. Neither needs a model."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from guardrail.text.claim import Claim, read_claim
from guardrail.text.lexicon import MONTHS
from guardrail.text.terms import CONTENT, END, PUNCTUATION, Kind
from guardrail.text.words import words

T = TypeVar("T")

_SAME_VERDICT = 0.8  # the least similarity of two answers that say yes, or choose alike
_SWAPPED = 0.2  # what is left when one answer has another fact in the same place
_ELABORATION = 0.15  # the most that an answer loses by saying more than the other


class AddedWords:
    """Compare what each answer adds to the question.

    Chat models echo the question, so whole sentences look alike even when their facts differ.
    Opposite verdicts (yes and no, two options, a statement and its negation) score 0. Otherwise
    the score is the share of the shorter answer's new words that the longer one has too, cut to
    a fifth if one has a different name or number in the same place.
    """

    def __call__(self, texts: Sequence[str], question: str) -> NDArray[np.float64]:
        """The symmetric matrix of similarities, from 0 to 1. An empty answer agrees with none."""
        distinct = {text: i for i, text in enumerate(dict.fromkeys(texts))}
        matrix = _pairwise([read_claim(text, question) for text in distinct], _agreement)
        np.fill_diagonal(matrix, [bool(text.strip()) for text in distinct])
        rows = np.array([distinct[text] for text in texts], dtype=np.intp)
        matrix = matrix[np.ix_(rows, rows)]
        np.fill_diagonal(matrix, 1)
        return matrix


def word_overlap(texts: Sequence[str]) -> NDArray[np.float64]:
    """(1 + Jaccard) / 2 between the texts' sets of words, where Jaccard = |A ∩ B| / |A ∪ B|."""
    sets = [set(words(text)) for text in texts]
    return (1 + _pairwise(sets, lambda a, b: len(a & b) / len(a | b) if a or b else 1)) / 2


def _pairwise(items: Sequence[T], score: Callable[[T, T], float]) -> NDArray[np.float64]:
    matrix = np.eye(len(items))
    for (i, a), (j, b) in combinations(enumerate(items), 2):
        matrix[i, j] = matrix[j, i] = score(a, b)
    return matrix


def _agreement(a: Claim, b: Claim) -> float:
    verdict = _same_verdict(a, b)
    if verdict is False or (verdict is None and (_denies(a, b) or _denies(b, a))):
        return 0
    if verdict and a.choice and a.choice.letter:
        return 1
    score = _overlap(a, b)
    if verdict:
        score = _SAME_VERDICT + (1 - _SAME_VERDICT) * (score if a.added or b.added else 1)
    return score * _SWAPPED if score and _swaps_a_fact(a, b, settled=bool(verdict)) else score


def _same_verdict(a: Claim, b: Claim) -> bool | None:
    """Whether the answers settle a closed question alike; None if they do not both settle one."""
    if a.says_yes is not None and b.says_yes is not None:
        return a.says_yes == b.says_yes
    if a.choice and b.choice:
        # In "Which film or series ...?", the answer is the title, whichever word is repeated.
        is_open = not a.choice.letter and a.facts and b.facts and a.choice.label not in _names(a)
        return None if is_open else a.choice == b.choice
    if a.says_yes is None and b.says_yes is None and a.weights and b.weights:
        return None
    first, second = (c.implies_yes if c.says_yes is None else c.says_yes for c in (a, b))
    return None if first is None or second is None else first == second


def _names(claim: Claim) -> set[str]:
    return {stem for stem, kind in claim.terms if kind is not Kind.WORD}


def _denies(a: Claim, b: Claim) -> bool:
    """Whether `a` negates a clause that `b` states."""
    if not a.denials:
        return False
    also_denied = frozenset().union(*b.denials)
    return any(
        not (clause & b.affirmed) <= also_denied
        and (
            len(clause & b.affirmed) >= 0.75 * len(clause)
            or (bool(b.added) and b.added <= clause - a.affirmed - also_denied)
        )
        for clause in a.denials
    )


def _overlap(a: Claim, b: Claim) -> float:
    if not a.weights or not b.weights:
        return 0
    less, more = sorted((_share_found(a, b), _share_found(b, a)))
    if (a.facts and not b.added) or (b.facts and not a.added):
        return less  # a mere echo of the question is contained in any answer, and supports none
    return more - _ELABORATION * (more - less)


def _share_found(a: Claim, b: Claim) -> float:
    found = sum(weight for stem, weight in a.weights.items() if stem in b.weights)
    return found / sum(a.weights.values())


def _swaps_a_fact(a: Claim, b: Claim, *, settled: bool) -> bool:
    """Whether each answer has, in the same place, something that the other lacks."""
    anchored = settled or not (a.facts.isdisjoint(b.weights) and b.facts.isdisjoint(a.weights))
    places = set(_places(a, b, anchored=anchored, settled=settled))
    return bool(places) and not places.isdisjoint(_places(b, a, anchored=anchored, settled=settled))


def _places(
    a: Claim, b: Claim, *, anchored: bool, settled: bool
) -> Iterator[tuple[Kind, str, str]]:
    """Where `a` has terms that `b` lacks, each place named by the terms on either side.

    Once the answers share a fact (`anchored`), a different plain word is taken for phrasing,
    unless it is new and ends its clause.
    """
    before = END
    kinds: set[Kind] = set()
    for term in a.terms:
        if term.kind in CONTENT and term.stem not in b.weights:
            if term.kind is not Kind.WORD or term.stem in a.added or not anchored:
                kinds.add(term.kind)
            if term.stem in a.added and (shape := _shape(term.stem)):
                yield term.kind, shape, ""
            continue
        if kinds:
            ends_clause = term.kind in PUNCTUATION
            after = END.stem if ends_clause else term.stem
            if Kind.NUMBER in kinds:
                yield Kind.NUMBER, before.stem, after
            if Kind.NAME in kinds:
                yield Kind.NAME, before.stem, after
            if Kind.WORD in kinds and not settled and (ends_clause or not anchored):
                yield Kind.WORD, before.stem, after
            kinds = set()
        before = term


def _shape(stem: str) -> str:
    """Two months, or two numbers of one length, are rivals wherever they stand."""
    return "0" * len(stem) if stem.isdecimal() else "month" if stem in MONTHS else ""
