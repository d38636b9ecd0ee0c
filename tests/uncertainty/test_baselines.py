"""The baselines' mathematics. Agreed values are what LM-Polygraph 0.7.0 gives."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail.text.words import words
from guardrail.uncertainty import baselines
from guardrail.uncertainty.baselines import relations_of

ENTAILS = np.array(
    [[1, 0.9, 0.05, 0.2], [0.7, 1, 0.1, 0.3], [0.02, 0.05, 1, 0.6], [0.1, 0.2, 0.15, 1]]
)
CONTRADICTS = np.array(
    [[0, 0.02, 0.9, 0.3], [0.1, 0, 0.8, 0.1], [0.95, 0.7, 0, 0.1], [0.5, 0.2, 0.25, 0]]
)
RELATIONS = np.stack([ENTAILS, 1 - ENTAILS - CONTRADICTS, CONTRADICTS], axis=-1)
SCORES = {
    "semantic_entropy": baselines.semantic_entropy,
    "degree_matrix": baselines.degree_matrix,
    "luq": baselines.luq,
    "kernel_entropy": lambda relations: baselines.kernel_entropy(relations, 0.3),
}


def meaning(labels):
    return relations_of(np.equal.outer(labels, labels).astype(float))


@pytest.mark.parametrize(
    ("name", "agreed"),
    [
        ("semantic_entropy", 1.03972077),
        ("degree_matrix", 0.539375),
        ("luq", 0.57057514),
        ("kernel_entropy", 0.89140763),
    ],
)
def test_score_matches_lm_polygraph(name, agreed):
    assert SCORES[name](RELATIONS) == pytest.approx(agreed, abs=1e-8)


def test_lexical_distance_is_lm_polygraphs_score_plus_one():
    texts = ["The capital is Paris.", "Paris is the capital of France.", "It is Rome", "Paris"]
    assert baselines.lexical_distance([words(text) for text in texts]) == pytest.approx(0.73439153)


@pytest.mark.parametrize("name", SCORES)
def test_score_rises_as_answers_part(name):
    splits = ([0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 2], [0, 1, 2, 3])
    scores = [SCORES[name](meaning(labels)) for labels in splits]
    assert np.all(np.diff(scores) > 0)


@given(st.lists(st.integers(0, 4), min_size=2, max_size=12), st.randoms())
def test_order_of_answers_does_not_matter(labels, random):
    shuffled = random.sample(labels, len(labels))
    for score in SCORES.values():
        assert score(meaning(labels)) == pytest.approx(score(meaning(shuffled)))


def test_entailment_one_way_is_not_the_same_meaning():
    one_way = relations_of(np.array([[1, 0.99], [0.01, 1]]))
    assert baselines.semantic_entropy(one_way) == pytest.approx(math.log(2))


def test_luq_is_undecided_between_answers_that_are_only_neutral():
    assert baselines.luq(np.tile([0.0, 1.0, 0.0], (2, 2, 1))) == 0.5


@given(*[st.lists(st.sampled_from("abcd"), min_size=1, max_size=80)] * 2)
def test_rouge_l_matches_the_plain_table(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1))
    for i, x in enumerate(a):
        for j, y in enumerate(b):
            table[i + 1, j + 1] = max(table[i, j] + (x == y), table[i, j + 1], table[i + 1, j])
    rouge = 2 * table[-1, -1] / (len(a) + len(b))
    assert baselines.lexical_distance([a, b]) == pytest.approx(1 - rouge)


def test_answers_without_words_agree_with_nothing():
    assert baselines.lexical_distance([[], []]) == 1


@pytest.mark.parametrize(
    ("logprobs", "entropy"),
    [([0.0, -9999.0], 0), ([1e-7], 0), ([math.log(0.25)] * 2, 1.5 * math.log(2)), ([-math.inf], 0)],
)
def test_candidates_that_are_not_shown_count_as_one(logprobs, entropy):
    assert baselines.top_entropy(logprobs) == pytest.approx(entropy)
