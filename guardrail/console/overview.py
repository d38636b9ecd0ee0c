"""The first page: is the guard still working, and what does it cost?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from fastapi import APIRouter
from starlette.responses import Response

from guardrail.audit import AuditLog, Drift, Filter, Stats
from guardrail.console import charts
from guardrail.console.charts import Chart, Column, Mark
from guardrail.console.formats import ACTIONS, percent, plural, whole
from guardrail.console.periods import PERIODS, Period, PeriodName
from guardrail.console.thresholds import thresholds
from guardrail.console.visit import Admitted, Visit

router = APIRouter()

_LARGE = 20_000
"""Decisions in a period. The figures of fewer are read afresh for every request."""


@dataclass(frozen=True)
class Figures:
    read_at: datetime
    since: datetime
    total: Stats
    series: Mapping[datetime, Stats]
    signals: Mapping[str, Sequence[float]]
    drifts: Sequence[Drift]

    @classmethod
    def read(cls, log: AuditLog, policy: str, period: Period) -> Self | None:
        now, since = datetime.now(UTC), period.starts()[0]
        chosen = Filter(policy=policy, since=since)
        if not (totals := log.stats(chosen)):
            return None
        series = {_start(stats): stats for stats in log.stats(chosen, by=period.unit)}
        signals = log.signals(chosen, limit=charts.SAMPLE)
        return cls(now, since, totals[0], series, signals, log.drift(chosen))


@router.get("/")
def overview(visit: Admitted, period: PeriodName = "24h") -> Response:
    guard, span = visit.guard, PERIODS[period]
    subject = guard.audit, visit.policy, span
    figures = visit.site.recent.get(subject, lambda: Figures.read(*subject), keep=_is_large)
    calibration = guard.calibration
    outdated = calibration.outdated(guard.policy) if calibration else None
    if figures is None:
        latest = guard.audit.list(Filter(policy=visit.policy), limit=1)
        return visit.page(
            "quiet.html", period=period, latest=latest[0] if latest else None, outdated=outdated
        )
    error = figures.total.error
    expected = calibration.expected.coverage if calibration and calibration.expected else None
    target = calibration.certificate.max_error if calibration and calibration.certificate else None
    return visit.page(
        "overview.html",
        period=period,
        outdated=outdated,
        figures=figures,
        since=_typed(figures.since),
        actions=_actions(visit, span, figures.series),
        distributions=charts.distributions(figures.signals, thresholds(guard.policy, calibration)),
        coverage=_coverage(span, figures.series, expected),
        calls=_calls(span, figures.series),
        max_error=target,
        error_top=charts.ceiling(max(error.high if error else 0, target or 0)),
    )


def _is_large(figures: Figures | None) -> bool:
    return figures is not None and figures.total.decisions >= _LARGE


def _start(stats: Stats) -> datetime:
    return datetime.fromisoformat(str(stats.group)).replace(tzinfo=UTC)


def _typed(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M}"


def _actions(visit: Visit, period: Period, series: Mapping[datetime, Stats]) -> Chart:
    def column(start: datetime, stats: Stats) -> Column:
        parts: dict[str, int] = {a: stats.actions[a] for a in ACTIONS if stats.actions[a]}
        counts = ", ".join(f"{whole(n)} {action}" for action, n in parts.items())
        link = visit.url("/decisions", since=_typed(start), until=_typed(start + period.step))
        return Column(f"{period.name(start)}: {counts}", parts, link)

    return charts.over_time(period, {start: column(start, s) for start, s in series.items()})


def _coverage(period: Period, series: Mapping[datetime, Stats], expected: float | None) -> Chart:
    columns = {
        start: Column(
            f"{period.name(start)}: {percent(s.coverage)} of {plural(s.decisions, 'decision')}",
            {"allow": s.coverage, "rest": 1 - s.coverage},
        )
        for start, s in series.items()
    }
    lines = [] if expected is None else [Mark(expected, f"calibration {percent(expected)}")]
    return charts.over_time(period, columns, top=1, write=percent, lines=lines)


def _calls(period: Period, series: Mapping[datetime, Stats]) -> Chart:
    columns = {
        start: Column(
            f"{period.name(start)}: {plural(s.calls, 'call')}, "
            f"{whole(s.input_tokens)} tokens in, {whole(s.output_tokens)} out",
            {"within": s.calls},
        )
        for start, s in series.items()
    }
    return charts.over_time(period, columns)
