"""List all that a model was shown as text, whatever form it came in, with who said it."""

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from guardrail.text.words import well_formed

Block: TypeAlias = Mapping[str, Any]

ASSISTANT, INSTRUCTIONS, USER = "assistant", "instructions", "user"
_SPEAKERS = {"system": INSTRUCTIONS, "developer": INSTRUCTIONS}
_THINKING = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_MEDIA = ("image_url", "image", "input_audio", "audio", "video", "file")
_UNLABELLED = ("", "text", "data", "content", "value")
_NESTING = ("content", "source", "value")
"""The keys under which a block holds further blocks. Under any other, it holds data."""
_BOOKKEEPING = ("type", "cache_control", "citations", "media_type", "mime_type")
_TEXT_FILE = re.compile(r"text/|application/(?:\w+\+)?(?:json|xml|(?:x-)?yaml)")
_ESCAPED = re.compile(r"(?:\\+u(?!00[0-7])[0-9a-fA-F]{4})+")
_NAME_LINE = re.compile(r'\Aname: ".*"\n\n')
_SHORTEST_REFERRED = 40  # characters; a shorter passage may stand in a message by chance


@dataclass(frozen=True, repr=False)
class Source:
    """One passage, message or tool call that a model was shown, as evidence for its answer.

    Attributes:
        speaker: Who said it, such as `instructions`, `user`, `assistant`, `passage 1`,
            `tool call 2` or `tool result 2`. It never holds the caller's own text.
        text: All of its text. A message's `name` is the first line.
        origin: What the audit log calls it. `passage 1` is the first of `Request.passages`.
        media: The images, recordings and files in it that are not text.
        passage: Its index in `Request.context`, if it is a named passage.
        message: Its index in `Request.messages`, if it is a message's content.
    """

    speaker: str
    text: str
    origin: str
    media: tuple[Block, ...] = field(default=(), hash=False)
    passage: int | None = None
    message: int | None = None

    @property
    def body(self) -> str:
        """The text without the line that gives a message's `name`."""
        return _NAME_LINE.sub("", self.text)


def sources_of(
    messages: Sequence[Block],
    params: Mapping[str, Any],
    context: Sequence[str],
    passage_turns: Collection[int],
) -> tuple[Source, ...]:
    """List what the params show the model, the named passages, and then the messages in order.

    `passage_turns` are the messages that count as passages, where the caller named none.
    """
    passages = (
        Source(f"passage {number}", _unescaped(passage), f"passage {number}", passage=number - 1)
        for number, passage in enumerate(context, 1)
    )
    return (*_params(params), *passages, *_messages(messages, context, passage_turns))


def readable(message: Block) -> str:
    """Return a message's text, with that of its documents, search results and text files."""
    return _joined(_pieces(message.get("content")))


def _params(params: Mapping[str, Any]) -> Iterator[Source]:
    offered = {
        name: value
        for name in ("tools", "functions", "response_format")
        if (value := params.get(name)) and value != {"type": "text"}
    }
    if offered:
        yield Source("tools", _as_json(offered), "the tools")
    for name in (INSTRUCTIONS, "documents"):
        if value := params.get(name):
            yield Source(name, value if isinstance(value, str) else _as_json(value), f"the {name}")


def _messages(
    messages: Sequence[Block], context: Sequence[str], passage_turns: Collection[int]
) -> Iterator[Source]:
    numbers = {turn: number for number, turn in enumerate(passage_turns, 1)}
    calls: list[object] = []
    for turn, message in enumerate(messages):
        origin = f"passage {numbers[turn]}" if turn in numbers else f"message {turn + 1}"
        speaker: str = _SPEAKERS.get(message["role"]) or message["role"]
        name = message.get("name")
        if speaker in ("tool", "function"):
            answered = [n for n, id in enumerate(calls, 1) if id == message.get("tool_call_id")]
            speaker = f"tool result {answered[-1]}" if answered else "tool result"
            name = None if answered else name  # the call gives the tool's name
        pieces = list(_pieces(message.get("content")))
        text = _unescaped(_with_references(_joined(pieces), context))
        media = tuple(piece for piece in pieces if not isinstance(piece, str))
        if text.strip() or media or speaker != ASSISTANT:
            named = f"name: {_as_json(str(name))}\n\n{text}" if name else text
            yield Source(speaker, named, origin, media, message=turn)
        for call_id, called in _calls(message):
            calls.append(call_id)
            yield Source(f"tool call {len(calls)}", _joined(_pieces(called)), origin)


def _calls(message: Block) -> Iterator[tuple[object, object]]:
    """Yield the id and the content of each tool call. A legacy `function_call` has no id."""
    for call in message.get("tool_calls") or ():
        if isinstance(call, Mapping):
            yield call.get("id"), [call.get("function"), call.get("custom")]
    if legacy := message.get("function_call"):
        yield None, legacy


def _with_references(text: str, context: Sequence[str]) -> str:
    """Replace each named passage by its number, so that it is not read, and paid for, twice.

    One run of references to the whole context needs no numbers. Short passages stay in place.
    """
    references, has_all = [], all(passage.strip() in text for passage in context)
    # The longest goes first, as it may hold a shorter one.
    for number, passage in sorted(enumerate(context, 1), key=lambda each: -len(each[1])):
        if len(passage := passage.strip()) >= _SHORTEST_REFERRED and passage in text:
            references.append(f"(passage {number})")
            text = text.replace(passage, references[-1], 1)
    if references and has_all:
        for run in re.finditer(r"\(passage \d+\)(?:\s*\(passage \d+\))*", text):
            if all(each in run[0] and text.count(each) == 1 for each in references):
                return text.replace(run[0], "(passages)" if references[1:] else "(passage)")
    return text


def _pieces(value: object, key: str = "") -> Iterator[str | Block]:
    """Yield each text in a message's content, and each block that is not text.

    Providers have many kinds of block, and add more. So any that is not known is read key by key,
    and the data in it is kept whole, as JSON.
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
                if name in _BOOKKEEPING:
                    continue
                if _is_data(value, name):
                    yield _as_json(item) if name == "json" else f"{name}: {_as_json(item)}"
                else:
                    yield from _pieces(item, str(name))
        case list() | tuple():
            for item in value:
                yield from _pieces(item, key)
        case _:
            yield str(value) if key in _UNLABELLED else f"{key}: {value}"


def _is_data(block: Block, name: str) -> bool:
    """Whether a block's entry is structured data, and neither a scalar nor more blocks."""
    item = block[name]
    if name == "json":
        return True
    if name in _NESTING or not isinstance(item, Mapping | list | tuple | None):
        return False
    is_named_by_key = block.get("type") in (None, "non_standard")  # as Bedrock's blocks are
    return not (is_named_by_key and isinstance(item, Mapping) and item.keys() & set(_NESTING))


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


def _joined(pieces: Iterable[str | Block]) -> str:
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
