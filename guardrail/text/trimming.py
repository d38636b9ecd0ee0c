"""Cut parts out of a text, along with any parts that make no sense without them.

An outline says what depends on what: a section on its heading, a list on its lead-in, and so on.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise
from typing import TypeAlias

from guardrail.text import markdown
from guardrail.text.language import Language
from guardrail.text.markdown import Block
from guardrail.text.parts import Part, Role
from guardrail.text.reading import Reading
from guardrail.text.reasoning import reasoning_spans, without_reasoning
from guardrail.text.words import words

_BOLD = re.compile(r"(\*\*|__)[^*_]*[^*_.!?]\1:?")
_BELOW_HEADINGS = 7
_DEEPEST = 20
_JSON = re.compile(r'\s*(?:\[\s*)*\{\s*"|\s*\[\s*"')

Span: TypeAlias = tuple[int, int]


class CannotTrim(Exception):
    """The text cannot be trimmed. The message says why, and quotes none of the text."""


@dataclass(frozen=True)
class Trimmed:
    text: str = field(repr=False)
    removed: tuple[Span, ...]
    """The [start, end) offsets of each part that is gone, in order."""
    replaced: tuple[Span, ...] = ()
    """Those of them in whose place there is new text."""


def trim(reading: Reading, doubtful: Collection[Span]) -> Trimmed:
    """The text without any thinking, the parts that these spans touch, and what needs them."""
    if _JSON.match(without_reasoning(reading.text)) or not all(p.block for p in reading.parts):
        raise CannotTrim("the draft is JSON or a tool call")
    if reading.is_worked:
        raise CannotTrim("a worked answer needs its result and every step")
    nodes = outline(reading)
    cut = with_dependants(reading, nodes, _touched(reading, doubtful))
    gone = [part for part in reading.parts if part.start in cut]
    if not gone:
        raise CannotTrim("the doubt lies in none of the draft's parts")
    if any(part.field or part.is_code for part in gone):
        raise CannotTrim("the cut would fall in code or JSON")
    body = (part for node in nodes if not node.level for part in node.parts)
    if not any(part.role is Role.STATEMENT and part.start not in cut for part in body):
        raise CannotTrim("nothing of substance would remain")
    return Trimmed(_written(reading, nodes, cut), tuple((part.start, part.end) for part in gone))


@dataclass(eq=False, repr=False)
class Node:
    """A node of the outline: a block, its parts, and the blocks that depend on it."""

    block: Block
    parts: list[Part]
    indent: int
    level: int | None
    """Its heading level, if it is a heading or a bold line that serves as one."""
    follows_on: bool
    """No blank line stands before it."""
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)

    @property
    def is_item(self) -> bool:
        return self.block.kind == "prose" and bool(self.block.marker)

    @property
    def is_numbered(self) -> bool:
        return self.is_item and self.block.marker[0].isdigit()

    @property
    def leads_in(self) -> bool:
        return self.block.kind == "prose" and self.parts[-1].text.endswith((":", "："))

    def lineage(self) -> Iterator["Node"]:
        """Itself, its parent, and so on upwards."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent


def outline(reading: Reading) -> list[Node]:
    """A node for each block, in order."""
    nodes: list[Node] = []
    for block, parts in groupby(reading.parts, lambda part: part.block):
        if block is None:
            continue
        before = nodes[-1] if nodes else None
        line = reading.text[block.outer_start : block.outer_end]
        follows_on = before is not None and before.block.outer_end == block.outer_start
        indent = len(line) - len(line.lstrip())
        node = Node(block, list(parts), indent, _level(block, line), follows_on)
        above = list(before.lineage())[-_DEEPEST:] if before else []
        node.parent = next((each for each in above if _holds(each, node)), None)
        if node.parent:
            node.parent.children.append(node)
        nodes.append(node)
    return nodes


def _level(block: Block, line: str) -> int | None:
    if block.kind == "heading":
        return block.depth
    is_bold = block.kind == "prose" and not block.depth and _BOLD.fullmatch(line.strip())
    return _BELOW_HEADINGS if is_bold else None


