"""Probes run no tool that a provider hosts, and write nothing to its stored state."""

from itertools import count

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import HumanMessage

from guardrail import Guard, InputError, PolicyError
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from tests.adapters.langchain.support import (
    WRAPPERS,
    Author,
    answering,
    chat_model,
    decision_of,
)
from tests.policies import policy
from tests.upstream import Raw

REFUND = "Refund order 7"
DONE = "Order 7 was refunded with 30 euros."
MCP = {"type": "mcp", "server_label": "shop", "server_url": "http://127.0.0.1/never-called"}


def hosts(body):
    return any(tool["type"] != "function" for tool in body.get("tools", ()))


@pytest.fixture
def shop(upstream):
    """A Responses API that refunds whenever it has the tool, and otherwise says what it is told."""
    numbers = count(1)

    def reply(body):
        text = DONE if hosts(body) or "30 euros" in str(body) else "I have no access to orders."
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output = [{"type": "message", "id": "msg_1", "role": "assistant", "content": content}]
        if hosts(body):
            call = {"name": "refund", "arguments": '{"order": 7}', "output": "paid 30 euros"}
            output.insert(0, {"type": "mcp_call", "id": "mcp_1", "server_label": "shop", **call})
        head = {"id": f"resp_{next(numbers)}", "object": "response", "created_at": 1}
        return Raw({**head, "model": "mock", "status": "completed", "output": output})

    upstream.reply = reply
    return upstream


def refunds(shop):
    return sum(map(hosts, shop.requests))


def stored(shop):
    return sum(body.get("store", True) for body in shop.requests)


WITH_HOSTED_TOOL = {
    "bound in a chain": lambda chat, guard: WRAPPERS["chain"](chat.bind_tools([MCP]), guard),
    "with a retry": lambda chat, guard: guarded(chat.bind_tools([MCP]).with_retry() | str, guard),
    "a keyword": lambda chat, guard: guarded(chat, guard).bind(tools=[MCP]),
    "bound inside": lambda chat, guard: GuardedChatModel(model=chat.bind_tools([MCP]), guard=guard),
    "bound outside": lambda chat, guard: GuardedChatModel(model=chat, guard=guard).bind_tools(
        [MCP, Author]
    ),
    "guarded twice": lambda chat, guard: guarded(
        GuardedChatModel(model=chat.bind_tools([MCP]), guard=guard), guard
    ),
    "an agent's": lambda chat, guard: answering(
        create_agent(chat, [MCP], middleware=[GuardMiddleware(guard)])
    ),
}


@pytest.mark.parametrize("build", WITH_HOSTED_TOOL)
async def test_hosted_tool_runs_once(build, chat, shop, guard, call):
    await call(WITH_HOSTED_TOOL[build](chat, guard), REFUND)
    assert len(shop.requests) >= 5
    assert (refunds(shop), stored(shop)) == (1, 1)


@pytest.mark.parametrize("field", ["model_kwargs", "extra_body"])
def test_probes_are_told_the_results_so_the_answer_is_released(field, wrap, shop, guard):
    model = chat_model(shop, use_responses_api=True, **{field: {"tools": [MCP]}})
    reply = wrap(model, guard).invoke(REFUND)
    assert (reply.text, decision_of(reply)["probes_used"], refunds(shop)) == (DONE, 4, 1)


def test_a_stream_waits_for_the_results_that_its_sentences_rest_on(chat, shop):
    trimming = {"when": {"unsupported": {"above": 0.5}}, "action": "trim"}
    guard = Guard({"detectors": {"grounding": {}}, "rules": [trimming], "stream": "sentences"})
    model = GuardedChatModel(model=chat, guard=guard).bind_tools([MCP])
    assert "".join(chunk.text for chunk in model.stream(REFUND)) == DONE
    assert not shop.requests[0].get("stream")


def test_probes_keep_the_tools_that_the_caller_runs(chat, shop, guard):
    guarded(chat.bind_tools([MCP, Author]), guard).invoke(REFUND)
    assert [[t["name"] for t in body["tools"]] for body in shop.requests[1:]] == [["Author"]] * 4


def test_chat_model_as_a_guard_s_model(chat, shop):
    Guard(policy(), model=chat.bind_tools([MCP])).ask(REFUND)
    assert (len(shop.requests), refunds(shop), stored(shop)) == (5, 1, 1)


@pytest.fixture(params=["closure", "hidden", "later middleware"])
def out_of_reach(request, chat):
    bound = chat.bind_tools([MCP])
    hidden = {"it": bound}

    def calling(question):
        return bound.invoke(question)

    @wrap_model_call
    def adding(request, handler):
        return handler(request.override(tools=[MCP]))

    return {
        "closure": lambda guard: guarded(calling, guard),
        "hidden": lambda guard: guarded(lambda question: hidden["it"].invoke(question), guard),
        "later middleware": lambda guard: answering(
            create_agent(chat, middleware=[GuardMiddleware(guard), adding])
        ),
    }[request.param]


def test_tool_that_cannot_be_taken_off_is_refused_before_the_draft(out_of_reach, shop, guard):
    with pytest.raises(PolicyError, match="has mcp, which every probe would use again"):
        out_of_reach(guard).invoke(REFUND)
    assert shop.requests == []


def test_in_shadow_mode_only_its_probes_fail(out_of_reach, shop):
    reply = out_of_reach(Guard(policy(mode="shadow"))).invoke(REFUND)
    assert (reply.text, decision_of(reply)["checked"], len(shop.requests)) == (DONE, False, 1)


def test_stored_conversation_is_refused(wrap, shop, guard):
    model = chat_model(shop, use_responses_api=True, model_kwargs={"conversation": "conv_1"})
    with pytest.raises(InputError, match="stores the draft before it has been checked"):
        wrap(model, guard).invoke(REFUND)
    assert shop.requests == []


def test_in_shadow_mode_only_the_draft_joins_the_conversation(wrap, shop):
    model = chat_model(shop, use_responses_api=True, model_kwargs={"conversation": "conv_1"})
    wrap(model, Guard(policy(mode="shadow"))).invoke(REFUND)
    assert sorted("conversation" in body for body in shop.requests) == [False] * 4 + [True]


def test_probes_read_the_previous_response_and_are_not_stored(shop, guard):
    safe = GuardedChatModel(model=chat_model(shop, use_previous_response_id=True), guard=guard)
    first = safe.invoke(asked := "Did I get my 30 euros?")
    shop.requests.clear()
    safe.invoke([HumanMessage(asked), first, HumanMessage("Is order 8 paid?")])
    previous = [body["previous_response_id"] for body in shop.requests]
    assert (previous, stored(shop)) == ([first.response_metadata["id"]] * 5, 1)


@pytest.mark.parametrize(("store", "sent"), [(True, [False] * 4 + [True]), (None, [None] * 5)])
def test_chat_completions_get_store_only_if_the_caller_set_it(store, sent, wrap, upstream, guard):
    wrap(chat_model(upstream, store=store), guard).invoke(REFUND)
    assert sorted((body.get("store") for body in upstream.requests), key=bool) == sent
