"""Text that the guard cut out of an answer is withheld text."""

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.runnables import RunnablePassthrough

from guardrail import AnswerWithheld, Guard
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from tests.adapters.langchain.support import (
    DRAFT,
    INPUT,
    KEPT,
    PROMPT,
    QUESTION,
    THOUGHT,
    Author,
    as_json,
    decision_of,
    leaks,
    partly_guessed,
    tool_call,
)
from tests.policies import on_disagreement, policy
from tests.upstream import completion

PASS_ON = {"name": "no", "when": {"refusal": {"above": 0.5}}, "action": "abstain", "pass_on": True}


@pytest.fixture
def trimming(upstream):
    upstream.reply = partly_guessed()
    return Guard(policy(rules=on_disagreement("trim", message="Cut.")))


async def test_message_holds_what_is_left(wrap, chat, trimming, call):
    reply = await call(wrap(chat, trimming), QUESTION)
    decision = decision_of(reply)
    assert (reply.text, decision["action"]) == (f"{KEPT}\n\nCut.", "trim")
    assert (reply.usage_metadata["input_tokens"] > 0, leaks(reply)) == (True, [])
    ((start, end),) = decision["removed"]
    assert DRAFT in trimming.audit.get(decision["id"]).draft[start:end]


def test_other_keys_of_the_output_lose_it_too(chat, trimming):
    chain = RunnablePassthrough.assign(raw=PROMPT | chat).assign(answer=lambda x: x["raw"].text)
    output = guarded(chain, trimming, output_key="answer").invoke(INPUT)
    assert output == {**INPUT, "raw": None, "answer": f"{KEPT}\n\nCut."}


@pytest.mark.parametrize(
    "parse",
    [lambda text: dict(zip("ab", text.split(". "), strict=True)), lambda text: text.split(". ")],
    ids=["dict", "list"],
)
def test_parsed_output_is_withheld(parse, chat, trimming):
    with pytest.raises(AnswerWithheld) as raised:
        guarded(PROMPT | chat | StrOutputParser() | parse, trimming).invoke(INPUT)
    assert not leaks(raised.value.decision)
    assert not raised.value.decision.released


def test_thinking_is_taken_out(wrap, chat, upstream, guard):
    upstream.reply = lambda body: THOUGHT + KEPT
    reply = wrap(chat, guard).invoke(QUESTION)
    assert (reply.text, leaks(reply)) == (KEPT, [])


def test_thinking_is_in_no_other_key(chat, upstream, guard):
    upstream.reply = lambda body: THOUGHT + KEPT
    chain = PROMPT | chat | {"answer": StrOutputParser(), "raw": RunnablePassthrough()}
    output = guarded(chain, guard, output_key="answer").invoke(INPUT)
    assert output == {"answer": KEPT, "raw": None}


def test_parser_after_a_guarded_model_gets_no_thinking(chat, upstream, guard):
    upstream.reply = lambda body: THOUGHT + as_json("Eliot")
    chain = GuardedChatModel(model=chat, guard=guard) | JsonOutputParser()
    assert chain.invoke(QUESTION) == {"name": "Eliot"}


def test_structured_response_outlives_the_thinking_beside_it(chat, upstream, guard):
    upstream.reply = lambda body: tool_call("Author", THOUGHT, name="Eliot")
    middleware = [GuardMiddleware(guard)]
    agent = create_agent(chat, response_format=ToolStrategy(Author), middleware=middleware)
    result = agent.invoke({"messages": [QUESTION]})
    assert (result["structured_response"], leaks(result)) == (Author(name="Eliot"), [])


def test_what_a_filter_broke_off_is_not_passed_on(wrap, chat, upstream):
    upstream.reply = lambda body: completion(f"It was {DRAFT}, who", "content_filter")
    reply = wrap(chat, Guard(policy(rules=[PASS_ON]))).invoke(QUESTION)
    assert (decision_of(reply)["rule"], leaks(reply)) == ("no", [])


def test_model_s_own_refusal_is_passed_on(wrap, chat, upstream):
    refusal = "I don't know. Please ask a librarian."
    upstream.reply = lambda body: THOUGHT + refusal
    reply = wrap(chat, Guard(policy(rules=[PASS_ON]))).invoke(QUESTION)
    assert (reply.text, decision_of(reply)["released"], leaks(reply)) == (refusal, False, [])
