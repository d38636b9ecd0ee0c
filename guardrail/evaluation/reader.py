"""Turn a file, or records in memory, into checked rows."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from guardrail.base.errors import InputError
from guardrail.evaluation.cells import label
from guardrail.evaluation.files import encoding_of, field_name, records
from guardrail.evaluation.rows import Row
from guardrail.text.unicode import well_formed_copy

Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Row]

RESULT_FIELDS = frozenset(
    (
        *("action", "text", "removed", "rule", "signals", "probes_used", "calls"),
        *("error", "notes", "judge", "resume_key"),
    )
)
"""What a run adds to a row. None of it is input to the next run."""
FEWEST_SOURCES = 10


class Rows:
    """Rows that can be gone through any number of times, without holding a file in memory.

    All are checked at once, so that a fault in the last is found before the first is paid for.
    ``system`` is the system prompt of live rows that have none of their own.
    """

    def __init__(
        self,
        data: Data,
        *,
        limit: int | None = None,
        system: str | None = None,
        encoding: str | None = None,
    ) -> None:
        if limit is not None and limit < 1:
            raise InputError("limit must be at least 1")
        self.path: Path | None = None
        if isinstance(data, str | os.PathLike):
            self.path = Path(data).expanduser()
        elif isinstance(data, Iterable) and not isinstance(data, Mapping):
            self._held = [(f"row {n}", row) for n, row in enumerate(islice(data, limit), 1)]
        else:
            raise InputError(f"data is a path or a list of rows, not {type(data).__name__}")
        self.encoding = encoding or (encoding_of(self.path) if self.path else "utf-8")
        self._limit, self._system = limit, system
        self._count = self.live = self.undrafted = 0
        self._sources: set[str] = set()
        for row in self:
            self._count += 1
            self.live += not row.is_recorded
            self.undrafted += not row.is_recorded and row.response is None
            if row.source is not None and len(self._sources) < FEWEST_SOURCES:
                self._sources.add(_source(row))
        if not self._count:
            raise InputError(f"{self.path or 'the data'} has no rows")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        located = records(self.path, self.encoding) if self.path else self._held
        for number, (place, record) in enumerate(islice(located, self._limit), 1):
            try:
                yield self._row(record, number)
            except ValidationError as error:
                raise InputError(f"{place}: {_first_problem(error)}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{place}: {error}") from None

    def source_of(self, row: Row) -> str | None:
        """What makes a unit of this row and others. A mere handful of names are of data sets."""
        is_unit = row.source is not None and len(self._sources) >= FEWEST_SOURCES
        return _source(row) if is_unit else None

    @property
    def notes(self) -> list[str]:
        if not 0 < len(self._sources) < FEWEST_SOURCES:
            return []
        return [
            f"`source` has fewer than {FEWEST_SOURCES} different values, so it is taken to name "
            "data sets, and rows that share one count as independent"
        ]

    def _row(self, record: object, number: int) -> Row:
        row = record if isinstance(record, Row) else parse(record, number)
        changes = {}
        if row.image and not row.image.startswith(("data:", "http://", "https://")):
            folder = self.path.parent if self.path else Path()
            image = (folder / Path(row.image.replace("\\", "/")).expanduser()).absolute()
            if not (row.is_recorded or image.is_file()):
                raise ValueError(f"there is no image {image}")
            changes["image"] = str(image)
        if self._system and not (row.system or row.is_recorded):
            changes["system"] = self._system
        return row.model_copy(update=changes) if changes else row


def parse(record: object, number: int) -> Row:
    """Make a row of a record, or raise ``ValueError``. Without an id, it gets its ``number``."""
    if not isinstance(record, Mapping):
        raise ValueError(f'a row looks like {{"question": "..."}}, not {type(record).__name__}')
    fields = {field_name(name): value for name, value in record.items()}
    if len(fields) < len(record):
        raise ValueError("two fields have the same name but for letter case")
    fields = {
        name: well_formed_copy(value)
        for name, value in fields.items()
        if name not in RESULT_FIELDS and not _is_blank(name, value)
    }
    if "question" not in fields:
        raise ValueError(f'there is no "question". This row has: {", ".join(fields) or "nothing"}.')
    if "answer" in fields and "answers" not in fields:
        if "correct" in fields and "response" not in fields:
            raise ValueError(
                '"answer" is ambiguous here. Name it "response" if the model gave it, '
                'or "answers" if it is the right one.'
            )
        fields["answers"] = fields.pop("answer")
    if label(fields.get("unanswerable", False)):
        fields["answers"] = ()
    if "response" not in fields:
        fields.pop("correct", None)  # it cannot be about a draft that is yet to be written
    row = Row.model_validate({"id": number, **fields})
    if row.spans and row.correct:
        raise ValueError("it is marked correct, yet has spans, which mark wrong text")
    if row.correct is None and row.spans is not None and row.response is not None:
        return row.model_copy(update={"correct": not row.spans})
    return row


def _source(row: Row) -> str:
    return f"source {str(row.source).strip()}"


def _is_blank(name: str, value: object) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)  # how pandas spells a blank
    return value is None or is_nan or (isinstance(value, str) and not value and name != "response")


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    path = ".".join(str(step + 1) if isinstance(step, int) else step for step in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
    return f"{path}: {message}" if path else message
