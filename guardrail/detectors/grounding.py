"""Check each part of a draft against what the model was shown. It costs no probe."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import ValidationError

from guardrail.base import plugins
from guardrail.base.concurrency import in_thread
from guardrail.base.errors import PolicyError
from guardrail.base.options import Options
from guardrail.detectors.checkers.protocol import Checker, Finding, Weighing, context_of
from guardrail.detectors.checkers.weights import Weights
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.inquiry import Inquiry
from guardrail.detectors.probing import CheckerOption, named
from guardrail.text.parts import Part
from guardrail.values.scores import PartScore, Quote


class Grounding(Options):
    """Whether the draft is supported by the passages, tool results and messages in its request."""

    checker: CheckerOption = named("words")
    """How each part is compared with the context: words, entailment, or model."""

    @property
    def declaration(self) -> Declaration:
        return Declaration(
            signals=("unsupported", "context_length"),
            unit_signals=("unsupported",),
            part_signals=("unsupported",),
            reads_context=True,
            asks_aside=self.checker.target.asks_aside,
            other_models=self.checker.target.other_models,
        )

    async def prepare(self) -> None:
        await plugins.prepare(self.checker.target)

    async def measure(self, inquiry: Inquiry) -> Measurement:
        reading, context = await in_thread(lambda: (inquiry.reading, context_of(inquiry.request)))
        parts: list[PartScore] = []
        if reading.statements:
            checker: Checker = self.checker.target
            [found] = await checker.check(inquiry, [context])
            parts = [
                _scored(*pair, reading.text) for pair in zip(reading.statements, found, strict=True)
            ]
        signals = {
            "unsupported": some_of([part.score for part in parts]),
            "context_length": sum(len(passage.split()) for passage in context.passages),
        }
        return Measurement(signals, parts=tuple(parts))

    def fitted(self, state: Mapping[str, Any]) -> Self:
        """With the weights that a calibration fitted for the `words` checker."""
        try:
            weights = Weights.model_validate(state)
        except ValidationError:
            raise PolicyError(
                "the calibration's part for grounding is damaged. Make it again."
            ) from None
        if not isinstance(checker := self.checker.target, Weighing):
            return self
        refitted = plugins.Plugin(
            self.checker.name, self.checker.options, checker.with_weights(weights)
        )
        return self.model_copy(update={"checker": refitted})


def some_of(scores: Sequence[float]) -> float:
    """∛(1 - Π(1 - p³)): how likely it is that some part is unsupported.

    Errors come together, so the parts are far from independent. With the cube, the worst part
    counts nearly alone, and many slight doubts do not add up to a grave one.
    """
    return math.cbrt(1 - math.prod(1 - score**3 for score in scores))


def _scored(part: Part, finding: Finding, draft: str) -> PartScore:
    score = 1 - finding.support
    origin = "context" if finding.passage is None else f"passage {finding.passage + 1}"
    quotes = (Quote(finding.stance, finding.quote, origin),)
    return PartScore(
        part.label,
        part.written_in(draft),
        score,
        part.start,
        part.end,
        {"unsupported": score},
        quotes,
    )
