"""What the detector `logprobs` asks for is not the caller's, unless it asks too."""

import pytest

from guardrail import Guard
from tests.detectors.test_logprobs import POLICY, SURE, written
from tests.server.running import QUESTION


@pytest.fixture(params=["enforce", "shadow"])
def client(request, serve, upstream):
    upstream.reply = lambda body: written(SURE)
    return serve(Guard(POLICY | {"model": upstream.model, "mode": request.param})).openai


def test_a_caller_that_did_not_ask_gets_none(client):
    create = client.chat.completions.create
    [choice] = create(model="bot", messages=QUESTION).choices
    assert (choice.message.content, choice.logprobs) == ("Lima is in Peru.", None)
    chunks = create(model="bot", messages=QUESTION, stream=True)
    assert not any(choice.logprobs for chunk in chunks for choice in chunk.choices)
    assert not client.responses.create(model="bot", input=QUESTION).output[0].content[0].logprobs


@pytest.mark.parametrize("asked", [{}, {"top_logprobs": 1}])
def test_a_caller_gets_as_many_candidates_as_it_asked_for(client, asked):
    reply = client.chat.completions.create(model="bot", messages=QUESTION, logprobs=True, **asked)
    counts = [len(token.top_logprobs) for token in reply.choices[0].logprobs.content]
    assert counts == [len(asked)] * len(SURE)
