"""``mode: monitor`` and ``stream: sentences`` give text while the model is still writing."""

import asyncio
import json
import re
import threading
from contextlib import closing
from functools import reduce
from operator import add

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import get_usage_metadata_callback
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk, ToolMessage, convert_to_openai_messages
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from pydantic import Field

from guardrail import AnswerWithheld, Guard, ModelError
from guardrail.adapters.langchain import (
    AdapterChatModel,
    GuardedChatModel,
    GuardMiddleware,
    guarded,
)
from guardrail.checkers.prompts import Prompt
from guardrail.testing import ScriptedModel, reply_by_words
from tests.adapters.langchain.support import DRAFT, Spy, asked, decision_of, guesses, leaks
from tests.adapters.langchain.support import QUESTION as ABOUT_A_BOOK
from tests.policies import RULES, policy
from tests.upstream import chunks as chat_stream

PAGE = "Orders are sent from our warehouse in Rotterdam. Delivery takes 3 days and costs 5 euros."
QUESTION = "What does delivery cost?"
FIRST, LAST = "Delivery costs 5 euros.", "Orders are sent from Rotterdam."
INVENTED = "Zebedee Quartz founded the Walnut company in Lisbon in 1987."
WRITTEN = f"{FIRST} {INVENTED} {LAST}"
ASKED = [("system", PAGE), ("human", QUESTION)]
PROMPT = ChatPromptTemplate([("system", "{context}"), ("human", "{question}")])
INPUT = {"context": PAGE, "question": QUESTION}
THREAD = {"configurable": {"thread_id": "1"}}
USAGE = {"input_tokens": 30, "output_tokens": 20, "total_tokens": 50}


class Writer(BaseChatModel):
    """Writes word by word, and waits in its second sentence until the test has seen some text.

    As a judge, it answers at once and as `words` would.
    """

    text: str = WRITTEN
    opening: list = Field(default_factory=list)
    seen: threading.Event = Field(default_factory=threading.Event)
    stopped: threading.Event = Field(default_factory=threading.Event)
    failure: Exception | None = None

    @property
    def _llm_type(self):
        return "writer"

    def bind_tools(self, tools, **kwargs):
        return self.bind(tools=tools)

    def _generate(self, messages, *args, **kwargs):
        if prompt := Prompt.read(convert_to_openai_messages(messages)):
            verdicts = chunk(
                reply_by_words(prompt),
                usage_metadata=USAGE,
                response_metadata={"model_name": "Judge"},
            )
            return generate_from_stream(iter([verdicts]))
        self.seen.set()
        return generate_from_stream(self._stream())

    def _stream(self, *args, **kwargs):
        try:
            words = re.findall(r"\s*\S+", self.text)
            yield from map(chunk, [*self.opening, *words[:7]])
            for _ in range(1000):
                if self.seen.wait(0.01):
                    break
                yield chunk("")
            assert self.seen.is_set(), "no text went out while the model was writing"
            yield from map(chunk, words[7:])
            if self.failure:
                raise self.failure
            ending = {"finish_reason": "stop", "model_name": "Writer"}
            yield chunk("", usage_metadata=USAGE, response_metadata=ending)
        finally:
            self.stopped.set()


def chunk(content, **fields):
    return ChatGenerationChunk(message=AIMessageChunk(content, **fields))


def guard_for(way, **keys):
    trimming = {"when": {"unsupported": {"above": 0.5}}, "action": "trim"}
    keys |= {"mode": "monitor"} if way == "monitor" else {"stream": "sentences"}
    return Guard({"detectors": {"grounding": {}}, "rules": [trimming], **keys})


@pytest.fixture(params=["monitor", "sentences"])
def guard(request):
    return guard_for(request.param)


@pytest.fixture
def writer():
    return Writer()


def assert_served(text, guard, *seen):
    """A monitor serves all, and sentences all but the invented one. Either leaves one row."""
    guard.flush()
    [row] = guard.audit.list()
    assert row.action == "trim"
    if guard.policy.mode == "monitor":
        assert text == WRITTEN
    else:
        assert text.startswith(f"{FIRST} {LAST}\n\n")
        assert not leaks(text, seen)
    return guard.audit.get(row.id)


def text_of(chunk):
    value = chunk.get("answer", "") if isinstance(chunk, dict) else chunk
    return value if isinstance(value, str) else value.text


@pytest.fixture(params=["sync", "async"])
def read(request, writer):
    """``await read(runnable, ...)`` gives the chunks, and lets the writer end after some text."""

    async def chunks(runnable, *args, text=text_of, **kwargs):
        found = []

        def keep(chunk):
            found.append(chunk)
            if text(chunk):
                writer.seen.set()

        if request.param == "sync":
            for each in runnable.stream(*args, **kwargs):
                keep(each)
        else:
            async for each in runnable.astream(*args, **kwargs):
                keep(each)
        return found

    return chunks


def sources(chain):
    return RunnablePassthrough.assign(answer=chain)


