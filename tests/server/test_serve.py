"""``guardrail serve``, as a process."""

import inspect
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest

from guardrail import Guard
from guardrail.cli.serve import serve
from guardrail.server import create_app
from tests.server.running import Client, eventually, policy, write
from tests.upstream import is_probe


@contextmanager
def serving(path, *options):
    command = [sys.executable, "-c", "from guardrail.cli.app import main; main()", "serve"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "-p", path, "--port", "0", *options], **pipes) as process:
        try:
            yield process, Client(re.search(r"http://127.0.0.1:\d+", process.stderr.readline())[0])
        finally:
            process.kill()


def test_shutdown_finishes_what_is_in_flight_and_then_the_pending_checks(upstream, tmp_path):
    drafts, probes = threading.Event(), threading.Event()
    upstream.reply = lambda body: (probes if is_probe(body) else drafts).wait(60) and "Paris"
    path = write(tmp_path / "p.yaml", policy(deadline_seconds=120, mode="monitor"))
    with (
        serving(path, "--model", "mock", "--base-url", upstream.url) as (process, gateway),
        ThreadPoolExecutor() as pool,
    ):
        held = [pool.submit(gateway.chat, stream=stream) for stream in (False, True)]
        eventually(lambda: len(upstream.requests) == 2)
        process.send_signal(signal.SIGTERM)
        with pytest.raises(httpx2.TransportError):
            eventually(lambda: not gateway.http.get("/v1/models"))
        drafts.set()
        assert all('"unchecked": "pending"' in each.result().text for each in held)
        assert any("finishing 2 pending checks" in line for line in process.stderr)
        probes.set()
        assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()
    assert [row.decision.checked for row in Guard(path).audit.entries()] == [True, True]


def test_flags_turn_the_preset_into_a_monitor_with_spot_checks(guardrail, upstream, monkeypatch):
    started = []
    monkeypatch.setattr("guardrail.server.listener.listen", lambda *given: started.extend(given))
    flags = ("--mode", "monitor", "--spot-check", "0.1", "--base-url", upstream.url)
    assert guardrail("serve", "-p", "rag", *flags, "--trust-clients")[0] == 0
    bot = started[0].policies.choose("gpt-5.2")
    assert (bot.policy.mode, bot.policy.review.spot_check) == ("monitor", 0.1)
    assert bot.ask("Where is it?").model == upstream.requests[0]["model"] == "gpt-5.2"
    assert started[0].trust_clients and bot.flush(60)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_other_address_is_refused_before_any_socket_is_bound(guardrail, monkeypatch, host):
    monkeypatch.setattr("guardrail.server.listener._bind", lambda *_: pytest.fail("it was bound"))
    status, _, message = guardrail("serve", "-p", "openai", "--host", host)
    assert status == 2 and "Set GUARDRAIL_API_KEYS" in message


@pytest.mark.parametrize("limit", ["max_body_bytes", "max_in_flight"])
def test_command_and_app_have_the_same_limits(limit):
    command, app = (inspect.signature(f).parameters[limit] for f in (serve, create_app))
    assert command.default == app.default


def test_taken_port_is_a_message(guardrail):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, message = guardrail("serve", "-p", "openai", "--port", taken.getsockname()[1])
    assert status == 1 and "Change --host or --port" in message


def test_missing_upstream_key_stops_the_start(guardrail, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setattr("uvicorn.Server", lambda *_: pytest.fail("it went on to serve"))
    status, _, message = guardrail("serve", "-p", "openai", "--port", 0)
    assert status == 2 and "set OPENAI_API_KEY" in message


def test_root_path_prefixes_the_console_and_requests_are_logged(upstream, tmp_path):
    path = write(tmp_path / "p.yaml", policy(upstream))
    with serving(path, "--root-path", "llm/") as (process, gateway):
        id = gateway.chat().headers["x-guardrail-decision"]
        assert json.loads(process.stdout.readline())["decision_id"] == id
        page = gateway.http.get("/console/login")
        links = re.findall(r'(?:href|src|action)="(/[^"]*)', page.text)
        assert links and all(link.startswith("/llm/console/") for link in links)
        assert "Path=/llm/console" in page.headers["set-cookie"]
        assert gateway.http.get(links[0].removeprefix("/llm")).status_code == 200
