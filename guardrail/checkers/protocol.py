"""What every checker is asked, and what it finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from guardrail.checkers.weights import Weights
from guardrail.inquiry import Inquiry
from guardrail.values.model import ModelSpec
from guardrail.values.scores import Stance


@dataclass(frozen=True, repr=False)
class Finding:
    """What the sources, or one probe, say on the point of one part."""

    support: float
    conflict: float
    """Each is from 0 to 1, and together they are at most 1. The rest is silence."""
    quote: str = ""
    """The evidence: the words that best support or contradict the part."""
    origin: str = ""
    """The ``Source.origin`` of a quote from the sources."""
    reason: str = ""
    """Why a judge doubts the part."""
    claims: bool = True
    """False if the part says nothing that could be wrong."""

    @property
    def stance(self) -> Stance:
        if self.conflict >= 0.5:
            return "contradicted"
        return "confirmed" if self.support >= 0.5 and self.claims else "not mentioned"


@dataclass(frozen=True)
class Check:
    """A draft, set beside its sources or beside one probe. Only a judge fills in the flags."""

    findings: Mapping[int, Finding]
    """By the offset at which each part starts."""
    overall: float = 1
    """How far the probe comes to the same thing as the draft, their conflicts aside."""
    declines: bool | None = None
    """Whether the draft refuses, or says that it does not know."""
    probe_declines: bool | None = None
    has_facts: bool | None = None
    """Whether the request holds anything to check the draft against."""


class Checker(Protocol):
    """It raises ``CheckFailed`` if it cannot read a text, and may have ``async prepare()``."""

    async def against_sources(self, inquiry: Inquiry) -> Check:
        """Check every one of ``inquiry.reading.parts`` against ``inquiry.request.sources``."""
        ...

    async def against_probes(
        self, inquiry: Inquiry, answers: Sequence[str], question: str
    ) -> list[Check]:
        """Check the draft against each answer. To repeat the ``question`` is not to agree."""
        ...


@runtime_checkable
class Judging(Protocol):
    """A checker that asks a chat model: its own, or with None the one that wrote the draft."""

    @property
    def judge(self) -> ModelSpec | None: ...


@runtime_checkable
class Weighing(Protocol):
    """A checker that is, or builds on, `words`, and so can take a calibration's weights for it."""

    def with_weights(self, weights: Weights) -> Checker: ...
