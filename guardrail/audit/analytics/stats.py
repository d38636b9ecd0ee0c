"""Counts, cost and the live error rate, as a whole or in groups, added up by the database."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, get_args

import numpy as np
import sqlalchemy as sa
from pydantic import BaseModel

from guardrail.audit.storage.database import Database
from guardrail.audit.storage.decode import REST_IS_RIGHT, TAGS, TOKENS
from guardrail.audit.storage.query import RESULTS, Filter, Selection
from guardrail.audit.storage.schema import UNFINISHED, decisions
from guardrail.base.errors import InputError, unknown
from guardrail.values.decision import RELEASING, Action, Cost, Unchecked

_PERIODS = {"minute": 16, "hour": 13, "day": 10, "month": 7}
"""The length of the ISO timestamp prefix that identifies each period."""
_COLUMNS = ("policy", "revision", "model", "rule", "action", "mode")
_USAGE = ("calls", *TOKENS)
_MONEY = ("draft_cost", "check_cost")
_KINDS = ("action", "unchecked", "not_needed", "checked", "failed", "released", "mode", "revision")
_ACTIONS: tuple[Action, ...] = get_args(Action)
_UNCHECKED = tuple(why for why in get_args(Unchecked) if why != "pending")  # that is never stored

LET_THROUGH = sa.and_(decisions.c.checked, decisions.c.action.in_(sorted(RELEASING)))
"""The draft passed its check, whole or trimmed, regardless of the policy's mode."""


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
    """Totals for a group of decisions.

    Requests that were skipped, not sampled, dropped or cancelled count in neither `coverage` nor
    `error`.
    """

    group: str | None
    """The value that this group shares, or `None`."""
    decisions: int
    """The number of finished decisions."""
    unfinished: int
    """Requests with a row and no outcome. They are in no other figure but `results`."""
    revisions: int
    """How many revisions of policies these decisions are from."""
    actions: dict[Action, int]
    """The count of each action, among the decisions for which a check was tried."""
    unchecked: dict[str, int]
    """The count of the other decisions, by the reason why no check was tried."""
    results: dict[str, int]
    """The count of all requests by result: "error", an unchecked reason, "unfinished" or action."""
    unenforced: dict[Action, int]
    """Of `actions`, those in shadow or monitor mode: what enforcing would have done."""
    served: int
    """How many callers got a model's answer immediately, for whatever reason."""
    checked: int
    """How many drafts were checked."""
    coverage: float
    """The share of checked drafts let through, whole or trimmed, or that would be if enforced."""
    failures: int
    """Decisions with an error: no draft, or a check that could not be made."""
    not_needed: dict[str, int]
    """For each signal, in how many decisions it did not have to be measured."""
    error: ErrorRate | None
    """The error rate of labelled spot checks that were let through, with a 95% Wilson interval."""
    latency_ms: dict[str, int]
    """The percentiles `p50`, `p95` and `p99`, to two digits."""
    calls: int
    """All calls to models."""
    input_tokens: int
    """The input tokens of those calls."""
    output_tokens: int
    """The output tokens of those calls."""
    cached_tokens: int
    """The input tokens that a provider read from its cache."""
    priced: int
    """How many decisions have a cost."""
    cost: Cost | None
    """The total cost of those decisions."""


def stats(database: Database, where: Filter | None, by: str | None) -> list[Stats]:
    label = sa.case((sa.and_(decisions.c.sampled, LET_THROUGH), REST_IS_RIGHT))
    each = Selection(where, is_sqlite=database.is_sqlite).select(
        _group(by, database.is_sqlite).label("grouping"),
        _rounded(decisions.c.latency_ms).label("latency"),
        label.label("correct"),
        *(decisions.c[name] for name in (*_KINDS, *_USAGE, *_MONEY)),
    )
    inner = each.subquery().c
    keys = [inner[name] for name in ("grouping", "latency", "correct", *_KINDS)]
    totals = [sa.func.sum(inner[name]).label(name) for name in (*_USAGE, *_MONEY)]
    counts = sa.func.count().label("n"), sa.func.count(inner.draft_cost).label("priced")
    query = sa.select(*keys, *totals, *counts).group_by(*keys)
    tallies: dict[str | None, _Totals] = defaultdict(_Totals)
    tag = by.removeprefix("tag:") if by and by.startswith("tag:") else None
    with database.reading() as connection:
        for row in connection.execute(query.execution_options(yield_per=2000)):
            tallies[json.loads(row.grouping or "{}").get(tag) if tag else row.grouping].add(row)
    groups = sorted(tallies, key=lambda group: (group is None, group))
    return [tallies[group].stats(group) for group in groups]


