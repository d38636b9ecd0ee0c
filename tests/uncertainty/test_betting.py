import numpy as np
import pytest

from guardrail.uncertainty.betting import labels_to_show, rules_out, upper_bound

LABELS = 1000


@pytest.mark.parametrize("error", [0.01, 0.05, 0.1, 0.3, 0.6])
def test_the_bound_holds_however_often_someone_looks(error):
    most_wrong, wrong = [], -1  # for each number of labels, the most that bound it too low
    for n in range(1, LABELS + 1):
        wrong += rules_out(error, wrong + 1, n, 0.9)
        most_wrong.append(wrong)
    runs = (np.random.default_rng(0).random((4000, LABELS)) < error).cumsum(axis=1)

    assert 0.02 < (runs <= most_wrong).any(axis=1).mean() <= 0.1
    assert upper_bound(wrong, LABELS, 0.9) <= error < upper_bound(wrong + 1, LABELS, 0.9)


@pytest.mark.parametrize(("target", "most"), [(0.1, 45), (0.05, 90)])
def test_few_labels_show_a_target_when_none_is_wrong(target, most):
    n = labels_to_show(target, 0, 0.9)

    assert n <= most
    assert upper_bound(0, n, 0.9) <= target < upper_bound(0, n - 1, 0.9)


def test_no_evidence_bounds_nothing_and_no_number_of_labels_shows_what_is_false():
    assert upper_bound(0, 0, 0.9) == upper_bound(5, 5, 0.9) == 1
    assert labels_to_show(0.1, 0.1, 0.9) is None
    assert 0.2 < upper_bound(200_000, 1_000_000, 0.9) < 0.202
