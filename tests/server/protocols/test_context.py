import pytest

from tests.server.running import QUESTION, guard

PASSAGE = "The capital of France is Paris."


@pytest.fixture(params=["chat", "respond", "check"])
def send(request):
    def check(gateway, **fields):
        body = {"messages": QUESTION, "answer": "Paris", **fields}
        return gateway.http.post("/v1/check", json=body)

    def answer(gateway, **fields):
        return getattr(gateway, request.param)(**fields)

    return check if request.param == "check" else answer


def test_passages_come_before_the_question(serve, upstream, send):
    gateway = serve(guard(upstream))
    for context in (PASSAGE, [PASSAGE], [{"page_content": PASSAGE, "metadata": {}}]):
        assert send(gateway, guardrail={"context": context}).status_code == 200
    assert all(body["messages"][0]["content"].startswith(PASSAGE) for body in upstream.requests)
    assert upstream.requests and not any("guardrail" in body for body in upstream.requests)


def test_wrong_context_gets_its_cause_and_makes_no_call(serve, upstream, send):
    gateway = serve(guard(upstream, limits={"prompt_chars": 500}))
    for context, cause in [
        (7, "guardrail.context: a passage of the context is text"),
        ({"price": 3}, "Give structured data as JSON text"),
        ([PASSAGE, None], "not NoneType"),
        (["a"] * 1001, "over the limit of 1,000"),
        ("word " * 101, "limits.prompt_chars"),
    ]:
        response = send(gateway, guardrail={"context": context})
        assert (response.status_code, cause in response.text) == (400, True), cause
    assert upstream.requests == []


def test_context_beside_the_answer_is_not_ignored(serve, upstream):
    body = {"messages": QUESTION, "answer": "Paris", "context": PASSAGE}
    response = serve(guard(upstream)).http.post("/v1/check", json=body)
    assert response.status_code == 400 and "send the passages as" in response.text
