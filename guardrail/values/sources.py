"""List all that a model was shown as text, whatever form it came in, with who said it."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from guardrail.text.words import well_formed

if TYPE_CHECKING:
    from guardrail.values.request import Request

Block: TypeAlias = Mapping[str, Any]

ASSISTANT, INSTRUCTIONS, USER = "assistant", "instructions", "user"
_SPEAKERS = {"system": INSTRUCTIONS, "developer": INSTRUCTIONS}
_THINKING = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_MEDIA = ("image_url", "image", "input_audio", "audio", "video", "file")
_UNLABELLED = ("", "text", "data", "content", "value")
_BOOKKEEPING = ("type", "cache_control", "citations", "media_type", "mime_type")
_TEXT_FILE = re.compile(r"text/|application/(?:\w+\+)?(?:json|xml|(?:x-)?yaml)")
_ESCAPED = re.compile(r"(?:\\+u(?!00[0-7])[0-9a-fA-F]{4})+")
_REFERENCES = re.compile(r"\(passage\)(?:\s*\(passage\))+")
_SHORTEST_REFERRED = 40  # characters; a shorter passage may stand in a message by chance


@dataclass(frozen=True, repr=False)
class Source:
    """One passage, message or tool call that a model was shown."""

    speaker: str
    """Such as "instructions", "user", "passage 1", "tool call 2" or "tool result 2"."""
    text: str
    origin: str
    """What the audit log calls it. "passage 1" is the first of ``Request.passages``."""
    media: tuple[Block, ...] = field(default=(), hash=False)
    """The images, recordings and files in it that are not text."""


def sources_of(request: Request) -> tuple[Source, ...]:
    """The request's tools, its named passages, and then its messages in their order."""
    offered = {
        name: value
        for name in ("tools", "response_format")
        if (value := request.params.get(name)) and value != {"type": "text"}
    }
    found = [Source("tools", _as_json(offered), "the tools")] if offered else []
    for number, passage in enumerate(request.context or (), 1):
        found.append(Source(f"passage {number}", _unescaped(passage), f"passage {number}"))
    return (*found, *_messages(request))


def readable(message: Block) -> str:
    """A message's text, with that of its documents, search results and text files."""
    return _joined(list(_pieces(message.get("content"))))


def _messages(request: Request) -> Iterator[Source]:
    numbers = {turn: number for number, turn in enumerate(request.passages_by_turn, 1)}
    calls: list[object] = []
    for turn, message in enumerate(request.messages):
        is_passage = request.context is None and turn in numbers
        origin = f"passage {numbers[turn]}" if is_passage else f"message {turn + 1}"
        speaker: str = _SPEAKERS.get(message["role"]) or message["role"]
        if speaker in ("tool", "function"):
            answered = [n for n, id in enumerate(calls, 1) if id == message.get("tool_call_id")]
            speaker = f"tool result {answered[-1]}" if answered else "tool result"
        pieces = list(_pieces(message.get("content")))
        text = _joined(pieces)
        for passage in request.context or ():  # which is then not read, and paid for, twice
            if len(passage.strip()) >= _SHORTEST_REFERRED:
                text = text.replace(passage.strip(), "(passage)", 1)
        text = _REFERENCES.sub("(passages)", text) if request.context else text
        media = tuple(piece for piece in pieces if not isinstance(piece, str))
        if text.strip() or media or speaker != ASSISTANT:
            yield Source(speaker, _unescaped(text), origin, media)
        for call in filter(lambda c: isinstance(c, Mapping), message.get("tool_calls") or ()):
            calls.append(call.get("id"))
            called = {key: value for key, value in call.items() if key in ("function", "custom")}
            yield Source(f"tool call {len(calls)}", _joined(list(_pieces(called))), origin)


def _pieces(value: object, key: str = "") -> Iterator[str | Block]:
    """Each text in a message's content, and each block that is not text.

    Providers have many kinds of block, and add more. So any that is not known is read key by key.
    """
    match value:
        case None:
            return
        case {"type": "text", "text": str(text)}:
            yield text
        case {"type": kind} if kind in _THINKING:
            return
        case Mapping() if (attached := _text_file(value)) is not None:
            yield attached
        case Mapping() if _is_media(value):
            yield value
        case Mapping():
            for name, item in value.items():
                if name not in _BOOKKEEPING:
                    yield from _pieces(item, str(name))
        case list() | tuple():
            for item in value:
                yield from _pieces(item, key)
        case _:
            yield str(value) if key in _UNLABELLED else f"{key}: {value}"


def _text_file(block: Block) -> str | None:
    """The text of a file that is attached in base64, as OpenAI, Anthropic or LangChain write it."""
    match block:
        case {"file": {"file_data": str(url)}}:
            kind, _, data = url.removeprefix("data:").partition(";base64,")
        case {"source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            pass
        case {"mime_type": str(kind), "base64": str(data)}:
            pass
        case _:
            return None
    try:
        return base64.b64decode(data).decode("utf-8-sig") if _TEXT_FILE.match(kind) else None
    except ValueError:  # it is passed on as it came, like any other file
        return None


def _is_media(block: Block) -> bool:
    match block:
        case {"source": {"type": "base64" | "url" | "file"} | {"bytes": _}}:
            return True
        case {"type": "non_standard", **rest}:  # Bedrock's blocks are named by their only key
            return any(isinstance(each, Mapping) and _is_media(each) for each in rest.values())
    return block.get("type") in _MEDIA


def _joined(pieces: list[str | Block]) -> str:
    return "\n\n".join(piece for piece in pieces if isinstance(piece, str))


def _unescaped(text: str) -> str:
    r"""JSON may spell "ë" as "\u00eb", which costs a model six tokens and hides the word."""
    if "\\u" not in text or not text.lstrip().startswith(("{", "[")):
        return text
    return well_formed(
        _ESCAPED.sub(lambda run: json.loads('"{}"'.format(re.sub(r"\\+", r"\\", run[0]))), text)
    )


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda each: type(each).__name__)
