"""The checker that has an NLI model reread the parts which `words` doubts most."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Self, TypeAlias

from pydantic import Field, PrivateAttr

from guardrail.base.concurrency import in_thread
from guardrail.base.options import Options, Whole
from guardrail.detectors.checkers.protocol import Finding, Reference
from guardrail.detectors.checkers.weights import Weights
from guardrail.detectors.checkers.words import Words
from guardrail.detectors.inquiry import Inquiry
from guardrail.text.grounds.sources import Sources, sources_of
from guardrail.text.language import language_of
from guardrail.text.parts import Part
from guardrail.text.reading import Reading
from guardrail.text.reasoning import without_reasoning
from guardrail.uncertainty.random_walk import Array

from ._networks import ENTAILMENT_MODEL, Classifier, shared
from ._premises import LONGEST, Premise, Premises, stems

__all__ = ["EntailmentChecker"]

Classify: TypeAlias = Callable[[Sequence[tuple[str, str]]], Array]
"""For each premise and hypothesis: P(entails), P(neutral) and P(contradicts)."""

_CLEARS, _CONTRADICTS = 0.8, 0.95  # how sure the model must be to overrule `words`
_BARE = 2  # with no more content words than this, a part needs its question to state anything


@dataclass(frozen=True)
class Rereading:
    """What `words` and the model make of one part, by one reference."""

    by_words: Finding
    premise: Premise
    entails: float
    contradicts: float

    @property
    def features(self) -> dict[str, float]:
        doubt = 1 - self.by_words.support
        chances = {"words": doubt, "entails": self.entails, "contradicts": self.contradicts}
        return {name: _log_odds(chance) for name, chance in chances.items()}

    @property
    def clears(self) -> bool:
        return self.entails >= _CLEARS and self.premise.has_figures

    def by_context(self, weights: Weights) -> Finding:
        """The weights' probability; but a plain fault that either found is not weighed away."""
        doubt = weights.probability(self.features)
        stands = self.by_words.support <= 0.5 and not self.clears
        if not stands and self.contradicts < _CONTRADICTS:
            return self._finding(1 - doubt, 0)
        doubt = (1 + doubt) / 2
        if self.by_words.stance == "contradicted":
            return Finding(1 - doubt, doubt, self.by_words.passage, self.by_words.quote)
        return self._finding(1 - doubt, doubt * (self.contradicts >= 0.5))

    def by_probe(self, is_whole_answer: bool) -> Finding:
        """The model takes two remarks on one subject for rivals, so they must share their words."""
        support, conflict = self.by_words.support, self.by_words.conflict
        if self.clears:
            return self._finding(max(support, self.entails), conflict * (1 - self.entails))
        objection = self.contradicts * (1 if is_whole_answer else support)
        if objection <= conflict:
            return self.by_words
        return self._finding(min(support, 1 - objection), objection)

    def _finding(self, support: float, conflict: float) -> Finding:
        return Finding(
            support, min(conflict, 1 - support), self.premise.passage, self.premise.quote
        )


class EntailmentChecker(Options):
    model: str = ENTAILMENT_MODEL
    """A hub name or folder of a model with the labels entailment, neutral and contradiction."""
    device: str | None = None
    suspects: Whole = Field(6, ge=1)
    """How many parts it rereads against each reference. The others keep the finding of `words`."""
    languages: tuple[str, ...] = ("en",)
    """Those that the model reads. Text in any other is left to `words`."""

    _words: Words = PrivateAttr(default_factory=Words)
    _classifier: Classifier = PrivateAttr()

    def model_post_init(self, context: object, /) -> None:
        self._classifier = shared(Classifier, self.model, self.device)

    @property
    def asks_aside(self) -> bool:
        return False

    @property
    def other_models(self) -> tuple[()]:
        return ()

    def with_weights(self, weights: Weights) -> Self:
        checker = self.model_copy()
        checker._words = self._words.with_weights(weights)
        return checker

    async def prepare(self) -> None:
        await self._classifier.prepare()

    async def check(self, inquiry: Inquiry, references: Sequence[Reference]) -> list[list[Finding]]:
        return await in_thread(lambda: self._findings(inquiry.reading, references))

    def _findings(self, draft: Reading, references: Sequence[Reference]) -> list[list[Finding]]:
        reread = self.reread(draft, references, self._classifier.outputs)
        is_whole = len(draft.statements) == 1
        return [
            [_settled(each, reference, is_whole) for each in found]
            for reference, found in zip(references, reread, strict=True)
        ]

    def reread(
        self, draft: Reading, references: Sequence[Reference], classify: Classify
    ) -> list[list[Finding | Rereading]]:
        """The findings of `words`, with a rereading in the place of each suspect's."""
        by_words = self._words.findings(draft, references)
        asked = {
            (n, at): premise
            for n, reference in enumerate(references)
            for at, premise in self._suspects(draft, reference, by_words[n]).items()
        }
        pairs = [_pair(p, draft.statements[at], references[n]) for (n, at), p in asked.items()]
        found: list[list[Finding | Rereading]] = [[*each] for each in by_words]
        for (n, at), relations in zip(asked, classify(pairs), strict=True):
            entails, _, contradicts = map(float, relations)
            found[n][at] = Rereading(by_words[n][at], asked[n, at], entails, contradicts)
        return found

    def _suspects(
        self, draft: Reading, reference: Reference, by_words: Sequence[Finding]
    ) -> dict[int, Premise]:
        """The model reads prose. Data, code and the result of a calculation are left to `words`."""
        if draft.is_worked or draft.language.code not in self.languages:
            return {}
        if reference.kind == "context":
            sources = sources_of(reference.passages, language_of(reference.question))
        else:
            sources = Sources([*map(without_reasoning, reference.passages)], draft.language)
        if not sources.is_prose or any(e.code not in self.languages for e in sources.languages):
            return {}
        readable = [
            at
            for at, part in enumerate(draft.statements)
            if not (part.field or part.is_code or len(part.text) > LONGEST)
            and (reference.kind == "probe" or len(stems(part)) > _BARE)
        ]
        premises = Premises(sources)
        worst = sorted(readable, key=lambda at: by_words[at].support)[: self.suspects]
        return {at: premise for at in worst if (premise := premises.of(draft.statements[at]))}


@cache
def shipped() -> Weights:
    return Weights.model_validate_json((files(__package__) / "entailment.json").read_bytes())


def _pair(premise: Premise, part: Part, reference: Reference) -> tuple[str, str]:
    """A bare "Paris" states nothing without its question. Later lines are other wordings."""
    is_bare = min(len(stems(part)), len(premise.text.split())) <= _BARE
    if reference.kind == "context" or not is_bare:
        return premise.text, part.text
    asked = reference.question.partition("\n")[0][-LONGEST:]
    return f"{asked} {premise.text}", f"{asked} {part.text}"


def _settled(found: Finding | Rereading, reference: Reference, is_whole_answer: bool) -> Finding:
    if isinstance(found, Finding):
        return found
    if reference.kind == "probe":
        return found.by_probe(is_whole_answer)
    return found.by_context(shipped())


def _log_odds(chance: float) -> float:
    chance = min(max(chance, 1e-4), 1 - 1e-4)
    return math.log(chance / (1 - chance))
