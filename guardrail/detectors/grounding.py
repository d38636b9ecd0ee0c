"""Check each part of a draft against what the model was shown. It costs no probe."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import ValidationError

from guardrail.base import plugins
from guardrail.base.errors import PolicyError
from guardrail.base.options import Options
from guardrail.checkers.protocol import Checker, Finding, Weighing
from guardrail.checkers.weights import Weights
from guardrail.checkers.words import FEATURES
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.draft import HAS_CONTEXT, judged_signals
from guardrail.detectors.probing import CheckerOption, judging, named
from guardrail.inquiry import Inquiry
from guardrail.text.parts import Part
from guardrail.values.scores import Excerpt, PartScore, Quote
from guardrail.values.sources import Source


class Grounding(Options):
    """Whether the draft is supported by the passages, tool results and messages in its request."""

    checker: CheckerOption = named("model")
    """How each part is compared with the context: model, entailment, or words."""

    @property
    def declaration(self) -> Declaration:
        return Declaration(
            signals=("unsupported", "context_length"),
            unit_signals=("unsupported",),
            part_signals=("unsupported",),
            reads_context=True,
            **judging(self.checker, "against_sources", "unsupported", HAS_CONTEXT),
        )

    async def prepare(self) -> None:
        await plugins.prepare(self.checker.target)

    async def measure(self, inquiry: Inquiry) -> Measurement:
        checker: Checker = self.checker.target
        check, reading = await checker.against_sources(inquiry), inquiry.reading
        parts = [_scored(part, check.of(part), inquiry) for part in reading.parts]
        signals = {
            "unsupported": max((part.score for part in parts), default=0),
            "context_length": sum(len(passage.split()) for passage in inquiry.request.passages),
            **judged_signals(inquiry, [check]),
        }
        if check.has_facts is not None:
            signals[HAS_CONTEXT] = check.has_facts
        return Measurement(signals, parts=tuple(parts))

    def fitted(self, state: Mapping[str, Any]) -> Self:
        """Return a copy with the calibration's weights for `words`, if their features all exist."""
        try:
            weights = Weights.model_validate(state)
        except ValidationError:
            raise PolicyError(
                "the calibration's part for grounding is damaged. Make it again."
            ) from None
        is_current = weights.weights.keys() <= FEATURES
        if not (is_current and isinstance(checker := self.checker.target, Weighing)):
            return self
        refitted = plugins.Plugin(
            self.checker.name, self.checker.options, checker.with_weights(weights)
        )
        return self.model_copy(update={"checker": refitted})


def _scored(part: Part, finding: Finding, inquiry: Inquiry) -> PartScore:
    score = round(1 - finding.support, 6)
    quote = Quote(finding.stance, finding.quote, finding.origin or "context")
    return PartScore(
        part.label,
        part.written_in(inquiry.reading.text),
        score,
        part.start,
        part.end,
        {"unsupported": score},
        (quote,) if finding.claims else (),
        finding.reason,
        finding.claims,
        finding.kind,
        finding.replacement,
        finding.excerpts or _looked_up(finding, inquiry.request.sources),
    )


def _looked_up(finding: Finding, sources: Sequence[Source]) -> tuple[Excerpt, ...]:
    """Find a checker's quote in the source that it names, or in any if it names none."""
    for index, source in enumerate(sources if finding.quote else ()):
        if finding.origin in ("", source.origin) and (at := source.text.find(finding.quote)) >= 0:
            return (Excerpt(index, at, at + len(finding.quote)),)
    return ()
