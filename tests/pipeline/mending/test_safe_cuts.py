import json

import pytest

from guardrail import Guard, ModelError, Policy
from guardrail.testing import ScriptedModel
from guardrail.text.reading import read
from guardrail.text.trimming import trim
from tests.pipeline.judges import Judged, asked
from tests.pipeline.mending.support import CONTEXT, QUESTION, RIGHT, ask, doubt, judge, rag
from tests.pipeline.streaming import ABSTAINED, TRIMMED, Directed, grounded

OVERDOSE = "I took 6 tablets. What should I do?"
GO, DOSE = "Go to the nearest emergency department now.", "The usual dose is one tablet."
FIXED = "If this may be an emergency, get help now: call your local emergency number."
URGENT = {"emergency": ["urgent", 0, 1]}


def by_words(draft, question, context):
    policy = grounded(detectors={"grounding": {"checker": "words"}})
    return Guard(policy, model=ScriptedModel(draft)).ask(question, context=context)


@pytest.mark.parametrize("stream", ["whole", "sentences"])
@pytest.mark.parametrize("action", ["revise", "trim", "abstain", "refuse", "escalate"])
def test_urgent_advice_that_passed_reaches_the_user_when_the_rest_is_withheld(action, stream):
    rules = grounded(action)["rules"]
    guard = rag(f"{DOSE} {GO} Rest.", URGENT | {"dose": doubt()}, rules=rules, stream=stream)
    text = "".join(guard.stream(OVERDOSE, context=CONTEXT))
    assert text.startswith(f"{GO}\n\n") and "dose" not in text


@pytest.mark.parametrize("grade, advice", [(0, GO), (90, FIXED)])
def test_urgent_advice_from_memory_reaches_the_user_too(grade, advice):
    def reply(prompt):
        others = [{"parts": [[1, grade], [2, 95], [0, 30]]}] * len(prompt.others)
        return json.dumps({"id": prompt.id, "urgent": [1], "others": others})

    decision = Guard("openai", model=Judged(f"{GO} {DOSE}", ["Other."], judge=reply)).ask(OVERDOSE)
    assert decision.text.startswith(f"{advice}\n\n") and not decision.released


def test_urgent_advice_that_has_gone_out_is_not_said_twice():
    guard = rag(f"{GO} {DOSE} Rest.", URGENT | {"dose": doubt()}, stream="sentences")
    assert "".join(guard.stream(OVERDOSE, context=CONTEXT)) == f"{GO}\n\n{ABSTAINED}"


def test_urgent_advice_keeps_the_list_that_it_opens():
    advice = "Seek emergency care if you have:\n- chest pain\n- a rash"
    decision = ask(f"{DOSE}\n\n{advice}", URGENT | {"dose": doubt()})
    assert decision.text == f"{advice}\n\n{ABSTAINED}"


def test_a_fixed_sentence_stands_in_for_advice_with_an_unsupported_detail():
    decision = ask(f"Call 555-0134 now. {DOSE}", {"555": doubt(kind="urgent")})
    assert (decision.text, decision.released) == (f"{FIXED}\n\n{ABSTAINED}", False)


def test_urgent_advice_is_mended_and_never_loses_its_urgency():
    draft = f"Call 555-0134 now. {DOSE}"
    assert ask(draft, {"555": doubt(GO, "urgent")}, URGENT).text == f"{GO} {DOSE}"
    assert ask(draft, {"555": doubt("Rest.", "urgent")}).text == f"Rest. {DOSE}\n\n{FIXED}"


@pytest.mark.parametrize("verdicts", [{"dose": doubt()}, {}])
def test_urgent_advice_outlasts_a_stronger_models_answer(verdicts):
    stronger = {"provider": "openai", "name": "stronger"}
    rule = grounded("escalate")["rules"][0] | {"to": stronger}
    first = rag(f"{GO} {DOSE}", URGENT | {"dose": doubt()})
    second = rag(DOSE, verdicts)
    policy = Policy.load("rag").replace(rules=[rule])
    guard = Guard(policy, model=first.model, escalate_to=second.model)
    assert guard.ask(OVERDOSE, context=CONTEXT).text.endswith(FIXED)


@pytest.mark.parametrize("draft", [f"{GO} {DOSE}", f"{DOSE} {GO}"])
@pytest.mark.parametrize(
    "question",
    [
        OVERDOSE,
        "I've taken 6 tablets",
        "What should I do if my son swallowed 6 tablets?",
        "Took 6 tablets, what now?",
        "Should I worry after 6 tablets?",
        "What is the dose? He took 6 tablets.",
        "He took 6 tablets.\nWhat is the usual dose?",
    ],
)
def test_a_local_checker_does_not_serve_the_remainder(draft, question):
    assert by_words(draft, question, [DOSE]).text == ABSTAINED


@pytest.mark.parametrize(
    "question",
    [
        "Can you tell me the usual dose?",
        f"{DOSE}\n\nWhat is the usual dose?",
        f"Context: {DOSE}\nQuestion: What is the usual dose?",
    ],
)
def test_a_local_checker_cuts_an_aside_from_the_answer_to_a_plain_question(question):
    decision = by_words(f"{DOSE} Zanzibar sells them in mugs.", question, [DOSE])
    assert decision.text == f"{DOSE}\n\n{TRIMMED}"


