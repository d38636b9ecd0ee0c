"""The guard's own models as LangChain chat models."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from langchain_core.language_models import LangSmithParams, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.runnables import Runnable
from pydantic import Field, field_validator

from guardrail.base import plugins
from guardrail.values.answer import Answer
from guardrail.values.model import Streaming, as_model
from guardrail.values.request import Request

from .hidden_calls import current_watcher
from .messages import remainder, to_openai, write
from .params import portable, shaping
from .streaming import OneMethodChatModel, Send


class AdapterChatModel(OneMethodChatModel):
    """One of the guard's own models as a LangChain chat model. It checks nothing itself.

    Over `TransformersModel` it passes its trace to the enclosing guard, so EUQ works if this is
    the last model in the chain. Over a model from `guardrail.testing` it tells drafts from probes,
    so that a chain can be tested.

    Attributes:
        model: A `Model`, or a function from chat messages to text.
        temperature: The sampling temperature.
        max_tokens: The most tokens in an answer.
        top_p: The share of probability that tokens are sampled from.
        seed: The seed for sampling.
        stop: Texts that end an answer.
    """

    model: Any = Field(exclude=True)
    temperature: float | None = None
    max_tokens: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: list[str] | None = None

    _is_a_model = field_validator("model")(staticmethod(as_model))

    @property
    def _llm_type(self) -> str:
        return "guardrail-adapter"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return shaping(getattr(self.model, "params", {})) | shaping(dict(self))

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: str | None = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        return self.bind(**kwargs, **portable({"tools": tools, "tool_choice": tool_choice}))

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return super()._get_ls_params(stop or self.stop, **{"model": self.model.name, **kwargs})

    async def _reply(
        self,
        messages: list[BaseMessage],
        arguments: dict[str, Any],
        metadata: Mapping[str, Any],
        send: Send | None,
    ) -> AIMessage:
        watcher = current_watcher.get()
        request = Request.of(to_openai(messages), params=portable(dict(self) | arguments))
        await plugins.prepare(self.model)
        request = replace(request, purpose=watcher.purpose) if watcher else request
        sent: list[AIMessageChunk] = []
        if send and isinstance(self.model, Streaming):
            async with aclosing(self.model.stream(request)) as items:
                async for item in items:
                    if isinstance(item, Answer):
                        answer = item
                    elif item.text:
                        sent.append(AIMessageChunk(content=item.text))
                        send(sent[-1])
        else:
            answer = await self.model.generate(request)
        if watcher:  # not in the message, which histories and checkpoints would store
            watcher.trace = answer.trace
        return remainder(write(answer, self.model.name), sent)
