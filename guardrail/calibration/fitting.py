"""Fit the parts of a calibration: percentiles, risk, early stopping and detectors' baselines."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.model_selection import GroupKFold

from guardrail.calibration.samples import Sample
from guardrail.checkers.protocol import Weighing
from guardrail.checkers.weights import Example, Weights, shipped
from guardrail.detectors.contract import Fittable
from guardrail.detectors.grounding import Grounding
from guardrail.evaluation.datasets.rows import overlaps
from guardrail.evaluation.simulation import Observation, RoundSignals
from guardrail.policy import Policy
from guardrail.policy.calibration import PERCENTS, Calibration, RiskModel, Signals, Wave

Array = NDArray[np.float64]

FEWEST_ROWS = 10
WAVES = (1, 3, 9)
_DRIFT_PERCENTS = (2.5, 97.5)
_USUALLY = 0.9  # a signal is used for risk only if at least this share of rows has it


class _Penalty(NamedTuple):
    ridge: float
    monotone: bool  # every signal is defined so that higher is worse


# Ordered from the strongest penalty. A few hundred rows seldom justify more than the first.
_PENALTIES = (_Penalty(30, monotone=True), _Penalty(1, monotone=True), _Penalty(1, monotone=False))
_SCALING = _Penalty(0.5, monotone=True)
_NEAR_PRIOR = _Penalty(3, monotone=False)
_FOLDS = 5


def waves_of(policy: Policy) -> list[int]:
    """Return the probe counts after which early stopping is considered."""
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

    With `by_part`, risk is fitted to single parts, if the rows say which are wrong. Whole answers
    would teach it that long ones are wrong more often, and so to cut every part of them.
    Risk does not read the signals in `ignoring`, which not every request is to pay for.
    """
    stops = [stop for stop in rows[0].readings if stop and _is_tried(stop, rows)]
    parts = [part for row in rows for part in _parts(row)] if by_part else []
    models: dict[int | None, RiskModel] = {}
    if not all(part.correct for part in parts):
        models = _risk_models(parts, [*stops, None], ignoring)
    models = models or _risk_models(rows, [*stops, None], ignoring)
    calibration = blank.model_copy(update={"risk_model": models.get(None)})
    # Rows that were singled out for review teach the risk model, but are not ordinary traffic.
    ordinary = [row for row in rows if row.is_random]
    final = [calibration.with_risk(row.signals or {}) for row in ordinary]
    percentiles = {}
    for name in dict.fromkeys(name for signals in final for name in signals):
        values = [signals[name] for signals in final if name in signals]
        percentiles[name] = tuple(np.sort(np.percentile(values, PERCENTS)).tolist())
    waves = tuple(_wave(stop, ordinary, models.get(stop), models.get(None)) for stop in stops)
    return calibration.model_copy(
        update={"rows": len(ordinary), "percentiles": percentiles, "waves": waves}
    )


def baselines(
    policy: Policy, folds: Sequence[Sequence[Sample]], prior: Weights | None
) -> list[dict[str, dict[str, Any]]]:
    """Fit each detector's baseline to each fold. `prior` stands in for the shipped weights.

    Where one fold has too few rows to fit a part of a baseline, that part is None in all of them.
    Otherwise percentiles that were measured without that part would be applied to scores with it.
    """
    fitted: list[dict[str, dict[str, Any]]] = [{} for _ in folds]
    for name, detector in policy.measuring.items():
        states = [_baseline(detector, samples, prior) for samples in folds]
        unfitted = {key: None for state in states if state for key in state if state[key] is None}
        for found, state in zip(fitted, states, strict=True):
            if state is not None:
                found[name] = state | unfitted
    return fitted


def _baseline(
    detector: object, samples: Sequence[Sample], prior: Weights | None
) -> dict[str, Any] | None:
    checked = [sample for sample in samples if sample.record.decision.checked]
    if isinstance(detector, Fittable):
        return detector.fit([s.record.draft for s in checked if s.is_random and s.record.draft])
    if not (isinstance(detector, Grounding) and isinstance(detector.checker.target, Weighing)):
        return None
    labelled = [sample for sample in checked if sample.row.correct is not None]
    # Labels of one kind alone would teach it to pass everything, or nothing.
    if len(labelled) < FEWEST_ROWS or len({sample.row.correct for sample in labelled}) < 2:
        return None
    return fit_weights([sample.example for sample in labelled], prior or shipped()).model_dump()


def fit_risk(
    names: Sequence[str], signals: Array, wrong: Array, units: Sequence[str]
) -> list[RiskModel]:
    """Fit one risk model for each probe round, from `signals[wave, row, name]`.

    The rounds share one weight per signal, from a ridge logistic regression whose penalty is
    chosen by cross-validation over the units. Each round adds a slope and an intercept (Platt,
    1999), which undo the shrinkage and allow for the noise of fewer probes.
    """
    features = np.arcsinh(signals)
    centre = features.mean(axis=1, keepdims=True)
    spread = features.std(axis=1, keepdims=True)
    spread[spread < 1e-12] = np.inf  # a constant signal gets no weight
    features = (features - centre) / spread
    direction = _direction(features, wrong, _choose_penalty(features, wrong, units))
    models = []
    for wave, score in enumerate(features @ direction):
        intercept, slope = _logistic(score[:, None], wrong, _SCALING)
        weights = slope * direction / spread[wave, 0]
        used = {name: float(w) for name, w in zip(names, weights, strict=True) if w}
        models.append(RiskModel(intercept=intercept - weights @ centre[wave, 0], weights=used))
    return models


