"""Read the records of a data file: JSON Lines, JSON, CSV, TSV or an .xlsx workbook.

The content decides the format, since files are often saved under the wrong extension.
"""

from __future__ import annotations

import csv
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, time
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeAlias

from guardrail.base.errors import InputError, needs_extra, unknown
from guardrail.evaluation.datasets.cells import TableRecord, field_name
from guardrail.evaluation.datasets.columns import Wanted, no_question

Located: TypeAlias = tuple[str, Any]
"""A record's location, as shown in error messages, and the record itself."""

LONGEST_LINE = 50_000_000
"""The longest line or cell, in characters."""
MOST_UNPACKED = 250_000_000
"""The largest uncompressed size of a workbook, in bytes."""
LARGEST_JSON = 250_000_000
"""The largest plain JSON file, in bytes. Unlike JSON Lines, it is read into memory whole."""
_MOST_SHEET_ROWS = 1 << 20  # as in Excel; a file can name any row, and each gap is walked
_HEADER_WITHIN = 50  # rows
_NEXT_VALUE, _NEXT_ITEM = re.compile(r"\S"), re.compile(r"[\s,]*")
_ONE_COLUMN = "\x1f"  # a separator that no text holds, so that a lone column keeps its commas
# A last row that sums the others up, or closes a table that was pasted from a chat.
_FOOTER = re.compile(r"```|(?:(?:grand )?total|sum|average|mean):?[\s\d.,%-]*", re.IGNORECASE)


@contextmanager
def open_text(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[TextIO]:
    """Open a file as UTF-8, with or without a byte order mark, or in the encoding that is named."""
    try:
        file = path.open(encoding=encoding or "utf-8-sig", newline=newline)
    except LookupError:
        raise InputError(f'unknown --encoding "{encoding}". Try utf-8 or cp1252.') from None
    try:
        with file:
            yield file
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding, "
            "as in --encoding cp1252 (`encoding=` in Python)."
        ) from None


class DataFile:
    """JSON Lines, JSON, CSV, TSV or a workbook. Each pass over it reads it anew."""

    def __init__(self, path: Path, wanted: Wanted, encoding: str | None, sheet: str | None) -> None:
        if not path.is_file():
            raise InputError(f"{path}: {'not a plain file' if path.exists() else 'no such file'}")
        self._path, self._wanted, self._encoding, self._sheet = path, wanted, encoding, sheet
        try:
            with path.open("rb") as file:
                self._is_workbook = file.read(4) == b"PK\x03\x04"
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None
        if sheet is not None and not self._is_workbook:
            raise InputError(f"{path} is no .xlsx workbook, so it has no sheets")

    def __iter__(self) -> Iterator[Located]:
        path = self._path
        try:
            if self._is_workbook:
                yield from _from_workbook(path, self._wanted, self._sheet)
            else:
                with open_text(path, self._encoding, newline="") as file:
                    yield from self._from_text(_Lines(path, file))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None

    def _from_text(self, lines: _Lines) -> Iterator[Located]:
        path, suffix = self._path, self._path.suffix.lower()
        first, *more = [*islice(filter(None, map(str.strip, lines)), 2)] or [""]
        if more and _is_object(first):
            return _json_lines(path, lines)
        is_table = suffix in (".csv", ".tsv")
        if (first.startswith(("{", "[")) and not is_table) or _is_object(first):
            return _json(path, lines, self._wanted)
        if first and suffix in (".json", ".jsonl", ".ndjson"):
            return _json_lines(path, lines)
        return _from_table(path, lines, self._wanted) if first else iter(())


