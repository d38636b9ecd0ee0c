import json
import re

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from guardrail.checkers.prompts import by_sources
from guardrail.text.parts import Role
from guardrail.text.reading import read
from guardrail.text.reasoning import without_reasoning

PIECES = [
    *("\n", "\n\n", "\r\n", "\r", " ", "\t", "\u2028", "\x00", "\x85", "\ufeff", "\ud83d"),
    *("- ", "1. ", "# ", "> ", "```", "| a | b |\n|---|---|\n", "|", "**", "`", "[1]", "---"),
    *("{", "}", "[", "]", '"k": ', '"v"', ",", "<think>", "</think>", "\\boxed{4}", "<b>"),
    *(
        "It costs $5. ",
        "Dr. Öz left. ",
        "e\u0301",
        "👩‍👩‍👧",
        "𝒳",
        "東京です。",
        "هل هو؟ ",
        "İ",
        "ﬁ",
        "½",
    ),
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=8), max_size=20).map("".join)


def stated(text, question=""):
    return [text[part.start : part.end] for part in read(text, question).statements]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Lee paid $4.50. It was Jan. 5.", ["Dr. Lee paid $4.50.", "It was Jan. 5."]),
        ("## Steps\n\n1. Open the lid.\n2. Press Reset.", ["Open the lid.", "Press Reset."]),
        ("| Plan | Price |\n|---|---|\n| Pro | $12 |", ["| Pro | $12 |"]),
        ('{"a": 1, "b": {"c": [true]}}', ['"a": 1', "true"]),
        ("It is $5. [1] Tax is 9%.[2][3]", ["It is $5. [1]", "Tax is 9%.[2][3]"]),
        ("Hello! It opens at 9. Anything else?", ["It opens at 9."]),
        ("<think>Is it 8?</think>It opens at 9.", ["It opens at 9."]),
        ("<think>It may be 8, or", []),
        ("東京は首都です。人口は1400万人です。", ["東京は首都です。", "人口は1400万人です。"]),
        ("👩‍👩‍👧 𝒳 is 5. Cafe\u0301s shut at 6.", ["👩‍👩‍👧 𝒳 is 5.", "Cafe\u0301s shut at 6."]),
    ],
)
def test_a_draft_is_cut_into_what_it_states(text, expected):
    assert stated(text) == expected


def test_a_block_of_code_is_one_part():
    [part] = read("```python\nx = 1\n\nprint(x). Done.\n```").statements
    assert part.is_code and "x = 1" in part.text and "Done." in part.text


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("3 × 4 = 12. 12 + 5 = 17.\n\nFinal answer: 17", "17"),
        (r"Half of it is left, so we get $\boxed{\dfrac{1}{2}}$.", "1/2"),
        ("6 * 12 = 72\n\n#### 72", "72"),
        (json.dumps({"reasoning": "First 3, then 9.", "answer": "27"}), "27"),
    ],
)
def test_only_the_result_of_a_worked_answer_is_stated(text, result):
    reading = read(text)
    assert [part.text for part in reading.statements] == [result]
    assert reading.is_worked or len(reading.parts) == 1


@pytest.mark.parametrize(
    "text",
    [
        '{"total": 418, "paid": tr',
        "```python\nprint(418)",
        "| a | 418\n|--",
        "**It is [418](",
        "and then it went on to 418 " * 2000,
        "418 ÷ ≈ §§",
        "[" * 500 + "418" + "]" * 500,
        "> " * 200 + "418",
        "<div>418</div>",
        "[a]: 418",
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_parsed_is_still_checked(text):
    assert any("418" in part for part in stated(text))


@given(TEXTS)
def test_parts_lie_in_order_inside_any_text(text):
    edges = [at for part in read(text).parts for at in (part.start, part.end)]
    assert edges == sorted(edges) and all(0 <= at <= len(text) for at in edges)


@given(TEXTS.filter(lambda text: "think>" not in text), TEXTS)
def test_offsets_find_a_sentence_whatever_stands_before_it(before, after):
    text = f"{before}\n\nThe fee is 7391 euros.\n\n{after.replace('</think>', '')}"
    at = text.index("7391")
    [part] = [each for each in read(text).parts if each.start <= at < each.end]
    assert "7391" in text[part.start : part.end]
    assert part.role in (Role.STATEMENT, Role.WORKING)


MARKUP = [
    *("\n", "\n\n", "\r", " ", "    ", "- ", "1. ", "# ", "> ", "|", "\n|---|---|\n", "---", ". "),
    *("```", "\n```", "\n~~~", "\n```json", "\n```\n", "`", "**", "[@]: ", "<!--", "Hello!"),
    *("<think>", "</think>", "{", "}", '\n{"@": "Hello"}\n', '\n["@", {"@": []}]', "@ @", "@ @"),
]


@seed(0)
@settings(max_examples=1000, deadline=None)
@given(st.lists(st.sampled_from(MARKUP), max_size=12).map("".join))
def test_the_judge_is_shown_all_that_is_served_but_language_tags_and_list_numerals(template):
    first, *rest = template.split("@")
    draft = first + "".join(f"w{number}x{after}" for number, after in enumerate(rest))
    reading = read(draft)
    shown = "" if reading.only_greets else " ".join(by_sources([], reading).parts.values())
    served = re.sub(r"(?m)(?:```|~~~) *\w+ *(?=\r|$)", "", without_reasoning(draft))
    assert all(word in shown for word in re.findall(r"w\d+x", served))


@pytest.mark.parametrize("rest", ["", "\n```", '\n{"a": 1}\n```', '\n{"a": 1}', "\nx = 1\n```"])
@pytest.mark.parametrize("line", ["the limit is 90 days", "期限は九十日です", "90"])
def test_text_on_the_opening_line_of_a_fence_is_checked(line, rest):
    assert any(line in part for part in stated(f"Hello!\n```{line}{rest}"))


@pytest.mark.parametrize(
    "text", ["Thanks! ✅", "Hi! $$$", "Hello!\n\n👎", '{"approved": "Thanks"}']
)
def test_a_greeting_with_a_symbol_or_a_key_is_more_than_a_greeting(text):
    assert not read(text).only_greets
