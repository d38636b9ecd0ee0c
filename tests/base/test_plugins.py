"""A plug-in may be given in a policy mapping as a class or as an object."""

import pytest

from guardrail import Guard, Policy, PolicyError
from guardrail.base.plugins import Plugin
from guardrail.checkers.words import Words


class Counting:
    def __init__(self, calls=0):
        self.calls = calls

    async def against_sources(self, inquiry):
        self.calls += 1
        return await Words().against_sources(inquiry)


class Exact:
    def __call__(self, texts, question):
        return [[float(a == b) for a in texts] for b in texts]


def policy(checker):
    rule = {"name": "unsupported", "when": {"unsupported": {"above": 0.5}}, "action": "abstain"}
    detectors = {"grounding": {"checker": checker}}
    return {"version": 1, "name": "bot", "detectors": detectors, "rules": [rule]}


def check(guard):
    return guard.check("When does it open?", "It opens at 11.", context="It opens at 9.")


@pytest.mark.parametrize("checker", [Counting, Counting(), {"name": Counting, "calls": 3}])
def test_checker_may_be_a_class_or_an_instance(checker):
    decision = check(Guard(policy(checker)))
    assert (decision.action, decision.error) == ("abstain", None)


def test_the_very_instance_is_used_also_after_the_policy_is_changed():
    checker = Counting()
    check(Guard(policy(checker)))
    check(Guard(Policy.load(policy(checker)).replace(name="other")))
    assert checker.calls == 2


def test_class_is_instantiated_with_its_options():
    assert Plugin.of("checkers", {"name": Counting, "calls": 3}).target.calls == 3
    assert isinstance(Plugin.of("similarities", Exact).target, Exact)
    with pytest.raises(PolicyError, match="unexpected keyword argument 'cals'"):
        Plugin.of("checkers", {"name": Counting, "cals": 3})


@pytest.mark.parametrize("checker", [7, object(), Exact, len, {"calls": 3}])
def test_what_is_no_checker_is_refused_with_the_methods_that_it_needs(checker):
    with pytest.raises(PolicyError, match="against_sources"):
        Policy.load(policy(checker))
