"""The data of the console's charts: periods of time, thresholds in rules, and histograms.

templates/charts.html draws them as inline SVG. A plotting library would need the inline styles
that the console's pages forbid, and the style sheet could not colour its charts light and dark.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from guardrail.console import formats
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration
from guardrail.policy.rules import Path, Rule

PeriodName = Literal["1h", "24h", "7d", "30d", "90d"]

SAMPLE = 5000
"""Histograms and replays take this many of the latest decisions, to stay quick on any log."""
_BINS = 20
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Period:
    label: str
    unit: Literal["minute", "hour", "day"]
    length: int
    """The length of the period, as a number of `unit`s."""
    ticks_every: int
    tick_format: str

    @property
    def step(self) -> timedelta:
        return timedelta(**{f"{self.unit}s": 1})

    def since(self) -> datetime:
        return datetime.now(UTC).replace(microsecond=0) - self.length * self.step

    def name(self, start: datetime) -> str:
        return f"{start:%d %b}" if self.unit == "day" else f"{start:%d %b %H:%M}"


PERIODS: dict[PeriodName, Period] = {
    "1h": Period("60 minutes", "minute", 60, 15, "%H:%M"),
    "24h": Period("24 hours", "hour", 24, 6, "%H:%M"),
    "7d": Period("7 days", "hour", 168, 48, "%d %b"),
    "30d": Period("30 days", "day", 30, 7, "%d %b"),
    "90d": Period("90 days", "day", 90, 21, "%d %b"),
}


@dataclass(frozen=True)
class Threshold:
    rule: Rule
    place: Path
    """The keys that lead to it from the list of rules."""
    signal: str
    side: str
    written: float | str
    value: float

    @property
    def key(self) -> str:
        """Its form field's name. It uses the rule's name, so links survive reordering rules."""
        return ".".join(map(str, (self.rule.name, *self.place[2:])))

    def is_crossed_by(self, value: float) -> bool:
        return value > self.value if self.side == "above" else value < self.value


def thresholds(policy: Policy, calibration: Calibration | None) -> list[Threshold]:
    def value(signal: str, written: float | str) -> float:
        if isinstance(written, str) and calibration:
            return calibration.threshold(signal, written)
        return float(written)

    return [
        Threshold(rule, (*path, side), signal, side, written, value(signal, written))
        for index, rule in enumerate(policy.rules)
        for path, signal, bound in rule.when.walk(index, "when")
        for side, written in bound.limits.items()
    ]


@dataclass(frozen=True)
class Column:
    caption: str
    parts: Mapping[str, float]
    """The heights of the segments, bottom first, keyed by CSS class."""
    link: str | None = None


@dataclass(frozen=True)
class Mark:
    at: float
    """From 0 to 1 along its axis."""
    label: str


@dataclass(frozen=True)
class Chart:
    columns: Sequence[Column]
    top: float
    x_ticks: Sequence[Mark]
    y_ticks: Sequence[Mark] = ()
    x_lines: Sequence[Mark] = ()
    y_lines: Sequence[Mark] = ()


@dataclass(frozen=True)
class Distribution:
    signal: str
    low: float
    high: float
    median: float
    crossed: float | None
    """The share of values beyond a threshold, if the signal has one."""
    chart: Chart


def ceiling(value: float) -> float:
    """Round `value` up to an axis limit whose half is also a round number."""
    if value <= 0:
        return 1
    decade = 10.0 ** math.floor(math.log10(value))
    return next(m * decade for m in (1, 2, 3, 4, 6, 8, 10, 20) if m * decade >= value)


def over_time(
    period: Period,
    since: datetime,
    columns: Mapping[datetime, Column],
    *,
    top: float | None = None,
    write: Callable[[float], str] = formats.compact,
    lines: Sequence[Mark] = (),
) -> Chart:
    """A column for every unit of the period, empty where there was no traffic.

    The first and last units are partial. Each caption gets its unit's start in front.
    """
    first = since - (since - _EPOCH) % period.step
    starts = [first + later * period.step for later in range(period.length + 1)]
    named = {at: replace(c, caption=f"{period.name(at)}: {c.caption}") for at, c in columns.items()}
    top = top or ceiling(max([2, *(sum(column.parts.values()) for column in columns.values())]))
    return Chart(
        [named.get(start, Column("", {})) for start in starts],
        top,
        x_ticks=[
            Mark((index + 0.5) / len(starts), f"{start:{period.tick_format}}")
            for index, start in enumerate(starts)
            if (start - _EPOCH) // period.step % period.ticks_every == 0
        ],
        y_ticks=[Mark(at, write(at * top)) for at in (0, 0.5, 1)],
        y_lines=lines,
    )


def distributions(
    signals: Mapping[str, Sequence[float]], thresholds: Sequence[Threshold]
) -> dict[str, Distribution]:
    """A histogram of each signal. Those that rules use come first."""
    names = dict.fromkeys([*(threshold.signal for threshold in thresholds), *signals])
    return {
        name: _distribution(name, signals[name], [t for t in thresholds if t.signal == name])
        for name in names
        if signals.get(name)
    }


def _distribution(signal: str, values: Sequence[float], own: Sequence[Threshold]) -> Distribution:
    shown = [*values, *(threshold.value for threshold in own)]
    low = -ceiling(-min(shown)) if min(shown) < 0 else 0
    high = ceiling(max(1, *shown))
    beyond = [value for value in values if any(t.is_crossed_by(value) for t in own)]
    edges = np.linspace(low, high, _BINS + 1).round(9)
    totals, crossed = _counts(values, edges), _counts(beyond, edges)
    columns = [
        Column(
            f"{left:.3g} to {right:.3g}: {formats.plural(total, 'decision')}",
            {"within": total - over, "beyond": over},
        )
        for left, right, total, over in zip(edges[:-1], edges[1:], totals, crossed, strict=True)
    ]
    chart = Chart(
        columns,
        top=max(totals),
        x_ticks=[Mark(at, f"{low + at * (high - low):g}") for at in (0, 0.5, 1)],
        x_lines=[
            Mark((t.value - low) / (high - low), f"{t.rule.action} {t.side} {t.value:.3g}")
            for t in own
        ],
    )
    share = len(beyond) / len(values) if own else None
    return Distribution(signal, low, high, float(np.median(values)), share, chart)


def _counts(values: Sequence[float], edges: NDArray[np.float64]) -> list[int]:
    """Count values per bin. A value on an edge goes left, as it is not above that threshold."""
    bins = np.digitize(values, edges[1:-1], right=True)
    return [int(count) for count in np.bincount(bins, minlength=_BINS)]
