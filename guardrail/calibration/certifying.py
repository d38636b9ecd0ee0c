"""Certify a whole policy, on rows that nothing was fitted to."""

import math
from collections.abc import Sequence

import numpy as np

from guardrail.base.errors import NotCertified
from guardrail.calibration.learn_then_test import (
    Array,
    Counts,
    certify,
    growth_needed,
    least_certifiable,
)
from guardrail.calibration.simulation import Observation, sweep
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration, Certificate, thresholds_of
from guardrail.policy.rules import CERTIFIED
from guardrail.policy.shortfall import round_up


def certified(
    calibration: Calibration,
    policy: Policy,
    fitting: Sequence[Observation],
    testing: Sequence[Observation],
    max_error: float,
    confidence: float,
    max_risk: float,
) -> Calibration:
    """Add the loosest threshold that passes, or raise `NotCertified`.

    Each candidate is tried as the guard would use it: with the other rules, `on_error` and the
    early stops that it leads to. A policy without the certified rule is tested as it stands.
    """
    has_rule = ("risk", CERTIFIED) in thresholds_of(policy)
    thresholds = _candidates(calibration, max_risk) if has_rule else [1.0]
    untested = Certificate(
        max_error=max_error, confidence=confidence, threshold=1, rows=0, released=0, wrong=0
    )

    def with_certificate(**fields: float) -> Calibration:
        return calibration.model_copy(update={"certificate": untested.model_copy(update=fields)})

    candidates = [with_certificate(threshold=threshold) for threshold in thresholds]
    labelled = [row for row in fitting if row.is_random and row.correct is not None]
    planned = _counts(policy, candidates, labelled, trust_in_risk=0.5)
    tested = _counts(policy, candidates, testing, trust_in_risk=0)
    index = certify(planned, tested, max_error, confidence)
    units = len({row.unit for row in testing})
    if index is None:
        raise _failure(planned, tested, len(testing), len(labelled), untested, has_rule)
    counts = {"released": int(tested.released[index]), "wrong": int(tested.wrong[index])}
    return with_certificate(threshold=thresholds[index], rows=units, **counts)


def _candidates(calibration: Calibration, max_risk: float) -> list[float]:
    """Return the thresholds to test, capped at `max_risk` so likely errors are never served."""
    return sorted({min(risk, max_risk) for risk in (*calibration.percentiles["risk"], 1)})


def _counts(
    policy: Policy,
    candidates: Sequence[Calibration],
    rows: Sequence[Observation],
    trust_in_risk: float,
) -> Counts:
    """Count released and wrong rows per threshold. Only planning blends labels with risk."""
    released, wrong = np.zeros((2, len(rows), len(candidates)))
    for number, row in enumerate(rows):
        for index, outcome in enumerate(sweep(policy, candidates, row)):
            if outcome.released:
                label = float(bool(outcome.is_wrong))
                risk = label if outcome.risk is None else outcome.risk
                released[number, index] = 1
                wrong[number, index] = label + trust_in_risk * (risk - label)
    units: dict[str, list[int]] = {}
    for number, row in enumerate(rows):
        units.setdefault(row.unit, []).append(number)

    def shares(values: Array) -> Array:
        return np.array([values[numbers].mean(axis=0) for numbers in units.values()])

    by_unit = (shares(released), shares(wrong)) if len(units) < len(rows) else None
    return Counts(released.sum(axis=0), wrong.sum(axis=0), by_unit)


def _failure(
    planned: Counts, tested: Counts, rows: int, others: int, goal: Certificate, has_rule: bool
) -> NotCertified:
    tested_on = (
        f"{len(tested.by_unit[0])} sources" if tested.by_unit else f"{rows} independent rows"
    )
    lines = [
        f"an error of at most {goal.max_error * 100:g}% cannot be certified with "
        f"{goal.confidence * 100:g}% confidence on {tested_on}."
    ]
    least = least_certifiable(planned, tested, goal.max_error, goal.confidence)
    coverage = float(tested.released[least[1]]) / rows if least else None
    if least:
        lines.append(
            f"These rows support --max-error {least[0]:g}, releasing {coverage:.0%} of drafts."
        )
    else:
        lines.append("These rows support no target: the policy releases too few right answers.")
    # The estimate counts a source as one row, which errs on the side of asking for more.
    seen = Counts(*(each.sum(axis=0) for each in tested.by_unit)) if tested.by_unit else tested
    growth = growth_needed(seen, goal.max_error, goal.confidence)
    more = None if math.isinf(growth) else round_up(max(growth - 1, 0.25) * (rows + others))
    if more:
        lines.append(f"About {more:,} more labelled rows would probably reach the target.")
    else:
        lines.append(
            "More rows are unlikely to help, since even the safest answers were wrong too often. "
            "Try more probes, another detector or a better model."
        )
    if not has_rule:
        lines.append(
            "No rule has `risk: {above: certified}`, so there was no threshold to tighten."
        )
    return NotCertified(" ".join(lines), least[0] if least else None, coverage, more)
