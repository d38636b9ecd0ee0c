"""What the wrappers tell the guard of a model's settings, its prompt, its tokens and its pauses."""

import math

import pytest
from langchain_core.language_models import FakeListLLM
from langchain_core.runnables import RunnableLambda

from guardrail import Guard, ModelError
from guardrail.adapters.langchain import guarded
from tests.adapters.langchain.support import QUESTION, decision_of
from tests.policies import policy
from tests.upstream import completion, failure


def test_detector_gets_log_probabilities_and_the_caller_does_not(wrap, chat, upstream):
    reply, token = completion("Eliot"), {"token": "Eliot", "logprob": math.log(0.75)}
    reply.body["choices"][0]["logprobs"] = {"content": [token | {"top_logprobs": [token]}]}
    upstream.reply = lambda body: reply if body.get("logprobs") else "Eliot"
    rules = [{"when": {"surprise": {"above": 0.5}}, "action": "abstain"}]
    guard = Guard({"detectors": {"logprobs": {}}, "rules": rules})
    message = wrap(chat, guard).invoke(QUESTION)
    assert decision_of(message)["signals"]["surprise"] == pytest.approx(0.25)
    assert "logprobs" not in message.response_metadata


def test_cached_tokens_are_counted(wrap, chat, upstream, guard):
    upstream.reply = lambda body: reply
    reply = completion("Eliot")
    reply.body["usage"]["prompt_tokens_details"] = {"cached_tokens": 3}
    decision = decision_of(wrap(chat, guard).invoke(QUESTION))
    assert decision["usage"]["cached_tokens"] == 3 * len(upstream.requests)


def test_pause_that_a_provider_asks_for_holds_for_later_calls(wrap, chat, upstream):
    upstream.reply = lambda body: failure(429, headers={"Retry-After": "600"})
    safe = wrap(chat, Guard(policy(wait_for_draft=True)))
    for _ in range(3):
        with pytest.raises(ModelError) as raised:
            safe.invoke(QUESTION)
        assert raised.value.status == 429
    assert len(upstream.requests) == 1


def test_settings_are_the_writers_and_not_a_later_models(chat, upstream, guard):
    upstream.reply = lambda body: "Eliot"

    def answer_and_file(question):
        text = chat.bind(temperature=0.2).invoke(question).text
        FakeListLLM(responses=["books"]).invoke(text, temperature=0.9)
        return text

    guarded(RunnableLambda(answer_and_file), guard).invoke(QUESTION)
    assert guard.audit.get(guard.audit.list()[0].id).settings["temperature"] == 0.2
