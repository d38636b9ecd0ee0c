"""Under a monitor, an application gets what the upstream would have given it."""

import json

import openai
import pytest

from tests.server.running import PIXEL, QUESTION, SECRET, chat_only, eventually, guard
from tests.upstream import Events, Raw, chunk, chunks, completion, failure, is_probe, response

LINKED = "http://127.0.0.1:9/a.png"


@pytest.fixture
def bot(upstream):
    return guard(upstream, mode="monitor", limits={"retries": 2})


def logged(bot, reply):
    id = reply.headers["x-guardrail-decision"]
    eventually(lambda: not bot.audit.get(id).unfinished)
    return bot.audit.get(id)


def data_of(reply):
    return [line[6:] for line in reply.text.splitlines() if line.startswith("data: ")]


def saying(part):
    return [{"role": "user", "content": [part]}]


def test_body_and_reply_pass_unchanged_and_the_answer_is_checked(serve, upstream, bot):
    given = response("Paris")
    given.body["vendor"], given.headers = 1, {"x-ratelimit-remaining": "9", "set-cookie": "a=b"}
    upstream.reply = lambda body: "Paris" if is_probe(body) else given
    fields = {"store": True, "metadata": {"a": "b"}, "reasoning": {"summary": "auto"}}
    reply = serve(bot).respond(guardrail={"user": "u1"}, **fields)
    assert upstream.requests[0] == {"model": "mock", "input": QUESTION[0]["content"], **fields}
    assert reply.json() == given.body | {"guardrail": reply.json()["guardrail"]}
    assert reply.headers["x-ratelimit-remaining"] == "9" and "set-cookie" not in reply.headers
    row = logged(bot, reply)
    assert (row.draft, row.user, row.decision.checked) == ("Paris", "u1", True)


def test_several_choices_are_served_and_logged_as_not_checked(serve, upstream, bot):
    both = completion("Paris")
    both.body["choices"].append(completion("Lyon").body["choices"][0] | {"index": 1})
    second = chunk("Lyon", "stop")
    second["choices"][0]["index"] = 1
    upstream.reply = lambda body: chunks("Paris", second) if body.get("stream") else both
    gateway = serve(bot)
    for stream in (False, True):
        reply = gateway.chat(n=2, stream=stream)
        row = logged(bot, reply)
        assert "Paris" in reply.text and "Lyon" in reply.text
        assert (row.draft, row.decision.checked) == ("Paris", False)
        assert "leave out n" in row.decision.error
    assert [body["n"] for body in upstream.requests] == [2, 2]


@pytest.mark.parametrize("stream", [False, True])
def test_response_can_be_continued_only_if_it_came_through_the_gateway(
    serve, upstream, bot, stream
):
    gateway = serve(bot)
    refused = gateway.respond(previous_response_id="resp_1")
    assert (refused.status_code, "--trust-clients" in refused.text) == (400, True)
    assert upstream.requests == []
    logged(bot, gateway.respond(stream=stream))
    reply = gateway.respond(previous_response_id="resp_1", stream=stream)
    assert "Paris" in reply.text and "previous_response_id" in logged(bot, reply).decision.error
    assert upstream.requests[-1]["previous_response_id"] == "resp_1"


