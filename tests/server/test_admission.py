import json
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.server.running import QUESTION, eventually, guard
from tests.upstream import HANG, chunk, chunks

BODY = json.dumps({"messages": QUESTION}).encode()


def test_declared_size_over_the_limit_is_refused_before_the_body_is_sent(serve, upstream):
    with serve(guard(upstream), max_body_bytes=1000).open_request(b"", 1001) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_chunked_body_over_the_limit_is_refused(serve, upstream):
    gateway = serve(guard(upstream), max_body_bytes=1000)

    def post(size):
        chunks = iter([BODY, b" " * (size - len(BODY))])
        headers = {"content-type": "application/json"}
        return gateway.http.post("/v1/chat/completions", content=chunks, headers=headers)

    assert "1,000 bytes" in post(1001).json()["error"]["message"]
    assert upstream.requests == []
    assert post(1000).status_code == 200


def test_requests_over_the_limit_get_429_while_health_and_metrics_answer(serve, upstream):
    go_on = threading.Event()
    upstream.reply = lambda body: go_on.wait(60) and "Paris"
    gateway = serve(guard(upstream), max_in_flight=2)
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(gateway.chat) for _ in range(2)]
        eventually(lambda: gateway.metric("guardrail_requests_in_flight") == 2)
        refused, health = gateway.chat(), gateway.http.get("/healthz")
        assert gateway.message().json()["error"]["type"] == "rate_limit_error"
        go_on.set()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert health.status_code == 200
    assert [future.result().status_code for future in held] == [200, 200]
    assert gateway.chat().status_code == 200


def test_client_that_disconnects_cancels_its_draft_and_probes(serve, upstream):
    upstream.reply = lambda body: HANG
    gateway = serve(guard(upstream, deadline_seconds=600))
    with gateway.open_request(BODY):
        eventually(lambda: len(upstream.requests) == 3)
    assert all(upstream.hung_up.acquire(timeout=30) for _ in range(3))
    eventually(lambda: gateway.metric('guardrail_responses_total{status="499"}') == 1)
    assert gateway.metric('guardrail_unchecked_total{cause="cancelled"') == 1
    assert gateway.metric("guardrail_requests_in_flight") == 0


def test_client_that_stops_reading_a_stream_gives_up_its_place(serve, upstream, monkeypatch):
    monkeypatch.setattr("guardrail.server.streams._STALL_SECONDS", 0.05)
    upstream.reply = lambda body: chunks(*[chunk(reasoning="x" * 500_000)] * 30, HANG)
    gateway = serve(guard(upstream, mode="monitor", deadline_seconds=600))
    with gateway.open_request(json.dumps({"messages": QUESTION, "stream": True}).encode()):
        eventually(lambda: gateway.metric('guardrail_responses_total{status="499"}') == 1)
        assert gateway.metric("guardrail_requests_in_flight") == 0


def test_abandoned_or_stalled_upload_gives_up_its_place(serve, upstream, monkeypatch):
    gateway = serve(guard(upstream), max_in_flight=1)
    with gateway.open_request(b"{", 100):
        eventually(lambda: gateway.metric("guardrail_requests_in_flight") == 1)
    eventually(lambda: gateway.metric("guardrail_requests_in_flight") == 0)
    monkeypatch.setattr("guardrail.server.admission._BODY_SECONDS", 0.05)
    with gateway.open_request(b"{", 100) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 408")
    assert gateway.metric("guardrail_requests_in_flight") == 0
