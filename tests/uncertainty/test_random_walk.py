import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from guardrail.uncertainty.random_walk import Walks, bootstrap

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/inv_entropy.json").read_text())


@st.composite
def similarity_pairs(draw):
    size = draw(st.integers(2, 8))
    pair = draw(arrays(float, (2, size, size), elements=st.floats(0, 0.99)))
    pair = (pair + pair.transpose(0, 2, 1)) / 2
    pair[:, range(size), range(size)] = 1
    return pair


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
@pytest.mark.parametrize("name", ["inv_entropy", "forward_entropy", "instability", "p_x", "p_y"])
def test_reference_values_are_reproduced(case, name):
    walks = Walks.of(case["input_similarity"], case["output_similarity"])
    assert getattr(walks, name) == pytest.approx(case[name], abs=1e-9)


@given(similarity_pairs())
def test_every_distribution_sums_to_one(pair):
    walks = Walks.of(*pair)
    for distribution in (walks.p_x, walks.p_y, walks.x_given_y, walks.y_given_x):
        assert distribution.min() >= 0
        assert np.allclose(distribution.sum(axis=-1), 1)


@given(similarity_pairs(), st.randoms())
def test_order_and_scale_do_not_matter(pair, random):
    order = random.sample(range(len(pair[0])), len(pair[0]))
    walks, shuffled = Walks.of(*pair), Walks.of(*(5000 * m[np.ix_(order, order)] for m in pair))
    assert shuffled.inv_entropy == pytest.approx(walks.inv_entropy)
    assert shuffled.instability == pytest.approx(walks.instability, abs=1e-9)


@given(similarity_pairs())
def test_instability_runs_from_all_agree_to_all_differ(pair):
    inputs, outputs = pair
    assert Walks.of(inputs, np.ones_like(outputs)).instability == pytest.approx(0, abs=1e-9)
    assert Walks.of(inputs, np.eye(len(inputs))).instability == pytest.approx(1)


@given(similarity_pairs())
def test_identical_inputs_say_nothing_about_the_answers(pair):
    walks = Walks.of(np.ones_like(pair[0]), pair[1])
    assert walks.inv_entropy == pytest.approx(math.log(len(pair[0])))
    assert walks.instability is None


def test_inputs_that_differ_only_by_rounding_count_as_identical():
    inputs = np.full((10, 10), 1 - 2e-7)
    np.fill_diagonal(inputs, 1)
    assert Walks.of(inputs, np.ones((10, 10))).instability is None


def test_bootstrap_averages_over_one_answer_to_each_wording():
    inputs = np.array([[1, 0.5], [0.5, 1]])
    answers = np.array(["a", "a", "a", "b"])
    outputs = (answers[:, None] == answers).astype(float)

    def draws():
        return [w.instability for w in bootstrap(inputs, outputs, [[0, 1], [2, 3]], 1000)]

    assert np.mean(draws()) == pytest.approx(0.5, abs=0.05)
    assert draws() == draws()
