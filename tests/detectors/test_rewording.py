import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Answer, Guard, ModelError, Request
from guardrail.detectors import paraphrase
from guardrail.detectors.reframe import reframe
from guardrail.testing import ScriptedModel
from guardrail.text.question import distinct
from tests.policies import policy

Q = "Who wrote Middlemarch?"


@pytest.mark.parametrize(
    "before, question, after",
    [
        ("", Q, ""),
        ("", "who was the ruler of england in 1616", ""),
        ("", "Is there a dog in the image?", " Answer yes or no."),
        ("Answer in one word. ", Q, " Be brief."),
        ("", "Who was Dr. J. K. Smith of the U.S. Navy?", ""),
        ("", "Is 3.5 more than 3.25?", ""),
        ("Context: Is it long? It is.\n\nQuestion: ", Q, "\nAnswer:"),
        ("Question:\n", Q, "\n\nContext: Is it long? It is."),
        ("Is it long? It is a novel.\n\n", "Name its author.", ""),
        ("What a novel it is. It was long.\n\n", Q, ""),
        ("", Q, "\n\n<context>Is it long? Yes.</context>"),
        ("", Q, "\n\nContext: Is it long? Yes."),
        ("", "What does this print?", "\n```python\nprint('why?')\n```"),
        ("```\nx = a ? b : c\n```\n", "Explain this code.", ""),
        ("", 'Who said "Et tu? Then fall." in the play?', ""),
        ("", Q, "\nA. Eliot\nB) Who else?\n(C) Austen\nAnswer with a letter."),
        ("", Q, " (A) Eliot (B) Austen"),
        ("", Q, "\n> Is it good?"),
        ("", "Summarise the following.", "\n\nIt was a long book. Few read it."),
        ("", "Wer schrieb Faust?", " Antworte kurz."),
        ("这是一本小说。", "谁写了《红楼梦》？", "请只回答名字。"),
    ],
)
def test_only_the_question_is_reworded(before, question, after):
    request = Request.of(before + question + after)
    assert request.question == question
    assert request.as_probe("X?").prompt == f"{before}X?{after}"


def test_system_prompt_history_and_images_reach_every_probe_unchanged():
    image = {
        "type": "image_url",
        "image_url": {"url": "https://127.0.0.1/cat.png", "detail": "low"},
    }
    context = {"type": "text", "text": "A novel."}
    history = [
        {"role": "system", "content": "Who are you? A librarian."},
        {"role": "user", "content": "Is it open?"},
        {"role": "assistant", "content": "Yes."},
    ]
    model = ScriptedModel("Eliot")
    question = {"role": "user", "content": [context, image, {"type": "text", "text": Q}]}
    Guard(policy(), model=model).ask([*history, question])
    assert len({request.messages[-1]["content"][2]["text"] for request in model.requests}) == 5
    for request in model.requests:
        assert list(request.messages[:-1]) == history
        assert request.messages[-1]["content"][:2] == [context, image]


def test_caller_can_pin_the_words_to_reword():
    request = Request.of("Is it long? Name the author. Why?", reword="Name the author.")
    assert request.as_probe("Who wrote it?").prompt == "Is it long? Who wrote it? Why?"


@given(st.text(min_size=1).filter(str.strip))
def test_any_prompt_survives_being_reworded_with_its_own_question(prompt):
    request = Request.of(prompt)
    assert request.question.strip()
    assert request.as_probe(request.question).messages == request.messages


@pytest.mark.parametrize(
    "question, expected",
    [
        (Q, "Give the name of whoever wrote Middlemarch."),
        ("What is the capital of France?", "The capital of France is what?"),
        ("Is 7411 a prime number?", "Is it true that 7411 is a prime number?"),
        ("Is there a dog in the image?", "Does the image contain a dog?"),
        ("How many moons has Mars?", "What number of moons has Mars?"),
        ("Warum ist der Himmel blau?", "Aus welchem Grund ist der Himmel blau?"),
        ("Где находится Лувр?", "В каком месте находится Лувр?"),
        ("卢浮宫在哪里？", "卢浮宫在什么地方？"),
        ("日本の首都はどこですか？", "日本の首都はどこでしょうか？"),
    ],
)
def test_reframe_changes_the_form_or_the_words(question, expected):
    wordings = reframe(question, 9)
    assert expected in wordings[:3]
    assert len(distinct(question, wordings)) == len(wordings) >= 5


