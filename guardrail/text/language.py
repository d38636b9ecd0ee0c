"""The words of each language, from the files in `languages/`, and which language a text is in.

A language with no file is read as English: by its numbers and its words as they are written.
"""

import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property, lru_cache, partial
from importlib.resources import files
from typing import Annotated, Any, TypeVar

import Stemmer
from pydantic import BaseModel, BeforeValidator, ConfigDict

from guardrail.base.memory import once, remembered
from guardrail.text.words import normalise, words

T = TypeVar("T")

# Japanese comes before Chinese, whose characters it shares.
_CODES = ("en", "de", "fr", "es", "ja", "zh", "ru", "hi")
_SAMPLE = 300  # characters that are enough to tell a language by
_NAME = re.compile(r"""(?:(?<=[\w,] )|(?<=")(?<!^"))[A-Z][a-z]+""")  # "El Paso" is not Spanish


def _listed(text: str) -> list[str]:
    return [normalise(word) for word in text.split()]


Words = Annotated[frozenset[str], BeforeValidator(_listed)]
Affixes = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class Form(BaseModel, frozen=True, extra="forbid"):
    pattern: str
    """For the whole question without its closing mark. "@NAME" stands for a piece."""
    becomes: tuple[str, ...]


class Rewording(BaseModel, frozen=True, extra="forbid"):
    """The rules of `reframe`. A language has only its own, and none from English."""

    swaps: tuple[str, ...] = ()
    """Pairs that can stand for each other. Case counts, so that names and titles stay."""
    frames: tuple[str, ...] = ()
    """What can be put around any whole question."""
    quiz_frames: tuple[str, ...] = ("Q: {}", "1. {}", "Q2) {}", "FAQ: {}")
    """What can be put around one that is the same whoever asks it, and whenever."""
    pieces: Mapping[str, str] = {}
    forms: tuple[Form, ...] = ()


class Language(BaseModel):
    """The word lists of one language file, in their normalised spelling."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    code: str
    stemmer: str | None = None
    """The name of its Snowball stemmer."""
    script: str | None = None
    """Matches a letter that no language before it uses."""
    decimal_comma: bool = False
    ordinal_stop: bool = False
    """Whether a full stop makes a number an ordinal, as in "das 14. Jahrhundert"."""

    yes: Words
    no: Words
    negations: Words
    negating_endings: Affixes
    respellings: tuple[str, ...]
    """Each is "phrase | phrase = what is read in its place"."""
    clitics: Affixes
    """Endings that are dropped, as in "it's"."""
    elisions: Affixes = ()
    """Beginnings that are dropped, as in "l'eau"."""
    or_words: Words
    and_words: Words
    choosing: Words
    """Words that offer a choice without an "or", as in "Between X and Y, which ...?"."""
    conjunctions: Words
    """They start a new clause."""
    copulas: Words
    function_words: Words
    telltales: Words = frozenset()
    """Words of short replies, one of which is enough to tell the language by."""

    months: tuple[str, ...]
    weekdays: tuple[str, ...]
    date_links: Words
    """What may stand between a day, its month and its year."""
    counting: Affixes = ()
    """The numbers from 0, in a language whose number words text2num does not read."""
    articles: Words
    """Before a unit they mean 1."""
    also_things: Words
    """Units before which an article is not 1, unless "of" follows: "a second try", "into a cup"."""
    rates: Words
    """After these, an article and a unit are a rate: "twice a day"."""
    ranges: Words
    """The number before one of these has the unit of the number after it."""
    roughly: Words
    minus: Words
    clock_words: Words
    cents: Words
    """A hundredth of whichever currency."""
    scales: Mapping[str, float]
    currencies: Mapping[str, str]
    units: Mapping[str, str]

    final_answers: tuple[str, ...]
    """Phrases that announce the result of a worked answer."""
    answers: tuple[str, ...]
    """Phrases that do so only after a calculation."""
    answer_keys: Words
    working_keys: Words
    """In JSON, the keys of a result and of the steps to it."""
    citations: Words
    """What a citation calls its source."""

    greetings: Words
    """Whole phrases, joined by "_". A draft of nothing else is not worth a check."""
    refusals: tuple[str, ...]
    hedges: tuple[str, ...]
    """Patterns for the commonest of each. They serve only where no judge reads the text."""
    turns: Words
    """Words such as "but", which lead from a refusal to an answer after all."""
    personal: Words
    """Words such as "my". `reframe` puts no quiz frame around a question that has one."""

    pronouns: Words
    """At the start of a sentence, they stand for something in the sentence before."""
    consequences: tuple[str, ...]
    """Openings of a sentence that follows from the one before."""
    sequence: Words
    """They open a step of a procedure."""
    procedures: Words
    """In a heading or a lead-in, they announce steps."""
    omission: tuple[str, ...]
    """What stands in the place of a step that was cut. The last is the language's own."""
    emergency: tuple[str, ...]
    """What stands in for advice to get urgent help that cannot be shown as it was written."""

    rewording: Rewording

    # There is one of each, and it is part of the key of every cached word.
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def stem(self, word: str) -> str:
        """The stem of a word as it is written. Stemmers need the accents that `normalise` drops."""
        return normalise(self._stemmer.stemWord(word.lower()) if self.stemmer else word)

    @cached_property
    def _stemmer(self) -> Any:
        return Stemmer.Stemmer(self.stemmer, 0)  # no cache of its own, which threads would share

    @cached_property
    def grammar(self) -> frozenset[str]:
        """The words that say nothing by themselves."""
        return self.function_words | self.or_words | self.and_words | self.conjunctions

    @cached_property
    def month_of(self) -> dict[str, int]:
        return _numbered(self.months, 12)

    @cached_property
    def weekday_of(self) -> dict[str, int]:
        return _numbered(self.weekdays, 7)


