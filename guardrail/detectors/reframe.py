"""Reword a question by rule, with no model: change its form, swap plain words, and frame it.

The rules are in each language's file, and each fits a narrow pattern. English has all three kinds;
the other languages with rules have swaps and frames; in the rest only the layout changes, which is
little more than resampling.
"""

import re
from collections.abc import Iterator
from functools import cache

from guardrail.text.language import Language, Rewording
from guardrail.text.question import (
    LITERAL,
    QUESTION_MARKS,
    distinct,
    is_whole_question,
    language_asked,
)
from guardrail.text.words import words

_LONGEST_FORM = 500  # characters


def reframe(question: str, count: int, *, follows: bool = False) -> list[str]:
    """Up to ``count`` different wordings, those that change the most first.

    There are none for a fragment, a statement or small talk, which no rule can change safely.
    A question that ``follows`` other turns, or is about the user, gets no quiz frame ("Q: ...").
    """
    if not is_whole_question(question):
        return []
    return distinct(question, _candidates(question, follows), count)


def _candidates(question: str, follows: bool) -> Iterator[str]:
    language = language_asked(question)
    rules = language.rewording if language else Rewording()
    wordings = _changed(question, language) if language else []
    yield from wordings
    is_closed = question.endswith((*QUESTION_MARKS, *".!:。"))
    wordings.append(question if is_closed else f"{question}.")
    is_personal = language and not language.personal.isdisjoint(words(question))
    frames = rules.frames if follows or is_personal else rules.quiz_frames
    for shift in range(len(wordings)):
        for index, frame in enumerate(frames):
            yield frame.format(wordings[(index + shift) % len(wordings)])


def _changed(question: str, language: Language) -> list[str]:
    forms = list(_forms(question, language))
    swapped = [_swap(form, language) if index % 2 else form for index, form in enumerate(forms)]
    return distinct(question, [*swapped, _swap(question, language), *forms])


def _forms(question: str, language: Language) -> Iterator[str]:
    body = question.rstrip("?. ")
    body = body[:1].lower() + body[1:]
    for pattern, templates in _patterns(language):
        if len(body) < _LONGEST_FORM and (match := pattern.fullmatch(body)):
            for template in templates:
                form = template.format(**match.groupdict())
                if all(literal in form for literal in LITERAL.findall(question)):
                    yield form[0].upper() + form[1:]


@cache
def _patterns(language: Language) -> list[tuple[re.Pattern[str], tuple[str, ...]]]:
    rules = language.rewording

    def spelt_out(pattern: str) -> str:
        return re.sub(r"@([A-Z]+)", lambda name: spelt_out(rules.pieces[name[1]]), pattern)

    return [(re.compile(spelt_out(form.pattern), re.I), form.becomes) for form in rules.forms]


def _swap(question: str, language: Language) -> str:
    swappable, other_way = _swaps(language)
    return swappable.sub(lambda match: other_way.get(match[0], match[0]), question)


@cache
def _swaps(language: Language) -> tuple[re.Pattern[str], dict[str, str]]:
    pairs = [swap.split(" | ") for swap in language.rewording.swaps]
    other_way = {a: b for pair in pairs for a, b in (pair, reversed(pair))}
    longest_first = sorted(other_way, key=len, reverse=True)
    whole = (word if word >= "\u3040" else rf"\b{word}\b" for word in longest_first)
    return re.compile("|".join([LITERAL.pattern, *whole])), other_way
