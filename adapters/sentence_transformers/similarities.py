"""Neural similarities: the cosine of sentence embeddings, and entailment."""

from collections.abc import Callable, Sequence
from itertools import permutations

import numpy as np

from guardrail.base.errors import PolicyError, unknown
from guardrail.uncertainty.baselines import ENTAILS
from guardrail.uncertainty.random_walk import Array

from .networks import ENTAILMENT_MODEL, RELATIONS, Classifier, Encoder, shared

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_SCALES: dict[str, Callable[[Array], Array]] = {
    "shifted": lambda cosine: (1 + cosine) / 2,
    "absolute": np.abs,
}


class Embedding:
    """Answer similarity as the cosine of sentence embeddings, scaled to lie between 0 and 1.

    A long answer is embedded in pieces, which are averaged. The weights load before the first
    request, outside its deadline, and detectors that name the same model share it.

    Args:
        model: The hub name or folder of a sentence-transformers model.
        scale: `shifted` is the Inv-Entropy paper's (1 + cos) / 2. `absolute` is |cos|, which its
            authors' code uses.
        device: Where the model runs, such as `cpu`. By default the accelerator, if there is one.

    Raises:
        PolicyError: If `scale` is unknown, or the `local` extra is missing.
    """

    def __init__(
        self, model: str = EMBEDDING_MODEL, *, scale: str = "shifted", device: str | None = None
    ) -> None:
        if scale not in _SCALES:
            raise PolicyError(unknown("scale", scale, _SCALES))
        self._scale = scale
        self._encoder = shared(Encoder, model, device)

    async def prepare(self) -> None:
        """Load the model, unless it is loaded already.

        Raises:
            PolicyError: If it cannot be loaded.
        """
        await self._encoder.prepare()

    def __call__(self, texts: Sequence[str], question: str = "") -> Array:
        """Return the matrix of pairwise similarities of `texts`. `question` is not used."""
        vectors = self.vectors(texts)
        return _SCALES[self._scale]((vectors @ vectors.T).clip(-1, 1))

    def vectors(self, texts: Sequence[str]) -> Array:
        """Embed texts.

        Args:
            texts: The texts, of any length.

        Returns:
            One vector of length 1 for each text.
        """
        return self._encoder.outputs(texts)


class Entailment:
    """Answer similarity as the probability of entailment, averaged over both directions.

    The weights load and are shared as those of `Embedding` are.

    Args:
        model: The hub name or folder of an NLI model with the labels entailment, neutral and
            contradiction, in any order.
        device: Where the model runs, such as `cpu`. By default the accelerator, if there is one.

    Raises:
        PolicyError: If the `local` extra is missing.
    """

    def __init__(self, model: str = ENTAILMENT_MODEL, *, device: str | None = None) -> None:
        self._classifier = shared(Classifier, model, device)

    async def prepare(self) -> None:
        """Load the model, unless it is loaded already.

        Raises:
            PolicyError: If it cannot be loaded.
        """
        await self._classifier.prepare()

    def __call__(self, texts: Sequence[str], question: str = "") -> Array:
        """Return the matrix of pairwise similarities of `texts`, which answer `question`."""
        entails = self.relations(texts, question)[..., ENTAILS]
        return (entails + entails.T) / 2

    def relations(self, texts: Sequence[str], question: str = "") -> Array:
        """Classify each ordered pair of answers.

        Args:
            texts: The answers.
            question: What they answer. Its first line is put before each of them.

        Returns:
            An array whose `[i, j]` holds the probabilities that text i entails, is neutral to and
            contradicts text j.

        Raises:
            CheckFailed: If a pair is too long for the model.
        """
        # A bare "Paris" needs its question. Only its first line is used; the rest are rewordings.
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
