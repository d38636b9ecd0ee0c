"""An evaluation as tables of text, which the terminal and the report both show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from guardrail.evaluation.results import BASELINES, Estimate, Evaluation, Metrics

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
