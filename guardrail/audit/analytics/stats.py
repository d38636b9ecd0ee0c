"""Counts and costs, and a forecast of enforcing, as a whole or in groups.

The database adds up the decisions that are alike, and this module adds up those sums.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np
import sqlalchemy as sa
from pydantic import BaseModel

from guardrail.audit.analytics.bound import SERVED
from guardrail.audit.storage.decode import REVIEWED, TAGS, TOKENS, Reader
from guardrail.audit.storage.query import RESULTS, Filter, Selection
from guardrail.audit.storage.schema import UNFINISHED, decisions
from guardrail.base.errors import InputError, unknown
from guardrail.values.decision import RELEASING, Action, Cost, Effect, Unchecked, effect_of

_PERIODS = {"minute": 16, "hour": 13, "day": 10, "month": 7}
"""The length of the ISO timestamp prefix that identifies each period."""
_COLUMNS = ("policy", "revision", "model", "rule", "action", "mode")
_USAGE = ("calls", *TOKENS)
_MONEY = ("draft_cost", "check_cost")
_KINDS = (
    *("action", "unchecked", "not_needed", "checked", "failed", "released", "retried"),
    *("mode", "revision", "revision_digest"),
)
_UNCHECKED = tuple(why for why in get_args(Unchecked) if why != "pending")  # that is never stored
_NOT_PRICED = "The cost leaves out {} without a price."
_NOT_RETRIED = "It leaves out retries of {} with no draft, which a gateway makes only if enforcing."
_DRAFT = sa.case(
    (decisions.c.action.in_(sorted(RELEASING)), "answer"),  # this spares reading most details
    (decisions.c.details.contains('"draft":null'), "none"),
    (decisions.c.details.contains('"draft":"tool_call"'), "tool_call"),
    else_="answer",
)


class ErrorRate(BaseModel, frozen=True):
    """The labels on spot checks of served answers. `AuditLog.bounds` says what they prove."""

    wrong: int
    n: int
    rate: float


class EnforcementForecast(BaseModel, frozen=True):
    """What enforcing would have done with the requests that were in shadow or monitor mode.

    Those that were checked stand in for those that were not sampled or were dropped.
    """

    requests: int
    """How many requests it is about."""
    estimated: int
    """How many of those had no check of their own."""
    shares: dict[Effect, float]
    """The share of the requests that would have each effect, as in `Stats.effects`."""
    cost: Cost | None
    """What all of them would have cost, if the policy has prices."""
    left_out: tuple[str, ...]
    """Sentences on what else enforcing would do, which these figures do not show."""


class Stats(BaseModel, frozen=True):
    """Totals for a group of decisions.

    Requests that were skipped, not sampled, dropped or cancelled do not count in `coverage`.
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
    """Of `actions`, those in shadow or monitor mode."""
    effects: dict[Effect, int]
    """What callers who did not leave got: the draft `whole`, `revised` or `trimmed`; or it was
    `withheld` or `escalated` by the rules; or else `check_failed`, or there was `no_draft`."""
    if_enforced: EnforcementForecast | None
    """What enforcing would have done, if any decision was in shadow or monitor mode."""
    retried: int
    """How many doubted tool calls went back to the model."""
    served: int
    """How many callers got a model's answer immediately, for whatever reason."""
    checked: int
    """How many drafts were checked."""
    coverage: float
    """The share of checked drafts let through, whole or edited, or that would be if enforced."""
    failures: int
    """Decisions with an error: no draft, or a check that could not be made."""
    not_needed: dict[str, int]
    """For each signal, in how many decisions it did not have to be measured."""
    error: ErrorRate | None
    """The `rate` of `wrong` answers among the `n` served ones that a spot check has labelled."""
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


class _Alike(SimpleNamespace):
    """The sums over `n` decisions that are alike, beside the values that they share."""

    def __init__(self, **columns: Any) -> None:
        super().__init__(**columns)
        has_draft = self.draft != "none"
        self.result = "error" if self.failed else self.unchecked or self.action
        self.effect = effect_of(self.action, failed=self.failed, has_draft=has_draft)
        self.effect_on_caller = "whole" if has_draft and self.mode != "enforce" else self.effect


