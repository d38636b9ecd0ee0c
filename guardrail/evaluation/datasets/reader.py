"""Turn a data file, or records in memory, into validated rows."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from guardrail.base.errors import InputError
from guardrail.evaluation.datasets.cells import (
    TableRecord,
    checked,
    embedded,
    field_name,
    is_conversation,
    is_message,
    label,
    prompt_of,
    said,
    split,
    strings_in,
)
from guardrail.evaluation.datasets.columns import Layout, Wanted, flag, names_in, no_question
from guardrail.evaluation.datasets.exported import is_exported, row_of
from guardrail.evaluation.datasets.files import DataFile, Located
from guardrail.evaluation.datasets.rows import Row
from guardrail.policy.settings import Limits
from guardrail.text.words import well_formed_copy

_RESULT_FIELDS = frozenset(
    (
        *("action", "text", "removed", "rule", "signals", "probes_used", "calls"),
        *("error", "notes", "judge", "resume_key", "cost", "not_needed"),
    )
)
"""The fields that a run adds to a row. They are ignored when the row is read again."""

_PLURAL = ("answers", "ground_truths")
_ONE_TEXT = ("reference", "ground_truth", "expected_output")
_TYPED = ("answers", "answer", "choices")


Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Row]

_FEWEST_SOURCES = 10
_MOST_COLUMNS = 1000
"""Columns beyond this number are only copied to the output."""
_UNJUDGED = "decisions that are tool calls, unfinished, or stored without their text"


class Rows:
    """Rows that can be gone through any number of times, without holding a file in memory.

    All rows are validated up front, so that a bad one is found before any model call is made.
    `system` is the system prompt of live rows that have none of their own. `columns` names the
    column for a field, and with `limits` a row that the policy would not take is a fault.
    """

    def __init__(
        self,
        data: Data,
        *,
        limit: int | None = None,
        system: str | None = None,
        encoding: str | None = None,
        columns: Mapping[str, str] | None = None,
        sheet: str | None = None,
        limits: Limits | None = None,
    ) -> None:
        if limit is not None and limit < 1:
            raise InputError("limit must be at least 1")
        wanted = Wanted(columns)
        self.path: Path | None = None
        self._located: Iterable[Located]
        if isinstance(data, str | os.PathLike):
            self.path = Path(data).expanduser()
            self._located = DataFile(self.path, wanted, encoding, sheet)
        elif isinstance(data, Iterable) and not isinstance(data, Mapping):
            self._located = [(f"row {n}", row) for n, row in enumerate(islice(data, limit), 1)]
        else:
            raise InputError(f"data is a path or a list of rows, not {type(data).__name__}")
        self._limit, self._system = limit, system
        self._filled: set[str] = set()
        self._unjudged = 0
        self._layout = Layout(self._column_places(), wanted)
        self._count = self.live = self.undrafted = 0
        self._sources: set[str] = set()
        for place, row in self._placed():
            self._count += 1
            self.live += not row.is_recorded
            self.undrafted += not row.is_recorded and row.response is None
            if row.source is not None and len(self._sources) < _FEWEST_SOURCES:
                self._sources.add(_source(row))
            if limits and not row.is_recorded:
                with _named(place):
                    row.request(limits).check(limits.prompt_chars, limits.image_bytes)
        if not self._count:
            why = f": {_UNJUDGED}" if self._unjudged else ""
            raise InputError(f"{self.path or 'the data'} has no rows{why}")
        for field, column in wanted.columns.items():
            if "." in column and (field, column) not in self._layout.taken:
                raise InputError(f'--column: no row has anything under "{column}"')

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        return (row for _, row in self._placed())

    def source_of(self, row: Row) -> str | None:
        """Return the source that groups this row. Under ten sources are taken as data set names."""
        is_unit = row.source is not None and len(self._sources) >= _FEWEST_SOURCES
        return _source(row) if is_unit else None

    @property
    def notes(self) -> list[str]:
        """Say how the data was read, where that was not obvious."""
        return [*self._notes()]

    def _notes(self) -> Iterator[str]:
        taken = self._layout.taken
        if any(field != column for field, column in taken):
            yield "columns: " + ", ".join(f'{field} from "{column}"' for field, column in taken)
        yield from self._layout.unused(self._filled)
        fields = {field for field, _ in taken}
        if "correct" in fields and self.undrafted == self._count:
            yield "`correct` is not used, as no row has a `response` for it to be about"
        if self._unjudged:
            yield f"{self._unjudged:,} left out: {_UNJUDGED}"
        if 0 < len(self._sources) < _FEWEST_SOURCES:
            yield (
                f"`source` has fewer than {_FEWEST_SOURCES} different values, so it is taken to "
                "name data sets, and rows that share one count as independent"
            )

    def _records(self) -> Iterator[Located]:
        return islice(self._all_records(), self._limit)

    def _all_records(self) -> Iterator[Located]:
        """Yield each record as a `Row`, or as a mapping with lower-case field names."""
        self._unjudged = 0
        for place, given in self._located:
            with _named(place):
                record = given if isinstance(given, Row) else _normalised(given)
                read = row_of(record) if is_exported(record) else record
            if read is None:
                self._unjudged += 1
            else:
                yield place, read

    def _column_places(self) -> dict[str, str]:
        places: dict[str, str] = {}
        for place, record in self._records():
            for name, is_filled in () if isinstance(record, Row) else names_in(record):
                if len(places) < _MOST_COLUMNS:
                    places.setdefault(name, place)
                if is_filled and name in places:
                    self._filled.add(name)
        return places

    def _placed(self) -> Iterator[tuple[str, Row]]:
        for number, (place, record) in enumerate(self._records(), 1):
            with _named(place):
                row = record if isinstance(record, Row) else parse(record, number, self._layout)
                row = self._completed(row)
            yield place, row

    def _completed(self, row: Row) -> Row:
        changes = {}
        if row.image and not row.image.startswith(("data:", "http://", "https://")):
            folder = self.path.parent if self.path else Path()
            image = (folder / Path(row.image.replace("\\", "/")).expanduser()).absolute()
            if not (row.is_recorded or image.is_file()):
                raise ValueError(f"there is no image {image}")
            changes["image"] = str(image)
        if self._system and not (row.system or row.is_recorded or row.messages):
            changes["system"] = self._system
        return row.model_copy(update=changes) if changes else row


def parse(cells: Mapping[str, Any], number: int, layout: Layout | None = None) -> Row:
    """Make a row from a normalised record, or raise `ValueError`. `number` is the default id."""
    layout = layout or Layout({name: "the row" for name, _ in names_in(cells)}, Wanted(None))
    columns: dict[str, str] = {}
    fields: dict[str, Any] = {}
    for field, column, value in layout.fields(cells):
        if field not in _RESULT_FIELDS:
            is_cell = isinstance(cells, TableRecord) and column in cells
            columns[field], fields[field] = column, _value(field, column, value, is_cell=is_cell)
    if isinstance(cells, TableRecord) and "response" in fields and embedded(fields.get("spans")):
        fields["response"] = cells.get(columns["response"], fields["response"])  # spaces count
    _unfold_messages(fields, columns)
    if "question" not in fields:
        filled = (name for name, is_filled in names_in(cells) if is_filled)
        if asking := layout.sources.get("question"):
            raise ValueError(f'there is no "{asking[0]}". This row has: {", ".join(filled)}.')
        raise ValueError(f'there is no "question". {no_question(filled)}')
    return _labelled({"id": number, **well_formed_copy(fields)})


def _normalised(record: object) -> dict[str, Any]:
    """Return the record with lower-case field names, and None for a table's blank cells."""
    if not isinstance(record, Mapping):
        raise ValueError(f'a row looks like {{"question": "..."}}, not {type(record).__name__}')
    if isinstance(record, TableRecord):
        return TableRecord((field_name(k), v if v.strip() else None) for k, v in record.items())
    named = {field_name(name): value for name, value in record.items()}
    if len(named) < len(record):
        raise ValueError("two fields have the same name but for letter case")
    return named


