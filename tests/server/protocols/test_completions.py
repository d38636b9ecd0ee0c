import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_openai import ChatOpenAI
from langchain_openai.chat_models.base import OpenAIRefusalError
from pydantic import BaseModel

from guardrail import Answer, Guard, ToolCall, Usage
from guardrail.testing import ScriptedModel, confident
from tests.server.running import CALL, QUESTION, SECRET, TOOLS, UNSURE, guard, policy, unstable
from tests.upstream import completion, is_probe

both_ways = pytest.mark.parametrize("stream", [False, True])


class City(BaseModel):
    name: str


def ask(gateway, stream, **fields):
    """The completion as the official client sees it, put together from chunks if streamed."""
    completions = gateway.openai.chat.completions
    if not stream:
        return completions.create(model="bot", messages=QUESTION, **fields)
    usage = {"include_usage": True}
    with completions.stream(model="bot", messages=QUESTION, stream_options=usage, **fields) as s:
        return s.until_done().current_completion_snapshot


def chat_model(gateway):
    return ChatOpenAI(
        model="bot",
        base_url=f"{gateway.url}/v1",
        api_key="any",
        include_response_headers=True,
        stream_usage=True,
    )


@both_ways
def test_allowed_answer_keeps_its_id_model_and_usage(serve, upstream, stream):
    reply = ask(serve(guard(upstream)), stream)
    assert (reply.id, reply.model, reply.usage.total_tokens) == ("chatcmpl-1", "mock", 12)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Paris", "stop")


@both_ways
def test_withheld_answer_is_a_200_with_the_message_and_the_decision(serve, upstream, stream):
    upstream.reply = unstable()
    bot = guard(upstream)
    response = serve(bot).chat(stream=stream)
    assert response.status_code == 200
    assert UNSURE in response.text
    assert SECRET not in response.text and "Probe" not in response.text
    assert response.headers["x-guardrail-action"] == "abstain"
    assert bot.audit.get(response.headers["x-guardrail-decision"]).draft == SECRET


def test_stream_is_events_with_the_decision_on_one_chunk(serve, upstream):
    response = serve(guard(upstream)).chat(stream=True)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done = (event.removeprefix("data: ") for event in response.text.split("\n\n")[:-1])
    chunks = [json.loads(event) for event in events]
    assert done == "[DONE]"
    assert all(chunk["choices"] for chunk in chunks), "no usage chunk was asked for"
    (decision,) = (chunk["guardrail"] for chunk in chunks if "guardrail" in chunk)
    assert (decision["id"], decision["calls"]) == (response.headers["x-guardrail-decision"], 3)
    assert not any("stream" in body for body in upstream.requests)


@both_ways
def test_warning_follows_the_answer(serve, upstream, stream):
    upstream.reply = unstable("Paris")
    text = ask(serve(guard(upstream, action="warn")), stream).choices[0].message.content
    assert text.startswith("Paris\n\nThis answer may be wrong.")


@both_ways
def test_text_that_nobody_checked_is_not_passed_on(serve, upstream, stream):
    reply = completion("Paris", reasoning_content=SECRET, reasoning=SECRET, audio={"t": SECRET})
    reply.body["choices"].append(completion(SECRET).body["choices"][0])
    reply.body["choices"][0]["logprobs"] = {
        "content": [{"token": token, "logprob": -1} for token in (SECRET, "Paris")]
    }
    reply.body["__verbose"] = {"content": SECRET}
    upstream.reply = lambda body: reply
    response = serve(guard(upstream)).chat(stream=stream)
    assert "Paris" in response.text and SECRET not in response.text


@both_ways
def test_logprobs_of_a_released_answer_are_kept(serve, upstream, stream):
    reply = completion("Paris")
    tokens = [{"token": t, "logprob": -0.5, "top_logprobs": []} for t in ("Par", "is", "<end>")]
    reply.body["choices"][0]["logprobs"] = {"content": tokens}
    upstream.reply = lambda body: reply
    found = ask(serve(guard(upstream)), stream, logprobs=True).choices[0].logprobs.content
    assert [token.token for token in found] == ["Par", "is", "<end>"]


def test_shadow_mode_changes_nothing_in_the_reply(serve, upstream):
    draft = completion(SECRET, reasoning_content="Hmm.")
    upstream.reply = unstable(draft)
    body = serve(guard(upstream, mode="shadow")).chat().json()
    assert body.pop("guardrail")["action"] == "abstain"
    assert body == draft.body


