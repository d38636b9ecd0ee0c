"""Put an evaluation into words and tables, which the terminal and the report both show."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from guardrail.evaluation.results import BASELINES, Estimate, Evaluation, Metrics, RuleThresholds

_FEWEST_OF_A_KIND = 10  # with fewer, the bootstrap's intervals are too narrow to go by
_EFFECTS = {"revised": "mended", "missed": "", "whole": ""}


class Cell(NamedTuple):
    value: str
    interval: str = ""


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    is_detail: bool = False
    """Only the report shows it."""


def summary(metrics: Metrics, read: Sequence[str], *, are_given: bool) -> list[str]:
    """Return the sentences with which an evaluation begins. `read` are the rules' scores."""
    lines = []
    if metrics.wrong_caught:
        caught = _share(metrics.wrong_caught, metrics.wrong_drafts)
        lines.append(f"Wrong answers stopped or mended: {caught}.")
    if metrics.right_altered:
        altered = _share(metrics.right_altered, metrics.right_drafts)
        lines.append(f"Right answers altered: {altered}.")
    if not metrics.labelled and metrics.coverage:
        released = f"{metrics.coverage.value:.0%} of the answers were released"
        lines.append(f"No row has a label, so this shows only that {released}.")
    spent = [(metrics.calls, "model calls"), (metrics.tokens, "tokens")]
    costs = [f"{1000 * each.value:,.0f} {unit}" for each, unit in spent if each and each.value]
    if metrics.cost_draft and metrics.cost_checks:
        checks = 1000 * metrics.cost_checks.value
        total = 1000 * metrics.cost_draft.value + checks
        costs.append(f"{total:,.2f} at the policy's prices ({checks:,.2f} for the checks)")
    elif metrics.tokens and metrics.tokens.value:
        costs[-1] += " (with `prices` in the policy, this shows money too)"
    what = "Checking 1,000 answers costs" if are_given else "1,000 answers and their checks cost"
    lines.append(f"{what} {', '.join(costs) or 'no model call'}.")
    is_alarming, verdict = _verdict(metrics, read)
    return [*filter(None, [verdict, *lines] if is_alarming else [*lines, verdict])]


def leading(metrics: Metrics, names: Collection[str]) -> str | None:
    """Return the best of these signals, leaving aside those that few rows have."""
    found = {
        n: (m.rows, m.auroc.value) for n, m in metrics.signals.items() if n in names and m.auroc
    }
    most = max((rows for rows, _ in found.values()), default=0)
    return max(found, key=lambda name: (2 * found[name][0] > most, found[name][1]), default=None)


def _verdict(metrics: Metrics, read: Sequence[str]) -> tuple[bool, str]:
    """Say whether the policy's signal is any good, and whether that has to be said first."""
    name = leading(metrics, read or metrics.signals.keys() - set(BASELINES))
    if name is None or not (auroc := (signal := metrics.signals[name]).auroc):
        return False, ""
    wrong = signal.risk_coverage[-1].wrong_served
    if min(wrong, signal.rows - wrong) < _FEWEST_OF_A_KIND:
        needed = f"{_FEWEST_OF_A_KIND} wrong answers and as many right"
        return False, f"To judge `{name}` takes {needed}."
    score = f"AUROC {auroc.value:.2f}, between {auroc.low:.2f} and {auroc.high:.2f}"
    if auroc.low <= 0.5:
        return True, (
            "On these rows the check does no better than chance at finding wrong answers "
            f"(`{name}` has {score}; chance is 0.5). Before you enforce it, try a stronger judge "
            "or another detector."
        )
    if (gain := signal.auroc_gain.get("answer_length")) is None:
        return False, f"`{name}` beats chance ({score})."
    compared = "beats" if gain.low > 0 else "does not clearly beat"
    length = f"length has {auroc.value - gain.value:.2f}"
    return gain.low <= 0, f"`{name}` {compared} answer length ({score}; {length})."


def _share(share: Estimate, effects: Mapping[str, int]) -> str:
    counted = {word: n for effect, n in effects.items() if (word := _EFFECTS.get(effect, effect))}
    kinds = ", ".join(f"{count:,} {word}" for word, count in counted.items())
    total = f"{share.value:.0%}, or {sum(counted.values()):,} of {sum(effects.values()):,}"
    return f"{total} ({kinds})" if kinds else total


