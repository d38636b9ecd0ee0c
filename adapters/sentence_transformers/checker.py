"""The checker `entailment`: an NLI model rechecks the claims that `words` finds least supported.

Each claim is the hypothesis, and the few closest sentences of a source or probe are the premise.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from statistics import fmean
from typing import Self, TypeAlias

from pydantic import Field, PrivateAttr

from guardrail.base.concurrency import in_thread
from guardrail.base.options import Options, Whole
from guardrail.checkers.index import Index, index_of
from guardrail.checkers.protocol import Check, Finding
from guardrail.checkers.weights import Weights
from guardrail.checkers.words import Words, compared
from guardrail.inquiry import Inquiry
from guardrail.text.parts import Part
from guardrail.text.reading import Reading, read
from guardrail.text.terms import CONTENT
from guardrail.uncertainty.random_walk import Array
from guardrail.values.sources import Source

from .networks import ENTAILMENT_MODEL, Classifier, shared

_SENTENCES = 3
_LONGEST = 600
"""The longest sentence, in characters. Four of them about fill an NLI model's input."""

Classify: TypeAlias = Callable[[Sequence[tuple[str, str]]], Array]
"""For each premise and hypothesis: P(entails), P(neutral) and P(contradicts)."""

_CLEARS, _CONTRADICTS = 0.8, 0.95  # how sure the model must be to overrule `words`
_BARE = 2  # a part with this many content words or fewer needs its question for context


@dataclass(frozen=True)
class _Premise:
    text: str
    """The sentences, in the reference's order."""
    origin: str
    quote: str
    """The sentence that is closest to the claim."""
    has_figures: bool
    """Whether the reference has all the part's numbers, which NLI models check poorly."""


@dataclass(frozen=True)
class Rereading:
    """The results of `words` and the NLI model for one part against one reference."""

    by_words: Finding
    premise: _Premise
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
        """Combine both scores. A clear fault found by either keeps support at or below 0.5."""
        doubt = weights.probability(self.features)
        stands = self.by_words.support <= 0.5 and not self.clears
        if not stands and self.contradicts < _CONTRADICTS:
            return self._finding(1 - doubt, 0)
        doubt = (1 + doubt) / 2
        return self._finding(1 - doubt, doubt * (self.contradicts >= 0.5))

    def by_probe(self, is_whole_answer: bool) -> Finding:
        """Score against a probe. Contradiction is scaled by word overlap, as NLI overcalls it."""
        support, conflict = self.by_words.support, self.by_words.conflict
        if self.clears:
            return self._finding(max(support, self.entails), conflict * (1 - self.entails))
        objection = self.contradicts * (1 if is_whole_answer else support)
        if objection <= conflict:
            return self.by_words
        return self._finding(min(support, 1 - objection), objection)

    def _finding(self, support: float, conflict: float) -> Finding:
        return Finding(support, min(conflict, 1 - support), self.premise.quote, self.premise.origin)


