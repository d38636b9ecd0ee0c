"""The upstream, the database or the gateway itself fails."""

import logging
import sqlite3
from contextlib import closing

import openai
import pytest

from guardrail import AuditError, Guard
from guardrail.audit import AuditLog
from tests.server.running import QUESTION, SECRET, TOOLS, UNSURE, eventually, guard, policy
from tests.upstream import HANG, RESET, TRICKLE, Raw, completion, failure, is_probe


@pytest.mark.parametrize("stream", [False, True])
def test_failed_draft_is_recorded_and_gives_the_upstreams_status(serve, upstream, stream):
    bot = guard(upstream)
    gateway = serve(bot)
    for fault, status in [
        *((failure(status, SECRET), status) for status in (400, 401, 404, 429, 500, 503)),
        (Raw(f"<html>{SECRET}</html>"), 502),
        (Raw({"choices": []}), 502),
        (RESET, 502),
    ]:
        upstream.reply = lambda body, fault=fault: fault
        response = gateway.chat(stream=stream)
        assert (response.status_code, response.json()["error"]["code"]) == (
            status,
            "upstream_error",
        )
        assert SECRET not in response.text
        assert bot.audit.get(response.headers["x-guardrail-decision"]).decision.error


def test_upstreams_retry_after_reaches_the_client(serve, upstream):
    upstream.reply = lambda body: failure(429, headers={"retry-after": "90"})
    with pytest.raises(openai.RateLimitError) as raised:
        serve(guard(upstream)).openai.chat.completions.create(model="bot", messages=QUESTION)
    assert raised.value.response.headers["retry-after"] == "90"


def test_draft_that_hangs_is_a_504(serve, upstream):
    upstream.reply = lambda body: HANG
    assert serve(guard(upstream, deadline_seconds=0.3)).chat().status_code == 504


def test_failed_probes_give_on_error_with_a_status_that_no_client_retries(serve, upstream):
    gateway = serve(guard(upstream))
    for fault in (failure(429), failure(500), RESET, Raw("<html>"), Raw({}), completion(None), ""):
        upstream.reply = lambda body, fault=fault: fault if is_probe(body) else SECRET
        response = gateway.chat()
        decision = response.json()["guardrail"]
        assert (response.status_code, decision["text"], decision["checked"]) == (200, UNSURE, False)
        assert SECRET not in response.text
    assert gateway.metric("guardrail_failed_checks_total") == 7


@pytest.mark.parametrize("fault", [HANG, TRICKLE], ids=["hang", "trickle"])
def test_stalled_probes_are_cancelled_at_the_deadline(serve, upstream, fault):
    upstream.reply = lambda body: fault if is_probe(body) else SECRET
    assert serve(guard(upstream, deadline_seconds=2)).chat().json()["guardrail"]["text"] == UNSURE
    assert upstream.hung_up.acquire(timeout=30) and upstream.hung_up.acquire(timeout=30)


def test_nothing_is_released_while_the_database_is_down(serve, upstream, monkeypatch):
    def down(*args):
        raise AuditError("cannot reach db.internal")

    upstream.reply = lambda body: SECRET
    bot = guard(upstream)
    gateway = serve(bot)
    with monkeypatch.context() as patch:
        patch.setattr(type(bot.audit), "commit", down)
        patch.setattr(type(bot.audit), "ping", down)
        for response in (gateway.chat(), gateway.chat(stream=True), gateway.http.get("/healthz")):
            assert response.status_code == 503
            assert SECRET not in response.text and "db.internal" not in response.text
    assert gateway.chat().json()["guardrail"]["text"] == SECRET
    assert gateway.http.get("/healthz").status_code == 200


def test_health_fails_while_the_log_can_be_read_but_not_written(serve, upstream, tmp_path):
    audit = AuditLog(f"sqlite:///{tmp_path}/locked.db", timeout=0.2)
    gateway = serve(Guard(policy(upstream), audit=audit))
    with closing(sqlite3.connect(tmp_path / "locked.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        eventually(lambda: gateway.http.get("/healthz").status_code == 503)
        assert gateway.chat().status_code == 503 and upstream.requests == []
    eventually(lambda: gateway.http.get("/healthz").status_code == 200)


def test_gateway_starts_without_its_database_and_recovers(serve, upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("GUARDRAIL_AUDIT_URL", f"sqlite:///{tmp_path}/unmounted/audit.db")
    gateway = serve(guard(upstream))
    assert gateway.http.get("/healthz").json()["status"] == "unavailable"
    assert gateway.chat().json()["error"]["code"] == "audit_unavailable"
    (tmp_path / "unmounted").mkdir()
    assert gateway.chat().status_code == gateway.http.get("/healthz").status_code == 200


def test_unforeseen_error_quotes_no_text_to_the_client_or_the_log(
    serve, upstream, monkeypatch, caplog
):
    def broken(presenter, outcome):
        raise KeyError(outcome.answer.text)

    upstream.reply = lambda body: SECRET
    monkeypatch.setattr("guardrail.server.replies.Presenter.completion", broken)
    with caplog.at_level(logging.INFO):
        response = serve(guard(upstream)).chat()
    assert response.status_code == 500
    assert "KeyError" in caplog.text and SECRET not in caplog.text + response.text


@pytest.mark.parametrize(
    "refusal, code",
    [
        (failure(400, "Too many.", code="context_length_exceeded"), "context_length_exceeded"),
        (failure(400, "prompt is too long: 9 tokens > 8 maximum"), "context_length_exceeded"),
        (failure(400, "Invalid schema for response_format 'City'"), "invalid_request"),
        (failure(400, "Not an object.", param="tools[0].parameters"), "invalid_request"),
    ],
)
def test_upstreams_refusal_of_the_request_keeps_its_code_and_cause(serve, upstream, refusal, code):
    upstream.reply = lambda body: refusal
    error, said = serve(guard(upstream)).chat(tools=TOOLS).json()["error"], refusal.body["error"]
    assert (error["code"], error["param"]) == (code, said.get("param"))
    assert said["message"] in error["message"]


def test_refusal_that_quotes_the_model_is_not_passed_on(serve, upstream):
    upstream.reply = lambda body: failure(400, SECRET, param="tools", failed_generation=SECRET)
    assert SECRET not in serve(guard(upstream)).chat(tools=TOOLS).text


def test_client_does_not_retry_what_the_gateway_has_and_every_call_is_counted(serve, upstream):
    upstream.reply = lambda body: failure(503, headers={"retry-after-ms": "1"})
    gateway = serve(guard(upstream, limits={"retries": 2}, wait_for_draft=True))
    client = gateway.openai.with_options(max_retries=2)
    with pytest.raises(openai.InternalServerError):
        client.chat.completions.create(model="bot", messages=QUESTION)
    assert len(upstream.requests) == gateway.metric("guardrail_upstream_calls_total") == 3
