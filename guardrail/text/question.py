"""Find the question in a prompt, and the options that it offers (lettered, or "X or Y").

Probes reword only the question, so that context, code, options and instructions stay as they are.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, pairwise, takewhile

from guardrail.text.language import Language, language_of, languages, prompt_words
from guardrail.text.terms import CONTENT, FACTS, Kind, Term, terms
from guardrail.text.words import normalise, unify, words

QUESTION_MARKS = ("?", "？", "؟")
LITERAL = re.compile(
    r"`[^`\n]+`|\"[^\"\n]+\"|“[^“”\n]+”|„[^„“\n]+“|«[^«»\n]+»|「[^「」\n]+」|『[^『』\n]+』"
    r"|(?<!\w)'[^'\n]+'(?!\w)|(?<!\w)‘[^‘’\n]+’(?!\w)|\$[^$\n]+\$|https?://\S*[\w/]"
)
"""Quoted text, inline code, formulae and addresses: every rewording keeps these."""

_BLOCK = re.compile(
    r"(```|~~~|\"\"\").*?(?:\1|\Z)"
    r"|<(context|documents?|passage|code|source|data|text)\b[^<>]*>.*?(?:</\2>|\Z)"
    r"|^(?:>|[ \t]*\(?[A-Ha-h][.)][ \t])[^\n]*",  # a quotation, or an option on its own line
    re.DOTALL | re.MULTILINE,
)
_HIDDEN = "\ue000"
_SENTENCE = re.compile(
    r"\S.*?(?:[?？؟!！。]+(?![^\s?？؟!！。](?<=[\x00-\x7f]))"
    r"|(?<!\.)(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)(?<!\bvs)(?<!\b[a-z]\.[a-z])\.(?=\s+[^\sa-z\d?])"
    r"|$)",
    re.MULTILINE,
)
_SHORT = 200


def _any_of(key: str, *codes: list[str]) -> str:
    """A word of this list, by default in any language. One in a spaced script must end there."""
    return "(?:{})".format(
        "|".join(
            re.escape(word) + (r"\b" if word[-1].isalpha() and word < "\u3040" else "")
            for word in prompt_words(key, *codes)
        )
    )


LABEL = re.compile(rf"{_any_of('question_labels')}\s*\d*\s*[:：]\s*", re.IGNORECASE)
_ANSWER_LABEL = re.compile(rf"[\s*]*{_any_of('answer_labels')}\s*[:：][\s*]*\S", re.IGNORECASE)
_FAQ_TITLE = re.compile(rf"\W*(?:\w+ ){{0,2}}{_any_of('faq_titles')}\W*", re.IGNORECASE)
_PLEASE = rf"¿?(?:{_any_of('politeness')},?\s+)?"
_OPENER = re.compile(_PLEASE + _any_of("openers"), re.IGNORECASE)
_INSTRUCTION = re.compile(_PLEASE + _any_of("instructions"), re.IGNORECASE)


def locate(prompt: str) -> slice:
    """The place of the one sentence that asks.

    That is the last one labelled "Question:"; else a closing line that reads as a request; else
    the last with a question mark; else the last that reads as a request; else simply the last.
    The questions of an FAQ have their answers, so a message beside them comes first.
    """
    masked = _BLOCK.sub(lambda block: "\n" * len(block[0]), prompt)
    masked = LITERAL.sub(lambda literal: _HIDDEN * len(literal[0]), masked)
    found = _likeliest(masked) or slice(0, len(prompt))
    rest = _without_faq(masked)
    if rest[found].isspace() and (other := _likeliest(rest)):
        text = rest[other]
        is_message = text.endswith(QUESTION_MARKS) or _OPENER.match(text) or text[-1].isalnum()
        if is_message and not _INSTRUCTION.match(text):
            return other
    return found


def _likeliest(masked: str) -> slice | None:
    sentences = list(_sentences(masked))

    def rank(position: int) -> tuple[bool, ...]:
        span, is_labelled = sentences[position]
        text = masked[span]
        asks = text.endswith(QUESTION_MARKS)
        is_content = asks or not _INSTRUCTION.match(text)
        requests = is_content and bool(_OPENER.match(text)) and len(text) < _SHORT
        closes = position == len(sentences) - 1 and masked.endswith("\n\n", 0, span.start)
        return is_labelled, closes and (asks or requests), asks, requests, is_content

    return sentences[max(reversed(range(len(sentences))), key=rank)][0] if sentences else None


def _without_faq(masked: str) -> str:
    """Blank an FAQ: its title, and each question that has an answer in its line or the next."""
    lines = masked.split("\n")
    titles = {at for at, line in enumerate(lines) if _FAQ_TITLE.fullmatch(line)}
    entries: list[tuple[int, ...]] = []
    is_labelled = False
    for at, (line, following) in enumerate(pairwise([*lines, ""])):
        if not any(mark in line for mark in QUESTION_MARKS):
            continue
        if not line.rstrip("* \r").endswith(QUESTION_MARKS):
            if not _INSTRUCTION.match(re.split("[?？؟]", line)[-1].strip()):
                entries.append((at,))
        elif _ANSWER_LABEL.match(following):
            entries.append((at, at + 1))
            is_labelled = True
        elif _may_answer(following.strip()) and at + 1 not in titles:
            entries.append((at, at + 1))
    if len(entries) < 2 and not (titles or is_labelled):
        return masked
    blank = titles.union(*(entry for entry in entries if entry[0] > min(titles, default=-1)))
    return "\n".join(" " * len(line) if at in blank else line for at, line in enumerate(lines))


def _may_answer(line: str) -> bool:
    return bool(line) and not line.endswith((*QUESTION_MARKS, ":")) and not _INSTRUCTION.match(line)


def _sentences(masked: str) -> Iterator[tuple[slice, bool]]:
    """Each sentence without its label, and whether its line is labelled as the question."""
    is_labelled, previous_end = False, 0
    for match in _SENTENCE.finditer(masked):
        start, text = match.start(), match[0].rstrip()
        if is_labelled and masked.find("\n", previous_end, start) >= 0:
            is_labelled = False
        if label := LABEL.match(text):
            is_labelled = True
        offset = label.end() if label else 0
        previous_end = match.end()
        if text[offset:]:
            yield slice(start + offset, start + len(text)), is_labelled
        else:  # the label stands alone, and the question is on the next line
            previous_end = len(masked)


def is_question(sentence: str) -> bool:
    """Whether it ends in a question mark, before any bracket or emoji."""
    marks = (each for each in reversed(sentence) if each.isalnum() or each in QUESTION_MARKS)
    return not next(marks, "a").isalnum()


def asks(message: str) -> bool:
    """Whether it is a question, or opens like one or like a request."""
    return is_question(message) or bool(_OPENER.match(message))


def is_whole_question(message: str) -> bool:
    """Whether it asks in a full sentence, unlike "and for the Pro plan?", "why?" or "2"."""
    found = words(message[:_SHORT])
    goes_on = any(word in each.conjunctions for word in found[:1] for each in languages())
    return asks(message) and len(found) > 1 and not goes_on


def language_asked(message: str) -> Language | None:
    """The language of a question, which may be too short for `language_of`; None if unsure."""
    likely = language_of(message)
    if likely.script or len(likely.function_words.intersection(words(message[:_SHORT]))) > 1:
        return likely
    spaced = (each for each in (likely, *languages()) if prompt_words("openers", [each.code]))
    opening = (e for e in spaced if re.match(_PLEASE + _any_of("openers", [e.code]), message, re.I))
    return next(opening, None)


def distinct(question: str, candidates: Iterable[str], most: int | None = None) -> list[str]:
    """The candidates whose words differ from the question's and from each other's."""
    seen = {tuple(words(question)), ()}
    kept = []
    for candidate in candidates:
        if (key := tuple(words(candidate))) not in seen:
            seen.add(key)
            kept.append(candidate.strip())
            if len(kept) == most:
                break
    return kept


_LETTERED = re.compile(
    r"(?:^[ \t]*\(?([^\W\d_])[.):]|(?<=\s)\(?([A-Ja-j])\)|(?<=\s)([A-J])[.:]) ", re.M
)
_LONGEST = 6  # terms in one side of "X or Y"
_MOST = 26  # options; a text with more is not a question about them


@dataclass(frozen=True)
class Option:
    """One alternative, by the stems that no other alternative has."""

    label: str
    stems: frozenset[str]
    letter: str | None = None


def offered(question: str, found: Sequence[Term], language: Language) -> list[Option]:
    """The alternatives in a question whose terms are `found`; empty if it is open."""
    if lettered := _lettered(unify(question)):
        distinct = _distinct([_stems(line, language) for line in lettered.values()])
        return [Option(f"({k})", stems, k) for k, stems in zip(lettered, distinct, strict=True)]
    return [Option(min(stems), stems) for stems in _distinct(_either_or(found, language)) if stems]


def option_lines(prompt: str) -> list[str]:
    """The lines of a prompt that hold lettered options."""
    lines = [line for line in unify(prompt).splitlines() if _LETTERED.search(line)]
    return lines if _lettered("\n".join(lines)) else []


def _lettered(question: str) -> dict[str, str]:
    options: dict[str, str] = {}
    marks = list(_LETTERED.finditer(question))
    ends = [mark.start() for mark in marks[1:]] + [len(question)]
    for mark, end in zip(marks, ends, strict=False):
        letter = normalise(mark[mark.lastindex or 0])
        expected = chr(ord(next(reversed(options))) + 1) if options else "aа"
        if letter in expected and len(letter) == 1 and len(options) < _MOST:
            options[letter] = question[mark.end() : end].partition("\n")[0]
    return options if len(options) > 1 else {}


def _stems(line: str, language: Language) -> set[str]:
    return {term.stem for term in terms(line, language) if term.kind in CONTENT}


def _either_or(found: Sequence[Term], language: Language) -> list[set[str]]:
    pairs = any(word in term.stem for term in found for word in language.choosing)
    joins = language.or_words | language.and_words if pairs else language.or_words
    is_yes_or_no = set(map(language.stem, language.yes))
    for i, term in enumerate(found):
        if term.stem not in joins:
            continue
        left = _phrase(reversed(found[max(0, i - _LONGEST) : i]))
        right = _phrase(found[i + 1 : i + 1 + _LONGEST])
        if left and right and not is_yes_or_no & {left[0].stem, right[0].stem}:
            size = min(len(left), len(right))
            sides = [left[:size], right[:size], *_listed_before(found, i - len(left), left[0].kind)]
            return [{term.stem for term in side} for side in sides]
    return []


def _phrase(outwards: Iterable[Term]) -> list[Term]:
    """The nearest run of terms of one kind, past articles and commas."""
    rest = list(dropwhile(lambda term: term.kind in (Kind.FUNCTION, Kind.PAUSE), outwards))
    return list(takewhile(lambda term: term.kind is rest[0].kind and term.kind in CONTENT, rest))


def _listed_before(found: Sequence[Term], end: int, kind: Kind) -> list[list[Term]]:
    """The earlier items of "X, Y or Z": names or numbers that stand alone between commas."""
    items: list[list[Term]] = []
    while kind in FACTS and end > 1 and found[end - 1].kind is Kind.PAUSE and len(items) < _MOST:
        item = _phrase(reversed(found[max(0, end - 1 - _LONGEST) : end - 1]))
        end -= len(item) + 1
        if (
            not item
            or item[0].kind is not kind
            or found[end - 1].kind not in (Kind.PAUSE, Kind.STOP)
        ):
            break
        items.append(item)
    return items


def _distinct(options: list[set[str]]) -> list[frozenset[str]]:
    common = set.intersection(*options) if options else set()
    return [frozenset(stems - common) for stems in options]
