"""The model that wrote a draft judges it, and no other model gets the sources."""

import pytest
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import ConfigurableField, RunnableBranch, RunnableLambda

from guardrail import PolicyError
from guardrail.adapters.langchain import guarded
from guardrail.checkers.prompts import Prompt
from tests.adapters.langchain.judge.support import (
    AS_GIVEN,
    ASKED,
    PAGE,
    TRUE,
    Around,
    agent,
    assert_trimmed,
    failure_of,
    formats,
    judged,
    sources_in,
    streamed,
    without_formats,
)
from tests.adapters.langchain.support import QUESTION as ABOUT_A_BOOK
from tests.adapters.langchain.support import chat_model, decision_of, guesses
from tests.adapters.langchain.test_leaks import THREAD
from tests.upstream import Upstream, failure


@pytest.fixture
def other(upstream):
    """Another provider, with the same names for its models."""
    with Upstream() as server:
        server.reply = upstream.reply
        yield server


@pytest.mark.parametrize("blocking", [True, False], ids=["sync", "async"])
async def test_own_model_judges_and_the_presets_is_not_called(
    wrap, guard, blocking, chat, upstream, other, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    assert_trimmed(await streamed(wrap(chat, guard), ASKED, blocking=blocking))
    draft, *rest = upstream.requests
    assert bool(draft.get("stream")) == guard.streams
    assert rest == judged(upstream)
    assert len(rest) in ((1, 2) if guard.streams else (1,))
    assert all(body["model"] == "mock" and "Rotterdam" in sources_in(body) for body in rest)
    assert other.requests == []


async def test_own_model_judges_the_probes_of_a_request_with_no_facts(
    wrap, chat, upstream, rag, call
):
    upstream.reply = guesses(lambda name: f"It was written by the novelist {name}.")
    reply = await call(wrap(chat, rag), [HumanMessage(ABOUT_A_BOOK)])
    assert decision_of(reply)["rule"] == "unstable"
    assert any(Prompt.read(body["messages"]).others for body in judged(upstream))


def alternatives(default, **others):
    return default.configurable_alternatives(ConfigurableField("llm"), **others)


def by_function(used, unused):
    return RunnableLambda(lambda messages: used if messages else unused)


CHOICES = {
    "first branch": lambda used, unused: RunnableBranch((bool, used), unused),
    "last branch": lambda used, unused: RunnableBranch((lambda _: False, unused), used),
    "function": by_function,
    "primary": lambda used, unused: used.with_fallbacks([unused]),
    "primary chain": lambda used, unused: (AS_GIVEN | used).with_fallbacks([AS_GIVEN | unused]),
    "default": lambda used, unused: alternatives(used, far=unused),
    "alternative": lambda used, unused: alternatives(unused, near=used),
    "built on demand": lambda used, unused: alternatives(unused, near=lambda: used),
}


@pytest.mark.parametrize("choice", CHOICES)
async def test_sources_go_only_to_the_model_that_was_asked(choice, guard, chat, upstream, other):
    upstream.judge = without_formats  # a failure, on which a fallback would step in
    chain = AS_GIVEN | CHOICES[choice](chat, chat_model(other))
    chosen = {"llm": "near"} if choice in ("alternative", "built on demand") else {}
    config = {"configurable": THREAD["configurable"] | chosen}
    assert_trimmed(await streamed(guarded(chain, guard), ASKED, config))
    assert judged(upstream)
    assert other.requests == []


async def test_alternative_that_the_chain_itself_chooses(chat, upstream, other, rag, call):
    chain = (AS_GIVEN | alternatives(chat_model(other), near=chat)).with_config(llm="near")
    assert_trimmed(await call(guarded(chain, rag), ASKED))
    assert other.requests == []


@pytest.mark.parametrize("chosen", [True, False])
def test_branches_that_bind_one_client_to_two_providers(chosen, chat, upstream, rag):
    near, far = (chat.bind(extra_body={"provider": name}) for name in ("near", "far"))
    assert_trimmed(guarded(RunnableBranch((lambda _: chosen, near), far), rag).invoke(ASKED))
    assert [body["provider"] for body in upstream.requests] == ["near" if chosen else "far"] * 2


async def test_fallback_that_wrote_the_draft_judges_it(chat, upstream, other, rag, call):
    other.reply = lambda body: failure(500)
    primary = chat_model(other)
    for app in (
        guarded(primary.with_fallbacks([chat]), rag),
        agent(primary, rag, ModelFallbackMiddleware(chat)),
    ):
        other.judge = other.reply
        assert_trimmed(await call(app, ASKED))
    assert len(judged(upstream)) == 2


@pytest.mark.parametrize("writer", ["hidden model", "no model"])
def test_check_fails_rather_than_ask_a_model_of_another_branch(writer, chat, other, rag):
    hidden = {"hidden model": chat.invoke, "no model": lambda _: AIMessage(TRUE)}
    chain = RunnableBranch((bool, lambda messages: hidden[writer](messages)), chat_model(other))
    assert "cannot reach a model" in failure_of(rag, guarded(chain, rag).invoke(ASKED))
    assert other.requests == []


@pytest.mark.parametrize("named", [[], [PAGE + " We never close."]], ids=["direct", "handler"])
def test_fallback_middleware_gets_no_sources_when_the_judge_fails(
    named, chat, upstream, other, rag
):
    upstream.judge = without_formats
    app = agent(chat, rag, ModelFallbackMiddleware(chat_model(other)))
    assert_trimmed(app.invoke(ASKED, {"metadata": {"guardrail_context": named or None}}))
    assert formats(upstream) == [True, False]
    assert other.requests == []


def test_model_that_inner_middleware_chose_judges(chat, upstream, other, rag):
    app = agent(chat_model(other), rag, Around(lambda request: request.override(model=chat)))
    assert_trimmed(app.invoke(ASKED))
    assert other.requests == []


def test_inner_middleware_cannot_give_the_sources_to_another_model(chat, other, rag):
    def by_length(request):
        return request.override(model=chat) if len(request.messages) < 3 else request

    reply = agent(chat_model(other), rag, Around(by_length)).invoke(ASKED)
    assert "cannot reach a model" in failure_of(rag, reply)
    assert other.requests == []


def test_chain_with_no_chat_model_is_refused_with_the_ways_out(chat, upstream):
    hidden = {"it": chat}
    chain = RunnableLambda(lambda messages: hidden["it"].invoke(messages))
    with pytest.raises(PolicyError, match=r"no chat model.*`model` block.*local checker"):
        guarded(chain, "rag")
    assert upstream.requests == []
    rules = [{"when": {"unsupported": {"above": 0.5}}, "action": "trim"}]
    for checker in ("words", {"name": "model", "model": upstream.model}):
        policy = {"detectors": {"grounding": {"checker": checker}}, "rules": rules}
        assert_trimmed(guarded(chain, policy).invoke(ASKED))
    assert len(judged(upstream)) == 1
