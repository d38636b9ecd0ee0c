"""The black-box detector: reword the question, ask again, and see how the answers move."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from guardrail.base.concurrency import in_thread
from guardrail.base.options import Problem, Whole, one_of
from guardrail.checkers.protocol import Check, Checker
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.draft import judged_signals
from guardrail.detectors.probing import (
    CheckerOption,
    PerturberOption,
    ProbingDetector,
    SimilarityOption,
    compare,
    judging,
    named,
)
from guardrail.inquiry import PARAPHRASE, RESAMPLE, Inquiry, Probe, Probing
from guardrail.text.declining import declines
from guardrail.text.question import is_whole_question, option_lines
from guardrail.text.reading import Reading
from guardrail.text.similarity import AddedWords, evasion, word_overlap
from guardrail.uncertainty.random_walk import (
    MEASURES,
    UNIT_MEASURES,
    Array,
    Measure,
    Walks,
    bootstrap,
)
from guardrail.values.answer import Answer
from guardrail.values.scores import PartScore, Quote

_USUAL_OVERLAP = 0.75
"""The similarity of two wordings that share half of their words."""


class InvEntropy(ProbingDetector):
    """Inv-Entropy, and how far the probes' answers are from the draft."""

    perturber: PerturberOption = named(PARAPHRASE)
    """How the question is varied: paraphrase, reframe, gaap, resample, or module:name."""
    similarity: SimilarityOption = named("added_words")
    """How answers are compared: added_words, embedding, entailment, or module:name."""
    checker: CheckerOption = named("model")
    """How each part of the draft is compared with a probe: model, entailment, or words."""
    input_similarity: SimilarityOption | None = None
    """How wordings are compared. By default, by the words that they share."""
    replications: Whole = Field(1, ge=1, le=20)
    """Answers to each wording. The paper uses 5."""
    bootstrap: Whole = Field(30, ge=1, le=1000)
    """With replications, the draws of one answer to each wording that are averaged."""
    measures: tuple[Annotated[Measure, one_of("measure", Measure)], ...] = ()
    """More of the paper's measures, each given as a signal of that name."""

    @model_validator(mode="after")
    def _can_walk(self) -> Self:
        if self.measures and self.perturber.name == RESAMPLE:
            raise Problem("measures compare wordings, and resample makes none", "measures")
        return self

    @property
    def declaration(self) -> Declaration:
        walks = () if self.perturber.name == RESAMPLE else ("inv_entropy", "instability")
        shares = ("disagreement", "worst_part", "declined", "evasive")
        return Declaration(
            signals=(*walks, *dict.fromkeys(self.measures), *shares),
            unit_signals=(*UNIT_MEASURES, "instability", *shares),
            part_signals=("disagreement", "worst_part"),
            probing=self.probing,
            **judging(self.checker, "against_probes", "disagreement", "worst_part", "declined"),
        )

    @property
    def probing(self) -> Probing:
        return replace(super().probing, replications=self.replications)

    async def measure(self, inquiry: Inquiry) -> Measurement:
        probes = await inquiry.probes(self.probing)
        observed = [Probe(self.perturber.name, inquiry.question, inquiry.draft), *probes]
        # Answers echo the wording that they were given, so all wordings count as the question.
        # A passage does not: what an answer takes from it is the very thing to compare.
        wordings = [probe.prompt for probe in observed]
        question = "\n".join(dict.fromkeys([*wordings, *option_lines(inquiry.request.prompt)]))
        answers = [probe.answer for probe in observed if probe.answer]
        signals = await in_thread(self._of_the_walks, observed, question)
        judged = self.declaration.judged_signals
        if judged and not inquiry.needs(judged):
            return Measurement(signals)
        checker: Checker = self.checker.target
        said = [answer.said * (not answer.refused) for answer in answers[1:]]
        checks = await checker.against_probes(inquiry, said, question)
        found = await in_thread(self._of_the_parts, inquiry.reading, answers, question, checks)
        signals |= {**found.signals, **judged_signals(inquiry, checks)}
        return Measurement(signals, parts=found.parts)

    def _of_the_walks(self, observed: Sequence[Probe], question: str) -> dict[str, float]:
        """The signals that need no checker. The draft comes first, and then the probes."""
        answers = [probe.answer for probe in observed if probe.answer]
        signals = {"evasive": 1 if answers[0].refused else evasion(answers[0].said, question)}
        if self.perturber.name == RESAMPLE:
            return signals
        refused = np.array([_declined(answer) == 1 for answer in answers])
        wordings = {probe.wording: probe.prompt for probe in observed}
        groups = [[i for i, p in enumerate(observed) if p.wording == w] for w in wordings]
        agreement = self._agreement(answers, question, refused)
        return self._walk(list(wordings.values()), agreement, groups) | signals

    def _of_the_parts(
        self, draft: Reading, answers: Sequence[Answer], question: str, checks: Sequence[Check]
    ) -> Measurement:
        verdicts = [next((c.declines for c in checks if c.declines is not None), None)]
        verdicts += [check.probe_declines for check in checks]
        declined = np.array(list(map(_declined, answers, verdicts)))
        if isinstance(self.similarity.target, AddedWords):
            overall = np.array([check.overall for check in checks], dtype=float)
        else:
            overall = compare(self.similarity, [a.said for a in answers], question)[0, 1:]
        overall[(declined[1:] == 1) | (declined[0] == 1)] = 0  # refusals agree with nothing
        parts = part_scores(draft, checks, overall)
        shares = [part.signals["disagreement"] for part in parts if part.claims]
        signals = {
            "disagreement": max(shares, default=float(declined[0] == 1)),
            "worst_part": max((part.score for part in parts), default=0.0),
            "declined": float(declined.mean()),
        }
        return Measurement(signals, parts=tuple(parts))

    def _agreement(
        self, answers: Sequence[Answer], question: str, refused: NDArray[np.bool_]
    ) -> Array:
        matrix = compare(self.similarity, [answer.said for answer in answers], question)
        matrix[refused, :] = matrix[:, refused] = 0
        np.fill_diagonal(matrix, 1)
        return matrix

    def _walk(
        self, wordings: Sequence[str], agreement: Array, groups: Sequence[Sequence[int]]
    ) -> dict[str, float]:
        chosen = self.input_similarity
        inputs = compare(chosen, wordings, "") if chosen else word_overlap(wordings)
        if Walks.of(inputs, inputs).instability is None:
            if len(set(wordings)) == 1 and is_whole_question(wordings[0]):
                return {}  # a recording's resamples, where live probes would have been reworded
            # A reply such as "2" has no other wording. Each asking then counts as one.
            inputs = np.where(np.eye(len(wordings)), 1, _USUAL_OVERLAP)
        draws = list(bootstrap(inputs, agreement, groups, self.bootstrap))
        return {
            "inv_entropy": fmean(walks.inv_entropy for walks in draws),
            "instability": fmean(walks.instability or 0 for walks in draws),
            **{name: fmean(map(MEASURES[name], draws)) for name in self.measures},
        }