def stats(reader: Reader, where: Filter | None, by: str | None) -> list[Stats]:
    """Return the totals of each group, in the order of their names."""
    each = Selection(reader.database, where).select(
        _group(by, reader.database.is_sqlite).label("grouping"),
        _rounded(decisions.c.latency_ms).label("latency"),
        sa.case((sa.and_(decisions.c.sampled, SERVED), REVIEWED)).label("correct"),
        _DRAFT.label("draft"),
        *(decisions.c[name] for name in (*_KINDS, *_USAGE, *_MONEY)),
    )
    inner = each.subquery().c
    kinds = ("latency", "correct", "draft", *_KINDS)
    keys = [inner.grouping, *(inner[name] for name in kinds)]
    sums: dict[str, Any] = {name: sa.func.sum(inner[name]) for name in (*_USAGE, *_MONEY)}
    sums |= {"n": sa.func.count(), "priced": sa.func.count(inner.draft_cost)}
    query = sa.select(*keys, *sums.values()).group_by(*keys).execution_options(yield_per=2000)
    groups: dict[str | None, dict[Any, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    tag = by.removeprefix("tag:") if by and by.startswith("tag:") else None
    with reader.database.reading() as connection:
        for group, *row in connection.execute(query):
            name = json.loads(group or "{}").get(tag) if tag else group
            added = dict(zip(sums, (float(each or 0) for each in row[len(kinds) :]), strict=True))
            groups[name][tuple(zip(kinds, row, strict=False))].update(added)
    names = sorted(groups, key=lambda name: (name is None, name))
    return [_totals(reader, name, groups[name]) for name in names]


def _totals(reader: Reader, group: str | None, sums: dict[Any, Counter[str]]) -> Stats:
    rows = [_Alike(**dict(kind), **added) for kind, added in sums.items()]
    results = _count(rows, "result", RESULTS)
    rows = [row for row in rows if row.action != UNFINISHED]
    tried, checked = [r for r in rows if not r.unchecked], [r for r in rows if r.checked]
    stayed = [row for row in rows if row.unchecked != "cancelled"]
    labels = _count(rows, "correct", (True, False))
    wrong, labelled = labels[False], sum(labels.values())
    cost = Cost(draft=_sum(rows, "draft_cost"), checks=_sum(rows, "check_cost"))
    not_needed: Counter[str] = Counter()
    for row in rows:
        not_needed.update(dict.fromkeys(json.loads(row.not_needed or "[]"), row.n))
    return Stats(
        group=group,
        decisions=_sum(rows),
        unfinished=results[UNFINISHED],
        revisions=len({row.revision for row in rows}),
        actions=_count(tried, "action", get_args(Action)),
        unchecked=_count(rows, "unchecked", _UNCHECKED),
        results=results,
        unenforced=_count((r for r in tried if r.mode != "enforce"), "action", get_args(Action)),
        effects=_count(stayed, "effect_on_caller", get_args(Effect)),
        if_enforced=_forecast(reader, [row for row in stayed if row.mode != "enforce"]),
        retried=_sum(row for row in rows if row.retried),
        served=_sum(row for row in rows if row.released),
        checked=_sum(checked),
        coverage=_sum(row for row in checked if row.action in RELEASING) / max(_sum(checked), 1),
        failures=results["error"],
        not_needed=dict(sorted(not_needed.items())),
        error=ErrorRate(wrong=wrong, n=labelled, rate=wrong / labelled) if labelled else None,
        latency_ms={f"p{percent}": _percentile(rows, percent) for percent in (50, 95, 99)},
        cost=cost if _sum(rows, "priced") else None,
        **{name: _sum(rows, name) for name in (*_USAGE, "priced")},
    )


def _forecast(reader: Reader, rows: Sequence[_Alike]) -> EnforcementForecast | None:
    """Scale up each revision's checks by itself, since revisions can sample differently."""
    effects: dict[Effect, float] = dict.fromkeys(get_args(Effect), 0)
    cost, estimated = Cost(), 0
    left_out: Counter[str] = Counter()
    for digest in {row.revision_digest for row in rows}:
        own = [row for row in rows if row.revision_digest == digest]
        drafted = [row for row in own if row.draft != "none"]
        decided = [row for row in drafted if row.unchecked in (None, "skipped")]
        if drafted and not decided:
            left_out["It leaves out {} of a revision that has had no check yet."] += _sum(own)
            continue
        scale = _sum(drafted) / max(_sum(decided), 1)
        estimated += _sum(drafted) - _sum(decided)
        effects["no_draft"] += _sum(own) - _sum(drafted)
        for row in decided:
            effects[row.effect] += row.n * scale
        cost += Cost(draft=_sum(own, "draft_cost"), checks=_sum(own, "check_cost") * scale)
        for sentence, count in _unforeseen(reader.revision(digest).policy, decided, scale):
            left_out[sentence] += round(count)
        left_out[_NOT_RETRIED] += _sum(r for r in own if r.draft == "none" and r.calls <= r.n)
        if _sum(rows, "priced"):
            left_out[_NOT_PRICED] += _sum(drafted) - _sum(drafted, "priced")
    if not (requests := round(sum(effects.values()))):
        return None
    return EnforcementForecast(
        requests=requests,
        estimated=estimated,
        shares={effect: count / requests for effect, count in effects.items()},
        cost=cost if _sum(rows, "priced") else None,
        left_out=tuple(
            sentence.format(f"{count:,.0f} request{'s' * (count != 1)}")
            for sentence, count in sorted(left_out.items())
            if count
        ),
    )


def _unforeseen(policy: Any, rows: Sequence[_Alike], scale: float) -> Iterator[tuple[str, float]]:
    """Yield what only enforcing brings about, each with the number of requests that it affects."""
    if any(isinstance(rule.get("to"), dict) for rule in policy["rules"]):
        yield (
            "It leaves out the cost and the answers of the stronger model, for {}.",
            scale * _sum(row for row in rows if row.action == "escalate"),
        )
    yield (
        "It leaves out the second try, and its cost, for {} with a doubted tool call.",
        scale * _sum(row for row in rows if row.draft == "tool_call" and row.checked),
    )
    yield (
        "It leaves out deadline_seconds, which {} outlasted. Those may fail when enforced.",
        scale * _sum(row for row in rows if row.latency > 1000 * policy["deadline_seconds"]),
    )
    if policy.get("budget", {}).keys() - {"request"}:
        yield (
            "It leaves out the budget, which checking {} more may spend.",
            (scale - 1) * _sum(rows),
        )


def _sum(rows: Iterable[_Alike], name: str = "n") -> Any:
    return sum(getattr(row, name) for row in rows)


def _count(rows: Iterable[_Alike], name: str, values: Iterable[Any]) -> dict[Any, int]:
    """Count the decisions that have each of these values of an attribute."""
    counts: Counter[object] = Counter()
    for row in rows:
        counts[getattr(row, name)] += row.n
    return {value: counts[value] for value in values}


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


def _percentile(rows: Sequence[_Alike], percent: float) -> int:
    """The least latency that at least `percent` of the decisions do not exceed."""
    ordered = sorted(rows, key=lambda row: row.latency)
    reached = np.cumsum([row.n for row in ordered])
    return ordered[np.searchsorted(reached * 100, reached[-1] * percent)].latency if rows else 0
