"""Score each sentence or JSON field of a draft, to show which part of it is unstable."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from guardrail.text.terms import CONTENT, terms

Compare = Callable[[Sequence[str], str], NDArray[np.float64]]

_SENTENCE_END = re.compile(r"[.!?][\"'”’)*]{0,3}\s+(?![a-zа-я\s])|[。！？][」”]?\s*|\n\s*")
_ABBREVIATION = re.compile(
    r"(?:\b(?:[^\W\d]|Mrs?|Ms|Dr|St|Jr|Sr|Prof|Mt|vs|ca|Nr)|(?:^|\n) *\d\d?)\.\Z"
)
_FENCED = re.compile(r"```(?:json)?(.*)```", re.S | re.I)
_INDEX = re.compile(r"\[\d+\]")
_PLEASANTRY = re.compile(
    r"\W*(?:(?:sure|certainly|of course|(?:great|good) question)\W*$"
    r"|(?:i )?hope (?:this|that) helps|(?:please )?let me know|feel free to|is there anything)",
    re.I,
)
_COMMON = 8  # a stem in more sentences than this says little about which one corresponds


@dataclass(frozen=True)
class Part:
    """A sentence or field, and how far the other answers are from it, from 0 to 1."""

    label: str
    text: str
    score: float


def part_scores(
    draft: str, others: Sequence[str], question: str, similarity: Compare
) -> list[Part]:
    """Score each part as 1 - its mean similarity to its counterparts in the other answers.

    A JSON draft has a part for each field, labelled with its path. Prose has one for each
    sentence, and their texts join up to the draft. With no other answers there are no scores.
    """
    if not others or not draft.strip():
        return []

    def score(text: str, counterparts: Sequence[str]) -> float:
        if all(counterpart == text for counterpart in counterparts):
            return 0.0
        return float(np.clip(1 - similarity([text, *counterparts], question)[0, 1:].mean(), 0, 1))

    if fields := _fields(draft):
        return list(_field_parts(fields, [_fields(other) for other in others], score))
    own = sentences(draft)
    if len(own) == 1:
        return [Part("sentence 1", draft, score(draft, others))]
    finders = [_SentenceFinder(other) for other in others]
    parts = []
    for number, sentence in enumerate(own, 1):
        stems = _stems(sentence)
        counterparts = [finder.closest(sentence, stems) for finder in finders]
        found = 0.0 if _PLEASANTRY.match(sentence) else score(sentence, counterparts)
        parts.append(Part(f"sentence {number}", sentence, found))
    return parts


def sentences(text: str) -> list[str]:
    """Cut a text after each sentence or line, losing no character."""
    pieces: list[str] = []
    start = 0
    for end in _SENTENCE_END.finditer(text):
        stop = end.start() + 1
        abbreviated = "\n" not in end[0] and _ABBREVIATION.search(text, max(0, stop - 8), stop)
        if not abbreviated and any(map(str.isalnum, text[max(start, stop - 40) : stop])):
            pieces.append(text[start : end.end()])
            start = end.end()
    if pieces and not any(map(str.isalnum, text[start:])):
        pieces[-1] += text[start:]
        return pieces
    return [*pieces, text[start:]]


def _stems(text: str) -> list[str]:
    return list(dict.fromkeys(term.stem for term in terms(text) if term.kind in CONTENT))


class _SentenceFinder:
    """An index of one answer, so that matching all sentences takes linear time."""

    def __init__(self, answer: str) -> None:
        self._sentences = sentences(answer)
        self._verbatim = {sentence.strip() for sentence in self._sentences}
        self._having: dict[str, list[int]] = defaultdict(list)
        for i, sentence in enumerate(self._sentences):
            for stem in _stems(sentence):
                self._having[stem].append(i)

    def closest(self, sentence: str, stems: Sequence[str]) -> str:
        """The sentence that shares most stems, rare ones counting more; else the first."""
        if sentence.strip() in self._verbatim:
            return sentence
        votes: Counter[int] = Counter()
        for stem in stems:
            having = self._having.get(stem, [])
            for i in having[:_COMMON]:
                votes[i] += 1 + _COMMON // len(having)
        return self._sentences[votes.most_common(1)[0][0] if votes else 0]


def _fields(text: str) -> dict[str, object]:
    """The leaves of a JSON object or array by path; empty for any other text."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text)
        return dict(_leaves(value, "")) if value and isinstance(value, dict | list) else {}
    except (ValueError, RecursionError):
        return {}


def _leaves(value: object, path: str) -> Iterator[tuple[str, object]]:
    if value and isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif value and isinstance(value, list):
        for i, item in enumerate(value):
            yield from _leaves(item, f"{path}[{i}]")
    else:
        yield path, value


def _field_parts(
    fields: dict[str, object],
    others: Sequence[dict[str, object]],
    score: Callable[[str, Sequence[str]], float],
) -> Iterator[Part]:
    # A list of strings in another order is the same list.
    members = [{(_INDEX.sub("", path), _text(v)) for path, v in other.items()} for other in others]
    for path, value in fields.items():
        text = _text(value)
        member = (
            (_INDEX.sub("", path), text) if isinstance(value, str) and path[-1:] == "]" else None
        )
        counterparts = [
            text if member in listed else _text(other[path]) if path in other else ""
            for other, listed in zip(others, members, strict=True)
        ]
        if isinstance(value, str):
            yield Part(path, text, score(text, counterparts))
        else:
            yield Part(path, text, sum(other != text for other in counterparts) / len(others))


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) and value.strip() else json.dumps(value)
