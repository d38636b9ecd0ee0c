"""A real gateway in a thread, and the policies and replies that its tests share."""

import json
import socket
import threading
import time
from itertools import count

import httpx2
import openai
import uvicorn
from PIL import Image

from guardrail import Guard
from guardrail.server import create_app
from guardrail.values import images
from tests import policies
from tests.upstream import failure, is_probe

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
UNSURE = "I am not sure enough to answer that."
SECRET = "Zanzibar"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"a": 1}'}}
PIXEL = images.to_url(Image.new("RGB", (2, 2)), 1000)
_TLS = httpx2.create_ssl_context()  # unused on loopback, and slow to make for each client


def policy(upstream=None, action="abstain", **changes):
    keys = {"name": "bot", "rules": policies.on_disagreement(action), "limits": {"retries": 0}}
    model = {"model": upstream.model} if upstream else {}
    return policies.policy({"probes": 2}, **keys | model | changes)


def guard(upstream=None, model=None, **changes):
    return Guard(policy(upstream, **changes), model=model)


def write(path, document):
    path.write_text(json.dumps(document, indent=1))
    return path


def unstable(draft=SECRET):
    """A reply function whose probes all differ from the draft."""
    numbers = count(1000)
    return lambda body: f"Probe {next(numbers)}" if is_probe(body) else draft


def chat_only(reply):
    """A reply function of an upstream that has no Responses API."""
    return lambda body: reply(body) if "messages" in body else failure(404)


def events_of(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def eventually(condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Client:
    def __init__(self, url):
        self.url = url
        self.http = httpx2.Client(base_url=url, timeout=180, verify=_TLS, trust_env=False)
        self.openai = self.as_openai("any")

    def as_openai(self, key):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http
        )

    def chat(self, headers=None, **fields):
        body = json.dumps({"model": "bot", "messages": QUESTION, **fields})
        headers = {"content-type": "application/json", **(headers or {})}
        return self.http.post("/v1/chat/completions", content=body, headers=headers)

    def respond(self, **fields):
        body = {"model": "bot", "input": QUESTION[0]["content"], **fields}
        return self.http.post("/v1/responses", json=body)

    def message(self, headers=None, **fields):
        body = {"model": "bot", "max_tokens": 100, "messages": QUESTION, **fields}
        return self.http.post("/v1/messages", json=body, headers=headers)

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(name)), 0)


class Running(Client):
    def __init__(self, *policies, **limits):
        app = create_app(*policies, **limits)
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = self._socket.getsockname()
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],))
        self._thread.start()
        super().__init__(f"http://127.0.0.1:{self.address[1]}")
        eventually(lambda: self._server.started)

    def open_request(self, body, length=None):
        """A chat request on a bare socket, for a test to stall or abandon."""
        connection = socket.create_connection(self.address, timeout=60)
        connection.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
            % (length or len(body), body)
        )
        return connection

    def stop(self):
        self.http.close()
        self._server.should_exit = True
        self._thread.join()
