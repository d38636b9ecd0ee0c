"""Certify a whole policy on rows that nothing was fitted to, or say what stands in the way."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

import numpy as np

from guardrail.base.errors import InputError, NotCertified
from guardrail.calibration import learn_then_test
from guardrail.calibration.learn_then_test import Counts
from guardrail.checkers.weights import Weights
from guardrail.evaluation.simulation import Observation, Simulated, simulate
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration, Certificate, Forecast, Signals
from guardrail.policy.rules import CERTIFIED, uses_certified
from guardrail.policy.validity import check_target, uncertifiable
from guardrail.values.decision import BY_PART


@dataclass(frozen=True)
class Goal:
    max_error: float | None = None
    confidence: float = 0.9
    seed: int = 0
    prior: Weights | None = None
    """Starting weights for `words`, for when the shipped ones were fitted to these same rows."""
    max_risk: float = 0.5
    """It caps the threshold, so that likely errors are never served."""

    def check(self, policy: Policy) -> None:
        """Raise `InputError` if no rows could reach this goal under `policy`."""
        check_target(self.max_error, self.confidence)
        if not 0 < self.max_risk <= 1:
            raise InputError(f"max-risk must be above 0 and at most 1, not {self.max_risk:g}")
        if self.max_error is None and uses_certified(policy.rules):
            raise InputError(
                "a rule uses `certified`, so say what share of released answers may be wrong, "
                "as in --max-error 0.1."
            )
        if self.max_error and (why := uncertifiable(policy)):
            raise InputError(f"this policy cannot be certified: {why}.")


def certified(
    calibration: Calibration,
    policy: Policy,
    fitting: Sequence[Observation],
    testing: Sequence[Observation],
    goal: Goal,
) -> Calibration:
    """Add the loosest threshold that passes, or raise `NotCertified`.

    Each candidate is tried as the guard would use it: with the other rules, `on_error` and the
    early stops that it leads to. A policy without the certified rule is tested as it stands.
    """
    assert goal.max_error
    risks = sorted({min(risk, goal.max_risk) for risk in (*calibration.percentiles["risk"], 1)})
    thresholds = risks if uses_certified(policy.rules) else [1.0]

    def at(threshold: float, released: float = 0, wrong: float = 0) -> Calibration:
        certificate = Certificate(
            max_error=goal.max_error,
            confidence=goal.confidence,
            threshold=threshold,
            rows=units,
            released=released,
            wrong=wrong,
        )
        return calibration.model_copy(update={"certificate": certificate})

    units = len({row.unit for row in testing})
    candidates = [*map(at, thresholds)]
    labelled = [row for row in fitting if row.is_random and row.correct is not None]
    planned = _counts(policy, candidates, labelled, trust_in_risk=0.5)
    tested = _counts(policy, candidates, testing, trust_in_risk=0)
    index = learn_then_test.certify(planned, tested, goal.max_error, goal.confidence)
    if index is not None:
        return at(thresholds[index], tested.released[index], tested.wrong[index])

    least = learn_then_test.least_certifiable(planned, tested, goal.max_error, goal.confidence)
    target, coverage = (
        (least[0], tested.released[least[1]] / len(testing)) if least else (None, None)
    )
    growth = learn_then_test.growth_needed(tested, goal.max_error, goal.confidence)
    more = (
        None if math.isinf(growth) else _about(max(growth - 1, 0.25) * len([*testing, *labelled]))
    )
    unread = sum(simulate(policy, candidates[-1], row).is_unread for row in testing)
    sentences = [
        f"an error of at most {goal.max_error * 100:g}% cannot be certified with "
        f"{goal.confidence * 100:g}% confidence on {units} "
        f"{'sources' if tested.by_unit else 'independent rows'}.",
        f"These rows support --max-error {target:g}, releasing {coverage:.0%} of drafts."
        if least
        else "These rows support no target: the policy releases too few right answers.",
        *_advice(policy, more, unread),
    ]
    raise NotCertified(" ".join(sentences), target, coverage, more)


def forecast(policy: Policy, calibration: Calibration, rows: Sequence[Observation]) -> Forecast:
    """Say what the calibrated policy does with these rows."""
    outcomes = [simulate(policy, calibration, row) for row in rows]
    labels = [each.is_unread or each.is_wrong for each in outcomes if each.released]
    wrong = [is_wrong for is_wrong in labels if is_wrong is not None]
    actions = Counter(each.verdict.action for each in outcomes)
    fired = Counter(each.verdict.rule.name for each in outcomes if each.verdict.rule)
    return Forecast(
        rows=len(rows),
        coverage=len(labels) / len(rows),
        error=fmean(wrong) if wrong and any(row.correct is not None for row in rows) else None,
        probes=fmean(each.reading.probes for each in outcomes),
        calls=fmean(each.reading.calls + bool(each.verdict.proposal) for each in outcomes),
        actions={action: count / len(rows) for action, count in actions.most_common()},
        rules={str(rule.name): fired[rule.name] / len(rows) for rule in policy.rules},
    )


def sweep(
    policy: Policy, candidates: Sequence[Calibration], row: Observation
) -> Iterator[Simulated]:
    """`simulate` for calibrations that differ only in their certified threshold.

    The outcome changes only where the threshold passes a risk that the row, or one of its parts,
    can be tested at; unless a certified rule judges what an edit has left.
    """
    editing = next((rule for rule in policy.rules if rule.action in BY_PART), None)
    if editing and uses_certified(rule for rule in policy.rules if rule is not editing):
        yield from (simulate(policy, candidate, row) for candidate in candidates)
        return
    first, final = candidates[0], row.readings[None]
    tested: list[Signals] = [first.with_risk(final.under(policy) or {})]
    tested += map(first.with_risk, final.by_part.values() if editing else ())
    tested += [first.with_risk(row.draft.mended.signals)] if row.draft.mended else []
    for wave in first.waves:
        tested += wave.extremes(first.with_risk(row.readings[wave.probes].signals or {}, wave))
    risks = sorted(signals["risk"] for signals in tested if "risk" in signals)
    for _, alike in groupby(candidates, lambda c: bisect(risks, c.threshold("risk", CERTIFIED))):
        group = list(alike)
        yield from [simulate(policy, group[0], row)] * len(group)


def _counts(
    policy: Policy,
    candidates: Sequence[Calibration],
    rows: Sequence[Observation],
    trust_in_risk: float,
) -> Counts:
    """Count released and wrong rows per threshold. Only planning blends labels with risk."""
    released, wrong = np.zeros((2, len(rows), len(candidates)))
    units: dict[str, list[int]] = {}
    for number, row in enumerate(rows):
        units.setdefault(row.unit, []).append(number)
        for index, outcome in enumerate(sweep(policy, candidates, row)):
            if outcome.released:
                label = float(outcome.is_unread or bool(outcome.is_wrong))
                risk = label if outcome.risk is None else outcome.risk
                released[number, index] = 1
                wrong[number, index] = label + trust_in_risk * (risk - label)
    if len(units) == len(rows):
        return Counts(released.sum(axis=0), wrong.sum(axis=0))
    shares = [np.array([a[own].mean(axis=0) for own in units.values()]) for a in (released, wrong)]
    return Counts(released.sum(axis=0), wrong.sum(axis=0), (shares[0], shares[1]))


def _advice(policy: Policy, more: int | None, unread: int) -> Iterator[str]:
    """Yield only what could help this policy."""
    if unread:
        yield (
            f"{unread:,} of the answers were mended, and count as wrong because no label is about "
            "the new text. Label mended answers as they are served, or certify `trim` or `abstain`."
        )
    if more:
        yield f"About {more:,} more labelled rows would probably reach the target."
    elif not unread:
        probes = any(d.probing for d in policy.declarations.values()) and not policy.reads_context
        remedy = "a stronger judge" if policy.asks_a_judge else "another checker or detector"
        yield (
            "More rows are unlikely to help, since even the safest answers were wrong too often. "
            f"Try {'more probes, ' * probes}{remedy}, or a better model."
        )
    if not uses_certified(policy.rules):
        yield "No rule has `risk: {above: certified}`, so there was no threshold to tighten."


def _about(count: float) -> int:
    """Round up to two significant digits, which is all that such an estimate is good for."""
    step: int = 10 ** max(1, int(math.log10(count)) - 1)
    return math.ceil(count / step) * step
