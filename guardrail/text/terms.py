"""Turn text into terms: stemmed words that know what kind of word they are."""

import re
from enum import IntEnum, auto
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from guardrail.text import lexicon
from guardrail.text.words import HIRAGANA, UNSPACED, is_number, normalise, tokens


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


class Term(NamedTuple):
    """A word in the form in which it is compared."""

    stem: str
    kind: Kind


END = Term(".", Kind.STOP)
_PAUSE = Term(",", Kind.PAUSE)
_ENDING = re.compile(
    r"(?<=\w{3})(?:ing|ed|es|(?<!s)s|e|[аяоеы]ми?|[ое]го|[оеиы]й|[ое]в|[ая]х|[аи]я|[аяоеуюыиь])$"
)
is_unspaced = re.compile(f"[{UNSPACED}]").match
_is_hiragana = re.compile(f"[{HIRAGANA}]").match


def terms(text: str) -> list[Term]:
    """The terms of a text in order, closed by a full stop."""
    written = tokens(text)
    found = [_term(token) for token in written]
    found.append(END)
    for i, token in enumerate(written):
        if len(token) > 1:
            continue
        if found[i].kind in (Kind.FUNCTION, Kind.WORD):
            before = found[i - 1]
            if _is_label(token, before, found[i + 1]):
                found[i] = Term(found[i].stem, Kind.NAME)
        elif token in (".", "。") and i and len(written[i - 1]) == 1 and written[i - 1].isupper():
            found[i] = _PAUSE  # an initial, or an option's letter
    return found if text.isascii() else _pair_characters(found)


@lru_cache(maxsize=8192)
def _term(token: str) -> Term:
    if token in ".!?。\n":
        return END
    if token in ",;:()、—":
        return _PAUSE
    word = normalise(token)
    if is_number(token):
        return Term(word, Kind.NUMBER)
    if word in lexicon.NEGATIONS or word.endswith("n't"):
        return Term(word, Kind.NEGATION)
    if _is_hiragana(word):
        negates = any(ending in word for ending in lexicon.JAPANESE_NEGATIONS)
        return Term(word, Kind.NEGATION if negates else Kind.FUNCTION)
    word = re.sub(r"'(?:s|m|re|ve|d|ll)$", "", word)
    if word in lexicon.FUNCTION_WORDS:
        return Term(word, Kind.FUNCTION)
    if word in lexicon.MONTHS and token not in ("may", "march"):
        return Term(word, Kind.NAME)
    if word in lexicon.NUMBER_WORDS and not is_unspaced(word):
        return Term(lexicon.NUMBER_WORDS[word], Kind.NUMBER)
    return Term(_ENDING.sub("", word), Kind.WORD if token[0].islower() else Kind.NAME)


def _is_label(letter: str, before: Term, after: Term) -> bool:
    """Tell "option A" and "Henry I" from the article and the pronoun."""
    if letter.lower() == letter.upper():
        return False
    if after.kind in PUNCTUATION:
        return True
    if letter == "I":
        return before.kind is Kind.NAME
    return letter.isupper() and (before.kind is not Kind.STOP or after.stem in lexicon.COPULAS)


def _pair_characters(found: list[Term]) -> list[Term]:
    """Replace each run of unspaced characters by its overlapping pairs, which stand for words."""
    paired: list[Term] = []
    run: list[str] = []
    for term in found:
        if term.kind is Kind.NAME and is_unspaced(term.stem):
            run.append(term.stem)
            continue
        if len(run) == 1 and run[0] in lexicon.NUMBER_WORDS:
            paired.append(Term(lexicon.NUMBER_WORDS[run[0]], Kind.NUMBER))
        elif len(run) == 1:
            paired.append(Term(run[0], Kind.WORD))
        else:
            paired.extend(Term(a + b, Kind.NAME) for a, b in pairwise(run))
        paired.append(term)
        run.clear()
    return paired
