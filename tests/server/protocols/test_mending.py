"""Mended answers, citations and checked tool calls, in each protocol."""

import logging
import re

import pytest

from tests.server.running import CALL, SECRET, UNSURE, events_of
from tests.server.shop import (
    ASKED,
    KEPT,
    MADE_UP,
    MENDED,
    ORDER,
    PASSAGE,
    REASON,
    judging,
    rag,
    script,
)
from tests.upstream import completion, failure, prompt_of

SCHEMA = {"type": "object"}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}],
    "respond": [{"type": "function", "name": "refund", "parameters": SCHEMA}],
    "message": [{"name": "refund", "input_schema": SCHEMA}],
}


@pytest.fixture(params=[f"{route}{way}" for route in TOOLS for way in ("", " stream")])
def send(request):
    route, _, stream = request.param.partition(" ")

    def send(gateway, question, with_tools=False, **fields):
        fields["input" if route == "respond" else "messages"] = [
            {"role": "user", "content": question}
        ]
        tools = {"tools": TOOLS[route]} if with_tools else {}
        return getattr(gateway, route)(stream=bool(stream), **tools, **fields)

    return send


@pytest.fixture
def shown(caplog):
    """Gives all that a client or an operator can see of a request, short of the audit log."""
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "guardrail")

    def shown(gateway, reply):
        outcome = gateway.http.get(f"/v1/decisions/{reply.headers['x-guardrail-decision']}")
        seen = (reply, outcome, gateway.http.get("/metrics"))
        return caplog.text + "".join(f"{each.headers.raw} {each.text}" for each in seen)

    return shown


def decision_of(reply):
    bodies = events_of(reply.text) or [reply.json()]
    return next(filter(None, (each.get("response", each).get("guardrail") for each in bodies)))


@pytest.mark.parametrize("stream", ["whole", "sentences"])
def test_mended_answer_is_cited_and_what_it_replaced_is_nowhere(
    serve, upstream, send, shown, stream
):
    script(upstream, f"{KEPT} {MADE_UP}")
    gateway = serve(rag(upstream, stream=stream))
    reply = send(gateway, ASKED, guardrail={"context": ["We sell kettles.", PASSAGE]})
    decision = decision_of(reply)
    assert (decision["action"], decision["text"]) == ("revise", f"{KEPT} {MENDED}")
    assert [
        (decision["text"][c["start"] : c["end"]], PASSAGE[c["source_start"] : c["source_end"]])
        for c in decision["citations"]
        if c["passage"] == 1
    ] == [(KEPT, KEPT), (MENDED, MENDED)]
    assert not re.search(f"12 euros|{REASON}", shown(gateway, reply))
    [(start, end)] = decision["replaced"]
    assert gateway.metric('guardrail_decisions_total{action="revise"') == 1
    assert gateway.metric("guardrail_replaced_characters_total") == end - start
    if stream == "whole":
        assert reply.headers["x-guardrail-action"] == "revise"
        assert reply.headers["x-guardrail-replaced"] == str(end - start)


@pytest.mark.parametrize("second_check", ["doubts", "fails"])
def test_replacement_that_does_not_pass_is_nowhere(serve, upstream, send, shown, second_check):
    def judge(body):
        if second_check == "fails" and SECRET in str(body):
            return failure(400, str(body))
        return judging(prompt_of(body), f"Postage is paid by {SECRET}.")

    upstream.reply, upstream.judge = lambda body: f"{KEPT} {MADE_UP}", judge
    gateway = serve(rag(upstream, on_error="allow"))
    reply = send(gateway, ASKED, guardrail={"context": PASSAGE})
    assert decision_of(reply)["text"] == UNSURE
    assert not re.search(f"12 euros|{REASON}|{SECRET}", shown(gateway, reply))


def test_citations_count_messages_as_the_clients_protocol_does(serve, upstream):
    script(upstream, f"{KEPT} {MENDED}")
    gateway, asked = serve(rag(upstream)), {"role": "user", "content": ASKED}

    def places(reply):
        return [(c["message"], c.get("block")) for c in decision_of(reply)["citations"]]

    called = {"role": "assistant", "tool_calls": [CALL]}
    result = {"role": "tool", "tool_call_id": "c1", "content": MENDED}
    turns = [{"role": "system", "content": KEPT}, asked, called, result]
    assert places(gateway.chat(messages=turns)) == [(0, None), (3, None)]
    calls = [{"type": "function_call", "call_id": id, **CALL["function"]} for id in "ab"]
    outputs = {"a": "Nothing.", "b": MENDED}.items()
    results = [{"type": "function_call_output", "call_id": id, "output": o} for id, o in outputs]
    reply = gateway.respond(instructions=KEPT, input=[asked, *calls, *results])
    assert places(reply) == [(None, None), (4, None)]
    uses = [{"type": "tool_use", "id": id, "name": "look", "input": {}} for id in "ab"]
    results = [{"type": "tool_result", "tool_use_id": id, "content": o} for id, o in outputs]
    turns = [asked, {"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    assert places(gateway.message(system=KEPT, messages=turns)) == [(None, None), (2, 1)]


def test_only_the_second_turn_of_parallel_calls_is_released(serve, upstream, send, shown):
    script(upstream, [84.9, 849.25], [84.9, 0.5])
    gateway = serve(rag(upstream))
    reply = send(gateway, ORDER, with_tools=True)
    assert [call["id"] for call in decision_of(reply)["tool_calls"]] == ["call_2", "call_3"]
    assert reply.text.count("call_2") > 1 and reply.text.count("call_3") > 1
    assert not re.search(rf"849\.25|call_[01]\b|{REASON}", shown(gateway, reply))
    assert reply.headers["x-guardrail-retried"] == "true"
    assert gateway.metric('guardrail_retried_tool_calls_total{action="allow"') == 1
    assert gateway.metric("guardrail_upstream_calls_total") == len(upstream.requests) == 4


@pytest.mark.parametrize("stream", ["whole", "sentences"])
def test_no_call_is_released_while_one_is_in_doubt(serve, upstream, send, shown, stream):
    script(upstream, [84.9, 849.25])
    gateway = serve(rag(upstream, stream=stream))
    reply = send(gateway, ORDER, with_tools=True)
    assert decision_of(reply)["text"] == UNSURE
    assert not re.search(rf"amount|849\.25|call_\d|{REASON}", shown(gateway, reply))
    assert gateway.metric('guardrail_retried_tool_calls_total{action="abstain"') == 1


@pytest.mark.parametrize("mode", ["shadow", "monitor"])
def test_call_is_never_sent_back_unless_the_policy_is_enforced(serve, upstream, mode):
    script(upstream, [849.25], [84.9])
    bot = rag(upstream, mode=mode)
    reply = serve(bot).chat(messages=[{"role": "user", "content": ORDER}], tools=TOOLS["chat"])
    assert "849.25" in reply.text and "x-guardrail-retried" not in reply.headers
    assert bot.flush(60) and len(upstream.requests) == 2


@pytest.mark.parametrize("keys", [{"on_tool_call": "pass"}, {"unchecked_tools": ["wea*"]}], ids=str)
def test_sources_do_not_go_out_beside_an_unchecked_call(serve, upstream, send, keys):
    called = completion(SECRET, "tool_calls", tool_calls=[CALL])
    called.body |= {"citations": [SECRET], "search_results": [{"snippet": SECRET}]}
    upstream.reply = lambda body: called
    reply = send(serve(rag(upstream, **keys)), ORDER)
    assert "weather" in reply.text and SECRET not in reply.text
