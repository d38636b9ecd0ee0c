"""What every checker is given, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from guardrail.detectors.checkers.weights import Weights
from guardrail.detectors.inquiry import Inquiry
from guardrail.text.grounds.told import about_oneself
from guardrail.text.parts import Part
from guardrail.values.model_spec import ModelSpec
from guardrail.values.request import Request, text_of
from guardrail.values.scores import Stance

_TURNS, _TOLD = 4, 500  # the last of the user's turns, and the last characters of each


@dataclass(frozen=True)
class Reference:
    """What a draft is compared with: one probe's answer, or all the passages of the context."""

    kind: Literal["probe", "context"]
    passages: tuple[str, ...]
    question: str
    """The question, in each of its wordings. To repeat that is not to agree."""
    told: str = ""
    """What the user said of their own case, where the passages do not hold their messages."""


def context_of(request: Request) -> Reference:
    """An answer may build on "I have 3 seats", though ``context=`` names other passages."""
    turns = [] if request.context is None else request.messages
    recent = [text_of(turn)[-_TOLD:] for turn in turns if turn["role"] == "user"][-_TURNS:]
    told = (each for text in recent for each in about_oneself(text) if each != request.question)
    return Reference("context", request.passages, request.question, "\n".join(told))


@dataclass(frozen=True)
class Finding:
    """What a reference says on the point of one part."""

    support: float
    conflict: float
    """Each is from 0 to 1, and together they are at most 1. The rest is silence."""
    passage: int | None = None
    quote: str = ""
    """The passage and the sentence in it that best support or contradict the part."""

    @property
    def stance(self) -> Stance:
        if self.conflict >= 0.5:
            return "contradicted"
        return "confirmed" if self.support >= 0.5 else "not mentioned"


class Checker(Protocol):
    """It raises ``CheckFailed`` if it cannot compare, and may have ``async prepare()``."""

    @property
    def asks_aside(self) -> bool:
        """Whether it puts a question to the guarded model."""
        ...

    @property
    def other_models(self) -> tuple[ModelSpec, ...]:
        """The models of its own that it puts questions to."""
        ...

    async def check(self, inquiry: Inquiry, references: Sequence[Reference]) -> list[list[Finding]]:
        """For each reference, a finding for each of ``inquiry.reading.statements``."""
        ...


@runtime_checkable
class Weighing(Protocol):
    """A checker that is, or builds on, `words`, and so can take a calibration's weights for it."""

    def with_weights(self, weights: Weights) -> Checker: ...


def stated(part: Part) -> str:
    """A part as a model is shown it. A field's value says nothing without its key."""
    return f"{part.label}: {part.text}" if part.field else part.text
