"""Read the records of a data file: JSON Lines, JSON, CSV, TSV or an .xlsx workbook.

The content decides most, since files are often saved under the wrong extension.
"""

import csv
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime, time
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeAlias

from guardrail.base.errors import InputError, needs_extra, unknown
from guardrail.evaluation.datasets.cells import TableRecord, field_name
from guardrail.evaluation.datasets.columns import Wanted, listing, no_question

Located: TypeAlias = tuple[str, Any]
"""A record's location, as shown in error messages, and the record itself."""

LONGEST_LINE = 50_000_000  # characters
LARGEST_FILE = 250_000_000  # bytes of plain JSON, which is read whole, or of an unpacked workbook
_MOST_SHEET_ROWS = 1 << 20  # as in Excel; a file can name any row, and each gap is walked
_HEADER_WITHIN = 50  # rows
_NEXT_VALUE = re.compile(r"[^\s,]")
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


class _Header(NamedTuple):
    fit: tuple[int, ...]
    line: int
    cells: list[str]


@dataclass(frozen=True)
class DataFile:
    """A file of records. Each pass over it reads it anew."""

    path: Path
    wanted: Wanted
    encoding: str | None
    sheet: str | None

    def __iter__(self) -> Iterator[Located]:
        path = self.path
        if not path.is_file():
            raise InputError(f"{path}: {'not a plain file' if path.exists() else 'no such file'}")
        try:
            with path.open("rb") as file:
                is_workbook = file.read(4) == b"PK\x03\x04"
            if self.sheet is not None and not is_workbook:
                raise InputError(f"{path} is no .xlsx workbook, so it has no sheets")
            yield from self._from_workbook() if is_workbook else self._from_text()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None

    def _lines(self) -> Iterator[str]:
        with open_text(self.path, self.encoding, newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
                if len(line) > LONGEST_LINE:
                    raise InputError(
                        f"{self.path}:{number}: the line has over {LONGEST_LINE:,} characters. "
                        "Save the data as JSON Lines, with one row on each line."
                    )
                yield line.removeprefix("\ufeff")  # concatenated files can have several BOMs

    def _from_text(self) -> Iterator[Located]:
        suffix = self.path.suffix.lower()
        first, *more = [*islice(filter(None, map(str.strip, self._lines())), 2)] or [""]
        is_object = first.startswith("{") and first.endswith("}")
        may_be_json = suffix not in (".csv", ".tsv")
        if is_object and more:
            for number, line in enumerate(self._lines(), 1):
                yield from self._values(line.rstrip(), first_line=number)
        elif is_object or suffix in (".json", ".jsonl") or (may_be_json and first[:1] in "{["):
            yield from self._from_json()
        elif first:
            yield from self._from_table()

    def _from_json(self) -> Iterator[Located]:
        """Read a list of rows, an object that wraps one, an object of columns, or a run of rows."""
        if self.path.stat().st_size > LARGEST_FILE:
            raise InputError(
                f"{self.path} has over {LARGEST_FILE:,} bytes, and plain JSON is read whole. "
                "Save it as JSON Lines, with one row on each line."
            )
        text = "".join(self._lines())
        match records := list(self._values(text)):
            case [(_, list())]:
                records = list(self._values(text, text.index("[") + 1))
            case [(place, dict(whole))]:
                asked = [value for key, value in whole.items() if self.wanted.is_question(key)]
                lists = [key for key, value in whole.items() if _is_list_of_objects(value)]
                if asked:
                    rows = _from_columns(whole, asked[0])
                    records = [(place, row) for row in rows] or records
                elif len(lists) == 1:
                    key = re.search(rf'"{re.escape(lists[0])}"\s*:\s*\[', text)
                    records = list(self._values(text, key.end() if key else text.index("[") + 1))
        if len(records) == 1:
            return iter(records)
        return ((f"{place}: row {n}", row) for n, (place, row) in enumerate(records, 1))

    def _values(self, text: str, start: int = 0, first_line: int = 1) -> Iterator[Located]:
        """Yield the text's JSON values, or those of the list that opens before `start`."""
        line, counted, end = first_line, 0, start
        while (found := _NEXT_VALUE.search(text, end)) and not (start and found[0] == "]"):
            line, counted = line + text.count("\n", counted, found.start()), found.start()
            try:
                value, end = _DECODER.raw_decode(text, counted)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{self.path}:{first_line + error.lineno - 1}: this is not valid JSON: "
                    f"{error.msg.removesuffix(' at')} at column {error.colno}"
                ) from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{self.path}:{line}: {error}") from None
            yield f"{self.path}:{line}", value

    def _from_table(self) -> Iterator[Located]:
        top = [line[:10_000] for line in islice(self._lines(), _HEADER_WITHIN)]
        split = {
            mark: [next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for line in top]
            for mark in (_ONE_COLUMN, ",", "\t", ";", "|")
        }
        headers = self._headers(split)
        separator, header = max(headers.items(), key=lambda item: item[1].fit)
        is_spaced = f"{separator} " in top[header.line - 1]
        return _records(str(self.path), header, self._csv_rows(separator, header, is_spaced))

    def _csv_rows(
        self, separator: str, header: _Header, is_spaced: bool
    ) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        body, line = islice(self._lines(), header.line, None), header.line + 1
        reader = csv.reader(body, delimiter=separator, skipinitialspace=is_spaced, strict=True)
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header.cells) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(header.cells)} columns")
                yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.path}:{line}: {error}. Put quotes around a cell that holds {separator!r} "
                "or quotes, and double the quotes in it."
            ) from None

    def _from_workbook(self) -> Iterator[Located]:
        """Read the named sheet, or else the one visible sheet that has a column of questions."""
        with _workbook(self.path) as book:
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            if self.sheet is not None and self.sheet not in sheets:
                raise InputError(f"{self.path}: {unknown('sheet', self.sheet, sheets)}")
            visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
            titles = visible if self.sheet is None else [self.sheet]
            tops = {t: [*islice(_sheet_rows(sheets[t]), _HEADER_WITHIN)] for t in titles}
            (title, header), *others = (headers := self._headers(tops)).items()
            if others:
                raise InputError(
                    f"{self.path} has questions on the sheets {', '.join(headers)}. "
                    f'Choose one, as in --sheet "{title}".'
                )
            rows = enumerate(_sheet_rows(sheets[title], len(header.cells)), 1)
            yield from _records(f"{self.path}[{title}]", header, islice(rows, header.line, None))

    def _headers(self, tops: dict[str, list[list[str]]]) -> dict[str, _Header]:
        """Find the header in each sheet's first rows, or under each separator that gives one."""
        if found := {key: header for key, rows in tops.items() if (header := self._header(rows))}:
            return found
        first_rows = (row for rows in tops.values() for row in rows[:15])
        widest: list[str] = max(first_rows, key=lambda cells: sum(map(bool, cells)), default=[])
        named = self.wanted.columns.get("question")
        advice = listing(widest) if named else no_question(widest)
        raise InputError(f'{self.path}: no column is named "{named or "question"}". {advice}')

    def _header(self, rows: Sequence[list[str]]) -> _Header | None:
        """Find the first row with a question column, preferring one with other known columns."""
        found = []
        for line, cells in enumerate(rows, 1):
            if any(map(self.wanted.is_question, cells)):
                known, filled = sum(map(self.wanted.knows, cells)), sum(map(bool, cells))
                found.append(_Header((min(known, 2), filled > 1, -line, filled), line, cells))
        return max(found, default=None)