def _labelled(fields: dict[str, Any]) -> Row:
    if label(fields.get("unanswerable", False)):
        fields["answers"] = ()
    if "response" not in fields:
        fields.pop("correct", None)  # it cannot be about a draft that is yet to be written
    row = Row.model_validate(fields)
    if row.spans and row.correct:
        raise ValueError("it is marked correct, yet has spans, which mark wrong text")
    if row.correct is None and row.spans is not None and row.response is not None:
        return row.model_copy(update={"correct": not row.spans})
    return row


def _value(field: str, column: str, value: Any, *, is_cell: bool) -> Any:
    if field == "answers" and isinstance(value, Mapping) and not is_message(value):
        example = flag(field, f"{column}.{next(iter(value), 'KEY')}")
        raise ValueError(f'"{column}" is an object. Name the key of its answers, as in {example}.')
    if not isinstance(value, str):
        return said(value) if field == "answers" else value
    text = value.strip() if is_cell else value
    if field not in ("answers", "choices", "context"):
        return text
    if not text.lstrip().startswith("["):
        return split(text) if is_cell and column in _TYPED else text
    try:
        if field == "answers":
            return _answers(text, column, is_cell=is_cell)
        return strings_in(text) or (embedded(text) if field == "choices" else _documents(text))
    except ValueError as error:
        raise ValueError(f"{column}: {error}") from None


