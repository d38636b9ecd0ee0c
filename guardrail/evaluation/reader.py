"""Turn a file, or records in memory, into checked rows."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from guardrail.base.errors import InputError
from guardrail.evaluation.columns import Layout, Wanted, names_in
from guardrail.evaluation.exported import is_exported, row_of
from guardrail.evaluation.files import DataFile
from guardrail.evaluation.records import normalised
from guardrail.evaluation.records import parse as parse
from guardrail.evaluation.rows import Row
from guardrail.evaluation.sheets import Located
from guardrail.policy.settings import Limits

Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Row]

FEWEST_SOURCES = 10
MOST_COLUMNS = 1000
"""Any further ones are only carried along."""
_UNJUDGED = "decisions that are tool calls, unfinished, or stored without their text"


class Rows:
    """Rows that can be gone through any number of times, without holding a file in memory.

    All are checked at once, so that a fault in the last is found before the first is paid for.
    ``system`` is the system prompt of live rows that have none of their own. ``columns`` names the
    column for a field, and with ``limits`` a row that the policy would not take is a fault.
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
        self._guessed: str | None = None
        if isinstance(data, str | os.PathLike):
            self.path = Path(data).expanduser()
            self._located = file = DataFile(self.path, wanted, encoding, sheet)
            self._guessed = None if encoding or file.encoding.startswith("utf") else file.encoding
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
            if row.source is not None and len(self._sources) < FEWEST_SOURCES:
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
        """What makes a unit of this row and others. A mere handful of names are of data sets."""
        is_unit = row.source is not None and len(self._sources) >= FEWEST_SOURCES
        return _source(row) if is_unit else None

    @property
    def notes(self) -> list[str]:
        """How the data was read, where that was not plain."""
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
        if self._guessed:
            yield f"the data was read as {self._guessed}; if that is wrong, name its --encoding"
        if 0 < len(self._sources) < FEWEST_SOURCES:
            yield (
                f"`source` has fewer than {FEWEST_SOURCES} different values, so it is taken to "
                "name data sets, and rows that share one count as independent"
            )

    def _records(self) -> Iterator[Located]:
        return islice(self._all_records(), self._limit)

    def _all_records(self) -> Iterator[Located]:
        """Each is a row already, or has its names in lower case."""
        self._unjudged = 0
        for place, given in self._located:
            with _named(place):
                record = given if isinstance(given, Row) else normalised(given)
                read = row_of(record) if is_exported(record) else record
            if read is None:
                self._unjudged += 1
            else:
                yield place, read

    def _column_places(self) -> dict[str, str]:
        places: dict[str, str] = {}
        for place, record in self._records():
            for name, is_filled in () if isinstance(record, Row) else names_in(record):
                if len(places) < MOST_COLUMNS:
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
