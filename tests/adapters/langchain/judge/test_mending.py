"""Mended answers, citations and the one retry of a doubted tool call, in every wrapper."""

import json
from typing import Literal

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_anthropic import ChatAnthropic
from langchain_core.callbacks import get_usage_metadata_callback
from langchain_core.messages import convert_to_messages
from langchain_core.output_parsers import JsonOutputParser
from langchain_core.runnables import ConfigurableField, RunnablePassthrough
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from guardrail import AnswerWithheld, Guard
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from tests import claude
from tests.adapters import shop
from tests.adapters.langchain.judge.support import AS_GIVEN, WRAPPERS, rag_with, streamed
from tests.adapters.langchain.support import Spy, chat_model, decision_of
from tests.adapters.langchain.test_leaks import THREAD
from tests.adapters.shop import PAGE, REFUND, RIGHT, WRONG, leaks
from tests.adapters.test_anthropic import THINKS, clerk
from tests.upstream import Raw, is_judging

ASKED = convert_to_messages(shop.ASKED)


class Delivery(BaseModel):
    """What delivery costs."""

    days: int
    cost: str


class Dear(Delivery):
    """A schema that the mended answer breaks."""

    cost: Literal["849 euros", "9 euros"]


@pytest.fixture
def rag(upstream):
    upstream.judge = shop.judge
    return Guard("rag")


def refunding(wrapper, model, guard, paid, **options):
    def refund(amount: float) -> str:
        """Pay money back."""
        paid.append(amount)
        return "refunded"

    middleware = [GuardMiddleware(guard, **options)] if wrapper == "middleware" else []
    model = model if middleware else GuardedChatModel(model=model, guard=guard)
    return create_agent(model, [refund], middleware=middleware, checkpointer=InMemorySaver())


def amounts(message):
    return [call["args"]["amount"] for call in message.tool_calls]


