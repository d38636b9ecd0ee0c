"""The certificate fails no more often than its confidence allows, in a world where we know."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.stats import binom

from guardrail import Policy
from guardrail.calibration import Calibration, NotCertified
from guardrail.calibration.certifying import sweep
from guardrail.calibration.learn_then_test import Counts, certify, growth_needed, p_values
from guardrail.calibration.learning import Goal, conclude
from guardrail.evaluation.simulation import Observation, RoundSignals, simulate
from guardrail.policy.validity import ValidFor
from tests.calibration.rows import RISKY, certifying

TARGET, CONFIDENCE = 0.2, 0.9
WARN = {"name": "long", "when": {"answer_length": {"above": 9}}, "action": "warn"}
POLICY = Policy.load(certifying(rules=[WARN, RISKY], on_error="allow"))
BLANK = Calibration(version=1, valid_for=ValidFor.of(POLICY))


class World:
    """Every kind of row, with its exact frequency and chance of being wrong.

    A question has a doubt, which is the chance that each of five probes disagrees. Two checks in a
    hundred fail, and those drafts are worse.
    """

    def __init__(self, floor, slope):
        doubt = np.linspace(0, 1, 101)
        failed = dict.fromkeys((1, 3, None), RoundSignals(None, 5, 6))
        kinds = [(failed, 0.02, 0.5)]
        for a, b, c, length in product(range(2), range(3), range(3), range(1, 11)):
            odds = binom.pmf([[a], [b], [c]], [[1], [2], [2]], doubt).prod(axis=0)
            seen = {1: (a, 1), 3: (a + b, 3), None: (a + b + c, 5)}
            readings = {
                wave: RoundSignals({"disagreement": k / n, "answer_length": length}, n, n + 1)
                for wave, (k, n) in seen.items()
            }
            chance = np.average(floor + slope * doubt**2, weights=odds)
            kinds.append((readings, 0.098 * odds.mean(), chance))
        readings, self.share, self.chance = map(np.array, zip(*kinds, strict=True))
        self.kinds = [Observation(each, None, "") for each in readings]

    def draw(self, random, count):
        kinds = random.choice(len(self.kinds), count, p=self.share)
        return kinds, random.random(count) < self.chance[kinds]

    def rows(self, random, count):
        drawn = enumerate(zip(*self.draw(random, count), strict=True))
        return [replace(self.kinds[k], correct=not wrong, unit=str(i)) for i, (k, wrong) in drawn]

    def error(self, released):
        return released @ (self.share * self.chance) / (released @ self.share)


def test_the_whole_procedure_keeps_its_promise_with_early_stopping_warn_and_on_error():
    random, world = np.random.default_rng(0), World(floor=0.02, slope=0.65)
    trials, errors = 10, []
    for _ in range(trials):
        rows = world.rows(random, 300)
        try:
            made = conclude(POLICY, BLANK, rows[:60], rows[60:], Goal(TARGET, CONFIDENCE))
        except NotCertified:
            continue
        assert made.expected.probes < 5
        errors.append(
            world.error(np.array([simulate(POLICY, made, k).released for k in world.kinds]))
        )
    assert len(errors) > trials / 2
    assert np.median(errors) > TARGET - 0.05  # close enough to the target for this to be a test
    assert sum(error > TARGET for error in errors) <= trials * (1 - CONFIDENCE)


@pytest.fixture(scope="module")
def released():
    """Whether each threshold releases each kind of row, under one fitted stopping rule."""
    world = World(floor=0.02, slope=0.65)
    rows = world.rows(np.random.default_rng(1), 300)
    made = conclude(POLICY, BLANK, rows, rows, Goal(0.5))
    proofs = [made.certificate.model_copy(update={"threshold": t / 40}) for t in range(2, 41)]
    candidates = [made.model_copy(update={"certificate": proof}) for proof in proofs]
    outcomes = [[simulate(POLICY, c, kind) for kind in world.kinds] for c in candidates]
    swept = zip(*(sweep(POLICY, candidates, kind) for kind in world.kinds), strict=True)
    for ours, theirs in zip(outcomes, swept, strict=True):
        assert [(o.released, o.reading) for o in ours] == [(o.released, o.reading) for o in theirs]
    assert {outcome.reading.probes for each in outcomes for outcome in each} == {1, 3, 5}
    return np.array([[outcome.released for outcome in each] for each in outcomes], dtype=float)


@pytest.mark.parametrize(("floor", "slope"), [(0.02, 0.65), (0.14, 0.25), (0.195, 0.01)])
def test_a_threshold_just_above_the_target_passes_no_more_often_than_allowed(
    released, floor, slope
):
    random, world = np.random.default_rng(2), World(floor, slope)
    is_bad = world.error(released) > TARGET

    def counts(rows):
        kinds, wrong = world.draw(random, rows)
        return Counts(released[:, kinds].sum(axis=1), released[:, kinds] @ wrong)

    chosen = [certify(counts(150), counts(300), TARGET, CONFIDENCE) for _ in range(1000)]
    failures = np.mean([index is not None and is_bad[index] for index in chosen])
    assert 0.01 < failures <= 1 - CONFIDENCE


def test_testing_stops_at_the_first_failure():
    planning = Counts(np.array([50, 100, 150, 200]), np.array([0, 20, 40, 60]))
    testing = Counts(np.array([50, 100, 150, 200]), np.array([0, 5, 30, 30]))
    assert (p_values(testing, 0.2) <= 0.1).tolist() == [True, True, False, True]
    assert certify(planning, testing, 0.2, 0.9) == 1


def test_the_estimate_of_rows_needed_gives_a_good_chance():
    rows = round(100 * growth_needed(Counts(np.array([100]), np.array([7])), 0.1, 0.9))
    most_wrong = binom.ppf(0.1, rows, 0.1) - 1
    assert binom.cdf(most_wrong, rows, 0.075) == pytest.approx(0.8, abs=0.1)
    assert growth_needed(Counts(np.array([100]), np.array([12])), 0.1, 0.9) == np.inf
