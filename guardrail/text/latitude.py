"""The figures on which two long answers may differ, and both be right.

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

_FEW = 12  # any two texts may have such a number
_SAME_WORDS = 0.7  # how well two ranges must fit for "3-5" against "3-7" to be a changed figure


class Latitude:
    def __init__(self, own: Claim, theirs: Claim) -> None:
        self._own, self._theirs = own, theirs

    def allows(self, conflict: Conflict) -> bool:
        own, theirs = self._own.account, self._theirs.account
        if conflict.mentions is None or own.size <= BRIEF:
            return False
        return (
            _can_both_hold(*conflict.mentions, own)
            or conflict.part in _supposed(own)
            or conflict.rival in _supposed(theirs)
            or (conflict.is_a_guess and own.size > 2 * BRIEF and self._share_a_figure)
        )

    @cached_property
    def _share_a_figure(self) -> bool:
        """One that the question lacks. A model that makes its figures up repeats none."""
        own, holds = self._own, self._theirs.account.holds
        figures = (own.content[stem] for stem in own.valued & own.facts)
        return any(term.value and abs(term.value.number) > _FEW and holds(term) for term in figures)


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
    return re.compile(rf"(?:{'|'.join(map(re.escape, language.supposing))})\b", re.IGNORECASE)
