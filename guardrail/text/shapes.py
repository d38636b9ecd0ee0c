"""Put words into the classes that a language's file lists, and match clauses with shapes.

A shape is a row of steps that must cover a whole clause, such as "SPEAKER NOT KNOWING ...".
Words that say nothing (articles, auxiliaries, the class FILLER) may stand between its steps.

    CLASS, word   one or more words of that class, or that very word
    a|b           either
    a?            perhaps
    ~             a topic: a few words with no subject, auxiliary, negation or STAKE among them
    ...           any words
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple, TypeAlias

from guardrail.text.language import Language
from guardrail.text.words import HIRAGANA, KATAKANA, UNSPACED, normalise, unify

Tags: TypeAlias = frozenset[str]
"""A word or phrase as it is written in lower case, and its classes in capitals."""

_ONE_BY_ONE = UNSPACED + HIRAGANA + KATAKANA
_TOKEN = re.compile(
    r"(?:https?://|www\.)\S*[\w/]|\w[\w.+-]{0,63}@[\w.-]*\w|\d+(?:[.,:]\d+)*"
    r"|(?<=\w )(?:\"[^\"]{1,200}\"|“[^“”]{1,200}”|«[^«»]{1,200}»)"  # quoted words are not meant
    rf"|n't|[^\W\d{_ONE_BY_ONE}]+?(?=n't)|[^\W\d{_ONE_BY_ONE}]+|[{_ONE_BY_ONE}]"
    r"|[,;:()、—–!?。]|\.(?!\w)|(?<= )-(?= )"
)
_PAUSES = frozenset(",;:()、—–!?。.-")
_NO_TOPIC = frozenset({"SUBJECT", "AUXILIARY", "NOT", "STAKE"})
_LONGEST_TOPIC = 14


class _Step(NamedTuple):
    choices: Tags
    is_optional: bool


class Lexicon:
    """The classes and shapes of one language."""

    def __init__(self, language: Language) -> None:
        self._language = language
        self._phrases: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self._stems: dict[str, set[str]] = defaultdict(set)
        for name, entries in language.classes.items():
            for entry in entries.split():
                if entry.endswith("*"):
                    self._stems[language.stem(entry[:-1])].add(name)
                else:
                    self._phrases[tuple(_tokens(entry.replace("_", " ").lower()))].add(name)
        self._lengths: dict[str, list[int]] = defaultdict(list)
        for phrase in sorted(self._phrases, key=len, reverse=True):
            if len(phrase) > 1 and len(phrase) not in self._lengths[phrase[0]]:
                self._lengths[phrase[0]].append(len(phrase))
        self._shapes = {
            kind: [[_step(step) for step in shape.split()] for shape in shapes]
            for kind, shapes in language.shapes.items()
        }
        self._word = lru_cache(maxsize=8192)(self._classify)

    def tag(self, text: str) -> list[Tags]:
        """Each word, or the longest listed phrase that starts with it."""
        written = _tokens(text)
        lower = tuple(token.lower() for token in written)
        tagged, at = [], 0
        while at < len(written):
            phrases = (lower[at : at + length] for length in self._lengths.get(lower[at], ()))
            phrase = next((each for each in phrases if each[1:] and each in self._phrases), None)
            tagged.append(frozenset(self._phrases[phrase]) if phrase else self._word(written[at]))
            at += len(phrase) if phrase else 1
        return tagged

    def fits(self, kind: str, clause: Sequence[Tags]) -> bool:
        """Whether the clause has one of the shapes of this kind."""
        present = frozenset({"~", "..."}).union(*clause)
        return any(
            all(step.is_optional or not present.isdisjoint(step.choices) for step in shape)
            and _covers(shape, clause)
            for shape in self._shapes[kind]
        )

    def _classify(self, token: str) -> Tags:
        if token in _PAUSES:
            return frozenset({"PAUSE", token})
        language, word = self._language, token.lower()
        plain = normalise(word)
        found = {word, *self._phrases.get((word,), ())}
        if plain in language.negations or word == "n't":
            found.add("NOT")
        elif plain in language.and_words or plain in language.or_words:
            found |= {"AND", "FILLER"}
        elif plain in language.conjunctions:
            found.add("TURN")
        elif plain in language.function_words and "OTHERS" not in found:
            found.add("FILLER")
        else:
            found |= self._stems.get(language.stem(word), set())
            if token[0].isupper() and len(found) == 1:
                found.add("NAME")
        if "AUXILIARY" in found:
            found.add("FILLER")
        return frozenset(found)


@cache
def lexicon(language: Language) -> Lexicon:
    return Lexicon(language)


def has(clause: Sequence[Tags], *classes: str) -> bool:
    """Whether some word of the clause is in one of these classes."""
    return any(not tags.isdisjoint(classes) for tags in clause)


def is_topic(clause: Sequence[Tags]) -> bool:
    """Whether the words only name something, as far as one can tell without parsing."""
    return len(clause) <= _LONGEST_TOPIC and not has(clause, *_NO_TOPIC)


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(unify(text))


def _step(written: str) -> _Step:
    return _Step(frozenset(written.rstrip("?").split("|")), written.endswith("?"))


def _covers(shape: Sequence[_Step], clause: Sequence[Tags]) -> bool:
    """Follow all the places that the steps so far can have reached."""
    reached = {0}
    for step in shape:
        moved = {end for at in reached for end in _ends(step.choices, clause, at)}
        reached = moved | reached if step.is_optional else moved
    return any(all("FILLER" in tags for tags in clause[at:]) for at in reached)


def _ends(choices: Tags, clause: Sequence[Tags], start: int) -> Iterator[int]:
    if "..." in choices:
        yield from range(start, len(clause) + 1)
    elif "~" in choices:
        yield from (end for end in range(start, len(clause) + 1) if is_topic(clause[start:end]))
    else:
        for at in range(start, len(clause)):
            if not choices.isdisjoint(clause[at]):
                yield at + 1
            elif "FILLER" not in clause[at] or (start and "SUBJECT" in clause[at]):
                return  # a new subject starts a new clause: "I am sure it is not covered"
