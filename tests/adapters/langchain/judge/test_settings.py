"""The judge's call has the guard's own settings, and adapts to those that a server refuses."""

import pytest
from langchain_core.runnables import ConfigurableField

from guardrail import Guard, ModelError
from guardrail.adapters.langchain import GuardedChatModel, guarded
from guardrail.adapters.openai import OpenAIModel
from tests.adapters.langchain.judge.support import (
    ASKED,
    OVERFLOW,
    PAGE,
    QUESTION,
    TOOLS,
    WRAPPERS,
    agent,
    assert_only_our_form,
    assert_trimmed,
    failure_of,
    formats,
    judged,
    without_formats,
)
from tests.adapters.langchain.support import Author, as_json, chat_model, decision_of
from tests.upstream import by_words, completion, failure

FORM = {"stop": ["}"], "logit_bias": {7: -100}, "max_tokens": 60}
HOSTED = {"web_search_options": {"search_context_size": "low"}}
SHAPED = {
    "bound": lambda server: chat_model(server).bind(**FORM, **HOSTED, **TOOLS),
    "built in": lambda server: chat_model(server, **FORM, model_kwargs=HOSTED | TOOLS),
    "extra body": lambda server: chat_model(server, extra_body=FORM | HOSTED | TOOLS),
    "format": lambda server: chat_model(
        server, model_kwargs={"response_format": {"type": "text"}}, streaming=True
    ),
    "grammar": lambda server: chat_model(server, extra_body={"guided_regex": ".*"}),
    "thinking": lambda server: chat_model(server, extra_body={"thinking": {"budget_tokens": 9000}}),
}


@pytest.mark.parametrize("shaped", SHAPED)
async def test_judge_has_our_format_and_none_of_the_callers(wrap, shaped, upstream, rag, call):
    assert_trimmed(await call(wrap(SHAPED[shaped](upstream), rag), ASKED))
    draft, judging = upstream.requests
    assert draft.keys() & {"stop", "response_format", "guided_regex", "thinking"}
    assert_only_our_form(judging)


def test_judge_has_nothing_of_what_one_call_or_the_agent_adds(chat, upstream, rag):
    def look_up() -> str:
        """Read the handbook."""

    model = GuardedChatModel(model=chat, guard=rag, stop=["}"], max_tokens=60)
    assert_trimmed(model.bind_tools([look_up]).invoke(ASKED, **HOSTED))
    assert_trimmed(guarded(chat, rag).invoke(ASKED, **FORM, **TOOLS))
    assert_trimmed(agent(chat, rag, tools=[look_up], system_prompt="Be brief.").invoke(ASKED))
    assert len(judged(upstream)) == 3
    for body in judged(upstream):
        assert_only_our_form(body)


def test_structured_answer_is_judged_in_our_format(chat, upstream, rag):
    upstream.reply = lambda body: as_json("Rotterdam")
    author = Author(name="Rotterdam")
    model = GuardedChatModel(model=chat, guard=rag)
    assert model.with_structured_output(Author).invoke(ASKED) == author
    assert guarded(chat.with_structured_output(Author), rag).invoke(ASKED) == author
    assert len(judged(upstream)) == 2
    for body in judged(upstream):
        assert_only_our_form(body)


def test_judge_keeps_what_routes_the_call(wrap, chat, upstream, rag):
    routed = chat.bind(model="large", extra_body={"provider": {"only": ["near"]}})
    assert_trimmed(wrap(routed, rag).invoke(ASKED))
    [body] = judged(upstream)
    assert (body["model"], body["provider"]) == ("large", {"only": ["near"]})


async def test_refused_format_is_left_out_from_then_on(wrap, chat, upstream, rag, call):
    upstream.judge = without_formats
    app = wrap(chat, rag)
    for _ in range(2):
        assert_trimmed(await call(app, ASKED))
    assert formats(upstream) == [True, False, False]


def test_refused_format_is_remembered_of_a_model_that_each_call_builds(chat, upstream, rag):
    upstream.judge = without_formats
    app = guarded(chat.configurable_fields(model_name=ConfigurableField("name")), rag)
    for _ in range(2):
        assert_trimmed(app.invoke(ASKED, {"configurable": {"name": "large"}}))
    assert formats(upstream) == [True, False, False]
    assert {body["model"] for body in upstream.requests} == {"large"}


def test_reply_that_is_cut_off_is_no_refusal_of_the_format(wrap, chat, upstream, rag):
    upstream.judge = lambda body: completion('{"id": ', "length")
    assert "max_tokens cut it off" in failure_of(rag, wrap(chat, rag).invoke(ASKED))
    assert formats(upstream) == [True, True]


async def test_context_overflow_names_its_cause(wrap, chat, upstream, rag, call):
    upstream.judge = lambda body: OVERFLOW
    reply = await call(wrap(chat, rag), ASKED)
    assert "does not fit its context window" in failure_of(rag, reply)
    assert formats(upstream) == [True]
    upstream.reply = upstream.judge
    with pytest.raises(ModelError, match="does not fit its context window"):
        await call(wrap(chat, rag), ASKED)


def cap_of(body):
    return body.get("max_tokens") or body.get("max_completion_tokens")


@pytest.fixture(params=[*WRAPPERS, "OpenAIModel"])
def action_of(request, upstream):
    """Asks the question through each wrapper, and through the OpenAI adapter."""
    if request.param in WRAPPERS:
        wrapped = WRAPPERS[request.param](chat_model(upstream), Guard("rag"))
        return lambda: decision_of(wrapped.invoke(ASKED))["action"]
    guard = Guard("rag", model=OpenAIModel("mock", base_url=upstream.url))
    return lambda: guard.ask(QUESTION, context=[PAGE]).action


def test_judge_that_spends_its_cap_on_reasoning_gets_more_from_then_on(action_of, upstream):
    upstream.judge = lambda b: by_words(b) if cap_of(b) > 4096 else completion("", "length")
    assert [action_of(), action_of()] == ["trim", "trim"]
    first, *later = map(cap_of, judged(upstream))
    assert later == [first + 4096] * 2


@pytest.mark.parametrize(
    "complaint",
    [
        "`temperature` may only be set to 1 when thinking is enabled.",
        "invalid temperature: only 1 is allowed for this model",
    ],
)
def test_judge_is_asked_again_without_a_refused_temperature(action_of, upstream, complaint):
    upstream.judge = lambda b: failure(400, complaint) if "temperature" in b else by_words(b)
    assert action_of() == "trim"
    assert ["response_format" in body for body in judged(upstream)] == [True, True]


@pytest.mark.parametrize("param", ["max_tokens", None])
def test_judge_is_asked_again_without_a_cap_over_the_servers_limit(action_of, upstream, param):
    refusal = failure(400, "max_tokens is too large. This model supports at most 99.", param=param)
    upstream.judge = lambda body: refusal if cap_of(body) else by_words(body)
    assert action_of() == "trim"
    assert ["response_format" in body for body in judged(upstream)] == [True, True]
