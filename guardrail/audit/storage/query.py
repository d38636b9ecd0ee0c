"""Filter decisions and page through them by index, so a page costs the same in any log."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import MAXYEAR, UTC, datetime, timedelta
from typing import Any, TypeAlias, get_args

import sqlalchemy as sa

from guardrail.audit.entry import UnknownDecision
from guardrail.audit.storage import search
from guardrail.audit.storage.content import storable, tag_link, user_link
from guardrail.audit.storage.database import Database
from guardrail.audit.storage.encode import short_name
from guardrail.audit.storage.schema import INDEXED, UNFINISHED, Moment, decisions, links
from guardrail.audit.storage.schema import search as index
from guardrail.base.errors import InputError, unknown
from guardrail.values.decision import Action, Unchecked

StoredRow: TypeAlias = dict[str, Any]
_Query: TypeAlias = "sa.Select[*tuple[Any, ...]]"
Time: TypeAlias = datetime | timedelta | str
"""A moment (in UTC unless it says otherwise), or an age such as "90d"."""

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_LONGEST_SEARCH = 1000
_PAGE = 2000
RESULTS: dict[str, dict[str, str | bool]] = {
    **{action: {"action": action, "failed": False} for action in get_args(Action)},
    "error": {"failed": True},
    **{why: {"unchecked": why, "failed": False} for why in get_args(Unchecked) if why != "pending"},
    UNFINISHED: {"action": UNFINISHED},
}
"""Each possible result of a request, with the values of indexed columns that identify it."""


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Chooses decisions from the log. All the conditions that are given must hold.

    Raises:
        InputError: A time cannot be read, an action, reason or result is unknown, or the search
            has more than 1,000 characters.
    """

    since: Time | None = None
    """An age such as `30m`, `12h`, `90d` or `2w`, or a time, in UTC unless it has an offset."""
    until: Time | None = None
    """The exclusive end, in the same form. The same date as `since` means that whole day."""
    action: str | None = None
    """The action taken, or `unfinished`."""
    rule: str | None = None
    """The name of the rule that decided."""
    policy: str | None = None
    """The policy's name."""
    revision: str | None = None
    """The policy's revision."""
    model: str | None = None
    """The model's name."""
    user: str | None = None
    """The user that the caller passed, before any redaction."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """Tags that the request must have."""
    failed: bool | None = None
    """Whether the decision has an error."""
    sampled: bool | None = None
    """Whether it was drawn for a spot check."""
    unchecked: str | None = None
    """Why no check was tried: `skipped`, `not_sampled`, `dropped` or `cancelled`."""
    result: str | None = None
    """The requests that `Stats.results` counts under this name."""
    search: str | None = None
    """Whole words that must all be in the last user message or draft, or 8 or more of an id's
    first characters.

    Case and accents are ignored, and `refund*` matches a prefix. Chinese, Japanese, Korean and Thai
    are matched by pairs of characters. Only stored text is indexed: the first 40 characters of a
    word, and 900 KB of a decision's distinct words.
    """

    def __post_init__(self) -> None:
        day = str(self.until).strip()
        is_one_day = re.fullmatch(r"\d{4}-\d\d-\d\d", day) and str(self.since).strip() == day
        for name in ("since", "until"):  # an age is fixed now, so that all pages agree on it
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, moment(value))
        if is_one_day and isinstance(self.since, datetime) and self.since.year < MAXYEAR:
            object.__setattr__(self, "until", self.since + timedelta(days=1))
        if self.unchecked not in (None, *get_args(Unchecked)):
            raise InputError(unknown("reason", str(self.unchecked), get_args(Unchecked)))
        if self.result not in (None, *RESULTS):
            raise InputError(unknown("result", str(self.result), RESULTS))
        if len(self.search or "") > _LONGEST_SEARCH:
            raise InputError(f"a search has at most {_LONGEST_SEARCH:,} characters")
        if self.action is not None:
            object.__setattr__(self, "action", self.action.strip().lower())
            if self.action not in (actions := (*get_args(Action), UNFINISHED)):
                raise InputError(unknown("action", self.action, actions))


def moment(time: Time) -> datetime:
    try:
        if isinstance(time, str):
            age = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", time.strip(), re.IGNORECASE)
            if age and age[2] != "M":  # "M" is not read as minutes, as it could mean months
                time = timedelta(**{_UNITS[age[2].lower()]: float(age[1])})
            else:
                time = datetime.fromisoformat(time.strip())
        if isinstance(time, timedelta):
            return datetime.now(UTC) - time
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError, AttributeError):
        raise InputError(
            f'cannot read the time "{time}". Write an age, such as 30m, 12h, 90d or 2w, '
            "or a date, such as 2026-03-01 or 2026-03-01T09:00+01:00."
        ) from None


class Selection:
    """A `Filter` translated to SQL, ordered by the indexed columns `created_at` and `seq`."""

    def __init__(
        self, database: Database, where: Filter | None, *conditions: sa.ColumnElement[bool]
    ) -> None:
        self._database = database
        self._where = where = where or Filter()
        digests = [tag_link(key, value) for key, value in where.tags.items()]
        if where.user is not None:
            digests.insert(0, user_link(where.user))
        self._source: sa.FromClause = decisions
        self._conditions = list(conditions)
        self._facets = [search.facet("link", digest) for digest in digests]
        aliases = [links.alias() for _ in digests]
        for link, digest in zip(aliases, digests, strict=True):
            self._source = self._source.join(link, link.c.seq == decisions.c.seq)
            self._conditions.append(link.c.digest == digest)
        ordered = aliases[0] if aliases else decisions
        self._order = ordered.c.created_at, ordered.c.seq
        if where.since:
            self._conditions.append(ordered.c.created_at >= where.since)
        if where.until:
            self._conditions.append(ordered.c.created_at < where.until)
        if where.result in get_args(Action):
            self._conditions.append(decisions.c.unchecked.is_(None))
        of_result = RESULTS.get(where.result or "", {}).items()
        for name, value in [*((name, getattr(where, name)) for name in INDEXED), *of_result]:
            if value is not None:
                stored = short_name(value) if isinstance(value, str) else bool(value)
                self._conditions.append(decisions.c[name] == stored)
                self._facets.append(search.facet(name, stored))
        self._sought = _sought(where.search or "")

    def select(self, *columns: Any) -> _Query:
        query = sa.select(*columns).select_from(self._source).where(*self._conditions)
        if not self._sought:
            return query
        return query.where(decisions.c.seq.in_(sa.select(index.c.seq).where(self._matches())))

    def pages(
        self, *columns: Any, newest_first: bool, limit: int | None = None
    ) -> Iterator[list[StoredRow]]:
        """Yield `seq`, `created_at` and these columns, with a transaction for each page."""
        query = self.select(decisions.c.seq, decisions.c.created_at, *columns)
        last, left = None, float("inf") if limit is None else limit
        while left > 0:
            size = int(min(left, _PAGE))
            with self._database.reading() as connection:
                page = rows(connection, self._after(last, query, newest_first).limit(size))
            yield page
            if len(page) < size:
                return
            last, left = page[-1], left - size

    def newest(self, connection: sa.Connection, size: int, after: StoredRow | None) -> list[int]:
        """Return a page of row numbers. Text searches and combined filters use the search index."""
        if not self._sought and len(self._facets) < 2:
            query = self._after(after, self.select(decisions.c.seq), newest_first=True)
            return list(connection.scalars(query.limit(size)))
        since, until = self._where.since, self._where.until
        low = search.key(moment(since)) if since else 0
        high = search.key(moment(until), -1) if until else search.LAST_KEY
        if after:
            high = min(high, search.key(after["created_at"], after["seq"]) - 1)
        found: list[int] = []
        has_terms = self._matches(connection)
        for window in search.windows(connection, low, high):
            query = self._passing(has_terms, index.c.rowid.between(*window))
            found += connection.scalars(query.limit(size - len(found)))
            if len(found) == size:
                break
        return found

    def _passing(self, *chosen: sa.ColumnElement[bool]) -> _Query:
        """Select the matching index rows whose decisions pass the filter, newest first."""
        matches = sa.select(index.c.rowid, index.c.seq).where(*chosen)
        if self._database.is_sqlite:
            matched: sa.FromClause = index
        else:  # if the planner saw the LIMIT, it would test every row in key order
            found = matches.cte().prefix_with("MATERIALIZED")
            matched = sa.select(found).order_by(found.c.rowid.desc()).offset(0).subquery()
            matches = sa.select(matched)
        # Not a join or EXISTS, which a planner may turn round to start from the decisions.
        passes = sa.select(sa.true()).select_from(self._source).where(*self._conditions)
        passes = passes.where(decisions.c.seq == matched.c.seq)
        matches = matches.with_only_columns(matched.c.seq).where(passes.scalar_subquery())
        return matches.order_by(matched.c.rowid.desc())

    def _matches(self, connection: sa.Connection | None = None) -> sa.ColumnElement[bool]:
        options = [[*words, *self._facets] for words in self._sought or [[]]]
        return search.matching(options, connection, is_sqlite=self._database.is_sqlite)

    def _after(self, row: StoredRow | None, query: _Query, newest_first: bool) -> _Query:
        """Sort a query, and start it after this row."""
        if row:
            place = sa.tuple_(*self._order)
            mark = sa.tuple_(sa.literal(row["created_at"], Moment), row["seq"])
            query = query.where(place < mark if newest_first else place > mark)
        return query.order_by(*(c.desc() if newest_first else c for c in self._order))


def rows(connection: sa.Connection, query: sa.Executable, **bound: object) -> list[StoredRow]:
    result = connection.execute(query, bound)
    names = list(map(str, result.keys()))
    return [dict(zip(names, row, strict=True)) for row in result.all()]


def decision_row(connection: sa.Connection, decision_id: str) -> StoredRow:
    wanted = storable(str(decision_id).strip().lower())
    for row in rows(connection, decisions.select().where(decisions.c.id == wanted)):
        return row
    raise UnknownDecision(f'the audit log holds no decision "{wanted[:80]}"')


def complete_id(connection: sa.Connection, start: str) -> str:
    start = storable(start.strip().lower())
    query = sa.select(decisions.c.id).where(decisions.c.id >= start).order_by(decisions.c.id)
    found: list[str] = [one for one in connection.scalars(query.limit(2)) if one.startswith(start)]
    if not found or len(start) < 4:
        raise UnknownDecision(
            f'the audit log holds no decision "{start[:80]}". '
            "Give an id from `guardrail audit list`, or at least its first 4 characters."
        )
    if len(found) > 1:
        raise InputError(f'several decisions start with "{start}". Give more of the id.')
    return found[0]


def _sought(text: str) -> list[list[str]]:
    """Return the required terms for each reading of a search: as words, or as an id prefix."""
    options = [search.of_query(text)]
    if re.fullmatch("[0-9a-f]{8,32}", start := text.strip().lower()):
        options.append([f"{search.of_id(start)}*"])
    return [option for option in options if option]
