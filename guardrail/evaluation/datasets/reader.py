"""Turn a data file, or records in memory, into validated rows."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from guardrail.base.errors import InputError
from guardrail.evaluation.datasets import cells
from guardrail.evaluation.datasets.cells import TableRecord, embedded, field_name, prompt_of
from guardrail.evaluation.datasets.columns import Layout, Wanted, flag, names_in, no_question
from guardrail.evaluation.datasets.exported import is_exported, row_of
from guardrail.evaluation.datasets.files import DataFile, Located
from guardrail.evaluation.datasets.rows import Row
from guardrail.policy import Policy
from guardrail.policy.settings import Limits
from guardrail.text.words import well_formed_copy
from guardrail.values.request import text_of

Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Row]

# The fields that a run adds to a row. They are ignored when the row is read again.
_RESULT_FIELDS = {"action", "text", "removed", "rule", "signals", "probes_used", "calls", "error"}
_RESULT_FIELDS |= {"notes", "judge", "resume_key", "cost", "not_needed"}
_FEWEST_SOURCES = 10
_MOST_COLUMNS = 1000  # any further ones are only copied to the output
_UNJUDGED = "decisions that are unchecked tool calls, unfinished, or stored without their text"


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
        self._count = self._unjudged = self.live = self.undrafted = 0
        self._layout = self._layout_for(wanted)
        self._sources: set[str] = set()
        for place, row in self._placed():
            self._count += 1
            self.live += not row.is_recorded
            self.undrafted += not row.is_recorded and row.response is None
            if row.source is not None and len(self._sources) < _FEWEST_SOURCES:
                self._sources.add(str(row.source).strip())
            if limits and not row.is_recorded:
                with _named(place):
                    row.request(limits).check(limits.prompt_chars, limits.image_bytes)
        if not self._count:
            why = f": {_UNJUDGED}" if self._unjudged else ""
            raise InputError(f"{self.path or 'the data'} has no rows{why}")
        for field, column in wanted.columns.items():
            if "." in column and (field, column) not in self._layout.taken:
                raise InputError(f'--column: no row has anything under "{column}"')

    @classmethod
    def of(cls, data: Data, policy: Policy, **options: Any) -> "Rows":
        """Read rows for this policy, unless they have been read already."""
        return data if isinstance(data, Rows) else cls(data, limits=policy.limits, **options)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        return (row for _, row in self._placed())

    def source_of(self, row: Row) -> str | None:
        """Return the source that groups this row. Under ten sources are taken as data set names."""
        is_unit = row.source is not None and len(self._sources) >= _FEWEST_SOURCES
        return f"source {str(row.source).strip()}" if is_unit else None

    @property
    def notes(self) -> list[str]:
        """Say how the data was read, where that was not obvious."""
        notes = [*self._layout.notes()]
        if "correct" in dict(self._layout.taken.keys()) and self.undrafted == self._count:
            notes.append("`correct` is not used, as no row has a `response` for it to be about")
        if self._unjudged:
            notes.append(f"{self._unjudged:,} left out: {_UNJUDGED}")
        if 0 < len(self._sources) < _FEWEST_SOURCES:
            notes.append(
                f"`source` has fewer than {_FEWEST_SOURCES} different values, so it is taken to "
                "name data sets, and rows that share one count as independent"
            )
        return notes

    def _records(self) -> Iterator[Located]:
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

    def _layout_for(self, wanted: Wanted) -> Layout:
        places: dict[str, str] = {}
        filled: set[str] = set()
        for place, record in islice(self._records(), self._limit):
            for name, is_filled in () if isinstance(record, Row) else names_in(record):
                if len(places) < _MOST_COLUMNS:
                    places.setdefault(name, place)
                if is_filled and name in places:
                    filled.add(name)
        return Layout(places, filled, wanted)

    def _placed(self) -> Iterator[tuple[str, Row]]:
        for number, (place, record) in enumerate(islice(self._records(), self._limit), 1):
            with _named(place):
                row = record if isinstance(record, Row) else _parsed(record, number, self._layout)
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


def _parsed(record: Mapping[str, Any], number: int, layout: Layout) -> Row:
    """Make a row from a normalised record, or raise `ValueError`. `number` is the default id."""
    is_table = isinstance(record, TableRecord)
    columns: dict[str, str] = {}
    fields: dict[str, Any] = {}
    for field, column, value in layout.fields(record):
        if field not in _RESULT_FIELDS:
            columns[field] = column
            with _named(column):
                fields[field] = _value(field, column, value, is_cell=is_table and column in record)
    if is_table and "response" in fields and embedded(fields.get("spans")):
        fields["response"] = record.get(columns["response"], fields["response"])  # spaces count
    _unfold_messages(fields, columns)
    if "question" not in fields:
        filled = [name for name, is_filled in names_in(record) if is_filled]
        if asking := layout.sources.get("question"):
            raise ValueError(f'there is no "{asking[0]}". This row has: {", ".join(filled)}.')
        raise ValueError(f'there is no "question". {no_question(filled)}')
    if cells.label(fields.get("unanswerable", False)):
        fields["answers"] = ()
    if cells.calls_in(fields.get("call")):
        fields.setdefault("response", "")
    if "response" not in fields:
        fields.pop("correct", None)  # it cannot be about a draft that is yet to be written
    row = Row.model_validate({"id": number, **well_formed_copy(fields)})
    if row.spans and row.correct:
        raise ValueError("it is marked correct, yet has spans, which mark wrong text")
    if row.correct is None and row.spans is not None and row.response is not None:
        return row.model_copy(update={"correct": not row.spans})
    return row


def _value(field: str, column: str, value: Any, *, is_cell: bool) -> Any:
    """Read what depends on the column's name, or on whether the value is a table's cell."""
    if field == "answers" and (turns := cells.conversation(value)):
        return text_of(turns[-1])
    if field == "answers" and isinstance(value, Mapping):
        example = flag(field, f"{column}.{next(iter(value), 'KEY')}")
        raise ValueError(f"this is an object. Name the key of its answers, as in {example}.")
    if not isinstance(value, str):
        return value
    text = value.strip() if is_cell else value
    if field not in ("answers", "choices", "context"):
        return text
    if not text.lstrip().startswith("["):
        is_typed_list = is_cell and column in ("answers", "answer", "choices")
        return cells.split(text) if is_typed_list else text
    if field == "answers":
        return _answers(text, column, is_cell=is_cell)
    found = cells.strings_in(text) or embedded(text)
    is_list = isinstance(found, list) and all(map(cells.is_passage, found))
    return found if is_list or field == "choices" else text  # other JSON is one passage


def _answers(text: str, column: str, *, is_cell: bool) -> object:
    """Parse accepted answers. Only quoted items form a list, so [-1, 1] is a single answer."""
    is_plural = column in ("answers", "ground_truths")
    if column in ("reference", "ground_truth", "expected_output") or not (is_cell or is_plural):
        return text
    if text == "[]":
        return [] if is_cell and is_plural else text
    if not text.strip()[1:].lstrip().startswith(("'", '"')):
        return text
    if not isinstance(items := cells.strings_in(text) or embedded(text), list):
        raise ValueError('this list cannot be read. Write it as JSON, as in ["Oslo", "Bergen"].')
    return items


def _unfold_messages(fields: dict[str, Any], columns: dict[str, str]) -> None:
    """Take the question from a conversation, and split off a final assistant message."""
    if cells.conversation(embedded(fields.get("question"))):
        fields["messages"], columns["messages"] = fields.pop("question"), columns["question"]
    if not (turns := embedded(fields.pop("messages", None))):
        return
    with _named(column := columns["messages"]):
        messages = cells.messages_of(turns)
    ending = messages[-1]["role"]
    if str(fields.get("question", "")).strip() not in prompt_of(messages):
        if ending == "user" or "history" in fields:
            raise ValueError(f'the question is not in the last user message of "{column}"')
        fields["history"] = messages
        return
    if ending == "assistant" and len(messages) > 1 and "call" not in fields:
        if not ("response" in fields or "answers" in fields):
            raise ValueError(
                f'"{column}" ends with an answer. Pass {flag("response", f"{column}.-1")} if the '
                f"model gave it, or {flag('answers', f'{column}.-1')} if it is the right one."
            )
        last = messages.pop()
        if not columns.get("answers", "").startswith(f"{column}."):
            fields.setdefault("response", last)
    if (reply := cells.conversation(fields.get("response"))) and reply[-1].get("tool_calls"):
        fields["call"] = reply[-1]["tool_calls"]
    fields["messages"] = messages
    fields.setdefault("question", prompt_of(messages))


@contextmanager
def _named(place: str) -> Iterator[None]:
    """Put the place of a fault before its message."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        path = ".".join(str(step + 1) if isinstance(step, int) else step for step in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
        raise InputError(": ".join(filter(None, (place, path, message)))) from None
    except (InputError, ValueError, RecursionError, OSError) as error:
        raise InputError(f"{place}: {error}") from None