def _numbered(names: Iterable[str], cycle: int) -> dict[str, int]:
    return {name: n % cycle + 1 for n, spellings in enumerate(names) for name in _listed(spellings)}


@once
def language(code: str) -> Language:
    """Load a language's word lists, merged with those of English."""
    layers = [_file(code)] if code == "en" else [_file("en"), _file(code)]
    merged: dict[str, Any] = {"scales": {}, "currencies": {}, "units": {}}
    for layer in layers:
        for key, value in layer.items():
            if key == "scales":
                merged[key] |= {_key(w): n for names, n in value.items() for w in names.split()}
            elif key in ("currencies", "units"):
                merged[key] |= {
                    _key(w): unit for unit, names in value.items() for w in names.split()
                }
            elif key in ("prompts", "rewording"):
                continue
            elif key == "stemmer" or key not in merged:
                merged[key] = value
            else:
                merged[key] = merged[key] + (value if isinstance(value, list) else f" {value}")
    return Language(code=code, rewording=_file(code).get("rewording", {}), **merged)


def languages() -> list[Language]:
    """All that have a file, English first."""
    return [language(code) for code in _CODES]


def prompt_words(key: str, codes: Iterable[str] = _CODES) -> list[str]:
    """One list of `[prompts]`; by default from all the files, as a prompt often mixes languages."""
    lists = (_file(code).get("prompts", {}).get(key, "") for code in codes)
    return [entry.replace("_", " ") for listed in lists for entry in listed.split()]


def _key(spelling: str) -> str:
    return spelling if spelling != spelling.lower() else normalise(spelling)


def by_word(function: Callable[[Language, str], T]) -> Callable[[Language], Callable[[str], T]]:
    """Remember each language's results. A cache whose key is one string is twice as quick."""
    return cache(lambda language: lru_cache(maxsize=16384)(partial(function, language)))


def language_of(text: str, otherwise: Language | None = None) -> Language:
    """Detect the language by script or function words. A bare name or number gets `otherwise`."""
    return _language_of(text[:_SAMPLE], otherwise or language("en"))


@remembered
def _language_of(sample: str, fallback: Language) -> Language:
    found = words(_NAME.sub("", sample))
    for code, (script, _) in _marks().items():
        if script and not sample.isascii() and 5 * len(script.findall(sample)) > len(found):
            return language(code)
    pieces = [piece for word in found for piece in word.split("'")]
    counts = {code: sum(map(own.__contains__, pieces)) for code, (_, own) in _marks().items()}
    for code in _CODES:  # "Merci beaucoup" and "Keine Ahnung" have too few function words
        counts[code] += 2 * sum(map(_telltales(code).__contains__, pieces))
    best = max(counts, key=counts.__getitem__)
    # One foreign word, as in "Notre Dame" or "Die Hard", does not change the language.
    return language(best) if counts[best] > counts[fallback.code] + 1 else fallback


@cache
def _marks() -> dict[str, tuple[re.Pattern[str] | None, frozenset[str]]]:
    marks = {}
    for code in _CODES:
        own = _file(code)
        listed = " ".join(own.get(key, "") for key in ("function_words", "negations", "yes", "no"))
        script = re.compile(own["script"], re.IGNORECASE) if "script" in own else None
        marks[code] = script, frozenset(_listed(f"{listed} {own.get('conjunctions', '')}"))
    return marks


@cache
def _telltales(code: str) -> frozenset[str]:
    return frozenset(_listed(_file(code).get("telltales", "")))


@cache
def _file(code: str) -> dict[str, Any]:
    source = files("guardrail.text") / "languages" / f"{code}.toml"
    return tomllib.loads(source.read_text(encoding="utf-8"))
