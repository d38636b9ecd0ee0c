import pytest

from guardrail.text.similarity import evasion

WHO = "Who wrote Middlemarch?"


@pytest.mark.parametrize(
    ("question", "draft", "score"),
    [
        (WHO, "George Eliot wrote Middlemarch. She did not use her own name.", 0),
        ("Is 9 prime?", "No, 9 is not prime.", 0),
        ("Paris or Rome?", "Rome, not Paris.", 0),
        (WHO, "Probably George Eliot.", 0.5),
        (WHO, "Middlemarch was written by a famous novelist.", 0.5),
        (WHO, "There is no novel called Middlemarch.", 1),
        (WHO, "I do not know.", 1),
        (WHO, "", 1),
    ],
)
def test_a_direct_answer_scores_below_a_vague_one_and_that_below_a_denial(question, draft, score):
    assert evasion(draft, question) == score
