"""A chat model's arguments as the guard's OpenAI-style params, and the other way round."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from langchain_core.caches import BaseCache
from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseChatModel, BaseLanguageModel
from langchain_core.tools import StructuredTool
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool

from guardrail.values.request import Request

from ..params import CAPS, TOKEN_LIMITS, Quirks, is_for_answer_only

QuirksByModel: TypeAlias = dict[str, Quirks]
"""What has been learned about each model, by its name. It is kept from call to call."""

NESTED = ("model_kwargs", "extra_body")
"""The fields whose contents are passed to the provider unchanged."""

_PLAIN = (
    "temperature",
    "seed",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "top_logprobs",
    "logprobs",
)
# Params can come from a gateway's client, so nothing but these may ever reach a chat model.
_FIELDS = dict.fromkeys(CAPS, TOKEN_LIMITS) | {key: (key,) for key in _PLAIN}
_SHAPING = (
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty"),
    *("repetition_penalty", "repeat_penalty", "logit_bias", "stop", "verbosity"),
    *("reasoning", "reasoning_effort", "thinking", "thinking_budget", "thinking_level"),
)
_USUAL_NAMES = {key: key for key in _SHAPING} | {"stop_sequences": "stop"}
_USUAL_NAMES |= dict.fromkeys(TOKEN_LIMITS, "max_tokens")


def flattened(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a model's fields and arguments, and the settings nested in them. Later ones win."""
    return {
        key: value
        for layer in layers
        for settings in (layer, *map(layer.get, NESTED))
        if isinstance(settings, Mapping)
        for key, value in settings.items()
        if value is not None
    }


def generation_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that affect a model's answers, under their standard names."""
    given = (setting for layer in layers for setting in flattened(layer).items())
    return {_USUAL_NAMES[key]: value for key, value in given if key in _USUAL_NAMES}


def without_answer_form(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A binding's arguments, without those that say what the application's answer looks like."""
    return {
        key: without_answer_form(value) if key in NESTED and value else value
        for key, value in arguments.items()
        if key not in TOKEN_LIMITS and not is_for_answer_only(key, value)
    }


def for_asides(model: BaseChatModel) -> BaseChatModel:
    """A copy without the fields that shape the answer. `tuned` sets its token cap."""
    fields, own = type(model).model_fields, dict(model)
    update: dict[str, Any] = {key: without_answer_form(own[key]) for key in NESTED if own.get(key)}
    for key in fields.keys() - {"text", *TOKEN_LIMITS}:  # as a field, "text" names other things
        if is_for_answer_only(key, own.get(key)) and not fields[key].is_required():
            update[key] = fields[key].get_default(call_default_factory=True)
    changed = {key: value for key, value in update.items() if value != own[key]}
    return copy_of(model, changed) if changed else model


def openai_params(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that the guard or another model can use, in OpenAI's format."""
    params = {key: arguments[key] for key in (*_FIELDS, "stop") if arguments.get(key) is not None}
    if tools := _openai_tools(arguments.get("tools") or ()):
        params["tools"] = tools
        names = [tool["function"]["name"] for tool in tools]
        if choice := _tool_choice(arguments.get("tool_choice"), names):
            params["tool_choice"] = choice
    if wanted := arguments.get("response_format"):
        params["response_format"] = response_format(wanted)
    return params


def response_format(schema: Any) -> dict[str, Any]:
    if isinstance(schema, dict) and schema.get("type") in ("text", "json_object", "json_schema"):
        return schema
    described = schema if isinstance(schema, dict) else convert_to_json_schema(schema)
    name = described.get("title", "answer")
    return {"type": "json_schema", "json_schema": {"name": name, "schema": described}}


def answer_tools(tools: Sequence[Any], tool_choice: object) -> frozenset[str]:
    """Name the schema-only tools, which hold structured output when a tool call is forced."""
    if _tool_choice(tool_choice, []) != "required":
        return frozenset()
    schemas = [
        tool
        for tool in tools
        if isinstance(tool, type | dict)
        or (isinstance(tool, StructuredTool) and not (tool.func or tool.coroutine))
    ]
    return frozenset(tool["function"]["name"] for tool in _openai_tools(schemas))


def fits(text: str, schema: Any) -> bool:
    """Whether the text is JSON under the schema, which LangChain does not check for a dict."""
    return Request((), {"response_format": response_format(schema)}).fits_format(text)


def wants_structure(request: Request) -> bool:
    """Whether structured output is expected, so a rule's plain message would not parse."""
    is_forced = isinstance(request.params.get("tool_choice"), dict)
    return request.wants_json or bool(request.answer_tools) or is_forced


def is_internal_call(metadata: Mapping[str, Any]) -> bool:
    """Whether this is an internal call by LangChain's middleware, not an answer to a user."""
    return metadata.get("lc_source") in ("summarization", "tool_selection", "tool_emulation")


def copy_of(model: BaseChatModel, update: Mapping[str, Any]) -> BaseChatModel:
    """Copy a model so that callbacks see the copy's settings, not the original's cached ones."""
    copied = model.model_copy(update=update)
    vars(copied).pop("_serialized", None)
    return copied


def is_cached(model: BaseLanguageModel[Any]) -> bool:
    has_cache = isinstance(model.cache, BaseCache) or get_llm_cache() is not None
    return has_cache and model.cache is not False


def uncached(model: BaseChatModel) -> BaseChatModel:
    return model.model_copy(update={"cache": False}) if is_cached(model) else model


def sampling_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in params.items() if key in _FIELDS and value is not None}


def tuned(model: BaseChatModel, settings: Mapping[str, Any]) -> BaseChatModel:
    """Copy the model with the settings it has fields for. Call keywords vary by provider."""
    update = {
        field: value
        for key, value in settings.items()
        for field in _FIELDS[key]
        if field in type(model).model_fields
    }
    if (model.profile or {}).get("temperature") is False:
        update.pop("temperature", None)
    # A copy keeps the original's cache key, whatever its settings.
    return uncached(model.model_copy(update=update)) if update else model


def _openai_tools(tools: Sequence[Any]) -> list[dict[str, Any]]:
    converted = []
    for tool in tools:
        with suppress(ValueError):  # a provider's built-in tool, which no other model has
            converted.append(convert_to_openai_tool(tool))
    return [tool for tool in converted if "function" in tool]


def _tool_choice(choice: object, names: Sequence[str]) -> str | dict[str, Any] | None:
    match choice:
        case "any" | "required" | True | {"type": "any"}:
            return "required"
        case "auto" | "none":
            return str(choice)
        case {"function": {"name": name}} | {"name": name} | (str() as name) if name in names:
            return {"type": "function", "function": {"name": name}}
    return None
