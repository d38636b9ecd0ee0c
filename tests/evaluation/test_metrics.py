from itertools import permutations

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from guardrail.evaluation.metrics import ranking as metrics
from guardrail.evaluation.metrics.ranking import estimate, mean
from guardrail.evaluation.metrics.summary import rises


def tally(values, wrong, weights=None):
    weights = np.ones(len(values)) if weights is None else weights
    ranking = metrics.Ranking(np.array(values, float), np.array(wrong, float))
    return ranking.tally(np.array([weights], float))


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.integers(0, 3)), min_size=2))
def test_a_resample_scores_as_scikit_learn_scores_its_rows(rows):
    values, wrong, weights = map(np.array, zip(*rows, strict=True))
    drawn, labels = values.repeat(weights), wrong.repeat(weights)
    assume(len(set(labels)) == 2)
    counted = tally(values, wrong, weights)
    assert metrics.auroc(counted) == pytest.approx(roc_auc_score(labels, drawn))
    assert metrics.prr_precision(counted) == pytest.approx(average_precision_score(~labels, -drawn))


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=2, max_size=5))
def test_the_rejection_ratio_is_its_definition_averaged_over_tied_orders(rows):
    assume(len({wrong for _, wrong in rows}) == 2)

    def area(ordered):
        return np.mean(np.cumsum([not w for _, w in ordered]) / np.arange(1, len(rows) + 1))

    ours = np.mean([area(sorted(order, key=lambda row: row[0])) for order in permutations(rows)])
    oracle, chance = area(sorted(rows, key=lambda r: r[1])), np.mean([not w for _, w in rows])
    found = metrics.prr_rejection(tally(*zip(*rows, strict=True)))
    assert found == pytest.approx((ours - chance) / (oracle - chance), abs=1e-9)


def test_one_class_cannot_be_ranked():
    for wrong in ([0, 0], [1, 1]):
        assert np.isnan(metrics.auroc(tally([1, 2], wrong)))
        assert np.isnan(metrics.prr_rejection(tally([1, 2], wrong)))


def test_the_curve_keeps_the_surest_first_and_ties_together():
    errors = metrics.error_up_to(tally([0, 1, 1, 2], [0, 0, 1, 1]), np.arange(3))
    assert errors.tolist() == [[0, 1 / 3, 0.5]]


def test_rows_without_a_signal_or_a_label_are_left_out():
    assert metrics.auroc(tally([0, 1, np.nan, 2], [0, 1, 1, np.nan])) == 1


def test_a_probability_never_saw_the_labels_of_its_own_unit():
    random = np.random.default_rng(0)
    values, units = random.random(60), np.arange(60) // 3
    wrong = (random.random(60) < values).astype(float)
    flipped = np.where(units == 7, 1 - wrong, wrong)
    before, after = (metrics.held_out_probability(values, w, units) for w in (wrong, flipped))
    assert np.array_equal(before[units == 7], after[units == 7])
    assert not np.array_equal(before, after)


def test_the_interval_of_a_share_is_the_textbook_one_and_copies_do_not_narrow_it():
    values, units = (np.arange(400) % 2)[:, None].astype(float), np.arange(400)
    [once] = estimate(lambda weights: mean(weights, values), units)
    [copied] = estimate(lambda weights: mean(weights, values.repeat(3, 0)), units.repeat(3))
    assert (once.low, once.value, once.high) == pytest.approx((0.451, 0.5, 0.549), abs=0.006)
    assert copied == once


def test_tsu_needs_a_strict_rise_at_every_step():
    by_temperature = np.array([[1, 1, 1, 1], [2, 1, 3, np.nan], [3, 2, 2, 3]])
    assert np.array_equal(rises(by_temperature), [1, 0, 0, np.nan], equal_nan=True)
