"""Read what an answer claims, given the question that it echoes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse

from guardrail.base.memory import remembered
from guardrail.text.account import Account
from guardrail.text.language import Language
from guardrail.text.options import Option, offered
from guardrail.text.parts import Part
from guardrail.text.reading import Reading, read
from guardrail.text.respelling import respelled
from guardrail.text.terms import CONTENT, END, FACTS, Term, is_unspaced, stems_of, terms
from guardrail.text.values import LINK
from guardrail.text.words import unify, words

# Names and numbers carry an answer; other words mostly carry its phrasing. An echoed word
# counts only when nothing else does, as when the answer is taken from a passage in the question.
_WORD_WEIGHT = 0.25
_ECHO_WEIGHT = 0.01
_REGRET = 30  # characters
_OPENING = re.compile(
    r"\W*(?:(?:the )?answer(?: is|:)\W*)?([^\W\d]{1,9})[*_\"]*(?:\s*[^\w\s']|\n|\s*$)", re.I
)


@dataclass(frozen=True)
class _Asked:
    """What answers may echo or choose from."""

    stems: frozenset[str]
    opening: frozenset[str]
    """The stems of its first wording."""
    characters: frozenset[str]
    options: Sequence[Option]

    def lacking(self, stems: frozenset[str]) -> frozenset[str]:
        """Those that the question does not have. In an unspaced script, their characters do."""
        unspaced = filter(is_unspaced, filterfalse(str.isascii, stems))
        return stems - self.stems - {stem for stem in unspaced if self.characters.issuperset(stem)}


@remembered(8)  # one decision needs it once for each answer and wave
def _read_question(question: str, language: Language) -> _Asked:
    """Read a question, followed by any rewordings of it."""
    found = terms(question, language)
    stems = frozenset(term.stem for term in found if term.kind in CONTENT)
    opening = stems.intersection(term.stem for term in found[: found.index(END)]) or stems | {""}
    return _Asked(stems, opening, frozenset(question), offered(question, found, language))


class Claim:
    """Some parts of an answer, reduced to what can agree or disagree with another."""

    def __init__(self, parts: Sequence[Part], question: str, language: Language) -> None:
        self._asked = _read_question(question, language)
        self.says_yes = _opening(unify(parts[0].text), language) if parts else None
        """By an opening yes or no."""
        self._verdict = _without_opening(parts[0], language) if self.says_yes is not None else None
        self.parts = parts
        self.account = Account([self._verdict, *parts[1:]] if self._verdict else parts, language)
        self.added = self._asked.lacking(self.account.stems)
        """The stems that the question lacks."""
        self.content: dict[str, Term] = {}
        self.weights: dict[str, float] = {}
        for term in [t for part in self.account.parts for t in part.terms if t.kind in CONTENT]:
            is_fact = term.kind in FACTS and not (term.value and term.value.dimension == LINK)
            weight = 1 if is_fact else _WORD_WEIGHT
            weight *= 1 if term.stem in self.added else _ECHO_WEIGHT
            if weight > self.weights.get(term.stem, 0):
                self.weights[term.stem], self.content[term.stem] = weight, term
        self.valued = {stem for stem, term in self.content.items() if term.value}
        self.facts = frozenset(stem for stem in self.added if self.content[stem].kind in FACTS)
        """The names and numbers among those."""

    @cached_property
    def opening(self) -> set[str]:
        """The stems of its first part."""
        return {term.stem for term in self.account.parts[0].terms}

    @cached_property
    def affirmed(self) -> list[str]:
        return [stem for each in self.account.clauses if not each.negated for stem in each.stems]

    @property
    def denials(self) -> list[frozenset[str]]:
        """The stems of each negated clause."""
        return [frozenset(c.stems) for c in self.account.clauses if c.negated and c.stems]

    @cached_property
    def implies_yes(self) -> bool | None:
        """By repeating the question, with or without a negation."""
        first = next(
            (c for c in self.account.clauses if c.negated or len(c.terms) > 1 or c.stems), None
        )
        return not first.negated if first and self.added.isdisjoint(first.stems) else None

    @cached_property
    def leans_to_yes(self) -> bool | None:
        """If the question is a closed one: by "Dogs are welcome" or "We don't take cheques"."""
        language = self.account.language
        first = next((clause for clause in self.account.clauses if clause.stems), None)
        if self.implies_yes is not None or first is None:
            return self.implies_yes
        stems = set(first.stems)
        if stems & stems_of(language.negative_words, language) - self._asked.stems:
            return None
        approves = not stems.isdisjoint(stems_of(language.approving, language))
        if first.negated:
            return False if approves or stems & self._asked.stems else None
        return True if approves or self._asked.opening <= stems else None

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


@remembered(32)
def claim_of(reading: Reading, question: str) -> Claim:
    """What an answer states; or, if it states nothing, all that it says."""
    return Claim(reading.statements or reading.parts, question, reading.language)


def read_claim(answer: str, question: str) -> Claim:
    return claim_of(read(answer, question), question)


def _opening(answer: str, language: Language) -> bool | None:
    """A yes or no that stands by itself, unlike the "no" of "no one"."""
    if match := _OPENING.match(answer):
        word = "".join(words(match[1]))
        if word in language.yes or word in language.no:
            return word in language.yes
    opening = respelled(re.findall(r"[\w']+|\S", answer[:_REGRET].lower()), language)[:2]
    if opening[:1] == ["no"] and not "".join(opening[1:]).isalnum():
        return False  # "I'm afraid not."
    first, _, rest = answer.lstrip().lower().partition(" ")
    if first == "yes" or (first == "no" and rest.startswith(("it ", "the"))):
        return first == "yes"
    return None


def _without_opening(part: Part, language: Language) -> Part:
    text = unify(part.text)
    match = _OPENING.match(text)
    rest = text[match.end() :] if match else text.lstrip().partition(" ")[2]
    return replace(part, terms=tuple(terms(rest, language)))
