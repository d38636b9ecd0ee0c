"""What an evaluation found. Its JSON is what ``guardrail eval --json`` prints.

An evaluation as tables of text, which the terminal and the report both show.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from pydantic import BaseModel

BASELINES = ("answer_length", "token_entropy")
"""Signals that cost no extra call. Any other has to beat them to be worth its calls."""


class Estimate(BaseModel, frozen=True):
    """A value and its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


class CurvePoint(BaseModel, frozen=True):
    """What a rule that withholds answers above ``threshold`` gives, on the labelled rows."""

    coverage: float
    threshold: float
    error: Estimate
    right_lost: int = 0
    wrong_served: int = 0


class SignalMetrics(BaseModel, frozen=True):
    """How well one signal finds wrong answers. What the rows leave undefined is None."""

    rows: int = 0
    """Those that have both the signal and a label."""
    auroc: Estimate | None = None
    prr_precision: Estimate | None = None
    prr_rejection: Estimate | None = None
    brier: Estimate | None = None
    auroc_gain: dict[str, Estimate] = {}
    """The paired difference from each baseline's AUROC."""
    risk_coverage: tuple[CurvePoint, ...] = ()


class Metrics(BaseModel, frozen=True):
    """The policy's figures and each signal's, on all rows or on one group."""

    rows: int
    labelled: int
    failed: int
    """Rows that got no draft, or whose check could not be made."""
    actions: dict[str, int]
    coverage: Estimate | None
    """The share of rows whose draft was released, by allow, warn or trim."""
    error_unguarded: Estimate | None
    error_allowed: Estimate | None
    """The share of wrong answers among those released, as they stand after trimming."""
    right_text_kept: Estimate | None = None
    """The share of the characters known to be right that reached the caller."""
    calls: Estimate | None
    probes: Estimate | None
    cost_draft: Estimate | None = None
    """For an answer, at the policy's prices, over the rows whose cost is known."""
    cost_checks: Estimate | None = None
    signals: dict[str, SignalMetrics]
    tsu: dict[str, Estimate] = {}
    """For each signal, the share of rows where it rises strictly with the temperature."""


class Evaluation(BaseModel, frozen=True):
    data: str | None
    policy: str
    revision: str
    models: tuple[str, ...]
    temperatures: tuple[float, ...] = ()
    overall: Metrics
    groups: dict[str, Metrics]
    notes: tuple[str, ...]


ABSENT = "–"


@dataclass(frozen=True)
class Cell:
    value: str
    interval: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[Cell, ...]]


def tables(evaluation: Evaluation) -> Iterator[Table]:
    """The policy's and its cost, the signals' for all rows and each group, thresholds, TSU."""
    slices = [("all rows", evaluation.overall), *evaluation.groups.items()]
    yield Table(
        "Policy",
        ("", "Rows", "Wrong, unguarded", "Wrong, allowed", "Coverage", "Right text kept", "Calls"),
        [_policy_row(name, metrics) for name, metrics in slices],
    )
    if evaluation.overall.cost_checks:
        costs = [(Cell(name), *map(_money, (m.cost_draft, m.cost_checks))) for name, m in slices]
        yield Table("Cost of an answer", ("", "Draft", "Checks"), costs)
    for position, (name, metrics) in enumerate(slices):
        if any(signal.auroc for signal in metrics.signals.values()):
            yield _signals(f"Signals, group {name}" if position else "Signals", metrics)
        if not position:
            yield from islice(thresholds(metrics), 1)
    if evaluation.temperatures:
        temperatures = " < ".join(f"{t:g}" for t in evaluation.temperatures)
        rows = [
            (Cell(signal), Cell(name), cell(metrics.tsu.get(signal), ".1%"))
            for signal in evaluation.overall.tsu
            for name, metrics in slices
        ]
        yield Table(f"TSU over {temperatures}", ("", "", "Rises strictly"), rows)


def thresholds(metrics: Metrics) -> Iterator[Table]:
    """What a rule on each signal could give, the best signal first."""
    ranked = {n: m.auroc.value for n, m in metrics.signals.items() if m.auroc}
    for name in sorted(ranked, key=lambda name: (name in BASELINES, name != "risk", -ranked[name])):
        curve = metrics.signals[name].risk_coverage
        wrong = curve[-1].wrong_served
        right = metrics.signals[name].rows - wrong
        rows = [
            (
                Cell(str(point.threshold)),
                Cell(f"{point.coverage:.1%}"),
                cell(point.error, ".1%"),
                Cell(f"{point.right_lost:,}", f"of {right:,}"),
                Cell(f"{point.wrong_served:,}", f"of {wrong:,}"),
            )
            for point in reversed(curve)
        ]
        header = ("Withhold above", "Coverage", "Wrong, allowed", "Right lost", "Wrong served")
        yield Table(f"Thresholds on {name}", header, rows)


def cell(estimate: Estimate | None, spec: str = ".3f") -> Cell:
    if estimate is None:
        return Cell(ABSENT)
    if estimate.low == estimate.high:
        return Cell(format(estimate.value, spec))
    low, high = format(estimate.low, spec).rstrip("%"), format(estimate.high, spec)
    return Cell(
        format(estimate.value, spec), f"{low} to {high}" if low[0] in "+-" else f"{low}–{high}"
    )


def _money(estimate: Estimate | None) -> Cell:
    return cell(estimate, ".6f")


def _policy_row(name: str, metrics: Metrics) -> tuple[Cell, ...]:
    shares = (
        metrics.error_unguarded,
        metrics.error_allowed,
        metrics.coverage,
        metrics.right_text_kept,
    )
    shown = (cell(share, ".1%") for share in shares)
    return Cell(name), Cell(f"{metrics.rows:,}"), *shown, cell(metrics.calls, ".1f")


def _signals(title: str, metrics: Metrics) -> Table:
    rivals = [b for b in BASELINES if any(b in m.auroc_gain for m in metrics.signals.values())]
    aurocs = {name: m.auroc.value if m.auroc else -1 for name, m in metrics.signals.items()}
    rival = max(rivals, key=aurocs.__getitem__, default=BASELINES[0])
    rows = []
    for name in sorted(aurocs, key=lambda name: (name in BASELINES, -aurocs[name])):
        signal = metrics.signals[name]
        remarks = ["baseline"] if name in BASELINES else []
        if signal.rows < metrics.labelled:
            remarks.append(f"{signal.rows:,} rows" if signal.rows else "not available")
        scores = (signal.auroc, signal.prr_precision, signal.prr_rejection, signal.brier)
        gain = cell(signal.auroc_gain.get(rival), "+.3f")
        rows.append((Cell(name, ", ".join(remarks)), *map(cell, scores), gain))
    return Table(
        title, ("", "AUROC", "PRR, precision", "PRR, rejection", "Brier", f"AUROC − {rival}"), rows
    )
