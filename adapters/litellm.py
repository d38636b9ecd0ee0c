"""A guardrail for LiteLLM's proxy, which writes the draft. The guard decides what goes out."""

import re
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from guardrail.base.errors import GuardrailError, InputError, ModelError, PolicyError, needs_extra
from guardrail.guard import Guard, GuardResult, RunKeywords
from guardrail.policy.policy import PolicyLike
from guardrail.values.answer import Answer, Piece
from guardrail.values.request import Request, passages_of

from .api_model import Json
from .http_errors import TOO_LONG, library_error
from .openai.replies import ChatChunks, read_completion
from .params import Params, Quirks, with_defaults

with needs_extra("litellm", "the guardrail for LiteLLM"):
    import litellm
    from litellm.integrations.custom_guardrail import CustomGuardrail
    from litellm.litellm_core_utils.internal_call_metadata import (
        sanitized_forwardable_call_metadata,
    )
    from litellm.types.guardrails import GuardrailEventHooks

    from guardrail.server.reasoning import LastDraft, ReasoningMemory
    from guardrail.server.replies import Presenter, encode, pick

__all__ = ["HallucinationGuardrail"]

_CONNECTION = (
    *("api_key", "api_base", "base_url", "api_version", "organization", "deployment_id"),
    *("extra_headers", "default_headers", "headers", "turn_off_message_logging"),
)
"""What a client may say about how to reach the provider. None of it goes to the audit log."""
_TRANSPORT = ("stream", "stream_options", "timeout", "request_timeout", "max_retries")
_SETTINGS = {*litellm.OPENAI_CHAT_COMPLETION_PARAMS} - {*_CONNECTION, *_TRANSPORT}
_ANSWERS = re.compile(r"(?:completions|responses|messages|converse(?:-stream)?|eContent)$")
"""The ends of the routes on which a model writes an answer. Gemini's is `generateContent`."""


