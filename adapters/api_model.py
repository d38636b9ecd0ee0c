"""What the models behind OpenAI's and Anthropic's APIs share: a call, from settings to answer.

The two SDKs are built alike. Both are used by their plain `post`, which passes unknown fields on
and skips their costly conversions.
"""

import asyncio
import json
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeAlias
from weakref import WeakValueDictionary

import httpx2

from guardrail.base.concurrency import in_thread, in_thread_if_long, relayed
from guardrail.base.errors import ModelError, PolicyError, unknown
from guardrail.values.answer import Answer, Piece
from guardrail.values.model import ModelSpec
from guardrail.values.request import Request

from .clients import MAX_REPLY_BYTES, Clients, ReplyTooLarge, sending
from .http_errors import error_in, failed_reply, status_error, without_key
from .params import TOKEN_LIMITS, Params, Quirks, Send, with_defaults, with_instructions

Json: TypeAlias = dict[str, Any]

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What reading JSON of the wrong shape raises."""


class Assembly(Protocol):
    """Adds up the events of one API's stream to a whole reply."""

    def add(self, event: Json) -> Piece | None: ...

    def whole(self, is_done: bool) -> Json | None:
        """Return the body that the API would have sent whole, or `None` if the stream broke off."""


class _Service:
    """Identifies a model, address and key, which together share an API's rate limits."""


_services: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()
"""Each `_Service`, and the `Clients` of each address, key and loop, while a model uses them."""


