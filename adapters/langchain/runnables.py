"""Inspect a Runnable: find its models and the one that wrote a draft, or replace them in a copy.

Only the writer acts as the judge, since other branches' providers may not be allowed the sources.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

from langchain_core.language_models import (
    BaseChatModel,
    BaseLanguageModel,
    BaseLLM,
    LangSmithParams,
)
from langchain_core.messages import BaseMessage
from langchain_core.output_parsers import BaseLLMOutputParser, StrOutputParser
from langchain_core.prompts import BasePromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.config import merge_configs
from langchain_core.runnables.configurable import DynamicRunnable
from langchain_core.tools import BaseTool
from pydantic import BaseModel

from .params import flattened, without_answer_form

_LEAVES = (BaseLanguageModel, BasePromptTemplate, BaseLLMOutputParser, BaseRetriever, BaseTool)


class ModelRun(NamedTuple):
    """What a model reported to callbacks as it started."""

    serialized: Mapping[str, Any]
    name: str | None
    arguments: Mapping[str, Any]
    prompt: list[BaseMessage]

    @property
    def instructions(self) -> str | None:
        """The setting that the Responses API shows to the model as a system message."""
        text = flattened(self.arguments).get("instructions")
        return text if isinstance(text, str) else None


class Candidate(NamedTuple):
    """One language model, without its fallbacks and alternatives."""

    model: BaseLanguageModel[Any]
    arguments: dict[str, Any]

    @property
    def bound(self) -> Runnable[Any, Any]:
        """The model with its arguments. A text model's cache is turned off here."""
        is_text = isinstance(self.model, BaseLLM)
        model = self.model.model_copy(update={"cache": False}) if is_text else self.model
        return model.bind(**self.arguments)


def walk(runnable: Runnable[Any, Any]) -> Iterator[Runnable[Any, Any]]:
    """Yield every nested Runnable in running order, with fallbacks and alternatives first."""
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
    fields = runnable.deps if isinstance(runnable, RunnableLambda) else _fields(runnable)
    parts = list(within(fields))
    return parts[::-1] if isinstance(runnable, DynamicRunnable) else parts  # its default is first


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


def candidates(runnable: Runnable[Any, Any], config: RunnableConfig) -> list[Candidate]:
    """The models that a call with this config can ask. Fallbacks come before their primary."""

    def visit(
        part: Runnable[Any, Any], config: RunnableConfig, bound: dict[str, Any], outer: set[int]
    ) -> Iterator[Candidate]:
        if isinstance(part, BaseLanguageModel):
            yield Candidate(part, bound)
            return
        inner = [] if id(part) in outer else parts_of(part)  # a function may refer to its own chain
        if isinstance(part, RunnableBindingBase):
            config, bound = merge_configs(part.config, config), {**part.kwargs, **bound}
        elif isinstance(part, DynamicRunnable):
            inner = []
            with suppress(Exception):  # a real call with this config would fail here too
                chosen, config = part.prepare(config)
                inner = [chosen]
        elif not isinstance(part, RunnableWithFallbacks):
            bound = {}
        for each in inner:
            yield from visit(each, config, bound, outer | {id(part)})

    return list(visit(runnable, config, {}, set()))


def writer_among(found: list[Candidate], run: ModelRun) -> Candidate | None:
    """Find the candidate that made this run. Names alone are ambiguous across providers."""

    def likeness(each: Candidate) -> tuple[bool, bool, bool, int]:
        kept = without_answer_form(each.arguments)
        return (
            serialized_of(each.model) is run.serialized,
            name_of(each.bound) == run.name,
            all(run.arguments.get(key) == value for key, value in kept.items()),
            len(kept),
        )

    # A configurable model is built anew for each call, so its serialized form is only equal.
    alike = (each for each in found if serialized_of(each.model) == run.serialized)
    return max(alike, key=likeness, default=None)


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
