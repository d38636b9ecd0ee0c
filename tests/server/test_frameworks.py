"""Agent frameworks with their default settings, pointed at the gateway by its address alone."""

import json
from itertools import count

import agents
import pydantic_ai
import pytest
from pydantic import BaseModel

from tests.server.running import SECRET, UNSURE, chat_only, guard, unstable
from tests.upstream import completion, is_probe

QUESTION = "What is the capital of France?"


class City(BaseModel):
    name: str


def weather(city: str) -> str:
    """Say what the weather is."""
    return f"Sunny in {city}"


def calling(name, /, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": "c1", "type": "function", "function": function}
    return completion(None, "tool_calls", tool_calls=[call])


def tool_loop(body):
    last = body["messages"][-1]
    return last["content"] if last["role"] == "tool" else calling("weather", city="Paris")


def structured(name):
    def reply(body):
        if tools := body.get("tools"):
            return calling(tools[0]["function"]["name"], name=name(body))
        return json.dumps({"name": name(body)})

    return reply


class AgentsSdk:
    refusal = agents.ModelRefusalError

    async def run(self, tools=(), **keys):
        agent = agents.Agent(
            "bot", model="bot", tools=list(map(agents.function_tool, tools)), **keys
        )
        return (await agents.Runner.run(agent, QUESTION)).final_output

    async def stream(self):
        events = agents.Runner.run_streamed(
            agents.Agent("bot", model="bot"), QUESTION
        ).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return "".join(event.delta for event in raw if event.type == "response.output_text.delta")


class PydanticAi:
    refusal = pydantic_ai.UnexpectedModelBehavior

    async def run(self, **keys):
        return (await pydantic_ai.Agent("openai:bot", **keys).run(QUESTION)).output

    async def stream(self):
        async with pydantic_ai.Agent("openai:bot").run_stream(QUESTION) as result:
            return "".join([text async for text in result.stream_text(delta=True)])


@pytest.fixture(params=[AgentsSdk, PydanticAi])
def client(request, serve, upstream, monkeypatch):
    agents.set_tracing_disabled(True)
    # Their clients share connections across event loops, and each test has its own.
    monkeypatch.setattr("agents.models.openai_provider._http_client", None)
    gateway = serve(guard(upstream))
    monkeypatch.setenv("OPENAI_BASE_URL", f"{gateway.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "any")
    return request.param()


async def test_plain_and_withheld_answers_whole_and_streamed(client, upstream):
    assert (await client.run(), await client.stream()) == ("Paris", "Paris")
    upstream.reply = unstable()
    assert (await client.run(), await client.stream()) == (UNSURE, UNSURE)


async def test_live_stream_and_tool_loop_under_a_monitor(client, upstream, serve, monkeypatch):
    monkeypatch.setenv(
        "OPENAI_BASE_URL", f"{serve(guard(upstream, mode='monitor', sample=0)).url}/v1"
    )
    upstream.reply = chat_only(lambda body: "It is Paris.")
    assert await client.stream() == "It is Paris." and upstream.requests[0]["stream"]
    upstream.reply = chat_only(tool_loop)
    assert await client.run(tools=[weather]) == "Sunny in Paris"


async def test_tool_loop(client, upstream):
    upstream.reply = tool_loop
    assert await client.run(tools=[weather]) == "Sunny in Paris"


async def test_structured_answer_is_checked(client, upstream):
    upstream.reply = structured(lambda body: "Paris")
    assert await client.run(output_type=City) == City(name="Paris")
    numbers = count(1000)
    upstream.reply = structured(lambda body: str(next(numbers)) if is_probe(body) else SECRET)
    with pytest.raises(client.refusal, match=UNSURE):
        await client.run(output_type=City)
