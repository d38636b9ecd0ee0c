"""The scores of a draft's parts and tokens, and the evidence for them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Stance: TypeAlias = Literal["confirmed", "contradicted", "not mentioned"]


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
