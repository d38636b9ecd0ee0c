import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.globals import set_llm_cache

from guardrail import Guard
from tests.adapters.langchain.support import WRAPPERS, chat_model
from tests.policies import policy


@pytest.fixture
def chat(upstream):
    return chat_model(upstream)


@pytest.fixture
def guard():
    return Guard(policy())


@pytest.fixture
def llm_cache():
    set_llm_cache(cache := InMemoryCache())
    yield cache
    set_llm_cache(None)


@pytest.fixture(params=["sync", "async"])
def call(request):
    """``await call(runnable, ...)`` invokes it in each of the two ways."""

    async def invoke(runnable, *args, **kwargs):
        if request.param == "sync":
            return runnable.invoke(*args, **kwargs)
        return await runnable.ainvoke(*args, **kwargs)

    return invoke


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    return WRAPPERS[request.param]