def _holds(above: Node, node: Node) -> bool:
    if node.level:
        return above.level is not None and above.level < node.level
    if above.level:
        return True
    if above.block.kind == "header":
        return node.block.kind == "row"
    if above.is_item and node.indent > above.indent:
        return True
    if not above.leads_in or (above.is_item and node.is_item and _alike(above, node)):
        return False
    if not above.children:
        return True
    first = above.children[0]
    if first.is_item:
        return node.is_item and _alike(first, node)
    return node.follows_on and node.block.kind == first.block.kind and not node.leads_in


def _alike(one: Node, other: Node) -> bool:
    """Whether an item goes on with another's list, or with a list further out."""
    return one.is_numbered == other.is_numbered or other.indent < one.indent


def _touched(reading: Reading, spans: Collection[Span]) -> set[int]:
    """Return the start offsets of the parts that the spans overlap, and of any repeats of them."""
    marks = bytearray(len(reading.text))
    for start, end in spans:
        marks[start:end] = b"\1" * len(marks[start:end])
    said = {part.text for part in reading.parts if any(marks[part.start : part.end])}
    return {part.start for part in reading.parts if part.text in said}


def with_dependants(reading: Reading, nodes: Sequence[Node], doubtful: set[int]) -> set[int]:
    """Find the starts of the doubtful parts, and of every part that cannot stand without them."""
    cut, count = set(doubtful), 0
    while len(cut) > count:
        count = len(cut)
        for node in nodes:
            cut.update(_joined(reading.text, node, cut))
            if node.parent and _takes_children(node.parent, cut):
                cut.update(part.start for part in node.parts)
        cut.update(_leaning(nodes, cut, reading.language))
        cut.update(_groundless(reading, cut))
        for node in reversed(nodes):
            cut.update(_orphaned(node, cut))
    return cut


def _is_gone(node: Node, cut: set[int]) -> bool:
    return all(part.start in cut for part in node.parts)


def _is_all_gone(node: Node, cut: set[int]) -> bool:
    return _is_gone(node, cut) and all(_is_all_gone(child, cut) for child in node.children)


def _joined(text: str, node: Node, cut: set[int]) -> Iterator[int]:
    """Yield the parts that share a link, inline code, bracket or quotation with a cut part."""
    if len(node.parts) > 1 and any(part.start in cut for part in node.parts):
        for start, end in markdown.enclosures(text, node.block):
            inside = [part.start for part in node.parts if part.start < end and start < part.end]
            if not cut.isdisjoint(inside):
                yield from inside


def _takes_children(node: Node, cut: set[int]) -> bool:
    """Whether a node's children are cut with it, as a list is with "These are not covered:"."""
    if node.leads_in:
        return node.parts[-1].start in cut
    return not node.is_numbered and _is_gone(node, cut)


def _orphaned(node: Node, cut: set[int]) -> list[int]:
    """Return the parts of a heading, lead-in or header whose content has all been cut."""
    lost = [_is_all_gone(child, cut) for child in node.children]
    stating = (
        child
        for child, is_lost in zip(node.children, lost, strict=True)
        if not is_lost and (child.children or any(p.role is not Role.NO_CLAIM for p in child.parts))
    )
    if not any(lost) or any(stating):
        return []
    if node.level or node.block.kind == "header":
        return [part.start for part in node.parts]
    return [node.parts[-1].start] if node.leads_in or node.parts[-1].role is Role.FRAME else []


def _leaning(nodes: Sequence[Node], cut: set[int], language: Language) -> Iterator[int]:
    """Yield the sentences that follow from a cut one, or open with a pronoun that refers to it."""
    subject_is_cut = follows_cut = False
    for node in nodes:
        if node.is_item or node.level or node.block.kind != "prose":
            subject_is_cut = follows_cut = False
        for part in node.parts:
            is_pronoun = _opens_with(part, language.pronouns)
            leans = subject_is_cut if is_pronoun else follows_cut and _follows(part, language)
            follows_cut = part.start in cut or (leans and part.role is not Role.NO_CLAIM)
            if follows_cut:
                yield part.start
            if not is_pronoun:  # a run of pronouns all point at what came before the run
                subject_is_cut = follows_cut


def _follows(part: Part, language: Language) -> bool:
    opening = f"{' '.join(words(part.text[:60]))} "
    return opening.startswith(_consequences(language))


@cache
def _consequences(language: Language) -> tuple[str, ...]:
    return tuple(f"{' '.join(words(phrase))} " for phrase in language.consequences)


