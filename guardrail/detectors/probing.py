"""Options and plug-in types that are shared by the detectors that send probes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Awaitable, Sequence
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, PlainSerializer, PlainValidator, WithJsonSchema, model_validator

from guardrail.base import plugins
from guardrail.base.errors import CheckFailed, PolicyError
from guardrail.base.options import Number, Options, Problem, Whole
from guardrail.base.plugins import Plugin
from guardrail.checkers.protocol import Judging
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.inquiry import PARAPHRASE, RESAMPLE, Inquiry, Probing


class Perturber(Protocol):
    """Rewords a question for the probes. It may be blocking or async."""

    def __call__(self, question: str, count: int, /) -> Sequence[str] | Awaitable[Sequence[str]]:
        """Put the question in other words.

        Args:
            question: The question alone, without the passages around it.
            count: How many wordings are wanted.

        Returns:
            Up to `count` wordings. Repeats and the question itself are dropped.
        """
        ...


class Similarity(Protocol):
    """Scores how far answers agree. Any but the default also scales `disagreement`."""

    def __call__(self, texts: Sequence[str], question: str, /) -> ArrayLike:
        """Compare each text with each other one. It is called in a thread, and may block.

        Args:
            texts: The answers.
            question: Every wording of the question and every option, one on each line.

        Returns:
            A square matrix, from 0 (they differ) to 1 (they agree).
        """
        ...


def _plugin_option(group: plugins.Group, *built_in: str) -> tuple[Any, ...]:
    def read(value: object) -> Plugin:
        try:
            return Plugin.of(group, value, built_in=built_in)
        except PolicyError as error:
            raise Problem(str(error)) from None

    name = {"type": "string", "examples": [*built_in, *plugins.names(group)]}
    with_options = {"type": "object", "properties": {"name": name}, "required": ["name"]}
    schema = WithJsonSchema({"anyOf": [name, with_options]})
    return PlainValidator(read), PlainSerializer(Plugin.document), schema


if TYPE_CHECKING:
    PerturberOption = Plugin
    SimilarityOption = Plugin
    CheckerOption = Plugin
else:
    PerturberOption = Annotated[Plugin, *_plugin_option("perturbers", PARAPHRASE, RESAMPLE)]
    SimilarityOption = Annotated[Plugin, *_plugin_option("similarities")]
    CheckerOption = Annotated[Plugin, *_plugin_option("checkers")]


def named(plugin: str) -> Any:
    """The default of an option that names a plug-in. It is loaded only if it is used."""
    return Field(default=plugin)


def judging(checker: Plugin, method: str, *signals: str) -> dict[str, Any]:
    """Return the `Declaration` fields for a checker, if it gets these signals from a judge."""
    if not iscoroutinefunction(getattr(checker.target, method, None)):
        raise PolicyError(f"the checker {checker.name} needs the method `async def {method}`")
    if not isinstance(checker.target, Judging):
        return {}
    judge = checker.target.judge
    judged = (*signals, "checkable", "refusal")
    return {"judged_signals": judged, "other_models": (judge,) if judge else ()}


def compare(similarity: Plugin, texts: Sequence[str], question: str) -> NDArray[np.float64]:
    """Call a similarity, and refuse a result that the mathematics cannot use."""
    matrix = np.array(similarity.target(texts, question), dtype=np.float64)
    if matrix.shape != (len(texts), len(texts)) or not np.all(abs(matrix - 0.5) <= 0.5 + 1e-5):
        raise CheckFailed(f"{similarity.name} did not give a square matrix of values from 0 to 1")
    np.fill_diagonal(matrix, 1)
    return matrix.clip(0, 1)


class ProbingDetector(Options):
    """A detector that asks the model again.

    Options that it leaves unset follow the policy's first such detector, so they share probes.
    """

    perturber: PerturberOption = named(RESAMPLE)
    """How the question is varied: paraphrase, reframe, gaap, resample, or module:name."""
    probes: Whole = Field(5, ge=1, le=100)
    """How many variations of the question are asked."""
    temperature: Number = Field(0.7, ge=0, le=2)
    """The probes' temperature, whatever the draft used."""
    min_probes: Whole | None = Field(None, ge=1)
    """With fewer answered than this the check fails. By default, half of those asked."""

    @model_validator(mode="after")
    def _can_observe(self) -> Self:
        if self.perturber.name == RESAMPLE and self.temperature == 0:
            raise Problem("resampling at temperature 0 only repeats the draft", "temperature")
        if self.min_probes and self.min_probes > self.probes:
            raise Problem(f"min_probes is more than the {self.probes} probes", "min_probes")
        return self

    @property
    @abstractmethod
    def declaration(self) -> Declaration: ...

    @abstractmethod
    async def measure(self, inquiry: Inquiry) -> Measurement: ...

    @property
    def probing(self) -> Probing:
        return Probing(self.perturber, self.probes, self.temperature, self.min_probes)

    async def prepare(self) -> None:
        await plugins.prepare(*(value.target for _, value in self if isinstance(value, Plugin)))
