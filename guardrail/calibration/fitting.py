"""From measured rows to percentiles, a risk model and a stopping rule."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from guardrail.calibration.regression import fit_risk
from guardrail.calibration.simulation import Observation, Reading
from guardrail.evaluation.spans import overlaps
from guardrail.policy import Policy
from guardrail.policy.calibration import PERCENTS, Calibration, Signals, Wave
from guardrail.policy.risk import RiskModel
from guardrail.policy.shortfall import FEWEST_ROWS

WAVES = (1, 3, 9)
_DRIFT_PERCENTS = (2.5, 97.5)
_USUALLY = 0.9  # a signal or wave that is missing more often than this allows is not relied on


def waves_of(policy: Policy) -> list[int]:
    """The numbers of probes after which it is worth asking whether to go on."""
    probings = [each.probing for each in policy.declarations.values() if each.probing]
    least = max((probing.min_probes or 1 for probing in probings), default=1)
    most = max((probing.probes for probing in probings), default=0)
    return sorted({max(wave, least) for wave in WAVES if max(wave, least) * 1.5 <= most})


def fit(
    blank: Calibration,
    rows: Sequence[Observation],
    *,
    by_part: bool = False,
    ignoring: Collection[str] = (),
) -> Calibration:
    """Fill in a calibration from rows whose check succeeded.

    With ``by_part``, risk is fitted to single parts, if the rows say which are wrong. Whole answers
    would teach it that long ones are wrong more often, and so to cut every part of them.
    Risk does not read the signals in ``ignoring``, which not every request is to pay for.
    """
    stops = [stop for stop in rows[0].readings if stop and _is_tried(stop, rows)]
    parts = [part for row in rows for part in _parts(row)] if by_part else []
    models = (
        _risk_models(parts, [*stops, None], ignoring) if any(not p.correct for p in parts) else {}
    )
    models = models or _risk_models(rows, [*stops, None], ignoring)
    calibration = blank.model_copy(update={"risk_model": models.get(None)})
    # Rows that were singled out for review teach the risk model, but are not ordinary traffic.
    ordinary = [row for row in rows if row.is_random]
    final = [calibration.with_risk(row.signals or {}) for row in ordinary]
    percentiles = {
        name: tuple(
            np.sort(np.percentile([s[name] for s in final if name in s], PERCENTS)).tolist()
        )
        for name in dict.fromkeys(name for signals in final for name in signals)
    }
    waves = tuple(_wave(stop, ordinary, models.get(stop), models.get(None)) for stop in stops)
    return calibration.model_copy(
        update={"rows": len(ordinary), "percentiles": percentiles, "waves": waves}
    )


def _is_tried(stop: int, rows: Sequence[Observation]) -> bool:
    """Whether enough rows were probed, and could be checked by then, to tell how signals drift."""
    probed = [row.readings[stop] for row in rows if row.readings[None].probes]
    checked = sum(reading.signals is not None for reading in probed)
    return checked >= max(len(probed) / 2, FEWEST_ROWS)


def _parts(row: Observation) -> Iterator[Observation]:
    """Each part as if it were a row. It is wrong if it overlaps a span."""
    if row.correct is None or not (row.correct or row.draft.spans):
        return
    for span in row.readings[None].by_part:
        readings = {
            wave: Reading(each.by_part.get(span) if each.signals else None, 0, 0)
            for wave, each in row.readings.items()
        }
        yield Observation(readings, not overlaps(span, row.draft.spans), row.unit)


def _risk_models(
    rows: Sequence[Observation], stops: Sequence[int | None], ignoring: Collection[str]
) -> dict[int | None, RiskModel]:
    labelled = [row for row in rows if row.correct is not None]
    names = [name for name in _usual_signals(labelled) if name not in ignoring]
    complete = [
        row
        for row in labelled
        if all(set(names) <= set(row.readings[stop].signals or ()) for stop in stops)
    ]
    if len(stops) > 1 and len(complete) < max(len(labelled) / 2, FEWEST_ROWS):
        return _risk_models(rows, stops[1:], ignoring)  # some signal needs more probes
    if len({row.unit for row in complete}) < FEWEST_ROWS:
        return {}
    readings = [[row.readings[stop].signals or {} for row in complete] for stop in stops]
    signals = np.array([[[found[name] for name in names] for found in wave] for wave in readings])
    wrong = np.array([not row.correct for row in complete], dtype=np.float64)
    models = fit_risk(names, signals, wrong, [row.unit for row in complete])
    return dict(zip(stops, models, strict=True))


def _usual_signals(rows: Sequence[Observation]) -> list[str]:
    found = [row.signals or {} for row in rows]
    names = dict.fromkeys(name for signals in found for name in signals)
    return [name for name in names if np.mean([name in signals for signals in found]) >= _USUALLY]


def _wave(
    stop: int, rows: Sequence[Observation], early: RiskModel | None, final: RiskModel | None
) -> Wave:
    moves: dict[str, list[float]] = {}
    for row in rows:
        before = _with_log_odds(row.readings[stop].signals or {}, early)
        for name, after in _with_log_odds(row.signals or {}, final).items():
            if name in before:
                moves.setdefault(name, []).append(after - before[name])
    # Weibull's positions reach further into the tails, which few rows would otherwise understate.
    drift = {
        name: tuple(np.percentile(values, _DRIFT_PERCENTS, method="weibull"))
        for name, values in moves.items()
        if len(values) >= FEWEST_ROWS
    }
    return Wave(probes=stop, risk=early, drift=drift)


def _with_log_odds(signals: Signals, model: RiskModel | None) -> Signals:
    return (
        {**signals, "risk": model.log_odds(signals)} if model and model.reads(signals) else signals
    )
