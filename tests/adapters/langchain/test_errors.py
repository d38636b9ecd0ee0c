"""The guard among LangChain's retries and fallbacks."""

import pickle
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware
from langchain_core import exceptions as kinds
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.runnables import RunnableLambda

from guardrail import AnswerWithheld, Guard, InputError, ModelError
from guardrail.adapters.langchain import GuardMiddleware, guarded
from tests.adapters.langchain.support import (
    DRAFT,
    QUESTION,
    answering,
    chat_model,
    decision_of,
    guesses,
    leaks,
)
from tests.policies import on_disagreement, policy
from tests.upstream import completion, failure


@pytest.fixture
def once():
    return Guard(policy(limits={"retries": 0}, wait_for_draft=True))


def retrying(chat, guard):
    retry = ModelRetryMiddleware(initial_delay=0, on_failure="error")
    middleware = [retry, GuardMiddleware(guard, raise_on_withheld=True)]
    return answering(create_agent(chat, middleware=middleware))


def test_decision_is_not_retried(chat, upstream):
    upstream.reply = guesses()
    guard = Guard(policy(rules=on_disagreement("escalate")))
    with pytest.raises(AnswerWithheld) as raised:
        retrying(chat, guard).invoke(QUESTION)
    assert [entry.decision.id for entry in guard.audit.entries()] == [raised.value.decision.id]


@pytest.mark.parametrize(("status", "calls"), [(401, 1), (400, 1), (503, 3)])
def test_only_a_passing_failure_is_retried(status, calls, chat, upstream, once):
    upstream.reply = lambda body: failure(status)
    with pytest.raises(ModelError):
        retrying(chat, once).invoke(QUESTION)
    assert len(upstream.requests) == calls


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (failure(401, DRAFT), kinds.ModelAuthenticationError),
        (failure(429, DRAFT), kinds.ModelRateLimitError),
        (failure(400, f"prompt is too long: {DRAFT}"), kinds.ContextOverflowError),
    ],
)
def test_failure_is_ours_and_langchain_s_kind(reply, kind, wrap, chat, upstream, once):
    upstream.reply = lambda body: reply
    with pytest.raises(kind) as raised:
        wrap(chat, once).invoke(QUESTION)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert isinstance(error, ModelError)
        assert isinstance(error, kind)
        assert (error.status, leaks(error, vars(error))) == (reply.status, [])


def test_typed_fallback_takes_over(chat, upstream, once):
    upstream.reply = lambda body: failure(400, "prompt is too long")
    either = guarded(chat, once).with_fallbacks(
        [RunnableLambda(lambda _: "longer")], exceptions_to_handle=(kinds.ContextOverflowError,)
    )
    assert either.invoke(QUESTION) == "longer"


def test_status_is_found_on_the_error_that_google_s_wraps(once):
    class ClientError(Exception):
        code = 400

    class Gemini(GenericFakeChatModel):
        def _generate(self, *args, **kwargs):
            raise kinds.ModelInvalidRequestError("Error calling model") from ClientError()

    with pytest.raises(ModelError) as raised:
        guarded(Gemini(messages=iter([])), once).invoke(QUESTION)
    assert raised.value.status == 400


def test_fragment_that_ends_in_an_error_is_a_failed_draft(wrap, chat, upstream, once):
    upstream.reply = lambda body: completion(DRAFT, "error")
    with pytest.raises(ModelError, match="broke off") as raised:
        wrap(chat, once).invoke(QUESTION)
    assert not leaks(raised.value)


def test_several_choices_are_refused_before_any_is_paid_for(wrap, upstream, guard):
    with pytest.raises(InputError, match="leave out n"):
        wrap(chat_model(upstream, n=3), guard).invoke(QUESTION)
    assert upstream.requests == []


WITH_BACKUP = {
    "model": lambda chat, backup, guard: guarded(chat.with_fallbacks([backup]), guard),
    "agent": lambda chat, backup, guard: answering(
        create_agent(chat, middleware=[GuardMiddleware(guard), ModelFallbackMiddleware(backup)])
    ),
}


@pytest.mark.parametrize("build", WITH_BACKUP)
def test_decision_names_the_backup_and_counts_every_call(build, chat, upstream, guard):
    upstream.reply = lambda body: "Eliot" if body["model"] == "backup" else failure(503)
    safe = WITH_BACKUP[build](chat, chat_model(upstream, "backup"), guard)
    decision = decision_of(safe.invoke(QUESTION))
    assert (decision["model"], decision["calls"], len(upstream.requests)) == ("backup", 10, 10)
    upstream.reply = lambda body: "Eliot"
    assert decision_of(safe.invoke(QUESTION))["model"] == "mock"


def test_backup_does_not_borrow_the_certificate(chat, upstream):
    upstream.reply = lambda body: "Eliot" if body["model"] == "backup" else failure(503)
    certified = Path(__file__).parents[2] / "released/bb7c217/policy.yaml"
    safe = guarded(chat.with_fallbacks([chat_model(upstream, "backup")]), certified)
    notes = decision_of(safe.invoke(QUESTION))["notes"]
    assert "the calibration was not made for backup, and certifies nothing of it" in notes