def read_records(path: Path, key: str, encoding: str | None = None) -> Iterable[Located]:
    """Read any other kind of records. A table's header is the row that has the column `key`."""
    return DataFile(path, Wanted({"question": key}), encoding, None)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f'the key "{name}" is given twice')
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _from_columns(whole: dict[str, Any], questions: Any) -> list[dict[str, Any]]:
    """The rows of {"question": [...]} or pandas's {"question": {"0": ...}}, if it is either."""
    columns = {k: dict(enumerate(c)) if isinstance(c, list) else c for k, c in whole.items()}
    rows = dict(enumerate(questions)) if isinstance(questions, list) else questions
    is_table = isinstance(rows, dict) and all(
        isinstance(column, dict) and column.keys() == rows.keys() for column in columns.values()
    )
    if not (is_table and all(str(n).isdigit() and isinstance(rows[n], str) for n in rows)):
        return []
    return [{name: column[n] for name, column in columns.items()} for n in rows]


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


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    with needs_extra("eval", "reading a workbook"):
        import openpyxl

    try:
        with path.open("rb") as file:
            # zipfile gives no more of a part than the size that is stated here.
            unpacked = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            if unpacked > LARGEST_FILE:
                raise InputError(
                    f"{path} unpacks to {unpacked:,} bytes, over the limit of {LARGEST_FILE:,}. "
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