class _Lines:
    """A file's lines, from its start each time."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file

    def __iter__(self) -> Iterator[str]:
        self._file.seek(0)
        lines = iter(lambda: self._file.readline(LONGEST_LINE + 1), "")
        for number, line in enumerate(lines, 1):
            if len(line) > LONGEST_LINE:
                raise InputError(
                    f"{self._path}:{number}: the line has over {LONGEST_LINE:,} characters. "
                    "Save the data as JSON Lines, with one row on each line."
                )
            yield line.removeprefix("\ufeff")  # concatenated files can have several BOMs


def _is_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _json_lines(path: Path, lines: _Lines) -> Iterator[Located]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            (_, value), *more = _values(line.rstrip(), path, number)
            if more:
                raise InputError(f"{path}:{number}: write one JSON object on each line")
            yield f"{path}:{number}", value


def _json(path: Path, lines: _Lines, wanted: Wanted) -> Iterator[Located]:
    """Read a list of rows, an object that wraps one, an object of columns, or a run of rows."""
    if path.stat().st_size > LARGEST_JSON:
        raise InputError(
            f"{path} has over {LARGEST_JSON:,} bytes, and plain JSON is read whole. "
            "Save it as JSON Lines, with one row on each line."
        )
    text = "".join(lines)
    values = list(_values(text, path))
    match values:
        case [(_, list())]:
            return _items(path, text, text.index("[") + 1)
        case [(_, dict(whole))]:
            asked = [value for key, value in whole.items() if wanted.is_question(key)]
            lists = [key for key, value in whole.items() if _is_list_of_objects(value)]
            if asked and (rows := _from_columns(whole, asked[0])):
                return ((f"{path}: row {n}", row) for n, row in enumerate(rows, 1))
            if len(lists) == 1 and not asked:
                key = re.search(rf'"{re.escape(lists[0])}"\s*:\s*\[', text)
                return _items(path, text, key.end() if key else text.index("[") + 1)
    return ((f"{path}:{line}", value) for line, value in values)


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _items(path: Path, text: str, start: int) -> Iterator[Located]:
    """The items of the list that opens before `start`, in text that is known to be valid."""
    line, counted, number = 1, 0, 0
    while (gap := _NEXT_ITEM.match(text, start)) and text[gap.end()] != "]":
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        value, start = _DECODER.raw_decode(text, counted)
        number += 1
        yield f"line {line} of {path}: row {number}", value


def _from_columns(columns: dict[str, Any], questions: Any) -> list[dict[str, Any]]:
    """The rows of {"question": [...], ...}, or of pandas's {"question": {"0": ...}, ...}."""
    if not isinstance(questions, list | dict):
        return []
    by_row = {k: dict(enumerate(c)) if isinstance(c, list) else c for k, c in columns.items()}
    rows = dict(enumerate(questions)) if isinstance(questions, list) else questions
    is_aligned = all(isinstance(c, dict) and c.keys() == rows.keys() for c in by_row.values())
    if not (is_aligned and all(str(n).isdigit() and isinstance(rows[n], str) for n in rows)):
        return []
    return [{name: column[n] for name, column in by_row.items()} for n in rows]


