"""Replies that are more than text: speech, filters, reasoning, and an agent's summary."""

from itertools import cycle

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from guardrail import AnswerWithheld
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware
from guardrail.adapters.langchain.messages import read
from tests.adapters.langchain.support import (
    DRAFT,
    GUESSES,
    QUESTION,
    Author,
    answering,
    as_tool_call,
    asked,
    decision_of,
    guesses,
    leaks,
    tool_call,
)
from tests.upstream import completion

AGENTS = {
    "chat model": lambda model, guard, **options: create_agent(
        GuardedChatModel(model=model, guard=guard), **options
    ),
    "middleware": lambda model, guard, **options: create_agent(
        model, middleware=[GuardMiddleware(guard)], **options
    ),
}


def search() -> str:
    """Search the shelves."""
    return "a shelf list"


def spoken(text):
    return completion(None, audio={"id": "a", "data": text, "expires_at": 1, "transcript": text})


def test_speech_is_checked_by_its_transcript(wrap, chat, upstream, guard):
    upstream.reply = lambda body: spoken("Eliot")
    reply = wrap(chat, guard).invoke(QUESTION)
    assert (reply.additional_kwargs["audio"]["data"], decision_of(reply)["text"]) == ("Eliot",) * 2
    upstream.reply = guesses(spoken)
    reply = wrap(chat, guard).invoke(QUESTION)
    assert (decision_of(reply)["rule"], leaks(reply)) == ("unstable", [])


def test_speech_and_tokens_beside_an_unchecked_tool_call_are_dropped(wrap, chat, upstream, guard):
    reply = tool_call("search")
    reply.body["choices"][0]["message"] |= spoken(DRAFT).body["choices"][0]["message"]
    reply.body["choices"][0]["logprobs"] = {"content": [{"token": DRAFT, "logprob": -1.0}]}
    upstream.reply = lambda body: reply
    assert not leaks(wrap(chat.bind(logprobs=True), guard).invoke(QUESTION))


@pytest.mark.parametrize(
    "metadata",
    [
        {"finish_reason": "content_filter: PROHIBITED_CONTENT"},
        {"finish_reason": "PROHIBITED_CONTENT"},
        {"finish_reason": "RECITATION"},
        {"prompt_feedback": {"block_reason": "SAFETY"}},
    ],
)
def test_gemini_s_filters_are_refusals(metadata):
    assert read(AIMessage("", response_metadata=metadata)).refused
    assert not read(
        AIMessage("", response_metadata={"prompt_feedback": {"block_reason": 0}})
    ).refused


class Thinker(GenericFakeChatModel):
    """Fails, as providers do, unless its reasoning comes back with a tool's result."""

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        thinking = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
        reply = AIMessage(
            [thinking],
            additional_kwargs={"reasoning_content": "Hm."},
            tool_calls=[{"name": "search", "args": {}, "id": "1"}],
        )
        if isinstance(messages[-1], ToolMessage):
            assert messages[-2].content == reply.content
            assert messages[-2].additional_kwargs == reply.additional_kwargs
            reply = AIMessage("Eliot")
        return ChatResult(generations=[ChatGeneration(message=reply)])


@pytest.mark.parametrize("build", AGENTS)
def test_reasoning_goes_back_in_a_tool_loop(build, guard):
    agent = AGENTS[build](Thinker(messages=iter([])), guard, tools=[search])
    reply = answering(agent).invoke(QUESTION)
    assert (reply.text, decision_of(reply)["probes_used"]) == ("Eliot", 4)


@pytest.mark.parametrize("build", AGENTS)
@pytest.mark.parametrize("tools", [[], [search]], ids=["alone", "among tools"])
def test_agent_s_answer_tool_is_checked(build, tools, chat, upstream, guard):
    agent = AGENTS[build](chat, guard, tools=tools, response_format=ToolStrategy(Author))
    upstream.reply = guesses(as_tool_call)
    with pytest.raises(AnswerWithheld):
        agent.invoke({"messages": [QUESTION]})


async def test_summary_is_not_replaced_by_an_abstention(chat, upstream, guard, call):
    summaries = cycle(GUESSES)
    upstream.reply = lambda body: next(summaries) if "order 7" in asked(body) else "Eliot"
    safe = GuardedChatModel(model=chat, guard=guard)
    summarizing = SummarizationMiddleware(safe, trigger=("messages", 3), keep=("messages", 1))
    history = ["I placed order 7.", AIMessage("Noted."), QUESTION]
    result = await call(create_agent(safe, middleware=[summarizing]), {"messages": history})
    summary, _, answer = result["messages"]
    assert summary.text.endswith(GUESSES[0])
    assert (answer.text, decision_of(answer)["checked"]) == ("Eliot", True)
