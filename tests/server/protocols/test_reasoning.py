"""Tool loops over upstreams that want their reasoning back."""

import pytest

from guardrail import Answer, Request
from guardrail.server.reasoning import ReasoningMemory
from tests.server.running import CALL, QUESTION, SECRET, TOOLS, guard, unstable
from tests.server.shop import KEPT, MADE_UP, PASSAGE, rag, script
from tests.upstream import Raw, completion

SIGNED = {**CALL, "extra_content": {"signature": "abc"}}
THOUGHT = completion(None, "tool_calls", tool_calls=[SIGNED], reasoning_content=SECRET)
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "Sunny"}
ITEMS = [{"type": "function_call_output", "call_id": "c1", "output": "Sunny"}]


def thinking(body):
    return "Paris" if body["messages"][-1] == RESULT else THOUGHT


def test_reasoning_goes_back_to_the_upstream_and_never_to_the_caller(serve, upstream):
    upstream.reply = thinking
    gateway = serve(guard(upstream))
    first = gateway.respond()
    second = gateway.respond(input=[*QUESTION, *first.json()["output"], *ITEMS])
    third = gateway.chat(messages=[*QUESTION, CALLED, RESULT])
    assert SECRET not in first.text + second.text + third.text
    turns = [body["messages"][1] for body in upstream.requests if len(body["messages"]) > 1]
    assert turns == [CALLED | {"tool_calls": [SIGNED], "reasoning_content": SECRET}] * 6


@pytest.mark.parametrize("stream", ["whole", "sentences"])
def test_reasoning_goes_back_though_the_words_beside_the_call_were_cut(serve, upstream, stream):
    called = {"tool_calls": [SIGNED], "reasoning_content": SECRET}
    script(upstream, kind="side")
    upstream.reply = lambda body: completion(f"{KEPT} {MADE_UP}", **called)
    gateway, turns = serve(rag(upstream, stream=stream)), [{"role": "user", "content": PASSAGE}]
    reply = gateway.chat(messages=turns, tools=TOOLS, stream=True).text
    assert "weather" in reply and MADE_UP not in reply and SECRET not in reply
    upstream.requests.clear()
    gateway.chat(messages=[*turns, CALLED | {"content": KEPT}, RESULT], tools=TOOLS)
    assert upstream.requests[0]["messages"][1] == CALLED | {"content": KEPT, **called}


def test_another_conversation_with_the_same_call_id_does_not_get_it(serve, upstream):
    upstream.reply = thinking
    gateway = serve(guard(upstream))
    gateway.chat(tools=TOOLS)
    gateway.chat(messages=[{"role": "user", "content": "Is it warm?"}, CALLED, RESULT])
    gateway.chat(messages=[*QUESTION, CALLED, RESULT], user="someone else")
    assert SECRET not in str(upstream.requests)


def test_reasoning_that_a_caller_was_shown_comes_back_through_any_replica(serve, upstream):
    upstream.reply = thinking
    output = serve(guard(upstream, mode="shadow")).respond().json()["output"]
    serve(guard(upstream, mode="shadow")).respond(input=[*QUESTION, *output, *ITEMS])
    assert upstream.requests[-1]["messages"][1]["reasoning_content"] == SECRET


def test_policy_can_pass_the_reasoning_of_a_released_answer_on(serve, upstream):
    gateway = serve(guard(upstream, reasoning="pass"))
    for stream in (False, True):
        upstream.reply = lambda body: completion("Paris", reasoning_content=SECRET)
        assert SECRET in gateway.chat(stream=stream).text
        assert SECRET in gateway.respond(stream=stream).text
    upstream.reply = unstable(completion("Lyon", reasoning_content=SECRET))
    assert SECRET not in gateway.chat().text + gateway.respond().text


def test_loop_over_the_responses_api_gets_its_reasoning_item_back(serve, upstream):
    item = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SECRET}
    call = {"type": "function_call", "call_id": "c1", **CALL["function"]}
    upstream.reply = lambda body: Raw({"output": [item, call]})
    upstream.model["options"] = {"api": "responses"}
    gateway = serve(guard(upstream))
    message = gateway.chat(tools=TOOLS).json()["choices"][0]["message"]
    assert message["tool_calls"] == [CALL] and SECRET not in str(message)
    gateway.chat(messages=[*QUESTION, message, RESULT], tools=TOOLS)
    assert upstream.requests[-1]["input"] == [*QUESTION, item, call, *ITEMS]


def test_oldest_reasoning_is_forgotten_first():
    memory, answer = ReasoningMemory(most_bytes=150), Answer("", native=THOUGHT.body)
    for scope in "abc":
        memory.keep(scope, Request.of(QUESTION), answer)
    later = Request.of([*QUESTION, CALLED, RESULT])
    assert [SECRET in str(memory.restore(s, later).messages) for s in "abc"] == [False, True, True]
