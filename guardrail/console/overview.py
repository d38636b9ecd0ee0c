"""The overview page: a period's request outcomes, the guard's error rate, and its cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from fastapi import APIRouter
from starlette.responses import Response

from guardrail.audit import AuditLog, Drift, Filter, Stats
from guardrail.console import charts
from guardrail.console.charts import PERIODS, Chart, Column, Mark, Period, PeriodName, thresholds
from guardrail.console.formats import percent, plural, spaced, whole
from guardrail.console.session import Admitted, Visit

router = APIRouter()

_LARGE = 20_000
"""Figures are cached once they rest on this many decisions."""
NOT_CHECKED = {
    "error": "there was no draft, or the check could not be made",
    "skipped": "a rule on the request's tags decided",
    "not_sampled": "a monitor's sample left it out",
    "dropped": "too many of a monitor's checks were waiting",
    "cancelled": "the caller left before the decision",
    "unfinished": "it is still running, or its process died",
}
"""The results that are not policy actions, each with its explanation."""


@dataclass(frozen=True)
class _Figures:
    read_at: datetime
    period: Period
    since: datetime
    total: Stats
    failures: Sequence[tuple[str, int]]
    series: Mapping[datetime, Stats]
    signals: Mapping[str, Sequence[float]]
    drifts: Sequence[Drift]

    @classmethod
    def read(cls, log: AuditLog, policy: str, revision: str | None, period: Period) -> Self | None:
        now, since = datetime.now(UTC), period.since()
        chosen = Filter(policy=policy, revision=revision, since=since, until=now)
        if not (totals := log.stats(chosen)):
            return None
        return cls(
            now,
            period,
            since,
            totals[0],
            log.failures(chosen),
            {_start(stats): stats for stats in log.stats(chosen, by=period.unit)},
            log.signals(chosen, limit=charts.SAMPLE),
            log.drift(chosen),
        )


@router.get("/")
def overview(visit: Admitted, period: PeriodName = "24h") -> Response:
    guard, revision = visit.guard, visit.query.get("revision")
    subject = guard.audit, visit.policy, revision, PERIODS[period]
    figures = visit.site.recent.get(subject, lambda: _Figures.read(*subject), keep=_is_large)
    own, calibration = Filter(policy=visit.policy), guard.calibration
    # A bound is about the policy as it stands, so it takes no notice of the period.
    bounds = visit.site.recent.get(
        (guard.audit, guard.revision.id),
        lambda: guard.audit.bounds(own, revision=guard.revision),
        keep=lambda found: sum(each.labelled + each.waiting for each in found) >= _LARGE,
    )
    context = {
        "period": period,
        "revision": revision,
        "latest": next(iter(guard.audit.list(own, limit=1)), None),
        "bounds": bounds,
        "outdated": calibration.outdated(guard.policy) if calibration else None,
    }
    if figures is None:
        return visit.page("quiet.html", **context)
    expected = calibration.expected.coverage if calibration and calibration.expected else None
    return visit.page(
        "overview.html",
        figures=figures,
        since=_typed(figures.since),
        over_time=_results(visit, figures),
        distributions=charts.distributions(figures.signals, thresholds(guard.policy, calibration)),
        coverage=_coverage(figures, expected),
        calls=_calls(figures),
        **context,
    )


def _is_large(figures: _Figures | None) -> bool:
    return figures is not None and figures.total.decisions >= _LARGE


def _start(stats: Stats) -> datetime:
    return datetime.fromisoformat(str(stats.group)).replace(tzinfo=UTC)


def _typed(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}".removesuffix(":00")


def _results(visit: Visit, figures: _Figures) -> Chart:
    revision, columns = visit.query.get("revision"), {}
    for start, stats in figures.series.items():
        parts = {result: n for result, n in stats.results.items() if n}
        counts = ", ".join(f"{whole(n)} {spaced(result)}" for result, n in parts.items())
        since, until = _typed(max(start, figures.since)), _typed(start + figures.period.step)
        link = visit.url("/decisions", since=since, until=until, revision=revision)
        columns[start] = Column(counts, parts, link)
    return charts.over_time(figures.period, figures.since, columns)


def _coverage(figures: _Figures, expected: float | None) -> Chart:
    period, columns = figures.period, {}
    for start, stats in figures.series.items():
        if stats.checked:
            caption = f"{percent(stats.coverage)} of {plural(stats.checked, 'checked draft')}"
            columns[start] = Column(caption, {"allow": stats.coverage, "rest": 1 - stats.coverage})
    lines = [] if expected is None else [Mark(expected, f"calibration {percent(expected)}")]
    return charts.over_time(period, figures.since, columns, top=1, write=percent, lines=lines)


def _calls(figures: _Figures) -> Chart:
    columns = {}
    for start, stats in figures.series.items():
        tokens = f"{whole(stats.input_tokens)} tokens in, {whole(stats.output_tokens)} out"
        columns[start] = Column(f"{plural(stats.calls, 'call')}, {tokens}", {"within": stats.calls})
    return charts.over_time(figures.period, figures.since, columns)
