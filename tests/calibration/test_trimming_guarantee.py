"""The certificate for trimmed answers, and for rows that come in sources, keeps its promise."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from guardrail import Policy
from guardrail.calibration import Calibration
from guardrail.calibration.certifying import sweep
from guardrail.calibration.learn_then_test import Counts, certify
from guardrail.calibration.learning import Goal, conclude
from guardrail.evaluation.simulation import LabelledDraft, Observation, RoundSignals, simulate
from guardrail.policy.validity import ValidFor
from guardrail.values.scores import PartScore
from tests.calibration.rows import RISKY, certifying

TARGET, CONFIDENCE = 0.2, 0.9
POLICY = Policy.load(certifying(rules=[{**RISKY, "action": "trim"}]))
BLANK = Calibration(version=1, valid_for=ValidFor.of(POLICY))
TEXT = "Rooms cost 90 euros. Breakfast starts at seven. Dogs stay for free."
SPANS = [(0, 20), (21, 47), (48, 67)]
CHANCE = {0.1: 0.03, 0.4: 0.15, 0.6: 0.3, 0.9: 0.6}  # that a part with this score is wrong
SHARE = {0.1: 0.55, 0.4: 0.2, 0.6: 0.15, 0.9: 0.1}


def kind(scores, wrong):
    parts = [
        PartScore("", "", score, *span, {"worst_part": score}, kind="side")
        for score, span in zip(scores, SPANS, strict=True)
    ]
    spans = [span for span, is_wrong in zip(SPANS, wrong, strict=True) if is_wrong]
    reading = RoundSignals({"worst_part": max(scores)}, 5, 6, parts)
    share = np.prod(
        [SHARE[s] * (CHANCE[s] if w else 1 - CHANCE[s]) for s, w in zip(scores, wrong, strict=True)]
    )
    return Observation({None: reading}, not spans, "", draft=LabelledDraft(TEXT, "", spans)), share


@pytest.fixture(scope="module")
def world():
    """Every kind of row, and its exact frequency."""
    cases = product(product(CHANCE, repeat=3), product((False, True), repeat=3))
    return tuple(map(np.array, zip(*(kind(*case) for case in cases), strict=True)))


@pytest.fixture(scope="module")
def made(world):
    kinds, share = world
    drawn = np.random.default_rng(0).choice(kinds, 400, p=share)
    rows = [replace(row, unit=str(number)) for number, row in enumerate(drawn)]
    return conclude(POLICY, BLANK, rows[:150], rows[150:], Goal(TARGET, CONFIDENCE))


@pytest.fixture(scope="module")
def outcomes(world, made):
    """Whether each kind is released, and released wrong, at each threshold."""
    risks = [made.with_risk({"worst_part": score})["risk"] for score in CHANCE]
    proofs = [made.certificate.model_copy(update={"threshold": risk}) for risk in risks]
    candidates = [made.model_copy(update={"certificate": proof}) for proof in proofs]
    found = [list(sweep(POLICY, candidates, row)) for row in world[0]]
    for row, swept in zip(world[0][::7], found[::7], strict=True):
        each = [simulate(POLICY, candidate, row) for candidate in candidates]
        assert [o.verdict.trimmed for o in swept] == [o.verdict.trimmed for o in each]
    released = np.array([[o.released for o in each] for each in found], dtype=float)
    return released, released * [[o.is_wrong for o in each] for each in found]


def test_risk_is_the_chance_that_a_part_is_wrong(made):
    for score, chance in CHANCE.items():
        assert made.with_risk({"worst_part": score})["risk"] == pytest.approx(chance, abs=0.1)


def test_trimming_serves_nearly_all_within_the_target(world, made):
    kinds, share = world
    served = [simulate(POLICY, made, row) for row in kinds]
    released = share * [outcome.released for outcome in served]
    assert share @ [not row.correct for row in kinds] > 0.35
    assert released @ [outcome.is_wrong for outcome in served] / released.sum() <= TARGET
    assert released.sum() > 0.9


@pytest.mark.parametrize("rows_per_source", [1, 6])
def test_a_threshold_just_above_the_target_passes_no_more_often_than_allowed(
    world, outcomes, rows_per_source
):
    random, share, (released, wrong) = np.random.default_rng(1), world[1], outcomes
    errors = share @ wrong / (share @ released)
    target = errors[1] - 0.001

    def counts(sources):
        drawn = random.choice(len(share), (sources, rows_per_source), p=share)
        drawn[:, : rows_per_source // 2] = drawn[:, :1]  # half of a source's rows go together
        each = released[drawn], wrong[drawn]
        by_unit = tuple(a.mean(axis=1) for a in each) if rows_per_source > 1 else None
        return Counts(*(a.sum(axis=(0, 1)) for a in each), by_unit)

    chosen = [certify(counts(50), counts(150), target, CONFIDENCE) for _ in range(1000)]
    failures = np.mean([index is not None and errors[index] > target for index in chosen])
    assert 0.01 < failures <= 1 - CONFIDENCE


def test_an_error_that_falls_again_after_a_bad_threshold_is_not_reached_often():
    random, errors = np.random.default_rng(2), np.array([0.1, 0.201, 0.16, 0.201, 0.17, 0.201])

    def counts():
        return Counts(np.full(len(errors), 200), random.binomial(200, errors))

    chosen = [certify(counts(), counts(), TARGET, CONFIDENCE) for _ in range(1000)]
    assert 0.01 < np.mean([i is not None and errors[i] > TARGET for i in chosen]) <= 0.1
