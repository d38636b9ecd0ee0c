"""Turn text into terms: stemmed words and values that know what kind of thing they are."""

import re
from enum import IntEnum, auto
from itertools import pairwise
from typing import NamedTuple

from guardrail.base.concurrency import stop_if_abandoned
from guardrail.text import numerals, quantities, values
from guardrail.text.language import Language, by_word, language_of
from guardrail.text.respelling import respelled
from guardrail.text.values import Value
from guardrail.text.words import HIRAGANA, UNSPACED, WORD, normalise, unify


class Kind(IntEnum):
    """What a term can contribute to an answer."""

    NUMBER = auto()
    NAME = auto()  # capitalised, or in a script with no case, where any word may be a name
    WORD = auto()
    FUNCTION = auto()
    NEGATION = auto()
    PAUSE = auto()
    STOP = auto()


FACTS = (Kind.NUMBER, Kind.NAME)
CONTENT = (*FACTS, Kind.WORD)
PUNCTUATION = (Kind.PAUSE, Kind.STOP)
_PLAIN = (Kind.FUNCTION, Kind.WORD)


class Term(NamedTuple):
    """A word or a value, in the form in which it is compared."""

    stem: str
    kind: Kind
    value: Value | None = None


END = Term(".", Kind.STOP)
_PAUSE = Term(",", Kind.PAUSE)
_NAMED = (values.MONTH, values.WEEKDAY, values.CODE, values.LINK)
# The first branch only speeds up the usual case.
_TOKENS = re.compile(rf"[A-Za-z]++(?=[ ,?]|\.?$|\. )|{quantities.TOKEN}|{WORD}|[,;:()、—.!?。।؟\n]")
_SILENT = re.compile(r"-(?<=\b[Nn]on-)|v(?<=\bv)(?=\d+\.\d)")  # in "non-refundable" and "v4.2"
is_unspaced = re.compile(f"[{UNSPACED}]").match
_is_hiragana = re.compile(f"[{HIRAGANA}]").match


def terms(text: str, language: Language | None = None) -> list[Term]:
    """The terms of a text in order, closed by a full stop."""
    stop_if_abandoned()
    language = language or language_of(text)
    tokens = _TOKENS.findall(_SILENT.sub("", unify(text)))
    written = numerals.in_digits(respelled(tokens, language), language)
    plain = [*map(_term(language), written), END]
    held = quantities.values_in(written, language)
    found: list[Term] = []
    for i, token in enumerate(written):
        if i in held:
            found += map(_value_term, held[i])
        elif token == "No" and written[i + 1 : i + 2] == ["."] and i and i + 2 in held:
            held[i + 1] = ()  # "the No. 1 cause"
        elif len(token) > 1 or token == ",":
            found.append(plain[i])
        elif plain[i].kind in _PLAIN and _is_label(token, plain[i - 1], plain[i + 1], language):
            found.append(Term(plain[i].stem, Kind.NAME))
        elif token in ".。" and i and len(written[i - 1]) == 1 and written[i - 1].isupper():
            found.append(_PAUSE)  # an initial, or an option's letter
        else:
            found.append(plain[i])
    found.append(END)
    return found if text.isascii() else _pair_characters(found, language)


@by_word
def _term(language: Language, token: str) -> Term:
    if token in ".!?。।؟\n":
        return END
    if token in ",;:()、—":
        return _PAUSE
    token = token[next((len(e) for e in language.elisions if token.lower().startswith(e)), 0) :]
    word = normalise(token)
    if _is_hiragana(word):
        negates = any(ending in word for ending in language.negating_endings)
        return Term(word, Kind.NEGATION if negates else Kind.FUNCTION)
    if word in language.negations or word.endswith(language.negating_endings):
        return Term(word, Kind.NEGATION)
    if word.endswith(language.clitics):
        token, word = token.rpartition("'")[0], word.rpartition("'")[0]
    if word in language.grammar or not any(map(str.isalnum, word)):
        return Term(word, Kind.FUNCTION)
    is_name = token[0].isalpha() and not token[0].islower()
    return Term(language.stem(token), Kind.NAME if is_name else Kind.WORD)


def _value_term(value: Value) -> Term:
    if value.dimension in (values.CODE, values.LINK):
        stem = value.unit
    elif value.dimension in (values.BARE, values.YEAR, values.DAY, values.ORDINAL):
        stem = f"{value.number:.15g}"
    else:
        stem = f"{value.size:.15g} {value.unit or value.dimension}"
    return Term(stem, Kind.NAME if value.dimension in _NAMED else Kind.NUMBER, value)


def _is_label(letter: str, before: Term, after: Term, language: Language) -> bool:
    """Tell "option A" and "Henry I" from the article and the pronoun."""
    if letter.lower() == letter.upper():
        return False
    if after.kind in PUNCTUATION:
        return True
    if letter == "I":
        return before.kind is Kind.NAME
    return letter.isupper() and (before.kind is not Kind.STOP or after.stem in language.copulas)


def _pair_characters(found: list[Term], language: Language) -> list[Term]:
    """Replace each run of unspaced characters by its overlapping pairs, which stand for words."""
    paired: list[Term] = []
    run: list[str] = []
    for term in found:
        if term.kind is Kind.NAME and is_unspaced(term.stem):
            run.append(term.stem)
            continue
        if len(run) == 1 and run[0] in language.counting:
            number = language.counting.index(run[0])
            paired.append(_value_term(Value(values.BARE, number, number)))
        elif len(run) == 1:
            paired.append(Term(run[0], Kind.WORD))
        else:
            paired.extend(Term(a + b, Kind.NAME) for a, b in pairwise(run))
        paired.append(term)
        run.clear()
    return paired
