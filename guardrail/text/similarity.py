"""Measure how far answers to one question agree, by their words and values, with no model.

Each answer is first reduced to a `Claim`: what it adds to the question, and any verdict it gives.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import combinations
from math import fsum, log, pow
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from guardrail.base.concurrency import stop_if_abandoned
from guardrail.base.memory import remembered
from guardrail.text.declining import declines, without_disclaimer
from guardrail.text.language import Language, language_of
from guardrail.text.parts import Part
from guardrail.text.question import Option, offered
from guardrail.text.reading import Reading, read
from guardrail.text.reasoning import without_reasoning
from guardrail.text.terms import CONTENT, END, FACTS, PUNCTUATION, Kind, Term, is_unspaced, terms
from guardrail.text.values import CODE, LINK, Value, ValueSet
from guardrail.text.words import unify, words

T = TypeVar("T")

# Names and numbers carry an answer; other words mostly carry its phrasing. An echoed word
# counts only when nothing else does, as when the answer is taken from a passage in the question.
_WORD_WEIGHT = 0.25
_ECHO_WEIGHT = 0.01
_OPENING = re.compile(
    r"\W*(?:(?:the )?answer(?: is|:)\W*)?([^\W\d]{1,9})[*_\"]*(?:\s*[^\w\s']|\n|\s*$)", re.I
)


class _Asked(NamedTuple):
    """The question's words and options, which an answer may echo or choose from."""

    stems: frozenset[str]
    characters: frozenset[str]
    options: Sequence[Option]

    def has(self, stem: str) -> bool:
        """Whether the question has this stem, or in an unspaced script its characters."""
        return stem in self.stems or (bool(is_unspaced(stem)) and self.characters.issuperset(stem))


@remembered  # one decision needs it once for each answer and probe round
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
        """True or False if the answer opens with a yes or a no, and otherwise None."""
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
        """The yes or no implied by repeating the question, with or without a negation."""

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
def _claim_of(reading: Reading, question: str) -> Claim:
    """Build the claim from an answer's statements, or from all its parts if it has none."""
    return Claim(reading.statements or reading.parts, question, reading.language)


def read_claim(answer: str, question: str) -> Claim:
    return _claim_of(read(answer, question), question)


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


_OTHER_RESULT = 0.88  # below 1, as the other result is often the wrong one
_SAME_VERDICT = 0.8  # the least agreement of two answers that say yes, or choose alike
_SWAPPED = 0.8  # the conflict when one answer has another fact in the same place
_ELABORATION = 0.15  # the most that an answer loses by saying more than the other
_WORKING = 0.1  # the most that worked answers lose by taking different steps
_TERSE = 6  # new words; beyond that, right answers differ more and more in their wording
_LENIENCY = 0.8  # how fast a shared word comes to count for more, by the log of the length
_SAME_POINT = 0.6  # the share of its words that a part has in common with one on its point
_COMMON = 20  # a word in more parts than this says little about which of them corresponds
_NOWHERE = (END.stem, END.stem)
_PROSE = re.compile(r"[^\W\d]{2,} [^\W\d]{2,}")


class Match(NamedTuple):
    """How far another answer supports or contradicts a part. If both are low, it omits it."""

    support: float
    conflict: float
    counterpart: Part | None


class Comparison(NamedTuple):
    overall: float
    """The similarity of the two answers, from 0 to 1, before conflicts are counted."""
    matches: list[Match]
    """One for each statement of the first answer."""

    @property
    def agreement(self) -> float:
        return self.overall * (1 - max((match.conflict for match in self.matches), default=0))


def compare(draft: Reading, other: Reading, question: str) -> Comparison:
    """Compare by the results of worked answers, else by any verdict and by what each adds."""
    if _is_copy(draft, other):
        return Comparison(1, [Match(1, 0, part) for part in other.statements])
    if exact := _by_result(draft, other):
        return exact
    own, theirs = _claim_of(draft, question), _claim_of(other, question)
    verdict = _same_verdict(own, theirs)
    matches = list(_matches(draft, other, question, settled=bool(verdict)))
    if verdict is False:
        return Comparison(0, [Match(0, 1, theirs.parts[0]), *matches[1:]][: len(matches)])
    if verdict and own.choice and own.choice.letter:
        return Comparison(1, [match._replace(conflict=0) for match in matches])
    overall = _overlap(own, theirs)
    if verdict:
        overall = _SAME_VERDICT + (1 - _SAME_VERDICT) * (overall if own.added | theirs.added else 1)
    return Comparison(overall, matches)


