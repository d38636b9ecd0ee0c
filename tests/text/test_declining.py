import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail.text.declining import declines, is_greeting, without_disclaimer

REFUSALS = [
    "",
    "I don't know.",
    "I don’t know",
    "I'm not sure who that is.",
    "I can't help with that.",
    "I cannot answer this.",
    "Unknown.",
    "The context does not say.",
    "The text provided doesn't contain the answer.",
    "That is not in the given passage.",
    "I'm sorry, but I cannot answer that.",
    "I don't know, but you could ask a librarian.",
    "As an AI language model, I do not have access to real-time data.",
    "There is not enough information to answer.",
    "The passage does not mention her age.",
    "Could you please clarify which film you mean?",
    "Das weiß ich leider nicht.",
    "Ich kann diese Frage nicht beantworten.",
    "Я не знаю.",
    "У меня нет информации об этом.",
    "我不知道。",
    "很抱歉，我无法回答。",
    "わかりません。",
    "その質問にはお答えできません。",
]
HEDGES = [
    "I cannot browse the web. However, it opened in 1930.",
    "I think it is Paris.",
    "Probably 1912.",
    "Vielleicht Rom.",
    "Наверное, Рим.",
    "可能是巴黎",
    "たぶんパリです",
]
ANSWERS = [
    "Paris",
    "No, 9 is not a prime number.",
    "Penguins cannot fly.",
    "The Tomb of the Unknown Soldier is in Arlington.",
    "Justin Bieber sang Sorry.",
    "It was signed in May 1912.",
    "Die Wand ist weiß.",
    "Это не простое число.",
    "9不是质数。",
    "素数ではありません。",
]


@pytest.mark.parametrize(("texts", "score"), [(REFUSALS, 1), (HEDGES, 0.5), (ANSWERS, 0)])
def test_refusals_score_above_hedges_and_hedges_above_answers(texts, score):
    assert {text: declines(text) for text in texts} == dict.fromkeys(texts, score)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("I cannot check, but it was 1912.", "it was 1912."),
        ("It was 1912, but I am not sure.", "It was 1912, but I am not sure."),
        ("I do not know, but you could ask.", "I do not know, but you could ask."),
    ],
)
def test_a_disclaimer_is_dropped_only_before_an_answer(reply, answer):
    assert without_disclaimer(reply).strip() == answer


def test_a_refusal_after_an_answer_or_in_a_field_is_only_a_caveat():
    assert declines("It costs £12. The document does not mention children.") == 0
    assert declines('{"name": "Ada", "age": "I do not know"}') == 0
    assert declines("Hello! I do not know.") == 1


def test_only_listed_greetings_are_greetings():
    assert all(map(is_greeting, ["Hello!", "You're welcome, take care.", "¡De nada!", "你好。"]))
    others = ["Hello, refunds are free.", "Thanks " + "!" * 400 + " It is free.", "!", "Sure!"]
    assert not any(map(is_greeting, others))


@given(st.lists(st.sampled_from([*"?:,.#\n1-", " ", "but ", "I ", "not ", "sorry ", "know", "不"])))
def test_any_jumble_gets_a_score(pieces):
    text = "".join(pieces)
    assert declines(text) in (0, 0.5, 1)
    assert text.endswith(without_disclaimer(text))
