"""Cut parts out of a text, or put other words in their place, and leave well-formed text.

A cut takes along the parts that make no sense without it. `outline.py` says which those are.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from math import inf
from typing import TypeAlias

from guardrail.text import markdown
from guardrail.text.language import Language
from guardrail.text.markdown import Block
from guardrail.text.outline import Node, is_all_gone, is_gone, opens_with, outline, with_dependants
from guardrail.text.parts import Field, Part, Role
from guardrail.text.reading import Reading
from guardrail.text.reasoning import reasoning_spans, without_reasoning
from guardrail.text.words import words

_JSON = re.compile(r'\s*(?:\[\s*)*\{\s*"|\s*\[\s*"')
_MARKERS = re.compile(r"^(?:(?:[-*+•>]|#+|\d+[.)]) +)+")
_LONGEST_ADDITION = 400  # characters by which a replacement may be longer than twice its part

Span: TypeAlias = tuple[int, int]


class CannotTrim(Exception):
    """The text cannot be trimmed. The message says why, and quotes none of the text."""


@dataclass(frozen=True)
class Trimmed:
    """A text after some of its parts were cut or replaced."""

    text: str = field(repr=False)
    removed: tuple[Span, ...]
    """The [start, end) offsets of each part that is gone, in order."""
    replaced: tuple[Span, ...] = ()
    """Those of them in whose place there is new text."""
    moved: Mapping[Span, Span] = field(default_factory=dict, compare=False, repr=False)
    """Where each part that stays, or its replacement, is in `text`."""

    def then(self, later: "Trimmed") -> "Trimmed":
        """Add a later cut of `text`, with offsets that still count in the first text."""

        def is_cut(at: int) -> bool:
            return any(start <= at < end for start, end in later.removed)

        gone = {
            old for old, (start, end) in self.moved.items() if is_cut(start) and is_cut(end - 1)
        }
        replaced = tuple(span for span in self.replaced if span not in gone)
        return Trimmed(later.text, tuple(sorted({*self.removed, *gone})), replaced)


def trim(
    reading: Reading, doubtful: Collection[Span], replacements: Mapping[int, str] | None = None
) -> Trimmed:
    """The text without any thinking, the parts that these spans touch, and what needs them.

    A part is replaced, and not cut, if `replacements` has usable words for its start.
    """
    new = {
        part.start: written
        for part in reading.parts
        if (written := _fitted(part, reading.text, (replacements or {}).get(part.start, "")))
    }
    doubtful = [span for span in doubtful if span[0] not in new]
    nodes = outline(reading)
    cut = with_dependants(reading, nodes, _touched(reading, doubtful) - new.keys())
    if cut or not new:
        _check_cut(reading, nodes, cut)
    new = {start: written for start, written in new.items() if start not in cut}
    characters = _without(reading, nodes, cut)
    for part in reading.parts:
        if part.start in new:
            _put(characters, part.start, part.end, new[part.start])
    text = "".join(characters)
    if new and reasoning_spans(text):  # a check would skip that, and yet it would be served
        raise CannotTrim("a replacement has the tags of a model's thinking")
    offsets = list(accumulate(map(len, characters), initial=len(text.lstrip()) - len(text)))
    spans = [(part.start, part.end) for part in reading.parts]
    return Trimmed(
        text.strip(),
        tuple(span for span in spans if span[0] in cut or span[0] in new),
        tuple(span for span in spans if span[0] in new),
        {(start, end): (offsets[start], offsets[end]) for start, end in spans if start not in cut},
    )


def _check_cut(reading: Reading, nodes: Sequence[Node], cut: set[int]) -> None:
    if _JSON.match(without_reasoning(reading.text)) or not all(p.block for p in reading.parts):
        raise CannotTrim("the draft is JSON or a tool call")
    if reading.is_worked:
        raise CannotTrim("a worked answer needs its result and every step")
    if not cut:
        raise CannotTrim("the doubt lies in none of the draft's parts")
    if any(part.field or part.is_code for part in reading.parts if part.start in cut):
        raise CannotTrim("the cut would fall in code or JSON")
    body = (part for node in nodes if not node.level for part in node.parts)
    if not any(part.role is Role.STATEMENT and part.start not in cut for part in body):
        raise CannotTrim("nothing of substance would remain")


def _touched(reading: Reading, spans: Collection[Span]) -> set[int]:
    """Return the start offsets of the parts that the spans overlap, and of any repeats of them."""
    marks = bytearray(len(reading.text))
    for start, end in spans:
        marks[start:end] = b"\1" * len(marks[start:end])
    said = {part.text for part in reading.parts if any(marks[part.start : part.end])}
    return {part.start for part in reading.parts if part.text in said}


def _fitted(part: Part, text: str, replacement: str) -> str:
    """Make a judge's replacement fit the part's place. It is empty if it is of no use.

    The judge saw the part on one line, with its bullet, fence or key, and may answer likewise.
    """
    old, new = text[part.start : part.end], replacement.strip()
    if not new or len(new) > 2 * len(old) + _LONGEST_ADDITION:
        return ""
    if part.field:
        new = _fitted_field(part.field, old, new)
    elif part.block:
        new = _fitted_markup(part, part.block, text, new)
    return "" if new.split() == old.split() else new


def _fitted_markup(part: Part, block: Block, text: str, new: str) -> str:
    """Keep the bullet, fence, emphasis and cells that the part has in the draft."""
    old = text[part.start : part.end]
    if "\n" in old and "\n" not in new:
        if "\\n" in old:
            return ""  # its own escapes cannot be told from its line breaks
        new = new.replace("\\n", "\n")
    opening = text[block.outer_start : block.start].lstrip()
    if part.is_code:
        new = new.removeprefix(opening).removesuffix(text[part.end : block.outer_end].strip())
        return new.rstrip() + old[len(old.rstrip()) :]
    new = _MARKERS.sub("", new) if opening else new
    if old.count("**") % 2 and new.count("**") % 2 == 0:  # the emphasis goes on in another part
        plain = new.replace("**", "")
        new = f"{plain}**" if old.rstrip(".!?").endswith("**") else f"**{plain}"
    has_its_cells = block.kind not in ("header", "row") or new.count("|") == old.count("|")
    return new if has_its_cells and new.count("**") % 2 == old.count("**") % 2 else ""


def _fitted_field(leaf: Field, old: str, new: str) -> str:
    """Write a JSON field with its new value, which keeps its type unless it is null."""
    key = old[: json.JSONDecoder().raw_decode(old)[1]] if isinstance(leaf.path[-1], str) else ""
    for name in filter(None, (leaf.label, key, key.strip('"'))):
        new = new.removeprefix(f"{name}:").strip()
    try:
        value = json.loads(new, parse_constant=str)
    except (ValueError, RecursionError):
        value = new.replace("\\n", "\n") if "\n" in leaf.text else new
    if isinstance(leaf.value, str) and not isinstance(value, str | None):
        value = new
    kinds = {float if type(each) is int else type(each) for each in (leaf.value, value)}
    if value in (leaf.value, inf, -inf) or len(kinds - {type(None)}) > 1:
        return ""
    return f"{key}: " * bool(key) + json.dumps(value, ensure_ascii=False)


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
            if not all(is_all_gone(node, cut) for node in run):
                steps.update(
                    run if is_numbered or (is_item and (is_announced or in_order)) else in_order
                )
    for node in nodes:  # what a step holds is marked too, unless the step's own mark covers it
        if node.parent in steps and not is_all_gone(node.parent, cut):
            steps.add(node)
    return {node for node in steps if node.block.kind in ("prose", "heading")}


def _is_in_sequence(node: Node, language: Language) -> bool:
    is_numbered_heading = node.level is not None and bool(re.match(r"\d+[.)]", node.parts[0].text))
    return is_numbered_heading or any(opens_with(p, language.sequence) for p in node.parts)


def _without(reading: Reading, nodes: Sequence[Node], cut: set[int]) -> list[str]:
    """Return what stands for each character after the cut: itself, a mark or nothing."""
    text, steps = reading.text, _steps(nodes, cut, reading.language)
    characters = list(text)
    kept = [node for node in nodes if node in steps or not is_gone(node, cut)]
    for node in kept:
        mark = reading.language.omission[-1] if node in steps else ""
        for start, end in _cuts(node, cut, with_space=not mark):
            _put(characters, start, end, mark)
        for opening, closing in markdown.emphases(text, node.block):
            if any(characters[at] != text[at] for at in (opening[0], closing[1] - 1)):
                for at in (*range(*opening), *range(*closing)):
                    characters[at] = characters[at].removeprefix(text[at])
    for start, end in (*_dropped_lines(text, nodes, set(kept)), *reasoning_spans(text)):
        _put(characters, start, end, "")
    return characters


def _put(characters: list[str], start: int, end: int, new: str) -> None:
    characters[start:end] = [new, *[""] * (end - start - 1)][: end - start]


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
