"""Fixtures for the tests of the judge under LangChain."""

import pytest

from guardrail import Guard
from tests.adapters.langchain.judge.support import INVENTED, TRUE, WRAPPERS, rag_with


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    return WRAPPERS[request.param]


@pytest.fixture(autouse=True)
def half_true(upstream):
    upstream.reply = lambda body: f"{TRUE} {INVENTED}"


@pytest.fixture
def rag():
    return Guard("rag")


@pytest.fixture(params=["whole", "sentences"])
def guard(request):
    return Guard("rag") if request.param == "whole" else rag_with(stream="sentences")
