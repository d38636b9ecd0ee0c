"""The JSON that clients send, and how it becomes a request to a guard."""

import json
import math
from collections.abc import Iterator
from itertools import repeat
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from guardrail.base.errors import InputError, unknown
from guardrail.base.options import Options
from guardrail.text.unicode import well_formed_copy
from guardrail.values.request import Message, Request

_MAX_DEPTH = 100
_PARTS = ("text", "image_url", "input_audio", "file", "refusal")
_PROSE = ("text", "refusal", "filename")


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    @classmethod
    def read(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate(well_formed_copy(_json_object(raw)))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"])) or "the body"
            cause = first.get("ctx", {}).get("error") or first["msg"].lower()
            raise InputError(f"{place}: {cause}") from None


class GuardOptions(Options):
    """The ``guardrail`` field of a request, which stays with the gateway."""

    user: str | None = None
    tags: dict[str, str] | None = None
    reword: str | None = None


class StreamOptions(Body, extra="ignore"):
    include_usage: bool | None = None


class QuestionBody(Body, extra="allow"):
    """A body with a question. Fields that are not named here go to the upstream as they are."""

    model: str | None = None
    messages: list[Any]
    guardrail: GuardOptions = GuardOptions()

    @property
    def user(self) -> str | None:
        params = self.model_extra or {}
        return self.guardrail.user or params.get("user") or params.get("safety_identifier")

    def request(self) -> Request:
        params = dict(self.model_extra or {})
        if params.get("functions"):
            raise InputError("functions is OpenAI's retired form of tools. Send tools instead.")
        if params.get("n") in (None, 1):  # drop it, as some models reject even n=1
            params.pop("n", None)
        request = Request.of(self.messages, params=params, reword=self.guardrail.reword)
        for message in request.messages:
            if isinstance(message.get("content"), list):
                for part in message["content"]:
                    _check_is_data(part)
        return request


class Chat(QuestionBody):
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class Check(QuestionBody):
    answer: str

    @model_validator(mode="before")
    @classmethod
    def _question_is_one_message(cls, data: dict[str, Any]) -> dict[str, Any]:
        if ("question" in data) == ("messages" in data):
            raise InputError("send the answer with either question or messages")
        rest = {key: value for key, value in data.items() if key != "question"}
        return {"messages": [{"role": "user", "content": data.get("question")}], **rest}


class Feedback(Body, Options, strict=True):
    correct: bool
    note: str | None = None


def _check_is_data(part: Message) -> None:
    """An upstream would fetch an address, or open a path, from inside the operator's network."""
    kind = part["type"]
    if kind not in _PARTS:
        raise InputError(f"messages: {unknown('kind of part', kind, _PARTS)}")
    for key, text in _strings(kind, part):
        is_place = key.endswith(("url", "path")) or ":" in text or "." in text  # base64 has neither
        if is_place and key not in _PROSE and not text.startswith("data:"):
            raise InputError(
                f"{kind} must hold the data itself, as in data:image/png;base64,... "
                "The gateway takes no address or path."
            )


def _strings(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Every string at any depth, with the key that it stands under."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for pair in value.items() if isinstance(value, dict) else zip(repeat(key), value):
            yield from _strings(*pair)


def _json_object(raw: bytes) -> dict[str, Any]:
    try:
        data = json.loads(raw, parse_float=_finite, parse_constant=_finite)
        _check_depth(data)
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise InputError(f"the body is nested more than {_MAX_DEPTH} levels deep") from None
    if not isinstance(data, dict):
        raise InputError("the body must be a JSON object")
    return data


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _check_depth(value: object, depth: int = 0) -> None:
    """What parses here could still overflow the stack of whoever copies or stores it."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)
