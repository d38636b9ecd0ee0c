"""Find what can be used of an unfinished answer: one still streaming, or cut off at a token cap."""

import re

from guardrail.text.outline import outline, says_yes, with_dependants
from guardrail.text.parts import Part
from guardrail.text.reading import Reading, read, split
from guardrail.text.reasoning import reasoning_spans, without_reasoning
from guardrail.text.terms import CONTENT
from guardrail.text.words import words
from guardrail.text.working import announced

_STOP = re.compile(r"[^\w\s,'’-]|\n")
_JSON = re.compile(r'^\s*(?:\{|\[\s*(?:["{\[]|\Z)|\[[-\d.]+,)', re.MULTILINE)
_PAIRS = (("(", ")"), ("[", "]"), ("“", "”"), ("«", "»"), ("「", "」"))
_TWINS = ('"', "`", "**", "~~")


def has_more_parts(text: str, seen: int) -> bool:
    """Test cheaply, to avoid most splitting, whether a part may have begun after offset `seen`."""
    if not any(map(str.isalnum, text[seen:])):
        return False
    return bool(_STOP.search(text, _after_word(text, seen), _after_word(text, len(text))))


def starts_in_thought(text: str) -> bool:
    """Whether it starts with thinking that only a closing tag gives away."""
    spans = reasoning_spans(text)
    return bool(spans) and spans[0][0] == 0 and not text.lstrip().startswith(("<", "["))


def settled(text: str, question: str) -> int:
    """Return the length of the longest prefix that stays valid, whatever follows or is cut later.

    It ends with a part, and only the start of the next shows that one has ended. A heading or a
    lead-in waits for the text it depends on. JSON, a worked answer and a "yes" are whole.
    """
    reading = read(text, question)
    if len(reading.parts) < 2 or says_yes(reading) or _JSON.match(without_reasoning(text)):
        return 0
    waiting = with_dependants(reading, outline(reading), {reading.parts[-1].start})
    for at in reversed(range(len(reading.parts))):
        part = reading.parts[at]
        if part.start not in waiting and not (_is_open(part, text) or _turns_after(reading, at)):
            end = _end(reading, at)
            return end if _reads_alike(read(text[:end], question), reading) else 0
    return 0


def _after_word(text: str, end: int) -> int:
    """Where the last letter or digit before an offset ends."""
    while end and not text[end - 1].isalnum():
        end -= 1
    return end


def _turns_after(reading: Reading, at: int) -> bool:
    """Whether the next part opens, or may yet open, with a "but" to this one."""
    first, *more = words(reading.parts[at + 1].text[:60]) or ["-"]
    return any(
        first == turn or (not more and turn.startswith(first)) for turn in reading.language.turns
    )


def _is_open(part: Part, text: str) -> bool:
    """Whether it ends inside brackets, quotes or emphasis, or in what may become a row or JSON."""
    if part.block is None:
        return True
    if part.block.kind != "prose":
        return False
    written = text[part.block.start : part.end]
    if written.startswith(("|", "{", "}", "]")) or re.match(r'"[^"]*":', written):
        return True
    return part.end < part.block.end and (
        any(written.count(opening) > written.count(closing) for opening, closing in _PAIRS)
        or any(written.count(mark) % 2 for mark in _TWINS)
    )


def _end(reading: Reading, at: int) -> int:
    """The last part of a block ends with the block's lines, and so with any closing fence."""
    part, following = reading.parts[at : at + 2]
    if part.block is None or part.block is following.block:
        return part.end
    return len(reading.text[: part.block.outer_end].rstrip())


def _reads_alike(start: Reading, longer: Reading) -> bool:
    """Whether a prefix splits into the same parts and roles alone as within the longer text."""
    pairs = zip(start.parts, longer.parts, strict=False)
    return not start.is_worked and all((a.end, a.role) == (b.end, b.role) for a, b in pairs)


def usable(text: str, draft: Reading, question: str) -> str | None:
    """The text without a figure that may be half written; or None if it stops short of a result.

    The last step of an unfinished calculation is not its result, unless it is the draft's.
    """
    parts = split(text, draft.language)
    if len(parts) > 1 and text.rstrip()[-1:].isalnum():
        ending = [term for term in parts[-1].terms if term.kind in CONTENT][-1:]
        if any(term.value for term in ending) and not parts[-1].is_code:
            text = text[: parts.pop().start]
    if not draft.is_worked or announced(parts, draft.language):
        return text
    results = [term.value for part in draft.statements for term in part.terms if term.value]
    last = read(text, question, draft.language).statements[-1:]
    reached = (term.value for part in last for term in part.terms if term.value)
    return text if any(value.equals(each) for value in reached for each in results[-1:]) else None
