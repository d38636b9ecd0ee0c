"""Split a text into parts, once, for the detectors, the actions and the audit log to share."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, pairwise

from sentencex import get_sentence_boundaries

from guardrail.base.concurrency import stop_if_abandoned
from guardrail.base.memory import remembered
from guardrail.text import markdown
from guardrail.text.declining import is_greeting, only_refuses
from guardrail.text.language import Language, language_of
from guardrail.text.markdown import Block
from guardrail.text.parts import Field, Part, Role, fields
from guardrail.text.reasoning import reasoning_spans, without_reasoning
from guardrail.text.working import final_result

_JSON_LINE = re.compile(r"^[{\[]", re.MULTILINE)
_JSON_TRIES = 3
_MARKS = (
    r"(?<=[^\s:=])\s?\[\^?\d{1,2}(?:\s?[,–-]\s?\d{1,2})*\](?=\s*(?:[^\w\s]|$|[A-Z]))"
    r"|【[^【】]{1,40}】"
)
_UNPRINTABLE = re.compile(r"[^\S ]|[\ud800-\udfff]")
_TRAILING = re.compile(r"(?<=[.!?])(?:\*\*| ?\[\^?\d[\d, –-]{0,20}\]| ?【[^【】]{1,40}】)++(?= )")
# A sentence, or the rest of the line. Where neither ends soon, as in JSON, a stretch up to a pause.
_EVIDENCE = re.compile(
    r"(.{20,400}?[.!?。！？।](?:(?<=[。！？।])|(?= +[^a-z\d ]))"
    r"|.{1,400}$|.{200}.*?(?:, |,(?=\")|[、，。]|$)) *"
)
_STRETCH = 4000  # characters; the splitter's time grows with the square of what it is given


@dataclass(frozen=True, eq=False, repr=False)
class Reading:
    """A text and its parts. It has no `repr`, because it may hold a withheld draft."""

    text: str
    language: Language
    parts: tuple[Part, ...]
    """In order. A model's thinking is in none of them."""
    result: tuple[Part, ...] = ()
    """If it is a worked answer, the parts that give its result, reduced to that."""

    @cached_property
    def statements(self) -> tuple[Part, ...]:
        """The parts that carry the answer: its result, or else those with the role `STATEMENT`."""
        return self.result or tuple(part for part in self.parts if part.role is Role.STATEMENT)

    @property
    def is_worked(self) -> bool:
        """Whether its statements are the result of the steps before them."""
        return any(part.role is Role.WORKING for part in self.parts)

    @property
    def only_greets(self) -> bool:
        """Whether it is prose that holds only listed greetings, and so needs no check."""
        return all(
            not (part.field or part.is_code) and is_greeting(part.written_in(self.text))
            for part in self.parts
        )

    def with_claims(self, claims: Mapping[int | None, bool]) -> "Reading":
        """Return a copy with roles set from a checker's `claims`, which is keyed by part offset."""

        def role(part: Part) -> Role:
            if part.role in (Role.FRAME, Role.WORKING) or part.start not in claims:
                return part.role
            return Role.STATEMENT if claims[part.start] else Role.NO_CLAIM

        return replace(self, parts=tuple(replace(part, role=role(part)) for part in self.parts))


def read(text: str, question: str = "", language: Language | None = None) -> Reading:
    """Split an answer into parts. A very short answer takes its language from the question."""
    return _read(text, language or language_of(without_reasoning(text), language_of(question)))


@remembered  # one decision asks for each answer's reading in every detector and probe round
def _read(text: str, language: Language) -> Reading:
    parts = split(text, language)
    parts = [replace(part, role=_role(part, is_last=part is parts[-1])) for part in parts]
    result = final_result(parts, language)
    if result:
        kept = {part.start for part in result}
        steps = (part for part in parts if part.role is Role.STATEMENT and part.start not in kept)
        working = {part: replace(part, role=Role.WORKING) for part in steps}
        parts = [working.get(part, part) for part in parts]
    return Reading(text, language, tuple(parts), tuple(result))


def _role(part: Part, *, is_last: bool) -> Role:
    if part.field or part.is_code:
        return Role.STATEMENT
    if is_greeting(part.text) or only_refuses(part.text):
        return Role.NO_CLAIM
    is_title = part.block is not None and part.block.kind in ("heading", "header")
    introduces = is_title or part.text.endswith((":", "："))
    return Role.FRAME if introduces and not is_last else Role.STATEMENT


def lines(text: str) -> Iterator[str]:
    """Cut a source into its lines and sentences, quickly and roughly, to be cited as evidence."""
    for line in text.splitlines():
        yield from filter(str.strip, _EVIDENCE.findall(line.rstrip()))


def split(text: str, language: Language) -> list[Part]:
    """Cut a text into parts, all of which are taken for statements."""
    edges = [0, *chain(*reasoning_spans(text)), len(text)]
    said = zip(edges[::2], edges[1::2], strict=True)
    found = (part for first, last in said for part in _parts(text, first, last, language))
    counts: Counter[str] = Counter()

    def numbered(part: Part) -> Part:
        stop_if_abandoned()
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
    starts = {0, *_sentence_starts(masked, language)}
    edges = [*sorted(at for at in starts if at == 0 or _opens(written, at)), len(written)]
    for start, end in pairwise(edges):
        sentence = written[start:end].rstrip()
        said = _uncited(markdown.plain(sentence), language) or sentence
        at = block.start + start
        yield Part(at, at + len(sentence), "sentence", said, language, block)


def _sentence_starts(text: str, language: Language) -> Iterator[int]:
    at = 0
    while at < len(text):
        found = get_sentence_boundaries(language.code, text[at : at + _STRETCH])
        starts = [at + each["start_index"] for each in found[1:]]
        yield from starts
        if at + _STRETCH >= len(text):
            return
        at = starts[-1] if starts else at + _STRETCH


def _opens(written: str, at: int) -> bool:
    """Whether a sentence starts here. A citation mark or emoji belongs to the one before."""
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
    return Part(block.start, block.end, label, said, language, block)


def _field(leaf: Field, block: Block | None, language: Language) -> Part:
    return Part(leaf.start, leaf.end, leaf.label, leaf.text, language, block, leaf)
