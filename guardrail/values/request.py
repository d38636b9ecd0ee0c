"""A request to a model: chat messages in OpenAI's format, its question, and its context."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol, TypeAlias

from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from guardrail.base.errors import InputError, unknown
from guardrail.text.question import LABEL, locate
from guardrail.text.words import well_formed, well_formed_copy
from guardrail.values import images as image_urls
from guardrail.values.images import ImageInput
from guardrail.values.sources import Source, readable, sources_of
from guardrail.values.tools import carries_answer, for_probe, hosted_tools

_MOST_PASSAGES = 1000


class Document(Protocol):
    """A passage in the form of a LangChain document."""

    page_content: str


class Named(Protocol):
    """A tool call, of which a request needs only the name."""

    @property
    def name(self) -> str: ...


Context: TypeAlias = str | Document | Sequence[str | Document]
Message: TypeAlias = dict[str, Any]
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_PART_BREAK = "\n\n"
_NOT_IN_PROMPT = "the text given as reword is not in the last user message"


@dataclass(frozen=True)
class Request:
    """One call to a model. Build one from a caller's input with `Request.of`.

    Attributes:
        messages: Chat messages in OpenAI's format.
        params: OpenAI-style settings, such as `temperature`, `max_tokens` and `tools`.
        purpose: `draft` for the answer itself, `probe` for the question in other words, or `aside`
            for any other call that a check needs, such as the judge's or one for paraphrases.
        reword: The words of the last user message that probes may change. By default they are
            found automatically.
        answer_tools: Tools that only carry a structured answer. A call to one is always checked.
        context: The passages to check the answer against, if the caller named them.
        optional: Those of an aside's `params` that are left out if the model refuses them.
        withheld_turns: How many of the last messages the guard added, to send a doubted tool call
            back to the model. The caller never sees them.
        uncheckable: Why no check can be made, for a request that a monitor serves all the same.
        inserted: How many characters of `context` the guard put before the last user message's own.
        lost_tools: Whether a probe lacks its draft's hosted tools, and so shares no cache with it.
    """

    messages: tuple[Message, ...]
    params: Mapping[str, Any] = field(default_factory=dict)
    purpose: Literal["draft", "probe", "aside"] = "draft"
    reword: str | None = None
    answer_tools: frozenset[str] = frozenset()
    context: tuple[str, ...] | None = None
    optional: frozenset[str] = frozenset()
    withheld_turns: int = 0
    uncheckable: str | None = None
    inserted: int = 0
    lost_tools: bool = False

    @classmethod
    def of(
        cls,
        prompt: Prompt,
        *,
        images: Sequence[ImageInput] = (),
        params: Mapping[str, Any] | None = None,
        reword: str | None = None,
        max_image_bytes: int = 20_000_000,
        context: Context | None = None,
        max_chars: int = sys.maxsize,
    ) -> Request:
        """Build a request from a caller's input, which is checked for its shape and copied.

        Args:
            prompt: A question, or a list of chat messages.
            images: Paths, bytes, Pillow images or URLs, to attach to the last user message.
            params: OpenAI-style settings for the call.
            reword: The words of the last user message that probes may change.
            max_image_bytes: The largest image file that is read.
            context: Up to 1,000 passages, as text or LangChain documents. Those that no message
                holds are put before the question.
            max_chars: A longer request is refused before any slow work is done on it.

        Returns:
            A request for a draft.

        Raises:
            InputError: A message, an image, the params or the context cannot be used.
        """
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(prompt, list | tuple):
            raise InputError(
                f"a question is text or a list of messages, not {type(prompt).__name__}"
            )
        if not isinstance(images, list | tuple):
            raise InputError("images must be a list, even of one")
        if not isinstance(params, Mapping | None):
            raise InputError('params must be a mapping, such as {"max_tokens": 100}')
        messages = well_formed_copy(prompt)
        for number, message in enumerate(messages, 1):
            _check_shape(f"message {number}", message)
        if not messages:
            raise InputError("there is no question: the list of messages is empty")
        if images:
            messages = _with_user_turn(messages)
            last = messages[_last_user_turn(messages)]
            urls = [image_urls.to_url(image, max_image_bytes) for image in images]
            attached = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            last["content"] = [*attached, *_parts(last)]
        request = cls(
            tuple(messages), well_formed_copy(params or {}), reword=reword and well_formed(reword)
        )
        if context is None:
            return request
        passages = passages_of(context)
        replace(request, context=passages)._check_length(max_chars)
        return request._with(passages)

    def _with(self, passages: tuple[str, ...]) -> Request:
        """Put the passages that no message has before the question."""
        shown = "\n".join(map(text_of, self.messages))
        if not (lacking := [text for text in dict.fromkeys(passages) if text.strip() not in shown]):
            return replace(self, context=passages)
        messages = _with_user_turn(self.messages)
        turn = _last_user_turn(messages)
        message, added = messages[turn], _PART_BREAK.join(lacking)
        content: Any = [{"type": "text", "text": added}, *_parts(message)]
        if not isinstance(message.get("content"), list):
            content = text_of({"content": content})
        messages[turn] = {**message, "content": content}
        request = replace(self, messages=tuple(messages), reword=self.question, context=passages)
        return replace(request, inserted=len(added + _PART_BREAK))

    def check(self, max_chars: int, max_image_bytes: int, may_be_blank: bool = False) -> None:
        """Refuse a request that must not reach a model.

        Args:
            max_chars: The most characters that the messages or the context may have.
            max_image_bytes: The largest size of an inline image.
            may_be_blank: Whether to accept messages with nothing in them.

        Raises:
            InputError: The request is too large or empty, has a broken image, sets `n` or
                `stream`, or lacks the text given as `reword`.
        """
        if self.uncheckable:
            return
        self._check_length(max_chars)
        if not (may_be_blank or any(map(_says_something, self.messages))):
            raise InputError("the question is empty")
        if self.reword is not None and self.reword not in self.prompt:
            raise InputError(_NOT_IN_PROMPT)
        if self.params.get("n") not in (None, 1) or self.params.get("stream"):
            raise InputError("a guard judges one whole answer: leave out n and stream")
        parts = [part for message in self.messages for part in _parts(message)]
        for number, url in enumerate((*self.images, *_image_blocks(parts)), 1):
            image_urls.check(url, f"image {number}", max_image_bytes)

    def _check_length(self, max_chars: int) -> None:
        if (size := self.characters) > max_chars:
            raise InputError(
                f"the prompt has {size:,} characters, over the limit of {max_chars:,}. "
                "Shorten it or its context, or raise limits.prompt_chars."
            )

    @cached_property
    def prompt(self) -> str:
        """All the text of the last user message, or "" if there is no user message."""
        turn = _last_user_turn(self.messages)
        return "" if turn < 0 else text_of(self.messages[turn])

    @property
    def question(self) -> str:
        """The part of the prompt that probes reword: no context, code, options or instructions."""
        return self.prompt[self._span]

    @property
    def asking(self) -> str:
        """The question's line and, unless that has a label, the paragraph's lines before it."""
        before, after = self.prompt[: self._span.start], self.prompt[self._span.stop :]
        edge = "\n" if LABEL.match(before.rpartition("\n")[2]) else "\n\n"
        return before.rpartition(edge)[2] + self.question + after.partition("\n")[0]

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        """All that the model was shown, with who said it."""
        passage_turns = self.passages_by_turn if self.context is None else ()
        return sources_of(self.messages, self.params, self.context or (), passage_turns)

    @property
    def passages(self) -> tuple[str, ...]:
        """The named context, or else the text of all messages but the question and the model's."""
        return tuple(self.passages_by_turn.values()) if self.context is None else self.context

    @cached_property
    def passages_by_turn(self) -> dict[int, str]:
        """The text of each message that has more than the question, and is not the model's own."""
        last = _last_user_turn(self.messages)
        texts = {n: readable(m) for n, m in enumerate(self.messages) if m["role"] != "assistant"}
        if last >= 0 and self.question:
            texts[last] = "".join(texts[last].rsplit(self.question, 1))
        return {turn: text for turn, text in texts.items() if text.strip()}

    @property
    def characters(self) -> int:
        """The length of the messages' text and documents, or of the context if that is longer."""
        shown = sum(len(readable(message)) for message in self.messages)
        return max(shown, sum(map(len, self.context or ())))

    @property
    def system_prompt(self) -> str:
        """The text of all system and developer messages."""
        return _PART_BREAK.join(text_of(m) for m in self.messages if m["role"] in _ROLES[:2])

    @property
    def images(self) -> list[str]:
        """The URLs of the images in all messages."""
        parts = (part for message in self.messages for part in _parts(message))
        return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]

    @property
    def wants_json(self) -> bool:
        """Whether `response_format` asks for structured output."""
        wanted = self.params.get("response_format")
        return isinstance(wanted, Mapping) and wanted.get("type") != "text"

    def fits_format(self, text: str) -> bool:
        """Validate an answer against `response_format`. No schema is fetched from elsewhere.

        Args:
            text: The answer's text.

        Returns:
            Whether it is JSON under the schema that was asked for, or no JSON was asked for.
        """
        if not self.wants_json:
            return True
        schema = (self.params["response_format"].get("json_schema") or {}).get("schema") or {}
        try:
            validator = validator_for(schema)(schema, registry=Registry())
            return bool(validator.is_valid(json.loads(text)))
        except (ValueError, Unresolvable):
            return False

    def would_act(self, calls: Sequence[Named]) -> bool:
        """Tell a reply that asks for tools to be run from one that answers.

        Args:
            calls: The reply's tool calls.

        Returns:
            Whether there are any, and none of them carries the answer, as a forced call does.
        """
        names = {call.name for call in calls}
        if not names or names & self.answer_tools:
            return False
        if self.answer_tools and self.params.get("tool_choice") == "required":
            return True  # an adapter that sees the tools' code knows best
        return not any(carries_answer(name, self.params) for name in names)

    @property
    def fills_cache(self) -> bool:
        """Whether a message has a `cache_control` mark, for which a first call pays extra."""
        blocks = (block for message in self.messages for block in (message, *_parts(message)))
        holders = (block.get("anthropic", block) for block in blocks)
        return any(isinstance(each, dict) and "cache_control" in each for each in holders)

    def as_probe(self, question: str, **params: Any) -> Request:
        """Make a probe: the same request with its question in other words.

        Args:
            question: The new wording. All other text stays word for word.
            **params: Settings that replace the request's own.

        Returns:
            The probe, without hosted tools or settings that make the provider store it.
        """
        messages = list(self.messages)
        if self.question:
            turn = _last_user_turn(messages)
            content: Any = list(self._reworded_parts(messages[turn], question))
            if isinstance(messages[turn]["content"], str):
                content = content[0]["text"]
            messages[turn] = {**messages[turn], "content": content}
        return replace(
            self,
            messages=tuple(messages),
            params=for_probe({**self.params, **params}),
            purpose="probe",
            reword=question,
            lost_tools=self.lost_tools or bool(hosted_tools(self.params)),
        )

    @cached_property
    def _span(self) -> slice:
        if self.reword is None:
            return locate(self.prompt)
        start = self.prompt.rfind(self.reword)
        if start < 0:
            raise InputError(_NOT_IN_PROMPT)
        return slice(start, start + len(self.reword))

    def _reworded_parts(self, message: Message, question: str) -> Iterator[Message]:
        start, stop = self._span.start, self._span.stop
        for part in _parts(message):
            if part["type"] == "text":
                text = part["text"]
                if 0 <= start < len(text):
                    part = {**part, "text": text[:start] + question + text[stop:]}
                start, stop = (at - len(text) - len(_PART_BREAK) for at in (start, stop))
            yield part


