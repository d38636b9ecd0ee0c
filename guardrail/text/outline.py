"""What belongs to what in a text: a section to its heading, a list to its lead-in, and so on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from guardrail.text.markdown import Block
from guardrail.text.parts import Part
from guardrail.text.reading import Reading

_BOLD = re.compile(r"(\*\*|__)[^*_]*[^*_.!?]\1:?")
_BELOW_HEADINGS = 7
_DEEPEST = 20


@dataclass(eq=False, repr=False)
class Node:
    """A block, its parts, and the blocks that hang on it."""

    block: Block
    parts: list[Part]
    indent: int
    level: int | None
    """If it is a heading, or a bold line that serves as one."""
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
