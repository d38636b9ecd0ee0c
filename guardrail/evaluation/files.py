"""Read the records of a data file, as people save them. Its content decides the format."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import chardet

from guardrail.base.errors import InputError
from guardrail.evaluation import sheets
from guardrail.evaluation.columns import Wanted
from guardrail.evaluation.sheets import LONGEST_LINE, Located

LARGEST_JSON = 250_000_000
_SAMPLE_BYTES = 1 << 20
_NEXT_VALUE, _NEXT_ITEM = re.compile(r"\S"), re.compile(r"[\s,]*")


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(sample, encoding_era=era, max_bytes=_SAMPLE_BYTES)
    if found["encoding"] is None and found["mime_type"] != "application/octet-stream":
        raise InputError(f"{path} is not text. Save it as CSV, JSON Lines or .xlsx.")
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"]).lower()


class DataFile:
    """JSON Lines, JSON, CSV, TSV or a workbook. Each pass over it reads it anew."""

    def __init__(self, path: Path, wanted: Wanted, encoding: str | None, sheet: str | None) -> None:
        if not path.is_file():
            raise InputError(f"{path}: {'not a plain file' if path.exists() else 'no such file'}")
        self._path, self._wanted, self._sheet = path, wanted, sheet
        try:
            self._is_workbook = sheets.is_workbook(path)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None
        if sheet is not None and not self._is_workbook:
            raise InputError(f"{path} is no .xlsx workbook, so it has no sheets")
        self.encoding = "utf-8" if self._is_workbook else encoding or encoding_of(path)

    def __iter__(self) -> Iterator[Located]:
        path = self._path
        try:
            if self._is_workbook:
                yield from sheets.from_workbook(path, self._wanted, self._sheet)
            else:
                with self._opened() as file:
                    yield from self._from_text(_Lines(path, file))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None
        except UnicodeError:
            raise InputError(
                f"{path} is not {self.encoding} throughout. "
                "Save it as text in UTF-8 or as .xlsx, or name its --encoding."
            ) from None

    def _opened(self) -> TextIO:
        try:
            return self._path.open(encoding=self.encoding, newline="")
        except LookupError:
            raise InputError(f'unknown encoding "{self.encoding}". Try utf-8 or cp1252.') from None

    def _from_text(self, lines: "_Lines") -> Iterator[Located]:
        path, suffix = self._path, self._path.suffix.lower()
        first, *more = [*islice(filter(None, map(str.strip, lines)), 2)] or [""]
        if more and _is_object(first):
            return _json_lines(path, lines)
        is_table = suffix in (".csv", ".tsv")
        if (first.startswith(("{", "[")) and not is_table) or _is_object(first):
            return _json(path, lines, self._wanted)
        if first and suffix in (".json", ".jsonl", ".ndjson"):
            return _json_lines(path, lines)
        return sheets.from_text(path, lines, self._wanted) if first else iter(())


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
            yield line.removeprefix("\ufeff")  # files that were joined have one at each seam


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
    """A list of rows, an object around one, an object of columns, or rows one after another."""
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
    """The items of the list that opens before ``start``, in text that is known to be valid."""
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
    """Each JSON value in the text, after the number of its first line."""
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
