"""Find the model that wrote a draft, among all those that a Runnable could have asked.

Only that model acts as the judge, since other branches' providers may not be allowed the sources.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from langchain_core.caches import BaseCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseLanguageModel, BaseLLM
from langchain_core.runnables import Runnable, RunnableConfig, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.config import merge_configs
from langchain_core.runnables.configurable import DynamicRunnable

from guardrail.base.errors import GuardrailError, PolicyError

from .errors import model_error
from .hidden_calls import ModelRun
from .params import without_answer_form
from .runnables import name_of, parts_of, serialized_of

OUT_OF_REACH = (
    "the guard cannot reach a model that wrote this answer, and sends the sources to no other. "
    "Wrap that model in GuardedChatModel, name a judge in the checker's `model` block, or choose "
    "a local checker"
)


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


def candidates(runnable: Runnable[Any, Any], config: RunnableConfig) -> list[Candidate]:
    """The models that a call with this config can ask. Fallbacks come before their primary."""
    return list(_candidates(runnable, config, {}, frozenset()))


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


def may_answer_unseen(model: BaseLanguageModel[Any]) -> bool:
    """Whether this is a cached text model, which reports no run on a cache hit."""
    is_cached = isinstance(model.cache, BaseCache) or get_llm_cache() is not None
    return isinstance(model, BaseLLM) and is_cached and model.cache is not False


class OtherModelTripwire(BaseCallbackHandler):
    """Stops the judge's call as it starts, if middleware has given it to another model."""

    raise_error = True
    run_inline = True

    def __init__(self, name: str, writers: list[Mapping[str, Any]]) -> None:
        self._name, self._writers = name, writers
        self._error: GuardrailError = PolicyError(OUT_OF_REACH)

    def on_llm_error(self, error: BaseException, **run: Any) -> None:
        """Keep the primary model's error, to raise it if its fallback is then blocked."""
        if isinstance(error, Exception):
            self._error = model_error(self._name, error)

    def on_chat_model_start(self, serialized: dict[str, Any], *args: Any, **run: Any) -> None:
        if serialized not in self._writers:
            raise self._error from None


def _candidates(
    part: Runnable[Any, Any],
    config: RunnableConfig,
    arguments: dict[str, Any],
    outer: frozenset[int],
) -> Iterator[Candidate]:
    if isinstance(part, BaseLanguageModel):
        yield Candidate(part, arguments)
        return
    inner = [] if id(part) in outer else parts_of(part)  # a function may refer to its own chain
    if isinstance(part, RunnableBindingBase):
        config, arguments = merge_configs(part.config, config), {**part.kwargs, **arguments}
    elif isinstance(part, DynamicRunnable):
        inner = []
        with suppress(Exception):  # a real call with this config would fail here too
            chosen, config = part.prepare(config)
            inner = [chosen]
    elif not isinstance(part, RunnableWithFallbacks):
        arguments = {}
    for each in inner:
        yield from _candidates(each, config, arguments, outer | {id(part)})
