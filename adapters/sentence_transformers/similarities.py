"""Neural similarities: the cosine of sentence embeddings, and entailment."""

from collections.abc import Callable, Sequence
from itertools import permutations

import numpy as np

from guardrail.base.errors import PolicyError, unknown
from guardrail.uncertainty.baselines import ENTAILS
from guardrail.uncertainty.random_walk import Array

from .networks import ENTAILMENT_MODEL, RELATIONS, Classifier, Encoder, shared

__all__ = ["Embedding", "Entailment"]

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_SCALES: dict[str, Callable[[Array], Array]] = {
    "shifted": lambda cosine: (1 + cosine) / 2,
    "absolute": np.abs,
}


class Embedding:
    """The cosine of sentence embeddings, brought to 0..1.

    The ``shifted`` scale is the paper's, (1 + cos) / 2. Its authors' code uses ``absolute``, |cos|.
    """

    def __init__(
        self, model: str = EMBEDDING_MODEL, *, scale: str = "shifted", device: str | None = None
    ) -> None:
        if scale not in _SCALES:
            raise PolicyError(unknown("scale", scale, _SCALES))
        self._scale = scale
        self._encoder = shared(Encoder, model, device)

    async def prepare(self) -> None:
        await self._encoder.prepare()

    def __call__(self, texts: Sequence[str], question: str = "") -> Array:
        vectors = self.vectors(texts)
        return _SCALES[self._scale]((vectors @ vectors.T).clip(-1, 1))

    def vectors(self, texts: Sequence[str]) -> Array:
        """One vector of length 1 for each text."""
        return self._encoder.outputs(texts)


class Entailment:
    """The probability that one answer entails the other, averaged over both directions."""

    def __init__(self, model: str = ENTAILMENT_MODEL, *, device: str | None = None) -> None:
        self._classifier = shared(Classifier, model, device)

    async def prepare(self) -> None:
        await self._classifier.prepare()

    def __call__(self, texts: Sequence[str], question: str = "") -> Array:
        entails = self.relations(texts, question)[..., ENTAILS]
        return (entails + entails.T) / 2

    def relations(self, texts: Sequence[str], question: str = "") -> Array:
        """[i, j] holds the probabilities that text i entails, is neutral to and contradicts j."""
        # A bare "Paris" states nothing without its question. Later lines are other wordings.
        asked = question.partition("\n")[0]
        stated = [f"{asked} {text.strip()}".strip() for text in texts]
        relations = np.zeros((len(texts), len(texts), len(RELATIONS)))
        relations[..., ENTAILS] = 1
        if pairs := [
            (i, j) for i, j in permutations(range(len(texts)), 2) if stated[i] != stated[j]
        ]:
            compared = [(stated[i], stated[j]) for i, j in pairs]
            self._classifier.require_fit(compared)
            relations[tuple(zip(*pairs, strict=True))] = self._classifier.outputs(compared)
        return relations
