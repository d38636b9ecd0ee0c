"""A rule: conditions on signals and tags, and the action to take when they hold."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from guardrail.base.options import Options, Problem, number, one_of
from guardrail.values.decision import Action
from guardrail.values.model import ModelSpec

CERTIFIED = "certified"
_LEVEL = r"certified|p[1-9][0-9]?(\.[0-9]+)?"


def _threshold(value: object) -> float | str:
    if isinstance(value, str) and re.match(r"\s*[pc]", value, re.IGNORECASE):
        if not re.fullmatch(_LEVEL, level := value.strip().lower()):
            raise Problem(
                f'expected a number, a percentile such as p95, or certified, not "{value}"'
            )
        return level
    return number(value)


Threshold = Annotated[
    float | str,
    PlainValidator(_threshold),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string", "pattern": f"^({_LEVEL})$"}]}),
]


def tag_value(written: str) -> str:
    """Normalise a tag's value for comparison."""
    return unicodedata.normalize("NFKC", written.strip().casefold())


def _tag_values(written: object) -> tuple[str, ...]:
    values = written if isinstance(written, list | tuple) else [written]
    if any(isinstance(value, float) for value in values):
        raise Problem("a tag is text, and YAML would read 1.10 as 1.1. Put the value in quotes.")
    if not values or not all(isinstance(value, str | int) for value in values):
        raise Problem("expected the tag's value or a list of values, as in {topic: [chat, poem]}")
    return tuple(tag_value(str(value)) for value in values)


_TAG_VALUE = {"type": ["string", "integer", "boolean"]}
TagValues = Annotated[
    tuple[str, ...],
    BeforeValidator(_tag_values),
    WithJsonSchema({"anyOf": [_TAG_VALUE, {"type": "array", "items": _TAG_VALUE, "minItems": 1}]}),
]
ActionOption = Annotated[Action, one_of("action", Action)]
Path = tuple[str | int, ...]


def _names_tags(written: object) -> bool:
    """Whether words stand where a signal's bound is due."""
    if isinstance(written, dict):
        return any(
            _names_tags(value) for key, value in written.items() if key not in ("above", "below")
        )
    is_word = isinstance(written, str) and written[:1].isalpha()
    return isinstance(written, list) or (is_word and not re.fullmatch(_LEVEL, str(written)))


class Bound(Options):
    """Both limits are exclusive. Each is a number, a percentile such as p95, or certified."""

    above: Threshold | None = None
    below: Threshold | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_a_map(cls, data: Any) -> Any:
        if _names_tags(data):
            raise Problem("a condition on a tag is written as {tags: {topic: chat}}")
        if not isinstance(data, dict | Bound):
            raise Problem("say which side of the threshold is meant, as in {above: 0.5}")
        return data

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if not self.limits:
            raise Problem("give a threshold with above or below")
        above, below = self.above, self.below
        if isinstance(above, float) and isinstance(below, float) and above >= below:
            raise Problem(f"no value is both above {above} and below {below}")
        return self

    @property
    def limits(self) -> dict[str, float | str]:
        sides = {"above": self.above, "below": self.below}
        return {side: threshold for side, threshold in sides.items() if threshold is not None}


class When(BaseModel):
    """Signals and their bounds, all of which must hold."""

    model_config = ConfigDict(frozen=True, extra="allow", use_attribute_docstrings=True)
    __pydantic_extra__: dict[str, Bound]

    tags: Annotated[dict[str, TagValues], Field(min_length=1)] | None = None
    """Tags that the request must have, each with one of these values in any letter case."""
    any: Annotated[tuple[When, ...], Field(min_length=1)] | None = None
    """Further such maps, at least one of which must hold."""

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if not (self.bounds or self.tags or self.any):
            raise Problem("give at least one condition, as in {disagreement: {above: 0.5}}")
        return self

    @property
    def bounds(self) -> dict[str, Bound]:
        return self.__pydantic_extra__

    @property
    def reads_tags(self) -> bool:
        return bool(self.tags) or any(option.reads_tags for option in self.any or ())

    def walk(self, *path: str | int) -> Iterator[tuple[Path, str, Bound]]:
        """Every bound at any depth, with its place and its signal."""
        for signal, bound in self.bounds.items():
            yield (*path, signal), signal, bound
        for index, option in enumerate(self.any or ()):
            yield from option.walk(*path, "any", index)


class Rule(Options):
    name: str | None = Field(None, min_length=1)
    """By default "rule 1", "rule 2" and so on."""
    when: When
    action: ActionOption
    message: str | None = Field(None, min_length=1)
    """The caveat of warn, the note of trim or revise, or the text in place of a withheld answer."""
    pass_on: bool = False
    """With abstain: if the draft is itself a refusal, its own words take the message's place.

    A tool call, or an answer that the provider's filter broke off, still gets the message.
    """
    to: Literal["human"] | ModelSpec | None = None
    """Who gets an escalation: a person (the default), or a stronger model."""
    policy: str | None = None
    """The policy, a file or a preset, that guards the stronger model. By default this one."""

    @field_validator("to", mode="wrap")
    @classmethod
    def _is_a_target(cls, to: Any, _: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(to, dict):
            return ModelSpec.model_validate(to)
        if isinstance(to, str) and to.lower() == "human":
            return "human"
        if to is None or isinstance(to, ModelSpec):
            return to
        raise Problem('expected "human", or a model such as {provider: openai, name: gpt-4o}')

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if self.to and self.action != "escalate":
            raise Problem(f"to goes with the action escalate, not {self.action}", "to")
        if self.policy and not self.target:
            raise Problem("policy goes with an escalation to a model", "policy")
        if self.pass_on and self.action != "abstain":
            raise Problem(f"pass_on goes with the action abstain, not {self.action}", "pass_on")
        if self.message and self.action == "allow":
            raise Problem("allow shows no message; use warn for a caveat", "message")
        return self

    @property
    def target(self) -> ModelSpec | None:
        return self.to if isinstance(self.to, ModelSpec) else None

    @property
    def signals(self) -> set[str]:
        return {signal for _, signal, _ in self.when.walk()}

    @property
    def thresholds(self) -> list[tuple[str, float | str]]:
        """Every threshold in its conditions, with the signal that it is for."""
        bounds = self.when.walk()
        return [(signal, at) for _, signal, bound in bounds for at in bound.limits.values()]

    @property
    def needs_calibration(self) -> bool:
        return any(signal == "risk" or isinstance(at, str) for signal, at in self.thresholds)


def uses_certified(rules: Iterable[Rule]) -> bool:
    """Whether any of the rules has `risk: {above: certified}`."""
    return any(("risk", CERTIFIED) in rule.thresholds for rule in rules)
