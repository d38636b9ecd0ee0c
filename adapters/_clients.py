"""As many of the SDK's clients as the load needs.

A client walks through all of its connections twice for each call, and keeps only 100 of them open.
With 600 calls in flight on one client, each costs nearly twice the CPU that it does alone.
"""

import ssl
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import parse_qsl

import httpx2
import openai

from ._transfer import limit_reply

_CALLS_EACH = 16
_loading = threading.Lock()


@cache
def _certificates() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


class Clients:
    """Clients of one API, for one event loop."""

    def __init__(self, key: str | Callable[[], Awaitable[str]], base_url: str | None) -> None:
        address, _, query = (base_url or "").partition("?")
        self._key, self._query = key, dict(parse_qsl(query))
        # Azure's portal shows the address with its route.
        self._base_url = address.removesuffix("/chat/completions").removesuffix("/responses")
        with _loading:  # one thread loads them, which is slow, and the others wait
            self._tls = _certificates()
        self._in_flight = {self._connect(): 0}

    @contextmanager
    def borrow(self) -> Iterator[openai.AsyncOpenAI]:
        """The first client with room, whose connections are the likeliest to be open still."""
        in_flight = self._in_flight
        client = next((c for c, n in in_flight.items() if n < _CALLS_EACH), None) or self._connect()
        in_flight[client] = in_flight.get(client, 0) + 1
        try:
            yield client
        finally:
            in_flight[client] -= 1

    async def close(self) -> None:
        for client in list(self._in_flight):
            await client.close()

    def _connect(self) -> openai.AsyncOpenAI:
        settings: dict[str, Any] = {
            "base_url": self._base_url or None,
            "default_query": self._query,
            # The limit on a reply counts bytes as they arrive.
            "default_headers": {"Accept-Encoding": "identity"},
            "max_retries": 0,  # the guard does the retries and keeps the deadline
            "timeout": None,
            "http_client": openai.DefaultAsyncHttpxClient(
                verify=self._tls, event_hooks={"response": [limit_reply]}
            ),
        }
        if version := self._query.get("api-version"):
            settings["api_key" if isinstance(self._key, str) else "azure_ad_token_provider"] = (
                self._key
            )
            return openai.AsyncAzureOpenAI(api_version=version, **settings)
        return openai.AsyncOpenAI(api_key=self._key, **settings)
