import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail.text.parts import part_scores, sentences
from guardrail.text.similarity import AddedWords

LIFE = (
    "Dr. Marie Curie was a physicist and chemist. She was born in Warsaw in {}. "
    "She discovered polonium and radium. She won two Nobel Prizes."
)
RETOLD = (
    "Marie Curie was a chemist and physicist. She won two Nobel Prizes, and she discovered "
    "radium and polonium. In {} she was born in Warsaw."
)


def scores(draft, others):
    parts = part_scores(draft, others, "Who was Marie Curie?", AddedWords())
    return {part.label: part.score for part in parts}


@pytest.mark.parametrize("other", [LIFE, RETOLD])
def test_only_the_sentence_with_the_unstable_fact_scores_high(other):
    stable = scores(LIFE.format(1867), [other.format(1867)] * 2)
    unstable = scores(LIFE.format(1867), [other.format(1871), other.format(1859)])
    assert max(stable.values()) < 0.3
    assert unstable.pop("sentence 2") > 0.7
    assert max(unstable.values()) < 0.3


def test_a_pleasantry_that_only_the_draft_has_is_not_an_unstable_fact():
    draft = f"Sure! {LIFE.format(1867)} Let me know if you need more."
    assert max(scores(draft, [LIFE.format(1867)]).values()) == 0


def person(year=1867, prizes=("physics", "chemistry"), city="Warsaw"):
    return json.dumps({"born": {"year": year, "city": city}, "prizes": prizes})


def test_only_the_unstable_field_scores_high():
    others = [
        person(1871, city="warsaw"),
        f"```json\n{person(1867.0, ['chemistry', 'physics'])}\n```",
    ]
    assert scores(person(), others) == {
        "born.year": 0.5,
        "born.city": 0,
        "prizes[0]": 0,
        "prizes[1]": 0,
    }


def test_a_missing_field_or_an_answer_that_is_not_json_supports_nothing():
    assert scores('{"a": "x", "b": ""}', ["{}", "I cannot say."]) == {"a": 1, "b": 1}


def test_json_nested_too_deeply_is_read_as_prose():
    assert list(scores("[" * 5000 + "]" * 5000, ["no"])) == ["sentence 1"]


def test_sentences_end_at_stops_and_lines_but_not_at_abbreviations():
    text = "J. K. Rowling wrote it. It cost 3.50 dollars!\n1. One\n2. Two\n巴黎。罗马。"
    assert [sentence.strip() for sentence in sentences(text)] == [
        "J. K. Rowling wrote it.",
        "It cost 3.50 dollars!",
        "1. One",
        "2. Two",
        "巴黎。",
        "罗马。",
    ]


@settings(derandomize=True, deadline=None)
@given(st.text("aB1.!。 \n"))
def test_sentences_join_up_to_the_text(text):
    assert "".join(sentences(text)) == text
