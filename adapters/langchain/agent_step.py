"""One call that an agent makes to its model. Only the model is asked again, so no tool reruns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import Runnable, ensure_config
from langgraph.errors import GraphBubbleUp

from guardrail.base.concurrency import call
from guardrail.values.answer import Answer
from guardrail.values.request import Request

from .conversation import request_for
from .hidden import Watcher, observe
from .messages import read, reworded
from .model import ChatModel
from .params import Settings, portable
from .structured import Structure

_ANSWER = "response_format"


class AgentStep:
    def __init__(
        self,
        asked: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Any],
        settings: Settings,
    ) -> None:
        self.structure = Structure(asked.response_format) if asked.response_format else None
        self.messages = [*filter(None, [asked.system_message]), *asked.messages]
        self.request = self._request(asked)
        self.config = ensure_config()
        """The graph's own, which middleware further in needs for its stream writer and store."""
        self.response: ModelResponse[Any] | None = None
        """What the agent made of the draft."""
        self.pause: GraphBubbleUp | None = None
        """An interrupt raised further in, which is no failure and must reach the graph."""
        self._asked = asked
        self._handler = handler
        self._model = ChatModel(asked.model, settings)

    async def generate(self, request: Request) -> Answer:
        changes = self._changes(request)

        async def send(model: Runnable[Any, Any], arguments: dict[str, Any]) -> Answer:
            asked = self._asked.override(
                **changes | {"model": model, "model_settings": arguments}  # type: ignore[arg-type]
            )
            return await observe(
                self._model.name,
                Watcher(request),
                lambda: self._answer(request, asked),
                config=self.config,
            )

        if request.purpose == "aside":
            return await self._model.ask(request, send, {})
        settings = self._asked.model_settings
        return await self._model.ask(request, send, settings, given=self.request.params)

    def _request(self, asked: ModelRequest[Any]) -> Request:
        arguments = {"tool_choice": asked.tool_choice, **asked.model_settings}
        arguments |= self.structure.arguments if self.structure else {}
        arguments["tools"] = [*asked.tools, *arguments.get("tools", ())]
        names = self.structure.names if self.structure else frozenset()
        return request_for(self.messages, portable(arguments), names | {_ANSWER})

    def _changes(self, request: Request) -> dict[str, Any]:
        if request.purpose == "aside":  # through the handler too, which may redact what is sent
            nothing = dict.fromkeys(("system_message", "tool_choice", "response_format"))
            return {**nothing, "tools": [], "messages": convert_to_messages(request.messages)}
        messages: Sequence[BaseMessage] = self.messages
        if request.purpose == "probe":
            messages = reworded(messages, self.request, request)
        return {"messages": list(messages[-len(self._asked.messages) :])}

    async def _answer(self, request: Request, asked: ModelRequest[Any]) -> Answer:
        try:
            response: ModelResponse[Any] = await call(self._handler, asked)
        except GraphBubbleUp as pause:
            if request.purpose == "draft":
                self.pause = pause
            raise
        if request.purpose == "draft":
            self.response = response
        answer = read(next(m for m in response.result if isinstance(m, AIMessage)))
        # The agent itself replies to a call that carries the answer. A schema with no title gets
        # a random name, and one set further in is not known here, so such calls are renamed.
        answered = {m.name for m in response.result if isinstance(m, ToolMessage)}
        unknown = answered - request.answer_tools
        calls = (replace(c, name=_ANSWER) if c.name in unknown else c for c in answer.tool_calls)
        return replace(answer, tool_calls=tuple(calls))