def _declined(answer: Answer, verdict: bool | None = None) -> float:
    """Score a refusal by the provider's flag, else by the judge's verdict, else by the wording."""
    return 1.0 if answer.refused else declines(answer.said) if verdict is None else float(verdict)


def part_scores(draft: Reading, checks: Sequence[Check], overall: Array) -> list[PartScore]:
    """Score each part that was compared by the mean over the probes.

    Its `disagreement` is 1 - overall · (1 - conflict), so that one contradicted part decides
    however long the rest is. Its `worst_part` is the mean of that and of 1 - support, and so
    counts silence too. A part that claims nothing scores 0.
    """
    scores = []
    for part in draft.parts:
        found = {
            n: c.findings[part.start] for n, c in enumerate(checks) if part.start in c.findings
        }
        if not found:
            continue
        signals = {"worst_part": 0.0, "disagreement": 0.0}
        if claims := all(each.claims for each in found.values()):
            disagreement = 1 - fmean(overall[n] * (1 - each.conflict) for n, each in found.items())
            unconfirmed = 1 - fmean(each.support for each in found.values())
            signals = {"worst_part": (disagreement + unconfirmed) / 2, "disagreement": disagreement}
        quotes = (Quote(each.stance, each.quote, f"probe {n + 1}") for n, each in found.items())
        scores.append(
            PartScore(
                part.label,
                part.written_in(draft.text),
                signals["worst_part"],
                part.start,
                part.end,
                signals,
                tuple(quotes) if claims else (),
                claims=claims,
                kind=next((each.kind for each in found.values() if each.kind), None),
            )
        )
    return scores
