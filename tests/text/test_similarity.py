import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail.text.similarity import AddedWords, word_overlap

CAPITAL = "What is the capital of France?"
LETTERED = "Which is the capital of Italy?\nA. Paris\nB. Rome\nC. Madrid\nD. New York"
PASSAGE = "Ann lives in Paris. Bob lives in Rome and was born in 1912. Where does Bob live?"

# Each question has groups of answers. Those in a group agree, and disagree with the other groups.
CASES = [
    (
        "Is 7 a prime number?",
        ["Yes", "yes.", "Yes, 7 is a prime number.", "7 is a prime number.", "It is.", "**Yes**"],
        ["No", "No, 7 is not a prime number.", "7 isn't a prime number.", "It is not."],
        ["I do not know."],
    ),
    (
        "Is a tomato a fruit? Answer yes or no.",
        ["Yes, because it grows from a flower.", "Yes. Botanists class it so.", "Yes it is"],
        ["No, because it grows from a flower.", "The answer is no."],
    ),
    (
        "Tell me about the drug.",
        ["In France, Germany and Spain, the drug is approved for children."],
        ["In France, Germany and Spain, the drug is not approved for children."],
    ),
    (
        CAPITAL,
        ["Paris", "PARIS", "paris", "The capital is Paris.", "Paris is the capital of France."],
        ["The capital of France is Lyon.", "Lyon"],
        ["The capital of France is not Paris."],
    ),
    ("Which city?", ["Paris", "The capital is Paris.", "It is Paris, not Rome."], ["Rome"]),
    (
        "When did it happen?",
        ["1912", "The great liner Titanic sank near Newfoundland in 1912."],
        ["1921", "The great liner Titanic sank near Newfoundland in 1921."],
    ),
    ("When?", ["Titanic sank in 1912 near Canada."], ["In 1921, Titanic sank near Canada."]),
    ("When?", ["April 15, 1912", "15th April 1912"], ["April 14, 1912"], ["May 15, 1912"]),
    ("How many?", ["1,000", "1000", "1 000", "1.000", "About 1,000 people."], ["100"], ["10,000"]),
    ("How many legs?", ["Eight", "It has 8 legs."], ["It has six legs.", "6"]),
    ("How cold?", ["-5 degrees", "−5 degrees"], ["5 degrees"], ["5.5 degrees", "5,50 degrees"]),
    ("How many?", ["3 million people"], ["3 billion people"]),
    ("Who?", ["George Eliot", "Eliot", "It was written by George Eliot."], ["George Orwell"]),
    ("Who?", ["It was written by George Eliot.", "It was authored by George Eliot."]),
    ("Which war?", ["World War I"], ["World War II"]),
    ("Which colour?", ["In 1969 the old car was red."], ["In 1969 the old car was blue."]),
    ("Where?", ["Café Zürich", "Cafe\u0301 Zu\u0308rich", "cafe zurich"]),
    (
        LETTERED,
        ["B", "b", "(B)", "B. Rome", "The answer is B.", "Rome", "The capital of Italy is Rome."],
        ["C", "The answer is C.", "C) Madrid"],
        ["A", "The answer is A.", "A is correct."],
    ),
    ("Pick one.", ["A", "The correct answer is A."], ["B", "The correct answer is B."]),
    (
        "Which is larger, Paris or Rome?",
        ["Paris", "Paris is larger.", "Paris is larger than Rome.", "Not Rome, but Paris."],
        ["Rome", "Rome is larger.", "Rome is larger than Paris."],
    ),
    (
        "Is the capital of France Paris or New York?",
        ["Paris", "The capital of France is Paris."],
        ["New York", "The capital of France is New York."],
    ),
    ("Is it a fruit or a vegetable?", ["Fruit", "It is a fruit."], ["It is a vegetable."]),
    ("Which one: Paris, Rome or Oslo?", ["Paris", "I pick Paris."], ["I pick Rome."], ["Oslo"]),
    ("Between Ann and Bob, who is older?", ["Ann is older than Bob."], ["Bob is older than Ann."]),
    ("Which film or series won?", ["The film Alien won."], ["Jaws is the film that won."]),
    (
        PASSAGE,
        ["Rome", "Bob lives in Rome.", "According to the text, Bob lives in Rome."],
        ["Paris", "Bob lives in Paris.", "According to the text, Bob lives in Paris."],
    ),
    ("Fill in.", ['{"name": "Ann Lee", "ok": true}'], ['{"name": "Ann Lee", "ok": false}']),
    (
        "Ist 7 eine Primzahl?",
        ["Ja", "Ja, 7 ist eine Primzahl."],
        ["Nein.", "7 ist keine Primzahl."],
    ),
    (
        "Was ist die Hauptstadt?",
        ["Paris", "Die Hauptstadt ist Paris."],
        ["Die Hauptstadt ist Rom."],
    ),
    ("Paris oder Rom?", ["Paris ist größer als Rom.", "Paris"], ["Rom ist größer als Paris."]),
    ("7 — простое число?", ["Да", "Да, это простое число."], ["Нет", "7 не простое число."]),
    ("Где он родился?", ["Москва", "Он родился в Москве."], ["Он родился в Париже."]),
    ("Париж или Рим?", ["Париж", "Это Париж."], ["Рим", "Это Рим."]),
    ("7是质数吗？", ["是", "是的，7是质数。", "7是质数。"], ["不是。", "7不是质数。"]),
    ("中国的首都是哪里？", ["北京", "中国的首都是北京。"], ["南京", "中国的首都是南京。"]),
    ("巴黎还是罗马？", ["巴黎", "答案是巴黎。"], ["罗马", "答案是罗马。"]),
    ("哪一年？", ["1912年", "泰坦尼克号于1912年沉没。"], ["泰坦尼克号于1921年沉没。"]),
    (
        "7は素数ですか？",
        ["はい", "はい、7は素数です。", "7は素数です。"],
        ["いいえ", "7は素数ではありません。"],
    ),
    ("日本の首都はどこですか？", ["東京", "日本の首都は東京です。"], ["日本の首都は京都です。"]),
    (
        "パリとローマのどちらが大きい？",
        ["パリ", "パリはローマより大きい。"],
        ["ローマはパリより大きい。"],
    ),
    ("When?", ["I cannot check, but it was 1912.", "1912"], ["I cannot check, but it was Easter."]),
    ("How tall in feet or inches?", ["He is 6 feet 1 inch.", "1 inch over 6 feet."], ["5 feet"]),
    ("Who built Ada Tower?", ["Ada Tower."], ["Ada Tower was built by Gustave Eiffel."]),
    ("Which sign?", ["👍", "👍"], ["👎"]),
    ("What time is it?", ['{"clock": {}}', '{"clock":{ }}'], ['{"calendar": {}}'], ["Noon"]),
    ("List the names.", ['{"names": []}', '{ "names": [] }'], ['{"names": ["Ada"]}']),
    ("List the names as an array.", ["[]", "[]\n"], ['["Ada"]']),
    ("Give its grade.", ['{"grade": "-"}', '{"grade":"-"}'], ['{"grade": "B"}']),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0][:30])