def needs_no_reading(draft: Reading, other: Reading) -> bool:
    """Whether no judge is needed: the other is empty or a copy, or both are bare results."""
    if not other.parts or _is_copy(draft, other) or (_is_bare(draft) and _is_bare(other)):
        return True
    is_final = all(each.result or _is_bare(each) for each in (draft, other))
    return is_final and _by_result(draft, other) is not None


def _is_copy(draft: Reading, other: Reading) -> bool:
    own, theirs = (without_reasoning(each.text).strip() for each in (draft, other))
    return bool(own) and own == theirs and len(draft.statements) == len(other.statements)


def _is_bare(answer: Reading) -> bool:
    """Whether it is one value, an option's letter, or a yes or no, and nothing else."""
    if len(answer.parts) != 1 or answer.parts[0].field:
        return False
    [part], language = answer.parts, answer.language
    said = [term for term in part.terms if term.kind not in PUNCTUATION]
    word = part.text.strip(" .!()").lower()
    is_letter = len(word) == 1 and word.isascii() and word.isalpha()
    is_value = len(said) == 1 and said[0].kind is Kind.NUMBER
    return is_letter or is_value or word in language.yes or word in language.no


def _by_result(draft: Reading, other: Reading) -> Comparison | None:
    """If each answer comes to one value or formula, the comparison of those two; else None."""
    if not (draft.result or other.result) or {len(draft.statements), len(other.statements)} != {1}:
        return None
    [own], [theirs] = draft.statements, other.statements
    first, second = ([t.value for t in part.terms if t.kind in CONTENT] for part in (own, theirs))
    if len(first) == len(second) == 1 and first[0] and second[0]:
        is_same = first[0]._replace(slack=0).equals(second[0]._replace(slack=0))
    elif _PROSE.search(own.text) or _PROSE.search(theirs.text):
        return None
    else:
        is_same = _formula(own) == _formula(theirs)
    ours, others = ({t.stem for p in r.parts for t in p.terms if t.value} for r in (draft, other))
    overall = 1 - _WORKING * len(ours ^ others) / max(len(ours | others), 1)
    return Comparison(overall, [Match(is_same, 0 if is_same else _OTHER_RESULT, theirs)])


def _formula(result: Part) -> str:
    return re.sub(r"^\w=|[()*]", "", "".join(result.text.split())).casefold()


def _same_verdict(a: Claim, b: Claim) -> bool | None:
    """Whether the answers settle a closed question alike; None if they do not both settle one."""
    if a.says_yes is not None and b.says_yes is not None:
        return a.says_yes == b.says_yes
    if a.choice and b.choice and (a.choice.letter or max(len(a.content), len(b.content)) <= 30):
        # In "Which film or series ...?", the answer is the title, whichever word is repeated.
        chosen = a.content.get(a.choice.label)
        is_word = chosen is None or chosen.kind is Kind.WORD
        is_open = not a.choice.letter and a.facts and b.facts and is_word
        return None if is_open else a.choice == b.choice
    if a.says_yes is None and b.says_yes is None and a.weights and b.weights:
        return None
    first, second = (c.implies_yes if c.says_yes is None else c.says_yes for c in (a, b))
    return None if first is None or second is None else first == second


def _overlap(a: Claim, b: Claim) -> float:
    """The share of what the shorter answer adds to the question that the longer one has too."""
    if not a.weights or not b.weights:  # JSON can say something with no word, as an empty list does
        first, second = ({(part.label, part.text) for part in each.parts} for each in (a, b))
        return float(bool(first) and first == second)
    less, more = sorted((_share_found(a, b), _share_found(b, a)))
    if (a.facts and not b.added) or (b.facts and not a.added):
        return less  # a mere echo of the question is contained in any answer, and supports none
    share, size = more - _ELABORATION * (more - less), min(len(a.added), len(b.added))
    return 1 - pow(1 - share, 1 + _LENIENCY * log(max(size / _TERSE, 1)))


