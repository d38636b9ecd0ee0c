"""A row of data: a question, what counts as right, and perhaps a recording of a model's answers."""

from __future__ import annotations

import ast
import json
from contextlib import suppress
from string import ascii_uppercase
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from guardrail.policy.settings import Limits
from guardrail.text.question import locate
from guardrail.values.answer import Answer, ToolCall
from guardrail.values.request import Request
from guardrail.values.trace import Trace

_LABELS = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0", "correct", "right", "wahr", "ja"), True),
    **dict.fromkeys(
        ("false", "no", "n", "f", "0", "0.0", "incorrect", "wrong", "falsch", "nein"), False
    ),
}
_FROM_CONTEXT = "Answer from the context. If it does not say, answer that you do not know."
_CHOOSE = "Answer with the letter of the right option."


def label(value: object) -> bool:
    """Read yes, no, TRUE, 1 and the like."""
    if (known := _LABELS.get(str(value).strip().casefold())) is None:
        raise ValueError(f'"{value}" is not a label. Write true or false, yes or no, or 1 or 0.')
    return known


def _text(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value) if isinstance(value, int | float) else value


def _embedded(value: object) -> object:
    """Read JSON that sits in a cell, or Python's spelling of it, which pandas writes."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value.strip())
    return value


def _listed(value: object) -> object:
    value = _embedded(value)
    return [value] if isinstance(value, str | int | float) else value


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_listed)]
Label = Annotated[bool, BeforeValidator(label)]


class CallDetails(BaseModel, frozen=True):
    """What a recorded call gave besides its text."""

    error: str | None = None
    finish_reason: str = "stop"
    refused: bool = False
    tool_calls: tuple[ToolCall, ...] = ()
    top_logprobs: tuple[dict[str, float], ...] = ()
    trace: dict[str, Any] | None = Field(None, repr=False)
    calls: int = Field(1, ge=0)

    @classmethod
    def of(cls, answer: Answer) -> CallDetails:
        return cls(
            finish_reason=answer.finish_reason,
            refused=answer.refused,
            tool_calls=answer.tool_calls,
            top_logprobs=tuple(map(dict, answer.top_logprobs)),
            trace=answer.trace.to_json() if answer.trace else None,
            calls=answer.calls,
        )

    def answer(self, text: str) -> Answer:
        return Answer(
            text,
            self.finish_reason,
            tool_calls=self.tool_calls,
            refused=self.refused,
            top_logprobs=self.top_logprobs,
            trace=Trace.from_json(self.trace) if self.trace else None,
            calls=self.calls,
        )

    @field_validator("trace")
    @classmethod
    def _is_a_trace(cls, trace: dict[str, Any] | None) -> dict[str, Any] | None:
        if trace is not None:
            Trace.from_json(trace)
        return trace


class Variant(BaseModel, frozen=True):
    """The recorded answers to one wording of the question, or to one aside."""

    prompt: Text
    responses: Annotated[tuple[Text | None, ...], BeforeValidator(_listed)]
    kind: str | None = None
    """The perturber's name, or the kind of an aside. Without one, it serves any perturber."""
    temperature: float | None = None
    details: tuple[CallDetails, ...] = ()
    """One for each response."""

    @model_validator(mode="after")
    def _is_aligned(self) -> Self:
        if self.details and len(self.details) != len(self.responses):
            raise ValueError("details and responses differ in number")
        return self


class Row(BaseModel):
    """Fields that are not named here are carried along to the output."""

    model_config = ConfigDict(frozen=True, extra="allow")

    id: int | str
    question: Text
    answers: Texts | None = None
    """Accepted answers. None means unknown; empty means that the question has no answer."""
    image: str | None = None
    context: Texts | None = None
    choices: Texts = ()
    letter: str | None = None
    system: Text | None = None
    reword: str | None = None
    """The words of the question that probes may change. By default they are found."""
    group: Text | None = None
    model: Text | None = None
    response: Text | None = None
    correct: Label | None = None
    variants: Annotated[tuple[Variant, ...], BeforeValidator(_embedded)] = ()
    recording: Annotated[CallDetails | None, BeforeValidator(_embedded)] = None
    """The draft's details. It marks a row as recorded even if no probe was needed."""

    @field_validator("letter")
    @classmethod
    def _bare_letter(cls, letter: str | None) -> str | None:
        return letter and letter.strip(" ().").upper()

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if not self.question.strip():
            raise ValueError("the question is empty")
        if len(self.choices) > len(ascii_uppercase):
            raise ValueError(f"there are {len(self.choices)} choices, and only 26 letters")
        if self.letter and self.letter not in (self.options or set(ascii_uppercase)):
            letters = ", ".join(self.options) or "A to Z"
            raise ValueError(f'letter "{self.letter}" is none of {letters}')
        if self.reword and self.reword not in self.question:
            raise ValueError("reword is not a part of the question")
        if self.variants and self.response is None and self.recording is None:
            raise ValueError("it has variants but no response to compare them with")
        return self

    @property
    def is_recorded(self) -> bool:
        """Whether it can be scored with no model call."""
        return bool(self.variants) or self.recording is not None

    @property
    def options(self) -> dict[str, str]:
        """The choices, by letter."""
        return dict(zip(ascii_uppercase, self.choices, strict=False))

    @property
    def prompt(self) -> str:
        """The user's message: the context, the question and its options."""
        asked = "\n".join([self.question, *(f"{k}. {text}" for k, text in self.options.items())])
        if self.choices:
            asked += f"\n\n{_CHOOSE}"
        if not self.context:
            return asked
        instruction = () if self.choices else (_FROM_CONTEXT,)
        return "\n\n".join(
            ["Context:\n" + "\n\n".join(self.context), *instruction, f"Question: {asked}"]
        )

    @property
    def reworded(self) -> str:
        """The part of the question that probes change. Others' recordings changed all of it."""
        if self.reword or self.variants:
            return self.reword or self.question
        return self.question[locate(self.question)]

    def request(self, limits: Limits) -> Request:
        """What the model is asked. A recording has no need of its image, so that is not opened."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return Request.of(
            [*system, {"role": "user", "content": self.prompt}],
            images=[self.image] if self.image and not self.is_recorded else [],
            reword=self.reworded,
            max_image_bytes=limits.image_bytes,
        )

    def document(self) -> dict[str, Any]:
        """The row as JSON data, without the fields that are at their defaults."""
        return self.model_dump(mode="json", exclude_defaults=True, fallback=str)
