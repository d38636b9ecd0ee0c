"""The things that an English sentence says are in a picture. Any noun may be one."""

import re
import threading
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from importlib.resources import files
from itertools import groupby
from typing import Any, NamedTuple

from guardrail.text.language import language

_TOKEN = re.compile(r'"[^"]*"|“[^”]*”|n[\'’]t\b|[\'’]s\b|[^\W_]+?(?=n[\'’]t\b)|\w+(?:-\w+)*|\S')
_LOADING = threading.Lock()
_NOUNS = ("NN", "NNS")
_DETERMINERS = ("DT", "PRP$", "POS", "CD")
_ADJECTIVES = ("JJ", "JJR", "JJS", "VBN")
_SINGULAR = ("a", "an", "one", "another", "each", "this")


class _Word(NamedTuple):
    text: str
    tag: str
    """Its part of speech, as in the Penn Treebank."""


def things(sentence: str) -> list[str]:
    """Each noun with the nouns before it, such as "clock tower": in order, once, in lower case.

    What is denied, or quoted as writing, is not among them.
    """
    runs = groupby(_affirmed(_tagged(sentence)), lambda word: word.tag in _NOUNS)
    # A "kitchen scene" shows a kitchen.
    names = ([w.text for w in run if _is_a_thing(w.text)] for is_noun, run in runs if is_noun)
    return list(dict.fromkeys(" ".join(nouns[-3:]) for nouns in names if nouns))


@cache
def tagger() -> Any:
    """TextBlob's, which gives each word its commonest tag. Importing it takes seconds."""
    with _LOADING:
        parser = import_module("textblob.en").parser
        parser.find_tags(["word"])  # its lexicon loads lazily, and a second thread would see half
    return parser


def _tagged(sentence: str) -> list[_Word]:
    tokens = [token.lower().replace("’", "'") for token in _TOKEN.findall(sentence)]
    words = [
        _Word(text, tag if text[0].isalpha() or text == "'s" or tag == "CD" else text[0])
        for text, tag in tagger().find_tags(tokens)
    ]
    for at, word in enumerate(words):
        after = words[at + 1] if at + 1 < len(words) else _Word("", "")
        words[at] = word._replace(tag=_in_place(words[max(at - 6, 0) : at], word, after))
    return words


def _in_place(before: Sequence[_Word], word: _Word, after: _Word) -> str:
    """The word's tag here: "a sink" is no verb, and "the room features a bed" has one."""
    last = before[-1].tag if before else "."
    opener = next((w for w in reversed(before) if w.tag not in (*_ADJECTIVES, "NN")), None)
    is_opened = opener is not None and opener.tag in _DETERMINERS
    is_opened = is_opened and before[-1].text not in (
        "that",
        "this",
        "these",
        "both",
        "some",
        "all",
    )
    is_listed = last in (".", ",", "CC", "IN") and after.tag in ("", ".", ",", ":", "CC")
    if word.text in language("en").grammar:
        return "DT" if word.tag in _NOUNS else word.tag
    if (
        word.tag in ("VB", "VBP")
        and after.text != "out"
        and (is_opened or is_listed or last in ("NN", "JJ"))
    ):
        return "NN"
    if word.tag == "VBZ" and (is_listed or (is_opened and last != "NN")):
        return "NNS"
    if word.text in _lists()["naming_adjectives"] and (is_opened or after.tag in _NOUNS):
        return "NN"
    if word.tag == "JJ" and before and before[-1].text in ("a", "an") and after.tag in (".", "IN"):
        return "NN"
    is_one = opener is not None and opener.text in _SINGULAR
    if word.tag == "NNS" and last == "NN" and (is_one or after.tag in (*_DETERMINERS, "JJ")):
        return "VBZ"
    return word.tag


def _affirmed(words: Sequence[_Word]) -> Iterator[_Word]:
    """The words, but those from a "no" or "without" to the end of its clause."""
    english, is_denied = language("en"), False
    for at, word in enumerate(words):
        if word.text in english.negations or word.text in ("n't", "without"):
            is_denied = [each.text for each in words[at + 1 : at + 2]] != ["only"]
        elif word.text in english.conjunctions or _ends_a_denial(words[at : at + 8]):
            is_denied = False
        yield word._replace(tag="") if is_denied else word


def _ends_a_denial(words: Sequence[_Word]) -> bool:
    """Whether the first word does. The commas of "no cars, vans or buses" do not."""
    if words[0].text == ",":
        return not any(word.text in ("or", "nor") for word in words)
    return words[0].text in (";", ":", "and", "just", "only")


def _is_a_thing(noun: str) -> bool:
    lists = _lists()
    forms = {noun, noun.removesuffix("s"), noun.removesuffix("es"), re.sub("ies$", "y", noun)}
    if len(noun) < 2 or not forms.isdisjoint(lists["no_things"]):
        return False
    is_abstract = any(form.endswith(tuple(lists["abstract_endings"])) for form in forms)
    return not is_abstract or not forms.isdisjoint(lists["things_all_the_same"])


@cache
def _lists() -> dict[str, frozenset[str]]:
    source = files("guardrail.detectors") / "things.toml"
    lists = tomllib.loads(source.read_text(encoding="utf-8"))
    return {name: frozenset(words.split()) for name, words in lists.items()}
