"""A model's markdown as HTML, with stretches of it marked by their offsets in the source.

Every tag is one of the parser's own few, and all text is escaped. A link or an image is spelt out
with its address, which a model may have made up, and is never followed or fetched.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby, pairwise
from typing import TypeAlias

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

from guardrail.text.reading import Reading
from guardrail.text.reasoning import reasoning_spans
from guardrail.text.trimming import Span

Wrap: TypeAlias = Callable[[int, Markup, bool], str]
"""The HTML for a piece of a span, given the span's index, the piece, and if it is the first."""
_Run: TypeAlias = tuple[int | None, str]
"""The index of the span that some text lies in, if any, and that text or its HTML."""

# As when splitting into parts, only fences make code. Syntax that would hide text is disabled.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["table", "strikethrough"])
    .disable(["code", "lheading", "reference", "entity", "autolink", "link", "image", "text_join"])
)
_TAGS = {"h1": "h3", "h2": "h3", "h3": "h4", "h5": "h4", "h6": "h4"}
"""A draft's headings rank below the page's."""
_LINK = re.compile(r"!?\[([^\[\]]*)\]\(([^()\s]*)\)")
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|$)")


def rendered(reading: Reading, spans: Sequence[Span] = (), caller: Wrap | None = None) -> Markup:
    """Render a draft as HTML. `caller` wraps each of `spans`, which are sorted and disjoint."""
    text = reading.text
    writer = _Writer(text.replace("\0", "\ufffd"), spans, caller)
    is_json = any(part.block is None for part in reading.parts)
    prose_end = max((part.block.outer_end for part in reading.parts if part.block), default=0)
    json_start = prose_end if is_json else len(text)
    edges = pairwise([0, *chain(*reasoning_spans(text)), len(text)])
    html: list[str] = []
    for index, (start, end) in enumerate(edges):
        if index % 2:
            thinking = writer.verbatim(start, end)
            html.append(f"<details><summary>The model's thinking</summary>{thinking}</details>")
        else:
            middle = min(max(start, json_start), end)
            html += (writer.markdown(start, middle), writer.verbatim(middle, end))
    return Markup("".join(html))


class _Writer:
    """Writes HTML. Parser tokens have no offsets, so a cursor finds each in the source."""

    def __init__(self, source: str, spans: Sequence[Span], wrap: Wrap | None) -> None:
        self._source, self._spans, self._wrap = source, spans, wrap
        self._edges = sorted({*chain(*spans)})
        self._cursor = self._end = self._row_end = 0
        self._lines: list[Span] = []
        self._begun: set[int] = set()

    def verbatim(self, start: int, end: int) -> str:
        text = self._source[start:end]
        self._cursor, self._end = start, end
        return f"<pre>{self._marked(self._runs(text.strip()))}</pre>" if text.strip() else ""

    def markdown(self, start: int, end: int) -> str:
        self._cursor, self._end = start, end
        self._lines = [line.span(1) for line in _LINE.finditer(self._source, start, end)]
        tokens = _PARSER.parse(self._source[start:end])
        if any(token.level + 1 >= _PARSER.options["maxNesting"] for token in tokens):
            return self.verbatim(start, end)  # the parser has dropped what lies deeper
        return "".join(map(self._block, tokens))

    def _block(self, token: Token) -> str:
        tag = _TAGS.get(token.tag, token.tag)
        match token.type:
            case "inline":
                return self._marked(self._inline(token.children or ()))
            case "fence":
                self._find(token.markup)
                info = self._marked(self._runs(token.info.strip(), ["small"]))
                lines = token.content.removesuffix("\n").split("\n")
                code = chain(*((*self._runs(line), self._between("\n")) for line in lines))
                return f"{info}<pre>{self._marked(code)}</pre>"
            case "list_item_open":
                self._find(token.info + token.markup)
                return f'<li value="{int(token.info)}">' if token.info else "<li>"
            case "tr_open" if token.map:
                self._cursor, self._row_end = self._lines[token.map[0]]
            case "tr_close":  # the parser drops the cells that its header has no column for
                return f"{self._rest_of_row()}</tr>"
            case "table_open":
                return '<div class="scroll"><table>'
            case "table_close":
                return "</table></div>"
        if token.hidden:
            return ""
        return f"</{tag}>" if token.nesting < 0 else f'<{tag} dir="auto">'

    def _inline(self, tokens: Sequence[Token]) -> Iterator[_Run]:
        styles: list[str] = []
        for token in tokens:
            if token.type.endswith("break"):
                yield self._between("<br>")
            elif token.nesting:
                styles = [*styles, token.tag] if token.nesting > 0 else styles[:-1]
            elif token.type == "code_inline":
                yield from self._runs(token.content, [*styles, "code"])
            else:
                yield from self._with_links(token.content, styles)

    def _with_links(self, text: str, styles: Sequence[str]) -> Iterator[_Run]:
        pieces = _LINK.split(text)
        for before, label, address in zip(*(pieces[n::3] for n in range(3)), strict=False):
            yield from self._runs(before, styles)
            yield from self._runs(label, styles)
            yield from self._runs(f"({address})", [*styles, "small"])
        yield from self._runs(pieces[-1], styles)

    def _rest_of_row(self) -> str:
        rest = self._source[self._cursor : self._row_end].strip("|*_`~ \t")
        return f"<td>{self._marked(self._runs(rest))}</td>" if any(map(str.isalnum, rest)) else ""

    def _find(self, text: str) -> int | None:
        if (start := self._source.find(text, self._cursor, self._end)) < 0:
            return None
        self._cursor = start + len(text)
        return start

    def _runs(self, text: str, styles: Sequence[str] = ()) -> Iterator[_Run]:
        """Split text into runs, matching word by word as the parser alters spaces and escapes."""
        opening = "".join(f"<{tag}>" for tag in styles)
        closing = "".join(f"</{tag}>" for tag in reversed(styles))
        for span, pieces in groupby(self._pieces(text), key=lambda piece: piece[0]):
            yield span, f"{opening}{escape(''.join(p for _, p in pieces))}{closing}"

    def _pieces(self, text: str) -> Iterator[_Run]:
        for word in re.findall(r"\w+|\s+|.", text):
            if word.isspace() or (start := self._find(word)) is None:
                yield self._between(word)
                continue
            end, edges = self._cursor, self._edges
            cuts = edges[bisect_right(edges, start) : bisect_right(edges, end - 1)]
            for left, right in pairwise([start, *cuts, end]):
                yield self._span_at(left), self._source[left:right]

    def _between(self, html: str) -> _Run:
        """Make a run for a separator, which is in a span only if the span continues after it."""
        span = self._span_at(self._cursor - 1)
        return span if span == self._span_at(self._cursor) else None, html

    def _span_at(self, offset: int) -> int | None:
        index = bisect_right(self._spans, offset, key=lambda span: span[0]) - 1
        return index if index >= 0 and offset < self._spans[index][1] else None

    def _marked(self, runs: Iterator[_Run]) -> str:
        html = []
        for span, same in groupby(runs, key=lambda run: run[0]):
            piece = Markup("".join(text for _, text in same))
            if span is None or self._wrap is None:
                html.append(str(piece))
            else:
                html.append(str(self._wrap(span, piece, span not in self._begun)))
                self._begun.add(span)
        return "".join(html)
