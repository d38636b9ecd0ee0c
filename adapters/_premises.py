"""Choose the few sentences of a reference that an NLI model is shown beside a part."""

import math
from collections import Counter
from dataclasses import dataclass

from guardrail.detectors.checkers.index import Index
from guardrail.text.parts import Part
from guardrail.text.terms import CONTENT

_SENTENCES = 3
LONGEST = 600
"""Characters in a sentence. Four of those are about all that such a model reads."""


@dataclass(frozen=True)
class Premise:
    text: str
    """The sentences, in the reference's order."""
    origin: str
    quote: str
    """The closest of them."""
    has_figures: bool
    """Whether the reference has all the part's figures. NLI models are poor at those."""


def premise_of(part: Part, index: Index) -> Premise | None:
    """Each further sentence is the one that adds most of the part's words, rare ones first.

    Where none shares a word, the first ones are taken, which in a short text is all of it.
    """
    wanted, lines = stems(part), index.lines
    readable = [at for at, line in enumerate(lines) if len(line.text) <= LONGEST]
    shared = {at: sorted(both) for at in readable if (both := lines[at].stems & wanted)}
    having = Counter(stem for both in shared.values() for stem in both)
    worth = {stem: math.log(1 + len(readable) / count) for stem, count in having.items()}
    chosen: list[int] = []
    while worth and len(chosen) < _SENTENCES:
        chosen.append(max(shared, key=lambda at: sum(worth.get(s, 0) for s in shared[at])))
        worth = {stem: each for stem, each in worth.items() if stem not in shared[chosen[-1]]}
    if not (chosen := chosen or readable[:_SENTENCES]):
        return None
    return Premise(
        " ".join(lines[at].text for at in sorted(chosen)),
        lines[chosen[0]].origin,
        lines[chosen[0]].text,
        all(index.holds(term) for term in part.terms if term.value),
    )


def stems(part: Part) -> set[str]:
    return {term.stem for term in part.terms if term.kind in CONTENT}
