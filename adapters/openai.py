"""Any OpenAI-compatible API, through the official SDK."""

import asyncio
import os
import pkgutil
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal
from weakref import WeakValueDictionary

import openai

from guardrail.base.concurrency import call, in_thread
from guardrail.base.errors import ModelError, PolicyError, unknown
from guardrail.policy.settings import ModelSpec
from guardrail.values.answer import Answer, Usage
from guardrail.values.request import Request

from . import _responses
from ._clients import Clients
from ._completion import read_completion
from ._params import Params, Quirks
from ._refusals import status_error
from ._transfer import MAX_REPLY_BYTES, ReplyTooLarge, sending

__all__ = ["OpenAIModel"]

_APIS = ("chat", "responses")
_OPTIONS = ("api", "token_provider")
_READ_ON_THE_LOOP = 100_000  # bytes


class _Service:
    """One model at one address under one key, which is what an API's rate limits count by."""


_services: WeakValueDictionary[tuple[object, ...], _Service] = WeakValueDictionary()


class OpenAIModel:
    """A chat model behind an API. ``params`` are defaults for every request.

    ``token_provider`` is called before each request, and gives a token in place of a key.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key_env: str | None = None,
        params: Mapping[str, Any] | None = None,
        api: Literal["chat", "responses"] = "chat",
        token_provider: Callable[[], str | Awaitable[str]] | None = None,
    ) -> None:
        if api not in _APIS:
            raise PolicyError(unknown("api", api, _APIS))
        self.name = name
        self._base_url = base_url or os.environ.get("OPENAI_BASE_URL")
        self._api_key_env = api_key_env
        self._params = dict(params or {})
        self._api = api
        self._token_provider = token_provider
        self.service = _services.setdefault(
            (name, self._base_url, api_key_env, token_provider), _Service()
        )
        self._quirks = Quirks()
        self._clients: dict[asyncio.AbstractEventLoop, tuple[Clients, AsyncIterator[None]]] = {}

    async def prepare(self) -> None:
        await self._for_this_loop()

    async def generate(self, request: Request) -> Answer:
        with (await self._for_this_loop()).borrow() as client:
            return await self._generate(client, request)

    async def _generate(self, client: openai.AsyncOpenAI, request: Request) -> Answer:
        params = Params(self._params, request, self._quirks)
        calls, usage = 0, Usage()
        while True:
            calls += 1
            try:
                answer = await self._post(client, request, params.current())
            except openai.APIStatusError as error:
                if error.code == "content_filter":
                    return Answer("", finish_reason="content_filter", refused=True, calls=calls)
                if error.status_code in (400, 422) and params.adapt(str(error.body), error.param):
                    continue
                failure = status_error(self.name, error, request)
                failure.calls = calls
                raise failure from None
            except (openai.APIConnectionError, ReplyTooLarge) as error:
                raise self._no_reply(client, error.__cause__ or error) from None
            usage += answer.usage
            if not (answer.is_empty and answer.finish_reason == "length" and params.make_room()):
                params.worked()
                return replace(answer, calls=calls, usage=usage, notes=params.notes(self.name))

    async def _post(
        self, client: openai.AsyncOpenAI, request: Request, params: dict[str, Any]
    ) -> Answer:
        read = partial(read_completion, self.name)
        if self._api == "responses":
            path, body = "/responses", _responses.request_body(request.messages, params)
            read = partial(read, translate=_responses.as_completion)
        else:
            path, body = "/chat/completions", {**params, "messages": request.messages}
        # The plain route passes unknown fields on, and skips the SDK's costly conversions.
        reply = await client.post(path, cast_to=bytes, **await sending(body | {"model": self.name}))
        return read(reply) if len(reply) < _READ_ON_THE_LOOP else await in_thread(read, reply)

    def _no_reply(self, client: openai.AsyncOpenAI, cause: BaseException) -> ModelError:
        if isinstance(cause, ReplyTooLarge):
            message = f"{self.name} sent a reply over the limit of {MAX_REPLY_BYTES:,} bytes"
            return ModelError(message, status=502)
        address = client.base_url.copy_with(userinfo=b"", query=None)
        return ModelError(f"no reply from {address} ({type(cause).__name__})", retryable=True)

    async def _for_this_loop(self) -> Clients:
        """Connections belong to one event loop, so each loop gets clients of its own."""
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            clients = await in_thread(self._connect)
            if loop not in self._clients:
                closer = self._close_with(loop, clients)
                self._clients[loop] = clients, closer
                await anext(closer)
        return self._clients[loop][0]

    async def _close_with(
        self, loop: asyncio.AbstractEventLoop, clients: Clients
    ) -> AsyncIterator[None]:
        """A loop finishes its async generators as it shuts down; it offers no other such hook."""
        try:
            yield
        finally:
            self._clients.pop(loop, None)
            await clients.close()

    def _connect(self) -> Clients:
        if self._token_provider:
            return Clients(partial(call, self._token_provider), self._base_url)
        variable = self._api_key_env or "OPENAI_API_KEY"
        key = os.environ.get(variable, "").strip()
        if not key and (self._api_key_env or not self._base_url):
            raise PolicyError(
                f"{self.name} needs a key: set {variable}. For a server of your own, set base_url."
            )
        return Clients(key or "no-key", self._base_url)


def from_spec(spec: ModelSpec) -> OpenAIModel:
    options: dict[str, Any] = dict(spec.options)
    if stray := next((key for key in options if key not in _OPTIONS), None):
        raise PolicyError(f"{unknown('option', stray, _OPTIONS)} Request settings go under params.")
    if named := options.get("token_provider"):
        try:
            options["token_provider"] = pkgutil.resolve_name(str(named))
        except (ImportError, AttributeError, ValueError) as error:
            raise PolicyError(f"token_provider must be a module:function ({error})") from None
    return OpenAIModel(
        spec.name,
        base_url=spec.base_url,
        api_key_env=spec.api_key_env,
        params=spec.params,
        **options,
    )
