"""The results of an evaluation, and the tables that the terminal and the report show of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from pydantic import BaseModel

BASELINES = ("answer_length", "token_entropy")
"""Signals that cost no extra call. Any other has to beat them to be worth its calls."""


class Estimate(BaseModel, frozen=True):
    """A value with its 95% interval, from 1,000 seeded bootstrap resamples.

    Rows that share a source, an image or a prompt are drawn together.

    Attributes:
        value: The value on the rows themselves.
        low: The lower end of the interval.
        high: The upper end of the interval.
    """

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


class CurvePoint(BaseModel, frozen=True):
    """The result, on the labelled rows, of withholding answers that score above `threshold`."""

    coverage: float
    threshold: float
    error: Estimate
    right_lost: int = 0
    wrong_served: int = 0


class SignalMetrics(BaseModel, frozen=True):
    """How well one signal finds wrong answers. A metric that the rows leave undefined is None.

    Attributes:
        rows: The number of rows that have a label and on which the signal was measured.
        auroc: The chance that a wrong answer scores above a right one.
        prr_precision: The average precision of the right answers, which is the Inv-Entropy paper's
            PRR. Chance is the accuracy.
        prr_rejection: The area under the rejection curve, from random (0) to perfect (1), which is
            LM-Polygraph's PRR.
        brier: The squared error of P(wrong), from an isotonic fit on other rows in five folds.
            `risk` is taken as it is.
        auroc_gain: The paired difference from each baseline's AUROC.
        risk_coverage: Thresholds about 5% of coverage apart, each with its `threshold`,
            `coverage`, `error`, `right_lost` and `wrong_served`.
    """

    rows: int = 0
    auroc: Estimate | None = None
    prr_precision: Estimate | None = None
    prr_rejection: Estimate | None = None
    brier: Estimate | None = None
    auroc_gain: dict[str, Estimate] = {}
    risk_coverage: tuple[CurvePoint, ...] = ()


class Metrics(BaseModel, frozen=True):
    """The policy's metrics and each signal's, on all rows or on one group.

    Attributes:
        rows: The number of rows.
        labelled: How many are known to be right or wrong.
        failed: How many got no draft, or could not be checked.
        actions: How many got each action.
        coverage: The share of drafts that were released, by allow, warn or trim.
        error_unguarded: The share of drafts that are wrong.
        error_allowed: The share of released answers that are wrong. A trimmed one is wrong if any
            character of a span is left, apart from white space and list markers.
        right_text_kept: The share of the characters known to be right that reached the caller.
        calls: Model calls per answer, the judge's included.
        probes: Probes per answer.
        cost_draft: The cost of a draft, if the policy has prices. It is unknown for a logged
            decision that called a judge or a probe.
        cost_checks: The cost of checking a draft, if the policy has prices.
        signals: Each signal's metrics.
        tsu: Temperature sensitivity of uncertainty, which needs no labels: for each signal, the
            share of rows where it rises strictly from each temperature to the next.
    """

    rows: int
    labelled: int
    failed: int
    actions: dict[str, int]
    coverage: Estimate | None
    error_unguarded: Estimate | None
    error_allowed: Estimate | None
    right_text_kept: Estimate | None = None
    calls: Estimate | None
    probes: Estimate | None
    cost_draft: Estimate | None = None
    cost_checks: Estimate | None = None
    signals: dict[str, SignalMetrics]
    tsu: dict[str, Estimate] = {}


class Evaluation(BaseModel, frozen=True):
    """The result of `evaluate`. Its JSON is what `guardrail eval --json` prints.

    Attributes:
        data: The data file's name, if there was a file.
        policy: The policy's name.
        revision: The id of the policy's revision.
        models: The models that wrote the drafts.
        temperatures: The temperatures over which TSU was measured.
        overall: The metrics of all rows.
        groups: The metrics for each value of `group`, if there are at most 100.
        notes: What a reader needs to know in order to trust the figures.
    """

    data: str | None
    policy: str
    revision: str
    models: tuple[str, ...]
    temperatures: tuple[float, ...] = ()
    overall: Metrics
    groups: dict[str, Metrics]
    notes: tuple[str, ...]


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
    """Yield the tables of policy metrics, cost, signal metrics, thresholds and TSU."""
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
    """Yield a table of thresholds and their results for each signal, the best signal first."""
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
        return Cell("–")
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