class HallucinationGuardrail(CustomGuardrail):  # type: ignore[misc]
    """Checks, mends or withholds the chat completions of a LiteLLM proxy, and logs each decision.

    Name it in the proxy's config, with `mode: post_call`. A reply, or a stream's last chunk with a
    choice, has the decision under `guardrail`. The judge, probes and a retried tool call go to the
    deployment that answered, with no fallback or cache, and are billed to the caller's key. A
    request's `metadata` may hold `guardrail_context`, `guardrail_user` and `guardrail_tags`.

    In enforce mode, `n` above 1 and the other routes that write text, such as `/v1/responses`,
    get status 400. In the other modes every reply goes out as LiteLLM made it.

    Args:
        policy: A preset's name, or the path of a policy file. Its `model` is not used.
        **settings: LiteLLM's own, such as `guardrail_name` and `default_on`.

    Attributes:
        guard: The `Guard`, with its audit log.

    Raises:
        PolicyError: If the policy does not load, or the guardrail could not replace a reply.
    """

    def __init__(self, policy: PolicyLike = "rag", **settings: Any) -> None:
        if settings.get("run_in_parallel"):
            raise PolicyError("with run_in_parallel, LiteLLM would serve the unchecked reply")
        super().__init__(supported_event_hooks=[GuardrailEventHooks.post_call], **settings)
        self.guard = Guard(policy)
        self._is_enforced = self.guard.policy.mode == "enforce"
        self._quirks: dict[str, Quirks] = defaultdict(Quirks)
        self._reasoning = ReasoningMemory()

    async def async_pre_call_deployment_hook(self, kwargs: Json, call_type: object) -> Json:
        """Put back the reasoning behind earlier tool calls, which the client was not given."""
        if call_type == "acompletion" and kwargs.get("messages"):
            request = self._reasoning.restore(_scope(kwargs), Request(tuple(kwargs["messages"])))
            kwargs["messages"] = list(request.messages)
        return kwargs

    async def async_post_call_success_deployment_hook(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. The proxy's hook follows, and the guard's own calls pass through here."""

    async def async_post_call_success_hook(
        self, data: Json, user_api_key_dict: Any, response: Any
    ) -> Any:
        """Return what may go out in place of a whole reply."""
        with _http_errors():
            if not self._is_chat(user_api_key_dict, response):
                return None
            request = self._request(data)
            model = LastDraft(_Deployment(data, response, self._quirks))
            result = await self.guard.using(model).run(request, **_labels(data))
        completion = self._completion(data, request, result, model)
        if not self._is_enforced:
            return response.model_copy(update=pick(completion, "guardrail"))
        reply = litellm.ModelResponse(**completion)
        reply._hidden_params = response._hidden_params  # for LiteLLM's headers and its spend log
        return reply

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: Any, response: Any, request_data: Json
    ) -> AsyncIterator[Any]:
        """Yield the chunks that may go out in place of a stream."""
        data, sent = request_data, 0
        with _http_errors():
            if not self._is_chat(user_api_key_dict, response):
                async for chunk in response:
                    yield chunk
                return
            request = self._request(data)
            model = LastDraft(_Deployment(data, response, self._quirks))
            items = self.guard.using(model).run_stream(request, **_labels(data))
            async with aclosing(items):
                async for item in items:
                    while model.chunks and not self._is_enforced:
                        yield model.chunks.popleft()
                    if isinstance(item, Piece) and item.text and self._is_enforced:
                        role = None if sent else "assistant"
                        yield _chunk(model.head, {"role": role, "content": item.text})
                        sent += len(item.text)
        if self._is_enforced:
            assert isinstance(item, GuardResult)
            for chunk in _last_chunks(self._completion(data, request, item, model), sent):
                yield chunk

    def _is_chat(self, caller: Any, reply: object) -> bool:
        """Whether this is a chat completion. Any other answer is refused in enforce mode."""
        route = caller.request_route or ""
        if route.endswith("/chat/completions") and not isinstance(reply, dict):  # or it is raw
            return True
        if _ANSWERS.search(route) and self._is_enforced:
            raise InputError(f"{self.guardrail_name} can check only /v1/chat/completions")
        return False

    def _request(self, data: Json) -> Request:
        request = Request.of(data["messages"], params=pick(data, *sorted(_SETTINGS)))
        if (context := data["metadata"].get("guardrail_context")) is not None:
            request = replace(request, context=passages_of(context))
        if data.get("n") not in (None, 1) and not self._is_enforced:
            return replace(request, uncheckable="the request asks for several answers")
        if data.get("functions") and self._is_enforced:
            raise InputError("functions is OpenAI's retired form of tools. Send tools instead.")
        return request

    def _completion(
        self, data: Json, request: Request, result: GuardResult, model: LastDraft
    ) -> Json:
        if self._is_enforced:
            self._reasoning.keep(_scope(data), request, model.behind(result.answer))
        decision = result.decision.model_dump(mode="json")
        status = "success" if decision["action"] == "allow" else "guardrail_intervened"
        self.add_standard_logging_guardrail_information_to_request_data(decision, data, status)
        completion = Presenter(request, self.guard.policy).completion(result)
        return {**completion, **model.head, "guardrail": decision}


class _Deployment:
    """The deployment that answered one request. Its first draft is the reply that LiteLLM has."""

    def __init__(self, data: Json, reply: Any, quirks: Mapping[str, Quirks]) -> None:
        self._data, self._reply, self._quirks = data, reply, quirks
        self.chunks: deque[Any] = deque()
        """LiteLLM's own chunks, as far as they have been read and not passed on."""
        self.head: Json = {}
        """The id, time and model of LiteLLM's reply."""
        self._locate(_written_by(reply) or data["metadata"].get("model_info", {}).get("id"))

    def _locate(self, id: str | None) -> None:
        """Find the deployment. After a fallback, it is not the one that the request named."""
        from litellm.proxy.proxy_server import llm_router

        self._id = id
        found = llm_router and id and llm_router.get_model_info(id)
        own = dict(found["litellm_params"]) if found else {"model": self._data["model"]}
        if "*" in own["model"]:
            own["model"] = self._data["metadata"]["deployment"]
        self.name: str = own["model"].split("/", 1)[-1]  # without the provider
        self.params = pick(own, *_SETTINGS)
        self.service = self._quirks[f"{id} {self.name}"]
        self._route = {key: value for key, value in own.items() if key not in _SETTINGS}
        self._route |= pick(found or {}, "model_info") | pick(self._data, *_CONNECTION)

    async def generate(self, request: Request) -> Answer:
        if request.purpose == "draft" and not request.withheld_turns:
            *_, answer = [item async for item in self.stream(request)]
            assert isinstance(answer, Answer)
            return answer
        params = Params(with_defaults(request, self.params), request.purpose, self.service)
        return await params.ask(self.name, partial(self._call, request))

    async def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        if request.withheld_turns:
            yield await self.generate(request)
            return
        try:
            if not self._data.get("stream"):
                whole = self._reply.model_dump()
            else:
                assembly = ChatChunks()
                async for chunk in self._reply:
                    self.chunks.append(chunk)
                    if (id := _written_by(chunk)) and id != self._id:  # a stream can fall back too
                        self._locate(id)
                    event = chunk.model_dump(exclude_none=True)
                    self.head = self.head or pick(event, "id", "created", "model")
                    yield assembly.add(event) or Piece("")
                whole = assembly.whole(is_done=True)
            self.head = pick(whole, "id", "created", "model")
            yield read_completion(self.name, encode(whole))
        except Exception as error:
            failure = error if isinstance(error, ModelError) else library_error(self.name, error)
            failure.retryable = False  # LiteLLM has made its own retries
            raise failure from None

    async def _call(self, request: Request, params: Json) -> Answer:
        caller = sanitized_forwardable_call_metadata(
            self._data["metadata"], "llm_as_a_judge_guardrail"
        )
        own = {"metadata": caller, "cache": {"no-cache": True, "no-store": True}, "max_retries": 0}
        own |= {"messages": list(request.messages), "stream": False, "drop_params": True}
        try:
            reply = await litellm.acompletion(**self._route | params | own)
        except litellm.ContentPolicyViolationError:
            return Answer("", finish_reason="content_filter", refused=True)
        except Exception as error:
            code = TOO_LONG if isinstance(error, litellm.ContextWindowExceededError) else None
            raise library_error(self.name, error, code) from None
        return read_completion(self.name, encode(reply.model_dump()))


def _written_by(reply: Any) -> str | None:
    """The id of the deployment that a reply or a chunk came from."""
    id: str | None = getattr(reply, "_hidden_params", {}).get("model_id")
    return id


def _labels(data: Json) -> RunKeywords:
    given = data["metadata"]
    user = given.get("guardrail_user") or data.get("user") or given.get("user_api_key_user_id")
    return {"user": user, "tags": given.get("guardrail_tags")}


def _scope(data: Json) -> str:
    """Identify the caller's key, so that nobody gets another's reasoning."""
    return str((data.get("metadata") or {}).get("user_api_key_hash"))


def _last_chunks(completion: Json, sent: int) -> Iterator[Any]:
    head, [choice] = pick(completion, "id", "created", "model"), completion["choices"]
    delta = choice["message"] | {"role": None if sent else "assistant"}
    delta["content"] = delta["content"] and delta["content"][sent:]
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    yield _chunk(head, delta, logprobs=choice["logprobs"])
    yield _chunk(head | pick(completion, "guardrail"), {}, finish_reason=choice["finish_reason"])
    yield litellm.ModelResponseStream(**head, choices=[], usage=completion["usage"])


def _chunk(head: Json, delta: Json, **choice: Any) -> Any:
    return litellm.ModelResponseStream(**head, choices=[{"index": 0, "delta": delta, **choice}])


@contextmanager
def _http_errors() -> Iterator[None]:
    try:
        yield
    except GuardrailError as error:
        status = 400 if isinstance(error, InputError) else getattr(error, "status", None)
        raise litellm.APIError(status or 503, str(error), "guardrail", "") from None
