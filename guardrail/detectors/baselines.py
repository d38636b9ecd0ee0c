"""Detectors that score how much the draft and the probes' answers differ, and token entropy."""

from abc import abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from guardrail.concurrency import in_thread
from guardrail.detectors.base import (
    Measurement,
    ProbingDetector,
    SimilarityOption,
    compare,
    named,
)
from guardrail.inquiry import Inquiry
from guardrail.model import Answer
from guardrail.options import Number, Options, Whole
from guardrail.text.options import option_lines
from guardrail.text.words import words
from guardrail.uncertainty import baselines
from guardrail.uncertainty.random_walk import Array


class _Spread(ProbingDetector):
    """Gives one signal, from the draft and the probes' answers taken as equals."""

    signals: ClassVar[tuple[str]]

    @property
    def unit_signals(self) -> tuple[str, ...]:
        return self.signals

    async def measure(self, inquiry: Inquiry) -> Measurement:
        probes = await inquiry.probes(self.probing)
        answers = [inquiry.draft, *(probe.answer for probe in probes if probe.answer)]
        asked = [
            inquiry.question,
            *(p.prompt for p in probes),
            *option_lines(inquiry.request.prompt),
        ]
        score = await in_thread(self._score, answers, "\n".join(dict.fromkeys(asked)))
        return Measurement({self.signals[0]: score})

    @abstractmethod
    def _score(self, answers: Sequence[Answer], question: str) -> float: ...


class LexicalSimilarity(_Spread):
    """One minus the mean ROUGE-L between answers."""

    signals = ("lexical_similarity",)

    def _score(self, answers: Sequence[Answer], question: str) -> float:
        return baselines.lexical_distance([[] if a.refused else words(a.content) for a in answers])


class _SpreadOfMeanings(_Spread):
    similarity: SimilarityOption = named("added_words")
    """How answers are compared: added_words, embedding, entailment (as published), module:name."""

    def _relations(self, answers: Sequence[Answer], question: str) -> Array:
        texts = [answer.content for answer in answers]
        if hasattr(self.similarity.target, "relations"):
            relations = np.array(self.similarity.target.relations(texts, question))
        else:
            relations = baselines.relations_of(compare(self.similarity, texts, question))
        refused = np.array([answer.refused for answer in answers])
        apart = (refused[:, None] | refused) & ~np.eye(len(answers), dtype=bool)
        relations[apart] = np.eye(3)[baselines.CONTRADICTS]  # refusals agree with nothing
        return relations


class SemanticEntropy(_SpreadOfMeanings):
    """The entropy of the answers' meanings, in nats."""

    signals = ("semantic_entropy",)

    @property
    def unit_signals(self) -> tuple[str, ...]:
        return ()

    def _score(self, answers: Sequence[Answer], question: str) -> float:
        return baselines.semantic_entropy(self._relations(answers, question))


class DegreeMatrix(_SpreadOfMeanings):
    """One minus the mean agreement between answers."""

    signals = ("degree_matrix",)

    def _score(self, answers: Sequence[Answer], question: str) -> float:
        return baselines.degree_matrix(self._relations(answers, question))


class LUQ(_SpreadOfMeanings):
    """How often one answer contradicts another, where it could have supported it."""

    signals = ("luq",)

    def _score(self, answers: Sequence[Answer], question: str) -> float:
        return baselines.luq(self._relations(answers, question))


class KernelEntropy(_SpreadOfMeanings):
    """Kernel language entropy: semantic entropy with degrees of agreement."""

    signals = ("kernel_entropy",)

    time: Number = Field(0.3, gt=0, le=100)
    """The heat kernel's t. With more, answers that are only alike count as one."""

    def _score(self, answers: Sequence[Answer], question: str) -> float:
        return baselines.kernel_entropy(self._relations(answers, question), self.time)


class TokenEntropy(Options):
    """The draft's mean next-token entropy, from an API's log probabilities. It makes no call."""

    signals: ClassVar[tuple[str]] = ("token_entropy",)

    top_logprobs: Whole = Field(5, ge=1, le=20)
    """How many candidates are asked for at each token."""

    @property
    def draft_params(self) -> dict[str, Any]:
        return {"logprobs": True, "top_logprobs": self.top_logprobs}

    async def measure(self, inquiry: Inquiry) -> Measurement:
        if not (tokens := inquiry.draft.top_logprobs):
            return Measurement({})  # a rule on the signal fails the check
        entropy = fmean(baselines.top_entropy(token.values()) for token in tokens)
        return Measurement({"token_entropy": entropy})
