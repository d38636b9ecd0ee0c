"""Call any OpenAI-compatible API through the official SDK."""

import asyncio
import os
import pkgutil
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, Literal
from weakref import WeakValueDictionary

import httpx2
import openai

from guardrail.base.concurrency import call, in_thread
from guardrail.base.errors import ModelError, PolicyError, unknown
from guardrail.values.answer import Answer, Piece, Usage
from guardrail.values.model import ModelSpec
from guardrail.values.request import Request
from guardrail.values.tools import for_probe

from ..params import CAPS, Params, Quirks, is_for_answer_only, with_instructions
from . import responses
from .clients import MAX_REPLY_BYTES, Clients, ReplyTooLarge, sending
from .errors import status_error
from .replies import ChatChunks, ResponseEvents, read_completion, read_stream

_APIS = ("chat", "responses")
_OPTIONS = ("api", "token_provider")
_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
_READ_ON_THE_LOOP = 100_000  # bytes


class _Service:
    """Identifies a model, address and key, which together share an API's rate limits."""


_services: WeakValueDictionary[tuple[object, ...], _Service] = WeakValueDictionary()


class OpenAIModel:
    """A chat model behind an OpenAI-compatible API.

    An optional setting that the API refuses is left out, and the call is repeated. After status
    429 or 503 with `Retry-After`, all of the process's calls to the model pause, for an hour at
    most. A call waits if that takes under half of its remaining time, and otherwise fails at once.
    A content filter counts as a refusal, and a reply over 32,000,000 bytes as a failed call.

    The judge's calls keep the `params` that route a call, drop those that shape an answer (such as
    `tools`, `stop`, `response_format`, penalties and a thinking budget), and set their own
    temperature and token cap. If reasoning uses up that cap, they get 4,096 tokens more. If the
    API refuses the cap, they are sent without one.

    Args:
        name: The model's name at the API.
        base_url: The API's address. By default it is `OPENAI_BASE_URL`, or else OpenAI's own.
            Azure's `/openai/v1` address needs no `api-version`.
        api_key_env: The environment variable that holds the key, by default `OPENAI_API_KEY`.
        params: Default settings for every request, such as `temperature`.
        api: With `"responses"`, every call has `store: false`, no `seed` and no token cap below 16.
            `conversation`, `previous_response_id`, `background` and any tool but a function are
            refused. If the model sends its reasoning only when asked, tool loops need
            `params={"include": ["reasoning.encrypted_content"]}`.
        token_provider: A blocking or async function that gives a token in place of a key, before
            each request. For Microsoft Entra ID, pass `azure.identity.get_bearer_token_provider(
            DefaultAzureCredential(), "https://cognitiveservices.azure.com/.default")`.

    Raises:
        PolicyError: If `api` is unknown.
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
        self.params = dict(params or {})
        self._api = api
        self._token_provider = token_provider
        self.service = _services.setdefault(
            (name, self._base_url, api_key_env, token_provider), _Service()
        )
        self._quirks = Quirks()
        self._clients: dict[asyncio.AbstractEventLoop, tuple[Clients, AsyncIterator[None]]] = {}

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
        [answer] = [item async for item in self._ask(request, {})]
        assert isinstance(answer, Answer)
        return answer

    def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        """Ask the model for a streamed answer.

        Args:
            request: The messages, and settings that take the place of the model's `params`.

        Yields:
            The pieces of text as they are written, and last the whole `Answer`.

        Raises:
            InputError: If the request holds something that the model cannot take.
            ModelError: If the call fails, or its reply holds no answer.
        """
        return self._ask(request, _STREAMING)

    async def _ask(
        self, request: Request, streaming: Mapping[str, Any]
    ) -> AsyncGenerator[Piece | Answer, None]:
        """Call the API, adjusting and retrying rejected settings before any piece is yielded."""
        params = Params({**self._wanted(request), **streaming}, request.purpose, self._quirks)
        has_own = self._api == "responses" and "instructions" not in request.params
        sent = with_instructions(request, self.params.get("instructions")) if has_own else None
        usage = Usage()
        with (await self._for_this_loop()).borrow() as client:
            for calls in count(1):
                try:
                    async with aclosing(self._post(client, request, params.current())) as items:
                        async for item in items:
                            if isinstance(item, Piece):
                                yield replace(item, request=sent) if sent else item
                            else:
                                answer = await self._read(item)
                except openai.APIStatusError as error:
                    if error.code == "content_filter":
                        yield Answer("", finish_reason="content_filter", refused=True, calls=calls)
                        return
                    if error.status_code in (400, 422) and params.adapt(
                        str(error.body), error.param
                    ):
                        continue
                    failure = status_error(self.name, error, request)
                    failure.calls = calls
                    raise failure from None
                except (openai.APIConnectionError, httpx2.TransportError, ReplyTooLarge) as error:
                    raise self._no_reply(client, error.__cause__ or error) from None
                usage += answer.usage
                if not params.make_room(answer):
                    break
        params.worked()
        yield replace(answer, calls=calls, usage=usage, notes=params.notes(self.name), request=sent)

    def _wanted(self, request: Request) -> dict[str, Any]:
        """The request's settings, on top of the defaults that apply to its purpose."""
        defaults = self.params if request.purpose == "draft" else for_probe(self.params)
        if request.purpose == "aside":
            defaults = {key: v for key, v in defaults.items() if not is_for_answer_only(key, v)}
        own = {key: v for key, v in request.params.items() if not (key in CAPS and v is None)}
        if not own.keys().isdisjoint(CAPS):
            defaults = {key: v for key, v in defaults.items() if key not in CAPS}
        return defaults | own

    async def _post(
        self, client: openai.AsyncOpenAI, request: Request, params: dict[str, Any]
    ) -> AsyncGenerator[Piece | bytes, None]:
        """Yield any streamed pieces, and then the body of the whole reply."""
        if self._api == "responses":
            path, body = "/responses", responses.request_body(request.messages, params)
        else:
            path, body = "/chat/completions", {**params, "messages": request.messages}
        # The plain route passes unknown fields on, and skips the SDK's costly conversions.
        post = partial(
            client.post, path, cast_to=bytes, **await sending(body | {"model": self.name})
        )
        if not params.get("stream"):
            yield await post()
            return
        assembly = ResponseEvents() if self._api == "responses" else ChatChunks()
        opened: Any = await post(stream=True, stream_cls=openai.AsyncStream[bytes])
        async with opened, aclosing(read_stream(self.name, opened.response, assembly)) as items:
            async for item in items:
                yield item

    async def _read(self, reply: bytes) -> Answer:
        translate = responses.as_completion if self._api == "responses" else dict
        read = partial(read_completion, self.name, reply, translate)
        return read() if len(reply) < _READ_ON_THE_LOOP else await in_thread(read)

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
        """Close the clients at loop shutdown. An async generator is the only hook for that."""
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
    """Build the model that a policy's `provider: openai` block describes.

    Args:
        spec: The block. Its options are `api` and `token_provider` (as `module:function`).

    Returns:
        The model.

    Raises:
        PolicyError: If an option is unknown or invalid.
    """
    options: dict[str, Any] = dict(spec.options)
    if misspelt := next((key for key in options if key not in _OPTIONS), None):
        raise PolicyError(
            f"{unknown('option', misspelt, _OPTIONS)} Request settings go under params."
        )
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
