"""Read the rows under a table's header, from CSV, TSV or a workbook."""

from __future__ import annotations

import csv
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, time
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from guardrail.base.errors import InputError, unknown
from guardrail.evaluation.cells import TableRecord, field_name
from guardrail.evaluation.columns import Wanted, no_question

Located: TypeAlias = tuple[str, Any]
"""A record, after the words that name its place in a message."""

LONGEST_LINE = 50_000_000
"""In characters. It is the limit of a cell too."""
MOST_UNPACKED = 250_000_000
"""The bytes in all the parts of a workbook."""
_MOST_SHEET_ROWS = 1 << 20  # as in Excel; a file can name any row, and each gap is walked
_HEADER_WITHIN = 50  # rows
_ONE_COLUMN = "\x1f"  # a separator that no text holds, so that a lone column keeps its commas
# A last row that sums the others up, or closes a table that was pasted from a chat.
_FOOTER = re.compile(r"```|(?:(?:grand )?total|sum|average|mean):?[\s\d.,%-]*", re.IGNORECASE)


class _Header(NamedTuple):
    fit: tuple[int, ...]
    line: int
    cells: list[str]


def from_text(path: Path, lines: Iterable[str], wanted: Wanted) -> Iterator[Located]:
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


def is_workbook(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def from_workbook(path: Path, wanted: Wanted, name: str | None) -> Iterator[Located]:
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
    import openpyxl  # it takes a while to load

    try:
        with path.open("rb") as file:
            # zipfile gives no more of a part than the size that is stated here.
            unpacked = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            if unpacked > MOST_UNPACKED:
                raise InputError(
                    f"{path} unpacks to {unpacked:,} bytes, over the limit of {MOST_UNPACKED:,}. "
                    "Save the sheet as CSV."
                )
            with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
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
    """The first row that names the question; but one with other names too outranks a title."""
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
