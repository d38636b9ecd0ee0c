"""Call Anthropic's Messages API through the official SDK."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import anthropic

from guardrail.values.answer import Answer
from guardrail.values.model import ModelSpec
from guardrail.values.request import Message, Request
from guardrail.values.sources import readable
from guardrail.values.tools import hosted_tools

from ..api_model import MALFORMED, ApiModel, Assembly, Json, options_of
from ..http_errors import failed_reply, status_error
from ..openai.replies import read_completion
from ..params import THOUGHTS, Send, hosted_turns
from .messages import MessageEvents, as_completion, request_body, settings_of

_UNSUPPORTED = ("logprobs", "top_logprobs", "frequency_penalty", "presence_penalty", "verbosity")
_COUNTED = ("messages", "system", "tools", "tool_choice", "thinking", "output_config")
_MOST_REMEMBERED = 10_000

_withheld: dict[int, tuple[Message, ...]] = {}
"""The turns that sent a doubted tool call back, by the `_key` of the reply that followed.

The caller never sees those turns, but the reply's thinking holds only while they stand before it.
If it has none, theirs is the thinking that a tool loop must start with.
"""


class AnthropicModel(ApiModel):
    """A Claude model. It needs the extra `anthropic`.

    Messages and settings are in OpenAI's format, as for any model. Anthropic's `document` and
    `search_result` blocks, and its own settings such as `thinking`, can stand among them.
    `max_tokens` is 8,192 more than any thinking budget, unless you set it.

    A setting that the model refuses is left out, and so is earlier thinking whose signature no
    longer holds. The decision then has a note. A probe keeps only the cache marks that stand before
    its question, and the judge's call has none. Pauses and limits are those of `OpenAIModel`.

    Args:
        name: The model's name at the API.
        base_url: The API's address. By default it is `ANTHROPIC_BASE_URL`, or else Anthropic's own.
        api_key_env: The environment variable that holds the key, by default `ANTHROPIC_API_KEY`.
        params: Default settings for every request. `betas` lists values for `anthropic-beta`.
    """

    routes = ("messages",)
    _sdk = anthropic
    _key_variable = "ANTHROPIC_API_KEY"
    _prefix = "/v1/"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key_env: str | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        base_url = base_url or os.environ.get("ANTHROPIC_BASE_URL")
        super().__init__(name, base_url, api_key_env, params)
        self._quirks.unsupported.update(_UNSUPPORTED)

    async def count_tokens(self, request: Request) -> int:
        """Ask the API how many input tokens a request has. No answer is generated.

        Raises:
            ModelError: If the call fails.
        """
        body, headers = self._body(request, self._wanted(request))
        counted = {key: body[key] for key in _COUNTED if key in body} | {"model": self.name}
        async with self._open("messages/count_tokens", counted, headers) as response:
            if not response.is_success:
                raise status_error(self.name, response, request)
            reply = await response.aread()
        try:
            return int(json.loads(reply)["input_tokens"])
        except MALFORMED:
            raise failed_reply(f"{self.name} sent a reply that holds no count", b"") from None

    def _wanted(self, request: Request) -> Json:
        params = {**request.params, **(request.params.get("anthropic") or {})}
        params.pop("anthropic", None)
        return super()._wanted(replace(request, params=params)) | {THOUGHTS: True}

    def _body(self, request: Request, params: Json) -> tuple[Json, dict[str, str]]:
        messages = request.messages
        if THOUGHTS in params:
            messages = tuple(_with_withheld(messages))
        is_lacking = request.purpose == "probe" and bool(hosted_tools(self.params))
        request = replace(request, messages=messages, lost_tools=request.lost_tools or is_lacking)
        body = request_body(request, params)
        betas = body.pop("betas", None)
        named = betas if isinstance(betas, str) else ",".join(map(str, betas or ()))
        return body, {"anthropic-beta": named} if named else {}

    def _defaults(self, route: str) -> Json:
        return {key: value for key, value in settings_of(self.params).items() if key != "betas"}

    async def _call(self, request: Request, send: Send | None, params: Json) -> Answer:
        answer = await super()._call(request, send, params)
        if request.purpose != "draft" or not answer.native:
            return answer
        if request.withheld_turns:
            _remember(request, answer.native["choices"][0]["message"], params)
        return replace(answer, request=_with_hosted_results(request, answer))

    def _assembly(self, route: str) -> Assembly:
        return MessageEvents()

    def _answer(self, route: str, reply: bytes) -> Answer:
        return read_completion(self.name, reply, as_completion)

    @staticmethod
    def _client(key: Any, base_url: str | None, http: Json, **settings: Any) -> Any:
        return anthropic.AsyncAnthropic(
            api_key=key,
            base_url=base_url and re.sub(r"/v1(?:/messages)?/?$", "", base_url),
            http_client=anthropic.DefaultAsyncHttpxClient(**http),
            open_telemetry=False,  # its spans may hold the draft
            **settings,
        )


def _key(before: Sequence[Message], turn: Message) -> int | None:
    """Identify a reply with what led to it, since some servers give all callers the same ids."""
    match turn:
        case {"tool_calls": [{"id": mark}, *_]} | {"thinking_blocks": [{"signature": mark}, *_]}:
            return hash((str(mark), *map(readable, before[:1]), *map(readable, before[-1:])))
    return None


def _remember(request: Request, reply: Message, params: Json) -> None:
    start = -request.withheld_turns
    key = _key(request.messages[:start], reply)
    if key and (THOUGHTS in reply or params.get("thinking")):
        _withheld[key] = request.messages[start:]
        for oldest in list(_withheld)[:-_MOST_REMEMBERED]:
            _withheld.pop(oldest, None)


def _with_withheld(messages: Sequence[Message]) -> Iterator[Message]:
    for place, turn in enumerate(messages):
        if _withheld and (key := _key(messages[:place], turn)):
            yield from _withheld.get(key, ())
        yield turn


def _with_hosted_results(request: Request, answer: Answer) -> Request | None:
    """Add what the provider's own tools found to the request, since the model read that too."""
    blocks = answer.native["anthropic"]["content"]
    found = [block for block in blocks if block["type"].endswith("_tool_result")]
    if not found:
        return None
    # A web search's pages are encrypted, and only what is cited of them can be read.
    found += [each for block in blocks for each in block.get("citations") or () if "url" in each]
    text = re.sub(r'"encrypted_\w+": "[^"]*"', "", json.dumps(found, ensure_ascii=False))
    return replace(request, messages=(*request.messages, *hosted_turns(text)))


def from_spec(spec: ModelSpec) -> AnthropicModel:
    """Build the model that a policy's `provider: anthropic` block describes.

    Raises:
        PolicyError: If the block has options, of which this provider has none.
    """
    return AnthropicModel(spec.name, **options_of(spec))
