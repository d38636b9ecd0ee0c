"""A streamed reply adds up to the answer that the same reply would be without a stream."""

import asyncio
import threading
from base64 import b64decode, b64encode

import pytest

from guardrail import ModelError, Request
from guardrail.adapters.openai import OpenAIModel
from guardrail.values.answer import ToolCall, Usage
from tests.upstream import HANG, RESET, Events, chunk, chunks, completion, failure

REQUEST = Request.of("What is the capital of France?")


@pytest.fixture
def model(upstream):
    return OpenAIModel("mock", base_url=upstream.url)


@pytest.fixture
def read(upstream, model):
    async def texts_and_answer(reply, model=model):
        upstream.reply = reply if callable(reply) else lambda body: reply
        *pieces, answer = [item async for item in model.stream(REQUEST)]
        return [piece.text for piece in pieces], answer

    return texts_and_answer


def call(arguments, **fields):
    function = {"arguments": arguments, **({"name": "weather"} if "id" in fields else {})}
    return chunk(tool_calls=[{"function": function, **fields}])


async def test_piece_arrives_before_the_next_is_written(upstream, model):
    seen = threading.Event()
    upstream.reply = lambda body: chunks("It is", lambda: seen.wait(60), " Paris.")
    items = model.stream(REQUEST)
    assert (await anext(items)).text == "It is"
    seen.set()
    _, answer = [item async for item in items]
    assert (answer.text, answer.usage) == ("It is Paris.", Usage(10, 2))
    assert answer.native["choices"][0]["message"] == {"role": "assistant", "content": answer.text}


async def test_characters_survive_any_cut(read):
    texts, answer = await read(chunks("a\u2028b\x85 \ud83d", "\ude00 \ud83d", "!"))
    assert "".join(texts) == answer.text == "a\u2028b\x85 \U0001f600 \ufffd!"


@pytest.mark.parametrize("places", [(0, 0, 1), (None, None, None), (0, 0, 0)])
async def test_tool_calls_add_up_however_they_are_numbered(read, places):
    calls = [call('{"a"', id="c1"), call(": 1}"), call("{}", id="c2")]
    for each, place in zip(calls, places, strict=True):
        each["choices"][0]["delta"]["tool_calls"][0]["index"] = place
    texts, answer = await read(chunks(*calls, finish_reason="tool_calls"))
    assert texts == [""] * 3 and answer.finish_reason == "tool_calls"
    assert answer.tool_calls == (
        ToolCall("weather", '{"a": 1}', "c1"),
        ToolCall("weather", "{}", "c2"),
    )


async def test_reasoning_refusals_and_audio_are_in_no_pieces_text(read):
    thought = chunk([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Paris"}])
    texts, answer = await read(chunks(chunk(reasoning="H"), chunk(reasoning="m"), thought))
    assert (texts, answer.text) == (["", "", "Paris"], "Paris")
    assert answer.native["choices"][0]["message"]["reasoning"] == "Hm"
    texts, answer = await read(chunks(chunk(refusal="I ca"), chunk(refusal="nnot.")))
    assert ("".join(texts), answer.text, answer.refused) == ("", "I cannot.", True)
    sounds = [{"transcript": s, "data": b64encode(s.encode()).decode()} for s in ("Pa", "ris.")]
    texts, answer = await read(chunks(*(chunk(audio=sound) for sound in sounds)))
    assert ("".join(texts), answer.text) == ("", "Paris.")
    assert b64decode(answer.native["choices"][0]["message"]["audio"]["data"]) == b"Paris."


async def test_pieces_and_the_answer_have_their_tokens(upstream, model):
    scored = [chunk(t, logprobs={"content": [{"token": t, "logprob": -1}]}) for t in ("Pa", "ris")]
    upstream.reply = lambda body: chunks(*scored)
    first, second, answer = [item async for item in model.stream(REQUEST)]
    assert first.token_logprobs + second.token_logprobs == answer.token_logprobs
    assert answer.top_logprobs == ({"Pa": -1}, {"ris": -1})


@pytest.mark.parametrize(
    "ending",
    [
        [],
        [RESET],
        [{"error": {"message": "Zanzibar"}}],
        [chunk(finish_reason="error")],
        ["Zanzibar"],
        [{"choices": [7]}],
    ],
)
async def test_stream_that_breaks_off_is_a_failure_without_its_text(read, ending):
    with pytest.raises(ModelError) as caught:
        await read(Events([chunk("Zanzibar"), *ending]))
    assert caught.value.retryable and "Zanzibar" not in str(caught.value)


@pytest.mark.parametrize(
    "reply",
    [
        Events([chunk("Paris"), "[DONE]"]),
        Events([{"choices": []}, chunk("Paris", "stop")]),
        completion("Paris"),
    ],
)
async def test_either_sign_of_the_end_will_do_and_so_will_no_stream(read, reply):
    assert (await read(reply))[1].text == "Paris"


async def test_empty_stream_is_an_empty_answer(read):
    texts, answer = await read(chunks())
    assert texts == [] and answer.is_empty


async def test_server_that_takes_no_stream_options_is_asked_without(read):
    refusal = failure(400, "Unrecognized request argument supplied: stream_options")
    for calls in (2, 1):
        texts, answer = await read(lambda body: refusal if "stream_options" in body else "Paris")
        assert (texts, answer.calls) == (["Paris"], calls)


async def test_closing_ends_the_call(upstream, model):
    upstream.reply = lambda body: chunks("It", HANG)
    items = model.stream(REQUEST)
    await anext(items)
    await items.aclose()
    assert await asyncio.to_thread(upstream.hung_up.acquire, timeout=60)


async def test_responses_api_streams_too(upstream, read):
    model = OpenAIModel("mock", base_url=upstream.url, api="responses")
    deltas = [{"type": "response.output_text.delta", "delta": text} for text in ("Pa", "ris")]
    output = [{"type": "message", "content": [{"type": "output_text", "text": "Paris"}]}]
    usage = {"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 8}}
    end = {"type": "response.completed", "response": {"output": output, "usage": usage}}
    texts, answer = await read(Events([{"type": "response.created"}, *deltas, end]), model)
    assert (texts, answer.text, answer.usage) == (["Pa", "ris"], "Paris", Usage(9, 2, 8))
    assert upstream.requests[0].keys() == {"model", "input", "store", "stream"}
    failed = {"type": "response.failed", "response": {"status": "failed", "output": output}}
    for ending in ([], [failed], [{"type": "error"}]):
        with pytest.raises(ModelError):
            await read(Events([*deltas, *ending]), model)


@pytest.mark.parametrize(
    "cached", [{"prompt_tokens_details": {"cached_tokens": 8}}, {"prompt_cache_hit_tokens": 8}]
)
async def test_cached_tokens_are_counted(read, cached):
    usage = {"prompt_tokens": 9, "completion_tokens": 2, **cached}
    _, answer = await read(Events([chunk("Paris", "stop") | {"usage": usage}]))
    assert answer.usage == Usage(9, 2, 8)
