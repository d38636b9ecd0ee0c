"""The preset rag finds the passages wherever an application puts them."""

import pytest
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate

from guardrail import Guard, InputError
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from guardrail.checkers.prompts import Prompt
from tests.adapters.langchain.support import (
    answering,
    decision_of,
    doubting_side_remarks,
    tool_call,
)

PAGE = "Orders are sent from our warehouse in Rotterdam. Delivery takes 3 days and costs 5 euros."
QUESTION = "What does delivery cost?"
TRUE = "Delivery costs 5 euros."
INVENTED = "Express delivery by Zebedee costs 12 euros."
IN_SYSTEM = ChatPromptTemplate([("system", "Answer from: {context}"), ("human", "{question}")])
IN_USER = ChatPromptTemplate(["Context:\n{context}\n\nQuestion: {question}"])


@pytest.fixture
def rag(upstream):
    upstream.reply, upstream.judge = lambda body: f"{TRUE} {INVENTED}", doubting_side_remarks
    return Guard("rag")


def assert_trimmed(reply):
    assert (decision_of(reply)["action"], decision_of(reply)["calls"]) == ("trim", 2)
    assert reply.text.startswith(TRUE)
    assert "Zebedee" not in repr(reply)


@pytest.mark.parametrize("prompt", [IN_SYSTEM, IN_USER], ids=["system", "user"])
def test_passages_in_the_prompt(prompt, chat, rag):
    inputs = {"context": PAGE, "question": QUESTION}
    agent = create_agent(chat, middleware=[GuardMiddleware(rag)])
    assert_trimmed(guarded(prompt | chat, rag).invoke(inputs))
    assert_trimmed((prompt | GuardedChatModel(model=chat, guard=rag)).invoke(inputs))
    assert_trimmed(agent.invoke({"messages": prompt.format_messages(**inputs)})["messages"][-1])


def test_passages_that_the_guarded_chain_retrieves(chat, rag):
    chain = {"context": lambda _: PAGE, "question": str} | IN_USER | chat | StrOutputParser()
    assert guarded(chain, rag).invoke(QUESTION).partition("\n")[0] == TRUE


def test_results_of_tools(chat, upstream, rag):
    def look_up() -> str:
        """Read the handbook."""
        return PAGE

    answer = upstream.reply
    upstream.reply = lambda body: answer(body) if body["messages"][1:] else tool_call("look_up")
    for agent in (
        create_agent(chat, [look_up], middleware=[GuardMiddleware(rag)]),
        create_agent(GuardedChatModel(model=chat, guard=rag), [look_up]),
    ):
        assert_trimmed(answering(agent).invoke(QUESTION))


def test_named_passages_go_to_the_judge_beside_the_messages(wrap, chat, upstream, rag):
    named = {"metadata": {"guardrail_context": [Document(PAGE)]}}
    assert_trimmed(wrap(chat, rag).invoke(QUESTION, named))
    draft, judging = upstream.requests
    assert "Rotterdam" not in str(draft)
    sources = {each.heading: each.text for each in Prompt.read(judging["messages"]).sources}
    assert "Rotterdam" in sources["passage 1"]
    assert sources["user"] == QUESTION


def test_context_of_the_wrong_type_is_refused_before_any_call(wrap, chat, upstream, rag):
    with pytest.raises(InputError, match="a passage of the context is text"):
        wrap(chat, rag).invoke(QUESTION, {"metadata": {"guardrail_context": [7]}})
    assert upstream.requests == []
