"""From the columns of a run to its metrics."""

from collections.abc import Mapping, Sequence

import numpy as np

from guardrail.evaluation.collector import ACTIONS, Columns
from guardrail.evaluation.extra_signals import at_temperature
from guardrail.evaluation.intervals import Array, estimate, mean, ratio
from guardrail.evaluation.results import Estimate, Metrics, SignalMetrics


def summarise(
    columns: Columns, signals: Mapping[str, SignalMetrics], temperatures: Sequence[float]
) -> Metrics:
    """The policy's own figures, beside those of the ``signals``."""
    facts = columns.facts
    wrong, released = facts["wrong"], facts["released"]
    averaged = {
        "coverage": released,
        "error_unguarded": wrong,
        "error_allowed": np.where(released, facts["wrong_left"], np.nan),
        **{name: facts[name] for name in ("calls", "probes", "cost_draft", "cost_checks")},
    }
    counts = np.bincount(facts["action"].astype(int))
    return Metrics(
        rows=len(wrong),
        labelled=int((~np.isnan(wrong)).sum()),
        failed=int(facts["failed"].sum()),
        actions={action: int(n) for action, n in zip(ACTIONS, counts, strict=False) if n},
        right_text_kept=_right_text_kept(columns),
        signals=dict(signals),
        tsu=_tsu(columns, temperatures),
        **_means(averaged, columns),
    )


def rises(values: Array) -> Array:
    """For values (temperatures × rows): 1 where v(t₁) < … < v(tₖ), else 0; NaN if one is absent.

    Its mean is TSU, from Song et al., arXiv 2506.09684.
    """
    steps = np.diff(values, axis=0)
    return np.where(np.isnan(steps).any(axis=0), np.nan, (steps > 1e-12).all(axis=0))


def _right_text_kept(columns: Columns) -> Estimate | None:
    kept, written = (columns.facts[name][:, None] for name in ("right_text_kept", "right_text"))
    return estimate(lambda weights: ratio(weights @ kept, weights @ written), columns.units)[0]


def _tsu(columns: Columns, temperatures: Sequence[float]) -> dict[str, Estimate]:
    rising = {}
    for signal in columns.signals:
        names = [at_temperature(signal, temperature) for temperature in temperatures]
        if names and all(name in columns.signals for name in names):
            rising[signal] = rises(np.array([columns.signals[name] for name in names]))
    found = _means(rising, columns) if rising else {}
    return {signal: share for signal, share in found.items() if share}


def _means(quantities: Mapping[str, Array], columns: Columns) -> dict[str, Estimate | None]:
    table = np.column_stack(list(quantities.values()))
    return dict(zip(quantities, estimate(lambda w: mean(w, table), columns.units), strict=True))
