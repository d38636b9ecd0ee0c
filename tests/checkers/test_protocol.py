"""A mistake in a checker of one's own is a clear error, and never a pass."""

import math

import pytest

from guardrail import Guard, Policy, PolicyError
from guardrail.checkers import Check, Finding
from guardrail.testing import ScriptedModel

RULES = [{"when": {"unsupported": {"above": 0.5}}, "action": "trim"}]


def ask(findings):
    class Mine:
        async def against_sources(self, inquiry):
            return Check(findings(inquiry.reading.parts))

    policy = {"detectors": {"grounding": {"checker": Mine()}}, "rules": RULES}
    return Guard(policy, model=ScriptedModel("It is red. It is big.")).ask("What?", context="Red.")


@pytest.mark.parametrize("shares", [(math.nan, 0), (1, math.nan), (20, 80), (1, 1), (-1, 0)])
def test_a_finding_out_of_range_fails_the_check(shares):
    decision = ask(lambda parts: {parts[0].start: Finding(1, 0), parts[1].start: Finding(*shares)})
    assert (decision.released, decision.checked) == (False, False)
    assert "from 0 to 1" in decision.error


def test_a_part_without_a_finding_fails_the_check():
    decision = ask(lambda parts: {n: Finding(1, 0) for n, _ in enumerate(parts)})
    assert not decision.released and "keyed by `part.start`" in decision.error


class Blocking:
    def against_sources(self, inquiry):
        return Check({})


@pytest.mark.parametrize(
    "detector, method", [("grounding", "against_sources"), ("inv_entropy", "against_probes")]
)
def test_a_checker_without_the_async_method_does_not_load(detector, method):
    with pytest.raises(PolicyError, match=f"async def {method}"):
        Policy.load({"detectors": {detector: {"checker": Blocking}}})
