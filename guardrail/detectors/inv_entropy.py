"""The black-box detector: reword the question, ask again, and see how the answers move."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from guardrail.base.concurrency import in_thread
from guardrail.base.options import Problem, Whole, one_of
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.inquiry import PARAPHRASE, RESAMPLE, Inquiry, Probe, Probing
from guardrail.detectors.probing import (
    PerturberOption,
    ProbingDetector,
    SimilarityOption,
    compare,
    named,
)
from guardrail.text.declining import declines
from guardrail.text.evasion import evasion
from guardrail.text.options import option_lines
from guardrail.text.parts import part_scores
from guardrail.text.similarity import word_overlap
from guardrail.uncertainty.measures import MEASURES, UNIT_MEASURES, Measure
from guardrail.uncertainty.random_walk import Array, bootstrap
from guardrail.values.answer import Answer


class InvEntropy(ProbingDetector):
    """Inv-Entropy, and how far the probes' answers are from the draft."""

    perturber: PerturberOption = named(PARAPHRASE)
    """How the question is varied: paraphrase, reframe, gaap, resample, or module:name."""
    similarity: SimilarityOption = named("added_words")
    """How answers are compared: added_words, embedding, entailment, or module:name."""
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
            part_signals=("worst_part",),
            probing=self.probing,
        )

    @property
    def probing(self) -> Probing:
        return replace(super().probing, replications=self.replications)

    async def measure(self, inquiry: Inquiry) -> Measurement:
        probes = await inquiry.probes(self.probing)
        original = Probe(self.perturber.name, inquiry.question, inquiry.draft)
        return await in_thread(self._score, [original, *probes], inquiry.request.prompt)

    def _score(self, observed: Sequence[Probe], prompt: str) -> Measurement:
        """Score the draft, which comes first, against the probes."""
        answers = [probe.answer for probe in observed if probe.answer]
        wordings = {probe.wording: probe.prompt for probe in observed}
        # Answers echo the wording that they were given, so all wordings count as the question.
        # A passage does not: what an answer takes from it is the very thing to compare.
        question = "\n".join(dict.fromkeys([*wordings.values(), *option_lines(prompt)]))
        declining = np.array([1 if a.refused else declines(a.content) for a in answers])
        agreement = self._agreement(answers, question, declining == 1)
        draft, others = answers[0], [a.content for a in answers[1:] if not a.refused]
        parts = part_scores(draft.content, others, question, partial(compare, self.similarity))
        signals = {}
        if self.perturber.name != RESAMPLE:
            groups = [[i for i, p in enumerate(observed) if p.wording == w] for w in wordings]
            signals = self._walk(list(wordings.values()), agreement, groups)
        signals["disagreement"] = float(1 - agreement[0, 1:].mean())
        signals["worst_part"] = max((part.score for part in parts), default=1.0)
        signals["declined"] = float(declining.mean())
        signals["evasive"] = 1 if draft.refused else evasion(draft.content, question)
        return Measurement(signals, parts=tuple(parts))

    def _agreement(
        self, answers: Sequence[Answer], question: str, refused: NDArray[np.bool_]
    ) -> Array:
        matrix = compare(self.similarity, [answer.content for answer in answers], question)
        matrix[refused, :] = matrix[:, refused] = 0  # refusals agree with nothing
        np.fill_diagonal(matrix, 1)
        return matrix

    def _walk(
        self, wordings: Sequence[str], agreement: Array, groups: Sequence[Sequence[int]]
    ) -> dict[str, float]:
        chosen = self.input_similarity
        inputs = compare(chosen, wordings, "") if chosen else word_overlap(wordings)
        draws = list(bootstrap(inputs, agreement, groups, self.bootstrap))
        if draws[0].instability is None:
            return {}  # identical wordings say nothing; a rule on these signals fails the check
        return {
            "inv_entropy": fmean(walks.inv_entropy for walks in draws),
            "instability": fmean(walks.instability or 0 for walks in draws),
            **{name: fmean(map(MEASURES[name], draws)) for name in self.measures},
        }