BORROWING = [
    ("chat", {"messages": saying({"type": "image_url", "image_url": {"url": LINKED}})}),
    ("chat", {"messages": saying({"type": "file", "file": {"file_id": "file-1"}})}),
    ("chat", {"messages": saying({"type": "next_years_part", "src": LINKED})}),
    ("chat", {"web_search_options": {}}),
    ("respond", {"input": saying({"type": "input_image", "image_url": LINKED})}),
    ("respond", {"input": saying({"type": "input_image", "file_id": "file-1"})}),
    ("respond", {"input": saying({"type": "input_file", "file_url": LINKED})}),
    (
        "respond",
        {
            "input": [
                *QUESTION,
                {
                    "type": "function_call_output",
                    "call_id": "c1",
                    "output": [{"type": "input_image", "image_url": LINKED}],
                },
            ]
        },
    ),
    ("respond", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
    ("respond", {"tools": [{"type": "web_search"}]}),
    ("respond", {"input": [*QUESTION, {"type": "tool_search_output", "tools": [{"type": "mcp"}]}]}),
    ("respond", {"conversation": "conv_1"}),
    ("respond", {"prompt": {"id": "pmpt_1"}}),
    ("respond", {"previous_response_id": "resp_other"}),
    ("message", {"messages": saying({"type": "image", "source": {"type": "url", "url": LINKED}})}),
]


def test_what_would_lend_out_the_key_or_network_needs_the_flag(serve, upstream, bot):
    wary, trusting = serve(bot), serve(bot, trust_clients=True)
    for route, fields in BORROWING:
        reply = getattr(wary, route)(**fields)
        assert (reply.status_code, "--trust-clients" in reply.text) == (400, True), fields
    assert upstream.requests == []
    for route, fields in BORROWING:
        assert getattr(trusting, route)(**fields).status_code == 200, fields
    assert bot.flush(60)


def test_addresses_in_text_and_inline_data_need_no_flag(serve, bot):
    cited = {"type": "output_text", "text": LINKED, "annotations": [{"url": LINKED}]}
    items = [
        *saying({"type": "input_image", "image_url": PIXEL}),
        {"role": "assistant", "content": [cited]},
        {"type": "function_call_output", "call_id": "c1", "output": LINKED},
    ]
    assert serve(bot).respond(input=items).status_code == 200 and bot.flush(60)


@pytest.mark.parametrize("stream", [False, True])
def test_upstreams_error_is_its_own_and_is_not_retried(serve, upstream, bot, stream):
    gateway = serve(bot)
    for status in (400, 429, 500):
        fault = failure(status, "Its own words.", {"retry-after": "90"}, code="its_own")
        upstream.reply = lambda body, fault=fault: fault
        reply = gateway.chat(stream=stream)
        assert (reply.status_code, reply.json()) == (status, fault.body)
        assert reply.headers["retry-after"] == "90" and "x-should-retry" not in reply.headers
        assert str(status) in logged(bot, reply).decision.error
    assert len(upstream.requests) == 3
    for status in (401, 403):
        upstream.reply = lambda body, status=status: failure(status, f"Bad key {SECRET}")
        reply = gateway.chat(stream=stream)
        assert reply.status_code == status and SECRET not in reply.text


def test_pause_that_a_check_is_asked_for_holds_up_no_answer(serve, upstream, bot):
    busy = failure(429, headers={"retry-after": "900"})
    upstream.reply = lambda body: busy if is_probe(body) else "Paris"
    gateway = serve(bot)
    assert logged(bot, gateway.chat()).decision.error
    assert gateway.chat().json()["choices"][0]["message"]["content"] == "Paris"


@pytest.mark.parametrize("stream", [False, True])
def test_answer_may_take_longer_than_the_deadline(serve, upstream, stream):
    upstream.reply = lambda body: upstream.closing.wait(0.3) or "Paris"
    gateway = serve(guard(upstream, mode="monitor", sample=0, deadline_seconds=0.05))
    assert "Paris" in gateway.chat(stream=stream).text


def test_stream_has_the_upstreams_events_and_its_tokens_are_logged(serve, upstream, bot):
    given = chunks("Par", "is")
    upstream.reply = lambda body: "Paris" if is_probe(body) else given
    reply = serve(guard(upstream, mode="monitor", sample=0)).chat(stream=True)
    *events, done = data_of(reply)
    events = list(map(json.loads, events))
    assert events[-1].pop("guardrail")["usage"]["input_tokens"] == 10
    assert (events, done) == (given.events[:-2], "[DONE]")  # the client asked for no usage


def test_error_inside_a_stream_is_the_upstreams_own(serve, upstream, bot):
    fault = {"error": {"message": "Its own words.", "code": "its_own"}}
    upstream.reply = lambda body: Events([chunk("Par"), fault])
    reply = serve(bot).chat(stream=True)
    assert list(map(json.loads, data_of(reply))) == [chunk("Par"), fault]
    assert logged(bot, reply).decision.error and len(upstream.requests) == 1


def test_upstream_without_the_route_or_stream_options_still_answers(serve, upstream):
    refusal = failure(400, "stream_options is not supported")
    upstream.reply = chat_only(lambda body: refusal if "stream_options" in body else "Paris")
    gateway = serve(guard(upstream, mode="monitor", sample=0))
    assert gateway.openai.responses.create(model="bot", input="Where?").output_text == "Paris"
    assert '"Paris"' in gateway.chat(stream=True).text


def test_passages_still_reach_the_model(serve, upstream):
    gateway = serve(guard(upstream, mode="monitor", sample=0))
    gateway.chat(guardrail={"context": [SECRET]})
    assert SECRET in str(upstream.requests[0])
    assert gateway.chat(n=2, guardrail={"context": [SECRET]}).status_code == 400
    assert gateway.chat(n=2, guardrail={"context": ["capital of France"]}).status_code == 200


@pytest.mark.parametrize(
    "mode, allow, passes",
    [
        ("monitor", None, True),
        ("monitor", ["gpt-*"], False),
        ("enforce", ["*"], True),
        ("enforce", None, False),
    ],
)
def test_embeddings_pass_under_a_monitor_or_if_allowed(serve, upstream, mode, allow, passes):
    upstream.reply = lambda body: Raw({"data": [{"index": 0, "embedding": [0.5]}]})
    upstream.model["allow"] = allow
    gateway = serve(guard(upstream, mode=mode))
    body = {"model": "text-embedding-3-small", "input": [[7] * 60_000]}
    reply = gateway.http.post("/v1/embeddings", json=body)
    if passes:
        assert reply.json()["data"][0]["embedding"] == [0.5]
        assert (upstream.requests, upstream.heads[0][0]) == ([body], "/v1/embeddings")
    else:
        assert (reply.status_code, "`allow`" in reply.text, upstream.requests) == (404, True, [])


def test_embedding_an_images_address_needs_the_flag_too(serve, upstream, bot):
    upstream.reply = lambda body: Raw({"data": []})
    wary, trusting = serve(bot), serve(bot, trust_clients=True)
    linked = saying({"type": "image_url", "image_url": {"url": LINKED}})

    def status(gateway, **fields):
        return gateway.http.post("/v1/embeddings", json={"model": "clip", **fields}).status_code

    for fields in ({"input": [{"image": LINKED}]}, {"messages": linked}):
        assert (status(wary, **fields), status(trusting, **fields)) == (400, 200)
    assert status(wary, input=[LINKED, {"text": LINKED}, {"image": PIXEL}]) == 200
    assert len(upstream.requests) == 3


def test_no_other_route_is_passed_on(serve, upstream, bot):
    client = serve(bot).openai
    for call in (client.files.list, lambda: client.responses.retrieve("resp_1")):
        with pytest.raises(openai.NotFoundError):
            call()
    assert upstream.requests == []
