"""The JSON that clients send: how it is parsed within limits, and becomes a guard's request."""

import json
import math
import re
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from guardrail.base.errors import InputError, unknown
from guardrail.base.options import Options
from guardrail.server.errors import Rejected
from guardrail.text.words import well_formed_copy
from guardrail.values.request import Message, Request, passages_of

MAX_VALUES = 50_000
MAX_WIDE_CHARACTERS = 5_000_000

_PARTS = ("text", "image_url", "input_audio", "file", "refusal", "thinking", "redacted_thinking")
_PROSE = ("text", "refusal", "filename", "thinking")
_MAX_DEPTH = 100
_STRING_OR_MARK = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([,\[{])', re.DOTALL)


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    @classmethod
    def read(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate(well_formed_copy(json_object(raw)))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"])) or "the body"
            cause = first.get("ctx", {}).get("error") or first["msg"].lower()
            raise InputError(f"{place}: {cause}") from None


class _GuardOptions(Options):
    """The `guardrail` field of a request, which stays with the gateway."""

    user: str | None = None
    tags: dict[str, str] | None = None
    reword: str | None = None
    context: tuple[str, ...] | None = None

    @field_validator("context", mode="before")
    @classmethod
    def _as_passages(cls, context: object) -> tuple[str, ...] | None:
        if context is None:
            return None
        listed = context if isinstance(context, list) else [context]
        # A LangChain document arrives as an object.
        texts: list[Any] = [p.get("page_content", p) if isinstance(p, dict) else p for p in listed]
        try:
            return passages_of(texts)
        except InputError as error:
            raise ValueError(error) from None


class QuestionBody(Body, extra="allow"):
    """A body with a question. Fields that are not named here go to the upstream."""

    model: str | None = None
    guardrail: _GuardOptions = _GuardOptions()

    @abstractmethod
    def chat_messages(self) -> list[Message]: ...

    def chat_params(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def user(self) -> str | None:
        params = self.model_extra or {}
        return self.guardrail.user or params.get("user") or params.get("safety_identifier")

    def request(self) -> Request:
        params, options = self.chat_params(), self.guardrail
        if params.get("functions"):
            raise InputError("functions is OpenAI's retired form of tools. Send tools instead.")
        if params.get("n") in (None, 1):  # drop it, as some models reject even n=1
            params.pop("n", None)
        request = Request.of(
            self.chat_messages(), params=params, reword=options.reword, context=options.context
        )
        for message in request.messages:
            if isinstance(message.get("content"), list):
                for part in message["content"]:
                    _check_is_data(part)
        return request


class MessagesBody(QuestionBody):
    messages: list[Any]

    def chat_messages(self) -> list[Message]:
        return self.messages


class CheckBody(MessagesBody):
    answer: str

    @model_validator(mode="before")
    @classmethod
    def _question_is_one_message(cls, data: dict[str, Any]) -> dict[str, Any]:
        if ("question" in data) == ("messages" in data):
            raise InputError("send the answer with either question or messages")
        if "context" in data:  # it would go to the upstream, and nothing be checked against it
            raise InputError('send the passages as "guardrail": {"context": [...]}')
        rest = {key: value for key, value in data.items() if key != "question"}
        return {"messages": [{"role": "user", "content": data.get("question")}], **rest}


class FeedbackBody(Body, Options, strict=True):
    correct: bool
    note: str | None = None
    spans: list[Annotated[list[int], Field(min_length=2, max_length=2)]] | None = None


def json_object(raw: bytes) -> dict[str, Any]:
    """Parse a body, within limits that keep the work and the memory small."""
    try:
        _check_count(raw)
        # pydantic's parser would refuse half of an emoji, which JavaScript clients send.
        data = json.loads(raw.decode("utf-8-sig"))
        wide = _wide_characters(data)
    except ValueError as error:
        raise InputError(f"the body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise InputError(f"the body is nested more than {_MAX_DEPTH} levels deep") from None
    if not isinstance(data, dict):
        raise InputError("the body must be a JSON object")
    if wide > MAX_WIDE_CHARACTERS:
        limit = f"{MAX_WIDE_CHARACTERS:,} characters in texts that are not ASCII"
        raise Rejected(413, "request_too_large", f"the body is over the gateway's limit of {limit}")
    return data


def _check_count(raw: bytes) -> None:
    """Limit the number of JSON values before parsing, which can take fifty times their bytes.

    Each follows a comma or an opening bracket that is outside any string.
    """
    if len(raw) <= MAX_VALUES or _marks(raw) <= MAX_VALUES:
        return
    # Valid JSON has at most two strings to a mark.
    tokens = islice(_STRING_OR_MARK.finditer(raw), 3 * MAX_VALUES + 3)
    if next(islice(filter(lambda token: token[1], tokens), MAX_VALUES, None), None):
        message = f"the body is over the gateway's limit of {MAX_VALUES:,} JSON values"
        raise Rejected(413, "request_too_large", message)


def _marks(raw: bytes) -> int:
    """Count commas and opening brackets, in slices so that other threads can run."""
    count, step = 0, 1 << 18
    for start in range(0, len(raw), step):
        piece = raw[start : start + step]
        count += sum(piece.count(mark) for mark in b",[{" if mark in piece)  # `in` is far quicker
        if count > MAX_VALUES:
            break
    return count


def _wide_characters(value: object, depth: int = 0) -> int:
    """The length of all texts that are not ASCII, which take up to four bytes a character.

    It raises on deep nesting and non-finite numbers, which could not be copied or stored.
    """
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, str):
        return 0 if value.isascii() else len(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{json.dumps(value)} is not a finite number")
    if not isinstance(value, dict | list):
        return 0
    items = chain(value, value.values()) if isinstance(value, dict) else value
    return sum(_wide_characters(item, depth + 1) for item in items)


def _check_is_data(part: Message) -> None:
    """Reject media given by URL or path, which the upstream would fetch from a private network."""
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
