import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail.uncertainty import belief


def golden(name):
    return json.loads((Path(__file__).parents[1] / "golden" / f"{name}.json").read_text())


def weights(most, hypotheses=6):
    weight = st.floats(0, most)
    pairs = st.lists(st.tuples(weight, weight), min_size=2, max_size=hypotheses)
    return pairs.map(lambda rows: np.array(rows).T)


def dempster(support, against):
    """κ and m(Ω) the long way: over the power set, for, then against, then both."""
    frame = frozenset(range(len(support)))

    def join(one, other):
        masses = {}
        for (a, x), (b, y) in product(one.items(), other.items()):
            masses[a & b] = masses.get(a & b, 0) + x * y
        conflict = masses.pop(frozenset(), 0)
        return {focus: mass / sum(masses.values()) for focus, mass in masses.items()}, conflict

    plus = minus = {frame: 1}
    for k in frame:
        kept, spared = np.exp(-support[k]), np.exp(-against[k])
        plus, _ = join(plus, {frozenset([k]): 1 - kept, frame: kept})
        minus, _ = join(minus, {frame - {k}: 1 - spared, frame: spared})
    both, conflict = join(plus, minus)
    return conflict, both[frame]


@pytest.mark.parametrize("case", golden("euq_frame"))
def test_contender_form_gives_the_golden_values(case):
    names = ("frame_weight", "frame_bias", "features", "feature_mean")
    found = belief.contender(*(case[name] for name in names))
    assert found.conflict == pytest.approx(case["conflict"], abs=1e-9)
    assert np.exp(found.log_ignorance) == pytest.approx(case["ignorance"], abs=1e-9)


@pytest.mark.parametrize("case", golden("euq_released"))
def test_released_form_gives_the_authors_values(case):
    head, features = np.array(case["head_weight"]), np.array(case["features"])
    c = head @ features - head.mean(1) * features.sum()
    found = belief.released(c.clip(min=0).mean(), (-c).clip(min=0).mean(), len(features))
    assert found == pytest.approx((case["conflict"], case["ignorance"]), abs=1e-9)


@given(weights(8, hypotheses=4))
def test_closed_form_is_dempsters_rule(evidence):
    found = belief.combine(*evidence)
    expected = dempster(*evidence)
    assert (found.conflict, np.exp(found.log_ignorance)) == pytest.approx(expected, abs=1e-9)


@given(weights(50_000))
def test_weights_in_the_thousands_give_finite_values_in_range(evidence):
    found = belief.combine(*evidence)
    assert 0 <= found.conflict <= 1
    assert 0 < belief.scaled_ignorance(found.log_ignorance) <= 1


@pytest.mark.parametrize("weight", [40, 599, 601, 750, 5_000])
@pytest.mark.parametrize("hypotheses", [2, 5])
def test_strong_evidence_for_and_against_everything_has_its_exact_limit(weight, hypotheses):
    found = belief.combine(*np.full((2, hypotheses), weight))
    assert found.conflict == pytest.approx(1 - 1 / hypotheses)
    assert found.log_ignorance == pytest.approx(-hypotheses * weight - np.log(hypotheses))


@given(weights(5_000))
def test_order_of_the_hypotheses_does_not_matter(evidence):
    one, other = belief.combine(*evidence), belief.combine(*evidence[:, ::-1])
    assert one.conflict == pytest.approx(other.conflict, abs=1e-9)
    assert one.log_ignorance == pytest.approx(other.log_ignorance, abs=1e-9)


@given(st.floats(0, 5_000), st.floats(0, 5_000), st.integers(2, 600))
def test_released_form_is_the_general_one_with_equal_hypotheses(p, q, width):
    conflict, ignorance = belief.released(p, q, width)
    general = belief.combine(np.full(width, p), np.full(width, q))
    assert conflict == pytest.approx(general.conflict, abs=1e-9)
    assert 0 <= ignorance <= width * (1 + 1e-6)


@given(weights(5_000))
def test_evidence_on_one_side_alone_has_no_conflict(evidence):
    nothing = np.zeros_like(evidence[0])
    assert belief.combine(evidence[0], nothing).conflict == pytest.approx(0, abs=1e-9)
    assert belief.combine(nothing, evidence[1]).conflict == pytest.approx(0, abs=1e-9)


def test_no_evidence_is_total_ignorance():
    assert belief.scaled_ignorance(belief.combine([0, 0], [0, 0]).log_ignorance) == 1


def test_prior_is_the_choice_that_the_mean_features_would_make():
    prior = belief.prior([[1, 0], [0, 1]], [0, np.log(2)], [np.log(6), 0])
    assert prior == pytest.approx([0.75, 0.25])


def test_discounting_moves_its_share_of_the_rest_to_ignorance():
    assert belief.discounted(0.2, [0, 0.5, 1]) == pytest.approx([0.2, 0.6, 1])
