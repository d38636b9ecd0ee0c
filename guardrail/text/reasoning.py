"""Find the thinking that a reasoning model writes into its text."""

import re

_NAMES = "think|thinking|thought|reasoning"
_OPENING = re.compile(rf"\s*(?:<({_NAMES})>|\[(THINK)\])", re.IGNORECASE)
_LATER_OPENING = re.compile(r"(?<!`)(?:<(think)>|\[(THINK)\])")
_CLOSING = re.compile(r"(?<!`)(?:</think>|\[/THINK\])\s*")


def reasoning_spans(text: str) -> list[tuple[int, int]]:
    """The [start, end) offsets of each stretch of thinking, with its tags and the space after it.

    One that the token cap cut off runs to the end. Where the chat template wrote the opening tag,
    the text has only the closing one. A tag in backticks is being talked about.
    """
    if "<" not in text and "[" not in text:
        return []
    spans: list[tuple[int, int]] = []
    opening = _OPENING.match(text) or _LATER_OPENING.search(text)
    if (closing := _CLOSING.search(text)) and not (opening and opening.start() < closing.start()):
        spans.append((0, closing.end()))
        opening = _LATER_OPENING.search(text, closing.end())
    while opening:
        tag = f"</{opening[1]}>" if opening[1] else f"[/{opening[2]}]"
        closing = re.compile(rf"{re.escape(tag)}\s*", re.IGNORECASE).search(text, opening.end())
        spans.append((opening.start(), closing.end() if closing else len(text)))
        opening = _LATER_OPENING.search(text, spans[-1][1])
    return spans


def without_reasoning(text: str) -> str:
    edges = [0, *(edge for span in reasoning_spans(text) for edge in span), len(text)]
    return "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
