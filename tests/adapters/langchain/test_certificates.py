"""A decision says when a wrapper's model or prompt is not the certificate's."""

import pytest
from langchain.agents import create_agent
from langchain_core.prompts import ChatPromptTemplate

from guardrail import Guard
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from guardrail.calibration import calibrate
from guardrail.testing import confident
from tests.adapters.langchain.support import QUESTION, answering, chat_model, decision_of
from tests.calibration.rows import certifying


def rules_and_passage(number, rules="Answer briefly."):
    return f"{rules}\n\nContext:\nBook {number} is by Eliot."


@pytest.fixture(scope="module")
def certified(tmp_path_factory):
    path = tmp_path_factory.mktemp("certified") / "calibration.json"
    block = {"provider": "openai", "name": "scripted", "params": {"max_tokens": 500}}
    rows = [
        {"question": f"Who wrote book {n}?", "answers": ["Eliot"], "system": rules_and_passage(n)}
        for n in range(24)
    ]
    calibrate(rows, certifying(model=block), max_error=0.3, model=confident("Eliot")).save(path)
    return certifying(path, model=block)


PROMPTED = {
    "chain": lambda system, model, guard: guarded(prompt_with(system) | model, guard),
    "wrapped model": lambda system, model, guard: prompt_with(system) | guarded(model, guard),
    "chat model": lambda system, model, guard: (
        prompt_with(system) | GuardedChatModel(model=model, guard=guard)
    ),
    "middleware": lambda system, model, guard: answering(
        create_agent(model, system_prompt=system, middleware=[GuardMiddleware(guard)])
    ),
}


def prompt_with(system):
    return ChatPromptTemplate([("system", system), ("human", "{question}")])


@pytest.fixture(params=PROMPTED)
def notes(request, certified, upstream):
    """The notes on a decision, under these instructions and this model."""
    upstream.reply = lambda body: "Eliot"

    def ask(model, system=None):
        safe = PROMPTED[request.param](system or rules_and_passage(99), model, Guard(certified))
        return decision_of(safe.invoke(QUESTION))["notes"]

    return ask


def test_new_instructions_raise_a_note_and_new_passages_do_not(notes, upstream):
    model = chat_model(upstream, "scripted", max_tokens=500)
    assert notes(model) == []
    [note] = notes(model, rules_and_passage(99, "Answer in verse."))
    assert "another system prompt" in note


def test_model_with_other_settings_is_outside_the_certificate(notes, upstream):
    outside = "this request is outside the certificate, which is for"
    own = chat_model(upstream, "scripted", max_tokens=5)
    assert notes(own) == [f"{outside} max_tokens: 500, not 5"]
    bound = chat_model(upstream, "scripted", max_tokens=500).bind(temperature=1.5)
    assert notes(bound) == [f"{outside} temperature: unset, not 1.5"]
