"""The checker that needs no model: it compares values, names, negation and wording."""

from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import PrivateAttr

from guardrail.base.concurrency import in_thread
from guardrail.base.options import Options
from guardrail.detectors.checkers.protocol import Finding, Reference, context_of
from guardrail.detectors.checkers.weights import Example, Weights, shipped
from guardrail.detectors.inquiry import Inquiry
from guardrail.text.comparison import Match, across, compare
from guardrail.text.grounds.sources import sources_of
from guardrail.text.grounds.support import support_of
from guardrail.text.language import language_of
from guardrail.text.reading import Reading, read
from guardrail.values.request import Request

_CONTRADICTING = (
    "value",
    "polarity",
    "roles",
    "affirms_off",
    "denies_on",
    "other_hours",
    "passed_over",
)
_INVENTED = (
    "new_figure",
    "figure_of_new",
    "deed",
    "affirms_unknown",
    "denies_unknown",
    "yes_to_new",
    "baseless",
    "mostly_new",
    "answers_a_new_name",
)


class Words(Options):
    _weights: Weights | None = PrivateAttr(None)

    @property
    def asks_aside(self) -> bool:
        return False

    @property
    def other_models(self) -> tuple[()]:
        return ()

    def with_weights(self, weights: Weights) -> Self:
        checker = self.model_copy()
        checker._weights = weights
        return checker

    async def check(self, inquiry: Inquiry, references: Sequence[Reference]) -> list[list[Finding]]:
        return await in_thread(lambda: self.findings(inquiry.reading, references))

    def findings(self, draft: Reading, references: Sequence[Reference]) -> list[list[Finding]]:
        if all(reference.kind == "probe" for reference in references):
            return _against_probes(draft, references)
        return [self._against_context(draft, reference) for reference in references]

    def _against_context(self, draft: Reading, context: Reference) -> list[Finding]:
        sources = sources_of(context.passages, language_of(context.question))
        found = []
        for features, evidence in support_of(draft, sources, context.question, context.told):
            doubt = unsupported(features, self._weights or shipped())
            conflict = doubt * any(features.get(name) == 1 for name in _CONTRADICTING)
            found.append(
                Finding(1 - doubt, conflict, *(sources.quote(evidence) if evidence else ()))
            )
        return found


def unsupported(features: Mapping[str, float], weights: Weights) -> float:
    """The weights' probability; but a figure or a plain contradiction is never weighed away."""
    probability = weights.probability(features)
    is_decided = any(features.get(name) == 1 for name in (*_CONTRADICTING, *_INVENTED))
    return (1 + probability) / 2 if is_decided else probability


def example_of(
    request: Request, draft: str, correct: bool, spans: Sequence[Sequence[int]] | None
) -> Example:
    """A labelled answer, for fitting weights. ``spans`` are the offsets of its wrong text."""
    reading = read(draft, request.question)
    sources = sources_of(request.passages, language_of(request.question))
    found = support_of(reading, sources, request.question, context_of(request).told)
    wrong = [
        any(start < part.end and part.start < end for start, end in spans or ())
        for part in reading.statements
    ]
    return Example([each.features for each in found], wrong if correct or spans else None)


def _against_probes(draft: Reading, probes: Sequence[Reference]) -> list[list[Finding]]:
    others = [read(probe.passages[0], probe.question, draft.language) for probe in probes]
    by_probe = [compare(draft, other, p.question) for other, p in zip(others, probes, strict=True)]
    by_part = [across(matches) for matches in zip(*by_probe, strict=True)]
    return [[_finding(part[n], other.text) for part in by_part] for n, other in enumerate(others)]


def _finding(match: Match, text: str) -> Finding:
    if (quoted := match.counterpart) is None:
        return Finding(match.support, match.conflict)
    return Finding(match.support, match.conflict, 0, text[quoted.start : quoted.end])
