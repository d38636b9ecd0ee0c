"""Cut markdown into blocks with offsets. Every line that holds a letter or digit is in one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from markdown_it import MarkdownIt

# Models indent prose and write stray tags, so only fences make code, and nothing is HTML.
_PARSER = (
    MarkdownIt("commonmark")
    .enable("table")
    .disable(["inline", "code", "html_block", "lheading", "reference"])
)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")
_LANGUAGE_TAG = re.compile(r"(?:[A-Za-z][A-Za-z\d+#_-]{0,19})?")
_LINK = re.compile(r"!?\[([^\[\]]*)\]\(([^()\s]*)\)")
_EMPHASIS = re.compile(
    r"\*\*+|`+|(?<!\w)__|__(?!\w)|(?<![\w)])\*(?=[^\W\d])|(?<=[^\W\d])\*(?![\w(])"
)
_EMPHASISED = re.compile(
    r"(?=(?<![\w*_~])(\*{1,3}+|_{1,3}+|~~)(?=\S)(?s:.{1,2000}?)(?<=[^\s*_~])(\1)(?![\w*_~]))"
)
_ENCLOSED = re.compile(r'`[^`]+`|\[[^\[\]]*\](?:\([^()]*\))?|\([^()]*\)|"[^"]*"|“[^“”]*”')


@dataclass(frozen=True, slots=True)
class Block:
    """A line of prose (or several, if a sentence runs on), a heading, a table row, or a fence."""

    kind: Literal["prose", "heading", "header", "row", "code"]
    start: int
    end: int
    """The offsets of its content, without its bullet, numeral, hashes, fence or language tag."""
    outer_start: int
    outer_end: int
    """The offsets of its whole lines."""
    depth: int = 0
    """How many lists it is in; for a heading, its level."""
    marker: str = ""
    """The bullet or numeral, if it opens a list item; for code, the name of its language."""


def blocks(text: str, offset: int = 0) -> list[Block]:
    """The blocks of a text in order, with `offset` added to every position."""
    lines = [line.span() for line in _LINE.finditer(text)]
    known = dict(_parsed(text, lines))
    found: list[Block] = []
    covered = 0
    for number, (start, end) in enumerate(lines):
        block = known.get(number) or _within("prose", text, start, end, text[start:end])
        if start < covered or not (block.kind == "code" or _says_something(text, block)):
            continue
        covered = block.outer_end
        if found and _runs_on(text, found[-1], block):
            found[-1] = replace(found[-1], end=block.end, outer_end=block.outer_end)
        else:
            found.append(block)
    return [_shifted(block, offset) for block in found] if offset else found


def plain(text: str) -> str:
    """A sentence without its emphasis and backticks, and with each link spelt out."""
    return _EMPHASIS.sub("", _LINK.sub(r"\1 \2", text)) if re.search("[*`_[]", text) else text


def emphases(text: str, block: Block) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """The offsets of the marks that open and close each emphasis in a block of prose."""
    found = _EMPHASISED.finditer(text, block.start, block.end) if block.kind == "prose" else ()
    return [(each.span(1), each.span(2)) for each in found]


def enclosures(text: str, block: Block) -> list[tuple[int, int]]:
    """The offsets of each piece of inline code, link, bracket and quotation in a block."""
    return [each.span() for each in _ENCLOSED.finditer(text, block.start, block.end)]


def _parsed(text: str, lines: list[tuple[int, int]]) -> Iterator[tuple[int, Block]]:
    """What the parser knows of each line, by the line's number."""
    tokens = _PARSER.parse(text)
    numerals = {
        int(token.info) for token in tokens if token.type == "list_item_open" and token.info
    }
    depth, marker, has_header = 0, "", False
    for index, token in enumerate(tokens):
        first, last = token.map or (0, 0)
        if token.type.endswith(("list_open", "list_close")):
            depth += token.nesting
        elif token.type == "list_item_open":
            # "1912. It sank in April" is an answer, not the 1912th step.
            is_step = not token.info or numerals & {int(token.info) - 1, int(token.info) + 1}
            marker = token.info + token.markup if is_step or token.info == "1" else "?"
        elif token.type in ("thead_open", "thead_close"):
            has_header = token.nesting > 0
        elif token.type == "tr_open":
            start, end = lines[first]
            yield (
                first,
                _within("header" if has_header else "row", text, start, end, text[start:end]),
            )
        elif token.type == "fence":
            count = len(token.content.removesuffix("\n").split("\n")) if token.content else 0
            start, end = lines[first][1], lines[min(first + count, last - 1)][1]
            if not _LANGUAGE_TAG.fullmatch(token.info.strip()):  # so it is content, to be checked
                start = text.index(token.markup, lines[first][0]) + len(token.markup)
            outer = lines[first][0], lines[last - 1][1]
            yield first, Block("code", start, end, *outer, depth, token.info.strip())
        elif token.type == "inline" and (opener := tokens[index - 1]).tag not in ("td", "th"):
            for number, content in enumerate(token.content.split("\n"), first):
                start, end = lines[number]
                if opener.type == "heading_open":
                    block = replace(
                        _within("heading", text, start, end, content), depth=int(opener.tag[1])
                    )
                elif marker == "?":
                    block = _within("prose", text, start, end, text[start:end])
                else:
                    block = replace(
                        _within("prose", text, start, end, content), depth=depth, marker=marker
                    )
                marker = ""
                yield number, block


def _within(
    kind: Literal["prose", "heading", "header", "row"],
    text: str,
    start: int,
    end: int,
    content: str,
) -> Block:
    """Make the block for a line's parsed content, or for the whole line if parsing altered it."""
    line = text[start:end]
    content = content.strip() if content.strip() in line else line.strip()
    at = start + line.rfind(content)
    return Block(kind, at, at + len(content), start, end)


def _says_something(text: str, block: Block) -> bool:
    """Whether a block has content, unlike a rule, a table's separator or an empty quotation."""
    return bool(text[block.start : block.end].strip("-=_*|:> \t"))


def _runs_on(text: str, before: Block, block: Block) -> bool:
    return (
        before.kind == block.kind == "prose"
        and before.outer_end == block.outer_start
        and not block.marker
        and text[block.start].islower()
        and text[before.end - 1] not in ".!?:"
    )


def _shifted(block: Block, by: int) -> Block:
    return replace(
        block,
        start=block.start + by,
        end=block.end + by,
        outer_start=block.outer_start + by,
        outer_end=block.outer_end + by,
    )
