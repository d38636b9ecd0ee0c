"""Calibrating and evaluating a policy that leaves signals unmeasured."""

import json
from collections import Counter

import pytest

from guardrail import Declaration, Guard, Policy
from guardrail.calibration import calibrate
from guardrail.detectors.contract import Measurement
from guardrail.evaluation import evaluate
from guardrail.policy.calibration import Calibration, Wave
from guardrail.policy.validity import ValidFor
from guardrail.testing import ScriptedModel, confident
from guardrail.values.answer import Answer, Usage
from tests.calibration.rows import RISKY, certifying, recorded
from tests.calibration.test_grounded import CONTEXT, INVENTED, RIGHT, row
from tests.policies import policy

NOTHING = {"name": "nothing", "when": {"checkable": {"below": 1}}, "action": "allow"}
GREETING = "Hello! How can I help you today?"
QUESTIONS = [{"question": f"Who wrote book {n}?", "answers": ["Eliot"]} for n in range(24)]


def test_the_guard_releases_and_spends_what_the_calibration_expects(tmp_path):
    rows = recorded(60)
    for each in rows[::4]:
        each |= {"response": GREETING, "correct": True}
    rules = [NOTHING, {**RISKY, "when": {"risk": {"above": 0.4}}}]
    lazy = certifying(tmp_path / "made.json", rules=rules, measure="as_needed")
    made = calibrate(rows, lazy)
    made.save(tmp_path / "made.json")
    evaluation = evaluate(rows, lazy)
    found, expected = evaluation.overall, made.expected
    assert (found.coverage.value, found.error_allowed.value, found.calls.value) == pytest.approx(
        (expected.coverage, expected.error, expected.calls)
    )
    assert found.signals["disagreement"].rows == 45


class Broken:
    declaration = Declaration(signals=("broken",))

    async def measure(self, inquiry):
        if "Hello" in inquiry.draft.text:
            raise ValueError
        return Measurement({"broken": 0})


def test_a_failure_of_a_detector_that_is_not_needed_does_not_hide_a_wrong_answer():
    rows = [each | {"response": "Eliot", "correct": True} for each in QUESTIONS]
    rows[:12] = [each | {"response": GREETING, "correct": False} for each in rows[:12]]
    rules = [NOTHING, {"when": {"broken": {"above": 1}}, "action": "abstain"}]
    lazy = {"detectors": {"broken": Broken()}, "rules": rules, "measure": "as_needed"}
    assert calibrate(rows, lazy).expected.error == 0.5


def test_a_fallback_for_requests_with_no_context_costs_the_others_no_probe(tmp_path):
    unstable = {"has_context": {"below": 1}, "disagreement": {"above": 0.5}}
    lazy = certifying(tmp_path / "made.json", measure="as_needed")
    lazy["detectors"]["grounding"] = {}
    lazy["rules"] = [{**RISKY, "action": "trim"}, {"when": unstable, "action": "abstain"}]
    rows = [row(n, n % 3 == 0) for n in range(40)]
    model = confident("Eliot")
    made = calibrate(
        [*rows, QUESTIONS[0] | {"response": "Eliot"}], lazy, max_error=0.3, model=model
    )
    assert Counter(request.purpose for request in model.requests) == {"aside": 41, "probe": 5}
    made.save(tmp_path / "made.json")
    guard = Guard(lazy, model=confident(f"{RIGHT} {INVENTED}"))
    decision = guard.ask("What about my stay?", context=CONTEXT)
    assert (decision.action, decision.calls) == ("trim", 2)


def test_a_recording_has_the_probes_that_the_policy_did_without(tmp_path):
    out, lazy = tmp_path / "out.jsonl", policy({"probes": 5}, measure="as_needed")
    unrecorded = evaluate(QUESTIONS, lazy, model=confident("Eliot")).overall
    assert evaluate(QUESTIONS, lazy, model=confident("Eliot"), out=out).overall == unrecorded
    assert unrecorded.probes.value < evaluate(out, policy({"probes": 5})).overall.probes.value == 5
    assert calibrate(out, certifying(), max_error=0.3).expected.coverage == 1


def test_cost_is_split_and_a_recording_is_priced_again(tmp_path):
    lines = "\n".join(f"{each} book 1?" for each in ("Who penned", "Who authored", "Whose is"))
    model = ScriptedModel(
        Answer("Eliot", usage=Usage(1000, 10)), aside=Answer(lines, usage=Usage(500, 0))
    )
    prices = {"scripted": {"input": 1, "output": 100}}
    priced = Policy.load(policy({"perturber": "paraphrase", "probes": 3}, prices=prices))
    out = tmp_path / "out.jsonl"
    live = evaluate(QUESTIONS[1:2], priced, model=model, out=out).overall
    for found in (live, evaluate(out, priced).overall):
        assert (found.cost_draft.value, found.cost_checks.value) == pytest.approx((0.002, 0.0065))
    assert json.loads(out.read_text())["cost"]["draft"] == pytest.approx(0.002)
    assert evaluate(out, priced.replace(prices={})).overall.cost_draft is None


def test_probing_goes_on_while_it_may_yet_stop_a_refusal_from_being_passed_on():
    steady = {"refusal": {"above": 0.5}, "worst_part": {"below": 0.6}}
    rules = [{"when": steady, "action": "abstain", "pass_on": True}]
    asking = Policy.load({"detectors": {"inv_entropy": {}}, "rules": rules, "default": "abstain"})
    calibration = Calibration(version=1, valid_for=ValidFor.of(asking))
    wave = Wave(probes=2, drift={"refusal": (0, 0), "worst_part": (-0.2, 0.2)})
    assert calibration.settled(asking, {"refusal": 1, "worst_part": 0.1}, wave)
    assert not calibration.settled(asking, {"refusal": 1, "worst_part": 0.5}, wave)


@pytest.mark.parametrize("action", ["trim", "revise"])
def test_probing_goes_on_while_it_may_change_which_parts_are_cut(action):
    rules = [{"when": {"worst_part": {"above": 0.5}}, "action": action}]
    cutting = Policy.load({"detectors": {"inv_entropy": {}}, "rules": rules})
    calibration = Calibration(version=1, valid_for=ValidFor.of(cutting))
    wave = Wave(probes=2, drift={"worst_part": (-0.1, 0.1)})
    assert calibration.settled(cutting, {"worst_part": 0.1}, wave)
    assert not calibration.settled(cutting, {"worst_part": 0.9}, wave)


@pytest.mark.parametrize(
    ("to", "is_settled"), [("human", True), ({"provider": "openai", "name": "large"}, False)]
)
def test_probing_stops_between_two_rules_only_if_they_escalate_alike(to, is_settled):
    rules = [
        {"when": {"worst_part": {"above": above}}, "action": "escalate", "to": target}
        for above, target in ((0.8, "human"), (0.4, to))
    ]
    asking = Policy.load({"detectors": {"inv_entropy": {}}, "rules": rules})
    calibration = Calibration(version=1, valid_for=ValidFor.of(asking))
    wave = Wave(probes=2, drift={"worst_part": (-0.1, 0.1)})
    assert calibration.settled(asking, {"worst_part": 0.8}, wave) is is_settled
