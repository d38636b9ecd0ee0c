"""Any OpenAI-compatible chat API, through the official SDK."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any

import openai

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import ModelError, PolicyError
from guardrail.policy.settings import ModelSpec
from guardrail.values.answer import Answer
from guardrail.values.request import Request

from ._clients import Clients
from ._completion import read_completion
from ._http import is_retryable, rejected_param, retry_after

__all__ = ["OpenAIModel"]


class OpenAIModel:
    """A chat model behind an API. ``params`` are defaults for every request."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key_env: str | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        self._base_url = base_url or os.environ.get("OPENAI_BASE_URL")
        self._api_key_env = api_key_env
        self._params = dict(params or {})
        self._rejected: set[str] = set()
        self._clients: dict[asyncio.AbstractEventLoop, tuple[Clients, AsyncIterator[None]]] = {}

    async def prepare(self) -> None:
        await self._for_this_loop()

    async def generate(self, request: Request) -> Answer:
        with (await self._for_this_loop()).borrow() as client:
            return await self._generate(client, request)

    async def _generate(self, client: openai.AsyncOpenAI, request: Request) -> Answer:
        wanted = {**self._params, **request.params}
        if "max_completion_tokens" in request.params:
            wanted.pop("max_tokens", None)
        calls = 0
        while True:
            calls += 1
            params = {key: value for key, value in wanted.items() if key not in self._rejected}
            body = {**params, "model": self.name, "messages": request.messages}
            try:
                # The plain route passes unknown fields on, and skips the SDK's costly conversions.
                reply = await client.post("/chat/completions", body=body, cast_to=bytes)
                break
            except openai.APIStatusError as error:
                if error.code == "content_filter":
                    return Answer("", finish_reason="content_filter", refused=True, calls=calls)
                if not (rejected := _rejected_param(error, params)):
                    raise _status_error(self.name, error, client.api_key) from None
                self._rejected.add(rejected)
            except openai.APIConnectionError as error:
                cause = type(error.__cause__ or error).__name__
                address = client.base_url.copy_with(userinfo=b"", query=None)
                raise ModelError(f"no reply from {address} ({cause})", retryable=True) from None
        left_out = sorted(wanted.keys() - params.keys())
        notes = tuple(f"{self.name} rejects {key}, so it was left out" for key in left_out)
        return read_completion(self.name, reply, calls=calls, notes=notes)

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
        variable = self._api_key_env or "OPENAI_API_KEY"
        key = os.environ.get(variable, "").strip()
        if not key and (self._api_key_env or not self._base_url):
            raise PolicyError(
                f"{self.name} needs a key: set {variable}. For a server of your own, set base_url."
            )
        return Clients(key or "no-key", self._base_url)


def from_spec(spec: ModelSpec) -> OpenAIModel:
    if spec.options:
        raise PolicyError("the provider openai takes no options; request settings go under params")
    return OpenAIModel(
        spec.name, base_url=spec.base_url, api_key_env=spec.api_key_env, params=spec.params
    )


def _rejected_param(error: openai.APIStatusError, sent: Mapping[str, Any]) -> str | None:
    is_complaint = error.status_code in (400, 422)
    return rejected_param(str(error.body), sent, error.param) if is_complaint else None


def _status_error(name: str, error: openai.APIStatusError, key: str) -> ModelError:
    status = error.status_code
    body = error.body[0] if isinstance(error.body, list) and error.body else error.body
    said = body.get("message", body) if isinstance(body, dict) else body
    detail = str(said).replace(key, "[key]")[:2000]
    hint = {401: "; check the key", 404: "; check the model's name and base_url"}.get(status, "")
    code = f" ({error.code})" if re.fullmatch(r"[a-z_]{3,40}", str(error.code or "")) else ""
    return ModelError(
        f"{name} answered with status {status}{code}{hint}",
        status=status,
        retryable=is_retryable(status, error.code),
        retry_after=retry_after(error.response.headers),
        detail=detail,  # some servers quote what the model wrote
    )
