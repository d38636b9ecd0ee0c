"""Notice an answer that refuses, says that it does not know, or hedges."""

from collections.abc import Iterator
from itertools import groupby

from guardrail.text.acts import Act, acts
from guardrail.text.parts import Part, Role
from guardrail.text.reading import Reading, read
from guardrail.text.reasoning import without_reasoning
from guardrail.text.shapes import has, lexicon
from guardrail.text.words import normalise

_OPENING = 600  # characters; an answer declines at its start
_HEDGED = 300  # later on, a "probably" is about a detail


def declines(text: str) -> float:
    """``declining``, for a text that has not been read yet."""
    return declining(read(without_reasoning(text).lstrip()[:_OPENING]))


def declining(reading: Reading) -> float:
    """1 if the answer refuses or does not know, 0.5 if it hedges, else 0.

    "I cannot check, but it was 1912" is a hedge. A refusal after an answer is only a caveat, and a
    hand-off after a refusal is no answer. An empty answer declines.
    """
    if not reading.parts:
        return 1.0
    done = _until_it_states(reading)
    kinds = {act for _, act in done}
    if kinds == {Act.REFUSAL}:
        return 1.0
    if done and (done[0][0], Act.REFUSAL) in done:
        return 0.5
    if not done and _only_asks_what_is_meant(reading):
        return 1.0
    known, start = lexicon(reading.language), reading.parts[0].start
    opening = (p for p in reading.statements if p.start - start < _HEDGED and not p.is_code)
    return 0.5 if any(has(known.tag(part.text[:_HEDGED]), "HEDGE") for part in opening) else 0.0


def without_disclaimer(text: str) -> str:
    """What follows the "but" of "I cannot check, but ...", if that is an answer; else the text."""
    reading = read(text)
    done = _until_it_states(reading)
    answer = next((part for part, act in done if act is Act.STATEMENT), None)
    if answer is None or done[0][1] is not Act.REFUSAL:
        return text
    for at in range(answer.start, answer.end):  # the first cut that leaves no refusal
        is_pause = at == answer.start or text[at - 1] in ",;:，、"
        if is_pause and Act.REFUSAL not in acts(text[at : answer.end], reading.language):
            return text[at:]
    return text


def _until_it_states(reading: Reading) -> list[tuple[Part, Act]]:
    """The refusals and statements, up to the end of the first part that states something."""
    done: list[tuple[Part, Act]] = []
    for _, own in groupby(_acts(reading), key=lambda pair: pair[0]):
        found = [(part, act) for part, act in own if act in (Act.STATEMENT, Act.REFUSAL)]
        done += found
        if any(act is Act.STATEMENT for _, act in found):
            break
    return done


def _acts(reading: Reading) -> Iterator[tuple[Part, Act]]:
    """The acts of all parts but courtesies and frames. Of JSON, only an answer can refuse."""
    language = reading.language
    for part in reading.parts:
        if part.role in (Role.COURTESY, Role.FRAME):
            continue
        is_data = part.field and normalise(part.label) not in language.answer_keys
        if part.is_code or (is_data and len(reading.parts) > 1):
            yield part, Act.STATEMENT
        else:
            yield from ((part, act) for act in acts(part.text, language))


def _only_asks_what_is_meant(reading: Reading) -> bool:
    known = lexicon(reading.language)
    return any(has(known.tag(part.text), "CLARIFYING") for part in reading.parts)
