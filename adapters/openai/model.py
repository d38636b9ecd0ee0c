"""Call any OpenAI-compatible API through the official SDK."""

import os
import pkgutil
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Literal
from urllib.parse import parse_qsl

import openai

from guardrail.base.concurrency import call
from guardrail.base.errors import InputError, PolicyError, unknown
from guardrail.values.answer import Answer
from guardrail.values.model import ModelSpec
from guardrail.values.request import Request

from ..api_model import ApiModel, Assembly, Json, options_of
from .replies import ChatChunks, ResponseEvents, read_completion, response_as_completion
from .requests import chat_body, responses_body, responses_settings

_ROUTES = {
    "chat": ("chat/completions", "responses", "embeddings"),
    "responses": ("responses", "embeddings"),
}


class OpenAIModel(ApiModel):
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

    _sdk = openai
    _key_variable = "OPENAI_API_KEY"
    _streaming: Mapping[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}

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
        if api not in _ROUTES:
            raise PolicyError(unknown("api", api, _ROUTES))
        base_url = base_url or os.environ.get("OPENAI_BASE_URL")
        super().__init__(name, base_url, api_key_env, params, token_provider)
        self.routes = _ROUTES[api]
        self._instructions = self.params.get("instructions") if api == "responses" else None

    def _body(self, request: Request, params: Json) -> tuple[Json, dict[str, str]]:
        match params.get("tools"):
            case [*tools] if dated := [t["type"] for t in tools if _is_anthropics(t)]:
                raise InputError(f"tools: {dated[0]} needs the provider anthropic")
        write = responses_body if self.routes[0] == "responses" else chat_body
        return write(request.messages, params), {}

    def _defaults(self, route: str) -> Json:
        if route == "responses":
            return responses_settings(self.params)
        return {} if route == "embeddings" else self.params

    def _assembly(self, route: str) -> Assembly:
        return ResponseEvents() if route == "responses" else ChatChunks()

    def _answer(self, route: str, reply: bytes) -> Answer:
        translate = response_as_completion if route == "responses" else dict
        return read_completion(self.name, reply, translate)

    @staticmethod
    def _client(key: Any, base_url: str | None, http: Json, **settings: Any) -> Any:
        address, _, query = (base_url or "").partition("?")
        # Azure's portal shows the address with its route.
        address = address.removesuffix("/chat/completions").removesuffix("/responses")
        settings |= {
            "base_url": address or None,
            "default_query": dict(parse_qsl(query)),
            "http_client": openai.DefaultAsyncHttpxClient(**http),
        }
        key = partial(call, key) if callable(key) else key
        if version := settings["default_query"].get("api-version"):
            settings["azure_ad_token_provider" if callable(key) else "api_key"] = key
            return openai.AsyncAzureOpenAI(api_version=version, **settings)
        return openai.AsyncOpenAI(api_key=key, **settings)


def _is_anthropics(tool: object) -> bool:
    """Whether this is one of Anthropic's own tools, whose types end in a date."""
    return isinstance(tool, dict) and bool(re.search(r"_\d{8}$", str(tool.get("type"))))


def from_spec(spec: ModelSpec) -> OpenAIModel:
    """Build the model that a policy's `provider: openai` block describes.

    Args:
        spec: The block. Its options are `api` and `token_provider` (as `module:function`).

    Returns:
        The model.

    Raises:
        PolicyError: If an option is unknown or invalid.
    """
    options = options_of(spec, "api", "token_provider")
    if named := options.get("token_provider"):
        try:
            options["token_provider"] = pkgutil.resolve_name(str(named))
        except (ImportError, AttributeError, ValueError) as error:
            raise PolicyError(f"token_provider must be a module:function ({error})") from None
    return OpenAIModel(spec.name, **options)
