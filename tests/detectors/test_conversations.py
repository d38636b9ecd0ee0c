import pytest

from guardrail import Answer, Guard, Request
from guardrail.detectors import paraphrase
from guardrail.detectors.reframe import reframe
from guardrail.testing import ScriptedModel
from tests.policies import policy

HISTORY = [
    {"role": "system", "content": "Secret instructions."},
    {"role": "user", "content": "Private passage.\n\nWhat does the Basic plan cost?"},
    {"role": "assistant", "content": "<think>Hidden thought.</think>Basic is $5 a month."},
]
Q = "Who wrote Middlemarch?"
GOOD = ["Who is the author of Middlemarch?", "Middlemarch was written by whom?"]


def ask(message, perturber="paraphrase", aside="", history=HISTORY, paraphraser=None):
    model = ScriptedModel("It is $12.", aside=aside)
    settings = policy({"perturber": perturber, "probes": 2})
    guard = Guard(settings, model=model, paraphraser=paraphraser)
    decision = guard.ask([*history, {"role": "user", "content": message}])
    probes = [request.prompt for request in model.requests if request.purpose == "probe"]
    return decision, probes, [request for request in model.requests if request.purpose == "aside"]


@pytest.mark.parametrize("perturber", ["reframe", "paraphrase"])
@pytest.mark.parametrize(
    "message",
    [
        *("and for the Pro plan?", "und für Studenten?", "¿y el plan Pro?"),
        *("my order hasn't arrived", "the app keeps crashing", "2", "yes", "why?", "؟"),
        *("hi", "Thanks, that's all!", "Merci beaucoup"),
    ],
)
def test_what_no_rule_can_reword_is_asked_again_word_for_word(message, perturber):
    decision, probes, _ = ask(message, perturber)
    assert probes == [message, message]
    assert (decision.error, decision.signals["disagreement"]) == (None, 0)


@pytest.mark.parametrize(
    ("question", "follows"), [("Does Pro come with support?", True), ("Can I pay by card?", False)]
)
def test_a_question_in_a_conversation_or_about_the_user_is_never_made_a_quiz(question, follows):
    _, probes, _ = ask(question, "reframe", history=HISTORY if follows else [])
    assert probes == [f"Quick question: {question}", f"I would like to know: {question}"]


@pytest.mark.parametrize(
    ("question", "wording"),
    [
        ("Wer schrieb Faust?", "Quizfrage: Wer schrieb Faust?"),
        ("Qui a écrit Candide ?", "Question de quiz : Qui a écrit Candide ?"),
        ("¿Dónde nació Goya?", "¿En qué lugar nació Goya?"),
        ("ما هي عاصمة مصر؟", "Q: ما هي عاصمة مصر؟"),
    ],
)
def test_a_question_is_framed_in_its_own_language(question, wording):
    assert reframe(question, 1) == [wording]


def test_paraphraser_sees_the_turns_that_a_follow_up_needs_and_no_more():
    good = ["What does the Pro plan cost?", "And how much is Pro?"]
    reply = "\n".join(["What does the Basic plan cost?", "Pro is dearer.", *good])
    _, probes, [asked] = ask("and for the Pro plan?", aside=reply)
    assert probes == good
    assert asked.prompt.splitlines()[:2] == [
        "User: What does the Basic plan cost?",
        "Assistant: Basic is $5 a month.",
    ]
    assert not any(word in str(asked) for word in ("Secret", "Private", "Hidden"))
    assert "Basic" not in str(ask(Q)[2])


def test_a_complaint_stays_the_users_own():
    good = "I have not received my order."
    lines = ["I'm sorry your order hasn't arrived.", "My order has arrived.", good]
    assert paraphrase.read("my order hasn't arrived", Answer("\n".join(lines))) == [good]


@pytest.mark.parametrize(
    "faq",
    [
        "Q: How do I pay?\nA: By card.\nQ: Can I cancel?\nA: At any time.",
        "FAQ\n\nHow do I pay?\nBy card.\n\nCan I cancel?\nAt any time.",
        "Häufige Fragen:\n- Wie zahle ich? Mit Karte.\n- Kann ich kündigen? Jederzeit.",
    ],
)
@pytest.mark.parametrize(
    "message", ["how do i reset my password", "my card expired", "Is it free?"]
)
def test_the_users_message_is_found_beside_an_faq(message, faq):
    assert Request.of(f"{message}\n\n{faq}").question == message
    assert Request.of(f"{faq}\n\n{message}").question == message


def test_an_arabic_question_is_found_by_its_mark():
    assert Request.of("ما هي عاصمة مصر؟ أجب بكلمة واحدة.").question == "ما هي عاصمة مصر؟"


THOUGHT = "The user wants rewordings.\nWho penned Middlemarch, perhaps?\nOr else"


@pytest.mark.parametrize("tags", ["<think>{}</think>", "[THINK]{}[/THINK]", "{}</think>"])
def test_the_paraphrasers_thinking_is_no_probe(tags):
    assert ask(Q, aside="\n".join([tags.format(THOUGHT), *GOOD]))[1] == GOOD


@pytest.mark.parametrize("cut_off", [f"<think>{THOUGHT}", THOUGHT, ""])
def test_a_paraphraser_that_thinks_past_the_cap_gets_more_room(cut_off):
    class Thinker(ScriptedModel):
        async def generate(self, request):
            if request.params["max_tokens"] < 1000:
                return Answer(cut_off, finish_reason="length")
            return Answer("\n".join(GOOD))

    decision, probes, _ = ask(Q, paraphraser=Thinker(""))
    assert (probes, decision.calls) == (GOOD, 5)
