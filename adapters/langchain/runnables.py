"""Inspect a Runnable: find its models, and copy it with those models replaced."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from langchain_core.language_models import BaseChatModel, BaseLanguageModel, LangSmithParams
from langchain_core.output_parsers import BaseLLMOutputParser, StrOutputParser
from langchain_core.prompts import BasePromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableLambda, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool
from pydantic import BaseModel

_LEAVES = (BaseLanguageModel, BasePromptTemplate, BaseLLMOutputParser, BaseRetriever, BaseTool)


def walk(runnable: Runnable[Any, Any]) -> Iterator[Runnable[Any, Any]]:
    """Yield every nested Runnable in running order, with fallbacks before their primary."""
    seen = set()

    def visit(part: Runnable[Any, Any]) -> Iterator[Runnable[Any, Any]]:
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            for inner in parts_of(part):
                yield from visit(inner)

    return visit(runnable)


def parts_of(runnable: Runnable[Any, Any]) -> list[Runnable[Any, Any]]:
    """Return a Runnable's direct children, in the order that `walk` uses."""

    def within(value: object) -> Iterator[Runnable[Any, Any]]:
        if isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from within(item)
        elif isinstance(value, Runnable):
            yield value

    if isinstance(runnable, RunnableWithFallbacks):
        return [*runnable.fallbacks, runnable.runnable]
    return list(
        within(runnable.deps if isinstance(runnable, RunnableLambda) else _fields(runnable))
    )


def replace_models(
    value: Any,
    change: Callable[[BaseChatModel], BaseChatModel],
    rebind: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None,
) -> Any:
    """Apply `change` to each chat model, except those that only a function's body refers to.

    `rebind` is applied to the arguments of each binding.
    """
    if isinstance(value, BaseChatModel):
        return change(value)
    if isinstance(value, list | tuple):
        items = [replace_models(item, change, rebind) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else type(value)(items)
    parts = value if isinstance(value, dict) else _fields(value)
    replaced = {key: replace_models(old, change, rebind) for key, old in parts.items()}
    changed = {key: new for key, new in replaced.items() if new is not parts[key]}
    if rebind and isinstance(value, RunnableBindingBase):
        changed["kwargs"] = rebind(value.kwargs)
    if not changed:
        return value
    return value | changed if isinstance(value, dict) else value.model_copy(update=changed)


def unbind(runnable: Runnable[Any, Any]) -> tuple[Runnable[Any, Any], dict[str, Any]]:
    """Unwrap `bind`, `with_config` and the like. Return the Runnable and its bound arguments."""
    arguments: dict[str, Any] = {}
    while isinstance(runnable, RunnableBindingBase):
        arguments = {**runnable.kwargs, **arguments}
        runnable = runnable.bound
    return runnable, arguments


def is_chat_model(runnable: Runnable[Any, Any]) -> bool:
    return isinstance(unbind(runnable)[0], BaseChatModel)


def answering_model(runnable: Runnable[Any, Any]) -> tuple[Runnable[Any, Any], dict[str, Any]]:
    """The last language model and its bound arguments, or else the Runnable itself."""
    found = [p for p in map(unbind, walk(runnable)) if isinstance(p[0], BaseLanguageModel)]
    # A model comes up once for each binding around it, and the outermost has all the arguments.
    return next((pair for pair in found if pair[0] is found[-1][0]), (runnable, {}))


def parses(runnable: Runnable[Any, Any]) -> bool:
    """Whether it has a structured output parser. Those validate less when streaming."""
    parsers = (part for part in walk(runnable) if isinstance(part, BaseLLMOutputParser))
    return not all(isinstance(parser, StrOutputParser) for parser in parsers)


def name_of(runnable: Runnable[Any, Any]) -> str:
    """The provider's name for the model that answers, to which a calibration is tied."""
    model, arguments = answering_model(runnable)
    if not isinstance(model, BaseLanguageModel):
        return model.get_name()
    reported = tracing_params(model, arguments) if isinstance(model, BaseChatModel) else {}
    names = (reported.get("ls_model_name"), getattr(model, "model_name", None))
    return next((name for name in names if isinstance(name, str) and name), model.get_name())


def tracing_params(model: BaseChatModel, arguments: Mapping[str, Any]) -> LangSmithParams:
    """Return a model's tracing parameters, the only place where every provider names it."""
    return model._get_ls_params(**arguments)


def serialized_of(model: BaseLanguageModel[Any]) -> dict[str, Any]:
    """Return the exact object that describes a model to callbacks. It has no public accessor."""
    return cast("dict[str, Any]", cast("Any", model)._serialized)


def copy_of(model: BaseChatModel, update: Mapping[str, Any]) -> BaseChatModel:
    """Copy a model so that callbacks see the copy's settings, not the original's cached ones."""
    copied = model.model_copy(update=update)
    vars(copied).pop("_serialized", None)
    return copied


def uses_responses_api(model: BaseChatModel, settings: Mapping[str, Any]) -> bool:
    """Whether an OpenAI model goes to `/v1/responses`, which it has no public way to tell."""
    decide = getattr(model, "_use_responses_api", None)
    sent = {**(settings.get("model_kwargs") or {}), **settings}
    return bool(decide and decide({key: value for key, value in sent.items() if value}))


def _fields(value: object) -> dict[str, Any]:
    if isinstance(value, RunnableBindingBase):  # its arguments may offer tools, but run none
        return {"bound": value.bound}
    if isinstance(value, Runnable) and isinstance(value, BaseModel):
        names = () if isinstance(value, _LEAVES) else type(value).model_fields
        return {name: getattr(value, name, None) for name in names}
    return {}
