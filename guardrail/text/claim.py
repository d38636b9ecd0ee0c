"""Read what an answer claims, given the question that it echoes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from guardrail.text import lexicon
from guardrail.text.declining import without_disclaimer
from guardrail.text.options import Option, offered
from guardrail.text.terms import CONTENT, FACTS, PUNCTUATION, Kind, Term, is_unspaced, terms
from guardrail.text.words import unify, words

# Names and numbers carry an answer; other words mostly carry its phrasing. An echoed word
# counts only when nothing else does, as when the answer is taken from a passage in the question.
_WORD_WEIGHT = 0.25
_ECHO_WEIGHT = 0.01
_OPENING = re.compile(
    r"\W*(?:(?:the )?answer(?: is|:)\W*)?([^\W\d]{1,9})[*_\"]*(?:\s*[^\w\s']|\n|\s*$)", re.I
)


@dataclass(frozen=True)
class _Asked:
    """What answers may echo or choose from."""

    stems: frozenset[str]
    characters: frozenset[str]
    options: Sequence[Option]

    def echoed_by(self, stem: str) -> bool:
        """Whether the question has this stem, or in an unspaced script its characters."""
        if stem in self.stems or stem.isascii():
            return stem in self.stems
        return bool(is_unspaced(stem)) and self.characters.issuperset(stem)


@lru_cache(maxsize=8)  # one decision needs it once for each sentence and wave
def _read_question(question: str) -> _Asked:
    """Read a question, followed by any rewordings of it."""
    found = terms(question)
    stems = frozenset(term.stem for term in found if term.kind in CONTENT)
    return _Asked(stems, frozenset(question), offered(question, found))


@dataclass(frozen=True)
class Claim:
    """An answer, reduced to what can agree or disagree with another."""

    terms: Sequence[Term]
    weights: dict[str, float]  # every content stem
    added: frozenset[str]  # the stems that the question lacks
    facts: frozenset[str]  # the names and numbers among those
    affirmed: frozenset[str]
    denials: Sequence[frozenset[str]]  # the stems of each negated clause
    says_yes: bool | None  # by an opening yes or no
    implies_yes: bool | None  # by repeating the question, with or without a negation
    choice: Option | None


@lru_cache(maxsize=32)
def read_claim(answer: str, question: str) -> Claim:
    """Read an answer to a question."""
    asked = _read_question(question)
    says_yes, rest = _opening(unify(without_disclaimer(answer)))
    found = terms(rest)
    content = [term for term in found if term.kind in CONTENT]
    added = frozenset(term.stem for term in content if not asked.echoed_by(term.stem))
    weights: dict[str, float] = {}
    for stem, kind in content:
        weight = (1 if kind in FACTS else _WORD_WEIGHT) * (1 if stem in added else _ECHO_WEIGHT)
        weights[stem] = max(weight, weights.get(stem, 0))
    clauses = list(_clauses(found))
    affirmed = [stem for stems, negated in clauses if not negated for stem in stems]
    repeats = bool(clauses) and added.isdisjoint(clauses[0][0])
    return Claim(
        terms=found,
        weights=weights,
        added=added,
        facts=added.intersection(stem for stem, kind in content if kind in FACTS),
        affirmed=frozenset(affirmed),
        denials=[frozenset(stems) for stems, negated in clauses if negated and stems],
        says_yes=says_yes,
        implies_yes=not clauses[0][1] if repeats else None,
        choice=_choice(affirmed, asked.options),
    )


def _opening(answer: str) -> tuple[bool | None, str]:
    """Split off a yes or no that stands by itself, unlike the "no" of "no one"."""
    if match := _OPENING.match(answer):
        word = "".join(words(match[1]))
        if word in lexicon.YES or word in lexicon.NO:
            return word in lexicon.YES, answer[match.end() :]
    first, _, rest = answer.lstrip().partition(" ")
    if first.lower() == "yes" or (
        first.lower() == "no" and rest.lower().startswith(("it ", "the"))
    ):
        return first.lower() == "yes", rest
    return None, answer


def _clauses(found: Sequence[Term]) -> Iterator[tuple[list[str], bool]]:
    """Each clause's content stems, and whether it is negated."""
    stems: list[str] = []
    negated = started = False
    for stem, kind in found:
        if kind in PUNCTUATION or stem in lexicon.CONJUNCTIONS:
            if started:
                yield stems, negated
            stems, negated, started = [], False, False
            continue
        started = True
        if kind is Kind.NEGATION:
            negated = True
        elif kind in CONTENT:
            stems.append(stem)


def _choice(affirmed: Sequence[str], options: Sequence[Option]) -> Option | None:
    """The option whose letter comes first, else the one named most fully, else soonest."""
    if not options:
        return None
    position = {stem: i for i, stem in reversed(list(enumerate(affirmed)))}
    if lettered := [option for option in options if option.letter in position]:
        return min(lettered, key=lambda option: position[option.letter or ""])

    def fit(option: Option) -> tuple[float, int, int]:
        named = [position[stem] for stem in option.stems if stem in position]
        return (len(named) / len(option.stems), -min(named), len(named)) if named else (0, 0, 0)

    best = max(options, key=fit)
    return best if fit(best)[0] >= 0.5 else None