@pytest.mark.parametrize(
    "question, kept",
    [
        ('Who sang "the largest famous picture"?', '"the largest famous picture"'),
        ("What does `largest(x)` return?", "`largest(x)`"),
        ("Is Paris or Rome the capital?", "Is Paris or Rome the capital?"),
        ("What is the man in the hat holding?", " is the man in the hat holding?"),
        ("Paris is in which country?", "Paris"),
        ("How many has he left?", "How many has he left?"),
        ("How many of them are red?", "How many of them"),
        ("How many more does she need?", "How many more"),
        ("What is the capital of Peru, and why was it chosen?", ", and why was it chosen?"),
        ("Who is the head of Acme and when did she start?", " and when did she start?"),
        ("Who wrote Emma, and when?", "Who wrote Emma, and when?"),
        ("What are the side effects of aspirin, if any?", ", if any?"),
        ("Can you explain what causes rain?", "what causes rain?"),
        ("Who else uses it?", "Who else"),
        ("What else is included?", "What else"),
        ("Why not use a cache?", "Why not"),
    ],
)
def test_reframe_leaves_alone_what_it_could_break(question, kept):
    assert all(kept in wording for wording in reframe(question, 9))


GOOD = ["Who is the author of Middlemarch?", "Middlemarch was written by whom?"]


@pytest.mark.parametrize(
    "reply",
    [
        "{}\n{}",
        "Sure! Here are some rewordings of Middlemarch:\n\n1. {}\n2) {}\nI hope that helps!",
        '- "{}"\n* **{}**',
        "{0}\n{0}\n" + Q.upper() + "\n{1}",
        "George Eliot wrote Middlemarch.\n{}\n{}",
        "{}\nWho wrote Middlemarch in 1871?\nWho did not write Middlemarch?\n{}",
        '```json\n[\n"{}",\n"{}"\n]\n```',
    ],
)
def test_paraphrasers_reply_is_cleaned(reply):
    assert paraphrase.read(Q, Answer(reply.format(*GOOD))) == GOOD


def test_a_sentence_to_be_completed_keeps_its_colon():
    reply = Answer("Here are the wordings:\n1. The maria of the Moon are:")
    assert paraphrase.read("The lunar maria are:", reply) == ["The maria of the Moon are:"]


@pytest.mark.parametrize(
    "message, question, is_kept",
    [
        ("The lunar maria are made of", "What are the lunar maria made of?", True),
        ("The lunar maria are:", "What are the lunar maria?", True),
        ("The lunar maria are ____ plains.", "What kind of plains are the lunar maria?", True),
        ("The lunar maria are plains.", "Are the lunar maria plains?", False),
        ("my parcel is late", "Why is my parcel late?", False),
    ],
)
def test_only_an_unfinished_sentence_may_become_a_question(message, question, is_kept):
    assert paraphrase.read(message, Answer(f"1. {question}")) == [question] * is_kept


@pytest.mark.parametrize("reply", [GOOD[0], Q, "George Eliot.", ModelError("down")])
def test_too_few_paraphrases_are_topped_up(reply):
    model = ScriptedModel("Eliot", ["Austen", "Dickens", "Hardy", "Woolf"], aside=reply)
    decision = Guard(policy({"perturber": "paraphrase"}), model=model).ask(Q)
    assert (
        len({request.prompt for request in model.requests if request.purpose == "probe"} - {Q}) == 4
    )
    assert (decision.calls, decision.signals["instability"]) == (6, pytest.approx(1))
    assert "reframe made the rest" in decision.notes[0]


def test_paraphraser_sees_the_question_and_nothing_else():
    paraphraser, model = ScriptedModel("", aside="\n".join(GOOD)), ScriptedModel("Eliot")
    guard = Guard(
        policy({"perturber": "paraphrase", "probes": 2}), model=model, paraphraser=paraphraser
    )
    guard.ask(f"Private notes.\n\n{Q} Be brief.")
    assert "Private" not in str(paraphraser.requests)
    assert [r.prompt for r in model.requests[1:]] == [
        f"Private notes.\n\n{q} Be brief." for q in GOOD
    ]