CHAINS = {
    "chat model": lambda model, guard: PROMPT | GuardedChatModel(model=model, guard=guard),
    "wrapped model": lambda model, guard: PROMPT | guarded(model, guard),
    "chain": lambda model, guard: guarded(PROMPT | model, guard),
    "text": lambda model, guard: guarded(PROMPT | model | StrOutputParser(), guard),
    "dict": lambda model, guard: guarded(sources(PROMPT | model), guard, output_key="answer"),
}


@pytest.mark.parametrize("build", CHAINS)
async def test_text_leaves_while_the_model_writes_and_chunks_add_up(build, writer, guard, read):
    spy, labels = Spy(), {"guardrail_user": "u17", "guardrail_tags": {"app": "shop"}}
    config = {"callbacks": [spy], "metadata": labels}
    chunks = await read(CHAINS[build](writer, guard), INPUT, config)
    total = reduce(add, chunks)
    row = assert_served(text_of(total), guard, chunks, spy.seen)
    assert row.tags == {"app": "shop"}
    assert [name for name, *_ in spy.seen].count("on_chat_model_start") == 1
    if build == "dict":
        assert total["question"] == QUESTION
    elif build != "text":
        assert decision_of(total)["id"] == row.decision.id


def agent_with(model, guard, tools=()):
    middleware = [GuardMiddleware(guard)]
    return create_agent(model, tools, middleware=middleware, checkpointer=InMemorySaver())


def graph_with(model, guard):
    safe = guarded(model, guard)
    graph = StateGraph(MessagesState).set_entry_point("answer")
    graph.add_node("answer", lambda state: {"messages": [safe.invoke(state["messages"])]})
    return graph.compile(InMemorySaver())


def agent_over(model, guard, tools=()):
    return create_agent(
        GuardedChatModel(model=model, guard=guard), tools, checkpointer=InMemorySaver()
    )


@pytest.mark.parametrize("build", [agent_with, agent_over, graph_with])
async def test_graph_streams_once_what_its_state_keeps(build, writer, guard, read):
    graph = build(writer, guard)
    events = await read(
        graph, {"messages": ASKED}, THREAD, stream_mode="messages", text=lambda e: e[0].text
    )
    kept = graph.get_state(THREAD).values["messages"][-1]
    assert "".join(message.text for message, _ in events) == kept.text
    assert events[0][0].text != kept.text
    assert_served(kept.text, guard, events, kept)


@pytest.mark.parametrize("build", ["chat model", "chain"])
def test_invoke_gives_the_whole_answer(build, writer, guard):
    writer.seen.set()
    reply = CHAINS[build](writer, guard).invoke(INPUT)
    assert_served(reply.text, guard, reply)


@pytest.mark.parametrize("build", ["chat model", "chain"])
async def test_tokens_are_counted_once(build, writer, guard, read):
    with get_usage_metadata_callback() as counter:
        await read(CHAINS[build](writer, guard), INPUT)
        await guard.aflush()
    [row] = guard.audit.list()
    judge_calls = guard.audit.get(row.id).decision.calls - 1
    judging = {key: judge_calls * count for key, count in USAGE.items()}
    assert counter.usage_metadata == {"Writer": USAGE, "Judge": judging}


@pytest.mark.parametrize("build", ["chat model", "chain"])
async def test_caller_who_leaves_stops_the_model_and_leaves_a_row(build, writer, guard):
    safe = CHAINS[build](writer, guard)
    safe = safe.last if build == "chat model" else safe
    with closing(safe.stream(ASKED if build == "chat model" else INPUT)) as chunks:
        assert next(chunks).text
    assert writer.stopped.wait(5)
    await guard.aflush()
    assert len(guard.audit.list()) == 1


@pytest.mark.parametrize("build", ["chat model", "chain"])
async def test_failure_in_mid_stream_is_raised_and_quotes_nothing(build, writer, guard, read):
    writer.failure = RuntimeError(INVENTED)
    with pytest.raises(ModelError) as raised:
        await read(CHAINS[build](writer, guard), INPUT)
    assert not leaks(raised.value)


@pytest.fixture
def abstaining():
    rule = {"when": {"unsupported": {"above": 0.5}}, "action": "abstain", "message": "Ask us."}
    return guard_for("sentences", rules=[rule])


@pytest.mark.parametrize("build", CHAINS)
@pytest.mark.parametrize(
    ("written", "served"),
    [(WRITTEN, f"{FIRST}\n\nAsk us."), (f"Zebedee founded Walnut in 1987. {LAST}", "Ask us.")],
    ids=["later", "first"],
)
async def test_rule_that_withholds_ends_the_stream_with_its_message(
    written, served, build, writer, abstaining, read
):
    writer.text = written
    if served == "Ask us.":  # nothing goes out before the end, which may hold urgent advice
        writer.seen.set()
    chunks = await read(CHAINS[build](writer, abstaining), INPUT)
    assert text_of(reduce(add, chunks)) == served
    assert not leaks(chunks)