def _values(text: str, path: Path, first_line: int = 1) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in the text as a pair of its line number and the value."""
    line, counted, end = first_line, 0, 0
    while start := _NEXT_VALUE.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = _DECODER.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise InputError(f"{path}:{line}: this is not valid JSON: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{line}: {error}") from None
        yield line, value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f'the key "{name}" is given twice')
        fields[name] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


class _Header(NamedTuple):
    fit: tuple[int, ...]
    line: int
    cells: list[str]


def _from_table(path: Path, lines: Iterable[str], wanted: Wanted) -> Iterator[Located]:
    top = [line[:10_000] for line in islice(lines, _HEADER_WITHIN)]
    split = {
        mark: [next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for line in top]
        for mark in (_ONE_COLUMN, ",", "\t", ";", "|")
    }
    headers = {mark: found for mark, rows in split.items() if (found := _header(rows, wanted))}
    if not headers:
        raise _no_header(path, [row for rows in zip(*split.values(), strict=True) for row in rows])
    separator = max(headers, key=lambda mark: headers[mark].fit)
    header = headers[separator]
    is_spaced = f"{separator} " in top[header.line - 1]
    return _records(str(path), header, _csv_rows(path, lines, separator, header, is_spaced))


def _csv_rows(
    path: Path, lines: Iterable[str], separator: str, header: _Header, is_spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    body = islice(lines, header.line, None)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header.cells) :]):
                raise InputError(
                    f"{path}:{line}: {len(cells)} cells under {len(header.cells)} columns. "
                    f"Put quotes around text that holds {separator!r}."
                )
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: {error}. Put quotes around a cell that holds quotes, and double those."
        ) from None


def _from_workbook(path: Path, wanted: Wanted, name: str | None) -> Iterator[Located]:
    """The sheet of that name; or else the one visible sheet that has a column of questions."""
    with _workbook(path) as book:
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if name is not None and name not in sheets:
            raise InputError(f"{path}: {unknown('sheet', name, sheets)}")
        visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
        tops = {
            title: [*islice(_sheet_rows(sheets[title]), _HEADER_WITHIN)]
            for title in (visible if name is None else [name])
        }
        headers = {title: found for title, top in tops.items() if (found := _header(top, wanted))}
        if not headers:
            raise _no_header(path, [row for top in tops.values() for row in top])
        (title, header), *others = headers.items()
        if others:
            raise InputError(
                f"{path} has questions on the sheets {', '.join(headers)}. "
                f'Choose one, as in --sheet "{title}".'
            )
        rows = enumerate(_sheet_rows(sheets[title], len(header.cells)), 1)
        yield from _records(f"{path}[{title}]", header, islice(rows, header.line, None))


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    with needs_extra("eval", "reading a workbook"):
        import openpyxl

    try:
        with path.open("rb") as file:
            # zipfile gives no more of a part than the size that is stated here.
            unpacked = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            if unpacked > MOST_UNPACKED:
                raise InputError(
                    f"{path} unpacks to {unpacked:,} bytes, over the limit of {MOST_UNPACKED:,}. "
                    "Save the sheet as CSV."
                )
            with warnings.catch_warnings(action="ignore"):  # about unknown styles
                book = openpyxl.load_workbook(
                    file, read_only=True, data_only=True, keep_links=False
                )
            with closing(book):
                yield book
    except InputError:
        raise
    except Exception as error:  # zip, zlib, XML and openpyxl each have errors of their own
        raise InputError(
            f"{path} is no sound .xlsx workbook ({str(error)[:200]}), and not text. "
            "Save it as CSV or .xlsx."
        ) from None


def _sheet_rows(sheet: Any, width: int | None = None) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # many programs state them wrongly
    for number, row in enumerate(sheet.iter_rows(max_col=width), 1):
        if number > _MOST_SHEET_ROWS:
            raise ValueError(f"the sheet has over {_MOST_SHEET_ROWS:,} rows")
        yield [*map(_shown, row)]


def _shown(cell: Any) -> str:
    """A cell as its sheet shows it, with dates in ISO 8601. An error such as #N/A is blank."""
    from openpyxl.utils.escape import unescape

    match value := cell.value:
        case _ if value is None or cell.data_type == "e":
            return ""
        case str():
            return str(unescape(value))
        case bool():
            return str(value).upper()
        case int() | float() if "%" in cell.number_format:
            return f"{value * 100:.15g}%"
        case int() if set(cell.number_format) == {"0"}:  # as for postal codes
            return str(value).zfill(len(cell.number_format))
        case float():
            return f"{value:.15g}"
        case datetime() if value.time() == time():
            return str(value.date())
    return str(value)


def _header(rows: Sequence[list[str]], wanted: Wanted) -> _Header | None:
    """Find the first row with a question column, preferring one with other known columns."""
    found = []
    for line, cells in enumerate(rows, 1):
        if any(map(wanted.is_question, cells)):
            known, filled = sum(map(wanted.knows, cells)), sum(map(bool, cells))
            found.append(_Header((min(known, 2), filled > 1, -line, filled), line, cells))
    return max(found, default=None)


def _no_header(path: Path, rows: Sequence[list[str]]) -> InputError:
    widest = max(rows[:15], key=lambda cells: sum(map(bool, cells)), default=[])
    return InputError(f'{path}: no column is named "question". {no_question(widest)}')


def _records(
    place: str, header: _Header, rows: Iterable[tuple[int, list[str]]]
) -> Iterator[Located]:
    names = [cell.strip() for cell in header.cells]
    for name, count in Counter(map(field_name, names)).items():
        if name and count > 1:
            raise InputError(f'{place}: two columns are named "{name}"')
    filled = (row for row in rows if "".join(row[1]).strip() and row[1] != header.cells)
    for (line, cells), (_, following) in pairwise(chain(filled, [(0, [])])):
        if following or not _FOOTER.fullmatch(" ".join(cells).strip()):
            named = zip(names, [*cells, *[""] * len(names)], strict=False)
            record = TableRecord((n, cell.replace("\r\n", "\n")) for n, cell in named if n)
            yield f"{place}:{line}", record
