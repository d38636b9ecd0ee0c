"""Choose the few sentences of a reference that an NLI model is shown beside a part."""

import math
from collections import Counter
from dataclasses import dataclass

from guardrail.text.grounds.sources import Sources
from guardrail.text.parts import Part
from guardrail.text.terms import CONTENT

_SENTENCES = 3
LONGEST = 600
"""Characters in a sentence. Four of those are about all that such a model reads."""


@dataclass(frozen=True)
class Premise:
    text: str
    """The sentences, in the reference's order."""
    passage: int
    quote: str
    """The closest of them."""
    has_figures: bool
    """Whether the reference has all the part's figures. NLI models are poor at those."""


class Premises:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._parts = [part for part in sources.account.parts if len(part.text) <= LONGEST]
        self._stems = [stems(part) for part in self._parts]

    def of(self, part: Part) -> Premise | None:
        """Each further sentence is the one that adds most of the part's words, rare ones first.

        Where none shares a word, the first ones are taken, which in a short text is all of it.
        """
        wanted = stems(part)
        shared = {at: sorted(both) for at, own in enumerate(self._stems) if (both := own & wanted)}
        having = Counter(stem for both in shared.values() for stem in both)
        worth = {stem: math.log(1 + len(self._parts) / count) for stem, count in having.items()}
        chosen: list[int] = []
        while worth and len(chosen) < _SENTENCES:
            chosen.append(max(shared, key=lambda at: sum(worth.get(s, 0) for s in shared[at])))
            worth = {stem: each for stem, each in worth.items() if stem not in shared[chosen[-1]]}
        if not (chosen := chosen or [*range(len(self._parts))[:_SENTENCES]]):
            return None
        return Premise(
            " ".join(self._sentence(self._parts[at]) for at in sorted(chosen)),
            *self._sources.quote(self._parts[chosen[0]]),
            all(self._sources.holds(term) for term in part.terms if term.value),
        )

    def _sentence(self, part: Part) -> str:
        return self._sources.quote(part)[1] if part.field else part.text


def stems(part: Part) -> set[str]:
    return {term.stem for term in part.terms if term.kind in CONTENT}
