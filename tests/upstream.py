"""An OpenAI-compatible server on loopback, whose replies and faults a test scripts."""

import json
import re
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from guardrail.checkers.prompts import Prompt
from guardrail.testing import reply_by_words

RESET, HANG, TRICKLE = object(), object(), object()


@dataclass
class Raw:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Events:
    """A stream. An event is JSON, text, a fault, or a function that is called at that point."""

    events: list


def chunk(content=None, finish_reason=None, logprobs=None, **delta):
    delta = delta if content is None else {"content": content, **delta}
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason, "logprobs": logprobs}
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "mock"}
    return {**head, "choices": [choice]}


def chunks(*pieces, finish_reason="stop"):
    """A chat stream, in which a piece that is text becomes a chunk."""
    middle = [chunk(piece) if isinstance(piece, str) else piece for piece in pieces]
    usage = chunk() | {"choices": [], "usage": completion("").body["usage"]}
    ending = [chunk(finish_reason=finish_reason), usage, "[DONE]"]
    return Events([chunk("", role="assistant"), *middle, *ending])


def completion(content, finish_reason="stop", **message):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content, **message},
        "finish_reason": finish_reason,
    }
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}
    head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "mock"}
    return Raw({**head, "choices": [choice], "usage": usage})


def response(text):
    """A reply of the Responses API."""
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
    usage = {"input_tokens": 10, "output_tokens": 2}
    return Raw({"id": "resp_1", "status": "completed", "output": output, "usage": usage})


def response_events(*pieces):
    """A stream of the Responses API."""
    deltas = [{"type": "response.output_text.delta", "delta": piece} for piece in pieces]
    end = {"type": "response.completed", "response": response("".join(pieces)).body}
    return Events([*deltas, end])


def failure(status, message="no", headers=None, **error):
    return Raw({"error": {"message": message, **error}}, status, headers or {})


def is_probe(body):
    return "seed" in body


def prompt_of(body):
    """The judge's prompt in a body of either API. None for any other call."""

    def as_chat(item):
        content = item.get("content")
        if isinstance(content, list):
            content = [part | {"type": "text"} for part in content if "text" in part]
        return {"content": content}

    items = body.get("input") if isinstance(body.get("input"), list) else ()
    messages = body.get("messages") or [as_chat(each) for each in items if isinstance(each, dict)]
    return Prompt.read(messages) if messages else None


def is_judging(body):
    return prompt_of(body) is not None


def by_words(body):
    reply = reply_by_words(prompt_of(body))
    return reply if isinstance(reply, str) else failure(400, str(reply))


class Upstream(ThreadingHTTPServer):
    """Set ``reply`` to a function from a body to text, ``Raw``, ``Events`` or a fault.

    A call to the judge goes to ``judge`` instead, which by default answers as `words` would.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.model = {"provider": "openai", "name": "mock", "base_url": self.url}
        self.reply = lambda body: "Paris"
        self.judge = by_words
        self.requests = []
        self.heads = []  # the path and headers of each request
        self.hung_up = threading.Semaphore(0)  # released when a client abandons a stalled call
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        self.server.heads.append((self.path, self.headers))
        reply = (self.server.judge if is_judging(body) else self.server.reply)(body)
        is_chat = not self.path.endswith("/responses")
        if isinstance(reply, str) and body.get("stream"):
            reply = (chunks if is_chat else response_events)(*re.findall(r"\s*\S+|\s+", reply))
        elif isinstance(reply, str) and not is_chat:
            reply = response(reply)
        self._send(reply)

    def _send(self, reply):
        if isinstance(reply, Events):
            self._stream(reply.events)
        elif reply is RESET:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif reply is HANG or reply is TRICKLE:
            self._stall(trickle=reply is TRICKLE)
        else:
            reply = completion(reply) if isinstance(reply, str) else reply
            is_text = isinstance(reply.body, str)
            data = (reply.body if is_text else json.dumps(reply.body)).encode()
            kind = "text/html" if is_text else "application/json"
            self._begin(reply.status, len(data), {"content-type": kind, **reply.headers})
            self.wfile.write(data)

    def _stream(self, events):
        self._begin(200, 0, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for event in events:
            if event is RESET or event is HANG:
                return self._send(event)
            if callable(event):
                event()
            else:
                text = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
                is_named = isinstance(event, dict) and "type" in event
                name = f"event: {event['type']}\n" if is_named else ""
                data = f"{name}data: {text}\n\n".encode(errors="backslashreplace")
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        return self.wfile.write(b"0\r\n\r\n")

    def _begin(self, status, length, headers):
        self.send_response(status)
        framing = {} if "transfer-encoding" in headers else {"content-length": length}
        for name, value in (framing | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def _stall(self, trickle):
        self.close_connection = True
        if trickle:
            self._begin(200, 10**6, {"content-type": "application/json"})
        self.connection.settimeout(0.05)
        with suppress(ConnectionError):
            while not self.server.closing.is_set():
                if trickle:
                    self.wfile.write(b" ")
                with suppress(TimeoutError):
                    if not self.connection.recv(1):
                        break
        self.server.hung_up.release()

    def log_message(self, *args):
        pass