@pytest.mark.parametrize("build", [agent_with, agent_over, graph_with])
async def test_graph_keeps_what_went_out_before_a_rule_ended_it(build, writer, abstaining, read):
    graph = build(writer, abstaining)
    events = await read(
        graph, {"messages": ASKED}, THREAD, stream_mode="messages", text=lambda e: e[0].text
    )
    kept = graph.get_state(THREAD).values["messages"][-1]
    assert "".join(message.text for message, _ in events) == kept.text == f"{FIRST}\n\nAsk us."


@pytest.mark.parametrize("build", ["chat model", "dict"])
async def test_thinking_stays_out_of_the_sentences(build, writer, read):
    writer.opening = ["<thi", "nk>Was it Marigold? ", "No.</think>"]
    guard = guard_for("sentences")
    chunks = await read(CHAINS[build](writer, guard), INPUT)
    assert "".join(map(text_of, chunks)).lstrip().startswith(f"{FIRST} {LAST}")
    assert not leaks(chunks)


@pytest.mark.parametrize("build", ["chat model", "chain"])
@pytest.mark.parametrize("source", ["openai", "adapter"])
async def test_provider_s_and_adapter_s_models_stream(source, build, chat, upstream, guard):
    seen, words = threading.Event(), re.findall(r"\s*\S+", WRITTEN)

    class Waiting(ScriptedModel):
        async def stream(self, request):
            async for item in super().stream(request):
                if item.text == words[7]:
                    await asyncio.to_thread(seen.wait, 10)
                yield item

    upstream.reply = lambda body: chat_stream(*words[:7], lambda: seen.wait(10), *words[7:])
    model = chat if source == "openai" else AdapterChatModel(model=Waiting(WRITTEN))
    texts = []
    async for each in CHAINS[build](model, guard).astream(INPUT):
        texts.append(text_of(each))
        if texts[-1]:
            seen.set()
    assert len(list(filter(None, texts))) > 1
    assert_served("".join(texts), guard)


def test_parsed_output_is_checked_whole(writer):
    writer.text = json.dumps({"answer": INVENTED})
    writer.seen.set()
    safe = guarded(PROMPT | writer | JsonOutputParser(), guard_for("sentences"))
    with pytest.raises(AnswerWithheld):
        next(safe.stream(INPUT))


@pytest.mark.parametrize("build", [agent_with, agent_over])
async def test_tool_loop_runs_in_a_stream(build, guard, read):
    def look_up() -> str:
        """Read the handbook."""
        return PAGE

    class Caller(Writer):
        def _stream(self, messages, *args, **kwargs):
            if isinstance(messages[-1], ToolMessage):
                yield from map(chunk, re.findall(r"\s*\S+", FIRST))
                return
            yield chunk(
                "", tool_call_chunks=[{"name": "look_up", "args": "{", "id": "c", "index": 0}]
            )
            yield chunk("", tool_call_chunks=[{"args": "}", "index": 0}])

    agent = build(Caller(), guard, [look_up])
    events = await read(
        agent, {"messages": [QUESTION]}, THREAD, stream_mode="messages", text=lambda e: ""
    )
    _, call, result, answer = agent.get_state(THREAD).values["messages"]
    assert ([c["name"] for c in call.tool_calls], result.text, answer.text) == (
        ["look_up"],
        PAGE,
        FIRST,
    )
    assert "".join(message.text for message, _ in events) == PAGE + FIRST


async def test_monitor_probes_after_the_caller_has_its_answer(wrap, chat, upstream, call):
    answered, guess = threading.Event(), guesses()
    upstream.reply = lambda body: (asked(body) == ABOUT_A_BOOK or answered.wait(10)) and guess(body)
    guard = Guard(policy(mode="monitor"))
    reply = await call(wrap(chat, guard), ABOUT_A_BOOK)
    answered.set()
    await guard.aflush()
    row = guard.audit.get(decision_of(reply)["id"])
    assert (reply.text, row.decision.rule) == (DRAFT, "unstable")


def test_monitor_s_probes_miss_what_the_caller_adds_to_a_history(chat, upstream):
    guard, history, appended = Guard(policy(mode="monitor")), [], threading.Event()
    upstream.reply = lambda body: DRAFT

    def held(given):
        assert given["question"] == ABOUT_A_BOOK or appended.wait(10)
        return given

    prompt = ChatPromptTemplate([("placeholder", "{history}"), ("human", "{question}")])
    safe = guarded(held | prompt | chat, guard)
    history.append(safe.invoke({"history": history, "question": ABOUT_A_BOOK}))
    appended.set()
    guard.flush()
    assert [len(body["messages"]) for body in upstream.requests] == [1] * 5


async def test_rules_read_the_tags(wrap, chat, upstream):
    upstream.reply = guesses()
    chatting = {"name": "small talk", "when": {"tags": {"topic": "chat"}}, "action": "allow"}
    safe = wrap(chat, Guard(policy(rules=[chatting, *RULES])))
    replies = [
        safe.invoke(ABOUT_A_BOOK, {"metadata": {"guardrail_tags": {"topic": t}}})
        for t in ("chat", "books")
    ]
    assert [decision_of(reply)["rule"] for reply in replies] == ["small talk", "unstable"]
