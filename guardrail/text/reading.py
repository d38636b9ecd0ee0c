"""The one reading of a text into parts, which detectors, actions and the log all share."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, pairwise

from sentencex import get_sentence_boundaries

from guardrail.base.memory import remembered
from guardrail.text import markdown
from guardrail.text.fields import Field, fields
from guardrail.text.language import Language, language_of
from guardrail.text.markdown import Block
from guardrail.text.parts import Part, Role
from guardrail.text.reasoning import reasoning_spans, without_reasoning
from guardrail.text.roles import with_roles
from guardrail.text.terms import terms
from guardrail.text.working import with_final_answer

_JSON_LINE = re.compile(r"^[{\[]", re.MULTILINE)
_JSON_TRIES = 3
_MARKS = (
    r"(?<=[^\s:=])\s?\[\^?\d{1,2}(?:\s?[,–-]\s?\d{1,2})*\](?=\s*(?:[^\w\s]|$|[A-Z]))"
    r"|【[^【】]{1,40}】"
)
_UNPRINTABLE = re.compile(r"[^\S ]|[\ud800-\udfff]")
_TRAILING = re.compile(r"(?<=[.!?])(?:\*\*| ?\[\^?\d[\d, –-]{0,20}\]| ?【[^【】]{1,40}】)++(?= )")


@dataclass(frozen=True, eq=False, repr=False)
class Reading:
    """It has no `repr` of its own, because it may hold a withheld draft."""

    text: str
    language: Language
    parts: tuple[Part, ...]
    """In order. A model's thinking is in none of them."""

    @cached_property
    def statements(self) -> tuple[Part, ...]:
        """The parts that state something which could be wrong."""
        return tuple(part for part in self.parts if part.role is Role.STATEMENT)

    @property
    def is_worked(self) -> bool:
        """Whether its statements are the result of the steps before them."""
        return any(part.role is Role.WORKING for part in self.parts)


def read(text: str, question: str = "", language: Language | None = None) -> Reading:
    """Read an answer to a question, and find out what each of its parts does."""
    language = language or language_of(without_reasoning(text), language_of(question))
    return _read(text, question, language)


@remembered(32)  # one decision asks for each answer's reading in every detector and wave
def _read(text: str, question: str, language: Language) -> Reading:
    parts = with_roles(_split_answer(text, language), question, language)
    return Reading(text, language, tuple(with_final_answer(parts, language)))


@remembered(32)  # the question grows with each wave's wordings, and the parts stay
def _split_answer(text: str, language: Language) -> list[Part]:
    return split(text, language)


def split(text: str, language: Language, start: int = 0, end: int | None = None) -> list[Part]:
    """Cut a text, or a stretch of it, into parts, all of which are taken for statements."""
    stretch = text[start:end]
    edges = [start + at for at in (0, *chain(*reasoning_spans(stretch)), len(stretch))]
    said = zip(edges[::2], edges[1::2], strict=True)
    found = [part for first, last in said for part in _parts(text, first, last, language)]
    counts: Counter[str] = Counter()

    def numbered(part: Part) -> Part:
        counts[part.label] += 1
        return part if part.field else replace(part, label=f"{part.label} {counts[part.label]}")

    return list(map(numbered, found))


def _parts(text: str, start: int, end: int, language: Language) -> Iterator[Part]:
    closing = _closing_json(text, start, end)
    prose_end = closing[0] if closing else end
    blocks = markdown.blocks(text[start:prose_end], start)
    columns: list[str] = []
    for block in blocks:
        written = text[block.start : block.end]
        if block.kind == "code":
            leaves = fields(written, block.start)
            yield from (_field(leaf, block, language) for leaf in leaves)
            if written.strip() and not leaves:
                yield _part(block, "code", written, language)
        elif block.kind in ("header", "row"):
            cells = [
                markdown.plain(cell).strip() for cell in re.split(r"(?<!\\)\|", written.strip("|"))
            ]
            if block.kind == "header":
                columns = cells
            elif len(cells) == len(columns):
                cells = [
                    f"{name} {cell}".strip() for name, cell in zip(columns, cells, strict=True)
                ]
            yield _part(block, block.kind, ", ".join(cells), language)
        elif block.kind == "heading":
            yield _part(block, "heading", markdown.plain(written), language)
        else:
            yield from _sentences(written, block, language)
    if closing:
        yield from (_field(leaf, None, language) for leaf in closing[1])
    elif not blocks and (bare := text[start:end].strip()):  # such as "---" or "```"
        at = text.index(bare, start)
        yield _part(Block("prose", at, at + len(bare), start, end), "sentence", bare, language)


def _closing_json(text: str, start: int, end: int) -> tuple[int, list[Field]] | None:
    """Where JSON starts that runs to the end, as tool calls do, and its leaves."""
    stretch = text[start:end]
    if not stretch.rstrip().endswith(("}", "]")):
        return None
    lines = [line.start() for line in _JSON_LINE.finditer(stretch)]
    for at in dict.fromkeys([0, *lines[:_JSON_TRIES], *lines[-1:]]):
        if leaves := fields(stretch[at:], start + at):
            return start + at, leaves
    return None


def _sentences(written: str, block: Block, language: Language) -> Iterator[Part]:
    # What trails a full stop is hidden from the splitter, or "**Charge it.** [1] Go" would be one.
    masked = written if written.isprintable() else _UNPRINTABLE.sub(" ", written)
    masked = _TRAILING.sub(lambda found: " " * len(found[0]), masked)
    starts = {
        0,
        *(found["start_index"] for found in get_sentence_boundaries(language.code, masked)),
    }
    edges = [*sorted(at for at in starts if at == 0 or _opens(written, at)), len(written)]
    for start, end in pairwise(edges):
        sentence = written[start:end].rstrip()
        said = _uncited(markdown.plain(sentence), language) or sentence
        at = block.start + start
        yield Part(at, at + len(sentence), "sentence", said, tuple(terms(said, language)), block)


def _opens(written: str, at: int) -> bool:
    """A citation mark or an emoji after a full stop belongs to the sentence before it."""
    rest = re.sub(r"^(?:\[\d+\]\s*)+", "", written[at : at + 40])
    return any(map(str.isalnum, rest)) and not written[at].isspace()


def _uncited(sentence: str, language: Language) -> str:
    has_bracket = "(" in sentence or "[" in sentence or "【" in sentence
    return _citation(language).sub("", sentence) if has_bracket else sentence


@lru_cache
def _citation(language: Language) -> re.Pattern[str]:
    """Matches "[1]" and "(passage 2)"."""
    named = "|".join(map(re.escape, language.citations))
    worded = rf"\s?[(\[](?i:{named}):? ?\d[\w\s,&]{{0,40}}[)\]]"
    return re.compile(rf"{_MARKS}|{worded}|^(?:\[\d\d?\]\s*)+(?=\w)")


def _part(block: Block, label: str, said: str, language: Language) -> Part:
    return Part(block.start, block.end, label, said, tuple(terms(said, language)), block)


def _field(leaf: Field, block: Block | None, language: Language) -> Part:
    found = tuple(terms(leaf.text, language))
    return Part(leaf.start, leaf.end, leaf.label, leaf.text, found, block, leaf)
