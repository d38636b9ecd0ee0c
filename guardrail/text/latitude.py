"""The points on which two long answers may differ, and both be right.

Each picks its own events and examples. An answer has no such freedom against a passage.
"""

import re
from functools import cache, cached_property

from guardrail.base.memory import remembered
from guardrail.text.account import BRIEF, Account, Mention
from guardrail.text.claim import Claim
from guardrail.text.conflicts import Conflict, fit
from guardrail.text.language import Language
from guardrail.text.parts import Part
from guardrail.text.polarity import is_of_another_case
from guardrail.text.terms import CONTENT

_FEW = 12  # any two texts may have such a number
_SAME_WORDS = 0.7  # the share that makes one sentence the other, with a figure changed


class Latitude:
    def __init__(self, own: Claim, theirs: Claim) -> None:
        self._own, self._theirs = own, theirs

    def allows(self, conflict: Conflict) -> bool:
        own, theirs = self._own.account, self._theirs.account
        if conflict.assertions and max(own.size, theirs.size) > BRIEF:
            return is_of_another_case(*conflict.assertions, own, theirs)
        if own.size <= BRIEF:
            return False
        if conflict.mentions is None:
            is_long = own.size > 2 * BRIEF
            return conflict.kind == "name" and is_long and not self._is_on_one_point(conflict)
        return (
            _can_both_hold(*conflict.mentions, own)
            or self._both_have_both(*conflict.mentions)
            or conflict.part in _supposed(own)
            or conflict.rival in _supposed(theirs)
            or (conflict.is_a_guess and own.size > 2 * BRIEF and self._share_a_figure)
        )

    def _is_on_one_point(self, conflict: Conflict) -> bool:
        """The word beside two names is not enough: "the American Revolution", "American donors"."""
        said, other = _stems(conflict.part) & self._own.added, _stems(conflict.rival)
        return len(said & other) >= min(2, len(said) / 3)

    def _both_have_both(self, a: Mention, b: Mention) -> bool:
        """Then only a name, or the very same words, show that they are the other way round."""
        own, theirs = self._own.account, self._theirs.account
        if own.size <= 2 * BRIEF or not (own.values.find(b.value) and theirs.values.find(a.value)):
            return False
        named = (a.names | b.names) & a.near & b.near & self._own.added
        needed = _SAME_WORDS / 2 if a.near == b.near else _SAME_WORDS
        return not named and len(a.around & b.around) < needed * max(len(a.around), len(b.around))

    @cached_property
    def _share_a_figure(self) -> bool:
        """One that the question lacks. A model that makes its figures up repeats none."""
        own, holds = self._own, self._theirs.account.holds
        figures = (own.content[stem] for stem in own.valued & own.facts)
        return any(term.value and abs(term.value.number) > _FEW and holds(term) for term in figures)


def _stems(part: Part) -> set[str]:
    return {term.stem for term in part.terms if term.kind in CONTENT}


def _can_both_hold(a: Mention, b: Mention, own: Account) -> bool:
    """Whether `b` may be true beside `a`, which is one's own, however alike their words are."""
    if a.counted and b.counted and a.counted not in b.near and b.counted not in a.near:
        return True  # "4 bases" and "2 strands"
    if a.value.takes_in(b.value) or b.value.takes_in(a.value):
        return not (a.value.span and b.value.span and fit(a, b) >= _SAME_WORDS)
    # "It had room for 3,000 passengers, but carried 2,200" and "It carried 2,200 passengers".
    is_beside = any(same.part is a.part for same in own.values.find(b.value))
    return is_beside and a.names.isdisjoint(b.names) and not a.near <= b.near


@remembered(32)
def _supposed(account: Account) -> set[Part]:
    """The parts of a made-up example, from its "Suppose" to the end of the paragraph."""
    opens = _supposing(account.language).match
    found: list[Part] = []
    for part in account.parts[1:]:  # if it opens the answer, it is the answer
        if part.block and (opens(part.text) or (found and found[-1].block is part.block)):
            found.append(part)
    return set(found)


@cache
def _supposing(language: Language) -> re.Pattern[str]:
    openings = "|".join(map(re.escape, language.supposing))
    return re.compile(rf"(?:[\w ]{{1,15}}, )?(?:{openings})\b", re.IGNORECASE)
