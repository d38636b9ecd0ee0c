"""Find the thinking that a reasoning model writes into its text.

A tag in code, in a JSON string or in the middle of a sentence is only mentioned, and is part of the
answer. Where a tag could be either, it is taken for thinking, which is never served.
"""

import re
from collections.abc import Iterator

from guardrail.text.words import HIRAGANA, UNSPACED

_FIRST_TAG = re.compile(r"\s*(<(?:think|thinking|thought|reasoning)>|\[THINK\])", re.IGNORECASE)
_TAG = re.compile(r"</?think>|\[/?THINK\]")
_TOKEN = re.compile(
    r"^[ \t>]*+(?P<fence>```++(?![^\n]*`)|~~~++)(?P<code>.*?\n[ \t>]*+(?P=fence)[`~ \t\r]*+$)?"
    r"|(?<!`)(?P<ticks>`++)[^`\n]++(?P=ticks)"  # inline code
    r'|[{\[,:]\s*+"(?:[^"\\]++|\\.)*+"(?=\s*+[,:}\]])'  # a JSON string
    rf"|(?P<tag>{_TAG.pattern})",
    re.DOTALL | re.MULTILINE,
)
_MID_SENTENCE = re.compile(r"""(?:[\w,:|=] |["'`(“‘«*/])\Z""")
_UNSPACED_LETTER = re.compile(f"[{UNSPACED}{HIRAGANA}]")
_SENTENCE_GOES_ON = re.compile(r""" [a-z(|]|[.,;:!?)"'`”’»]""")
_THOUGHT_BEGINS = re.compile(r"\s*[A-Z]|\s*\n[^\W\d]")
_SPACE = re.compile(r"\s*")


def reasoning_spans(text: str) -> list[tuple[int, int]]:
    """Find the [start, end) offsets of each stretch of thinking, with its tags and trailing space.

    One that the token cap cut off runs to the end. Where the chat template wrote the opening tag,
    the text has only the closing one.
    """
    spans: list[tuple[int, int]] = []
    if first := _FIRST_TAG.match(text):
        spans.append((0, _end_of_thinking(text, first[1], first.end())))
    elif not _TAG.search(text):
        return []
    while True:
        tags = _real_tags(text, spans[-1][1] if spans else 0)
        tag = next((each for each in tags if not (spans and _closes(each))), None)
        if tag is None:
            return spans
        if _closes(tag):
            spans.append((0, _after_space(text, tag.end())))
        else:
            spans.append((tag.start(), _end_of_thinking(text, tag[0], tag.end())))


def without_reasoning(text: str) -> str:
    edges = [0, *(edge for span in reasoning_spans(text) for edge in span), len(text)]
    return "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def with_reasoning_closed(text: str) -> str:
    """Close any thinking that was cut off, so that what is appended is not taken for more of it."""
    start, end = (reasoning_spans(f"{text}\n.") or [(0, 0)])[-1]
    opening = _FIRST_TAG.match(text, start) if end > len(text) + 1 else None
    return f"{text}\n{_closing(opening[1])}" if opening else text


def _real_tags(text: str, start: int) -> Iterator[re.Match[str]]:
    """Yield the tags from an offset on that are not merely mentioned."""
    in_unclosed_code = opening_was_mentioned = False
    for token in _TOKEN.finditer(text, start):
        in_unclosed_code |= bool(token["fence"]) and not token["code"]
        if not token["tag"]:
            continue
        if _closes(token):
            if not _is_mentioned_closing(token, is_paired=opening_was_mentioned):
                yield token
            opening_was_mentioned = False
        elif in_unclosed_code or _is_mentioned_opening(token):
            opening_was_mentioned = True
        else:
            yield token


def _is_mentioned_opening(tag: re.Match[str]) -> bool:
    is_inside = _is_mid_sentence(tag) or _UNSPACED_LETTER.match(_before(tag)[-1:])
    return bool(is_inside) and not _THOUGHT_BEGINS.match(tag.string, tag.end())


def _is_mentioned_closing(tag: re.Match[str], *, is_paired: bool) -> bool:
    """Whether a closing tag is only mentioned. If its opening tag was too, one sign is enough."""
    goes_on = bool(_SENTENCE_GOES_ON.match(tag.string, tag.end()))
    if is_paired:
        return goes_on or _is_mid_sentence(tag) or _before(tag)[-1:].isalpha()
    return goes_on and _is_mid_sentence(tag)


def _end_of_thinking(text: str, opening: str, start: int) -> int:
    closing = re.compile(re.escape(_closing(opening)), re.IGNORECASE).search(text, start)
    if closing is None:
        return len(text)
    if _is_mentioned_closing(closing, is_paired=False):  # the thinking may itself mention the tag
        later = next(_real_tags(text, closing.end()), None)
        closing = later if later and _closes(later) else closing
    return _after_space(text, closing.end())


def _is_mid_sentence(tag: re.Match[str]) -> bool:
    return bool(_MID_SENTENCE.search(_before(tag)))


def _before(tag: re.Match[str]) -> str:
    return tag.string[max(tag.start() - 2, 0) : tag.start()]


def _closes(tag: re.Match[str]) -> bool:
    return tag[0][1] == "/"


def _closing(opening: str) -> str:
    return f"{opening[0]}/{opening[1:]}"


def _after_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
