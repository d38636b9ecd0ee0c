"""A chain runs again for every probe. This module refuses the ones that must run only once."""

from collections.abc import Mapping
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool

from guardrail.base.errors import PolicyError

from .structure import walk

_HISTORY = "RunnableWithMessageHistory"
_GRAPHS = ("langgraph", "langchain_create_agent")

_NOT_A_GRAPH = (
    "an agent or graph cannot be guarded as a whole: every probe would run its tools and write to "
    "its thread again. Pass GuardMiddleware to create_agent, or guard the model or chain inside "
    "the node that answers."
)
_NOT_A_HISTORY = (
    "a chain that keeps a chat history cannot be guarded as a whole: the history would get every "
    "probe and withheld draft. Put the history outside: "
    "RunnableWithMessageHistory(guarded(chain, ...), ...)."
)
_NOT_A_TOOL = (
    "a guarded chain cannot run the tool {name}, which would run again for every probe. "
    "Run it before or after the guarded part: tool | guarded(chain, ...)."
)


def check_repeatable(runnable: Runnable[Any, Any]) -> None:
    for part in walk(runnable):
        # By name, so that neither LangGraph nor the classic package has to be installed.
        kinds = {base.__name__ for base in type(part).__mro__}
        if kinds & {"PregelProtocol", "ToolNode", "AgentExecutor"}:
            raise PolicyError(_NOT_A_GRAPH)
        if _HISTORY in kinds or ("Chain" in kinds and getattr(part, "memory", None)):
            raise PolicyError(_NOT_A_HISTORY)
        if isinstance(part, BaseTool):
            raise PolicyError(_NOT_A_TOOL.format(name=part.name))


class Tripwire(BaseCallbackHandler):
    """Stops the same things as they start, where a function hid them from ``check_repeatable``."""

    raise_error = True
    run_inline = True

    def on_chain_start(
        self, *args: Any, metadata: Mapping[str, Any] | None = None, **run: Any
    ) -> None:
        if (metadata or {}).get("ls_integration") in _GRAPHS:
            raise PolicyError(_NOT_A_GRAPH)
        if run.get("name") == _HISTORY:
            raise PolicyError(_NOT_A_HISTORY)

    def on_tool_start(self, serialized: dict[str, Any], *args: Any, **run: Any) -> None:
        raise PolicyError(_NOT_A_TOOL.format(name=serialized.get("name")))