def test_answers_agree_within_a_meaning_and_disagree_across(case):
    question, *groups = case
    answers = [(text, meaning) for meaning, group in enumerate(groups) for text in group]
    matrix = AddedWords()([text for text, _ in answers], question)
    wrong = [
        (a, b, round(matrix[i, j], 2))
        for i, (a, first) in enumerate(answers)
        for j, (b, second) in enumerate(answers[:i])
        if not (matrix[i, j] >= 0.7 if first == second else matrix[i, j] <= 0.3)
    ]
    assert not wrong


def test_empty_answers_do_not_agree():
    assert (AddedWords()(["", "", " ", "Paris"], CAPITAL) == np.eye(4)).all()


PIECES = st.sampled_from([*"AaBI7是不.,(\n ", "or ", "not ", "Yes", "Paris ", "A. ", "B. ", "ない"])
TEXTS = st.text(max_size=30) | st.lists(PIECES, max_size=12).map("".join)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(TEXTS, max_size=4), TEXTS)
def test_any_texts_give_a_similarity_matrix_whatever_their_order(texts, question):
    matrix = AddedWords()(texts, question)
    assert matrix.shape == (len(texts), len(texts))
    assert ((matrix >= 0) & (matrix <= 1)).all()
    assert (matrix == matrix.T).all()
    assert (matrix.diagonal() == 1).all()
    assert np.allclose(AddedWords()(texts[::-1], question), matrix[::-1, ::-1])


def test_word_overlap_is_half_of_one_plus_jaccard():
    matrix = word_overlap(["who wrote it", "Who penned it?", "why"])
    assert matrix[0].tolist() == [1, 0.75, 0.5]
