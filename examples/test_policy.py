"""Test a policy, and the chain that it guards, with no model. Run this file with pytest."""

from pathlib import Path

import pytest
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate

from guardrail import Guard, ModelError
from guardrail.adapters.langchain import AdapterChatModel, guarded
from guardrail.testing import ScriptedModel, confident, guessing


@pytest.fixture
def decide(tmp_path):
    guard = Guard(Path(__file__).parent / "policies/abstain.yaml", audit=f"sqlite:///{tmp_path}/db")

    def decide(script):
        prompt = ChatPromptTemplate(["{question}"])
        chain = prompt | AdapterChatModel(model=script) | StrOutputParser()
        return guarded(chain, guard).as_decision().invoke({"question": "Where is the warehouse?"})

    return decide


def test_steady_answer_is_served(decide):
    assert decide(confident("In Rotterdam.")).text == "In Rotterdam."


def test_guess_is_withheld(decide):
    decision = decide(guessing("In Lisbon."))
    assert decision.rule == "unstable"
    assert "Lisbon" not in decision.text


def test_steady_refusal_is_no_answer(decide):
    assert decide(confident("I don't know.")).text == "The handbook does not say."


def test_outage_is_never_a_pass(decide):
    decision = decide(ScriptedModel("In Rotterdam.", probes=[ModelError("down")]))
    assert (decision.action, decision.checked) == ("abstain", False)