def _groundless(reading: Reading, cut: set[int]) -> Iterator[int]:
    """Yield each bare "Yes." or "No, it isn't." whose following statement was cut."""
    language = reading.language
    verdicts = language.yes | language.no
    bare = verdicts | language.grammar | language.negations
    stated = [part for part in reading.parts if part.role is not Role.FRAME]
    for grounds, part in pairwise(reversed(stated)):
        if grounds.start in cut and _opens_with(part, verdicts):
            rest = words(part.text)
            if all(word in bare or "'" in word for word in rest):
                yield part.start


def _opens_with(part: Part, openers: Collection[str]) -> bool:
    first = next(iter(words(part.text[:60])), "")
    return first in openers or first.partition("'")[0] in openers


def _steps(nodes: Sequence[Node], cut: set[int], language: Language) -> set[Node]:
    """Return the blocks where a cut leaves a marker: the steps of a procedure that partly stays."""
    steps: set[Node] = set()
    for parent in {node.parent for node in nodes}:
        siblings = parent.children if parent else [node for node in nodes if not node.parent]
        is_announced = parent is not None and not set(words(parent.parts[-1].text)).isdisjoint(
            language.procedures
        )
        for (is_item, is_numbered), group in groupby(
            siblings, lambda n: (n.is_item, n.is_numbered)
        ):
            run = list(group)
            in_order = [n for n in run if _is_in_sequence(n, language)]
            if not all(_is_all_gone(node, cut) for node in run):
                steps.update(
                    run if is_numbered or (is_item and (is_announced or in_order)) else in_order
                )
    for node in nodes:  # what a step holds is marked too, unless the step's own mark covers it
        if node.parent in steps and not _is_all_gone(node.parent, cut):
            steps.add(node)
    return {node for node in steps if node.block.kind in ("prose", "heading")}


def _is_in_sequence(node: Node, language: Language) -> bool:
    is_numbered_heading = node.level is not None and bool(re.match(r"\d+[.)]", node.parts[0].text))
    return is_numbered_heading or any(_opens_with(p, language.sequence) for p in node.parts)


def _written(reading: Reading, nodes: Sequence[Node], cut: set[int]) -> str:
    text, steps = reading.text, _steps(nodes, cut, reading.language)
    characters = list(text)

    def put(start: int, end: int, mark: str = "") -> None:
        characters[start:end] = [mark, *[""] * (end - start - 1)][: end - start]

    kept = [node for node in nodes if node in steps or not _is_gone(node, cut)]
    for node in kept:
        mark = reading.language.omission[-1] if node in steps else ""
        for start, end in _cuts(node, cut, with_space=not mark):
            put(start, end, mark)
        for opening, closing in markdown.emphases(text, node.block):
            if any(characters[at] != text[at] for at in (opening[0], closing[1] - 1)):
                for at in (*range(*opening), *range(*closing)):
                    characters[at] = characters[at].removeprefix(text[at])
    for start, end in (*_dropped_lines(text, nodes, set(kept)), *reasoning_spans(text)):
        put(start, end)
    return "".join(characters).strip()


def _cuts(node: Node, cut: set[int], with_space: bool) -> Iterator[Span]:
    """Each run of cut sentences in a block, with the space on one side of it if need be."""
    runs = [list(run) for _, run in groupby(node.parts, lambda part: part.start in cut)]
    for at, run in enumerate(runs):
        if run[0].start not in cut:
            continue
        if not with_space:
            yield run[0].start, run[-1].end
        elif at + 1 < len(runs):
            yield run[0].start, runs[at + 1][0].start
        else:
            yield runs[at - 1][-1].end, run[-1].end


def _dropped_lines(text: str, nodes: Sequence[Node], kept: set[Node]) -> Iterator[Span]:
    """Each run of dropped blocks. Of the gaps before and after it the wider stays."""
    runs = [list(run) for _, run in groupby(nodes, kept.__contains__)]
    for at, run in enumerate(runs):
        if run[0] in kept:
            continue
        start, end = run[0].block.outer_start, run[-1].block.outer_end
        before = runs[at - 1][-1].block.outer_end if at else 0
        after = runs[at + 1][0].block.outer_start if at + 1 < len(runs) else len(text)
        if at in (0, len(runs) - 1):
            yield before, after
        else:
            yield (start, after) if start - before >= after - end else (before, end)
