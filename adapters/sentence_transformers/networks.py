"""Load sentence-transformers' models once, for all similarities and checkers that name them."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Generic, TypeVar

import numpy as np

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import CheckFailed, PolicyError, needs_extra
from guardrail.uncertainty.random_walk import Array

T = TypeVar("T")

ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
RELATIONS = ("entail", "neutral", "contradict")
_REMEMBERED = 4096


class _Network(Generic[T]):
    """A model that loads on first use, serves one thread at a time, and remembers its outputs."""

    kind: str

    def __init__(self, name: str, device: str | None) -> None:
        self._name, self._device = name, device
        self._model: Any = None
        self._lock = threading.Lock()
        # Keyed by digest, so that no text outlives its decision here.
        self._recent: OrderedDict[bytes, Array] = OrderedDict()

    async def prepare(self) -> None:
        if self._model is None:
            await in_thread(self.outputs, ())

    def outputs(self, inputs: Sequence[T]) -> Array:
        keys = [hashlib.sha256(repr(item).encode()).digest() for item in inputs]
        with self._loaded():
            new = {k: item for k, item in zip(keys, inputs, strict=True) if k not in self._recent}
            if new:
                self._recent.update(zip(new, self._run([*new.values()]), strict=True))
            found = np.array([self._recent[key] for key in keys], dtype=np.float64)
            while len(self._recent) > _REMEMBERED:
                self._recent.popitem(last=False)
        return found

    @contextmanager
    def _loaded(self) -> Iterator[Any]:
        with self._lock:
            if self._model is None:
                self._model = self._load()
            yield self._model

    def _load(self) -> Any:
        with needs_extra("local", "a neural similarity or checker"):
            import sentence_transformers

            from ..transformers.loading import bars_on_terminals_only
        try:
            with bars_on_terminals_only():
                return getattr(sentence_transformers, self.kind)(self._name, device=self._device)
        except Exception as error:  # the hub, each file format and torch have errors of their own
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise PolicyError(
                f'cannot load "{self._name}" ({cause}). Check its name and device.'
            ) from error

    def _run(self, inputs: list[T]) -> Sequence[Array]:
        raise NotImplementedError


class Encoder(_Network[str]):
    kind = "SentenceTransformer"

    def _run(self, inputs: list[str]) -> Sequence[Array]:
        """Embed texts. One that is too long for the model gets the mean of its pieces."""
        pieces = [self._pieces(text) for text in inputs]
        flat = [piece for each in pieces for piece in each]
        vectors = iter(self._model.encode(flat, normalize_embeddings=True, show_progress_bar=False))
        sums = [np.sum([next(vectors) * (len(p) or 1) for p in each], axis=0) for each in pieces]
        return [total / np.linalg.norm(total) for total in sums]

    def _pieces(self, text: str) -> list[str]:
        room = self._model.max_seq_length - self._model.tokenizer.num_special_tokens_to_add()
        spans = self._model.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )["offset_mapping"]
        cuts = [start for start, _ in spans[room::room]]
        return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


class Classifier(_Network[tuple[str, str]]):
    """For a premise and a hypothesis, the probability of each of `RELATIONS`."""

    kind = "CrossEncoder"

    def _load(self) -> Any:
        model = super()._load()
        # Find the labels by name, as models differ in their order.
        labels = {int(column): name.lower() for column, name in model.config.id2label.items()}
        self._columns = [c for r in RELATIONS for c, name in labels.items() if name.startswith(r)]
        if len(self._columns) != len(RELATIONS):
            raise PolicyError(
                f'"{self._name}" has the labels {", ".join(labels.values())}. Choose a model whose '
                f"labels are entailment, neutral and contradiction, such as {ENTAILMENT_MODEL}."
            )
        return model

    def require_fit(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Fail the check if the model would have to cut a pair short."""
        with self._loaded() as model:
            tokens = model.tokenizer(*map(list, zip(*pairs, strict=True)), verbose=False)
        if (longest := max(map(len, tokens["input_ids"]))) > model.max_seq_length:
            raise CheckFailed(
                f"two answers have {longest} tokens with their question, and {self._name} reads "
                f"{model.max_seq_length}. For long answers, use the similarity added_words"
            )

    def _run(self, inputs: list[tuple[str, str]]) -> Sequence[Array]:
        found = self._model.predict(inputs, apply_softmax=True, show_progress_bar=False)
        return [*found[:, self._columns]]


N = TypeVar("N", Encoder, Classifier)
_networks: dict[tuple[type, str, str | None], Any] = {}


def shared(kind: type[N], name: str, device: str | None) -> N:
    """Return the one shared instance of a model, so that detectors share its cached outputs."""
    if not (isinstance(name, str) and name and isinstance(device, str | None)):
        raise PolicyError("model and device are names, as in {device: cpu}")
    with needs_extra("local", "a neural similarity or checker"):
        if not find_spec("sentence_transformers"):  # look without importing, which takes seconds
            raise ModuleNotFoundError(name="sentence_transformers")
    network: N = _networks.setdefault((kind, name, device), kind(name, device))
    return network
