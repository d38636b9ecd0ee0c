"""MLflow and Ray copy or pickle a chain, with the guard in it."""

import copy

import cloudpickle
import pytest
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel

from guardrail import Guard
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from tests.adapters.langchain.support import KEPT, PROMPT, QUESTION, answering, decision_of

ASKED = {"context": KEPT, "question": QUESTION}


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: cloudpickle.loads(cloudpickle.dumps(x))]
)
@pytest.mark.parametrize("preset", ["rag", "openai"])
def test_copy_of_a_used_wrapper_works_and_writes_to_the_same_log(preset, duplicate):
    model, guard = FakeListChatModel(responses=[KEPT]), Guard(preset)

    def replies(chain, chat_model, middleware):
        agent = answering(create_agent(model, system_prompt=KEPT, middleware=[middleware]))
        return [chain.invoke(ASKED), (PROMPT | chat_model).invoke(ASKED), agent.invoke(QUESTION)]

    wrappers = (
        PROMPT | guarded(model, guard),
        GuardedChatModel(model=model, guard=guard),
        GuardMiddleware(guard),
    )
    originals = replies(*wrappers)
    for original, reply in zip(originals, replies(*map(duplicate, wrappers)), strict=True):
        assert reply.text == original.text
        assert guard.audit.get(decision_of(reply)["id"]).draft == KEPT
