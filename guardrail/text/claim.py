"""Reduce an answer to what can agree or disagree with another, given the question it echoes."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from guardrail.base.memory import remembered
from guardrail.text.language import Language
from guardrail.text.options import Option, offered
from guardrail.text.parts import Part
from guardrail.text.reading import Reading, read
from guardrail.text.terms import CONTENT, FACTS, PUNCTUATION, Kind, Term, is_unspaced, terms
from guardrail.text.values import LINK, ValueSet
from guardrail.text.words import unify, words

# Names and numbers carry an answer; other words mostly carry its phrasing. An echoed word
# counts only when nothing else does, as when the answer is taken from a passage in the question.
_WORD_WEIGHT = 0.25
_ECHO_WEIGHT = 0.01
_OPENING = re.compile(
    r"\W*(?:(?:the )?answer(?: is|:)\W*)?([^\W\d]{1,9})[*_\"]*(?:\s*[^\w\s']|\n|\s*$)", re.I
)


class _Asked(NamedTuple):
    """What answers may echo or choose from."""

    stems: frozenset[str]
    characters: frozenset[str]
    options: Sequence[Option]

    def has(self, stem: str) -> bool:
        """Whether the question has this stem, or in an unspaced script its characters."""
        return stem in self.stems or (bool(is_unspaced(stem)) and self.characters.issuperset(stem))


@remembered  # one decision needs it once for each answer and wave
def _read_question(question: str, language: Language) -> _Asked:
    """Read a question, followed by any rewordings of it."""
    found = terms(question, language)
    stems = frozenset(term.stem for term in found if term.kind in CONTENT)
    return _Asked(stems, frozenset(question), offered(question, found, language))


class Claim:
    """Some parts of an answer, as weighted terms, a verdict and negated clauses."""

    def __init__(self, parts: Sequence[Part], question: str, language: Language) -> None:
        self.parts, self._asked = parts, _read_question(question, language)
        self.says_yes, rest = _opening(unify(parts[0].text), language) if parts else (None, "")
        """By an opening yes or no."""
        self.terms = [] if self.says_yes is None else terms(rest, language)
        self.terms += (t for part in parts[self.says_yes is not None :] for t in part.terms)
        self.content: dict[str, Term] = {}
        self.weights: dict[str, float] = {}
        for term in (each for each in self.terms if each.kind in CONTENT):
            is_fact = term.kind in FACTS and not (term.value and term.value.dimension == LINK)
            weight = 1 if is_fact else _WORD_WEIGHT
            weight *= _ECHO_WEIGHT if self._asked.has(term.stem) else 1
            if weight > self.weights.get(term.stem, 0):
                self.weights[term.stem], self.content[term.stem] = weight, term
        self.added = frozenset(stem for stem in self.content if not self._asked.has(stem))
        """The stems that the question lacks."""
        self.facts = frozenset(stem for stem in self.added if self.content[stem].kind in FACTS)
        """The names and numbers among those."""
        self._values = ValueSet(term.value for term in self.terms if term.value)
        clauses = list(_clauses(self.terms, language))
        self.affirmed = [stem for stems, negated in clauses if not negated for stem in stems]
        self.denials = [frozenset(stems) for stems, negated in clauses if negated and stems]
        """The stems of each negated clause."""
        repeats = bool(clauses) and self.added.isdisjoint(clauses[0][0])
        self.implies_yes = not clauses[0][1] if repeats else None
        """By repeating the question, with or without a negation."""

    def holds(self, term: Term) -> bool:
        """Whether it has this word, or this value in any spelling."""
        return term.value in self._values if term.value else term.stem in self.content

    @cached_property
    def choice(self) -> Option | None:
        """The option whose letter comes first, else the one named most fully, else soonest."""
        if not (options := self._asked.options):
            return None
        position = {stem: i for i, stem in reversed(list(enumerate(self.affirmed)))}
        if lettered := [option for option in options if option.letter in position]:
            return min(lettered, key=lambda option: position[option.letter or ""])

        def fit(option: Option) -> tuple[float, int, int]:
            named = [position[stem] for stem in option.stems if stem in position]
            return (len(named) / len(option.stems), -min(named), len(named)) if named else (0, 0, 0)

        best = max(options, key=fit)
        return best if fit(best)[0] >= 0.5 else None


@remembered
def claim_of(reading: Reading, question: str) -> Claim:
    """What an answer states; or, if it states nothing, all that it says."""
    return Claim(reading.statements or reading.parts, question, reading.language)


def read_claim(answer: str, question: str) -> Claim:
    return claim_of(read(answer, question), question)


def _opening(answer: str, language: Language) -> tuple[bool | None, str]:
    """Split off a yes or no that stands by itself, unlike the "no" of "no one"."""
    if match := _OPENING.match(answer):
        word = "".join(words(match[1]))
        if word in language.yes or word in language.no:
            return word in language.yes, answer[match.end() :]
    first, _, rest = answer.lstrip().partition(" ")
    if first.lower() == "yes" or (first.lower() == "no" and rest.startswith(("it ", "the"))):
        return first.lower() == "yes", rest
    return None, answer


def _clauses(found: Sequence[Term], language: Language) -> Iterator[tuple[list[str], bool]]:
    """Each clause's content stems, and whether it is negated."""
    clause: list[Term] = []
    for term in found:
        if term.kind not in PUNCTUATION and term.stem not in language.conjunctions:
            clause.append(term)
        elif clause:
            is_negated = any(each.kind is Kind.NEGATION for each in clause)
            yield [each.stem for each in clause if each.kind in CONTENT], is_negated
            clause = []
