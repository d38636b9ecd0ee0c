"""Chat messages as the text that a local model reads, and its tokens as text again."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from jinja2 import TemplateError

from guardrail.base.errors import InputError, PolicyError
from guardrail.values.sources import readable

Messages = Sequence[Mapping[str, Any]]

_ZERO_WIDTH_SPACE = "\u200b"
PARTIAL_CHARACTER = "\ufffd"
_THINKING = {
    **dict.fromkeys(("<think>", "[THINK]", "<|channel>"), "<think>"),
    **dict.fromkeys(("</think>", "[/THINK]", "<channel|>"), "</think>"),
}
"""The tokens that enclose a model's thinking, and the tags by which the guard knows it."""
_OPEN_THINKING = re.compile(r"(?:<think>|\[THINK\]|<\|channel>thought)\s*$")
_OUR_OPTIONS = {"tokenize", "add_generation_prompt", "chat_template", "continue_final_message"}


class Chat:
    """A processor's or a tokenizer's chat template, with what users type kept as plain text."""

    def __init__(self, processor: Any) -> None:
        if not getattr(processor, "chat_template", None):
            raise PolicyError("the model has no chat template. Use its instruction-tuned version.")
        self._processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        added = self.tokenizer.added_tokens_decoder
        special = (token.content for token in added.values() if token.special)
        markers = {*self.tokenizer.all_special_tokens, *special}
        self._marker = re.compile("|".join(map(re.escape, sorted(markers))) or "(?!)")
        self._tags = {n: _THINKING[t.content] for n, t in added.items() if t.content in _THINKING}

    def render(self, messages: Messages, options: Mapping[str, Any]) -> str:
        """The prompt, with one placeholder for each image, up to where the answer begins."""
        return self._apply(messages, options, add_generation_prompt=True)

    def render_without_question(self, messages: Messages, options: Mapping[str, Any]) -> str:
        """Render the prompt with an empty last user message, to find where that one starts."""
        turns = (turn for turn, message in enumerate(messages) if message["role"] == "user")
        before = messages[: max(turns, default=len(messages))]
        return self.render([*before, {"role": "user", "content": ""}], options)

    def continuation(
        self, messages: Messages, options: Mapping[str, Any], answer: str
    ) -> list[int]:
        """The tokens of `answer` as the model would write them, with the template's spacing."""
        prompt = self.render(messages, options)
        whole = self._apply([*messages, {"role": "assistant", "content": "."}], options)
        after = whole[len(prompt) :] if whole.startswith(prompt) else ""
        spacing = after[: len(after) - len(after.lstrip())]
        return self.encode(spacing + self._literal(answer.strip()))

    def lacks_start(self, prompt: str) -> bool:
        """Whether a processor's template has left the start token for the tokenizer to add."""
        return not prompt.startswith(self.tokenizer.bos_token or "")

    def encode(self, text: str, add_start: bool = False) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=add_start, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        """The text without special tokens, except that thinking keeps its tags."""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        runs = groupby(ids, self._tags.get)
        return "".join(tag or self.tokenizer.decode(list(run), **options) for tag, run in runs)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text that each token adds. A character that spans tokens goes to its last one."""
        pieces, start, done = [], 0, 0
        for end in range(1, len(ids) + 1):
            text = self.decode(ids[start:end])
            if text.endswith(PARTIAL_CHARACTER) and end < len(ids):
                pieces.append("")
            else:
                pieces.append(text[len(self.decode(ids[start:done])) :])
                start, done = done, end
        return pieces

    def word(self, token: int) -> str | int:
        """Normalise a token so that "Yes" and " yes" match. A token with no text gives its id."""
        word = self.decode([token]).strip().casefold()
        return word if word and PARTIAL_CHARACTER not in word else token

    def _apply(self, messages: Messages, options: Mapping[str, Any], **own: bool) -> str:
        # A processor logs a warning for each option that its template does not read.
        read = {k: v for k, v in options.items() if k in str(self._processor.chat_template)}
        turns = [self._turn(message) for message in messages]
        try:
            return str(self._processor.apply_chat_template(turns, tokenize=False, **read, **own))
        except TemplateError as error:
            raise InputError(f"the model's chat template rejects the messages: {error}") from error

    def _turn(self, message: Mapping[str, Any]) -> dict[str, Any]:
        role = "system" if message["role"] == "developer" else message["role"]
        parts = [self._part(part) for part in _parts(message)]
        if self.tokenizer is self._processor:
            return {"role": role, "content": "\n".join(part["text"] for part in parts)}
        return {"role": role, "content": parts}

    def _part(self, part: Mapping[str, Any]) -> dict[str, str]:
        if part["type"] == "text":
            return {"type": "text", "text": self._literal(part["text"])}
        if part["type"] == "image_url" and self.tokenizer is not self._processor:
            return {"type": "image"}
        if text := readable({"content": [part]}):  # a document, a search result or a text file
            return {"type": "text", "text": self._literal(text)}
        kind = "images. Use a vision-language model" if part["type"] == "image_url" else None
        raise InputError(f"this local model cannot read {kind or part['type'] + ' parts'}.")

    def _literal(self, text: str) -> str:
        """Break `<image>`, `<|im_end|>` and their like, invisibly, so that they stay text."""
        text = text.encode(errors="replace").decode()  # tokenizers reject lone surrogates
        return self._marker.sub(lambda found: found[0][0] + _ZERO_WIDTH_SPACE + found[0][1:], text)


def template_options(params: Mapping[str, Any], may_think: bool) -> dict[str, Any]:
    """The request's `chat_template_kwargs`, as vLLM and llama.cpp take them."""
    given = params.get("chat_template_kwargs", {})
    if not isinstance(given, Mapping):
        raise InputError('chat_template_kwargs must be a mapping: {"enable_thinking": false}')
    for name in given.keys() & _OUR_OPTIONS:
        raise InputError(f"chat_template_kwargs cannot set {name}.")
    return dict(given) if may_think else {**given, "enable_thinking": False}


def open_thinking(prompt: str) -> str:
    """Return `<think>` if the prompt ends by opening a thinking block, or else ""."""
    return "<think>" if _OPEN_THINKING.search(prompt[-40:]) else ""


def common_length(*sequences: Sequence[int]) -> int:
    """How many leading tokens are the same in all."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def _parts(message: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    content = message.get("content") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