def wilson_interval(wrong: int, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """(p + z²/2n ± z √(p(1 − p)/n + z²/4n²)) / (1 + z²/n), with p = wrong/n. Wilson (1927)."""
    z, p = NormalDist().inv_cdf((1 + confidence) / 2), wrong / n
    centre, half = p + z * z / (2 * n), z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
    low, high = ((centre + side * half) / (1 + z * z / n) for side in (-1, 1))
    return low if wrong else 0.0, high if wrong < n else 1.0


@dataclass
class _Totals:
    counts: dict[str, Counter[Any]] = field(default_factory=lambda: defaultdict(Counter))
    sums: Counter[str] = field(default_factory=Counter)

    def add(self, row: sa.Row[*tuple[Any, ...]]) -> None:
        """Add `row.n` decisions that are alike."""
        counts, n = self.counts, row.n
        counts["results"]["error" if row.failed else row.unchecked or row.action] += n
        if row.action == UNFINISHED:
            return
        counts["latency"][row.latency] += n
        counts["revisions"][row.revision] += n
        counts["not_needed"].update(dict.fromkeys(json.loads(row.not_needed or "[]"), n))
        if row.unchecked:
            counts["unchecked"][row.unchecked] += n
        else:
            counts["actions"][row.action] += n
            counts["unenforced"][row.action] += n * (row.mode != "enforce")
        self.sums.update(
            {name: getattr(row, name) or 0 for name in (*_USAGE, *_MONEY, "priced")},
            decisions=n,
            served=n * row.released,
            checked=n * row.checked,
            passed=n * (row.checked and row.action in RELEASING),
            failures=n * row.failed,
            labelled=n * (row.correct is not None),
            wrong=n * (row.correct is False),
        )

    def stats(self, group: str | None) -> Stats:
        counts, sums = self.counts, self.sums

        def each(name: str, keys: Sequence[str]) -> dict[Any, int]:
            return {key: counts[name][key] for key in keys}

        latency, cost = counts["latency"], Cost(draft=sums["draft_cost"], checks=sums["check_cost"])
        totals = ("decisions", "served", "checked", "failures", "priced", *_USAGE)
        return Stats(
            group=group,
            unfinished=counts["results"][UNFINISHED],
            revisions=len(counts["revisions"]),
            actions=each("actions", _ACTIONS),
            unchecked=each("unchecked", _UNCHECKED),
            results=each("results", list(RESULTS)),
            unenforced=each("unenforced", _ACTIONS),
            coverage=sums["passed"] / max(sums["checked"], 1),
            not_needed=each("not_needed", sorted(counts["not_needed"])),
            error=ErrorRate.of(sums["wrong"], sums["labelled"]) if sums["labelled"] else None,
            latency_ms={f"p{p}": _percentile(latency, p) if latency else 0 for p in (50, 95, 99)},
            cost=cost if sums["priced"] else None,
            **{name: int(sums[name]) for name in totals},
        )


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
        return TAGS
    raise InputError(unknown("grouping", by, [*_PERIODS, *_COLUMNS, "tag:KEY"]))


def _rounded(ms: sa.ColumnElement[int]) -> sa.ColumnElement[int]:
    """Round a latency to about two significant digits, which keeps the histogram small."""
    steps = [(ms >= step * 10, (ms + step // 2) // step * step) for step in (1000, 100, 10)]
    return sa.case(*steps, else_=ms)


def _percentile(counts: Mapping[int, int], percent: float) -> int:
    """The least value that at least `percent` of a histogram's values do not exceed."""
    values = sorted(counts)
    reached = np.cumsum([counts[value] for value in values])
    return values[int(np.searchsorted(reached * 100, reached[-1] * percent))]
