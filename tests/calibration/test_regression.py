import numpy as np
import pytest

from guardrail.calibration.fitting import fit_risk, fit_weights
from guardrail.checkers.weights import Example, Weights
from guardrail.policy.calibration import probability


def fitted(weights, count):
    random = np.random.default_rng(0)
    signals = np.column_stack([random.random((count, 2)), np.ones(count)])
    chance = 1 / (1 + np.exp(1 - np.arcsinh(signals[:, :2]) @ weights))
    wrong = (random.random(count) < chance).astype(float)
    [model] = fit_risk(["a", "b", "constant"], signals[None], wrong, list(map(str, range(count))))
    return model


def test_many_rows_recover_the_true_model_even_with_a_signal_that_points_the_other_way():
    model = fitted([4, -3], 4000)
    assert model.weights == pytest.approx({"a": 4, "b": -3}, abs=0.4)
    assert model.intercept == pytest.approx(-1, abs=0.3)


def test_few_rows_never_make_a_worse_signal_lower_the_risk():
    assert min(fitted([4, -0.5], 60).weights.values()) > 0


def test_rows_that_are_all_right_give_a_low_constant_risk():
    signals = np.random.default_rng(0).random((1, 30, 1))
    [model] = fit_risk(["a"], signals, np.zeros(30), list(map(str, range(30))))
    assert probability(model.log_odds({"a": 1})) < 0.01


def test_extreme_log_odds_do_not_overflow():
    assert (probability(-1e6), probability(0), probability(1e6)) == (0, 0.5, 1)


def test_a_checkers_weights_stay_near_the_prior_until_many_rows_say_otherwise():
    prior = Weights(intercept=-2, weights={"a": 4, "unseen": 1})
    reversed_labels = [Example([{"a": 1}, {"a": 0}], [False, True])]
    few, many = (fit_weights(reversed_labels * count, prior) for count in (1, 500))
    assert many.weights["a"] < 0 < 3 < few.weights["a"] < 4
    assert few.weights["unseen"] == many.weights["unseen"] == 1
