"""A row of data: a question, what counts as right, and perhaps a recording of a model's calls."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from guardrail.evaluation.datasets.cells import (
    Label,
    Passages,
    Spans,
    Text,
    Texts,
    Turns,
    Written,
    calls_in,
    embedded,
    listed,
    prompt_of,
)
from guardrail.policy.settings import Limits
from guardrail.policy.validity import Settings
from guardrail.text.question import locate
from guardrail.text.trimming import Span
from guardrail.values.answer import Answer, ToolCall, Trace, Usage
from guardrail.values.request import Request

_LIST_MARK = re.compile(r"^[ \t]*(?:[-*+•]+|\d{1,3}[.)])(?=\s)", re.MULTILINE)
_FROM_CONTEXT = "Answer from the context. If it does not say, answer that you do not know."
_CHOOSE = "Answer with the letter of the right option."

_ANY_IMAGE = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="


class Origin(BaseModel, frozen=True):
    """How a draft was made, which decides if it needs new calls and can be used to certify."""

    settings: Settings | None = None
    """The model settings that the draft was generated with, if they are known."""
    paraphraser: str | None = None
    """The paraphraser's name, if the policy had a separate one."""
    paraphrase_usage: Usage = Usage()
    policy: str | None = None
    """The policy that served the draft. This and the fields below come from the audit log."""
    revision: str | None = None
    params: dict[str, JsonValue] = {}
    """The caller's model parameters, including tools and the response format."""
    all_probes: bool = True
    """False if the policy could leave probes out, whether or not it did."""
    has_context: bool = False
    """Whether its check found facts in the request, so that no rule for lone questions applied."""
    spot_check: Literal["labelled", "waiting"] | None = None
    """For a random spot check, whether a reviewer has labelled it yet. Otherwise None."""
    is_presumed_wrong: bool = False
    """Only the edited answer has a label. Calibration takes what was edited for wrong text."""
    flaw: str | None = None
    """Why the row cannot be used for certification, if it cannot."""


class CallDetails(BaseModel, frozen=True):
    """What a recorded call gave besides its text."""

    error: str | None = None
    finish_reason: str = "stop"
    refused: bool = False
    tool_calls: tuple[ToolCall, ...] = ()
    top_logprobs: tuple[dict[str, float], ...] = ()
    token_logprobs: tuple[tuple[str, float], ...] = ()
    trace: dict[str, Any] | None = Field(None, repr=False)
    calls: int = Field(1, ge=0)
    usage: Usage = Usage()

    @classmethod
    def of(cls, answer: Answer) -> CallDetails:
        shared = {name: getattr(answer, name) for name in cls.model_fields if name != "error"}
        return cls.model_validate(shared | {"trace": answer.trace and answer.trace.to_json()})

    def answer(self, text: str) -> Answer:
        shared = {name: value for name, value in self if name not in ("error", "trace")}
        return Answer(text, trace=Trace.from_json(self.trace) if self.trace else None, **shared)

    @field_validator("trace")
    @classmethod
    def _is_a_trace(cls, trace: dict[str, Any] | None) -> dict[str, Any] | None:
        if trace is not None:
            Trace.from_json(trace)
        return trace


class Variant(BaseModel, frozen=True):
    """The recorded answers to one wording of the question, or to a side call such as a judge's."""

    prompt: Text
    responses: Annotated[tuple[Text | None, ...], BeforeValidator(listed)]
    kind: str | None = None
    """The perturber's name, or the kind of an aside. Without one, it serves any perturber."""
    temperature: float | None = None
    details: tuple[CallDetails, ...] = ()
    """One for each response."""
    judge: str | None = None
    """For a call to the judge, the model that the checker named, if it named one."""
    sources: str | None = None
    """For a call to the judge, a digest of the sources that it was shown, if known."""

    @model_validator(mode="after")
    def _is_aligned(self) -> Self:
        if self.details and len(self.details) != len(self.responses):
            raise ValueError("details and responses differ in number")
        return self


class Mended(BaseModel, frozen=True):
    """A text that `revise` made of the response. Only its own label can make it count as right."""

    text: str
    correct: Label | None
    signals: dict[str, float] = {}
    """What its second check found."""