def fit_weights(examples: Sequence[Example], prior: Weights) -> Weights:
    """Fit the weights of the `words` checker. Few rows move them little from `prior`.

    Where it is not known which part of a wrong answer is wrong, the one that the prior doubts most
    is taken, and the others are left out.
    """
    rows: list[tuple[Mapping[str, float], bool]] = []
    for features, wrong in examples:
        if wrong is not None:
            rows += zip(features, wrong, strict=True)
        elif features:
            rows.append((max(features, key=prior.probability), True))
    if not rows:
        return prior
    names = sorted({*prior.weights, *(name for features, _ in rows for name in features)})
    table = np.array([[features.get(name, 0) for name in names] for features, _ in rows])
    labels = np.array([is_wrong for _, is_wrong in rows], dtype=np.float64)
    start = np.array([prior.intercept, *(prior.weights.get(name, 0) for name in names)])
    intercept, *weights = _logistic(table, labels, _NEAR_PRIOR, start).round(3).tolist()
    return Weights(intercept=intercept, weights=dict(zip(names, weights, strict=True)))


def _is_tried(stop: int, rows: Sequence[Observation]) -> bool:
    """Whether enough rows were probed, and could be checked by then, to tell how signals drift."""
    probed = [row.readings[stop] for row in rows if row.readings[None].probes]
    checked = sum(reading.signals is not None for reading in probed)
    return checked >= max(len(probed) / 2, FEWEST_ROWS)


def _parts(row: Observation) -> Iterator[Observation]:
    """Yield each part of a draft as its own row, labelled wrong if it overlaps a span."""
    if row.correct is None or not (row.correct or row.draft.spans):
        return
    for span in row.readings[None].by_part:
        readings = {
            wave: RoundSignals(each.by_part.get(span) if each.signals else None)
            for wave, each in row.readings.items()
        }
        yield Observation(readings, not overlaps(span, row.draft.spans), row.unit)


def _risk_models(
    rows: Sequence[Observation], stops: Sequence[int | None], ignoring: Collection[str]
) -> dict[int | None, RiskModel]:
    labelled = [row for row in rows if row.correct is not None]
    counts = Counter(name for row in labelled for name in row.signals or () if name not in ignoring)
    names = [name for name, count in counts.items() if count / len(labelled) >= _USUALLY]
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
    if model and model.reads(signals):
        return {**signals, "risk": model.log_odds(signals)}
    return signals


def _choose_penalty(features: Array, wrong: Array, units: Sequence[str]) -> _Penalty:
    """The most cautious penalty that no other beats by two standard errors of held-out log loss."""
    losses = np.zeros((len(_PENALTIES), len(wrong)))
    for train, test in GroupKFold(min(_FOLDS, len(set(units)))).split(wrong, groups=units):
        for loss, penalty in zip(losses, _PENALTIES, strict=True):
            score = features[-1] @ _direction(features[:, train], wrong[train], penalty)
            intercept, slope = _logistic(score[train, None], wrong[train], _SCALING)
            loss[test] = _log_loss(intercept + slope * score[test], wrong[test])
    best = 0
    for other in range(1, len(_PENALTIES)):
        gain = losses[best] - losses[other]
        if gain.mean() > 2 * gain.std() / np.sqrt(len(gain)):
            best = other
    return _PENALTIES[best]


def _direction(features: Array, wrong: Array, penalty: _Penalty) -> Array:
    """Weights over all rounds together, scaled so that the score has unit variance."""
    waves, stacked = len(features), np.concatenate(list(features))
    scaled = penalty._replace(ridge=penalty.ridge * waves)
    weights = _logistic(stacked, np.tile(wrong, waves), scaled)
    return weights[1:] / (float((stacked @ weights[1:]).std()) or 1)


def _logistic(
    features: Array, wrong: Array, penalty: _Penalty, prior: Array | None = None
) -> Array:
    """Fit a ridge logistic regression, and return the intercept and then the weights.

    The penalty is on the distance from `prior`, or else on the size of the weights alone.
    scikit-learn's regression takes no prior, and cannot bound the signs of the weights.
    """
    design = np.column_stack([np.ones(len(wrong)), features])
    ridge = np.full(design.shape[1], float(penalty.ridge))
    # Weights with a prior are stored to three decimals, which the default tolerance would blur.
    tolerance = None if prior is None else 1e-14
    if prior is None:
        prior, ridge[0] = np.zeros(len(ridge)), 1e-3

    def objective(weights: Array) -> tuple[float, Array]:
        log_odds, distance = design @ weights, weights - prior
        loss = _log_loss(log_odds, wrong).sum() + ridge @ distance**2 / 2
        return loss, design.T @ (expit(log_odds) - wrong) + ridge * distance

    bounds = [(None, None), *[(0 if penalty.monotone else None, None)] * features.shape[1]]
    return np.asarray(minimize(objective, prior, jac=True, bounds=bounds, tol=tolerance).x)


def _log_loss(log_odds: Array, wrong: Array) -> Array:
    return np.asarray(np.logaddexp(0, log_odds) - wrong * log_odds)
