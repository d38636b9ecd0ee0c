"""GAAP, with the real WordNet and embedding model."""

import random

import pytest

from guardrail import Guard, Policy, PolicyError
from guardrail.adapters.gaap import GAAP, find_wordnet, related
from guardrail.testing import confident
from guardrail.text.words import words
from tests.policies import policy

QUESTION = "Which river flows through the largest city of Egypt?"


@pytest.fixture
def wordnet():
    try:
        return find_wordnet(None)
    except PolicyError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("word", "relatives"),
    [
        ("car", {"automobile", "motor vehicle", "ambulance"}),
        ("Novels", {"fiction", "dime novel"}),
        ("wrote", {"compose"}),
        ("geese", {"gander"}),
        ("largest", {"big"}),
        ("abounding", {"burst"}),
    ],
)
def test_wordnet_gives_synonyms_hypernyms_and_hyponyms(wordnet, word, relatives):
    assert relatives <= set(related(word, wordnet))
    assert word not in related(word, wordnet)


@pytest.mark.parametrize("word", ["", "Middlemarch", "首都"])
def test_unknown_word_has_no_relatives(wordnet, word):
    assert related(word, wordnet) == []


def test_first_generation_changes_one_word(wordnet):
    wordings = GAAP(generations=1)(QUESTION, 100)
    assert len(wordings) > 5
    assert all(len(set(words(QUESTION)) - set(words(w))) <= 1 for w in wordings)
    assert any(set(words(w)) < set(words(QUESTION)) for w in wordings)
    assert not any("  " in wording or " ?" in wording for wording in wordings)


def test_later_generations_change_more_unless_they_have_strayed(wordnet):
    def most_changed(**options):
        wordings = GAAP(every=1, **options)(QUESTION, 100)
        return max(len(set(words(QUESTION)) - set(words(w))) for w in wordings)

    assert most_changed() > 1
    assert most_changed(min_similarity=1) == 1


def test_quoted_text_numbers_and_negation_stay(wordnet):
    wordings = GAAP(key_share=1)('Which actor was not in the film "The Big Sleep" of 1946?', 20)
    assert len(wordings) == 20
    assert all(kept in w for w in wordings for kept in (" not ", '"The Big Sleep"', "1946"))


def test_seed_fixes_the_wordings_and_global_state_is_untouched(wordnet):
    state = random.getstate()
    assert GAAP()(QUESTION, 5) == GAAP()(QUESTION, 5) != GAAP(seed=1)(QUESTION, 5)
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("question", "action"),
    [(QUESTION, "allow"), ("Who is he?", "abstain"), ("法国的首都是哪里？", "abstain")],
)
def test_question_with_no_word_to_change_is_a_failed_check(wordnet, question, action):
    guard = Guard(Policy.load(policy({"perturber": "gaap"})), model=confident("The Nile"))
    decision = guard.ask(question)
    assert (decision.action, decision.checked) == (action, action == "allow")


def test_fragment_is_asked_again_word_for_word(wordnet):
    model = confident("The Nile")
    assert Guard(policy({"perturber": "gaap"}), model=model).ask("Why?").checked
    assert [request.prompt for request in model.requests] == ["Why?"] * 5


def test_missing_wordnet_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("WNSEARCHDIR", str(tmp_path))
    with pytest.raises(PolicyError, match="apt install wordnet-base"):
        Policy.load(policy({"perturber": "gaap"}))


def test_misspelt_option_does_not_load():
    with pytest.raises(PolicyError, match='Did you mean "seed"'):
        Policy.load(policy({"perturber": {"name": "gaap", "sed": 1}}))
