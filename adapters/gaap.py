"""GAAP, the genetic perturber of the Inv-Entropy paper (arXiv 2506.09684), for English."""

import io
import math
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import zip_longest
from pathlib import Path
from random import Random
from typing import Any, TypeAlias

from pydantic import Field

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import PolicyError
from guardrail.base.options import Number, Options, Whole
from guardrail.text.language import language
from guardrail.text.question import LITERAL, distinct

from .sentence_transformers.similarities import EMBEDDING_MODEL, Embedding

# The question in pieces. A deleted word leaves an empty piece, so that all wordings line up.
_Wording: TypeAlias = tuple[str, ...]

_PIECE = re.compile(rf"{LITERAL.pattern}|\w+(?:['’-]\w+)*|.", re.DOTALL)
_KEPT = language("en").grammar | language("en").negations
_MOST_KEY_WORDS = 8
_MOST_SWAPS = 8  # for each word; "city" has hundreds of hyponyms
_SENSES = 2  # later senses are rare, and mostly change the subject
_READING = threading.Lock()  # NLTK's reader seeks in files that it keeps open


class GAAP(Options):
    """Rewords a question by deleting its key words or swapping them for related words from WordNet.

    It calls no language model, and it can change the meaning. Quoted text, numbers and negations
    are kept. The same question and `seed` always give the same wordings.

    Raises:
        PolicyError: If WordNet or the `local` extra is missing.
    """

    key_share: Number = Field(0.5, gt=0, le=1)
    """The share of content words that may change, up to 8 words."""
    generations: Whole = Field(5, ge=1, le=100)
    """The most generations, the first included."""
    parents: Whole = Field(6, ge=2, le=1000)
    """How many wordings are drawn from each generation to breed."""
    every: Whole = Field(2, ge=1)
    """The paper's tau. Probes are drawn evenly from the first generation and each tau-th after."""
    min_similarity: Number = Field(0.7, ge=0, le=1)
    """Breeding stops once no wording has this cosine with the question."""
    seed: Whole = 0
    """The seed of the random choices."""
    wordnet: str | None = None
    """WordNet 3's `dict` folder. By default `WNSEARCHDIR`, or else Debian's."""
    model: str = EMBEDDING_MODEL
    """The hub name or folder of the embedding model."""
    device: str | None = None
    """Where that model runs, such as `cpu`."""

    def model_post_init(self, _: Any) -> None:
        self._embedding = Embedding(self.model, device=self.device)
        self._folder = find_wordnet(self.wordnet)

    async def prepare(self) -> None:
        await self._embedding.prepare()
        await in_thread(related, "word", self._folder)  # the first look-up reads the index

    def __call__(self, question: str, count: int) -> list[str]:
        """Up to `count` wordings, drawn evenly from each `every`-th generation."""
        random = Random(f"{self.seed} {question}")
        generations = [*self._generations(question, random)][:: self.every]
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
        for _ in range(self.generations - 1):
            fitness = self._closeness(question, [_text(wording) for wording in population])
            if max(fitness) < self.min_similarity:
                return
            weights = [max(score, 1e-6) for score in fitness]
            parents = random.choices(population, weights, k=self.parents)
            children = []
            for mother, father in zip(parents[::2], parents[1::2], strict=False):
                cut = random.choice(keys)
                children += [mother[:cut] + father[cut:], father[:cut] + mother[cut:]]
            mutants = [random.choice(self._changes(c, random.choice(keys))) for c in children]
            population = list(dict.fromkeys([*parents, *children, *mutants]))
            yield population

    def _key_words(self, question: str, pieces: _Wording) -> list[int]:
        """Find the content words whose embeddings are nearest the question's, like KeyBERT."""
        places = [
            at for at, word in enumerate(pieces) if word.isalpha() and word.lower() not in _KEPT
        ]
        closeness = self._closeness(question, [pieces[at] for at in places])
        ranked = [at for _, at in sorted(zip(closeness, places, strict=True), reverse=True)]
        return ranked[: min(math.ceil(len(ranked) * self.key_share), _MOST_KEY_WORDS)]

    def _changes(self, wording: _Wording, at: int) -> list[_Wording]:
        """Return the variants with one word deleted, or replaced by each related word."""
        swaps = related(wording[at], self._folder)[:_MOST_SWAPS]
        return [(*wording[:at], word, *wording[at + 1 :]) for word in ("", *swaps)]

    def _closeness(self, question: str, texts: Sequence[str]) -> list[float]:
        vectors = self._embedding.vectors([question, *texts])
        return [float(cosine) for cosine in vectors[1:] @ vectors[0]]


def _text(wording: _Wording) -> str:
    """Join the pieces, without the space that stood before a deleted word."""
    following = zip_longest(wording, wording[1:])
    return "".join(piece for piece, after in following if (piece, after) != (" ", "")).strip()


def find_wordnet(folder: str | None) -> Path:
    """The database in `folder`, else in WNSEARCHDIR, else where Debian puts it."""
    path = Path(folder or os.environ.get("WNSEARCHDIR") or "/usr/share/wordnet").expanduser()
    if not (path / "data.noun").is_file():
        raise PolicyError(
            f"gaap needs WordNet, and {path} has no data.noun. Run `apt install wordnet-base`, "
            "or set the option wordnet to the dict folder of WordNet 3."
        )
    return path.resolve()


def related(word: str, folder: Path) -> list[str]:
    """Synonyms, hypernyms and hyponyms, in the part of speech that has the word's most senses."""
    word = word.lower().replace(" ", "_")
    with _READING:
        reader = _reader(folder)
        part = max("nvar", key=lambda part: len(reader.synsets(word, part)))
        own, names = (word, reader.morphy(word, part)), []
        for sense in reader.synsets(word, part)[:_SENSES]:
            neighbours = sorted([*sense.hypernyms(), *sense.hyponyms()])
            names += [*sense.lemma_names(), *(each.lemma_names()[0] for each in neighbours)]
    return [name.replace("_", " ") for name in dict.fromkeys(names) if name.lower() not in own]


@cache
def _reader(folder: Path) -> Any:
    import nltk

    class Reader(nltk.corpus.reader.WordNetCorpusReader):  # type: ignore[misc]
        """Reads Debian's package, which lacks the topics' names and the map to other versions."""

        def open(self, file: str) -> Any:
            topics = "".join(f"{number} topic 0\n" for number in range(45))
            return io.StringIO(topics) if file == "lexnames" else super().open(file)

        def map_wn(self, version: str = "") -> None:
            return None

    nltk.data.path.append(str(folder))  # NLTK reads only the folders that are listed there
    with warnings.catch_warnings(action="ignore"):  # that other languages are not available
        return Reader(str(folder), None)
