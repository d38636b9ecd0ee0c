"""Detectors that score how much the draft and the probes' answers differ, and token entropy."""

from abc import abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar, Protocol, runtime_checkable

import numpy as np
from pydantic import Field

from guardrail.base.concurrency import in_thread
from guardrail.base.options import Number, Options, Whole
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.probing import ProbingDetector, SimilarityOption, compare, named
from guardrail.inquiry import Inquiry
from guardrail.text.question import option_lines
from guardrail.text.words import words
from guardrail.uncertainty import baselines
from guardrail.uncertainty.random_walk import Array
from guardrail.values.answer import Answer


class _Spread(ProbingDetector):
    """A detector with one signal: how much the draft and the probes' answers differ overall."""

    signal: ClassVar[str]

    @property
    def declaration(self) -> Declaration:
        return Declaration(
            signals=(self.signal,), unit_signals=(self.signal,), probing=self.probing
        )

    async def measure(self, inquiry: Inquiry) -> Measurement:
        probes = await inquiry.probes(self.probing)
        answers = [inquiry.draft, *(probe.answer for probe in probes if probe.answer)]
        asked = [
            inquiry.question,
            *(p.prompt for p in probes),
            *option_lines(inquiry.request.prompt),
        ]
        score = await in_thread(self._score, answers, "\n".join(dict.fromkeys(asked)))
        return Measurement({self.signal: score})

    @abstractmethod
    def _score(self, answers: Sequence[Answer], question: str) -> float: ...


class LexicalSimilarity(_Spread):
    """One minus the mean ROUGE-L between answers."""

    signal = "lexical_similarity"

    def _score(self, answers: Sequence[Answer], question: str) -> float:
        return baselines.lexical_distance([[] if a.refused else words(a.said) for a in answers])


@runtime_checkable
class _Relating(Protocol):
    """A similarity that tells entailment, neutrality and contradiction apart."""

    def relations(self, texts: Sequence[str], question: str, /) -> Array: ...


class _SpreadOfMeanings(_Spread):
    similarity: SimilarityOption = named("added_words")
    """How answers are compared: added_words, embedding, entailment (as published), module:name."""

    def _relations(self, answers: Sequence[Answer], question: str) -> Array:
        texts = [answer.said for answer in answers]
        if isinstance(self.similarity.target, _Relating):
            relations = np.array(self.similarity.target.relations(texts, question))
        else:
            relations = baselines.relations_of(compare(self.similarity, texts, question))
        refused = np.array([answer.refused for answer in answers])
        apart = (refused[:, None] | refused) & ~np.eye(len(answers), dtype=bool)
        relations[apart] = np.eye(3)[baselines.CONTRADICTS]  # refusals agree with nothing
        return relations


class SemanticEntropy(_SpreadOfMeanings):
    """The entropy of the answers' meanings, in nats."""

    signal = "semantic_entropy"

    @property
    def declaration(self) -> Declaration:
        return Declaration(signals=(self.signal,), probing=self.probing)

    def _score(self, answers: Sequence[Answer], question: str) -> float:
        return baselines.semantic_entropy(self._relations(answers, question))


class DegreeMatrix(_SpreadOfMeanings):
    """One minus the mean agreement between answers."""

    signal = "degree_matrix"

    def _score(self, answers: Sequence[Answer], question: str) -> float:
        return baselines.degree_matrix(self._relations(answers, question))


class LUQ(_SpreadOfMeanings):
    """How often one answer contradicts another, where it could have supported it."""

    signal = "luq"

    def _score(self, answers: Sequence[Answer], question: str) -> float:
        return baselines.luq(self._relations(answers, question))


class KernelEntropy(_SpreadOfMeanings):
    """Kernel language entropy: semantic entropy with degrees of agreement."""

    signal = "kernel_entropy"

    time: Number = Field(0.3, gt=0, le=100)
    """The heat kernel's t. With more, answers that are only alike count as one."""

    def _score(self, answers: Sequence[Answer], question: str) -> float:
        return baselines.kernel_entropy(self._relations(answers, question), self.time)


class TokenEntropy(Options):
    """The draft's mean next-token entropy, from an API's log probabilities. It makes no call."""

    top_logprobs: Whole = Field(5, ge=1, le=20)
    """How many candidates are asked for at each token."""

    @property
    def declaration(self) -> Declaration:
        params = {"logprobs": True, "top_logprobs": self.top_logprobs}
        return Declaration(signals=("token_entropy",), draft_params=params)

    async def measure(self, inquiry: Inquiry) -> Measurement:
        if not (tokens := inquiry.draft.top_logprobs):
            return Measurement({})  # a rule on the signal fails the check
        entropy = fmean(baselines.top_entropy(token.values()) for token in tokens)
        return Measurement({"token_entropy": entropy})
