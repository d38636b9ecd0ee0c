"""GAAP, the genetic perturber of Inv-Entropy's paper (arXiv 2506.09684). It is for English."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from random import Random
from typing import TypeAlias

from pydantic import Field, ValidationError

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import PolicyError
from guardrail.base.options import Number, Options, Whole
from guardrail.policy.problems import first_problem
from guardrail.text.language import language
from guardrail.text.question import LITERAL, distinct

from . import _wordnet
from .sentence_transformers import EMBEDDING_MODEL, Embedding

__all__ = ["GAAP"]

# The question in pieces. A deleted word leaves an empty piece, so that all wordings line up.
_Wording: TypeAlias = tuple[str, ...]

_PIECE = re.compile(rf"{LITERAL.pattern}|\w+(?:['’-]\w+)*|.", re.DOTALL)
_KEPT = language("en").grammar | language("en").negations
_MOST_KEY_WORDS = 8
_MOST_SWAPS = 8  # for each word; "city" has hundreds of hyponyms


class _Settings(Options):
    key_share: Number = Field(0.5, gt=0, le=1)
    generations: Whole = Field(5, ge=1, le=100)
    parents: Whole = Field(6, ge=2, le=1000)
    every: Whole = Field(2, ge=1)
    min_similarity: Number = Field(0.7, ge=0, le=1)
    seed: Whole = 0
    wordnet: str | None = None
    model: str = EMBEDDING_MODEL
    device: str | None = None


class GAAP:
    """Breeds wordings by deleting key words or swapping them for WordNet's relatives.

    It can change the meaning. The same question and ``seed`` always give the same wordings.
    """

    def __init__(self, **options: object) -> None:
        try:
            self._settings = settings = _Settings.model_validate(options)
        except ValidationError as error:
            raise PolicyError(f"gaap: {first_problem(error)}") from None
        self._embedding = Embedding(settings.model, device=settings.device)
        self._wordnet = _wordnet.find(settings.wordnet)
        self._is_prepared = False

    async def prepare(self) -> None:
        if not self._is_prepared:
            await self._embedding.prepare()
            await in_thread(self._wordnet.related, "word")  # the first look-up reads the index
            self._is_prepared = True

    def __call__(self, question: str, count: int) -> list[str]:
        """Up to ``count`` wordings, drawn evenly from each ``every``-th generation."""
        random = Random(f"{self._settings.seed} {question}")
        generations = [*self._generations(question, random)][:: self._settings.every]
        shuffled = (random.sample(each, len(each)) for each in generations)
        in_turn = (wording for turn in zip_longest(*shuffled) for wording in turn if wording)
        return distinct(question, map(_text, in_turn))[:count]

    def _generations(self, question: str, random: Random) -> Iterator[list[_Wording]]:
        original = tuple(piece[0] for piece in _PIECE.finditer(question))
        keys = self._key_words(question, original)
        population = [changed for key in keys for changed in self._changes(original, key)]
        if not population:
            return
        yield population
        for _ in range(self._settings.generations - 1):
            fitness = self._closeness(question, [_text(wording) for wording in population])
            if max(fitness) < self._settings.min_similarity:
                return
            weights = [max(score, 1e-6) for score in fitness]
            parents = random.choices(population, weights, k=self._settings.parents)
            children = []
            for mother, father in zip(parents[::2], parents[1::2], strict=False):
                cut = random.choice(keys)
                children += [mother[:cut] + father[cut:], father[:cut] + mother[cut:]]
            mutants = [random.choice(self._changes(c, random.choice(keys))) for c in children]
            population = list(dict.fromkeys([*parents, *children, *mutants]))
            yield population

    def _key_words(self, question: str, pieces: _Wording) -> list[int]:
        """As KeyBERT finds them: the content words whose embeddings are nearest the question's."""
        places = [
            at for at, word in enumerate(pieces) if word.isalpha() and word.lower() not in _KEPT
        ]
        closeness = self._closeness(question, [pieces[at] for at in places])
        ranked = [at for _, at in sorted(zip(closeness, places, strict=True), reverse=True)]
        return ranked[: min(math.ceil(len(ranked) * self._settings.key_share), _MOST_KEY_WORDS)]

    def _changes(self, wording: _Wording, at: int) -> list[_Wording]:
        """The wording without one word, and with each of its relatives in its place."""
        swaps = self._wordnet.related(wording[at])[:_MOST_SWAPS]
        return [(*wording[:at], word, *wording[at + 1 :]) for word in ("", *swaps)]

    def _closeness(self, question: str, texts: Sequence[str]) -> list[float]:
        vectors = self._embedding.vectors([question, *texts])
        return [float(cosine) for cosine in vectors[1:] @ vectors[0]]


def _text(wording: _Wording) -> str:
    """Join the pieces, without the space that stood before a deleted word."""
    following = zip_longest(wording, wording[1:])
    return "".join(piece for piece, after in following if (piece, after) != (" ", "")).strip()
