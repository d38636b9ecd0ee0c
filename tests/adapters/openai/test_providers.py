"""Replies as real providers send them through OpenAI's two APIs."""

import math

import pytest

from guardrail import Guard, InputError, ModelError, Request
from guardrail.adapters.openai import OpenAIModel
from guardrail.values.answer import Usage
from tests.policies import policy
from tests.upstream import Events, Raw, chunk, chunks, completion, failure

REQUEST = Request.of("How long is the warranty?")


@pytest.fixture
def model(upstream):
    return OpenAIModel("mock", base_url=upstream.url)


@pytest.fixture
def responses(upstream):
    return OpenAIModel("mock", base_url=upstream.url, api="responses")


async def streamed(model):
    *pieces, answer = [item async for item in model.stream(REQUEST)]
    assert "".join(piece.text for piece in pieces) == answer.text
    return answer


async def test_commentary_is_not_the_answer_and_phases_are_replayed(upstream, responses):
    said = {"commentary": '{"months": 12}', "final_answer": '{"months": 24}'}
    events, output = [], []
    for place, (phase, text) in enumerate(said.items()):
        content = [{"type": "output_text", "text": text}]
        output.append({"type": "message", "role": "assistant", "phase": phase, "content": content})
        added = {"type": "response.output_item.added", "item": output[-1] | {"content": []}}
        delta = {"type": "response.output_text.delta", "delta": text}
        events += [each | {"output_index": place} for each in (added, delta)]
    whole = {"status": "completed", "output": output}
    events.append({"type": "response.completed", "response": whole})
    upstream.reply = lambda body: Events(events) if body.get("stream") else Raw(whole)
    for answer in (await responses.generate(REQUEST), await streamed(responses)):
        assert answer.text == '{"months": 24}'
        await responses.generate(Request.of([*REQUEST.messages, answer.as_message()]))
        assert [item.get("phase") for item in upstream.requests[-1]["input"]] == [None, *said]


@pytest.mark.parametrize("places", [(1, 2), (7, 3)])
async def test_interleaved_tool_calls_may_have_any_index(upstream, model, places):
    starts = [{"index": n, "id": f"c{n}", "function": {"name": "get"}} for n in places]
    rests = [{"index": n, "function": {"arguments": f'{{"n": {n}}}'}} for n in places]
    upstream.reply = lambda body: chunks(*(chunk(tool_calls=[each]) for each in starts + rests))
    calls = (await streamed(model)).tool_calls
    assert [(c.id, c.arguments) for c in calls] == [(f"c{n}", f'{{"n": {n}}}') for n in places]


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(
    ("code", "status"), [("context_length_exceeded", 400), ("insufficient_quota", 429)]
)
def test_error_inside_a_stream_has_its_own_status_and_no_retry(upstream, api, code, status):
    error = {"code": code, "message": "Zebedee"}
    failed = {"type": "response.failed", "response": {"status": "failed", "error": error}}
    upstream.reply = lambda body: Events([{"error": error} if api == "chat" else failed])
    block = upstream.model | {"options": {"api": api}}
    with pytest.raises(ModelError) as raised:
        list(Guard(policy(model=block, mode="monitor")).stream("Hello?"))
    assert (raised.value.status, raised.value.code, len(upstream.requests)) == (status, code, 1)
    assert "Zebedee" not in str(raised.value)


def reasoning(tokens):
    return {"completion_tokens_details": {"reasoning_tokens": tokens}}


@pytest.mark.parametrize(
    ("reported", "billed"),
    [
        pytest.param({"total_tokens": 60} | reasoning(40), Usage(10, 50), id="OpenAI"),
        pytest.param({"total_tokens": 960} | reasoning(900), Usage(10, 950), id="xAI"),
        pytest.param({"total_tokens": 100} | reasoning(40), Usage(10, 90), id="xAI, short"),
        pytest.param({"total_tokens": 960}, Usage(10, 950), id="Gemini"),
        pytest.param({"cache_creation_input_tokens": 8}, Usage(10, 50, 0, 8), id="LiteLLM"),
        pytest.param(
            {"total_tokens": 60, "cache_read_input_tokens": 500},
            Usage(510, 50, 500),
            id="cache counted apart",
        ),
        pytest.param(
            {"total_tokens": 68, "cache_read_input_tokens": 8},
            Usage(18, 50, 8),
            id="small cache counted apart",
        ),
    ],
)
async def test_all_billed_tokens_are_counted(upstream, model, reported, billed):
    usage = {"prompt_tokens": 10, "completion_tokens": 50} | reported
    upstream.reply = lambda body: Raw(completion("Two years.").body | {"usage": usage})
    assert (await model.generate(REQUEST)).usage == billed


async def test_candidates_with_one_text_are_added(upstream, model):
    tops = [("Yes", math.log(0.9)), ("No", math.log(0.05)), ("Yes", math.log(0.05))]
    tops = [{"token": token, "logprob": logprob} for token, logprob in tops]
    reply = completion("Yes")
    reply.body["choices"][0]["logprobs"] = {"content": [tops[0] | {"top_logprobs": tops}]}
    upstream.reply = lambda body: reply
    [candidates] = (await model.generate(REQUEST)).top_logprobs
    assert math.exp(candidates["Yes"]) == pytest.approx(0.95)


async def test_fragments_of_reasoning_are_merged_by_index(upstream, model):
    kind = {"type": "reasoning.text", "format": "anthropic-claude-v1"}
    fragments = [{"index": 0, "text": "Let "}, {"index": 0, "text": "me see."}]
    fragments += [{"index": 1, "text": "So."}, {"index": 0, "signature": "abc"}]
    deltas = [chunk(reasoning_details=[kind | each]) for each in fragments]
    upstream.reply = lambda body: chunks(*deltas, "Two years.")
    assert (await streamed(model)).as_message()["reasoning_details"] == [
        kind | {"index": 0, "text": "Let me see.", "signature": "abc"},
        kind | {"index": 1, "text": "So."},
    ]


async def test_anthropics_blocks_and_a_tools_image_are_fitted_to_the_chat_api(upstream, model):
    mark = {"anthropic": {"cache_control": {"type": "ephemeral"}}}
    document = {"type": "document", "title": "Terms", "source": {"type": "text", "data": "2 years"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    asked = {"role": "user", "content": [document, {"type": "text", "text": "How long?"} | mark]}
    shown = {"role": "tool", "tool_call_id": "c1", "content": [image], **mark}
    await model.generate(Request.of([asked, shown], params=mark))
    first, result, moved = upstream.requests[0]["messages"]
    assert first["content"] == [
        {"type": "text", "text": t} for t in ("Terms", "2 years", "How long?")
    ]
    assert (type(result["content"]), moved["role"], moved["content"][-1]) == (str, "user", image)
    assert "anthropic" not in str(upstream.requests)
    hosted = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    with pytest.raises(InputError, match="needs the provider anthropic"):
        await model.generate(Request.of("Hello?", params=hosted))


async def test_key_that_a_server_quotes_is_in_no_error(upstream, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    upstream.reply = lambda body: failure(403, "sk-secret has no access")
    with pytest.raises(ModelError) as raised:
        await model.generate(REQUEST)
    async with model.post("chat/completions", {"messages": []}, {}) as relayed:
        assert "[key] has no access" in raised.value.detail == relayed.text


async def test_function_cannot_turn_into_a_hosted_tool(upstream, responses):
    tool = {"type": "function", "function": {"name": "crm", "type": "mcp"}}
    await responses.generate(Request.of("Hello?", params={"tools": [tool]}))
    assert upstream.requests[0]["tools"][0]["type"] == "function"