class EntailmentChecker(Options):
    """Checks claims with `words`, and then has a local NLI model reread the most doubtful."""

    model: str = ENTAILMENT_MODEL
    """A hub name or folder of a model with the labels entailment, neutral and contradiction."""
    device: str | None = None
    """Where the model runs, such as `cpu`. By default the accelerator, if there is one."""
    suspects: Whole = Field(6, ge=1)
    """How many parts it rereads against each reference. The others keep the finding of `words`."""
    languages: tuple[str, ...] = ("en",)
    """The languages that the model supports. Text in any other is left to `words`."""

    _words: Words = PrivateAttr(default_factory=Words)
    _classifier: Classifier = PrivateAttr()

    def model_post_init(self, context: object, /) -> None:
        self._classifier = shared(Classifier, self.model, self.device)

    def with_weights(self, weights: Weights) -> Self:
        checker = self.model_copy()
        checker._words = self._words.with_weights(weights)
        return checker

    async def prepare(self) -> None:
        await self._classifier.prepare()

    async def against_sources(self, inquiry: Inquiry) -> Check:
        def check() -> Check:
            draft, index = inquiry.reading, index_of(inquiry.request)
            by_words = self._words.supported(draft, index)
            reread = self.reread(draft, index, by_words, self._classifier.outputs)
            found = {start: each.by_context(shipped()) for start, each in reread.items()}
            return Check({**by_words.findings, **found})

        return await in_thread(check)

    async def against_probes(
        self, inquiry: Inquiry, answers: Sequence[str], question: str
    ) -> list[Check]:
        return await in_thread(
            lambda: [self._by_probe(inquiry.reading, answer, question) for answer in answers]
        )

    def _by_probe(self, draft: Reading, answer: str, question: str) -> Check:
        by_words = compared(draft, read(answer, question, draft.language), question)
        if draft.is_worked or not by_words.findings:
            return by_words
        index = Index([Source("probe", answer, "")], question)
        reread = self.reread(draft, index, by_words, self._classifier.outputs, question)
        is_whole = len(draft.statements) == 1
        found = {**by_words.findings, **{at: e.by_probe(is_whole) for at, e in reread.items()}}
        # The NLI model recognises paraphrases, so it may raise the overall score.
        overall = max(by_words.overall, fmean(each.support for each in found.values()))
        return replace(by_words, findings=found, overall=overall)

    def reread(
        self, draft: Reading, index: Index, by_words: Check, classify: Classify, question: str = ""
    ) -> dict[int, Rereading]:
        """Recheck the least supported parts, keyed by offset. Pass `question` for a probe.

        The model reads prose. Data and code are left to `words`.
        """
        language = draft.language
        if language.code not in self.languages or not (index.is_in(language) and index.is_prose):
            return {}
        readable = [
            part
            for part in draft.statements
            if not (part.field or part.is_code or len(part.text) > _LONGEST)
            and (question or len(_stems(part)) > _BARE)
        ]
        worst = sorted(readable, key=lambda part: by_words.findings[part.start].support)
        asked = {part: p for part in worst[: self.suspects] if (p := _premise_of(part, index))}
        relations = classify([_pair(premise, part, question) for part, premise in asked.items()])
        return {
            part.start: Rereading(by_words.findings[part.start], premise, *map(float, each[::2]))
            for (part, premise), each in zip(asked.items(), relations, strict=True)
        }


@cache
def shipped() -> Weights:
    return Weights.model_validate_json((files(__package__) / "entailment.json").read_bytes())


def _premise_of(part: Part, index: Index) -> _Premise | None:
    """Greedily pick the sentences that cover most of the part's words, favouring rare ones.

    Where none shares a word, the first ones are taken, which in a short text is all of it.
    """
    wanted, lines = _stems(part), index.lines
    readable = [at for at, line in enumerate(lines) if len(line.text) <= _LONGEST]
    shared = {at: sorted(both) for at in readable if (both := lines[at].stems & wanted)}
    having = Counter(stem for both in shared.values() for stem in both)
    worth = {stem: math.log(1 + len(readable) / count) for stem, count in having.items()}
    chosen: list[int] = []
    while worth and len(chosen) < _SENTENCES:
        chosen.append(max(shared, key=lambda at: sum(worth.get(s, 0) for s in shared[at])))
        worth = {stem: each for stem, each in worth.items() if stem not in shared[chosen[-1]]}
    if not (chosen := chosen or readable[:_SENTENCES]):
        return None
    return _Premise(
        " ".join(lines[at].text for at in sorted(chosen)),
        lines[chosen[0]].origin,
        lines[chosen[0]].text,
        all(index.holds(term) for term in part.terms if term.value),
    )


def _stems(part: Part) -> set[str]:
    return {term.stem for term in part.terms if term.kind in CONTENT}


def _pair(premise: _Premise, part: Part, question: str) -> tuple[str, str]:
    """Build the NLI pair. A very short answer is prefixed with the question's first line."""
    is_bare = min(len(_stems(part)), len(premise.text.split())) <= _BARE
    if not (question and is_bare):
        return premise.text, part.text
    asked = question.partition("\n")[0][-_LONGEST:]
    return f"{asked} {premise.text}", f"{asked} {part.text}"


def _log_odds(chance: float) -> float:
    chance = min(max(chance, 1e-4), 1 - 1e-4)
    return math.log(chance / (1 - chance))
