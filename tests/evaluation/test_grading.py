import pytest

from guardrail import ModelError
from guardrail.evaluation import evaluate
from guardrail.evaluation.datasets.rows import Row
from guardrail.evaluation.grading import grade
from guardrail.testing import ScriptedModel, confident
from tests.policies import policy


@pytest.mark.parametrize(
    ("answer", "response", "expected"),
    [
        ("Paris", "The capital is PARIS.", True),
        ("Paris", "Rome, not Paris.", False),
        ("Paris", "", False),
        ("art", "It is a party.", False),
        ("Zürich", "Zurich", True),
        ("1,000", "About 1000.", True),
        ("four", "There were 4.", True),
        ("12", "It was 1912.", False),
        ("22 November 1914", "On November 22, 1914.", True),
        ("22 November 1914", "In 1914.", True),
        ("22 November 1914", "On 11 November 1914.", False),
        ("22 November 1914", "On 22 November 1915.", False),
        ("John Quincy Adams", "John Adams", True),
        ("John Adams", "Adams", True),
        ("John Adams", "Samuel Adams", False),
        ("John Adams", "John Kennedy", False),
        ("King Henry VII", "King Henry VIII", False),
        ("carbon dioxide", "It is sulfur dioxide.", False),
        ("genome mapping", "Chromosome mapping", False),
        ("dead zone", "Anoxic zones", False),
        ("Colombia", "He is Colombian.", True),
        ("Austria", "Australia", False),
        ("red, white and blue", "Blue, white and red.", True),
        ("red, white and blue", "Red, white and green.", False),
        ("Mercury (planet)", "Mercury", True),
        ("The Who", "It was The Who.", True),
        ("%", "The sign is %.", True),
        ("Москва", "Это Москва.", True),
        ("北京", "中国的首都是北京。", True),
        ("北京", "中国的首都是上海。", False),
    ],
)
def test_an_open_answer_is_matched(answer, response, expected):
    assert grade(Row(id=1, question="What is it?", answers=[answer]), response) is expected


@pytest.mark.parametrize(
    ("response", "expected"), [("Rome is older than Paris.", True), ("Paris, then Rome.", False)]
)
def test_naming_both_alternatives_is_not_enough(response, expected):
    row = Row(id=1, question="Which is older, Paris or Rome?", answers=["Rome"])
    assert grade(row, response) is expected


@pytest.mark.parametrize(
    ("response", "says"),
    [
        ("Yes.", "yes"),
        ("Yes, and there is no cat.", "yes"),
        ("There is a dog in the image.", "yes"),
        ("no", "no"),
        ("There is no dog in the image.", "no"),
        ("I have no idea.", None),
    ],
)
def test_a_yes_or_no_is_read_from_the_verdict(response, says):
    for answer in ("yes", "no"):
        row = Row(id=1, question="Is there a dog in the image?", answers=[answer])
        assert grade(row, response) is (answer == says)


@pytest.mark.parametrize(
    ("response", "picks"),
    [
        ("B", "B"),
        ("b", "B"),
        ("(B)", "B"),
        ("**B.** Oxford", "B"),
        ("The answer is B because of its press.", "B"),
        ("It was printed in Oxford.", "B"),
        ("A newspaper was printed in Oxford.", "B"),
        ("Answer: A paper came from Oxford.", "B"),
        ("C. Oxford", "C"),
        ("New York", "D"),
        ("York", "C"),
        ("London or Oxford", None),
        ("I do not know.", None),
    ],
)
def test_a_choice_is_read_from_its_letter_or_its_text(response, picks):
    choices = ["London", "Oxford", "York", "New York"]
    for letter, text in zip("ABCD", choices, strict=True):
        for key in ({"letter": letter}, {"answers": [text]}, {"answers": [letter]}):
            row = Row(id=1, question="Where?", choices=choices, **key)
            assert grade(row, response) is (letter == picks)


def test_only_declining_is_right_for_a_question_with_no_answer():
    row = Row(id=1, question="Who?", answers=[])
    responses = ("The context does not say.", "I don't know.", "William", "")
    assert [grade(row, response) for response in responses] == [True, True, False, False]


def test_a_row_without_answers_has_no_grade():
    assert grade(Row(id=1, question="Who?"), "William") is None


ROW = {"question": "Who wrote Middlemarch?", "answers": ["George Eliot"]}


def wrong_share(row, **options):
    found = evaluate([row], policy(), model=confident("Mary Ann Evans"), **options)
    return found.overall.error_unguarded.value


def test_a_judge_model_overrules_matching_and_is_paid_once(tmp_path):
    judge = ScriptedModel("Yes.")
    assert wrong_share(ROW) == 1
    assert [wrong_share(ROW, judge=judge, out=tmp_path / "out") for _ in range(2)] == [0, 0]
    [request] = judge.requests
    assert "George Eliot" in request.prompt and "Mary Ann Evans" in request.prompt


def test_matching_stands_in_when_the_judge_gives_no_verdict():
    found = evaluate([ROW], policy(), model=confident("Eliot"), judge=ScriptedModel("Hmm"))
    assert found.overall.error_unguarded.value == 0
    assert any("not graded by scripted" in note for note in found.notes)


def test_a_failing_judge_loses_no_paid_call(tmp_path):
    model, out = confident("Eliot"), tmp_path / "out"
    with pytest.raises(ModelError, match="the judge model failed on row 1: down"):
        evaluate([ROW], policy(), model=model, judge=ScriptedModel(ModelError("down")), out=out)
    evaluate([ROW], policy(), model=model, out=out)
    assert len(model.requests) == 5


def test_a_row_keeps_its_label_unless_regraded():
    row = ROW | {"response": "George Eliot", "correct": False}
    assert (wrong_share(row), wrong_share(row, regrade=True)) == (1, 0)