@both_ways
def test_tool_call_is_passed_whole_and_the_text_beside_it_dropped(serve, upstream, stream):
    signed = {**CALL, "extra_content": {"signature": "abc"}}
    upstream.reply = lambda body: completion(SECRET, "tool_calls", tool_calls=[signed])
    choice = ask(serve(guard(upstream)), stream, extra_body={"tools": TOOLS}).choices[0]
    (call,) = choice.message.tool_calls
    assert (call.id, call.function.arguments) == ("c1", '{"a": 1}')
    assert call.extra_content == {"signature": "abc"}
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert [body["tools"] for body in upstream.requests] == [TOOLS]


@both_ways
def test_forced_tool_call_is_checked_and_withheld(serve, upstream, stream):
    def reply(body):
        city = str(body["seed"]) if is_probe(body) else SECRET
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        return completion(None, "tool_calls", tool_calls=[{**CALL, "function": function}])

    upstream.reply = reply
    forced = {"type": "function", "function": {"name": "weather"}}
    response = serve(guard(upstream)).chat(stream=stream, tools=TOOLS, tool_choice=forced)
    assert SECRET not in response.text
    assert f'"refusal":"{UNSURE}"' in response.text


@both_ways
def test_withheld_structured_answer_is_a_refusal(serve, upstream, stream):
    upstream.reply = unstable(json.dumps({"name": SECRET}))
    gateway = serve(guard(upstream))
    if stream:
        reply = ask(gateway, stream, response_format=City)
    else:
        reply = gateway.openai.chat.completions.parse(
            model="bot", messages=QUESTION, response_format=City
        )
    assert (reply.choices[0].message.refusal, reply.choices[0].message.parsed) == (UNSURE, None)


@both_ways
def test_cut_off_draft_says_so(serve, upstream, stream):
    upstream.reply = lambda body: completion("Paris", "length")
    response = serve(guard(upstream)).chat(stream=stream)
    assert '"finish_reason":"length"' in response.text and '"truncated":true' in response.text


def test_upstream_refusal_that_is_released_stays_a_refusal(serve, upstream):
    upstream.reply = lambda body: completion(None, refusal="No.")
    message = ask(serve(guard(upstream, rules=[])), False).choices[0].message
    assert (message.content, message.refusal) == (None, "No.")


@both_ways
def test_model_without_an_openai_body_gets_one(serve, stream):
    draft = Answer("", usage=Usage(7, 3), tool_calls=(ToolCall("weather", "{}"),))
    gateway = serve(guard(model=ScriptedModel(draft)))
    reply = ask(gateway, stream, extra_body={"tools": TOOLS})
    assert (reply.model, reply.usage.total_tokens) == ("scripted", 10)
    assert reply.choices[0].finish_reason == "tool_calls"
    assert reply.choices[0].message.tool_calls[0].id.startswith("call_")


def test_escalation_serves_the_stronger_models_answer(serve, upstream):
    upstream.reply = unstable()
    document = policy(upstream, "escalate")
    document["rules"][0]["to"] = upstream.model
    response = serve(Guard(document, escalate_to=confident("Paris"))).chat()
    assert response.json()["choices"][0]["message"]["content"] == "Paris"
    assert response.json()["model"] == "scripted" and SECRET not in response.text


def test_chat_openai_invokes_and_streams(serve, upstream):
    model = chat_model(serve(guard(upstream)))
    message = model.invoke("What is the capital of France?")
    assert message.text == "Paris"
    assert message.response_metadata["headers"]["x-guardrail-action"] == "allow"
    first, *rest = model.stream("What is the capital of France?")
    whole = sum(rest, first)
    assert (whole.text, whole.usage_metadata["total_tokens"]) == ("Paris", 12)
    assert whole.response_metadata["finish_reason"] == "stop"


def test_chat_openai_raises_for_a_withheld_structured_answer(serve, upstream):
    model = chat_model(serve(guard(upstream))).with_structured_output(City)
    upstream.reply = lambda body: '{"name": "Paris"}'
    assert model.invoke("What is the capital of France?") == City(name="Paris")
    upstream.reply = unstable('{"name": "Rome"}')
    with pytest.raises(OpenAIRefusalError, match=UNSURE):
        model.invoke("What is the capital of France?")


def test_parallel_requests_do_not_cross(serve, upstream):
    upstream.reply = lambda body: f"Number {body['marker']}"
    gateway = serve(guard(upstream))
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda n: gateway.chat(marker=n).json()["guardrail"], range(30)))
    assert [reply["text"] for reply in replies] == [f"Number {n}" for n in range(30)]
    assert len({reply["id"] for reply in replies}) == 30