class Row(BaseModel):
    """One row of evaluation data. Unknown fields are copied to the output."""

    model_config = ConfigDict(frozen=True, extra="allow")

    id: int | str
    question: Text
    answers: Texts | None = None
    """Accepted answers. None means unknown; empty means that the question has no answer."""
    image: str | None = None
    context: Passages | None = None
    """Empty means that the retriever found nothing."""
    history: Turns = ()
    """The messages before the question."""
    messages: Turns = ()
    """All that the application sent, the question included. Nothing is added to them."""
    choices: Texts = ()
    letter: str | None = None
    system: Text | None = None
    reword: str | None = None
    """The words of the question that probes may change. By default they are found."""
    group: Text | None = None
    source: Any = None
    """Names the document or question. Rows that share it are not independent."""
    model: Text | None = None
    response: Written | None = None
    correct: Label | None = None
    spans: Spans | None = None
    """Where the response is wrong."""
    mended: Annotated[Mended | None, BeforeValidator(embedded)] = None
    variants: Annotated[tuple[Variant, ...], BeforeValidator(embedded)] = ()
    recording: Annotated[CallDetails | None, BeforeValidator(embedded)] = None
    """The draft's details. It marks a row as recorded even if no probe was needed."""
    made_under: Annotated[Origin, BeforeValidator(embedded)] = Origin()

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
        for start, end in self.spans or ():
            if self.response is None:
                raise ValueError("it has spans but no response for them to point into")
            if end > len(self.response):
                raise ValueError(
                    f"the span [{start}, {end}] ends after the response's {len(self.response)} "
                    "characters. Count characters, not bytes or tokens."
                )
            if not self.response[start:end].strip():
                raise ValueError(f"the span [{start}, {end}] holds only white space")
        return self

    @property
    def marked(self) -> Marked:
        """The response with its labels."""
        return Marked(self.response or "", self.correct, self.spans or (), self.mended)

    @property
    def known_correct(self) -> bool | None:
        """The draft's label, unless it is only presumed, which would flatter the checker."""
        return None if self.made_under.is_presumed_wrong else self.correct

    @property
    def is_chosen(self) -> bool:
        """Whether it is a logged decision that was not drawn at random for a spot check."""
        return self.made_under.policy is not None and self.made_under.spot_check is None

    @property
    def tags(self) -> dict[str, str]:
        """The request's tags. A column of that name that is no mapping is just carried along."""
        tags = self._other("tags")
        return {str(k): str(v) for k, v in tags.items()} if isinstance(tags, dict) else {}

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls in the response, from its recording or else from the column `call`."""
        return self.recording.tool_calls if self.recording else calls_in(self._other("call"))

    @property
    def details(self) -> CallDetails:
        """What is known of the draft besides its text. One that came with the row cost no call."""
        return self.recording or CallDetails(
            tool_calls=self.tool_calls, calls=int(self.is_recorded)
        )

    def _other(self, column: str) -> Any:
        return embedded((self.model_extra or {}).get(column))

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
        if self.messages:
            return prompt_of(self.messages)
        asked = f"{self._asked}\n\n{_CHOOSE}" if self.choices else self._asked
        if not self.context:
            return asked
        instruction = () if self.choices else (_FROM_CONTEXT,)
        return "\n\n".join(
            ["Context:\n" + "\n\n".join(self.context), *instruction, f"Question: {asked}"]
        )

    @property
    def _asked(self) -> str:
        return "\n".join([self.question, *(f"{k}. {text}" for k, text in self.options.items())])

    @property
    def reworded(self) -> str:
        """The part of the question that probes reword. For a recording, all of it by default."""
        if self.reword or self.variants:
            return self.reword or self.question
        return self.question[locate(self.question)]

    def request(self, limits: Limits) -> Request:
        """Build the row's request. A recording's image is replaced by a one-pixel placeholder."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        earlier = [*system, *self.history]
        asking = self.messages or [{"role": "user", "content": self.prompt}]
        tools = self._other("tools")
        offers_tools = isinstance(tools, list) and any(isinstance(tool, dict) for tool in tools)
        request = Request.of(
            [*earlier, *asking],
            images=[_ANY_IMAGE if self.is_recorded else self.image] if self.image else [],
            params=self.made_under.params | ({"tools": tools} if offers_tools else {}),
            reword=self.reworded if any(turn["role"] == "user" for turn in asking) else None,
            max_image_bytes=limits.image_bytes,
        )
        return replace(request, context=self.context)

    def document(self) -> dict[str, Any]:
        """The row as JSON data, without the fields that are at their defaults."""
        return self.model_dump(mode="json", exclude_defaults=True, fallback=str)


@dataclass(frozen=True)
class Marked:
    """A labelled draft. White space is neither right nor wrong."""

    text: str
    correct: bool | None
    spans: Sequence[Span] = ()
    """Where it is wrong, if that is known."""
    mended: Mended | None = None

    def is_wrong(self, removed: Sequence[Span], mended: str | None = None) -> bool | None:
        """Whether what is served is wrong, or None if no label says.

        Without spans, a wrong draft stays wrong however it is cut. A `mended` text is right only
        by its own label, since the replacements may be wrong in a new way.
        """
        if mended is not None:
            if (correct := self.label_of(mended)) is not None:
                return not correct
            return (bool(self.spans) and self.is_wrong(removed)) or None
        if self.correct is not False or not (self.spans and removed):
            return None if self.correct is None else not self.correct
        # A span over several items holds their bullets and numerals, which state nothing.
        marks = self._characters(mark.span() for mark in _LIST_MARK.finditer(self.text))
        gone, spans = self._characters(removed), (self._characters([span]) for span in self.spans)
        return not all((span - marks or span) <= gone for span in spans)

    def label_of(self, mended: str) -> bool | None:
        """Whether this very text is labelled as right."""
        return self.mended.correct if self.mended and self.mended.text == mended else None

    def right_text(self, removed: Sequence[Span] = ()) -> int:
        """How many of the characters that are left are known to be right."""
        if not (self.correct or self.spans):
            return 0
        lost = self._characters(removed if self.correct else [*self.spans, *removed])
        return len("".join(self.text.split())) - len(lost)

    def _characters(self, spans: Iterable[Span]) -> set[int]:
        return {
            at
            for start, end in spans
            for at, character in enumerate(self.text[start:end], start)
            if not character.isspace()
        }


def overlaps(span: Span, others: Iterable[Span]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in others)
