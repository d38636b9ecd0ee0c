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
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from guardrail.base.memory import once
from guardrail.text.language import Language
from guardrail.text.words import HIRAGANA, KATAKANA, UNSPACED, normalise, unify

Tags: TypeAlias = frozenset[str]
"""A word or phrase as it is written in lower case, and its classes in capitals."""

_ONE_BY_ONE = UNSPACED + HIRAGANA + KATAKANA
_TOKEN = re.compile(
    r"[A-Za-z]++(?=[ ,]|\.?$)|"  # this only speeds up the usual case
    r"(?:https?://|www\.)\S*[\w/]|\w[\w.+-]{0,63}@[\w.-]*\w|\d+(?:[.,:]\d+)*"
    r"|(?<=\w )(?:\"[^\"]{1,200}\"|“[^“”]{1,200}”|«[^«»]{1,200}»)"  # quoted words are not meant
    rf"|n't|[^\W\d{_ONE_BY_ONE}]+?(?=n't)|[^\W\d{_ONE_BY_ONE}]+|[{_ONE_BY_ONE}]"
    r"|[,;:()、—–!?。]|\.(?!\w)|(?<= )-(?= )"
)
_PAUSES = frozenset(",;:()、—–!?。.-")
_NO_TOPIC = frozenset({"SUBJECT", "AUXILIARY", "NOT", "STAKE"})
_LONGEST_TOPIC = 14
_ANY = "..."
_COMMONPLACE = frozenset({"FILLER", "AUXILIARY", "SUBJECT", "NAME", "AND"})


class _Step(NamedTuple):
    choices: Tags
    is_optional: bool


class _Shape(NamedTuple):
    kind: str
    steps: list[_Step]
    needs: list[Tags]
    """A clause must have a word from each of these."""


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
        self._needing: dict[str, list[_Shape]] = defaultdict(list)
        for kind, shapes in language.shapes.items():
            for shape in (_shape(kind, written) for written in shapes):
                # Filed under its most telling step, it is tried on few of the clauses.
                for tag in min(
                    shape.needs, key=lambda each: len(each & _COMMONPLACE), default=[_ANY]
                ):
                    self._needing[tag].append(shape)
        self._word = lru_cache(maxsize=8192)(self._classify)

    def tag(self, text: str) -> list[Tags]:
        """Each word, or the longest listed phrase that starts with it."""
        written = _tokens(text)
        lower = tuple(map(str.lower, written))
        tagged: list[Tags] = []
        done = 0
        for at in [at for at, word in enumerate(lower) if word in self._lengths]:
            for length in self._lengths[lower[at]] if at >= done else ():
                if len(phrase := lower[at : at + length]) == length and phrase in self._phrases:
                    tagged += [*map(self._word, written[done:at]), frozenset(self._phrases[phrase])]
                    done = at + length
                    break
        return [*tagged, *map(self._word, written[done:])]

    def fits(self, kind: str, clause: Sequence[Tags]) -> bool:
        """Whether the clause has one of the shapes of this kind."""
        return kind in self.kinds_of(clause)

    def kinds_of(self, clause: Sequence[Tags]) -> set[str]:
        """The kinds of all the shapes that a clause has."""
        present = {_ANY}.union(*clause)
        return {
            shape.kind
            for tag in present & self._needing.keys()
            for shape in self._needing[tag]
            if not any(map(present.isdisjoint, shape.needs)) and _covers(shape.steps, clause)
        }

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


@once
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


def _shape(kind: str, written: str) -> _Shape:
    steps = [_Step(frozenset(s.rstrip("?").split("|")), s.endswith("?")) for s in written.split()]
    needed = (step.choices for step in steps if not step.is_optional)
    return _Shape(kind, steps, [each for each in needed if each.isdisjoint(("~", _ANY))])


def _covers(shape: Sequence[_Step], clause: Sequence[Tags]) -> bool:
    """Follow all the places that the steps so far can have reached."""
    reached = {0}
    for step in shape:
        moved = {end for at in reached for end in _ends(step.choices, clause, at)}
        if not (reached := moved | reached if step.is_optional else moved):
            return False
    return any(all("FILLER" in tags for tags in clause[at:]) for at in reached)


def _ends(choices: Tags, clause: Sequence[Tags], start: int) -> Iterator[int]:
    if _ANY in choices:
        yield from range(start, len(clause) + 1)
    elif "~" in choices:
        topic = takewhile(_NO_TOPIC.isdisjoint, clause[start : start + _LONGEST_TOPIC])
        yield from range(start, start + len(list(topic)) + 1)
    else:
        for at in range(start, len(clause)):
            if not choices.isdisjoint(clause[at]):
                yield at + 1
            elif "FILLER" not in clause[at] or (start and "SUBJECT" in clause[at]):
                return  # a new subject starts a new clause: "I am sure it is not covered"
