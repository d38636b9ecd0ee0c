"""`/v1/messages`, through Anthropic's own client and LangChain's, with their default settings."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given
from hypothesis import strategies as st
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import tool
from pydantic import BaseModel, TypeAdapter

from guardrail import Guard, InputError, Policy
from guardrail.server.protocols.messages import AnthropicBody
from guardrail.testing import ScriptedModel
from tests.claude import Claude, error, text, thinking, tool_use
from tests.server.running import (
    CALL,
    PIXEL,
    QUESTION,
    SECRET,
    UNSURE,
    events_of,
    eventually,
    guard,
    unstable,
)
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
from tests.upstream import RESET, chunks, completion, failure

both_ways = pytest.mark.parametrize("stream", [False, True])
MARK = {"cache_control": {"type": "ephemeral"}}
TOOL = {"name": "refund", "input_schema": {"type": "object"}}
THINKING = {"type": "enabled", "budget_tokens": 2000}
DOCUMENT = {
    "type": "document",
    "source": {"type": "text", "media_type": "text/plain", "data": PASSAGE},
    "citations": {"enabled": True},
}
CITATION = {
    "type": "char_location",
    "cited_text": PASSAGE,
    "document_index": 0,
    "start_char_index": 0,
    "end_char_index": len(PASSAGE),
}
IMAGE = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": PIXEL.partition(",")[2]},
}


@pytest.fixture
def claude():
    with Claude() as server:
        server.judges = judging
        yield server


@pytest.fixture(params=["upstream", "claude"])
def either(request):
    return request.getfixturevalue(request.param)


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def ask(gateway, stream, **fields):
    messages = anthropic.Anthropic(base_url=gateway.url, api_key="any").messages
    fields = {"model": "bot", "max_tokens": 4000, "messages": QUESTION, **fields}
    if not stream:
        return messages.parse(**fields) if "output_format" in fields else messages.create(**fields)
    with messages.stream(**fields) as events:
        return events.get_final_message()


def said(reply):
    return "".join(block.text for block in reply.content if block.type == "text")


def refund(amount: float) -> str:
    """Refund the order."""
    return f"The refund of {amount} is done."


class Sdk:
    def __init__(self, gateway, stream):
        self.gateway, self.stream = gateway, stream

    def answer(self):
        return said(ask(self.gateway, self.stream, system=PASSAGE, messages=[user(text(ASKED))]))

    def tool_loop(self, **fields):
        turns, fields = [user(text(ORDER))], {"tools": [TOOL], **fields}
        while (reply := ask(self.gateway, self.stream, messages=turns, **fields)).stop_reason == (
            "tool_use"
        ):
            assert SECRET not in reply.to_json()
            call = reply.content[-1]
            result = {
                "type": "tool_result",
                "tool_use_id": call.id,
                "content": refund(**call.input),
            }
            turns += [{"role": "assistant", "content": reply.content}, user(result)]
        return said(reply)


class LangChain(Sdk):
    def answer(self):
        return self._run([SystemMessage(PASSAGE), HumanMessage(ASKED)]).text

    def tool_loop(self, **fields):
        turns = [HumanMessage(ORDER)]
        while (reply := self._run(turns, [refund], **fields)).tool_calls:
            turns += [reply, tool(refund).invoke(reply.tool_calls[0])]
        return reply.text

    def _run(self, turns, tools=(), **fields):
        model = ChatAnthropic(model="bot", base_url=self.gateway.url, api_key="any", **fields)
        model = model.bind_tools(tools) if tools else model
        if not self.stream:
            return model.invoke(turns)
        first, *rest = model.stream(turns)
        return sum(rest, first)


clients = pytest.mark.parametrize("client", [Sdk, LangChain])


@clients
@both_ways
def test_plain_mended_and_withheld_answers(serve, either, client, stream):
    application = client(serve(rag(either)), stream)
    for draft, served in [
        (KEPT, KEPT),
        (f"{KEPT} {MADE_UP}", f"{KEPT} {MENDED}"),
        (SECRET, UNSURE),
    ]:
        script(either, draft)
        assert application.answer() == served


@clients
@both_ways
def test_tool_loop_in_which_a_doubted_call_is_sent_back(serve, either, client, stream):
    script(either, [849], [84.9], refund(84.9))
    assert client(serve(rag(either)), stream).tool_loop() == refund(84.9)


@both_ways
@pytest.mark.parametrize("action", ["allow", "warn", "trim", "revise", "abstain", "escalate"])
def test_each_action_has_the_same_text_and_row_as_in_chat(serve, either, action, stream):
    script(either, f"{KEPT} {MADE_UP}", kind="side")
    rule = {"when": {"unsupported": {"above": 0.5}}, "action": action}
    bot = rag(either, rules=[rule], detectors={"grounding": {}})
    gateway, asked = serve(bot), [{"role": "user", "content": ASKED}]
    reply = ask(gateway, stream, system=PASSAGE, messages=asked)
    chat = gateway.chat(messages=[{"role": "system", "content": PASSAGE}, *asked]).json()
    assert said(reply) == chat["choices"][0]["message"]["content"]
    ours, chats = (bot.audit.get(each["id"]) for each in (reply.guardrail, chat["guardrail"]))
    assert (ours.draft, ours.question, ours.parts) == (chats.draft, chats.question, chats.parts)
    varying = {"id", "created_at", "timings"}
    assert ours.decision.model_dump(exclude=varying) == chats.decision.model_dump(exclude=varying)
    assert ours.decision.action == action


@both_ways
@pytest.mark.parametrize("stronger", ["upstream", "claude"])
def test_answer_is_escalated_to_the_other_provider(serve, upstream, claude, stronger, stream):
    weak, strong = (claude, upstream) if stronger == "upstream" else (upstream, claude)
    script(weak, SECRET)
    script(strong, KEPT)
    rule = {"when": {"unsupported": {"above": 0.5}}, "action": "escalate", "to": strong.model}
    gateway = serve(rag(weak, rules=[rule], detectors={"grounding": {}}))
    asked = [user(DOCUMENT | MARK, text(ASKED))]
    reply = ask(gateway, stream, messages=asked, thinking=THINKING, metadata={"user_id": "u1"})
    assert (said(reply), reply.model, claude.refusals) == (KEPT, strong.model["name"], [])
    assert SECRET not in reply.to_json() and "anthropic" not in str(upstream.requests)


@both_ways
def test_documents_are_sources_over_a_model_that_is_no_api(serve, stream):
    model = ScriptedModel(f"{KEPT} {MADE_UP}", replacements={MADE_UP: MENDED})
    gateway = serve(Guard(Policy.load("rag").replace(name="bot"), model=model))
    found = {"type": "search_result", "source": "a", "title": "A", "content": [text(PASSAGE)]}
    for block in (DOCUMENT | MARK, found):
        reply = ask(gateway, stream, messages=[user(block, text(ASKED))], thinking=THINKING)
        assert said(reply) == f"{KEPT} {MENDED}"


@clients
@pytest.mark.parametrize("way", ["whole", "sentences"])
@pytest.mark.parametrize("reasoning", ["withhold", "pass"])
def test_cited_words_before_a_retried_call_leave_the_thinking_valid(
    serve, claude, client, way, reasoning
):
    def turn(amount):
        words = [text(KEPT, citations=[CITATION]), text(f" {MENDED} " * 20)]
        return [thinking("Hm."), *words, tool_use("refund", f"toolu_{amount:.0f}", amount=amount)]

    replies = iter([turn(849), turn(84.9), [thinking("Done."), text(refund(84.9))]])
    claude.says = lambda body: next(replies)
    gateway = serve(rag(claude, reasoning=reasoning, stream=way))
    assert client(gateway, True).tool_loop(thinking=THINKING) == refund(84.9)
    last = [body for body in claude.requests if "thinking" in body][-1]
    assert claude.refusals == [] and "refund of 84.9" in str(last["messages"][-1])
    thought, cited, *_ = last["messages"][-2]["content"]
    assert (thought["type"], cited["citations"][0]["cited_text"]) == ("thinking", PASSAGE)


@both_ways
@pytest.mark.parametrize("amounts", [[84.9], [849, 84.9]], ids=["at once", "retried"])
@pytest.mark.parametrize("reasoning", ["withhold", "pass"])
def test_signatures_survive_a_tool_loop(serve, claude, stream, amounts, reasoning):
    thought = thinking(SECRET if reasoning == "withhold" else "Let me see.")
    calls = [[thought, tool_use("refund", f"toolu_{n}", amount=a)] for n, a in enumerate(amounts)]
    replies = iter([*calls, [thought, text(refund(84.9))]])
    claude.says = lambda body: next(replies)
    application = Sdk(serve(rag(claude, reasoning=reasoning)), stream)
    assert application.tool_loop(thinking=THINKING, system=[text(PASSAGE, **MARK)]) == refund(84.9)
    last = [body for body in claude.requests if "thinking" in body][-1]
    thoughts = [turn["content"][0]["type"] for turn in last["messages"][1::2]]
    assert (thoughts, claude.refusals) == (["thinking"] * len(amounts), [])
    assert last["system"] == [text(PASSAGE, **MARK)]


def test_retried_call_without_thinking_of_its_own_keeps_the_first(serve, claude):
    first = [thinking(SECRET), tool_use("refund", amount=849)]
    replies = iter([first, [tool_use("refund", "toolu_2", amount=84.9)], refund(84.9)])
    claude.says = lambda body: next(replies)
    gateway = serve(rag(claude))
    assert Sdk(gateway, False).tool_loop(thinking=THINKING) == refund(84.9)
    assert claude.refusals == [] and SECRET in str(claude.requests[-2])
    claude.says = lambda body: KEPT
    called = {"role": "assistant", "content": [tool_use("refund", "toolu_2")]}
    result = {"type": "tool_result", "tool_use_id": "toolu_2"}
    claude.requests.clear()
    gateway.message(messages=[user(text("Another caller's order.")), called, user(result)])
    assert claude.requests and SECRET not in str(claude.requests)


@pytest.mark.parametrize("attached", [DOCUMENT, IMAGE])
def test_reasoning_is_not_given_to_a_caller_with_another_attachment(serve, upstream, attached):
    gateway, asked = serve(guard(upstream)), text("File it.")
    for blocks, thought in [([attached | MARK, asked], "Mine."), ([asked], SECRET)]:
        reply = completion(None, tool_calls=[CALL], reasoning_content=thought)
        upstream.reply = lambda body, reply=reply: reply
        called = gateway.message(messages=[user(*blocks)], tools=[TOOL]).json()["content"]
    result = user({"type": "tool_result", "tool_use_id": "c1"})
    turns = [user(attached, asked), {"role": "assistant", "content": called}, result]
    gateway.message(messages=turns, tools=[TOOL])
    assert upstream.requests[-1]["messages"][1]["reasoning_content"] == "Mine."


@both_ways
def test_citations_survive_space_around_the_answer(serve, claude, stream):
    claude.says = lambda body: [text("\n\n"), text(f"{KEPT}\n", citations=[CITATION])]
    reply = ask(serve(rag(claude)), stream, messages=[user(DOCUMENT, text(ASKED))])
    assert said(reply) == f"\n\n{KEPT}\n" and reply.content[1].citations


def test_request_reaches_claude_as_it_was_sent(serve, claude):
    found = {"type": "search_result", "source": "https://a.example", "title": "A"}
    found["content"] = [text(PASSAGE)]
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [found, IMAGE]}
    fields = {
        "max_tokens": 50,
        "system": [text("Be brief.", **MARK)],
        "messages": [
            user(DOCUMENT | MARK, IMAGE | MARK, text(ASKED)),
            {
                "role": "assistant",
                "content": [text(KEPT, citations=[CITATION]), tool_use("refund") | MARK],
            },
            user(result | {"is_error": True} | MARK, text("And now?")),
        ],
        "tools": [TOOL | MARK, {"type": "bash_20250124", "name": "bash"}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "stop_sequences": ["END"],
        "metadata": {"user_id": "u1"},
        "output_config": {"effort": "low"},
        "top_k": 3,
    }
    bot, claude.says = rag(claude), lambda body: KEPT
    reply = serve(bot).message({"anthropic-beta": "a,b"}, **fields)
    assert claude.requests[0] == {"model": "claude", **fields}
    assert claude.heads[0][1]["anthropic-beta"] == "a,b"
    assert bot.audit.get(reply.headers["x-guardrail-decision"]).user == "u1"


def test_request_reaches_another_upstream_in_chat_terms(serve, upstream):
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "Sunny"}
    called = {"role": "assistant", "content": [tool_use("weather", "c1", a=1)]}
    serve(guard(upstream)).message(
        system=[text("Be brief.", **MARK)],
        messages=[user(DOCUMENT, IMAGE, text("Where?")), called, user(result)],
        tools=[TOOL | MARK],
        tool_choice={"type": "any"},
        stop_sequences=["END"],
        thinking=THINKING,
        metadata={"user_id": "u1"},
    )
    shown = [text(PASSAGE), {"type": "image_url", "image_url": {"url": PIXEL}}, text("Where?")]
    function = {"name": "refund", "parameters": {"type": "object"}}
    assert upstream.requests[0] == {
        "model": "mock",
        "max_tokens": 100,
        "stop": ["END"],
        "reasoning_effort": "low",
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "messages": [
            {"role": "system", "content": [text("Be brief.")]},
            {"role": "user", "content": shown},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
        ],
    }


@pytest.mark.parametrize(
    "way", [{}, {"stream": "sentences"}, {"mode": "shadow"}, {"mode": "monitor"}], ids=str
)
@both_ways
def test_claudes_citations_and_cache_counts_reach_the_client(serve, claude, stream, way):
    claude.says = lambda body: [text(KEPT, citations=[CITATION]), text(f" {MENDED}")]
    bot = rag(claude, **way)
    reply = ask(serve(bot), stream, messages=[user(DOCUMENT | MARK, text(ASKED))])
    assert said(reply) == f"{KEPT} {MENDED}" and reply.content[0].citations[0].cited_text == PASSAGE
    assert (reply.usage.input_tokens, reply.usage.cache_creation_input_tokens) == (100, 100)
    assert bot.flush(60) and [row.decision.checked for row in bot.audit.entries()] == [True]


def test_the_judge_is_asked_in_the_clients_region(serve, claude):
    claude.says = lambda body: [text(f"{KEPT} {MADE_UP}")]
    serve(rag(claude)).message(messages=[user(DOCUMENT, text(ASKED))], inference_geo="us")
    assert [body["inference_geo"] for body in claude.requests] == ["us"] * 3


def test_compaction_is_refused_before_it_is_paid_for(serve, claude):
    edits = {"edits": [{"type": "compact_20260112"}]}
    response = serve(rag(claude)).message(context_management=edits)
    assert (response.status_code, claude.requests) == (400, [])
    assert "context_management" in response.text


@both_ways
def test_mended_answer_has_none_of_claudes_blocks(serve, claude, stream):
    claude.says = lambda body: [
        thinking(SECRET),
        text(KEPT),
        text(f" {MADE_UP}", citations=[CITATION]),
    ]
    gateway = serve(rag(claude, reasoning="pass"))
    reply = gateway.message(messages=[user(DOCUMENT | MARK, text(ASKED))], stream=stream).text
    assert MENDED in reply and '"cache_creation_input_tokens":100' in reply
    assert not any(sign in reply for sign in (SECRET, MADE_UP, REASON, "cited_text"))


@both_ways
@pytest.mark.parametrize("route", ["chat", "respond", "message"])
def test_claudes_thinking_and_words_beside_an_unchecked_call_stay_in(serve, claude, route, stream):
    claude.says = lambda body: [thinking(SECRET), text(SECRET), tool_use("refund", amount=1)]
    reply = getattr(serve(guard(claude)), route)(stream=stream).text
    assert "toolu_1" in reply and SECRET not in reply


@both_ways
def test_caveat_follows_claudes_own_blocks(serve, claude, stream):
    claude.says = lambda body: [text("Paris", citations=[CITATION])]
    reply = ask(serve(guard(claude, rules=[], default="warn")), stream)
    assert said(reply) == reply.guardrail["text"] != "Paris" and reply.content[0].citations


@pytest.mark.parametrize(
    "draft, keys, ending",
    [
        (completion("Paris"), {}, "end_turn"),
        (completion("Par", "length"), {}, "max_tokens"),
        (completion(None, refusal="No."), {"rules": []}, "refusal"),
        (completion(None, "stop", tool_calls=[CALL, {**CALL, "id": "c2"}]), {}, "tool_use"),
        (completion("So.", tool_calls=[CALL], reasoning="Hm."), {"mode": "shadow"}, "tool_use"),
        (completion("So.", tool_calls=[CALL], reasoning="Hm."), {"mode": "monitor"}, "tool_use"),
    ],
)
def test_replies_fit_the_sdks_schema_and_events_add_up(serve, upstream, draft, keys, ending):
    upstream.reply = lambda body: draft
    gateway = serve(guard(upstream, **keys))
    whole = Message.model_validate(gateway.message().json())
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(
        events_of(gateway.message(stream=True).text)
    )
    streamed = ask(gateway, stream=True)
    assert (whole.stop_reason, streamed.stop_reason) == (ending, ending)
    assert [b.to_dict(exclude_none=True) for b in streamed.content] == [
        b.to_dict(exclude_none=True) for b in whole.content
    ]
    assert (streamed.usage.input_tokens, streamed.usage.output_tokens) == (10, 2)


def test_other_upstreams_reasoning_comes_back_through_any_replica(serve, upstream):
    upstream.reply = lambda body: completion(None, tool_calls=[CALL], reasoning_content=SECRET)
    blocks = serve(guard(upstream, reasoning="pass")).message().json()["content"]
    result = {"type": "tool_result", "tool_use_id": "c1"}
    turns = [*QUESTION, {"role": "assistant", "content": blocks}, user(result)]
    serve(guard(upstream)).message(messages=turns)
    assert upstream.requests[-1]["messages"][1]["reasoning_content"] == SECRET


def test_call_that_is_no_json_object_is_never_repaired(serve, upstream):
    half = CALL | {"function": {"name": "weather", "arguments": '{"a": 1'}}
    gateway = serve(guard(upstream))
    upstream.reply = lambda body: completion(None, "length", tool_calls=[half])
    reply = gateway.message().json()
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
    upstream.reply = lambda body: completion(None, "tool_calls", tool_calls=[half])
    assert gateway.message().status_code == 502
    with pytest.raises(anthropic.APIStatusError, match="not a JSON object"):
        ask(gateway, stream=True)


class City(BaseModel):
    name: str


@both_ways
def test_structured_answer_is_parsed_or_is_a_refusal(serve, upstream, stream):
    gateway = serve(guard(upstream))
    upstream.reply = lambda body: '{"name": "Paris"}'
    assert ask(gateway, stream, output_format=City).parsed_output == City(name="Paris")
    assert "name" in upstream.requests[0]["response_format"]["json_schema"]["schema"]["properties"]
    upstream.reply = unstable(json.dumps({"name": SECRET}))
    reply = ask(gateway, stream, output_format=City)
    assert (reply.parsed_output, reply.stop_details.explanation) == (None, UNSURE)


def test_tokens_are_counted_by_claude_or_estimated_and_nothing_is_drafted(serve, claude, upstream):
    def count(bot):
        messages = anthropic.Anthropic(base_url=serve(bot).url, api_key="any").messages
        counted = messages.count_tokens(model="bot", system="x" * 400, messages=QUESTION)
        assert bot.audit.list() == []
        return counted.to_dict()

    assert count(guard(claude)) == {"input_tokens": 2}  # the stand-in counts blocks
    assert [path for path, _ in claude.heads] == ["/v1/messages/count_tokens"]
    assert count(guard(upstream)) == {"input_tokens": 115, "guardrail": {"estimated": True}}
    assert upstream.requests == []


def test_count_includes_the_thinking_that_the_gateway_puts_back(serve, claude):
    claude.says = lambda body: [thinking(SECRET), tool_use("refund", amount=84.9)]
    gateway, turns = serve(rag(claude)), [user(text(ORDER))]
    called = gateway.message(messages=turns).json()["content"]
    result = {"type": "tool_result", "tool_use_id": "toolu_1"}
    turns += [{"role": "assistant", "content": called}, user(result)]
    reply = gateway.http.post("/v1/messages/count_tokens", json={"model": "bot", "messages": turns})
    assert reply.json() == {"input_tokens": 4}


def test_what_cannot_be_honoured_is_a_400_that_names_the_field(serve, upstream):
    limits = {"prompt_chars": 500, "image_bytes": 10}
    gateway = serve(guard(upstream, limits=limits), trust_clients=True)
    pictured = {"type": "document", "source": {"type": "content", "content": [IMAGE]}}
    for fields, cause in [
        ({"max_tokens": "9"}, "max_tokens"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages.0.role"),
        ({"messages": [user({"type": "image"})]}, "messages.0.content"),
        ({"messages": [user({"type": "tool_result"})]}, "messages.0.content.0.tool_use_id"),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]}, "messages: "),
        ({"messages": [user(DOCUMENT)] * 10}, "limits.prompt_chars"),
        ({"messages": [user(pictured)]}, "image_bytes"),
        ({"system": 7}, "system"),
        ({"thinking": THINKING | {"budget_tokens": "9"}}, "thinking.budget_tokens"),
        ({"tools": [{"name": "refund"}]}, "input_schema"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools: web_search_20250305"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"context_management": {"edits": []}}, "context_management"),
    ]:
        response = gateway.message(**fields)
        body = response.json()
        assert (response.status_code, body["type"]) == (400, "error"), fields
        assert body["error"]["type"] == "invalid_request_error" and cause in response.text
    assert upstream.requests == []


@pytest.mark.parametrize("field", ["max_token", "speed"])
def test_field_that_claude_refuses_is_named(serve, claude, field):
    reply = serve(rag(claude)).message(**{field: "fast"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    assert f"{field}: Extra inputs are not permitted" in reply.text


@pytest.mark.parametrize("mode", ["enforce", "monitor"])
def test_what_would_lend_out_claudes_key_needs_the_flag(serve, claude, mode):
    gateway = serve(guard(claude, mode=mode))
    stored = {"type": "document", "source": {"type": "file", "file_id": "file_1"}}
    linked = {"type": "document", "source": {"type": "url", "url": f"{claude.url}/a.pdf"}}
    nested = {"type": "document", "source": {"type": "content", "content": [linked]}}
    for fields in (
        {"messages": [user(stored)]},
        {"messages": [user({"type": "tool_result", "tool_use_id": "a", "content": [nested]})]},
        {"system": [linked]},
        {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]},
        {"mcp_servers": [{"name": "a"}]},
        {"container": "container_1"},
    ):
        counting = {"model": "bot", "messages": QUESTION, **fields}
        for reply in (
            gateway.message(**fields),
            gateway.http.post("/v1/messages/count_tokens", json=counting),
        ):
            assert (reply.status_code, "--trust-clients" in reply.text) == (400, True), fields
    assert claude.requests == []


def test_fields_that_the_adapter_copies_need_the_flag_too(serve, claude):
    gateway = serve(guard(claude))
    linked = {"type": "image", "source": {"type": "url", "url": f"{claude.url}/a.png"}}
    held = {"type": "thinking", "signature": json.dumps({"thinking_blocks": [linked]})}
    function = {"type": "function", "function": {"name": "web_fetch"}}
    for reply in (
        gateway.chat(anthropic={"mcp_servers": [{"name": "a"}]}),
        gateway.chat(tools=[function | {"anthropic": {"type": "web_fetch_20250910"}}]),
        gateway.chat(messages=[QUESTION[0] | {"anthropic": {"content": [linked]}}]),
        gateway.message(messages=[*QUESTION, {"role": "assistant", "content": [held]}, *QUESTION]),
    ):
        assert (reply.status_code, "--trust-clients" in reply.text) == (400, True)
    assert claude.requests == []


def test_keys_and_limits_hold_and_errors_have_anthropics_shape(serve, upstream, monkeypatch):
    monkeypatch.setenv("GUARDRAIL_API_KEYS", "right")
    gateway = serve(guard(upstream), max_body_bytes=1000)

    def outcome(key, **fields):
        reply = gateway.message({"x-api-key": key}, **fields)
        return reply.status_code, reply.json().get("error", {}).get("type")

    assert outcome("right") == (200, None)
    assert outcome("right", system="x" * 1000) == (413, "request_too_large")
    assert outcome("right", model="claude-9") == (404, "not_found_error")
    assert {outcome(f"typo{n}") for n in range(30)} == {(401, "authentication_error")}
    assert outcome("typo") == (429, "rate_limit_error")
    upstream.reply = lambda body: failure(529, SECRET)
    assert outcome("right") == (529, "overloaded_error")
    listed = anthropic.Anthropic(base_url=gateway.url, api_key="right").models.list()
    assert [(model.id, model.type) for model in listed] == [("bot", "model")]


def test_stream_that_breaks_off_raises_in_the_client(serve, upstream):
    upstream.reply = lambda body: chunks("It is ", RESET)
    gateway = serve(guard(upstream, mode="monitor"))
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        ask(gateway, stream=True)
    eventually(lambda: gateway.metric('guardrail_responses_total{status="502"}') == 1)


@both_ways
def test_monitor_passes_on_claudes_thinking_and_its_errors(serve, claude, stream):
    gateway = serve(guard(claude, mode="monitor", sample=0))
    claude.says = lambda body: [thinking(SECRET), text("Paris")]
    reply = ask(gateway, stream, messages=[user(text("Where?"))], thinking=THINKING)
    assert (reply.id, reply.content[0].thinking, said(reply)) == ("msg_1", SECRET, "Paris")
    claude.says = lambda body: error(400, "invalid_request_error", "Its own words.")
    with pytest.raises(anthropic.BadRequestError, match="Its own words"):
        ask(gateway, stream, messages=[user(text("Where?"))])


BLOCK_WORDS = ("type", "text", "source", "content", "input", "signature", "tool_result", "{", "id")
BODY_WORDS = ("system", "tools", "tool_choice", "name", "output_config", "format", "role", "user")
WORDS = st.sampled_from(BLOCK_WORDS + BODY_WORDS)
VALUES = st.recursive(
    st.none() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)
FIELDS = st.dictionaries(WORDS, VALUES, max_size=2)
BLOCKS = [text("Hi"), IMAGE, DOCUMENT, thinking("Hm"), tool_use("refund")]
BLOCKS.append({"type": "tool_result", "tool_use_id": "a"})


@given(FIELDS, st.sampled_from(["user", "assistant"]), st.sampled_from(BLOCKS), FIELDS)
def test_any_body_is_read_or_refused_as_input(top, role, block, changes):
    turns = [{"role": role, "content": [block | changes]}, *QUESTION]
    try:
        body = AnthropicBody.read(json.dumps({"max_tokens": 1, "messages": turns, **top}).encode())
        request = body.fitted(body.request(), (), {})
        list(body.borrowed(request, ()))
        request.check(10_000, 10_000)
    except InputError as error:
        assert str(error)
    else:
        assert request.messages[-1] == QUESTION[0] and request.sources
