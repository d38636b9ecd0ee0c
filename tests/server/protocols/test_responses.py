import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from guardrail import Guard, InputError, Request
from guardrail.server.protocols.chat import ChatBody
from guardrail.server.protocols.responses import ResponsesBody
from guardrail.server.replies import Presenter, ReplyHead
from guardrail.testing import confident
from guardrail.values.answer import Piece
from tests.server.running import (
    CALL,
    PIXEL,
    QUESTION,
    SECRET,
    UNSURE,
    chat_only,
    events_of,
    guard,
    policy,
    unstable,
)
from tests.upstream import RESET, Raw, chunks, completion

both_ways = pytest.mark.parametrize("stream", [False, True])
TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}
LINK = {"url": "https://a.example", "title": "A", "start_index": 0, "end_index": 5}


class City(BaseModel):
    name: str


def ask(gateway, stream, **fields):
    responses, fields = gateway.openai.responses, {"model": "bot", "input": QUESTION, **fields}
    if not stream:
        return responses.parse(**fields)
    with responses.stream(**fields) as events:
        return events.get_final_response()


@both_ways
def test_answer_has_the_same_row_as_in_chat(serve, upstream, stream):
    bot = guard(upstream)
    gateway = serve(bot)
    reply = ask(gateway, stream, user="u1")
    assert (reply.output_text, reply.status, reply.usage.total_tokens) == ("Paris", "completed", 12)
    ids = reply.id.removeprefix("resp_"), gateway.chat(user="u1").headers["x-guardrail-decision"]
    ours, chats = (bot.audit.get(id) for id in ids)
    assert (ours.draft, ours.user, ours.decision.signals) == ("Paris", "u1", chats.decision.signals)


@both_ways
def test_structured_answer_is_parsed_or_is_a_refusal(serve, upstream, stream):
    gateway = serve(guard(upstream))
    upstream.reply = lambda body: '{"name": "Paris"}'
    assert ask(gateway, stream, text_format=City).output_parsed == City(name="Paris")
    assert upstream.requests[0]["response_format"]["json_schema"]["name"] == "City"
    upstream.reply = unstable(json.dumps({"name": SECRET}))
    reply = ask(gateway, stream, text_format=City)
    assert (reply.output_parsed, reply.output[0].content[0].refusal) == (None, UNSURE)


@pytest.mark.parametrize(
    "draft, keys",
    [
        (completion("Paris"), {}),
        (completion("Par", "length"), {}),
        (completion("Paris", annotations=[{"type": "url_citation", "url_citation": LINK}]), {}),
        (completion(None, refusal="No."), {"rules": []}),
        (completion(None, "tool_calls", tool_calls=[CALL, {**CALL, "id": "c2"}]), {}),
        (completion("So.", "tool_calls", tool_calls=[CALL], reasoning="Hm."), {"mode": "shadow"}),
    ],
)
def test_replies_fit_the_sdks_schema_and_events_add_up(serve, upstream, draft, keys):
    upstream.reply = lambda body: draft
    gateway = serve(guard(upstream, **keys))
    Response.model_validate(gateway.respond(tools=[TOOL]).json())
    events = events_of(gateway.respond(tools=[TOOL], stream=True).text)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == final["output"]
    message = draft.body["choices"][0]["message"]
    text = "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta")
    assert text == (message["content"] or "")
    assert (final["status"] == "incomplete") == (text == "Par")
    added = [e["annotation"] for e in events if e["type"].endswith("annotation.added")]
    assert added == [{"type": "url_citation", **LINK}] * ("annotations" in message)


@both_ways
def test_call_that_was_cut_off_is_incomplete(serve, upstream, stream):
    half = {**CALL, "id": "c2", "function": {"name": "weather", "arguments": '{"a'}}
    upstream.reply = lambda body: completion(None, "length", tool_calls=[CALL, half])
    reply = serve(guard(upstream)).respond(stream=stream)
    final = events_of(reply.text)[-1]["response"] if stream else reply.json()
    assert [item["status"] for item in final["output"]] == ["completed", "incomplete"]


@both_ways
def test_only_the_final_answer_is_served_and_its_phase_is_replayed(serve, upstream, stream):
    def item(phase, text):
        content = [{"type": "output_text", "text": text}]
        return {"type": "message", "role": "assistant", "phase": phase, "content": content}

    output = [item("commentary", SECRET), item("final_answer", "Paris")]
    upstream.reply = lambda body: Raw({"status": "completed", "output": output})
    model = upstream.model | {"options": {"api": "responses"}}
    gateway = serve(Guard(policy(model=model, rules=[])))
    reply = ask(gateway, stream)
    assert (reply.output_text, SECRET in reply.to_json()) == ("Paris", False)
    ask(gateway, stream, input=[*QUESTION, *reply.output, *QUESTION])
    assert upstream.requests[-1]["input"][1]["phase"] == "final_answer"


def test_failed_response_has_a_code_that_the_sdk_knows(serve, upstream):
    upstream.reply = chat_only(lambda body: chunks("It is ", RESET))
    events = events_of(serve(guard(upstream, mode="monitor")).respond(stream=True).text)
    assert Response.model_validate(events[-1]["response"]).error.code == "server_error"


