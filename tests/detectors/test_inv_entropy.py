import json

import pytest

from guardrail import Guard
from guardrail.testing import ScriptedModel
from tests.policies import policy

LIFE = "Curie was a chemist. She was born in Warsaw in {}. She discovered radium."


def signals(question, draft, *probes):
    return Guard(policy(), model=ScriptedModel(draft, probes)).ask(question).signals


def test_refusals_in_words_are_not_agreement():
    found = signals("Who wrote Middlemarch?", "I do not know.")
    assert (found["disagreement"], found["declined"], found["evasive"]) == (1, 1, 1)


def test_a_steady_denial_is_evasive_though_the_probes_agree():
    found = signals("Who wrote Middlemarch?", "There is no such novel.")
    assert (found["disagreement"], found["evasive"]) == (0, 1)


@pytest.mark.parametrize(("probe", "disagreement"), [("Rome", 0), ("Paris", 1), ("A", 1)])
def test_a_letter_is_compared_with_the_text_of_its_option(probe, disagreement):
    prompt = "What is the capital of Italy?\nA. Paris\nB. Rome\n\nAnswer with a letter."
    assert signals(prompt, "B", probe)["disagreement"] == disagreement


def test_two_names_from_one_passage_disagree():
    prompt = "Ann lives in Paris and Bob in Rome.\n\nWhere does Bob live?"
    found = signals(prompt, "The text says he resides in Rome.", "Paris is where he resides.")
    assert found["disagreement"] > 0.7


@pytest.mark.parametrize(
    "answer",
    [LIFE.format, lambda year: json.dumps({"name": "Curie", "born": year, "alive": False})],
)
def test_one_unstable_fact_raises_the_scores_of_the_whole_answer(answer):
    stable = signals("Who was Curie?", answer(1867))
    unstable = signals("Who was Curie?", answer(1867), answer(1871), answer(1859))
    assert stable["worst_part"] == stable["disagreement"] == 0
    assert min(unstable["worst_part"], unstable["disagreement"]) > 0.7
