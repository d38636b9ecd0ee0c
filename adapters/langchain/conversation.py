"""One call to a chat model, as the guard sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage

from guardrail.values.answer import Answer
from guardrail.values.request import Request

from .messages import reworded, to_openai
from .model import ChatModel
from .params import answer_tools


def request_for(
    messages: Sequence[BaseMessage],
    params: Mapping[str, Any],
    carrying: frozenset[str] | None = None,
) -> Request:
    """``carrying`` names the tools that carry the answer, if more is known than ``params`` say."""
    if carrying is None:
        carrying = answer_tools(params.get("tools", ()), params.get("tool_choice"))
    return replace(Request.of(to_openai(messages), params=params), answer_tools=carrying)


class Conversation:
    """Sends the caller's own messages and arguments, which say more than a ``Request`` can."""

    def __init__(
        self,
        model: ChatModel,
        messages: Sequence[BaseMessage],
        arguments: Mapping[str, Any],
        params: Mapping[str, Any],
        carrying: frozenset[str] | None = None,
    ) -> None:
        self.request = request_for(messages, params, carrying)
        self._model = model
        self._messages = messages
        self._arguments = arguments

    async def generate(self, request: Request) -> Answer:
        if request.purpose == "aside":
            return await self._model.generate(request)
        messages = self._messages
        if request.purpose == "probe":
            messages = reworded(messages, self.request, request)
        send = partial(self._model.send, request, messages)
        return await self._model.ask(request, send, self._arguments, given=self.request.params)