def test_tools_image_reaches_a_chat_upstream_in_a_users_turn(serve, upstream):
    call = {"type": "function_call", "call_id": "c1", **CALL["function"]}
    shown = [{"type": "input_image", "image_url": PIXEL}]
    result = {"type": "function_call_output", "call_id": "c1", "output": shown}
    serve(guard(upstream)).respond(input=[*QUESTION, call, result])
    *_, tool, user = upstream.requests[0]["messages"]
    assert (tool["role"], user["role"]) == ("tool", "user")
    assert isinstance(tool["content"], str) and user["content"][-1]["image_url"]["url"] == PIXEL


def test_request_reaches_the_upstream_in_chat_terms(serve, upstream):
    parts = [{"type": "input_text", "text": "Where?"}, {"type": "input_image", "image_url": PIXEL}]
    items = [
        {"role": "user", "content": parts},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Let me see."}]},
        {"type": "function_call", "call_id": "c1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "Sunny"},
    ]
    fields = {"max_output_tokens": 9, "store": True, "include": [], "top_k": 3}
    serve(guard(upstream)).respond(input=items, instructions="Be brief.", tools=[TOOL], **fields)
    shown = [{"type": "text", "text": "Where?"}, {"type": "image_url", "image_url": {"url": PIXEL}}]
    function = {key: TOOL[key] for key in ("name", "parameters", "strict")}
    assert upstream.requests[0] == {
        "model": "mock",
        "max_tokens": 9,
        "top_k": 3,
        "tools": [{"type": "function", "function": function}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": shown},
            {"role": "assistant", "content": "Let me see.", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
        ],
    }


def test_what_needs_state_or_is_malformed_gets_its_cause_and_makes_no_call(serve, upstream):
    gateway = serve(guard(upstream))
    linked = {"type": "input_image", "image_url": f"{upstream.url}/a.png"}
    for fields, cause in [
        ({"previous_response_id": "resp_1"}, "openai_previous_response_id"),
        ({"conversation": "conv_1"}, "conversation_id"),
        ({"background": True}, "background=False"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "store: false"),
        ({"tools": [{"type": "mcp"}]}, "not a function tool"),
        ({"tools": [{"type": "next_years_tool"}]}, "not a function tool"),
        ({"tools": {}}, "tools must be a list"),
        ({"input": 7}, "input must be text or a list"),
        ({"input": [7]}, "cannot use the item"),
        ({"input": [{"role": "user", "content": [linked]}]}, "no address"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "file_data"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
    ]:
        response = gateway.respond(**fields)
        assert (response.status_code, cause in response.text) == (400, True), fields
    assert upstream.requests == []


@pytest.mark.parametrize(
    "body, text_of",
    [
        (ChatBody(messages=QUESTION), lambda event: event["choices"][0]["delta"].get("content")),
        (ResponsesBody(input=QUESTION), lambda event: event.get("delta")),
    ],
)
async def test_encoder_sends_each_piece_as_it_comes_and_then_the_rest(body, text_of):
    request, sent = Request.of(QUESTION), []
    bot = guard(model=confident("It is Paris."))
    result = await bot.run(request)

    async def pieces():
        yield Piece("It ")
        assert sent == ["It "]
        yield Piece("is ")
        yield result

    async for events in body.events(
        ReplyHead("id", 1, "m", "d"), pieces(), Presenter(request, bot.policy)
    ):
        sent += filter(None, map(text_of, events_of(events.decode())))
    assert sent == ["It ", "is ", "Paris."]


@both_ways
def test_tool_loop_with_the_sdks_own_items(serve, upstream, stream):
    called = completion(None, "tool_calls", tool_calls=[CALL])
    upstream.reply = lambda body: "Sunny" if body["messages"][-1]["role"] == "tool" else called
    gateway, tools = serve(guard(upstream)), [TOOL | {"strict": True}]
    (call,) = ask(gateway, stream, tools=tools).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    assert ask(gateway, stream, tools=tools, input=[*QUESTION, call, result]).output_text == "Sunny"


ITEM_WORDS = ("type", "role", "content", "call_id", "arguments", "output", "encrypted_content", "{")
BODY_WORDS = ("text", "format", "tools", "tool_choice", "name", "reasoning", "include", "function")
WORDS = st.sampled_from(ITEM_WORDS + BODY_WORDS)
VALUES = st.recursive(
    st.none() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)
FIELDS = st.dictionaries(WORDS, VALUES, max_size=3)
ITEMS = st.sampled_from(
    [
        {"role": "assistant", "content": "Hi"},
        {"type": "reasoning", "encrypted_content": "{}"},
        {"type": "function_call", "call_id": "c1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "Sunny"},
    ]
)


@given(FIELDS, ITEMS, FIELDS)
def test_any_body_is_read_or_refused_as_input(top, item, changes):
    body = {"input": [*QUESTION, item | changes], **top}
    try:
        request = ResponsesBody.read(json.dumps(body).encode()).request()
    except InputError as error:
        assert str(error)
    else:
        assert request.messages[0] == QUESTION[0]
