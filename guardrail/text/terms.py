"""Turn text into terms: stemmed words, and values that know what kind of thing they are.

Set phrases and spelt-out numbers are rewritten first: "noon" is "12:00 PM", and "twenty" is 20.
"""

import re
from collections import defaultdict
from enum import IntEnum, auto
from functools import cache
from itertools import groupby, pairwise
from typing import NamedTuple

from text_to_num import alpha2digit

from guardrail.base.concurrency import stop_if_abandoned
from guardrail.text import values
from guardrail.text.language import Language, by_word, language_of
from guardrail.text.values import Value
from guardrail.text.words import HIRAGANA, UNSPACED, WORD, normalise, unify

_SPELT_BY_LIBRARY = ("en", "de", "fr", "es")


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
_TOKENS = re.compile(rf"[A-Za-z]++(?=[ ,?]|\.?$|\. )|{values.TOKEN}|{WORD}|[,;:()、—.!?。।؟\n]")
_SILENT = re.compile(r"-(?<=\b[Nn]on-)|v(?<=\bv)(?=\d+\.\d)")  # in "non-refundable" and "v4.2"
is_unspaced = re.compile(f"[{UNSPACED}]").match
_is_hiragana = re.compile(f"[{HIRAGANA}]").match


def terms(text: str, language: Language | None = None) -> list[Term]:
    """The terms of a text in order, closed by a full stop."""
    stop_if_abandoned()
    language = language or language_of(text)
    tokens = _TOKENS.findall(_SILENT.sub("", unify(text)))
    written = _in_digits(_respelled(tokens, language), language)
    plain = [*map(_term(language), written), END]
    held = values.values_in(written, language)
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


def _in_digits(tokens: list[str], language: Language) -> list[str]:
    """The tokens, with each number that is spelt out written in digits."""
    spells = list(map(_spells_a_number(language), tokens))
    if not any(spells):
        return tokens

    def is_spelt(at: int) -> bool:
        joins = tokens[at] in language.and_words and 0 < at < len(tokens) - 1
        return spells[at - 1] and spells[at + 1] if joins else spells[at]

    written: list[str] = []
    for spelt, run in groupby(range(len(tokens)), is_spelt):
        places = list(run)
        words = [tokens[at] for at in places]
        # In "4.2 million" the scale stays a word, as it tells that the number is rounded.
        while spelt and words and normalise(words[0]) in language.scales:
            written.append(words.pop(0))
        digits = _digits(" ".join(words), language).split() if spelt else words
        written += (
            words if digits == ["1"] and _is_pronoun(tokens, places[-1], language) else digits
        )
    return _without_echoes(written)


def _without_echoes(tokens: list[str]) -> list[str]:
    """Drop a number that is repeated in brackets, as in "thirty (30) days"."""
    opening = (at for at, token in enumerate(tokens) if at and token == "(")
    echoes = [at for at in opening if tokens[at + 1 : at + 3] == [tokens[at - 1], ")"]]
    dropped = {at + step for at in echoes for step in range(3)}
    return [token for at, token in enumerate(tokens) if at not in dropped] if echoes else tokens


def _is_pronoun(tokens: list[str], at: int, language: Language) -> bool:
    """Whether "one" is a pronoun, as in "one of the two" and "get a new one"."""
    after = "".join(tokens[at + 1 : at + 2])
    has_article = at > 1 and tokens[at - 2] in language.articles
    return after in language.date_links or (has_article and after not in language.units)


@by_word
def _spells_a_number(language: Language, token: str) -> bool:
    if not token.isalpha() or (word := normalise(token)) in language.grammar:
        return False
    is_vague = word not in language.scales and word[:-1] in language.scales  # "hundreds"
    return not (is_vague or word in language.units) and _digits(token, language)[:1].isdecimal()


def _digits(words: str, language: Language) -> str:
    if language.code in _SPELT_BY_LIBRARY:
        converted: str = alpha2digit(words, language.code, 0)
        return re.sub(r"(?<=\d)(?:\.|[ºª]|[eè]\w*)(?= |$)", "th", converted)
    counted = {word: str(number) for number, word in enumerate(language.counting)}
    # Chinese numerals are also parts of words, so they are read where terms are paired.
    return " ".join(counted.get(normalise(w), w) if len(w) > 1 else w for w in words.split())


def _respelled(tokens: list[str], language: Language) -> list[str]:
    """The tokens, with each phrase of the language's `respellings` replaced, longest first."""
    opening, lowered = _by_first_word(language), list(map(str.lower, tokens))
    written: list[str] = []
    done = 0
    for at in [at for at, word in enumerate(lowered) if word in opening]:
        for phrase, plain in opening[lowered[at]]:
            if at >= done and lowered[at : at + len(phrase)] == phrase:
                written += tokens[done:at] + plain
                done = at + len(phrase)
    return written + tokens[done:]


@cache
def _by_first_word(language: Language) -> dict[str, list[tuple[list[str], list[str]]]]:
    pairs = [
        (phrase.split(), plain.split())
        for entry in language.respellings
        for phrases, plain in [entry.split(" = ")]
        for phrase in phrases.split("|")
    ]
    found = defaultdict(list)
    for phrase, plain in sorted(pairs, key=lambda pair: -len(pair[0])):
        found[phrase[0]].append((phrase, plain))
    return found
