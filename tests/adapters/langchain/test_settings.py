"""What the wrappers tell the guard of a model's settings, its prompt, its tokens and its pauses."""

import pytest

from guardrail import Guard, ModelError
from tests.adapters.langchain.support import QUESTION, decision_of
from tests.policies import policy
from tests.upstream import completion, failure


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
