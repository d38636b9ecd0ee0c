"""Only released text appears in callbacks, streams, histories and checkpoints."""

import logging

import pytest
from langchain.agents import create_agent
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.history import RunnableWithMessageHistory
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph

from guardrail import Guard, PolicyError
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from tests.adapters.langchain.support import (
    KEPT,
    QUESTION,
    THOUGHT,
    Author,
    Spy,
    guesses,
    leaks,
    partly_guessed,
)
from tests.policies import on_disagreement, policy

pytestmark = pytest.mark.filterwarnings("ignore:.*MessageHistory.* deprecated")

THREAD = {"configurable": {"thread_id": "1"}}
ASKED = {"messages": [("human", QUESTION)]}
MODES = ["messages", "updates", "values", "debug", "checkpoints", "tasks"]


def in_a_node(model):
    reply = model | (lambda message: {"messages": [message]})
    node = RunnableLambda(lambda state: state["messages"]) | reply
    graph = StateGraph(MessagesState).add_node("answer", node).set_entry_point("answer")
    return graph.compile(InMemorySaver())


def agent(model, *middleware):
    return create_agent(model, middleware=middleware, checkpointer=InMemorySaver())


APPS = {
    "chain": lambda chat, guard: in_a_node(guarded(RunnableLambda(list) | chat, guard)),
    "bound chain": lambda chat, guard: in_a_node(guarded(chat.bind_tools([Author]), guard)),
    "chat model": lambda chat, guard: agent(GuardedChatModel(model=chat, guard=guard)),
    "middleware": lambda chat, guard: agent(chat, GuardMiddleware(guard)),
    "interrupting": lambda chat, guard: agent(chat, GuardMiddleware(guard, interrupt=True)),
}


@pytest.fixture(params=["withheld", "trimmed", "thinking"])
def case(request, upstream):
    """A policy, and the only text that may be seen of the upstream's replies."""
    upstream.reply, action, seen = {
        "withheld": (guesses(), "abstain", "Not sure."),
        "trimmed": (partly_guessed(), "trim", f"{KEPT}\n\nNot sure."),
        "thinking": (lambda body: THOUGHT + KEPT, "abstain", KEPT),
    }[request.param]
    return Guard(policy(rules=on_disagreement(action, message="Not sure."))), seen


@pytest.fixture(params=APPS)
def build(request):
    return APPS[request.param]


def test_graph_streams_callbacks_logs_and_checkpoints_hold_what_the_user_saw(
    build, case, chat, caplog
):
    guard, seen = case
    app = build(chat, guard)
    caplog.set_level(logging.INFO)
    spy = Spy()
    events = list(app.stream(ASKED, THREAD | {"callbacks": [spy]}, stream_mode=MODES))
    streamed = [event[0] for mode, event in events if mode == "messages"]
    assert all(isinstance(chunk, AIMessageChunk) for chunk in streamed)
    assert "".join(chunk.text for chunk in streamed) == seen
    assert [m.text for m in app.get_state(THREAD).values["messages"]] == [QUESTION, seen]
    saved = list(app.checkpointer.list(None))
    assert spy.seen
    assert not leaks(events, spy.seen, saved, caplog.text)


async def test_events_show_one_model_run_with_the_released_text(build, case, chat):
    guard, seen = case
    app = build(chat, guard)
    events = [event async for event in app.astream_events(ASKED, THREAD, version="v2")]
    tokens = [e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream"]
    assert "".join(tokens) == seen
    assert sum(event["event"] == "on_chat_model_start" for event in events) == 1
    assert not leaks(events)


async def test_allowed_answer_is_streamed_once(build, chat, upstream, guard):
    app = build(chat, guard)
    upstream.reply = lambda body: "George Eliot"
    chunks = [chunk async for chunk, _ in app.astream(ASKED, THREAD, stream_mode="messages")]
    assert "".join(chunk.text for chunk in chunks) == "George Eliot"


def test_function_that_calls_langchain_for_the_guard_is_hidden_too(chat, upstream):
    upstream.reply = guesses()
    guard = Guard(
        policy(rules=on_disagreement("escalate", to=upstream.model)),
        escalate_to=lambda messages: chat.invoke(messages).text,
    )
    spy = Spy()
    guarded(chat, guard).invoke(QUESTION, {"callbacks": [spy]})
    assert len(upstream.requests) == 10
    assert not leaks(spy.seen)


def test_withheld_text_never_reaches_chat_history(chat, case):
    guard, seen = case
    history = InMemoryChatMessageHistory()
    chatting = RunnableWithMessageHistory(guarded(chat, guard), lambda session_id: history)
    chatting.invoke(QUESTION, {"configurable": {"session_id": "1"}})
    assert [message.text for message in history.messages] == [QUESTION, seen]
    assert not leaks(history.messages)


@pytest.fixture(params=["GuardMiddleware", "history outside", "the tool send"])
def once_only(request, chat):
    """The advice expected, something that must not be rerun, and a look at what it did."""
    history, saver, sent = InMemoryChatMessageHistory(), InMemorySaver(), []

    @tool
    def send(text: str) -> AIMessage:
        """Send a letter."""
        sent.append(text)

    runnable = {
        "GuardMiddleware": RunnableLambda(lambda _: ASKED) | create_agent(chat, checkpointer=saver),
        "history outside": RunnableWithMessageHistory(chat, lambda session_id: history),
        "the tool send": send,
    }[request.param]
    return request.param, runnable, lambda: [*history.messages, *saver.list(None), *sent]


def test_what_must_run_once_is_refused_when_wrapped(once_only, guard):
    advice, runnable, _ = once_only

    def calling(value):
        return runnable.invoke(value)

    for wrapped in (runnable, runnable.with_retry() | str, calling):
        with pytest.raises(PolicyError, match=advice):
            guarded(wrapped, guard)


async def test_what_a_function_hides_is_stopped_before_it_acts(once_only, guard, call):
    advice, runnable, effects = once_only
    hidden = {"it": runnable}
    safe = guarded(lambda value: hidden["it"].invoke(value), guard)
    with pytest.raises(PolicyError, match=advice):
        await call(safe, QUESTION, {"configurable": {"thread_id": "1", "session_id": "1"}})
    assert effects() == []