@pytest.mark.parametrize("stream", ["whole", "sentences"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
async def test_answer_is_mended_and_cited(wrapper, stream, chat, upstream):
    upstream.reply, upstream.judge, spy = lambda body: WRONG, shop.judge, Spy()
    wrapped = WRAPPERS[wrapper](chat, rag_with(stream=stream))
    config = {"callbacks": [spy], "metadata": {"guardrail_context": [PAGE]}}
    reply = await streamed(wrapped, ASKED, config)
    decision = decision_of(reply)
    assert (reply.text, decision["action"], leaks(reply, spy.seen)) == (RIGHT, "revise", [])
    cited = [(reply.text[c["start"] : c["end"]], c["passage"]) for c in decision["citations"]]
    assert cited == [("Delivery takes 3 days.", 0), ("It costs 5 euros.", 0)]


def in_an_agent(chat, schema, guard):
    settings = {"response_format": ProviderStrategy(schema), "middleware": [GuardMiddleware(guard)]}
    state = create_agent(chat, **settings).invoke({"messages": ASKED})
    assert leaks(state) == []
    return state["structured_response"]


STRUCTURED = {
    "middleware": in_an_agent,
    "chat model": lambda chat, schema, guard: (
        GuardedChatModel(model=chat, guard=guard).with_structured_output(schema).invoke(ASKED)
    ),
    "chain": lambda chat, schema, guard: guarded(
        AS_GIVEN | chat.with_structured_output(schema), guard
    ).invoke(ASKED),
}


@pytest.mark.parametrize("wrapper", STRUCTURED)
def test_mended_json_is_parsed_again_or_withheld(wrapper, chat, upstream, rag):
    upstream.reply = lambda body: json.dumps({"days": 3, "cost": "849 euros"})
    assert STRUCTURED[wrapper](chat, Delivery, rag) == Delivery(days=3, cost="5 euros")
    with pytest.raises(AnswerWithheld):
        STRUCTURED[wrapper](chat, Dear, rag)


def test_mended_output_of_a_parser_loses_the_raw_reply(chat, upstream, rag):
    upstream.reply = lambda body: json.dumps({"days": 3, "cost": "849 euros"})
    chain = AS_GIVEN | chat | {"parsed": JsonOutputParser(), "raw": RunnablePassthrough()}
    output = guarded(chain, rag, output_key="parsed").invoke(ASKED)
    assert output == {"parsed": {"days": 3, "cost": "5 euros"}, "raw": None}


@pytest.mark.parametrize("stream", ["whole", "sentences"])
@pytest.mark.parametrize("wrapper", ["middleware", "chat model"])
def test_agent_runs_only_the_second_calls(wrapper, stream, chat, upstream):
    upstream.reply, upstream.judge = shop.clerk((5, 849), (5, 84.9)), shop.judge
    agent, spy = refunding(wrapper, chat, rag_with(stream=stream), paid := []), Spy()
    config = THREAD | {"callbacks": [spy]}
    seen = list(agent.stream({"messages": ASKED}, config, stream_mode=["messages", "updates"]))
    history = list(agent.get_state_history(THREAD))
    assert (sorted(paid), leaks(seen, spy.seen, history)) == ([5, 84.9], [])
    assert decision_of(history[0].values["messages"][2])["retried"]
    _, retry, after = (each for each in upstream.requests if not is_judging(each))
    assert [m["role"] for m in retry["messages"][2:]] == ["assistant", "tool", "tool"]
    assert (shop.REASON in str(retry), leaks(after)) == (True, [])


@pytest.mark.parametrize("wrapper", ["middleware", "chat model"])
async def test_no_call_runs_while_one_stays_in_doubt(wrapper, chat, upstream, rag):
    upstream.reply = shop.clerk((5, 849), (5, 849))
    state = await refunding(wrapper, chat, rag, paid := []).ainvoke({"messages": ASKED}, THREAD)
    reply = state["messages"][-1]
    assert (paid, reply.tool_calls, leaks(state)) == ([], [], [])
    assert (decision_of(reply)["released"], decision_of(reply)["retried"]) == (False, True)


@pytest.mark.parametrize(("verdict", "run"), [("approve", [5, 849.5]), ("reject", [])])
def test_calls_that_stay_in_doubt_wait_for_a_person(chat, upstream, verdict, run):
    upstream.reply, upstream.judge = shop.clerk((849,), (5, 849.5)), shop.judge
    guard = rag_with(rules=[{"when": {"unsupported": {"above": 0.5}}, "action": "escalate"}])
    agent = refunding("middleware", chat, guard, paid := [], interrupt=True)
    paused = agent.invoke({"messages": ASKED}, THREAD)
    assert (paid, len(paused["__interrupt__"]), leaks(paused)) == ([], 1, [])
    agent.invoke(Command(resume={"verdict": verdict, "reviewer": "desk"}), THREAD)
    assert sorted(paid) == run


@pytest.mark.parametrize("wrapper", ["chain", "chat model"])
def test_bound_model_is_asked_again_and_each_call_counted(wrapper, chat, upstream, rag):
    upstream.reply, spy = shop.clerk(), Spy()
    with get_usage_metadata_callback() as counter:
        wrapped = WRAPPERS[wrapper](chat.bind_tools([REFUND]), rag)
        reply = wrapped.invoke(ASKED, {"callbacks": [spy]})
    assert (amounts(reply), leaks(reply, spy.seen)) == ([84.9], [])
    assert upstream.requests[2]["tools"] == upstream.requests[0]["tools"]
    assert counter.usage_metadata["mock"]["input_tokens"] == 40


def test_call_that_the_chain_edits_is_withheld(chat, upstream):
    def doubled(message):
        return message.model_copy(update={"tool_calls": message.tool_calls * 2})

    upstream.reply, upstream.judge = shop.clerk(), shop.judge
    chain = guarded(AS_GIVEN | chat.bind_tools([REFUND]) | doubled, rag_with(on_error="allow"))
    reply = chain.invoke(ASKED)
    assert (reply.tool_calls, len(upstream.requests), leaks(reply)) == ([], 2, [])


@pytest.mark.parametrize(
    "keys", [{"mode": "shadow"}, {"unchecked_tools": ["ref*"]}], ids=["shadow", "exempt"]
)
def test_call_is_not_sent_back(chat, upstream, keys):
    upstream.reply, upstream.judge = shop.clerk(), shop.judge
    refunding("middleware", chat, rag_with(**keys), paid := []).invoke({"messages": ASKED}, THREAD)
    assert paid == [849]


def test_claude_gets_its_thinking_back_for_the_retry_and_the_state_none_of_it():
    with claude.Claude() as server:
        server.says, server.judges = clerk, shop.verdicts
        address = server.url.removesuffix("/v1")
        model = ChatAnthropic(model="claude", base_url=address, api_key="test", max_retries=0)
        wrapped = GuardedChatModel(model=model.bind(**THINKS), guard="rag")
        reply = wrapped.bind_tools([REFUND]).invoke(ASKED)
    assert (amounts(reply), server.refusals) == ([84.9], [])
    assert "Zebedee" in str(server.requests[2]) and "misread" not in repr(reply)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_commentary_is_not_part_of_the_answer(wrapper, upstream, rag):
    def item(phase, text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return {"type": "message", "id": f"msg_{phase}", "phase": phase, "content": content}

    def response(*output):
        return Raw({"id": "resp_1", "model": "mock", "status": "completed", "output": output})

    upstream.reply = lambda b: response(item("commentary", WRONG), item("final_answer", RIGHT))
    upstream.judge = lambda body: response(item("final_answer", shop.judge(body)))
    reply = WRAPPERS[wrapper](chat_model(upstream, use_responses_api=True), rag).invoke(ASKED)
    assert (reply.text, reply.content[0]["phase"], leaks(reply)) == (RIGHT, "final_answer", [])


@pytest.mark.parametrize(("chosen", "name"), [("default", "mock"), ("other", "large")])
def test_row_names_the_alternative_that_answered(chat, upstream, rag, chosen, name):
    upstream.reply = lambda body: RIGHT
    field, other = ConfigurableField(id="llm"), chat_model(upstream, "large")
    chain = guarded(AS_GIVEN | chat.configurable_alternatives(field, other=other), rag)
    decision = decision_of(chain.invoke(ASKED, {"configurable": {"llm": chosen}}))
    assert rag.audit.get(decision["id"]).decision.model == decision["model"] == name


def test_marks_for_anthropic_reach_no_other_model(chat, upstream, rag):
    upstream.reply, mark = lambda body: RIGHT, {"anthropic": {"cache_control": {}}}
    document = {"type": "document", "source": {"type": "text", "data": PAGE}}
    content = [document, claude.text(shop.QUESTION) | mark]
    rag.using(chat).ask([{"role": "user", "content": content}], params={"tools": [REFUND | mark]})
    sent = upstream.requests[0]
    assert sent["messages"][0]["content"] == [claude.text(PAGE), claude.text(shop.QUESTION)]
    assert sent["tools"] == [REFUND]
