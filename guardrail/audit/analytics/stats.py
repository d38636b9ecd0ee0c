"""Counts, cost and live error, as a whole or in groups. The database does the adding.

The closed forms behind the error estimate and the drift alarm. They work without SciPy.
"""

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


def wilson_interval(wrong: int, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """(p + z²/2n ± z √(p(1 − p)/n + z²/4n²)) / (1 + z²/n), with p = wrong/n. Wilson (1927)."""
    z, p = NormalDist().inv_cdf((1 + confidence) / 2), wrong / n
    centre, half = p + z * z / (2 * n), z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
    low, high = ((centre + side * half) / (1 + z * z / n) for side in (-1, 1))
    return low if wrong else 0.0, high if wrong < n else 1.0


def excess_p_value(count: int, n: int, limit: float) -> float:
    """The chance of ``count`` or more in ``n``, at a rate of ``limit``: Σ C(n, k) pᵏ (1 − p)ⁿ⁻ᵏ."""
    if count == 0 or limit in (0, 1):
        return float(count == 0 or limit == 1)
    terms = [
        _log_choose(n, k) + k * math.log(limit) + (n - k) * math.log1p(-limit)
        for k in range(count, n + 1)
    ]
    return min(1.0, math.fsum(map(math.exp, terms)))


def higher_p_value(count: int, n: int, reference: int, m: int) -> float:
    """Fisher's exact test that ``count`` in ``n`` is no higher a rate than ``reference`` in ``m``.

    With t = count + reference, it is Σ over k ≥ count of C(n, k) C(m, t − k) / C(n + m, t).
    """
    total = count + reference
    terms = [
        _log_choose(n, k) + _log_choose(m, total - k) - _log_choose(n + m, total)
        for k in range(count, min(n, total) + 1)
    ]
    return min(1.0, math.fsum(map(math.exp, terms)))


def shift_p_value(values: Sequence[float], percentiles: Sequence[float], m: int) -> float:
    """A two-sample Kolmogorov-Smirnov test, against the 0th to 100th percentile of ``m`` values.

    At its k-th percentile, the reference's distribution function passes k/100, give or take 1/m.
    That bounds the distance D from below, ties included, and p = 2 exp(−2 D² nm / (n + m)).
    """
    ordered, marks, n = np.sort(values), np.asarray(percentiles), len(values)
    slack = 1e-5 * np.maximum(abs(marks), 1)  # the percentiles may have been rounded
    levels = np.linspace(0, 1, len(marks))
    under = np.searchsorted(ordered, marks - slack) / n
    up_to = np.searchsorted(ordered, marks + slack, side="right") / n
    distance = max(0.0, float(np.maximum(levels - up_to, under - levels).max()) - 1 / m)
    return min(1.0, 2 * math.exp(-2 * distance**2 * n * m / (n + m)))


def percentile(counts: Mapping[int, int], percent: float) -> int:
    """The least value that at least ``percent`` of a histogram's values do not exceed."""
    values = sorted(counts)
    reached = np.cumsum([counts[value] for value in values])
    return values[int(np.searchsorted(reached * 100, reached[-1] * percent))]


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


_PERIODS = {"minute": 16, "hour": 13, "day": 10, "month": 7}
"""How much of an ISO time names each."""
_COLUMNS = ("policy", "revision", "model", "rule", "action", "mode")
_USAGE = ("calls", *TOKENS)
_MONEY = ("draft_cost", "check_cost")
_KINDS = ("action", "unchecked", "not_needed", "checked", "failed", "released", "mode", "revision")
_ACTIONS: tuple[Action, ...] = get_args(Action)
_UNCHECKED = tuple(why for why in get_args(Unchecked) if why != "pending")  # that is never stored

LET_THROUGH = sa.and_(decisions.c.checked, decisions.c.action.in_(sorted(RELEASING)))
"""The draft passed its check, whole or trimmed. What the mode then serves has no bearing."""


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
    """Requests with a row and no outcome. They are in no other figure but ``results``."""
    revisions: int
    """How many revisions of policies these decisions are from."""
    actions: dict[Action, int]
    """Those of the decisions for which a check was tried, whether or not it failed."""
    unchecked: dict[str, int]
    """The others, by why none was tried."""
    results: dict[str, int]
    """Every request once: under "error", why it is unchecked, "unfinished", or else its action."""
    unenforced: dict[Action, int]
    """Of ``actions``, those in shadow or monitor mode: what enforcing would have done."""
    served: int
    """Callers who got some model's answer at once, for whatever reason."""
    checked: int
    coverage: float
    """The share of the checked drafts that the policy let through, as in a calibration."""
    failures: int
    """Decisions with an error: no draft, or a check that could not be made."""
    not_needed: dict[str, int]
    """For each signal, in how many decisions it did not have to be measured."""
    error: ErrorRate | None
    latency_ms: dict[str, int]
    calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    priced: int
    """The decisions that have a cost."""
    cost: Cost | None


@dataclass
class _Totals:
    counts: dict[str, Counter[Any]] = field(default_factory=lambda: defaultdict(Counter))
    sums: Counter[str] = field(default_factory=Counter)

    def add(self, row: sa.Row[*tuple[Any, ...]]) -> None:
        """Add ``row.n`` decisions that are alike."""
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
            latency_ms={f"p{p}": percentile(latency, p) if latency else 0 for p in (50, 95, 99)},
            cost=cost if sums["priced"] else None,
            **{name: int(sums[name]) for name in totals},
        )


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
    """To two digits, which keeps the histogram small."""
    steps = [(ms >= step * 10, (ms + step // 2) // step * step) for step in (1000, 100, 10)]
    return sa.case(*steps, else_=ms)
