import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy, wasserstein_distance

from guardrail import Guard, Policy, PolicyError
from guardrail.testing import ScriptedModel
from guardrail.uncertainty.random_walk import MEASURES, Walks
from tests.policies import policy


@pytest.mark.parametrize("size", [2, 5, 10])
def test_measures_match_scipy(size):
    walks = Walks.of(*np.random.default_rng(size).random((2, size, size)))
    p, q = walks.p_x, walks.p_y
    assert {name: measure(walks) for name, measure in MEASURES.items()} == pytest.approx(
        {
            "forward_entropy": -sum(v * np.log(v) for v in walks.y_given_x.diagonal()),
            "wasserstein": wasserstein_distance(p, q),
            "kl_divergence": entropy(p, q),
            "js_divergence": jensenshannon(p, q, base=2) ** 2,
            "max_p_y": max(q),
        }
    )


def test_a_rule_can_use_a_measure_that_was_asked_for():
    rules = [{"name": "wide", "when": {"forward_entropy": {"above": 1}}, "action": "abstain"}]
    asked = Policy.load(policy({"measures": ["Forward_Entropy", "max_p_y"]}, rules=rules))
    decision = Guard(asked, model=ScriptedModel("Oslo", ["Oslo", "Rome"])).ask("Where is it?")
    assert decision.rule == "wide"
    assert decision.signals.keys() & MEASURES.keys() == {"forward_entropy", "max_p_y"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measures": ["waserstein"]}, 'Did you mean "wasserstein"'),
        ({"measures": "wasserstein"}, "must be a list"),
        ({"measures": ["wasserstein"], "perturber": "resample"}, "resample makes none"),
    ],
)
def test_measures_that_cannot_be_taken_do_not_load(options, message):
    with pytest.raises(PolicyError, match=message):
        Policy.load(policy(options))
