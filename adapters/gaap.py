"""GAAP, the genetic perturber of the Inv-Entropy paper (arXiv 2506.09684), for English questions.

Related words are read from WordNet's database files, whose format is given in wndb(5). NLTK's
reader needs the file `lexnames`, which Debian's package leaves out, and a downloaded corpus.
"""

import math
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import zip_longest
from pathlib import Path
from random import Random
from typing import TypeAlias

from pydantic import Field, ValidationError

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import PolicyError
from guardrail.base.options import Number, Options, Whole
from guardrail.policy.yaml import first_problem
from guardrail.text.language import language
from guardrail.text.question import LITERAL, distinct

from .sentence_transformers.similarities import EMBEDDING_MODEL, Embedding

_DEBIAN = "/usr/share/wordnet"
# For each part of speech, the regular endings and what they become in the base form.
_ENDINGS = {
    "noun": "s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y",
    "verb": "s: ies:y es:e es: ed:e ed: ing:e ing:",
    "adj": "er: est: er:e est:e",
    "adv": "",
}
_BROADER_OR_NARROWER = ("@", "~")
_SENSES = 2  # later senses are rare, and mostly change the subject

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
    """Rewords a question by deleting its key words or swapping them for related words from WordNet.

    It calls no language model, and it can change the meaning. Quoted text, numbers and negations
    are kept. The same question and `seed` always give the same wordings.

    Keyword Args:
        key_share (float): The share of content words that may change, up to 8 words. Default 0.5.
        generations (int): The most generations, the first included. Default 5.
        parents (int): How many wordings are drawn from each generation to breed. Default 6.
        every (int): The paper's tau. Probes are drawn evenly from the first generation and each
            tau-th after it. Default 2.
        min_similarity (float): Breeding stops once no wording has this cosine with the question.
            Default 0.7.
        seed (int): The seed of the random choices. Default 0.
        wordnet (str): WordNet 3's `dict` folder. By default `WNSEARCHDIR`, or else Debian's.
        model (str): The hub name or folder of the embedding model.
        device (str): Where that model runs, such as `cpu`.

    Raises:
        PolicyError: If an option is invalid, or WordNet or the `local` extra is missing.
    """

    def __init__(self, **options: object) -> None:
        try:
            self._settings = settings = _Settings.model_validate(options)
        except ValidationError as error:
            raise PolicyError(f"gaap: {first_problem(error)}") from None
        self._embedding = Embedding(settings.model, device=settings.device)
        self._wordnet = _find_wordnet(settings.wordnet)
        self._is_prepared = False

    async def prepare(self) -> None:
        if not self._is_prepared:
            await self._embedding.prepare()
            await in_thread(self._wordnet.related, "word")  # the first look-up reads the index
            self._is_prepared = True

    def __call__(self, question: str, count: int) -> list[str]:
        """Up to `count` wordings, drawn evenly from each `every`-th generation."""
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
        """Find the content words whose embeddings are nearest the question's, like KeyBERT."""
        places = [
            at for at, word in enumerate(pieces) if word.isalpha() and word.lower() not in _KEPT
        ]
        closeness = self._closeness(question, [pieces[at] for at in places])
        ranked = [at for _, at in sorted(zip(closeness, places, strict=True), reverse=True)]
        return ranked[: min(math.ceil(len(ranked) * self._settings.key_share), _MOST_KEY_WORDS)]

    def _changes(self, wording: _Wording, at: int) -> list[_Wording]:
        """Return the variants with one word deleted, or replaced by each related word."""
        swaps = self._wordnet.related(wording[at])[:_MOST_SWAPS]
        return [(*wording[:at], word, *wording[at + 1 :]) for word in ("", *swaps)]

    def _closeness(self, question: str, texts: Sequence[str]) -> list[float]:
        vectors = self._embedding.vectors([question, *texts])
        return [float(cosine) for cosine in vectors[1:] @ vectors[0]]


def _text(wording: _Wording) -> str:
    """Join the pieces, without the space that stood before a deleted word."""
    following = zip_longest(wording, wording[1:])
    return "".join(piece for piece, after in following if (piece, after) != (" ", "")).strip()


def _find_wordnet(folder: str | None) -> "_WordNet":
    """The database in `folder`, else in WNSEARCHDIR, else where Debian puts it."""
    path = Path(folder or os.environ.get("WNSEARCHDIR") or _DEBIAN).expanduser()
    for name in (n for part in _ENDINGS for n in (f"index.{part}", f"data.{part}", f"{part}.exc")):
        if not (path / name).is_file():
            raise PolicyError(
                f"gaap needs WordNet, and {path} has no {name}. Run `apt install wordnet-base`, "
                "or set the option wordnet to the dict folder of WordNet 3."
            )
    return _opened(path)


class _WordNet:
    def __init__(self, folder: Path) -> None:
        self._parts = [_PartOfSpeech(folder, name) for name in _ENDINGS]

    def related(self, word: str) -> list[str]:
        """Synonyms, hypernyms and hyponyms, in the part of speech where the word is commonest."""
        word = word.lower().replace(" ", "_")
        readings = [(part, base) for part in self._parts for base in part.base_forms(word)]
        if not readings:
            return []
        part, base = max(readings, key=lambda reading: reading[0].commonness(reading[1]))
        others = (other for other in part.related(base) if other.lower() not in (word, base))
        return [other.replace("_", " ") for other in dict.fromkeys(others)]


class _PartOfSpeech:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    def base_forms(self, word: str) -> list[str]:
        rules = (rule.split(":") for rule in _ENDINGS[self._name].split())
        regular = [word.removesuffix(old) + new for old, new in rules if word.endswith(old)]
        forms = [word, *(self._irregular.get(word, "").split() or regular)]
        return [form for form in forms if form in self._index]

    def commonness(self, base: str) -> int:
        """How many of the word's senses were seen in WordNet's tagged texts."""
        fields = self._index[base].split()
        return int(fields[-int(fields[1]) - 1])

    def related(self, base: str) -> Iterator[str]:
        fields = self._index[base].split()
        for offset in fields[-int(fields[1]) :][:_SENSES]:
            synonyms, neighbours = self._synset(offset)
            yield from synonyms
            yield from (self._synset(neighbour)[0][0] for neighbour in neighbours)

    def _synset(self, offset: str) -> tuple[list[str], list[str]]:
        """A sense's words, and the offsets of its hypernyms and hyponyms."""
        with (self._folder / f"data.{self._name}").open("rb") as file:
            file.seek(int(offset))
            fields = file.readline().decode().split()
        end = 4 + 2 * int(fields[3], 16)
        pointers = range(end + 1, end + 1 + 4 * int(fields[end]), 4)
        return (
            [word.partition("(")[0] for word in fields[4:end:2]],
            [fields[at + 1] for at in pointers if fields[at] in _BROADER_OR_NARROWER],
        )

    @cached_property
    def _index(self) -> dict[str, str]:
        return self._by_first_word(f"index.{self._name}")

    @cached_property
    def _irregular(self) -> dict[str, str]:
        return self._by_first_word(f"{self._name}.exc")

    def _by_first_word(self, name: str) -> dict[str, str]:
        lines = (self._folder / name).read_text("utf-8").splitlines()
        return {word: rest for word, _, rest in (line.partition(" ") for line in lines) if word}


_opened = cache(_WordNet)
