"""Prevent side effects in probes: they must not run tools or be stored in a chat history."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from pydantic import BaseModel

from guardrail.base.errors import InputError, PolicyError
from guardrail.values.tools import STORING, for_probe, hosted_tools, is_harmless, stored_state

from .params import NESTED, copy_of
from .runnables import replace_models, unbind, uses_responses_api, walk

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
_JOINS_HISTORY = (
    "with conversation, the provider stores the draft before it has been checked. "
    "Send the history as messages, or use previous_response_id."
)
_OUT_OF_REACH = (
    "a model has {names}, which every probe would use again, and it is called from where the "
    "guard cannot take that off. Make the bound model a step of the chain, wrap it in "
    "GuardedChatModel, or list GuardMiddleware last."
)


def side_effects(runnable: Runnable[Any, Any], arguments: Mapping[str, Any]) -> list[str]:
    """The hosted tools and stored state that a call would use, as far as they can be seen."""
    found = (name for _, settings in _models(runnable, arguments) for name in _effects(settings))
    return list(dict.fromkeys([*_effects(arguments), *found]))


def hosts_tools(effects: Sequence[str]) -> bool:
    return not set(effects) <= set(STORING)


def check_draft(effects: Sequence[str]) -> None:
    if "conversation" in effects:
        raise InputError(_JOINS_HISTORY)


def check_probe(effects: Sequence[str]) -> None:
    if effects:
        raise PolicyError(_OUT_OF_REACH.format(names=" and ".join(effects)))


def disarmed(runnable: Runnable[Any, Any], arguments: Mapping[str, Any]) -> Runnable[Any, Any]:
    """Copy a Runnable without hosted tools or stored state. `arguments` are the draft's."""
    storing = {
        id(model)
        for model, settings in _models(runnable, arguments)
        if uses_responses_api(model, _described(settings))
    }

    def disarm(model: BaseChatModel) -> BaseChatModel:
        fields = dict(model)
        kept = disarmed_arguments(fields)
        kept |= {k: disarmed(v, {}) for k, v in kept.items() if isinstance(v, Runnable)}
        if id(model) in storing:  # that API stores by default
            kept |= {"store": False, "use_responses_api": True}
        update = {key: kept.get(key) for key, old in fields.items() if kept.get(key) is not old}
        return copy_of(model, update) if update else model

    copied: Runnable[Any, Any] = replace_models(runnable, disarm, disarmed_arguments)
    return copied


def disarmed_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    if not _effects(arguments):
        return dict(arguments)
    kept = for_probe(_described(arguments))
    if "tools" in kept and isinstance(arguments["tools"], list | tuple):
        kept["tools"] = [tool for tool in arguments["tools"] if is_harmless(_description(tool))]
    return kept | {key: disarmed_arguments(kept[key]) for key in NESTED if kept.get(key)}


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


class RepeatTripwire(BaseCallbackHandler):
    """Stops graphs, histories and tools that a function hid from `check_repeatable`."""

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


class SideEffectTripwire(BaseCallbackHandler):
    """Checks each model call for side effects that a function or inner middleware hid."""

    raise_error = True
    run_inline = True

    def __init__(self, allowed: Sequence[str] | None = (), may_withhold: bool = False) -> None:
        """`allowed` names the permitted side effects. `None` permits all."""
        self._allowed, self._may_withhold = allowed, may_withhold

    def on_chat_model_start(self, serialized: dict[str, Any], *args: Any, **run: Any) -> None:
        effects = _effects({**serialized.get("kwargs", {}), **run.get("invocation_params", {})})
        if self._may_withhold:
            check_draft(effects)
        if self._allowed is not None:
            check_probe([name for name in dict.fromkeys(effects) if name not in self._allowed])


def _models(
    runnable: Runnable[Any, Any], arguments: Mapping[str, Any]
) -> Iterator[tuple[BaseChatModel, dict[str, Any]]]:
    """Each chat model with its settings, once for every binding around it."""
    for model, bound in map(unbind, walk(runnable)):
        if isinstance(model, BaseChatModel):
            yield model, {**dict(model), **bound, **arguments}


def _effects(settings: Mapping[str, Any]) -> list[str]:
    params = _described(settings)
    nested = [settings[key] for key in NESTED if isinstance(settings.get(key), Mapping)]
    return [*hosted_tools(params), *stored_state(params), *(n for s in nested for n in _effects(s))]


def _described(settings: Mapping[str, Any]) -> dict[str, Any]:
    tools = settings.get("tools")
    if not isinstance(tools, list | tuple):
        return dict(settings)
    return {**settings, "tools": list(map(_description, tools))}


def _description(tool: Any) -> Any:
    """Describe a tool in any of LangChain's forms well enough to identify its type."""
    if isinstance(tool, BaseTool):
        own = (tool.extras or {}).get("provider_tool_definition")
        return own or {"type": "function", "name": tool.name}
    if isinstance(tool, BaseModel):  # from a provider's SDK
        return tool.model_dump(exclude_none=True)
    return {"type": "function", "name": getattr(tool, "__name__", "")} if callable(tool) else tool
