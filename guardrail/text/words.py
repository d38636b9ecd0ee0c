"""Normalise text and split it into words, so that two spellings of one word compare equal."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

_HAN = "\u3005\u3400-\u4dbf\u4e00-\u9fff\U00020000-\U0002ffff"
HIRAGANA = "\u3041-\u309f"
KATAKANA = "\u30a1-\u30fa\u30fc"
_SOUTH_EAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
UNSPACED = _HAN + _SOUTH_EAST_ASIAN
# `\w` leaves out combining marks, which would cut Indic words at every vowel.
_LETTER = rf"(?:[^\W\d_{UNSPACED}{HIRAGANA}{KATAKANA}]|[\u0300-\u036f\u0900-\u0963\u0970-\u0dff])"
_GROUPS = (
    r"(?:[, ']\d{3})+(?:\.\d+)?",
    r"(?<!\d{3})(?:,\d\d){1,3},\d{3}(?:\.\d+)?",  # the Indian 1,00,000
    r"(?:\.\d{3}){2,}|\.\d00|\.\d{3}(?=,\d\d?(?!\.?\d))",
)
_GROUPED = rf"[1-9]\d{{0,2}}(?:{'|'.join(_GROUPS)})(?:,\d\d?)?(?!\d)"
_NUMBER = rf"(?:(?<![A-Za-z\d)%-])-)?(?:{_GROUPED}|\d+(?:[.,]\d+)?|(?<![^\s($=-])\.\d+)"
# Chinese words whose characters, taken alone, would read as "is" or "not".
_COMPOUNDS = "[还還]是|[沉淹埋吞出][没沒]|不[过過仅僅同少久错錯列]"
_WORD = (
    rf"{_LETTER}+(?:'{_LETTER}+)*(?:\+\+|#)?|{_NUMBER}(?:(?:st|nd|rd|th)\b)?"
    rf"|{_COMPOUNDS}|[{UNSPACED}]|[{HIRAGANA}]+|[{KATAKANA}]+"
)
# The first branch only speeds up the usual case.
WORD = rf"[A-Za-z]++(?=[ .,?]|$)|(?! )(?:{_WORD})"
_WORDS = re.compile(WORD)
_IS_NUMBER = re.compile(r"-?\.?\d[\d.,' ]*(?:st|nd|rd|th)?")
_IS_GROUPED = re.compile(rf"-?{_GROUPED}")
_GROUP_MARK = re.compile(r"[, '](?=\d{3}|\d\d,)|\.(?=\d{3}[.,]|\d00$)")
_LATIN_ACCENT = re.compile(r"(?<=[a-zе])[\u0300-\u036f]+")
_LOOKALIKES = str.maketrans("’‘−⁄", "''-/", "\u00ad\u200b")
_RAISED = re.compile(r"(?<=\d)(?=[¹²³⁰⁴-⁹¼-¾⅐-⅞])")  # or NFKC would make 102 of 10², and 11/2 of 1½


def words(text: str) -> list[str]:
    """The normalised words of a text. In scripts without spaces, each character is one."""
    return [normalise(word) for word in _WORDS.findall(unify(text))]


def unify(text: str) -> str:
    """Give accents, full-width forms and apostrophes one encoding each."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", _RAISED.sub(" ", text)).translate(_LOOKALIKES)


def normalise(word: str) -> str:
    """One spelling for a word: no case, no Latin accents, and numbers as plain decimals."""
    if is_number(word):
        return _plain_number(word.rstrip("stndrh"))
    if word.isascii():
        return word.lower()
    bare = _LATIN_ACCENT.sub("", unicodedata.normalize("NFD", word.casefold()))
    return unicodedata.normalize("NFC", bare)


def is_number(word: str) -> bool:
    """Whether a token is written in digits."""
    return not word.isalpha() and _IS_NUMBER.fullmatch(word) is not None


def _plain_number(number: str) -> str:
    # "1.500" is read as German for 1500 and "3.141" as a decimal: decimals rarely end in 00.
    if _IS_GROUPED.fullmatch(number):
        if "," in number and "." in number and number.index(",") < number.index("."):
            number = number.replace(",", "")
        elif number.count(".") > 1:
            number = number.replace(".", "")
        else:
            number = _GROUP_MARK.sub("", number)
    number = number.replace(",", ".").replace("-.", "-0.")
    number = "0" * number.startswith(".") + number
    return number.rstrip("0").rstrip(".") if "." in number else number


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON can spell but no encoder accepts, with U+FFFD."""
    if not text.isascii():
        try:
            text.encode()  # six times as quick as a search for them
        except UnicodeEncodeError:
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def well_formed_copy(value: Any) -> Any:
    """Copy JSON-like data, with every string well formed."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, Mapping):
        return {well_formed_copy(key): well_formed_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [well_formed_copy(item) for item in value]
    return value
