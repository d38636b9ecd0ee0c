"""Read the passages of a context, be they prose, tables or JSON, into one account."""

import ast
import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, pairwise

from guardrail.base.memory import remembered
from guardrail.text.account import Account
from guardrail.text.fields import Field, fields
from guardrail.text.grounds.flags import Flags, spelt_out
from guardrail.text.grounds.schedule import dates_in, days_in, schedule_of
from guardrail.text.language import Language, language_of
from guardrail.text.parts import Part
from guardrail.text.polarity import contested
from guardrail.text.reading import split
from guardrail.text.terms import Kind, Term, terms

_DATA = re.compile(r"""\[\s*\{\s*["']|\{\s*["']""")
_CSV_HEADER = re.compile(r'[\w "]{1,60}([,;\t])[\w"][^\n]{0,2000}\n')
_MISREADS = 20  # a text with more stray braces than this is prose
_PROSE = 8  # a value of more words than this is read sentence by sentence
_STEM_START = 5
_PERIODS = ("second", "minute", "hour", "day", "week", "month", "year")


class Sources:
    """All its indexes are built at once, which can be done while the draft is awaited."""

    def __init__(self, passages: Sequence[str], usual: Language) -> None:
        languages = [language_of(passage, usual) for passage in passages]
        parts = [_read(*pair) for pair in zip(passages, languages, strict=True)]
        self.languages = set(languages)
        self._passages = passages
        self._passage_of = {part: index for index, own in enumerate(parts) for part in own}
        self.account = account = Account(list(self._passage_of), usual).indexed()
        contested(account)  # which keeps its result
        self.is_prose = 2 * sum(part.field is None for part in account.parts) >= len(account.parts)
        """If not, an answer needs words of its own to put the data into sentences."""
        self.flags = Flags(account)
        self.days = {day for part in account.parts for day in days_in(part.terms, usual)}
        self.dates = {date for part in account.parts for date in dates_in(part.terms)}
        self.schedule = schedule_of(account.parts, usual)
        self.phrases = {
            pair for part in account.parts for pair in pairwise(t.stem for t in part.terms)
        }
        """The terms that follow each other, function words included."""
        self._alike = {stem[:_STEM_START] for stem in account.stems if len(stem) >= _STEM_START}
        self._contrasts = {usual.side_of[stem][0] for stem in account.stems & usual.side_of.keys()}
        self._joined = {first + second for first, second in self.phrases}

    def holds(self, term: Term) -> bool:
        """Whether they have a term, or a word like it: "Canadian" for "Canada", "takeout"."""
        if term.value:
            return self.account.holds(term)
        stem = term.stem
        if (side := self.account.language.side_of.get(stem)) and side[0] in self._contrasts:
            return True  # whether it is on the same side is a matter of conflict
        return (
            stem in self.account.stems or stem[:_STEM_START] in self._alike or stem in self._joined
        )

    def quote(self, part: Part) -> tuple[int, str]:
        """The index of a part's passage, and its words there."""
        index = self._passage_of[part]
        written = part.written_in(self._passages[index])
        return index, f"{part.label}: {written}" if part.field else written


@remembered(8)
def sources_of(passages: tuple[str, ...], usual: Language) -> Sources:
    """``usual`` is the language of a passage that does not show its own."""
    return Sources(passages, usual)


def _read(passage: str, language: Language) -> list[Part]:
    parts: list[Part] = []
    done = 0
    for start, end, leaves in (*_data(passage), (len(passage), len(passage), [])):
        prose = split(passage, language, done, start)
        parts += (part for part in prose if not part.text.endswith(("?", "？", "؟")))
        parts += _field_parts(leaves, language)
        done = end
    return parts


def _data(passage: str) -> Iterator[tuple[int, int, list[Field]]]:
    """Each stretch of JSON, of Python's spelling of it, or of a table, as tools return them."""
    if leaves := fields(_from_csv(passage)):
        yield 0, len(passage), leaves
        return
    end = misreads = 0
    while misreads < _MISREADS and (opening := _DATA.search(passage, end)):
        start = opening.start()
        try:
            end = json.JSONDecoder(strict=False).raw_decode(passage, start)[1]
            text = passage[start:end]
        except (ValueError, RecursionError):
            misreads += 1
            line = passage[start:].partition("\n")[0]
            end = start + max(line.rfind("}"), line.rfind("]"), 0) + 1
            text = _from_python(passage[start:end])
        if leaves := fields(text):
            yield start, end, leaves


def _from_csv(text: str) -> str:
    """Its rows as JSON, if it has a header and all of them fit that."""
    if not (header := _CSV_HEADER.match(text)):
        return ""
    try:
        names, *rows = filter(None, csv.reader(text.splitlines(), delimiter=header[1], strict=True))
        return json.dumps([dict(zip(names, row, strict=True)) for row in rows]) if rows else ""
    except (csv.Error, ValueError):
        return ""


def _from_python(text: str) -> str:
    try:
        return json.dumps(ast.literal_eval(text), default=str)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ""


def _field_parts(leaves: Sequence[Field], language: Language) -> Iterator[Part]:
    """A field says its key and its value. One in a list's item is also said of that item's name."""
    for owner, siblings in groupby(leaves, key=lambda leaf: leaf.path[:-1]):
        name: list[Term] = []
        for leaf in siblings:
            if leaf.text.count(" ") > _PROSE:
                sentences = split(leaf.text, language)
                yield from (replace(part, label=leaf.label, field=leaf) for part in sentences)
                continue
            keys = [step for step in leaf.path if isinstance(step, str)][-2:]
            said = terms(_with_unit(leaf, keys, language), language)
            named = _key_terms(" ".join(keys), language)
            yield Part(0, 0, leaf.label, leaf.text, (*name, *named, *said), field=leaf)
            if not name and owner and isinstance(owner[-1], int):
                name = [term for term in said if term.kind is Kind.NAME and not term.value][:3]


def _with_unit(leaf: Field, keys: Sequence[str], language: Language) -> str:
    """A number has the unit that ends its key: "total_cents", "temp_c", but not "birth_year"."""
    if not keys or type(leaf.value) not in (int, float):
        return leaf.text
    before, _, word = spelt_out(keys[-1]).rpartition(" ")
    if not before and len(word) == 1:  # the "l" of "l", "w" and "h"
        return leaf.text
    unit = f"°{word.upper()}" if f"°{word}" in language.units else word
    is_period = language.units.get(word) in _PERIODS and not word.endswith("s")
    is_unit = unit != word or word in language.cents or word in language.units
    return f"{leaf.text} {unit}" if is_unit and not is_period else leaf.text


@lru_cache(maxsize=1024)
def _key_terms(keys: str, language: Language) -> list[Term]:
    return terms(spelt_out(keys), language)[:-1]