def _share_found(a: Claim, b: Claim) -> float:
    found = fsum(weight for stem, weight in a.weights.items() if b.holds(a.content[stem]))
    return found / fsum(a.weights.values())


@remembered
def _claims(reading: Reading, question: str) -> list[Claim]:
    return [Claim([part], question, reading.language) for part in reading.statements]


def _matches(draft: Reading, other: Reading, question: str, *, settled: bool) -> Iterator[Match]:
    """Match each statement with the other answer's closest. The two first ones pair by default."""
    whole, rivals = _claim_of(other, question), _claims(other, question)
    having: dict[object, list[Claim]] = defaultdict(list)
    for rival in rivals:
        for key in _keys(rival):
            having[key].append(rival)
    for at, own in enumerate(_claims(draft, question)):
        stop_if_abandoned()
        keys = _keys(own)
        shared = Counter(rival for key in keys for rival in having[key][:_COMMON])
        closest, count = next(iter(shared.most_common(1)), (None, 0))
        is_on_point = count >= _SAME_POINT * len(keys)
        if not (at or is_on_point or own.parts[0].field) and rivals:
            closest, is_on_point = rivals[0], True
        support = _share_found(own, whole) if own.weights else float(settled or not whole.weights)
        if closest is None:
            yield Match(support, 0, None)
            continue
        conflict = _conflict(own, closest, whole, settled=settled) if is_on_point else 0
        yield Match(min(support, 1 - conflict), conflict, closest.parts[0])


def _keys(claim: Claim) -> list[object]:
    """Return the keys to find a counterpart by: words, or a JSON path without list indexes."""
    if (field := claim.parts[0].field) is None:
        return [*claim.content]
    path = tuple(step for step in field.path if isinstance(step, str))
    return [path, (path,), (path, field.text.casefold())]  # the path outweighs the value


def _conflict(own: Claim, rival: Claim, whole: Claim, *, settled: bool) -> float:
    if own.parts[0].field and rival.parts[0].field:
        is_same = own.parts[0].text.casefold() == rival.parts[0].text.casefold()
        return 0 if is_same else (1 - _overlap(own, rival)) ** 2
    if not settled and (_denies(own, rival) or _denies(rival, own)):
        return 1
    # Sentences that share no word have no position to compare, so only their overlap counts.
    places = {place for place in _places(own, whole, settled=settled) if place[1:] != _NOWHERE}
    return _SWAPPED * (not places.isdisjoint(_places(rival, own, settled=settled)))


def _denies(a: Claim, b: Claim) -> bool:
    """Whether `a` negates a clause that `b` states."""
    affirmed, also_denied = set(b.affirmed), frozenset[str]().union(*b.denials)
    return any(
        not (clause & affirmed) <= also_denied
        and (
            len(clause & affirmed) >= 0.75 * len(clause)
            or (bool(b.added) and b.added <= clause.difference(a.affirmed, also_denied))
        )
        for clause in a.denials
    )


def _places(a: Claim, b: Claim, *, settled: bool) -> Iterator[tuple[Kind, str, str]]:
    """Where `a` has terms that `b` lacks, each place named by the terms on either side.

    Once the answers share a fact, a different plain word is taken for phrasing, unless it is new
    and ends its clause.
    """
    anchored = settled or any(b.holds(a.content[stem]) for stem in a.facts)
    before, kinds = END, set[Kind]()
    for term in a.terms:
        if term.kind in CONTENT and not b.holds(term):
            if term.kind is not Kind.WORD or term.stem in a.added or not anchored:
                kinds.add(term.kind)
            if term.value and term.stem in a.added and term.value.dimension != LINK:
                yield term.kind, _shape(term.value), ""
            continue
        ends_clause = term.kind in PUNCTUATION
        for kind in kinds:
            if kind is not Kind.WORD or (not settled and (ends_clause or not anchored)):
                yield kind, before.stem, END.stem if ends_clause else term.stem
        before, kinds = term, set()


def _shape(value: Value) -> str:
    """Return a key that comparable values share: their dimension, or a bare number's length."""
    is_bare = value.dimension in ("", CODE)
    return "0" * len(value.unit or f"{value.number:.0f}") if is_bare else value.dimension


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
