import json

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from guardrail import Answer, ToolCall
from guardrail.text.reading import read
from guardrail.text.reasoning import without_reasoning

MENTIONS = [
    "The model wraps its thoughts in <think> tags. The fee is $5.",
    "It ends its thoughts with </think> and then answers. The fee is $5.",
    "It writes <think>its thoughts</think> first, between [THINK] and [/THINK].",
    "The form is <think>...</think>, and then the answer.",
    "Use `<think>` and ``a </think>``.",
    "模型用<think>和</think>包住思考。",
    '{"fee": 5, "tag": "<think>", "limit": "90 days"}',
    '{"limit": "90 days", "tag": "Done.</think>Next. <think>Hm", "fee": 5}',
    'text.split("</think>")[1]',
    "So:\n```xml\n<think>\nHm.\n</think>\n```\nThat is all.",
    "So:\n```xml\n<think>\nHm.",
]
THINKING = [
    "<think>Secret.</think>",
    " <Reasoning>Secret</reasoning>\n",
    "Secret</think>",
    "Secret `x`\n</think>\n\n",
    'Secret: "a\n```py\nx[/THINK]',
    "They ask about <think> tags. Secret.\n</think>\n",
    "<think>They ask about </think> tags. Secret.</think>",
]


@pytest.mark.parametrize("thinking", ["", *THINKING[:4], *THINKING[5:]])
@pytest.mark.parametrize("answer", MENTIONS)
def test_a_tag_that_is_only_mentioned_is_part_of_the_answer(thinking, answer):
    assert without_reasoning(thinking + answer) == answer


@pytest.mark.parametrize("thinking", THINKING)
def test_thinking_before_the_answer_is_removed(thinking):
    assert without_reasoning(f"{thinking}Paris.") == "Paris."


@pytest.mark.parametrize("answer", ["Paris.", "Paris", "Paris. ", "It is Paris ", "Paris.\n- "])
@pytest.mark.parametrize("thinking", ["<think>Secret.</think>", "[THINK]\nSecret, or"])
def test_thinking_after_the_answer_is_removed(answer, thinking):
    assert without_reasoning(answer + thinking) == answer


TEXTS = st.lists(
    st.sampled_from(["<think>", "</think>", "[THINK]", "[/THINK]", "\n```", *'`"\n .:Aa']),
    max_size=8,
).map("".join)


@seed(0)
@given(TEXTS, TEXTS)
def test_no_tag_hides_any_of_a_tool_call(text, note):
    arguments = {"before": "1", "note": f"x{note}", "after": "2"}
    answer = Answer(text, tool_calls=(ToolCall("refund", json.dumps(arguments)),))
    fields = [part.field.value for part in read(answer.content).parts if part.field]
    assert fields[-3:] == list(arguments.values())


def test_a_repeated_key_hides_none_of_a_tool_call():
    assert "900" in Answer("", tool_calls=(ToolCall("refund", '{"a": 900, "a": 1}'),)).said
