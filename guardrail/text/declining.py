"""Notice the commonest greetings, refusals and hedges by their wording.

This is for text that no judge reads: under a local checker, in the grader, and to save a call.
"""

import re
from functools import cache
from typing import Literal

from guardrail.text.language import languages
from guardrail.text.parts import fields
from guardrail.text.reasoning import without_reasoning
from guardrail.text.words import unify, words

_OPENING = 300  # characters; an answer declines at its start
_SENTENCE = re.compile(r"[^.!?。！？\n]+")
_PLAIN = re.compile(r"(?:[^\W\d]|[\s,.!?¡¿;:'*、。—–-])*")
_OFFER = re.compile(r"\b(?:if you|you (?:can|could|may|might|should)|recommend|suggest|please)\b")


def is_greeting(sentence: str) -> bool:
    """Whether it consists of listed greetings and plain punctuation. A symbol can be an answer."""
    if len(sentence) > _OPENING or not _PLAIN.fullmatch(unify(sentence)):
        return False
    said = ["".join(words(phrase)) for phrase in re.split(r"[,.!?、，。！？]", sentence)]
    return any(said) and _greetings().issuperset(filter(None, said))


def only_refuses(sentence: str) -> bool:
    """Whether it refuses, and neither gives a figure nor goes on after that."""
    if len(sentence) > _OPENING or any(map(str.isdigit, sentence)):
        return False
    refusal = _pattern("refusals").search(folded := _folded(sentence))
    return refusal is not None and not re.search(r"[,;:—]|\band\b", folded[refusal.end() :])


def declines(text: str) -> float:
    """1 if the answer refuses or does not know, 0.5 if it hedges, else 0.

    "I cannot check, but it was 1912" is a hedge. A refusal after an answer is only a caveat, and
    so is one in a field of a record. An empty answer declines.
    """
    said = without_reasoning(text).strip()
    if not said:
        return 1.0
    if len(fields(said)) > 1:
        return 0.0
    if _opens_with_refusal(said):
        return 1.0 if without_disclaimer(said) == said else 0.5
    return 0.5 if _pattern("hedges").search(_folded(said)) else 0.0


def without_disclaimer(text: str) -> str:
    """What follows the "but" of "I cannot check, but ...", if that is an answer; else the text."""
    for turn in _turns().finditer(text, 0, _OPENING):
        if _opens_with_refusal(text[: turn.end()]):
            rest = text[turn.end() :]
            sentence = _folded(rest).partition(". ")[0]
            answers = not (_pattern("refusals").search(sentence) or _OFFER.search(sentence))
            return rest if sentence and answers else text
    return text


def _opens_with_refusal(text: str) -> bool:
    first = next((s for s in _SENTENCE.findall(_folded(text)) if not is_greeting(s)), "")
    return bool(_pattern("refusals").search(first))


def _folded(text: str) -> str:
    return unify(text.lstrip()[:_OPENING]).casefold()


@cache
def _greetings() -> frozenset[str]:
    return frozenset(each.replace("_", "") for one in languages() for each in one.greetings)


@cache
def _turns() -> re.Pattern[str]:
    turns = sorted({word for each in languages() for word in each.turns})
    return re.compile(rf"\b(?:{'|'.join(turns)})\b,?", re.IGNORECASE)


@cache
def _pattern(kind: Literal["refusals", "hedges"]) -> re.Pattern[str]:
    """Join the patterns of all languages, as a model may refuse in a different language."""
    return re.compile("|".join({p: None for each in languages() for p in getattr(each, kind)}))
