"""The overview page: a period's request outcomes, the guard's error rate, and its cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

from fastapi import APIRouter
from starlette.responses import Response

from guardrail.audit import AuditLog, Drift, Filter, Stats
from guardrail.calibration.status import CertificateStatus, certificate_status
from guardrail.console import charts
from guardrail.console.charts import PERIODS, Chart, Column, Mark, Period, PeriodName
from guardrail.console.formats import percent, plural, spaced, whole
from guardrail.console.session import Admitted, Visit
from guardrail.console.thresholds import thresholds
from guardrail.values.decision import RELEASING, Action

router = APIRouter()

_LARGE = 20_000
"""A period's figures are cached once it has this many decisions."""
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
class _Shares:
    """How some requests ended for their callers. Each request counts once."""

    whole: int
    trimmed: int
    withheld: int
    unanswered: int = 0
    """No answer, because of an error or a caller who left; or no outcome yet."""

    @property
    def total(self) -> int:
        return self.whole + self.trimmed + self.withheld + self.unanswered

    @classmethod
    def served(cls, log: AuditLog, chosen: Filter, total: Stats) -> Self:
        """Count what callers got at once. A draft sent for human review counts as withheld."""
        failures = (replace(chosen, result=result) for result in ("error", "cancelled"))
        lost = sum(each.decisions - each.served for some in failures for each in log.stats(some))
        trimmed = total.actions["trim"] - total.unenforced["trim"]
        withheld = total.decisions - total.served - lost
        return cls(total.served - trimmed, trimmed, withheld, lost + total.unfinished)

    @classmethod
    def if_enforced(cls, actions: Mapping[Action, int]) -> Self:
        released = sum(actions[action] for action in RELEASING)
        return cls(released - actions["trim"], actions["trim"], sum(actions.values()) - released)


@dataclass(frozen=True)
class _Figures:
    read_at: datetime
    period: Period
    since: datetime
    total: Stats
    served: _Shares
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
            _Shares.served(log, chosen, totals[0]),
            {_start(stats): stats for stats in log.stats(chosen, by=period.unit)},
            log.signals(chosen, limit=charts.SAMPLE),
            log.drift(chosen),
        )


@router.get("/")
def overview(visit: Admitted, period: PeriodName = "24h") -> Response:
    guard, revision = visit.guard, visit.query.get("revision")
    subject = guard.audit, visit.policy, revision, PERIODS[period]
    figures = visit.site.recent.get(subject, lambda: _Figures.read(*subject), keep=_is_large)
    latest = guard.audit.list(Filter(policy=visit.policy), limit=1)
    calibration = guard.calibration
    context = {
        "period": period,
        "revision": revision,
        "latest": latest[0] if latest else None,
        "standing": _standing(visit),
        "outdated": calibration.outdated(guard.policy) if calibration else None,
    }
    if figures is None:
        return visit.page("quiet.html", **context)
    error = figures.total.error
    expected = calibration.expected.coverage if calibration and calibration.expected else None
    target = calibration.certificate.max_error if calibration and calibration.certificate else None
    return visit.page(
        "overview.html",
        figures=figures,
        since=_typed(figures.since),
        if_enforced=_Shares.if_enforced(figures.total.unenforced),
        over_time=_results(visit, figures),
        distributions=charts.distributions(figures.signals, thresholds(guard.policy, calibration)),
        coverage=_coverage(figures, expected),
        calls=_calls(figures),
        max_error=target,
        error_top=charts.ceiling(max(error.high if error else 0, target or 0)),
        **context,
    )


def _standing(visit: Visit) -> CertificateStatus:
    """Return the certificate's status, cached per guard if reading the spot checks is slow."""
    guard = visit.guard
    key = "standing", id(guard)
    return visit.site.recent.get(
        key, lambda: certificate_status(guard.policy, guard.calibration, guard.audit)
    )


def _is_large(figures: _Figures | None) -> bool:
    return figures is not None and figures.total.decisions >= _LARGE


def _start(stats: Stats) -> datetime:
    return datetime.fromisoformat(str(stats.group)).replace(tzinfo=UTC)


def _typed(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}".removesuffix(":00")


def _results(visit: Visit, figures: _Figures) -> Chart:
    period, revision = figures.period, visit.query.get("revision")

    def column(start: datetime, stats: Stats) -> Column:
        parts = {result: n for result, n in stats.results.items() if n}
        counts = ", ".join(f"{whole(n)} {spaced(result)}" for result, n in parts.items())
        since, until = _typed(max(start, figures.since)), _typed(start + period.step)
        link = visit.url("/decisions", since=since, until=until, revision=revision)
        return Column(f"{period.name(start)}: {counts}", parts, link)

    columns = {start: column(start, stats) for start, stats in figures.series.items()}
    return charts.over_time(period, figures.since, columns)


def _coverage(figures: _Figures, expected: float | None) -> Chart:
    period = figures.period
    columns = {
        start: Column(
            f"{period.name(start)}: {percent(s.coverage)} of {plural(s.checked, 'checked draft')}",
            {"allow": s.coverage, "rest": 1 - s.coverage},
        )
        for start, s in figures.series.items()
        if s.checked
    }
    lines = [] if expected is None else [Mark(expected, f"calibration {percent(expected)}")]
    return charts.over_time(period, figures.since, columns, top=1, write=percent, lines=lines)


def _calls(figures: _Figures) -> Chart:
    columns = {
        start: Column(
            f"{figures.period.name(start)}: {plural(s.calls, 'call')}, "
            f"{whole(s.input_tokens)} tokens in, {whole(s.output_tokens)} out",
            {"within": s.calls},
        )
        for start, s in figures.series.items()
    }
    return charts.over_time(figures.period, figures.since, columns)
