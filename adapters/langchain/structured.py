"""An agent's ``response_format``, for answers that another model or a person wrote."""

import json
from typing import Any

from langchain.agents.middleware import ModelResponse
from langchain.agents.structured_output import (
    AutoStrategy,
    ProviderStrategy,
    ProviderStrategyBinding,
    ToolStrategy,
)
from langchain_core.messages import AIMessage, ToolMessage


class Structure:
    def __init__(self, response_format: Any) -> None:
        if isinstance(response_format, AutoStrategy):
            response_format = response_format.schema
        if isinstance(response_format, ProviderStrategy):
            self._specs = {response_format.schema_spec.name: response_format.schema_spec}
            self.arguments = response_format.to_model_kwargs()
            """What asks a chat model for this structure."""
        else:
            is_strategy = isinstance(response_format, ToolStrategy)
            strategy = response_format if is_strategy else ToolStrategy(response_format)
            self._specs = {spec.name: spec for spec in strategy.schema_specs}
            tools = [
                {"name": spec.name, "description": spec.description, "parameters": spec.json_schema}
                for spec in self._specs.values()
            ]
            self.arguments = {"tools": tools, "tool_choice": "any"}
        self.names = frozenset(self._specs)

    def respond(self, message: AIMessage) -> ModelResponse[Any] | None:
        """Parse a message as the agent would have. ``None`` if it does not fit the schema."""
        calls = [call for call in message.tool_calls if call["name"] in self.names]
        if message.tool_calls and not calls:  # ordinary tools, which the agent goes on to run
            return ModelResponse([message])
        if len(calls) > 1:
            return None
        text = json.dumps(calls[0]["args"]) if calls else message.text
        for spec in [self._specs[calls[0]["name"]]] if calls else self._specs.values():
            try:
                parsed = ProviderStrategyBinding.from_schema_spec(spec).parse(AIMessage(text))
            except ValueError:
                continue
            receipts = [ToolMessage(text, tool_call_id=c["id"], name=c["name"]) for c in calls]
            return ModelResponse([message, *receipts], parsed)
        return None
