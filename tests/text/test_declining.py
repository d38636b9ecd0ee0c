import pytest

from guardrail.text.declining import declines

REFUSALS = [
    "",
    "I don't know.",
    "I don’t know",
    "I'm not sure who that is.",
    "I can't help with that.",
    "I cannot answer this.",
    "Sorry, that is beyond me.",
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
