"""Tell a tool that only carries a structured answer from one that does something."""

import re
from collections.abc import Mapping
from typing import Any

_FINAL_NAME = re.compile(r"final_(?:result|answer|output)(?:_\w+)?")
_FINAL_DESCRIPTION = "The final response which ends this conversation"  # pydantic-ai's
_CLASS_NAME = re.compile(r"[A-Z][A-Za-z0-9]*[a-z][A-Za-z0-9]*")


def carries_answer(name: str, params: Mapping[str, Any]) -> bool:
    """Whether the request leaves no other call open, or offers this tool as its way to answer.

    Under ``tool_choice: required`` the model cannot answer in text. Frameworks then add a tool for
    the answer, and call it ``final_result`` or name it after the schema's class.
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
