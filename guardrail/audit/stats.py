"""Counts, cost and live error, as a whole or in groups. The database does the adding."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, get_args

import sqlalchemy as sa
from pydantic import BaseModel

from guardrail.audit.database import Database
from guardrail.audit.decode import REST_IS_RIGHT
from guardrail.audit.formulas import percentile, wilson_interval
from guardrail.audit.query import Filter, Selection
from guardrail.audit.schema import UNFINISHED, contents, decisions
from guardrail.base.errors import InputError, unknown
from guardrail.values.decision import RELEASING, Action

_PERIODS = {"minute": 16, "hour": 13, "day": 10, "month": 7}
"""How much of an ISO time names each."""
_COLUMNS = ("policy", "revision", "model", "rule", "action")
_COSTS = ("calls", "input_tokens", "output_tokens")

PASSED = sa.and_(
    decisions.c.released,
    sa.or_(decisions.c.mode == "enforce", decisions.c.action.in_(sorted(RELEASING))),
)
"""The policy let an answer through. Shadow mode serves the others too, but that does not count."""


class ErrorRate(BaseModel, frozen=True):
    """The share of wrong answers among spot checks that were let through, with a 95% interval."""

    wrong: int
    n: int
    rate: float
    low: float
    high: float

    @classmethod
    def of(cls, wrong: int, n: int) -> ErrorRate:
        low, high = wilson_interval(wrong, n)
        return cls(wrong=wrong, n=n, rate=wrong / n, low=low, high=high)


class Stats(BaseModel, frozen=True):
    group: str | None
    decisions: int
    unfinished: int
    """Requests with a row and no outcome. They are in no other figure."""
    actions: dict[Action, int]
    coverage: float
    """The share of decisions in which the policy let an answer through."""
    failures: int
    """Decisions with an error: no draft, or a check that could not be made."""
    error: ErrorRate | None
    latency_ms: dict[str, int]
    calls: int
    input_tokens: int
    output_tokens: int


@dataclass
class _Totals:
    actions: Counter[str] = field(default_factory=Counter)
    latencies: Counter[int] = field(default_factory=Counter)
    sums: Counter[str] = field(default_factory=Counter)

    def stats(self, group: str | None) -> Stats:
        count, sums = self.actions.total() - self.actions[UNFINISHED], self.sums
        return Stats(
            group=group,
            decisions=count,
            unfinished=self.actions[UNFINISHED],
            actions={action: self.actions[action] for action in get_args(Action)},
            coverage=sums["passed"] / max(count, 1),
            failures=sums["failed"],
            error=ErrorRate.of(sums["wrong"], sums["labelled"]) if sums["labelled"] else None,
            latency_ms={
                f"p{p}": percentile(self.latencies, p) if count else 0 for p in (50, 95, 99)
            },
            **{name: sums[name] for name in _COSTS},
        )


def stats(database: Database, where: Filter | None, by: str | None) -> list[Stats]:
    label = sa.case((sa.and_(decisions.c.sampled, PASSED), REST_IS_RIGHT))
    each = Selection(where, is_sqlite=database.is_sqlite).select(
        _group(by, database.is_sqlite).label("grouping"),
        _rounded(decisions.c.latency_ms).label("latency"),
        sa.case((PASSED, True), else_=False).label("passed"),
        label.label("correct"),
        *(decisions.c[name] for name in ("action", "failed", *_COSTS)),
    )
    inner = each.subquery().c
    keys = [inner[n] for n in ("grouping", "latency", "passed", "correct", "action", "failed")]
    totals = [sa.func.sum(inner[name]).label(name) for name in _COSTS]
    query = sa.select(*keys, *totals, sa.func.count().label("n")).group_by(*keys)
    tallies: dict[str | None, _Totals] = defaultdict(_Totals)
    tag = by.removeprefix("tag:") if by and by.startswith("tag:") else None
    with database.reading() as connection:
        for row in connection.execute(query.execution_options(yield_per=2000)):
            tally = tallies[json.loads(row.grouping or "{}").get(tag) if tag else row.grouping]
            tally.actions[row.action] += row.n
            if row.action == UNFINISHED:
                continue
            tally.latencies[row.latency] += row.n
            tally.sums.update(
                {name: int(getattr(row, name)) for name in _COSTS},
                passed=row.n * row.passed,
                failed=row.n * row.failed,
                labelled=row.n * (row.correct is not None),
                wrong=row.n * (row.correct is False),
            )
    groups = sorted(tallies, key=lambda group: (group is None, group))
    return [tallies[group].stats(group) for group in groups]


def _group(by: str | None, is_sqlite: bool) -> sa.ColumnElement[Any]:
    if by is None:
        return sa.cast(sa.null(), sa.Text)
    if by in _COLUMNS:
        return decisions.c[by]
    if by in _PERIODS:
        time: Any = decisions.c.created_at
        if not is_sqlite:
            time = sa.func.to_char(sa.func.timezone("UTC", time), 'YYYY-MM-DD"T"HH24:MI')
        return sa.func.substr(time, 1, _PERIODS[by])
    if by.startswith("tag:") and by != "tag:":
        return sa.select(contents.c.tags).where(contents.c.seq == decisions.c.seq).scalar_subquery()
    raise InputError(unknown("grouping", by, [*_PERIODS, *_COLUMNS, "tag:KEY"]))


def _rounded(ms: sa.ColumnElement[int]) -> sa.ColumnElement[int]:
    """To two digits, which keeps the histogram small."""
    steps = [(ms >= step * 10, (ms + step // 2) // step * step) for step in (1000, 100, 10)]
    return sa.case(*steps, else_=ms)