def passages_of(context: Context) -> tuple[str, ...]:
    """Return the text of each passage. The context may be one passage, or an empty list."""
    listed = context if isinstance(context, list | tuple) else [context]
    texts: list[Any] = [getattr(each, "page_content", each) for each in listed]
    for text in texts:
        if not isinstance(text, str):
            raise InputError(
                f"a passage of the context is text or a LangChain document, not "
                f"{type(text).__name__}. Give structured data as JSON text."
            )
    if len(texts) > _MOST_PASSAGES:
        raise InputError(
            f"the context has {len(texts):,} passages, over the limit of {_MOST_PASSAGES:,}"
        )
    return tuple(map(well_formed, texts))


def own_text(request: Request, turn: int) -> str:
    """A message's text and documents as the caller gave them, without any inserted passages."""
    is_last = turn == _last_user_turn(request.messages)
    return readable(request.messages[turn])[request.inserted * is_last :]


def text_of(message: Mapping[str, Any]) -> str:
    """A message's text, without its images."""
    return _PART_BREAK.join(part["text"] for part in _parts(message) if part["type"] == "text")


def _parts(message: Mapping[str, Any]) -> list[Message]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _image_blocks(blocks: Sequence[object]) -> Iterator[str]:
    """Yield the inline images that are in Anthropic's form, as those inside a document are."""
    for block in blocks:
        match block:
            case {"type": "image", "source": {"data": str(data)}}:
                yield f"data:;base64,{data}"
            case {"source": {"content": list(inner)}}:
                yield from _image_blocks(inner)


