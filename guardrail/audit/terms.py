"""What a decision is found by. Both databases get the same terms, so they find the same.

A term is a word without its case and accents, or a facet: an underscore, and a short digest of
something that a filter can ask for. With facets, one index serves any combination of filters.
"""

import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

from guardrail.audit.content import is_blob, message_of
from guardrail.audit.schema import INDEXED
from guardrail.text.words import HIRAGANA, KATAKANA, UNSPACED

_LONGEST_WORD = 40
_MOST_BYTES = 900_000
"""Of one decision's distinct words. PostgreSQL takes a megabyte."""
_JOINED = rf"{UNSPACED}{HIRAGANA}{KATAKANA}\uac00-\ud7a3"
"""Scripts in which spaces do not set words apart."""
_MARKS = r"\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0970-\u0dff"
_TOKEN = re.compile(rf"([{_JOINED}]+)|((?:[^\W_{_JOINED}]|[{_MARKS}])+)(\*?)|(\S)")
_ACCENT_OR_SIGN = re.compile(r"[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]|[^a-z0-9\x80-\U0010ffff]")


def of_texts(body: Mapping[str, Any]) -> list[str]:
    """The terms of a stored body's drafts and last user message. Digests have none."""
    if body.get("store") != "text":
        return []
    terms = list(filter(None, dict.fromkeys(_terms(" ".join(_texts(body))))))
    if len(" ".join(terms).encode()) + len(terms) + 1 < _MOST_BYTES:
        return terms
    size = 0
    return [term for term in terms if (size := size + len(term.encode()) + 2) < _MOST_BYTES]


def of_row(row: Mapping[str, Any], links: Iterable[str] = ()) -> list[str]:
    """The terms of a decision's columns, and of its links to a user and to tags."""
    columns = [facet(name, row[name]) for name in INDEXED if row.get(name) is not None]
    return [of_id(row["id"]), *columns, *(facet("link", d) for d in links if not is_blob(d))]


def of_query(text: str) -> list[str]:
    """The terms that a search needs. One that ends in * is the start of a term."""
    words: list[str] = []
    signs = []
    for run, word, star, sign in _TOKEN.findall(text):
        if run:
            words += _pairs(run) or [run]
        elif plain := _plain(word):
            words.append(plain + star)
        elif sign:
            signs.append(facet("sign", sign))
    return list(dict.fromkeys(words or signs))


def of_id(decision_id: str) -> str:
    return f"_id{_plain(decision_id)}"


def facet(name: str, value: object) -> str:
    """Two can collide, so a query also tests the value itself."""
    return f"_{zlib.crc32(f'{name}={value}'.encode(errors='replace')):08x}"


def _texts(body: Mapping[str, Any]) -> Iterator[str]:
    for evidence in (body.get("escalation"), body):
        if draft := evidence and evidence["draft"]:
            yield draft["text"]
            yield from (f"{call['name']} {call['arguments']}" for call in draft["tool_calls"])
    yield body["question"]
    yield message_of(body)


def _terms(text: str) -> Iterator[str]:
    signs: set[str] = set()
    for piece in dict.fromkeys(text.split()):
        word = piece[:-1] if piece[-1] in signs else piece
        if word.isascii() and word.isalnum():  # most are, and need no pattern
            yield word[:_LONGEST_WORD].lower()
            continue
        for run, word, _, sign in _TOKEN.findall(piece):
            if run:
                yield from (*run, *_pairs(run))
            elif word:
                yield _plain(word)
            elif sign not in signs:
                signs.add(sign)
                yield facet("sign", sign)


def _pairs(run: str) -> list[str]:
    return list(map("".join, pairwise(run)))


def _plain(word: str) -> str:
    word = word[:_LONGEST_WORD]
    if word.isascii() and word.isalnum():
        return word.lower()
    return _ACCENT_OR_SIGN.sub("", unicodedata.normalize("NFKD", word).casefold())
