import pytest
from pydantic import ValidationError

from guardrail import Answer, Declaration, Guard, Measurement, Policy, PolicyError, Request
from guardrail.testing import ScriptedModel, confident, guessing
from tests.policies import policy


class Plain:
    """A detector as the first release's manual has it."""

    def __init__(self, gives, signals=("links",), **attributes):
        self.signals, self._gives = signals, gives
        vars(self).update(attributes)

    async def measure(self, inquiry):
        return Measurement(self._gives)


class Declaring:
    declaration = Declaration(
        signals=("links",), unit_signals=("links",), draft_params={"logprobs": True}
    )

    async def measure(self, inquiry):
        return Measurement({"links": 0.25})


def beside_probes(detector):
    return policy(detectors={"inv_entropy": {"perturber": "reframe"}, "mine": detector})


def test_what_is_declared_takes_effect():
    detector = Declaring()
    model = confident("Paris")
    assert Guard(beside_probes(detector), model=model).ask("Where?").signals["links"] == 0.25
    assert [r.params for r in model.requests if r.purpose == "draft"] == [{"logprobs": True}]
    rule = {"when": {"links": {"above": 25}}, "action": "warn"}
    with pytest.raises(PolicyError, match="links runs from 0 to 1"):
        Policy.load(beside_probes(detector) | {"rules": [rule]})


def test_a_need_outside_a_declaration_is_refused_and_not_ignored():
    with pytest.raises(PolicyError, match="declaration = Declaration"):
        Policy.load(beside_probes(Plain({}, unit_signals=["links"])))


def test_a_misspelt_need_is_an_error():
    with pytest.raises(ValidationError, match="needs_trace"):
        Declaration(signals=("links",), need_trace=True)


@pytest.mark.parametrize("signal", ["disagreement", "answer_length", "anything"])
def test_an_undeclared_signal_fails_the_check(signal):
    guard = Guard(beside_probes(Plain({"links": 0, signal: 0})), model=guessing("Adler"))
    decision = guard.ask("Who catalogued the shelf?")
    assert (decision.released, decision.checked) == (False, False)
    assert decision.error == "Plain gave a signal that it did not declare"


@pytest.mark.parametrize(
    "signal, giver", [("disagreement", "inv_entropy"), ("answer_length", "the guard")]
)
def test_one_signal_has_one_giver(signal, giver):
    with pytest.raises(PolicyError, match=f'{giver} already gives the signal "{signal}"'):
        Policy.load(beside_probes(Plain({}, signals=[signal])))


def test_euq_may_stand_beside_token_entropy_and_goes_first():
    loaded = Policy.load({"detectors": {"token_entropy": {}, "euq": {}}})
    assert list(loaded.detectors) == ["euq", "token_entropy"]


def test_a_detector_sees_the_prompt_that_the_model_was_really_sent():
    seen = []

    class Reader(Plain):
        async def measure(self, inquiry):
            seen.append((inquiry.request.prompt, inquiry.question))
            return Measurement({})

    sent = Request.of("Passage: It is in Paris.\n\nWhere is it?")
    model = ScriptedModel(Answer("Paris", request=sent))
    Guard({"detectors": {"mine": Reader({})}}, model=model).ask("Where is it?")
    assert seen == [(sent.prompt, "Where is it?")]
