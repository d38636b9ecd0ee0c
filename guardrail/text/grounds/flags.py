"""Keys that are switched on or off. `"wifi": false` has the word, and says the opposite."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from guardrail.text.account import Account
from guardrail.text.language import Language
from guardrail.text.parts import Part
from guardrail.text.terms import CONTENT, END, Kind, Term, terms
from guardrail.text.words import normalise

_KEY_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[_.]")
_SETTING = re.compile(r"([^\W\d][\w -]{0,40}?)\s*[:= ]\s*(\w+)\.?")
_SHORT = 20  # characters; a longer value is prose
_SAID_ELSEWHERE = 0.4


class Flag(NamedTuple):
    part: Part
    state: Literal["on", "off", "unknown"]
    key: str


def spelt_out(key: str) -> str:
    """`outdoorSeating` and `outdoor_seating` are "outdoor seating"."""
    return _KEY_BREAK.sub(" ", key).lower()


class Flags:
    """The flags in JSON fields, table cells and `key: value` lines."""

    def __init__(self, sources: Account) -> None:
        self._sources, language = sources, sources.language
        flags = [flag for part in sources.parts for flag in _flags(part, language)]
        self.parts = {flag.part for flag in flags}
        stems = {
            key: [term.stem for term in terms(key, language) if term.kind in CONTENT]
            for key in {flag.key for flag in flags}
        }
        keys_with = Counter(stem for own in stems.values() for stem in set(own))
        self._named: dict[str, dict[str, Flag]] = defaultdict(dict)
        for flag in flags:
            # A key goes by its last word that no other key has, or closed up: "Wi Fi", "Take Out".
            own = [stem for stem in stems[flag.key] if keys_with[stem] == 1] or stems[flag.key]
            telling = [stem for stem in own if len(stem) > 3 and stem not in language.framing]
            for name in (language.stem("".join(flag.key.split()[-2:]) or "-"), *telling[-1:]):
                self._named[name].setdefault(flag.state, flag)

    def against(self, part: Part) -> Iterator[tuple[str, float, Part]]:
        """What a part says against the flags, such as "affirms_off"; how surely; and the flag."""
        for stems, is_denied in _runs(part.terms, self._sources.language) if self._named else ():
            for before, stem in pairwise(["", *stems]):
                states = self._named.get(stem) or self._named.get(before + stem)
                if not states or ("off" if is_denied else "on") in states:
                    continue
                flag = states.get("unknown") or next(iter(states.values()))
                kind = f"{'denies' if is_denied else 'affirms'}_{flag.state}"
                others = (each for each in self._sources.having(stem) if each not in self.parts)
                in_prose = any(map(_is_prose, others))
                yield (
                    kind,
                    _SAID_ELSEWHERE if in_prose and kind != "denies_unknown" else 1,
                    flag.part,
                )


def _is_prose(part: Part) -> bool:
    if part.field:
        return len(part.text) > _SHORT
    return not (part.block and part.block.kind == "header")


def _flags(part: Part, language: Language) -> Iterator[Flag]:
    if part.field:
        settings = [(step, part.text) for step in part.field.path[-1:] if isinstance(step, str)]
    elif part.block and part.block.kind == "row":
        settings = [
            (m[1], m[2]) for cell in part.text.split(", ") if (m := _SETTING.fullmatch(cell))
        ]
    else:
        lines = (line.strip() for line in part.text.splitlines() if re.search("[:=]", line))
        settings = [(m[1], m[2]) for line in lines if (m := _SETTING.fullmatch(line))]
    for key, value in settings:
        word = normalise(value[:_SHORT])
        if word in language.absent or word in language.no:
            yield Flag(part, "off", spelt_out(key))
        elif word in language.unknown:
            yield Flag(part, "unknown", spelt_out(key))
        elif word in language.yes:
            yield Flag(part, "on", spelt_out(key))


def _runs(found: Sequence[Term], language: Language) -> Iterator[tuple[list[str], bool]]:
    """Runs of stems, and whether each is denied. A negation covers the list that it stands in."""
    run: list[str] = []
    is_denied = has_verb = False
    joins = language.and_words | language.or_words
    for term, following in pairwise([*found, END]):
        is_denied |= term.kind is Kind.NEGATION
        has_verb |= term.stem in language.copulas
        if term.kind in CONTENT:
            run.append(term.stem)
        links = term.kind is Kind.PAUSE or term.stem in language.and_words
        starts_anew = (
            following.kind in (Kind.FUNCTION, Kind.NEGATION) and following.stem not in joins
        )
        if term.kind is Kind.STOP or term.stem in language.turns or (links and starts_anew):
            yield run, is_denied
            run, is_denied, has_verb = [], False, False
        elif term.kind is Kind.NEGATION and run and not has_verb and following.kind in CONTENT:
            yield run, False  # in "it has parking and offers no WiFi", the parking stands
            run = []
