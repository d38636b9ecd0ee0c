"""What the adapter takes from LangChain and LangGraph where they have no public way to ask."""

import pytest
from langchain_core.callbacks import get_usage_metadata_callback
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint

from guardrail.adapters.langchain.hidden_calls import (
    Watcher,
    detached,
    has_checkpointer,
    quietly,
    uncounted,
)
from guardrail.adapters.langchain.runnables import name_of, serialized_of, uses_responses_api
from guardrail.values.request import Request
from tests.adapters.langchain.support import PROMPT, QUESTION

THREAD = {"configurable": {"thread_id": "1"}}


@pytest.mark.parametrize("saver", [None, InMemorySaver()], ids=["none", "memory"])
def test_checkpointer_is_found(saver):
    graph = entrypoint(checkpointer=saver)(lambda _: has_checkpointer())
    assert graph.invoke("", THREAD) is (saver is not None)


def test_detached_config_has_nothing_of_the_graph():
    graph = entrypoint(checkpointer=InMemorySaver())(lambda _: list(detached()["configurable"]))
    assert graph.invoke("", THREAD) == ["thread_id"]


def test_token_counter_misses_only_the_uncounted_call(chat):
    with get_usage_metadata_callback() as counter:
        with uncounted():
            chat.invoke(QUESTION)
        counted = chat.invoke(QUESTION)
    assert counter.usage_metadata["mock"]["total_tokens"] == counted.usage_metadata["total_tokens"]


def test_name_is_the_one_that_the_model_tells_tracers(chat):
    assert name_of(PROMPT | chat.bind(model="other")) == "other"


def test_model_tells_callbacks_its_own_serialized_form(chat):
    watcher = Watcher(Request.of(QUESTION))
    with quietly(detached(), watcher):
        chat.invoke(QUESTION)
        list(chat.stream(QUESTION))
    assert [run.serialized is serialized_of(chat) for run in watcher.runs.values()] == [True, True]


def test_route_to_the_responses_api_is_known(chat):
    assert uses_responses_api(chat, {"tools": [{"type": "web_search"}]})
    assert not uses_responses_api(chat, dict(chat))
