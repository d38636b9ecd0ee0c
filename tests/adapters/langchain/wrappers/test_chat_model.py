import base64
import io

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.callbacks import get_usage_metadata_callback
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.runnables import RunnableLambda
from PIL import Image

from guardrail import AnswerWithheld, Guard, PolicyError
from guardrail.adapters.langchain import GuardedChatModel
from tests.adapters.langchain.support import (
    DRAFT,
    PROMPT,
    QUESTION,
    Author,
    Spy,
    as_json,
    as_tool_call,
    asked,
    chat_model,
    decision_of,
    guesses,
    leaks,
    tool_call,
)
from tests.policies import on_disagreement, policy
from tests.upstream import completion, is_probe

METHODS = {"json_schema": as_json, "json_mode": as_json, "function_calling": as_tool_call}


class Echo(GenericFakeChatModel):
    """Always gives ``reply``, and keeps the messages as LangChain handed them over."""

    messages: object = None
    reply: AIMessage
    received: list

    def _generate(self, messages, **kwargs):
        self.received.append(messages)
        return GenericFakeChatModel(messages=iter([self.reply.model_copy()]))._generate(messages)


@pytest.fixture
def safe(chat, guard):
    return GuardedChatModel(model=chat, guard=guard)


async def test_probes_are_sampled_whatever_the_draft_used(upstream, guard, call):
    chat = chat_model(upstream, temperature=0)
    for model, arguments in [
        (chat, {}),
        (chat.bind(temperature=0), {}),
        (chat, {"temperature": 0}),
    ]:
        upstream.requests.clear()
        await call(GuardedChatModel(model=model, guard=guard), QUESTION, **arguments)
        assert sorted(body["temperature"] for body in upstream.requests) == [0] + [0.7] * 4
        assert len({body.get("seed") for body in upstream.requests}) == 5
    assert (chat.temperature, chat.seed) == (0, None)


def test_own_settings_reach_the_inner_model(chat, upstream, guard):
    GuardedChatModel(model=chat, guard=guard, max_tokens=7, stop=["."]).invoke(QUESTION)
    assert all((b["max_completion_tokens"], b["stop"]) == (7, ["."]) for b in upstream.requests)


def test_only_the_question_changes_and_provider_blocks_survive(guard):
    picture = io.BytesIO()
    Image.new("RGB", (4, 4)).save(picture, "PNG")
    data = base64.b64encode(picture.getvalue()).decode()
    others = [
        {"type": "image", "base64": data, "mime_type": "image/png"},
        {"type": "image_url", "image_url": f"data:image/png;base64,{data}"},
        {"type": "video", "url": "http://127.0.0.1:9/film.mp4"},
        {"document": {"source": {"bytes": b"\xff"}}},
    ]
    thinking = AIMessage([{"type": "thinking", "thinking": "Hm.", "signature": "s"}, "Hello."])
    history = [SystemMessage("Be brief."), HumanMessage("Hi."), thinking]
    text = {"type": "text", "text": QUESTION, "cache_control": {"type": "ephemeral"}}
    model = Echo(reply=AIMessage("Eliot"), received=[])
    reply = GuardedChatModel(model=model, guard=guard).invoke(
        [*history, HumanMessage([*others, text])]
    )
    assert all(sent[:3] == history and sent[3].content[:4] == others for sent in model.received)
    assert all("cache_control" in sent[3].content[4] for sent in model.received)
    assert len({sent[3].text for sent in model.received}) == 5
    assert len(guard.audit.get(decision_of(reply)["id"]).images) == 2


def test_allowed_message_is_the_models_own(guard):
    reply = AIMessage("Eliot", id="m1", name="bot", response_metadata={"region": "eu"})
    safe = GuardedChatModel(model=Echo(reply=reply, received=[]), guard=guard)
    for message in (safe.invoke(QUESTION), next(safe.stream(QUESTION))):
        assert (message.id, message.name, message.response_metadata["region"]) == (
            "m1",
            "bot",
            "eu",
        )
    assert reply.response_metadata == {"region": "eu"}


def test_text_beside_a_tool_call_is_dropped_and_other_blocks_stay(guard):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    calls = [{"name": "search", "args": {}, "id": "1"}]
    model = Echo(reply=AIMessage([thinking, DRAFT], tool_calls=calls), received=[])
    message = GuardedChatModel(model=model, guard=guard).invoke(QUESTION)
    assert (message.content, message.tool_calls[0]["id"]) == ([thinking], "1")


def test_broken_tool_call_is_not_repaired_by_streaming(safe, upstream):
    call = {"id": "1", "type": "function", "function": {"name": "pay", "arguments": '{"sum": 1'}}
    upstream.reply = lambda body: completion(None, "length", tool_calls=[call])
    chunk = next(safe.stream(QUESTION))
    assert (chunk.tool_calls, chunk.invalid_tool_calls[0]["args"]) == ([], '{"sum": 1')


