"""Read the records of a JSON Lines, JSON, CSV or TSV file, as people save them."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import chardet

from guardrail.base.errors import InputError

Located: TypeAlias = tuple[str, Any]
"""A record, after the words that name its place in a message."""

_SAMPLE_BYTES = 1 << 20
# Only these are considered: among all code pages, a short file is often misjudged.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp932", "gb18030"),
)
_HEADER_WITHIN = 50  # rows
_ONE_COLUMN = "\x1f"  # a separator that no text holds, so that a lone column keeps its commas
_LISTS = ("answers", "answer", "choices")
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1", b"%PDF")


def field_name(written: object) -> str:
    return str(written).strip().lower()


def encoding_of(path: Path) -> str:
    """A Unicode encoding, or else the likeliest of the common Windows code pages."""
    if not path.is_file():
        raise InputError(f"{path}: {'not a plain file' if path.exists() else 'no such file'}")
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    if sample.startswith(_NOT_TEXT):
        raise InputError(f"{path} is not text. Save it as CSV or JSON Lines.")
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"]).lower()


def records(path: Path, encoding: str) -> Iterator[Located]:
    """Each record in turn. The content decides the format; only plain JSON is read whole."""
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield from _parse(path, file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding} throughout. Save it as UTF-8, or name its --encoding."
        ) from None
    except LookupError:
        raise InputError(f'unknown encoding "{encoding}". Try utf-8 or cp1252.') from None


def _parse(path: Path, file: TextIO) -> Iterator[Located]:
    first = next((line.strip() for line in _lines(file) if line.strip()), "")
    is_table = path.suffix.lower() in (".csv", ".tsv")
    if first.startswith("{") and _is_row(first):
        return _json_lines(path, file)
    if first.startswith(("{", "[")) and not is_table:
        return _json(path, file)
    if first and path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _json_lines(path, file)
    return _table(path, file) if first else iter(())


def _lines(file: TextIO) -> Iterator[str]:
    """All lines from the start. Files that were joined have a byte order mark at each seam."""
    file.seek(0)
    return (line.removeprefix("\ufeff") for line in file)


def _is_row(line: str) -> bool:
    try:
        return "question" in map(field_name, json.loads(line))
    except (ValueError, RecursionError):
        return False


def _json_lines(path: Path, file: TextIO) -> Iterator[Located]:
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            yield f"{path}:{number}", _loads(line.rstrip(), path, number)


def _json(path: Path, file: TextIO) -> Iterator[Located]:
    """A list of rows, an object that holds one such list, or indented rows one after another."""
    text = "".join(_lines(file))
    values = list(_values(text, path))
    if len(values) == 1 and isinstance(values[0], dict):
        lists = [value for value in values[0].values() if isinstance(value, list)]
        if len(lists) == 1 and "question" not in map(field_name, values[0]):
            values = lists
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    for number, row in enumerate(rows, 1):
        yield f"{path}: row {number}", row


def _values(text: str, path: Path, first_line: int = 1) -> Iterator[Any]:
    decoder, gap = json.JSONDecoder(object_pairs_hook=_unique), re.compile(r"\S")
    end = 0
    while start := gap.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise InputError(f"{path}:{line}: this is not valid JSON: {cause}") from None
        except (ValueError, RecursionError) as error:
            line = first_line + text.count("\n", 0, start.start())
            raise InputError(f"{path}:{line}: {error}") from None
        yield value


def _loads(line: str, path: Path, number: int) -> Any:
    value, *more = _values(line, path, number)
    if more:
        raise InputError(f"{path}:{number}: write one JSON object on each line")
    return value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f'the key "{max(names, key=names.count)}" is given twice')
    return fields


def _table(path: Path, file: TextIO) -> Iterator[Located]:
    separator, skipped, header = _header(path, file)
    names = [field_name(cell) for cell in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f'{path}: two columns are named "{repeated[0]}"')
    reader = csv.reader(islice(_lines(file), skipped, None), delimiter=separator, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{path}:{line}: {len(cells)} cells under {len(names)} columns. "
                    f"Put quotes around text that holds {separator!r}."
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield f"{path}:{line}", _record(dict(zip(names, cells, strict=False)))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: {error}. Put quotes around a cell that holds quotes, and double those."
        ) from None


def _header(path: Path, file: TextIO) -> tuple[str, int, list[str]]:
    """The separator, the header's line and its cells: the widest row with a cell "question"."""
    found = []
    for separator in (_ONE_COLUMN, ",", "\t", ";", "|"):
        for number, line in enumerate(islice(_lines(file), _HEADER_WITHIN), 1):
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            if "question" in map(field_name, cells):
                found.append((separator, number, cells))
    if not found:
        raise InputError(f'{path}: no column is named "question". Add a header row that names it.')
    return max(found, key=lambda candidate: sum(map(bool, candidate[2])))


def _record(cells: dict[str, str]) -> dict[str, Any]:
    record = {name: _cell(name, cell) for name, cell in cells.items() if name}
    if record.get("response") and record.get("spans") not in (None, "[]"):
        record["response"] = cells["response"].replace("\r\n", "\n")  # offsets count its spaces
    return record


def _cell(name: str, cell: str) -> str | list[str] | None:
    cell = cell.strip().replace("\r\n", "\n")
    if name in _LISTS and cell and not cell.startswith("["):
        separator = next((mark for mark in "|\n;" if mark in cell), "|")
        return [item.strip() for item in cell.split(separator) if item.strip()]
    return cell or None
