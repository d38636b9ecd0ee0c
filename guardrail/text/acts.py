"""What each clause of a sentence does: state, refuse, greet, offer, or send the user elsewhere.

A clause states something unless it has one of the other shapes in its language's file.
"""

from collections.abc import Iterator, Sequence
from enum import StrEnum, auto
from functools import lru_cache
from typing import NamedTuple

from guardrail.text.language import Language
from guardrail.text.question import QUESTION_MARKS
from guardrail.text.shapes import Lexicon, Tags, has, is_topic, lexicon


class Act(StrEnum):
    """The values are the names of the lists of shapes."""

    STATEMENT = auto()
    REFUSAL = auto()
    ASSENT = auto()
    """As in "Of course": a pleasantry before an answer, and a yes by itself."""
    PLEASANTRY = auto()
    OFFER = auto()
    """Of more help; or a question or request to the user."""
    HAND_OFF = auto()
    EXCUSE = auto()
    """Why there is no answer: "The passages only discuss fares"."""
    ASIDE = auto()
    """As in "Based on the passages"."""
    CONDITION = auto()


_SHAPED = (Act.ASSENT, Act.PLEASANTRY, Act.REFUSAL, Act.OFFER, Act.HAND_OFF, Act.ASIDE, Act.EXCUSE)
_OPEN_ENDED = frozenset({Act.REFUSAL, Act.OFFER, Act.HAND_OFF, Act.EXCUSE, Act.CONDITION})
_ADDRESSING = ("GREETING", "THANKS", "REGARDS")
_LONGEST_SENTENCE = 600  # characters; a longer one surely states something
_LONGEST_ITEM = 5  # words, in a list of topics


class Clause(NamedTuple):
    words: Sequence[Tags]
    joint: Tags
    """The classes of the commas and conjunctions before it."""


@lru_cache(maxsize=1024)
def acts(sentence: str, language: Language) -> tuple[Act, ...]:
    """The act of each clause, in order. There is at least one."""
    if len(sentence) > _LONGEST_SENTENCE:
        return (Act.STATEMENT,)
    known = lexicon(language)
    cut = clauses(sentence, language)
    asked_at = _start_of_question(cut, known) if is_question(sentence) else len(cut)
    found: list[Act] = []
    for at, clause in enumerate(cut[:asked_at]):
        act = act_of(clause, known)
        if found and act is Act.STATEMENT:
            if found[-1] in _OPEN_ENDED and _continues(clause, cut[at + 1 :]):
                act = found[-1]
            elif has(cut[at - 1].words, *_ADDRESSING) and known.fits("name", clause.words):
                act = Act.PLEASANTRY
        found.append(act)
    if asked_at < len(cut):
        found.append(Act.OFFER)
    # "If you need more" belongs to an offer or a refusal. After "Sure" it is the answer.
    is_idle = set(found) <= {Act.ASIDE}
    if is_idle or (Act.CONDITION in found and _OPEN_ENDED.intersection(found) == {Act.CONDITION}):
        found.append(Act.STATEMENT)
    return tuple(found)


def is_question(sentence: str) -> bool:
    """Whether it ends in a question mark, before any bracket or emoji."""
    marks = (each for each in reversed(sentence) if each.isalnum() or each in QUESTION_MARKS)
    return not next(marks, "a").isalnum()


def clauses(sentence: str, language: Language) -> list[Clause]:
    """Cut at each pause and conjunction, and before each "if"."""
    return [clause for clause in _cut(lexicon(language).tag(sentence)) if clause.words]


def _cut(tagged: Sequence[Tags]) -> Iterator[Clause]:
    words: list[Tags] = []
    joint: Tags = frozenset()
    for tags in tagged:
        if tags.isdisjoint(("PAUSE", "AND", "TURN", "IF")):
            words.append(tags)
        elif words:
            yield Clause(words, joint)
            words, joint = [], tags
        else:
            joint |= tags
    yield Clause(words, joint)


def act_of(clause: Clause, known: Lexicon) -> Act:
    """What a clause does, taken by itself."""
    words = clause.words
    if "IF" in clause.joint:
        return Act.STATEMENT if has(words, "PROMISE") else Act.CONDITION
    if shaped := known.kinds_of(words).intersection(_SHAPED):
        return next(act for act in _SHAPED if act in shaped)
    is_empty = all("FILLER" in tags for tags in words) and not has(words, "AUXILIARY")
    return Act.ASIDE if is_empty else Act.STATEMENT  # "It does" is an answer


def _continues(clause: Clause, later: Sequence[Clause]) -> bool:
    """Whether this is more of what the clause before was about: "... on fares, times or routes"."""
    if "TURN" in clause.joint or has(clause.words, "HEDGE"):
        return False
    if "SUBORDINATE" in clause.words[0]:
        return True
    if "AND" in clause.joint and has(clause.words[:2], "KNOWLEDGE") and is_topic(clause.words[:3]):
        return True
    is_listed = any("AND" in each.joint for each in (clause, *later[:3]))
    return is_listed and len(clause.words) <= _LONGEST_ITEM and is_topic(clause.words)


def _start_of_question(cut: Sequence[Clause], known: Lexicon) -> int:
    """The first clause that asks. Those before it may state: "It has shipped, anything else?"."""
    if not cut or any(has(c.words, "TELLING_YOU") or known.fits("guess", c.words) for c in cut):
        return len(cut)
    for at, clause in enumerate(cut):
        if "IF" not in clause.joint and has(clause.words[:2], "ASKING"):
            return at
        if has(clause.words[:1], "AUXILIARY") and has(clause.words[1:2], "SUBJECT", "FILLER"):
            return at
    return len(cut) - has(cut[-1].words, "YOU", "SPEAKER", "ASKING", "AUXILIARY", "HELP", "MORE")
