"""Worked answers are compared by their results, which a probe that was cut off may lack."""

import pytest

from guardrail import Answer, Guard
from guardrail.testing import ScriptedModel


def ask(draft, *others, question="Can you explain it?"):
    guard = Guard("openai", model=ScriptedModel(draft, others))
    return guard, guard.ask(question)


@pytest.mark.parametrize(("theirs", "action"), [("60 km/h", "allow"), ("90 km/h", "abstain")])
def test_a_calculation_over_several_lines_is_judged_by_its_result(theirs, action):
    draft = "Speed = distance / time\n= 90000 m / 1.5 hours\n= 60000 m/hour\n= 60 km/h"
    other = f"We divide.\n\nSpeed = 90 km / 1.5 hours\n= {theirs}"
    _, decision = ask(draft, other, question="A bus goes 90 km in 1.5 hours. How fast is it?")
    assert (decision.action, decision.signals["checkable"]) == (action, 1)


SUM = "Pens cost $4 and are $1 off. What do 6 cost?"
STEP = "One pen costs $4 - $1 = $3.\n\n"
WORKED = STEP + "Six cost 6 * $3 = $18.\n\nSo they cost $18."


@pytest.mark.parametrize(
    ("cut", "action", "disagrees"),
    [
        (STEP + "Next we work out the", "allow", False),
        (STEP + "Six cost 6 * $3 = $1", "allow", False),
        (STEP + "Six cost 6 * $3 = $18. To check this, we", "allow", False),
        (STEP + "The final answer is $24. To check this, we", "warn", True),
    ],
)
def test_the_last_step_of_a_probe_that_was_cut_off_is_not_its_result(cut, action, disagrees):
    guard, decision = ask(WORKED, WORKED, Answer(cut, "length"), question=SUM)
    assert (decision.action, decision.signals["disagreement"] > 0.1) == (action, disagrees)
    assert cut in [probe.answer for probe in guard.audit.get(decision.id).probes]


def test_the_check_fails_and_says_why_if_most_probes_stop_short_of_a_result():
    cut = Answer(STEP + "Next we work out the", "length")
    _, decision = ask(WORKED, cut, cut, WORKED, question=SUM)
    assert (decision.action, decision.checked) == ("abstain", False)
    assert "max_tokens cut it off" in decision.error


@pytest.mark.parametrize(("reason", "action"), [("length", "allow"), ("stop", "abstain")])
def test_a_figure_that_was_cut_in_half_contradicts_nothing(reason, action):
    told = "The tower is made of iron and stands beside the river. It was built at a cost of "
    assert ask(told + "$7300.", Answer(told + "$73", reason))[1].action == action