def test_bound_tools_stay_guarded_and_stay_out_of_the_paraphrase_call(chat, upstream):
    upstream.reply = guesses()
    safe = GuardedChatModel(model=chat, guard=policy({"perturber": "paraphrase"}))
    assert decision_of(safe.bind_tools([Author]).invoke(QUESTION))["action"] == "abstain"
    for body in upstream.requests:
        assert ("tools" in body) != asked(body).startswith("Reword")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("include_raw", [False, True])
def test_structured_output_is_parsed_or_raises(safe, upstream, method, include_raw):
    structured = safe.with_structured_output(Author, method=method, include_raw=include_raw)
    upstream.reply = lambda body: METHODS[method]("Eliot")
    output = structured.invoke(QUESTION)
    assert (output["parsed"] if include_raw else output) == Author(name="Eliot")
    upstream.reply, spy = guesses(METHODS[method]), Spy()
    with pytest.raises(AnswerWithheld):
        structured.invoke(QUESTION, {"callbacks": [spy]})
    assert not leaks(spy.seen)


@pytest.mark.parametrize("method", METHODS)
def test_stronger_model_gives_the_structured_output(chat, upstream, method):
    weak, form = guesses(METHODS[method]), METHODS[method]
    upstream.reply = lambda body: form("Eliot") if body["model"] == "strong" else weak(body)
    rules = on_disagreement("escalate", to=upstream.model | {"name": "strong"})
    safe = GuardedChatModel(model=chat, guard=policy(rules=rules))
    assert safe.with_structured_output(Author, method=method).invoke(QUESTION).name == "Eliot"
    assert {"tool_choice", "response_format"} & upstream.requests[-1].keys()


@pytest.mark.parametrize(
    ("strategy", "form"), [(ToolStrategy, as_tool_call), (ProviderStrategy, as_json)]
)
def test_agents_structured_answer_is_checked(safe, upstream, strategy, form):
    def search() -> str:
        """Search the shelves."""
        return "nothing"

    answer = guesses(form)
    upstream.reply = lambda b: answer(b) if len(b["messages"]) > 1 else tool_call("search")
    with pytest.raises(AnswerWithheld):
        create_agent(safe, [search], response_format=strategy(Author)).invoke(
            {"messages": [QUESTION]}
        )
    assert sum(map(is_probe, upstream.requests)) == 4


def test_raising_form_falls_back_to_another_model(chat, upstream, guard):
    upstream.reply = guesses()
    safe = GuardedChatModel(model=chat, guard=guard, raise_on_withheld=True)
    other = GenericFakeChatModel(messages=iter(["Eliot"]))
    assert safe.with_fallbacks([other]).invoke(QUESTION).text == "Eliot"


def test_shadow_mode_serves_the_draft(chat, upstream):
    upstream.reply = guesses()
    message = GuardedChatModel(model=chat, guard=policy(mode="shadow")).invoke(QUESTION)
    assert (message.text, decision_of(message)["action"]) == (DRAFT, "abstain")


@pytest.mark.parametrize("reply", [lambda body: "Eliot", guesses()], ids=["allowed", "withheld"])
def test_token_counter_sees_each_call_once(safe, upstream, reply):
    upstream.reply = reply
    with get_usage_metadata_callback() as counter:
        message = safe.invoke(QUESTION)
    assert counter.usage_metadata["mock"]["input_tokens"] == 50
    assert message.usage_metadata["input_tokens"] == 10


async def test_user_is_recorded_however_the_model_is_called(safe, guard):
    config = {"metadata": {"guardrail_user": "u17"}}
    nested = RunnableLambda(lambda question: safe.invoke(question))
    for model in (safe, safe.bind_tools([Author]), nested):
        model.invoke(QUESTION, config)
        list(model.stream(QUESTION, config))
        [event async for event in model.astream_events(QUESTION, config)]
    assert [guard.audit.get(row.id).user for row in guard.audit.list()] == ["u17"] * 9


def test_model_that_cannot_work_is_refused(chat, guard):
    with pytest.raises(PolicyError, match=r"use guarded\("):
        GuardedChatModel(model=PROMPT | chat, guard=guard)
    with pytest.raises(PolicyError, match="output head"):
        GuardedChatModel(model=chat, guard=Guard({"detectors": {"euq": {}}}))


def test_binding_that_would_bypass_the_guard_is_refused(guard):
    class Opaque(Echo):
        def bind_tools(self, tools, **kwargs):
            return RunnableLambda(lambda messages: self.invoke(messages))

    safe = GuardedChatModel(model=Opaque(reply=AIMessage("x"), received=[]), guard=guard)
    with pytest.raises(PolicyError, match="bypass"):
        safe.bind_tools([Author])
