"""Load each model once, for all the similarities and checkers that name it."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np
from pydantic import BaseModel, Field

from guardrail.base.concurrency import in_thread, stop_if_abandoned
from guardrail.base.errors import CheckFailed, PolicyError, needs_extra
from guardrail.uncertainty.random_walk import Array

from .windows import Window

T = TypeVar("T")

ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
RELATIONS = ("entail", "neutral", "contradict")
SHIPPED = Path(__file__).with_name("adapter")
SETTINGS = "checker.json"
_REMEMBERED = 4096


class Settings(BaseModel):
    """What the checker needs to know of an adapter. It is kept in the adapter's folder."""

    version: Literal[1] = 1
    base: str
    revision: str | None = None
    layers: int | None = None
    window: int = Field(1024, ge=32)
    languages: tuple[str, ...] = ("en",)
    scale: float = 1
    """With `shift`, it turns a logit into the calibrated log-odds that a part is unsupported."""
    shift: float = 0

    @classmethod
    def of(cls, adapter: Path) -> Self:
        try:
            return cls.model_validate_json((adapter / SETTINGS).read_bytes())
        except ValueError:
            raise PolicyError(
                f"{adapter / SETTINGS} is damaged, or from a later release. "
                "Train the adapter again, or upgrade guardrail."
            ) from None


class _Network(Generic[T]):
    """A model that loads on first use, serves one thread at a time, and remembers its outputs."""

    kind: str

    def __init__(self, name: str, device: str | None) -> None:
        self._name, self._device = name, device
        self._model: Any = None
        self._lock = threading.RLock()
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
        with _loading(self._name):
            import sentence_transformers

            # A checkpoint's own float16 would be many times slower on a CPU.
            return getattr(sentence_transformers, self.kind)(
                self._name, device=self._device, model_kwargs={"dtype": "float32"}
            )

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
    """For a premise and a hypothesis, the probability of each of `RELATIONS`.

    A model with two labels never finds a contradiction: what it does not entail is neutral.
    """

    kind = "CrossEncoder"

    def _load(self) -> Any:
        model = super()._load()
        # Find the labels by name, as models differ in their order.
        labels = [name.lower() for _, name in sorted(model.config.id2label.items())]
        ends = np.array([[name.startswith(r) for r in RELATIONS[::2]] for name in labels])
        if len(labels) not in (2, 3) or ends[:, 0].sum() != 1:
            raise PolicyError(
                f'"{self._name}" has the labels {", ".join(labels)}. Choose a model whose labels '
                f"are entailment, neutral and contradiction, such as {ENTAILMENT_MODEL}, or "
                "entailment and one other."
            )
        self._relations = np.insert(ends, 1, ~ends.any(1), axis=1)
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
        return [*found @ self._relations]


class Reader(_Network[Window]):
    """The checker's model: an adapter, or any NLI model.

    For each part in a window it gives the probabilities that the part is supported, that it is
    contradicted, that it claims nothing, and that it urges the reader to get help.
    """

    def __init__(self, name: str, base: str | None, device: str | None) -> None:
        super().__init__(name, device)
        self._folder = Path(name).expanduser()
        self.is_adapter = (self._folder / SETTINGS).is_file()
        self._settings = Settings.of(self._folder) if self.is_adapter else Settings(base=name)
        self.languages = self._settings.languages
        if base and not self.is_adapter:
            raise PolicyError(f'`base` is for an adapter, and "{name}" has no {SETTINGS}')
        if base:
            self._settings.base, self._settings.revision = str(Path(base).expanduser()), None

    @contextmanager
    def turn(self) -> Iterator[Self]:
        """Keep the model for one whole check. Taking turns by window would make all checks late."""
        with self._loaded():
            stop_if_abandoned()
            yield self

    def _load(self) -> Any:
        if self.is_adapter:
            model = load_tagger(self._settings, self._folder, self._device)
            model.freeze()
            self.tokenizer, self.window = model.tokenizer, self._settings.window
            return model
        classifier = shared(Classifier, self._name, self._device)
        with classifier._loaded() as model:
            # A copy, since a tokenizer keeps the padding and truncation of its last call.
            self.tokenizer, self.window = deepcopy(model.tokenizer), min(model.max_seq_length, 512)
        return classifier

    def _run(self, inputs: list[Window]) -> Sequence[Array]:
        stop_if_abandoned()
        if not self.is_adapter:
            relations = self._model.outputs([window[:2] for window in inputs])
            return [
                np.array([[entails, contradicts, 0, 0]]) for entails, _, contradicts in relations
            ]
        found = []
        for logits in map(self._model.logits, inputs):
            logits[:, 0] = logits[:, 0] * self._settings.scale + self._settings.shift
            doubt, contradicted, *roles = logits.sigmoid().numpy().T
            found.append(np.column_stack([1 - doubt, doubt * contradicted, *roles]))
        return found


N = TypeVar("N", Encoder, Classifier)
_networks: dict[tuple[type, str, str | None], Any] = {}
_reader = cache(Reader)


def shared(kind: type[N], name: str, device: str | None) -> N:
    """Return the one shared instance of a model, so that detectors share its cached outputs."""
    if not (isinstance(name, str) and name and isinstance(device, str | None)):
        raise PolicyError("model and device are names, as in {device: cpu}")
    require_extra()
    network: N = _networks.setdefault((kind, name, device), kind(name, device))
    return network


def reader_of(name: str | None, base: str | None, device: str | None) -> Reader:
    """Return the one shared instance of a checker's model, which by default is the shipped one."""
    require_extra()
    return _reader(name or str(SHIPPED), base, device)


def load_tagger(settings: Settings, adapter: Path | None, device: str | None) -> Any:
    """Load a base model with the adapter in a folder, or with a new one."""
    with _loading(settings.base, settings.revision):
        from .tagger import Tagger

        return Tagger(settings.base, settings.revision, settings.layers, adapter, device)


def require_extra() -> None:
    """Raise a `PolicyError` with the install command, without importing, which takes seconds."""
    with needs_extra("local", "a neural similarity or checker"):
        for name in ("sentence_transformers", "peft", "py3langid"):
            if not find_spec(name):
                raise ModuleNotFoundError(name=name)


@contextmanager
def _loading(name: str, revision: str | None = None) -> Iterator[None]:
    from ..transformers.loading import bars_on_terminals_only

    try:
        with bars_on_terminals_only():
            yield
    except Exception as error:  # the hub, each file format and torch have errors of their own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        advice = "Check its name and device."
        if isinstance(error, OSError) and not (Path(name).exists() or name.startswith(("/", "."))):
            advice += f" To fetch it, run: hf download {name} --revision {revision or 'main'}"
        raise PolicyError(f'cannot load "{name}" ({cause}). {advice}') from error