class ApiModel(ABC):
    """A model behind an HTTP API. A subclass writes that API's requests and reads its replies."""

    routes: tuple[str, ...]
    """The routes that `post` takes. The model's own comes first."""

    _sdk: Any
    _key_variable: str
    _streaming: Mapping[str, Any] = {"stream": True}
    _prefix = "/"
    _instructions: object = None

    def __init__(
        self,
        name: str,
        base_url: str | None,
        api_key_env: str | None,
        params: Mapping[str, Any] | None,
        token_provider: Callable[[], object] | None = None,
    ) -> None:
        self.name, self.params = name, dict(params or {})
        self._base_url, self._api_key_env = base_url, api_key_env
        self._token_provider = token_provider
        self.service = _services.setdefault(
            (name, base_url, api_key_env, token_provider), _Service()
        )
        self._quirks = Quirks()
        self._clients: dict[asyncio.AbstractEventLoop, Clients] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leave the clients out, so that a copy opens its own connections."""
        return vars(self) | {"_clients": {}}

    async def prepare(self) -> None:
        """Set up the clients for the running event loop.

        Raises:
            PolicyError: If the API needs a key and none is set.
        """
        await self._for_this_loop()

    async def generate(self, request: Request) -> Answer:
        """Ask the model for a whole answer.

        Args:
            request: The messages, and settings that take the place of the model's `params`.

        Returns:
            The answer, with the calls and tokens that it took.

        Raises:
            InputError: If the request holds something that the model cannot take.
            ModelError: If the call fails, or its reply holds no answer.
        """
        return await self._ask(request, None)

    def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        """The streaming form of `generate`, with the same argument and errors.

        Yields:
            The pieces of text as they are written, and last the whole `Answer`.
        """
        return relayed(partial(self._ask, request))

    def post(
        self, route: str, body: Json, headers: Mapping[str, str]
    ) -> AbstractAsyncContextManager[httpx2.Response]:
        """Post a body over the model's `params`, and lend the open response, of any status."""
        replaced = TOKEN_LIMITS if any(map(body.get, TOKEN_LIMITS)) else ()
        defaults = {key: v for key, v in self._defaults(route).items() if key not in replaced}
        return self._open(route, defaults | body, headers)

    def read_reply(self, route: str, reply: bytes | Sequence[Json]) -> Answer:
        """Read a route's reply, or the events of its stream, or raise `ModelError`."""
        if isinstance(reply, bytes):
            return self._answer(route, reply)
        assembly = self._assembly(route)
        for event in reply:
            self._add(assembly, json.dumps(event))
        return self._answer(route, self._whole(assembly, is_done=False))

    @abstractmethod
    def _body(self, request: Request, params: Json) -> tuple[Json, dict[str, str]]:
        """Write the body and the headers of a call with these settings."""

    @abstractmethod
    def _defaults(self, route: str) -> Json:
        """The model's `params` in a route's terms."""

    @abstractmethod
    def _assembly(self, route: str) -> Assembly: ...

    @abstractmethod
    def _answer(self, route: str, reply: bytes) -> Answer: ...

    @staticmethod
    @abstractmethod
    def _client(key: Any, base_url: str | None, http: Json, **settings: Any) -> Any:
        """Make one of the SDK's clients. `http` are the settings of its HTTP client."""

    def _wanted(self, request: Request) -> Json:
        return with_defaults(request, self.params)

    async def _ask(self, request: Request, send: Send | None) -> Answer:
        """Call the API, and again with other settings if it refuses one that can be left out."""
        own = None if "instructions" in request.params else self._instructions
        sent = with_instructions(request, own)
        pass_on = (lambda piece: send(replace(piece, request=sent))) if send and sent else send
        wanted = {**self._wanted(request), **(self._streaming if send else {})}
        params = Params(wanted, request.purpose, self._quirks)
        answer = await params.ask(self.name, partial(self._call, request, pass_on))
        return replace(answer, request=sent) if sent else answer

    async def _call(self, request: Request, send: Send | None, params: Json) -> Answer:
        route, (body, headers) = self.routes[0], self._body(request, params)
        async with self._open(route, body | {"model": self.name}, headers) as response:
            if not response.is_success:
                if error_in(response).get("code") == "content_filter":
                    return Answer("", finish_reason="content_filter", refused=True)
                raise status_error(self.name, response, request)
            is_stream = "text/event-stream" in response.headers.get("content-type", "")
            reply = await (self._add_up(response, send) if is_stream else response.aread())
        return await in_thread_if_long(len(reply), partial(self._answer, route, reply))

    async def _add_up(self, response: httpx2.Response, send: Send | None) -> bytes:
        assembly, is_done = self._assembly(self.routes[0]), False
        async for event in httpx2.EventSource(response, max_event_size=None):
            # A connection can serve again only if it is read to its end.
            is_done |= event.data.startswith("[DONE]")
            piece = self._add(assembly, event.data) if event.data and not is_done else None
            if piece and send:
                send(piece)
        return self._whole(assembly, is_done)

    @asynccontextmanager
    async def _open(
        self, route: str, body: Json, headers: Mapping[str, str]
    ) -> AsyncIterator[httpx2.Response]:
        """Post a body and lend the response. One with an error status has been read."""
        streamed = {"cast_to": bytes, "stream": True, "stream_cls": self._sdk.AsyncStream[bytes]}
        with (await self._for_this_loop()).borrow() as client:
            try:
                arguments = await sending(body, headers)
                opened = await client.post(self._prefix + route, **streamed, **arguments)
                async with opened:
                    yield opened.response
            except self._sdk.APIStatusError as error:
                yield without_key(error.response, client.api_key)
            except (self._sdk.APIConnectionError, httpx2.TransportError, ReplyTooLarge) as error:
                if isinstance(cause := error.__cause__ or error, ReplyTooLarge):
                    limit = f"the limit of {MAX_REPLY_BYTES:,} bytes"
                    raise ModelError(f"{self.name} sent a reply over {limit}", status=502) from None
                address = client.base_url.copy_with(userinfo=b"", query=None)
                message = f"no reply from {address} ({type(cause).__name__})"
                raise ModelError(message, retryable=True) from None

    def _add(self, assembly: Assembly, data: str) -> Piece | None:
        try:
            event = json.loads(data)
            if event.get("error") or event.get("type") == "error":
                message = f"{self.name} failed partway through its answer"
                raise failed_reply(message, data.encode(), event)
            return assembly.add(event)
        except MALFORMED:
            raise failed_reply(f"{self.name} sent a malformed chunk", data.encode()) from None

    def _whole(self, assembly: Assembly, is_done: bool) -> bytes:
        if (whole := assembly.whole(is_done)) is None:
            raise failed_reply(f"{self.name} broke its stream off before the end", b"")
        return json.dumps(whole).encode()

    async def _for_this_loop(self) -> Clients:
        """Connections belong to one event loop. On it, all models at one address share them."""
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            key = self._token_provider or self._key()
            place = (type(self), key, self._base_url, loop)
            if not (clients := _services.get(place)):
                made = await in_thread(Clients, partial(self._client, key, self._base_url))
                if (clients := _services.setdefault(place, made)) is made:
                    await anext(made.closer)
            running = {each: c for each, c in self._clients.items() if not each.is_closed()}
            self._clients = running | {loop: clients}
            return clients
        return self._clients[loop]

    def _key(self) -> str:
        variable = self._api_key_env or self._key_variable
        key = os.environ.get(variable, "").strip()
        if not key and (self._api_key_env or not self._base_url):
            raise PolicyError(
                f"{self.name} needs a key: set {variable}. For a server of your own, set base_url."
            )
        return key or "no-key"


def options_of(spec: ModelSpec, *known: str) -> Json:
    """The keywords for the model that a policy's block describes. `known` are its options."""
    if misspelt := next((key for key in spec.options if key not in known), None):
        hint = unknown("option", misspelt, known) if known else f"{spec.provider} has no options."
        raise PolicyError(f"{hint} Request settings go under params.")
    return spec.model_dump(include={"base_url", "api_key_env", "params"}) | spec.options