def tables(evaluation: Evaluation) -> Iterator[Table]:
    """Yield the tables of the policy, its cost, its signals, its thresholds and TSU."""
    overall, read = evaluation.overall, evaluation.signals_read
    slices = {"all rows": overall} | evaluation.groups
    shares = {
        "Wrong caught": "wrong_caught",
        "Right altered": "right_altered",
        "Wrong, unguarded": "error_unguarded",
        "Wrong, allowed": "error_allowed",
        "Coverage": "coverage",
        "Right text kept": "right_text_kept",
    }
    rows = [
        [Cell(name, f"{m.rows:,} rows"), *(cell(getattr(m, s), ".0%") for s in shares.values())]
        for name, m in slices.items()
    ]
    yield Table("Policy", ("", *shares), rows)
    rows = [
        [Cell(name), cell(m.calls, ".1f"), cell(m.cost_draft, ".6f"), cell(m.cost_checks, ".6f")]
        for name, m in slices.items()
    ]
    yield Table("Cost of an answer", ("", "Calls", "Draft", "Checks"), rows, is_detail=True)
    first = {*read, *BASELINES} if read else {*overall.signals}
    yield from _signals("Signals", overall, first)
    lead = leading(overall, read)
    for each in sorted(evaluation.thresholds, key=lambda each: each.signal != lead):
        yield _thresholds(each)._replace(is_detail=each.signal != lead)
    details = [*_signals("Signals that no rule reads", overall, overall.signals.keys() - first)]
    for name, metrics in evaluation.groups.items():
        details += _signals(f"Signals, group {name}", metrics, first)
    yield from (table._replace(is_detail=True, caption="") for table in details)
    if evaluation.temperatures:
        temperatures = " < ".join(f"{t:g}" for t in evaluation.temperatures)
        rows = [
            [Cell(signal), Cell(name), cell(metrics.tsu.get(signal), ".1%")]
            for signal in overall.tsu
            for name, metrics in slices.items()
        ]
        yield Table(f"TSU over {temperatures}", ("", "", "Rises strictly"), rows)


def cell(estimate: Estimate | None, spec: str = ".3f") -> Cell:
    if estimate is None:
        return Cell("–")
    value, low, high = (format(n, spec) for n in (estimate.value, estimate.low, estimate.high))
    between = " to " if low[0] in "+-" else "–"
    return Cell(value, "" if low == high else f"{low.rstrip('%')}{between}{high}")


def _signals(title: str, metrics: Metrics, names: Collection[str]) -> Iterator[Table]:
    aurocs = {name: m.auroc.value for name, m in metrics.signals.items() if m.auroc}
    rival = max(BASELINES, key=lambda name: aurocs.get(name, -1))
    rows = []
    for name in sorted(aurocs.keys() & names, key=lambda n: (n in BASELINES, -aurocs[n], n)):
        signal = metrics.signals[name]
        remarks = ["baseline"] * (name in BASELINES)
        remarks += [f"{signal.rows:,} rows"] * (signal.rows < metrics.labelled)
        scores = (signal.auroc, signal.prr_precision, signal.prr_rejection, signal.brier)
        gain = cell(signal.auroc_gain.get(rival), "+.3f")
        rows.append([Cell(name, ", ".join(remarks)), *map(cell, scores), gain])
    if rows:
        header = ("", "AUROC", "PRR, precision", "PRR, rejection", "Brier", f"AUROC − {rival}")
        caption = "Chance is 0.5 for AUROC, the accuracy for PRR by precision, and 0 by rejection."
        yield Table(title, header, rows, f"Higher is better, except for Brier. {caption}")


def _thresholds(tried: RuleThresholds) -> Table:
    rows = []
    for each in tried.results:
        shares = (each.wrong_caught, each.right_altered, each.error_allowed, each.coverage)
        texts = ["–" if share is None else f"{share:.1%}" for share in shares]
        if each.least_coverage < each.coverage:
            texts[-1] = f"{each.least_coverage:.1%} to {texts[-1]}"
        rows.append([*map(Cell, (str(each.threshold), *texts))])
    caption = "What this policy gives on these rows with that one number changed."
    if any(each.least_coverage < each.coverage for each in tried.results):
        caption += " A range depends on mended texts that have not had their second check."
    header = ("Above", "Wrong caught", "Right altered", "Wrong, allowed", "Coverage")
    return Table(f'Thresholds on {tried.signal} in the rule "{tried.rule}"', header, rows, caption)
