"""Probes are separate observations behind a cache, and a hit never skips the audit row."""

import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.runnables import RunnableLambda

from guardrail import Guard, PolicyError
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from tests.adapters.langchain.support import INPUT, PROMPT, QUESTION, Author, chat_model
from tests.policies import policy

ENTRIES = {
    "chain": lambda chat, guard: guarded(PROMPT | chat, guard).invoke(INPUT),
    "nested chain": lambda chat, guard: guarded(
        PROMPT | {"a": chat.bind_tools([Author]).with_fallbacks([chat]).with_retry()}, guard
    ).invoke(INPUT),
    "chat model": lambda chat, guard: GuardedChatModel(model=chat, guard=guard).invoke(QUESTION),
    "middleware": lambda chat, guard: create_agent(
        chat, middleware=[GuardMiddleware(guard)]
    ).invoke({"messages": [QUESTION]}),
    "guard": lambda chat, guard: guard.using(chat).ask(QUESTION),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("where", ["global", "on the model"])
def test_cache_answers_drafts_only(upstream, entry, where, request):
    cache = request.getfixturevalue("llm_cache") if where == "global" else InMemoryCache()
    chat = chat_model(upstream, cache=None if where == "global" else cache)
    guard = Guard(policy({"perturber": "resample"}))
    for _ in range(2):
        ENTRIES[entry](chat, guard)
    assert len(upstream.requests) == 1 + 4 + 4
    assert len(cache._cache) == 1
    assert [row.checked for row in guard.audit.list()] == [True, True]
    assert chat.cache is not False


def test_cached_probe_that_a_function_hides_is_a_failed_check(chat, guard, llm_cache):
    safe = guarded(RunnableLambda(lambda question: chat.invoke(question)), guard).as_decision()
    assert safe.invoke(QUESTION).action == "allow"
    again = safe.invoke(QUESTION)
    assert (again.action, again.checked) == ("abstain", False)
    assert "cache=False" in again.error


def test_cache_in_front_of_the_guard_is_refused(chat, guard):
    with pytest.raises(PolicyError, match="inner model"):
        GuardedChatModel(model=chat, guard=guard, cache=True)
