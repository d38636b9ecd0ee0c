"""Sort a request's tools: those that a probe may carry, and those that only carry an answer.

A probe must change nothing, so it has no hosted tools and stores no state.
"""

import re
from collections.abc import Mapping
from typing import Any

_CALLER_RUNS = ("function", "custom", "object")
"""The types of tool that only the caller can run. `object` is a bare JSON schema."""
_DATED_CALLER_RUNS = re.compile(r"(?:bash|text_editor|memory|computer)_\d+")  # Anthropic's
_UNTYPED = ("name", "title", "function", "toolSpec")
"""The keys that mark such a tool in the formats that have no `type`."""
_DECLARATIONS = {"function_declarations", "functionDeclarations"}

_HOSTING = ("mcp_servers", "web_search_options", "search_parameters", "plugins", "container")
"""Settings that bring a provider's tools with them."""
STORING = ("conversation", "background", "store")
_ABOUT_TOOLS = ("tools", "tool_choice", "parallel_tool_calls", "max_tool_calls", "tool_config")

_FINAL_NAME = re.compile(r"final_(?:result|answer|output)(?:_\w+)?")
_FINAL_DESCRIPTION = "The final response which ends this conversation"  # pydantic-ai's
_CLASS_NAME = re.compile(r"[A-Z][A-Za-z0-9]*[a-z][A-Za-z0-9]*")


def is_harmless(tool: object) -> bool:
    """Whether only the caller can run this tool. An unknown kind counts as hosted."""
    if not isinstance(tool, Mapping):
        return False
    if tool.get("type") == "namespace":
        return all(map(is_harmless, tool.get("tools") or ()))
    if "type" in tool:
        return tool["type"] in _CALLER_RUNS or bool(_DATED_CALLER_RUNS.fullmatch(str(tool["type"])))
    keys = {key for key, value in tool.items() if value is not None}
    return keys <= _DECLARATIONS or not keys.isdisjoint(_UNTYPED)


def hosted_tools(params: Mapping[str, Any]) -> list[str]:
    """The kinds of tool in a request that the provider may run by itself."""
    kinds = [_kind(tool) for tool in _tools(params) if not is_harmless(tool)]
    return kinds + _hosting_settings(params)


def stored_state(params: Mapping[str, Any]) -> list[str]:
    """The settings that make the provider keep the exchange.

    `previous_response_id` only reads, and a probe needs the turns that it stands for.
    """
    return [key for key in STORING if params.get(key)]


def for_probe(params: Mapping[str, Any]) -> dict[str, Any]:
    """The params without hosted tools and stored state. Any other setting passes through."""
    dropped = {*_hosting_settings(params), *stored_state(params)}
    kept = {key: value for key, value in params.items() if key not in dropped}
    if "store" in dropped:  # on some APIs it is on unless it is turned off
        kept["store"] = False
    tools = list(filter(is_harmless, _tools(params)))
    if len(tools) == len(_tools(params)):
        return kept
    if not tools:
        return {key: value for key, value in kept.items() if key not in _ABOUT_TOOLS}
    if not _can_be_met(kept.get("tool_choice"), tools):
        del kept["tool_choice"]
    return kept | {"tools": tools}


def _tools(params: Mapping[str, Any]) -> list[Any]:
    tools = params.get("tools") or []
    return list(tools) if isinstance(tools, list | tuple) else [tools]


def _hosting_settings(params: Mapping[str, Any]) -> list[str]:
    is_stored_prompt = isinstance(params.get("prompt"), Mapping)  # which may have tools of its own
    return [key for key in _HOSTING if params.get(key) not in (None, [])] + (
        ["prompt"] * is_stored_prompt
    )


def _kind(tool: object) -> str:
    if not isinstance(tool, Mapping):
        return type(tool).__name__
    return str(tool.get("type") or "+".join(key for key in tool if tool[key] is not None))


def _can_be_met(choice: object, tools: list[Any]) -> bool:
    """Whether a `tool_choice` asks for no tool but these."""
    if choice in (None, "auto", "none", "required", "any"):
        return True
    return _name(choice) in filter(None, map(_name, tools))


def _name(tool: Any) -> Any:
    return (tool.get("function") or tool).get("name") if isinstance(tool, Mapping) else tool


def carries_answer(name: str, params: Mapping[str, Any]) -> bool:
    """Whether the request leaves no other call open, or offers this tool as its way to answer.

    Under `tool_choice: required` the model cannot answer in text. Frameworks then add a tool for
    the answer, and call it `final_result` or name it after the schema's class.
    """
    choice = params.get("tool_choice")
    if isinstance(choice, Mapping):
        return _function(choice).get("name") == name
    if choice != "required":
        return False
    offered = params.get("tools")
    tools = list(map(_function, offered)) if isinstance(offered, list | tuple) else []
    names = [str(tool.get("name")) for tool in tools]
    final = [str(tool.get("name")) for tool in tools if _is_final(tool)]
    return name in (final or [n for n in names if len(names) == 1 or _CLASS_NAME.fullmatch(n)])


def _is_final(tool: Mapping[str, Any]) -> bool:
    is_named = _FINAL_NAME.fullmatch(str(tool.get("name"))) is not None
    return is_named or _FINAL_DESCRIPTION in str(tool.get("description"))


def _function(tool: object) -> Mapping[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}
