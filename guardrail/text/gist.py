"""Whether two answers come to the same thing on the whole, leaving their details aside."""

import re
from math import fsum, log, pow

from guardrail.text.claim import Claim
from guardrail.text.terms import CONTENT, Kind

_SAME_VERDICT = 0.8  # the least agreement of two answers that say yes, or choose alike
_ELABORATION = 0.15  # the most that an answer loses by saying more than the other
_PROSE = re.compile(r"[^\W\d]{2,} [^\W\d]{2,}")
_SAME_LEAD = 0.8  # and of two that open with the same answer
_TERSE = 6  # new words; beyond that, right answers differ more and more in their wording
_LENIENCY = 0.8  # how fast a shared word comes to count for more, by the log of the length


def gist(a: Claim, b: Claim) -> float:
    """From 0 to 1: the share of what the shorter answer adds to the question that the other has."""
    verdict = same_verdict(a, b)
    if verdict is False:
        return 0
    if verdict and a.choice and a.choice.letter:
        return 1
    score = _overlap(a, b)
    if verdict:
        return _SAME_VERDICT + (1 - _SAME_VERDICT) * (score if a.added or b.added else 1)
    return score


def same_verdict(a: Claim, b: Claim) -> bool | None:
    """Whether the answers settle a closed question alike; None if they do not both settle one."""
    if a.says_yes is not None and b.says_yes is not None:
        return a.says_yes == b.says_yes
    if a.choice and b.choice and (a.choice.letter or max(a.account.size, b.account.size) <= 30):
        # In "Which film or series ...?", the answer is the title, whichever word is repeated.
        chosen = a.content.get(a.choice.label)
        is_word = chosen is None or chosen.kind is Kind.WORD
        return (
            None
            if not a.choice.letter and a.facts and b.facts and is_word
            else a.choice == b.choice
        )
    if a.says_yes is None and b.says_yes is None and a.weights and b.weights:
        return None
    first, second = (c.leans_to_yes if c.says_yes is None else c.says_yes for c in (a, b))
    return None if first is None or second is None else first == second


def same_result(a: Claim, b: Claim) -> bool | None:
    """Whether two results of a calculation are equal; None unless each is a bare formula."""
    if len(a.parts) != 1 or len(b.parts) != 1:
        return None
    parts = a.parts[0], b.parts[0]
    first, second = ([t.value for t in part.terms if t.kind in CONTENT] for part in parts)
    if len(first) == len(second) == 1 and first[0] and second[0]:
        return first[0]._replace(slack=0).equals(second[0]._replace(slack=0))
    if any(_PROSE.search(part.text) for part in parts):
        return None
    bare = {re.sub(r"^\w=|[()*]", "", "".join(part.text.split())).casefold() for part in parts}
    return len(bare) == 1


def _overlap(a: Claim, b: Claim) -> float:
    if not a.weights or not b.weights:
        return float(_same_without_words(a, b))
    footer = _footer(a, b)
    less, more = sorted((_share_found(a, b, footer), _share_found(b, a, footer)))
    if (a.facts and not b.added) or (b.facts and not a.added):
        return less  # a mere echo of the question is contained in any answer, and supports none
    share = more - _ELABORATION * (more - less)
    size = min(len(a.added - footer), len(b.added - footer))
    share = 1 - pow(1 - share, 1 + _LENIENCY * log(max(size / _TERSE, 1)))
    if size <= 4 * _TERSE and _confirms_the_lead(a, b, footer) and _confirms_the_lead(b, a, footer):
        return _SAME_LEAD + (1 - _SAME_LEAD) * share
    if _opens_with_the_answer_of(a, b) or _opens_with_the_answer_of(b, a):
        return _SAME_LEAD + (1 - _SAME_LEAD) * share
    return share


def _opens_with_the_answer_of(a: Claim, b: Claim) -> bool:
    """Whether `b` opens by filling in the question, as "The capital is Paris." does, and `a` alike.

    What each goes on to say is then elaboration, on which right answers differ.
    """
    own, theirs = a.opening, b.opening
    answer = theirs & b.added
    echoes = len(theirs & b.account.stems - b.added) >= 2
    is_direct = len(b.parts) > 1 and echoes and bool(answer) and answer <= b.facts
    return is_direct and answer <= own and own & a.facts <= b.account.stems


def _same_without_words(a: Claim, b: Claim) -> bool:
    """JSON needs no words to say something: a call without arguments, or a list of nothing."""
    first, second = ({(part.label, part.text) for part in claim.parts} for claim in (a, b))
    is_json = all(part.field or part.text in ("{}", "[]") for part in a.parts)
    return is_json and bool(first) and first == second


def _share_found(a: Claim, b: Claim, without: frozenset[str]) -> float:
    found = a.account.stems & b.account.stems
    found |= {stem for stem in a.valued - found if b.account.holds(a.content[stem])}
    weight = a.weights.__getitem__
    whole = fsum(map(weight, a.account.stems - without) if without else a.weights.values())
    return fsum(map(weight, found - without)) / whole if whole else 1


def _footer(a: Claim, b: Claim) -> frozenset[str]:
    """The stems of closing paragraphs that both have word for word, off the question."""
    stems: set[str] = set()
    for own, theirs in zip(a.parts[:0:-1], b.parts[:0:-1], strict=False):
        content = {term.stem for term in own.terms if term.kind in CONTENT}
        if own.text != theirs.text or len(content) < 4 or not content <= a.added or own.field:
            break
        stems |= content
    return frozenset(stems)


def _confirms_the_lead(a: Claim, b: Claim, without: frozenset[str]) -> bool:
    """Whether `b` has the new names and numbers of the clause in which `a` gives its answer."""
    for clause in a.account.clauses[:2]:
        if facts := [t for t in clause.terms if t.value and t.stem in a.facts - without]:
            return all(map(b.account.holds, facts))
    return False