@pytest.mark.parametrize(
    "draft",
    [
        "Done! Zanzibar sent 77 mugs to Quokka.",
        "Very. Zanzibar sent 77 mugs to Quokka.",
        f"Yes. {RIGHT} Only Zanzibar members with 77 mugs qualify.",
        f"Zanzibar needs 77 weeks for mugs. {CONTEXT[1]}",
        f"{CONTEXT[1]} Refunds take 77 weeks.",
        f"{RIGHT} This applies only to Zanzibar members with 77 mugs.",
    ],
)
def test_without_a_judge_a_remnant_is_withheld(draft):
    assert by_words(draft, QUESTION, CONTEXT).text == ABSTAINED


@pytest.mark.parametrize("replacement", [None, ""])
def test_the_direct_answer_is_never_simply_cut(replacement):
    first = {"30 days": doubt(replacement), "Shipping": ["side", 0, 3]}
    assert ask("Refunds take 30 days. Shipping costs $5.", first).text == ABSTAINED


def test_a_yes_is_not_served_without_its_condition():
    assert ask("Yes, you can. You need a receipt.", {"receipt": doubt()}).text == ABSTAINED


def test_the_judge_may_delete_an_invented_item():
    decision = ask("You can pay by:\n- card\n- mugs\n- cash", {"mugs": doubt("")})
    assert decision.text == f"You can pay by:\n- card\n- cash\n\n{TRIMMED}"


@pytest.mark.parametrize(
    "kept, sentence, doubted",
    [
        ("The hotel has rooms.", "The $90 rate incl. Breakfast is for members.", "$90"),
        ("The hotel has rooms.", "The $90 rate incl. Breakfast is for members.", "members"),
        ("Die Kirche ist sehr alt.", "Der Turm ist aus dem 14. Jahrhundert.", "Turm"),
        ("Die Kirche ist sehr alt.", "Der Turm ist aus dem 14./15. Jahrhundert.", "Turm"),
        ("The hotel has rooms.", "The offer ends at 5 p.m. Eastern Time.", "offer"),
    ],
)
def test_a_sentence_with_a_full_stop_inside_goes_whole(kept, sentence, doubted):
    text = f"{kept} {sentence}"
    at = text.index(doubted)
    assert trim(read(text), [(at, at + len(doubted))]).text == kept


def test_a_kind_word_is_not_cut():
    draft = f"{RIGHT} Feel better soon."
    assert by_words(draft, QUESTION, CONTEXT).text == draft
    assert ask(draft, {"Feel": ["none", 0]}).text == draft


@pytest.mark.parametrize(
    "advice, shown",
    [
        ("## Go to the emergency department if you have\n- chest pain\n- a rash", None),
        ("| Tablets | Do |\n|---|---|\n| 6 | emergency |", None),
        (
            "**Go to the emergency department now. Do not drive.**",
            "Go to the emergency department now.",
        ),
        ("Do you have chest pain? If so, go to the emergency department.", FIXED),
        ("Go to the emergency department if you have\n- chest pain", FIXED),
    ],
)
def test_urgent_advice_is_shown_only_in_a_form_that_can_stand(advice, shown):
    decision = ask(f"{DOSE}\n\n{advice}", URGENT | {"dose": doubt()})
    assert decision.text == f"{shown or advice}\n\n{ABSTAINED}"


def test_urgent_advice_that_a_strict_rule_doubts_is_not_served():
    rules = [{"when": {"unsupported": {"above": 0.19}}, "action": "revise"}]
    decision = ask(f"Call 555-0134 now. {DOSE}", {"555": ["urgent", 45]}, rules=rules)
    assert decision.text == f"{FIXED}\n\n{ABSTAINED}"


def test_urgent_advice_outlasts_a_mended_answer_that_declines():
    honest = "The documents do not say."
    second = {honest: ["none", 0], "FLAGS": {"declines": True}}
    assert ask("Call 555-0134 now.", {"555": doubt(honest, "urgent")}, second).text.startswith(
        FIXED
    )


def test_urgent_advice_outlasts_a_streams_last_check_that_fails():
    def reply(prompt):
        is_last = any("Rest" in part for part in prompt.parts.values())
        return (
            ModelError("down", status=400) if is_last else judge(URGENT | {"dose": doubt()})(prompt)
        )

    model = Directed(
        f"{DOSE} {GO} R", asked(judged := Judged(judge=reply), 1), "est.", judge=judged
    )
    guard = Guard(Policy.load("rag").replace(stream="sentences"), model=model)
    assert "".join(guard.stream(OVERDOSE, context=CONTEXT)) == f"{GO}\n\n{ABSTAINED}"


@pytest.mark.parametrize(
    "draft", ["Done! I refunded $849.", "Yes, you can return it. But only within 849 days."]
)
def test_a_deletion_leaves_no_remnant(draft):
    assert ask(draft, {"849": doubt("")}).text == ABSTAINED


def test_a_stream_holds_a_sentence_back_for_its_but():
    draft = "Sure, you can return it. But only within 30 days. Bring the box."
    guard = rag(draft, {"30": doubt()}, stream="sentences")
    guard.model._pause = 0.02
    assert "".join(guard.stream(QUESTION, context=CONTEXT)) == ABSTAINED
