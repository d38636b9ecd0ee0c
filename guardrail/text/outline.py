"""What depends on what in an answer: a section on its heading, a list on its lead-in, and so on.

It also guesses which parts give the direct answer, for the checkers that cannot tell.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise

from spellchecker import SpellChecker

from guardrail.text import markdown
from guardrail.text.language import Language
from guardrail.text.markdown import Block
from guardrail.text.parts import Part, Role
from guardrail.text.question import asks
from guardrail.text.reading import Reading
from guardrail.text.terms import CONTENT, terms
from guardrail.text.values import BARE, CODE, LINK
from guardrail.text.words import words

_BOLD = re.compile(r"(\*\*|__)[^*_]*[^*_.!?]\1:?")
_BELOW_HEADINGS = 7
_DEEPEST = 20
_CLAUSE = re.compile(r"[^.,;!?。，！？\n—]+[?？]?")
_SHORT_LAST_WORD = re.compile(r"(?:(?<![\w'’/@.,:-])([^\W\d_]{1,6})|(?<![\w.,:])(\d{1,3}))\.\Z")
_DOTTED = re.compile(r"\b\w\.\w\.\Z")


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


def with_dependants(reading: Reading, nodes: Sequence[Node], doubtful: set[int]) -> set[int]:
    """Find the starts of the doubtful parts, and of every part that cannot stand without them."""
    cut, count = set(doubtful), 0
    while len(cut) > count:
        count = len(cut)
        for node in nodes:
            cut.update(_joined(reading.text, node, cut))
            cut.update(_halves(reading, node, cut))
            if node.parent and _takes_children(node.parent, cut):
                cut.update(part.start for part in node.parts)
        cut.update(_leaning(nodes, cut, reading.language))
        cut.update(_groundless(reading, cut))
        for node in reversed(nodes):
            cut.update(_orphaned(node, cut))
    return cut


def is_gone(node: Node, cut: set[int]) -> bool:
    return all(part.start in cut for part in node.parts)


def is_all_gone(node: Node, cut: set[int]) -> bool:
    return is_gone(node, cut) and all(is_all_gone(child, cut) for child in node.children)


def _joined(text: str, node: Node, cut: set[int]) -> Iterator[int]:
    """Yield the parts that share a link, inline code, bracket or quotation with a cut part."""
    if len(node.parts) > 1 and any(part.start in cut for part in node.parts):
        for start, end in markdown.enclosures(text, node.block):
            inside = [part.start for part in node.parts if part.start < end and start < part.end]
            if not cut.isdisjoint(inside):
                yield from inside


def _halves(reading: Reading, node: Node, cut: set[int]) -> Iterator[int]:
    """Yield the other half of a cut sentence, if the splitter may have taken it for two."""
    for before, after in pairwise(node.parts):
        if (before.start in cut) != (after.start in cut) and _may_go_on(before, reading):
            yield from (before.start, after.start)
        elif before.start in cut and _DOTTED.search(before.text):  # "p.m." often does end one
            yield after.start


def _may_go_on(part: Part, reading: Reading) -> bool:
    """Whether its full stop may mark an ordinal, or an abbreviation: a word in no dictionary."""
    if not (last := _SHORT_LAST_WORD.search(part.text)):
        return False
    word, language = last[1] or last[2], reading.language
    if word.isdigit():
        return language.ordinal_stop
    if not word.islower() or language.code not in SpellChecker.languages():
        return False
    stands_alone = re.search(rf"\b{word}[^\w.]", reading.text)
    return not (stands_alone or word in language.units or word in _dictionary(language.code))


@cache
def _dictionary(code: str) -> SpellChecker:
    return SpellChecker(code)


def _takes_children(node: Node, cut: set[int]) -> bool:
    """Whether a node's children are cut with it, as a list is with "These are not covered:"."""
    if node.leads_in:
        return node.parts[-1].start in cut
    return not node.is_numbered and is_gone(node, cut)


def _orphaned(node: Node, cut: set[int]) -> list[int]:
    """Return the parts of a heading, lead-in or header whose content has all been cut."""
    lost = [is_all_gone(child, cut) for child in node.children]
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
            is_pronoun = opens_with(part, language.pronouns)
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
        if grounds.start in cut and opens_with(part, verdicts):
            rest = words(part.text)
            if all(word in bare or "'" in word for word in rest):
                yield part.start


def opens_with(part: Part, openers: Collection[str]) -> bool:
    first = next(iter(words(part.text[:60])), "")
    return first in openers or first.partition("'")[0] in openers


def says_yes(reading: Reading) -> bool:
    """Whether the answer agrees to something, so that any later part may be a condition on that."""
    return any(opens_with(part, reading.language.yes) for part in reading.parts)


def is_bare(part: Part) -> bool:
    """Whether it says next to nothing by itself, as "Done!" does."""
    return sum(term.kind in CONTENT for term in part.terms) < 2 and not is_listed(part)


def likely_answer(reading: Reading, asked: str) -> set[int]:
    """Guess the starts of the parts that the answer cannot do without. `asked` is the user's text.

    Those are its first statement, unless that is one item of a list, and the first one that takes
    up the question; with what follows a bare "Done!", or goes on with a "but" or a "this". After a
    "yes" they are all statements. Only a model can tell urgent advice, so they are all as well if
    the user describes a situation; and all but measures and dates, if users ask about themselves.
    """
    language = reading.language
    stated = [part for part in reading.parts if part.role is Role.STATEMENT]
    told = (clause for clause in _CLAUSE.findall(asked) if not asks(clause.strip()))
    if says_yes(reading) or any(len(words(clause)) > 2 for clause in told):
        return {part.start for part in stated}
    topic = {term.stem for term in terms(asked, language) if term.kind in CONTENT}
    on_topic = [part for part in stated if any(term.stem in topic for term in part.terms)]
    found = {part.start for part in (*stated[:1], *on_topic[:1]) if not is_listed(part)}
    for before, part in pairwise(stated):
        goes_on = opens_with(part, language.turns) or _follows(part, language)
        if before.start in found and (goes_on or (before is stated[0] and is_bare(before))):
            found.add(part.start)
    if _is_personal(asked, language):
        found.update(part.start for part in stated if not _has_measure(part))
    return found


def _is_personal(asked: str, language: Language) -> bool:
    """Whether users speak of themselves. The object of a request, as in "tell me", is not that."""
    return any(
        word.partition("'")[0] in language.personal
        and (before in language.function_words or not asks(before))
        for before, word in pairwise(["", *words(asked)])
    )


def _has_measure(part: Part) -> bool:
    """Whether it has a figure that cannot be a number to call."""
    return any(t.value and t.value.dimension not in (BARE, CODE, LINK) for t in part.terms)


def is_listed(part: Part) -> bool:
    """Whether it is in a list or a table."""
    block = part.block
    return block is not None and (
        block.kind == "row" or (block.kind == "prose" and block.depth > 0)
    )