def _last_user_turn(messages: Sequence[Message]) -> int:
    """Return the index of the last user message, or -1 if there is none."""
    return next((t for t in reversed(range(len(messages))) if messages[t]["role"] == "user"), -1)


def _with_user_turn(messages: Sequence[Message]) -> list[Message]:
    return [*messages, *([{"role": "user", "content": ""}] * (_last_user_turn(messages) < 0))]


def _says_something(message: Message) -> bool:
    return any(part["type"] != "text" or part["text"].strip() for part in _parts(message))


def _check_shape(name: str, message: object) -> None:
    if not isinstance(message, dict) or "role" not in message:
        raise InputError(f'{name} must look like {{"role": "user", "content": "..."}}')
    if message["role"] not in _ROLES:
        raise InputError(f"{name}: {unknown('role', message['role'], _ROLES)}")
    if not isinstance(message.get("content"), str | list | None):
        raise InputError(f"{name}: content must be text or a list of parts")
    for part in _parts(message):
        match part:
            case {"type": "text", "text": str()}:
                pass
            case {"type": "image_url", "image_url": {"url": str()}}:
                pass
            case {"type": str(kind)} if kind not in ("text", "image_url"):
                pass  # audio, files and the like are the model's business
            case _:
                raise InputError(
                    f'{name}: a part must look like {{"type": "text", "text": "..."}} or '
                    '{"type": "image_url", "image_url": {"url": "..."}}'
                )
