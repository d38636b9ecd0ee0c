"""The scores of a draft's parts and tokens, and the evidence for them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Stance: TypeAlias = Literal["confirmed", "contradicted", "not mentioned"]
Kind: TypeAlias = Literal["main", "side", "urgent", "none"]
"""What a part does: it gives the direct answer or a condition on it, adds something, urges the user
to get emergency help, or claims nothing."""


class Excerpt(NamedTuple):
    """A stretch of the evidence.

    Attributes:
        source: An index in `Request.sources`.
        start: The offset of its first character in that source's `text`.
        end: The offset after its last character.
    """

    source: int
    start: int
    end: int


@dataclass(frozen=True)
class TokenScore:
    text: str
    scores: Mapping[str, float]


@dataclass(frozen=True)
class Quote:
    """The evidence for or against a part, from one probe or from the context."""

    stance: Stance
    text: str
    """The sentence that best supports or contradicts the part. It may be empty."""
    origin: str
    """Such as "probe 2" or "passage 1"."""


@dataclass(frozen=True)
class PartScore:
    """One detector's scores and evidence for one part of the draft."""

    label: str
    text: str
    score: float
    """How doubtful the part is, from 0 to 1."""
    start: int | None = None
    end: int | None = None
    """Its offsets in the draft. Entries of signal version 1 have none."""
    signals: Mapping[str, float] = field(default_factory=dict)
    """Its own value of each of the detector's `part_signals`."""
    quotes: tuple[Quote, ...] = ()
    reason: str = ""
    """Why a judge doubts it. Like a quote, this is for the audit log only."""
    claims: bool | None = None
    """Whether it says anything that could be wrong. None unless a checker has decided that."""
    kind: Kind | None = None
    """What it does in the answer, if the detector can tell. A `main` or `urgent` part is never
    simply cut. If no part has a kind, the guard guesses which ones give the direct answer."""
    replacement: str | None = None
    """What a judge would write in its place. It is unchecked text. An empty one deletes it."""
    excerpts: tuple[Excerpt, ...] = ()
    """Where the sources support it, for `Decision.citations`."""

    @property
    def is_doubted(self) -> bool:
        """Whether the detector takes it to be more likely wrong than right."""
        return self.score > 0.5
