"""The JSON that clients send: how it is parsed within limits, and becomes a guard's request."""

import json
import math
import re
import sys
from abc import abstractmethod
from collections.abc import Container, Iterator
from itertools import chain, islice
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from guardrail.base.errors import InputError
from guardrail.base.options import Options
from guardrail.server.errors import Rejected
from guardrail.text.words import well_formed_copy
from guardrail.values.request import Message, Request, passages_of
from guardrail.values.tools import hosted_tools

MAX_VALUES = 50_000
MAX_WIDE_CHARACTERS = 5_000_000

_PARTS = (
    *("text", "image_url", "input_audio", "file", "refusal", "thinking", "redacted_thinking"),
    *("input_text", "output_text", "reasoning_text", "input_image", "input_file"),
    *("image", "document", "search_result", "tool_use", "tool_result"),
)
"""The kinds of content, in the three protocols, that are known to open nothing unseen."""
_NEVER_OPENED = ("citations", "annotations", "input", "arguments", "tools")
_MAX_DEPTH = 100
_STRING_OR_MARK = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([,\[{])', re.DOTALL)


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")
    max_values: ClassVar[int] = MAX_VALUES

    @classmethod
    def read(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate(well_formed_copy(json_object(raw, cls.max_values)))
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

    def request(self, max_chars: int = sys.maxsize) -> Request:
        params, options = self.chat_params(), self.guardrail
        if params.get("functions"):
            raise InputError("functions is OpenAI's retired form of tools. Send tools instead.")
        if params.get("n") in (None, 1):  # drop it, as some models reject even n=1
            params.pop("n", None)
        return Request.of(
            self.chat_messages(),
            params=params,
            reword=options.reword,
            context=options.context,
            max_chars=max_chars,
        )

    def borrowed(self, request: Request, issued: Container[str]) -> Iterator[str]:
        """Name all that would use the upstream's key or network for more than an answer.

        Either this body or its `request` may be sent, so both are read. `issued` has the ids of the
        stored responses and items that came through this gateway.
        """
        fields = dict(self)
        turns, tools = (_objects(fields, "messages", "input"), _objects(fields, "tools"))
        for holder in (fields, *(turn for turn in turns if "tools" in turn)):
            yield from (f"the hosted tool {kind[:50]}" for kind in hosted_tools(holder))
        yield from filter(fields.get, ("conversation", "background"))
        if any("anthropic" in each for each in (fields, *tools)):  # it overrides any other field
            yield "the field anthropic"
        if (id := fields.get("previous_response_id")) and str(id) not in issued:
            yield "a previous_response_id that this gateway did not issue"
        for turn in turns:
            is_reference = turn.get("type") in (None, "item_reference")
            if is_reference and "role" not in turn and str(turn.get("id")) not in issued:
                yield "an item_reference that this gateway did not issue"
        yield from _references([{"content": fields.get("system")}, *turns, *request.messages], "")


class MessagesBody(QuestionBody):
    messages: list[Any]

    def chat_messages(self) -> list[Message]:
        return self.messages


class EmbeddingsBody(Body, extra="allow"):
    max_values = 400_000  # LangChain sends up to 300,000 tokens, as numbers
    model: str

    def borrowed(self) -> Iterator[str]:
        """Name each address or file, which a server that embeds images would open."""
        return _references([value for name, value in self if name in ("input", "messages")], "")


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


def json_object(raw: bytes, max_values: int = MAX_VALUES) -> dict[str, Any]:
    """Parse a body, within limits that keep the work and the memory small."""
    try:
        _check_count(raw, max_values)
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


def _check_count(raw: bytes, most: int) -> None:
    """Limit the number of JSON values before parsing, which can take fifty times their bytes.

    Each follows a comma or an opening bracket that is outside any string.
    """
    if len(raw) <= most or _marks(raw, most) <= most:
        return
    # Valid JSON has at most two strings to a mark.
    tokens = islice(_STRING_OR_MARK.finditer(raw), 3 * most + 3)
    if next(islice(filter(lambda token: token[1], tokens), most, None), None):
        message = f"the body is over the gateway's limit of {most:,} JSON values"
        raise Rejected(413, "request_too_large", message)


def _marks(raw: bytes, most: int) -> int:
    """Count commas and opening brackets, in slices so that other threads can run."""
    count, step = 0, 1 << 18
    for start in range(0, len(raw), step):
        piece = raw[start : start + step]
        count += sum(piece.count(mark) for mark in b",[{" if mark in piece)  # `in` is far quicker
        if count > most:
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


def _objects(fields: dict[str, Any], *keys: str) -> list[dict[str, Any]]:
    lists = (fields[key] for key in keys if isinstance(fields.get(key), list))
    return [each for listed in lists for each in listed if isinstance(each, dict)]


def _references(value: object, key: str) -> Iterator[str]:
    """Name each address, path or stored file in some content, which the upstream would open."""
    match value:
        case str() if key == "file_id":
            yield key
        case str() if not value.startswith("data:"):
            is_media = key.endswith(("data", "image", "audio", "video", "file"))
            # Base64 has neither a colon nor a full stop.
            if key.endswith(("url", "uri", "path")) or (
                is_media and ("." in value or ":" in value)
            ):
                yield f"an address or path in {key[:50]}, in place of a base64 data: URL,"
        case list():
            for item in value:
                yield from _references(item, key)
                is_part = key in ("content", "output") and isinstance(item, dict)
                if is_part and item.get("type") not in _PARTS:
                    yield f'content of the type "{str(item.get("type"))[:50]}"'
        case dict():
            is_text = value.get("type") in ("text", "redacted_thinking", "reasoning.encrypted")
            for name, item in value.items():
                if name not in _NEVER_OPENED and not (is_text and name == "data"):
                    yield from _references(item, name)
