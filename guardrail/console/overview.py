"""The first page: is the guard still working, and what does it cost?"""

from collections.abc import Mapping
from datetime import UTC, datetime

from fastapi import APIRouter
from starlette.responses import Response

from guardrail.audit import Filter, Stats
from guardrail.console import charts
from guardrail.console.charts import Chart, Column, Mark
from guardrail.console.formats import ACTIONS, percent, plural, whole
from guardrail.console.periods import PERIODS, Period, PeriodName
from guardrail.console.thresholds import thresholds
from guardrail.console.visit import Admitted, Visit

router = APIRouter()

_SAMPLE = 5000


@router.get("/")
def overview(visit: Admitted, period: PeriodName = "24h") -> Response:
    guard, span = visit.guard, PERIODS[period]
    log, calibration = guard.audit, guard.calibration
    since = span.starts()[0]
    chosen = Filter(policy=visit.policy, since=since)
    totals = log.stats(chosen)
    if not totals:
        latest = log.list(Filter(policy=visit.policy), limit=1)
        return visit.page("quiet.html", period=period, latest=latest[0] if latest else None)
    total = totals[0]
    series = {_start(stats): stats for stats in log.stats(chosen, by=span.unit)}
    limits = thresholds(guard.policy, calibration)
    expected = calibration.expected if calibration else None
    certificate = calibration.certificate if calibration else None
    highest_error = max(
        total.error.high if total.error else 0, certificate.max_error if certificate else 0
    )
    return visit.page(
        "overview.html",
        period=period,
        since=_typed(since),
        total=total,
        series=series,
        thresholds=limits,
        expected=expected,
        certificate=certificate,
        actions=_actions(visit, span, series),
        coverage=_coverage(span, series, expected.coverage if expected else None),
        calls=_calls(span, series),
        error_top=charts.ceiling(highest_error),
        distributions=charts.distributions(log.signals(chosen, limit=_SAMPLE), limits),
        sampled=min(_SAMPLE, total.decisions),
        drifts=log.drift(chosen),
    )


def _start(stats: Stats) -> datetime:
    return datetime.fromisoformat(str(stats.group)).replace(tzinfo=UTC)


def _typed(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M}"


def _actions(visit: Visit, period: Period, series: Mapping[datetime, Stats]) -> Chart:
    def column(start: datetime, stats: Stats) -> Column:
        parts = {action: n for action in ACTIONS if (n := stats.actions.get(action))}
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
