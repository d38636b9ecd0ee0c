import numpy as np
import pytest

from guardrail.detectors.pooling import by_part, said
from guardrail.text.reading import read


def worst(text, *tokens):
    """Each part's highest score, where a token's score is its place."""
    columns = {"place": np.arange(len(tokens), dtype=float)}
    return [part.score for part in by_part(tokens, columns, "max", read(text), "place")]


@pytest.mark.parametrize(
    "tokens",
    [
        (" Cats", " purr", ".", " Dogs", " bark", "."),
        ("\n\nCats", " purr", ".", " Dogs", " bark", ".\n"),
        ("Cats", " purr", ". ", "Dogs", " bark", ". STOP"),
        ("Cats", "bytes:\\xe2", ".", " Dogs", " bark", "."),
    ],
    ids=["leading space", "stripped lines", "cut at a stop string", "a token that is not text"],
)
def test_each_part_is_scored_by_its_own_tokens(tokens):
    assert worst("Cats purr. Dogs bark.", *tokens) == [2, 5]


def test_thinking_is_not_pooled():
    tokens = ("<think>", "Dogs", "?", "</think>", "\n", "Cats", " purr", ".")
    columns = {"doubt": np.array([1, 1, 1, 1, 1, 0, 0, 0.0])}
    assert said(tokens) == [5, 6, 7]
    for text in ("".join(tokens), "Cats purr."):
        assert [part.score for part in by_part(tokens, columns, "max", read(text), "doubt")] == [0]


def test_a_courtesy_gets_no_score():
    assert worst("Hello! Cats purr.", "Hello", "!", " Cats", " purr", ".") == [4]


def test_a_part_that_no_token_wrote_gets_the_score_of_the_whole():
    assert worst("Cats purr. Dogs bark.", "Cats", " purr", ".") == [2, 2]


def test_pooling_by_doubt_follows_the_doubtful_word_of_each_part():
    tokens = ("The", " cat", " purrs", ".", " The", " dog", " barks", ".")
    columns = {"surprise": np.array([0.9, 0.2, 0, 0, 0.9, 0, 0.6, 0])}
    parts = by_part(tokens, columns, "doubt", read("".join(tokens)), "surprise")
    assert [part.signals["surprise"] for part in parts] == pytest.approx([0.2, 0.6])
