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
from guardrail.detectors.checkers.protocol import Checker, Finding, Reference
from guardrail.detectors.checkers.words import Words
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.inquiry import PARAPHRASE, RESAMPLE, Inquiry, Probe, Probing
from guardrail.detectors.probing import (
    CheckerOption,
    PerturberOption,
    ProbingDetector,
    SimilarityOption,
    compare,
    named,
)
from guardrail.text.asking import is_whole_question
from guardrail.text.declining import declining
from guardrail.text.evasion import evasion
from guardrail.text.language import language_of
from guardrail.text.options import option_lines
from guardrail.text.reading import Reading, read
from guardrail.text.similarity import AddedWords, on_the_whole, word_overlap
from guardrail.uncertainty.measures import MEASURES, UNIT_MEASURES, Measure
from guardrail.uncertainty.random_walk import Array, Walks, bootstrap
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
    checker: CheckerOption = named("words")
    """How each part of the draft is set beside a probe: words, entailment, or model."""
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
            asks_aside=self.checker.target.asks_aside,
            other_models=self.checker.target.other_models,
            probing=self.probing,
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
        references = [
            Reference("probe", (a.said * (not a.refused),), question) for a in answers[1:]
        ]
        checker: Checker = self.checker.target
        findings = await checker.check(inquiry, references)
        return await in_thread(self._score, inquiry.reading, observed, question, findings)

    def _score(
        self,
        draft: Reading,
        observed: Sequence[Probe],
        question: str,
        findings: Sequence[Sequence[Finding]],
    ) -> Measurement:
        """Score the draft, which comes first, against the probes."""
        answers = [probe.answer for probe in observed if probe.answer]
        declined = np.array([a.refused or declining(_reading(a, draft, question)) for a in answers])
        refused = declined == 1
        signals = {}
        if self.perturber.name != RESAMPLE:
            wordings = {probe.wording: probe.prompt for probe in observed}
            groups = [[i for i, p in enumerate(observed) if p.wording == w] for w in wordings]
            agreement = self._agreement(answers, question, refused)
            signals = self._walk(list(wordings.values()), agreement, groups)
        overall = self._overall(draft, answers, question, findings)
        overall[refused[1:] | refused[0]] = 0  # refusals agree with nothing
        parts = part_scores(draft, findings, overall)
        shares = [part.signals["disagreement"] for part in parts]
        signals["disagreement"] = max(shares, default=float(refused[0]))
        signals["worst_part"] = max((part.score for part in parts), default=0.0)
        signals["declined"] = float(declined.mean())
        signals["evasive"] = 1 if answers[0].refused else evasion(answers[0].said, question)
        return Measurement(signals, parts=tuple(parts))

    def _overall(
        self,
        draft: Reading,
        answers: Sequence[Answer],
        question: str,
        findings: Sequence[Sequence[Finding]],
    ) -> Array:
        """How far each probe comes to the same thing as the draft, its conflicts aside."""
        if not isinstance(self.similarity.target, AddedWords):
            return compare(self.similarity, [answer.said for answer in answers], question)[0, 1:]
        others = (read(answer.said, question, draft.language) for answer in answers[1:])
        overall = np.array([on_the_whole(draft, other, question) for other in others], dtype=float)
        if isinstance(self.checker.target, Words) or not draft.statements:
            return overall
        # A model knows that other words can say the same.
        return overall.clip(min=[fmean(each.support for each in found) for found in findings])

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


def _reading(answer: Answer, draft: Reading, question: str) -> Reading:
    """In its own language, as a probe may refuse in another than the draft's."""
    return read(answer.said, question, language_of(answer.said, draft.language))


def part_scores(
    draft: Reading, findings: Sequence[Sequence[Finding]], overall: Array
) -> list[PartScore]:
    """Score each statement by the mean over the probes.

    Its `disagreement` is 1 - overall · (1 - conflict), so that one contradicted part decides
    however long the rest is. Its `worst_part` is the mean of that and of 1 - support, and so
    counts silence too.
    """
    scores = []
    for part, found in zip(draft.statements, zip(*findings, strict=True), strict=True):
        conflict = np.array([each.conflict for each in found])
        disagreement = float(1 - np.mean(overall * (1 - conflict)))
        unconfirmed = 1 - fmean(each.support for each in found)
        signals = {"worst_part": (disagreement + unconfirmed) / 2, "disagreement": disagreement}
        quotes = (Quote(each.stance, each.quote, f"probe {n}") for n, each in enumerate(found, 1))
        text = part.written_in(draft.text)
        scores.append(
            PartScore(
                part.label,
                text,
                signals["worst_part"],
                part.start,
                part.end,
                signals,
                tuple(quotes),
            )
        )
    return scores