def _answers(text: str, column: str, *, is_cell: bool) -> object:
    """Parse accepted answers. Only quoted items form a list, so [-1, 1] is a single answer."""
    if column in _ONE_TEXT or not (is_cell or column in _PLURAL):
        return text
    if text == "[]":
        return [] if is_cell and column in _PLURAL else text
    if not text.strip()[1:].lstrip().startswith(("'", '"')):
        return text
    if not isinstance(items := strings_in(text) or embedded(text), list):
        raise ValueError('this list cannot be read. Write it as JSON, as in ["Oslo", "Bergen"].')
    return items


def _documents(text: str) -> object:
    """Parse an empty list or a list of LangChain documents. Any other JSON is one passage."""
    found = embedded(text)
    is_list = isinstance(found, list) and all(
        isinstance(item, Mapping) and "page_content" in item for item in found
    )
    return found if is_list else text


def _unfold_messages(fields: dict[str, Any], columns: dict[str, str]) -> None:
    """Take the question from a conversation, and split off a final assistant message."""
    if is_conversation(turns := embedded(fields.get("question"))):
        del fields["question"]
        fields["messages"], columns["messages"] = turns, columns["question"]
    if not (turns := embedded(fields.pop("messages", None))):
        return
    column = columns["messages"]
    try:
        messages = checked(turns)
    except ValueError as error:
        raise ValueError(f"{column}: {error}") from None
    ending = messages[-1]["role"]
    if str(fields.get("question", "")).strip() not in prompt_of(messages):
        if ending == "user" or "history" in fields:
            raise ValueError(f'the question is not in the last user message of "{column}"')
        fields["history"] = messages
        return
    if ending == "assistant" and len(messages) > 1:
        answer = said(messages.pop())
        if not ("response" in fields or "answers" in fields):
            raise ValueError(
                f'"{column}" ends with an answer. Pass {flag("response", f"{column}.-1")} if the '
                f"model gave it, or {flag('answers', f'{column}.-1')} if it is the right one."
            )
        if not columns.get("answers", "").startswith(f"{column}."):
            fields.setdefault("response", answer)
    fields["messages"] = messages
    fields.setdefault("question", prompt_of(messages))


@contextmanager
def _named(place: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise InputError(f"{place}: {_first_problem(error)}") from None
    except (InputError, ValueError, RecursionError, OSError) as error:
        raise InputError(f"{place}: {error}") from None


def _source(row: Row) -> str:
    return f"source {str(row.source).strip()}"


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    path = ".".join(str(step + 1) if isinstance(step, int) else step for step in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
    return f"{path}: {message}" if path else message
