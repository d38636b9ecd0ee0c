import math

import pytest

from guardrail import Answer, Guard, ModelError, Policy, PolicyError
from guardrail.testing import ScriptedModel, confident, guessing

QUESTION = "Who wrote Middlemarch?"
SPREADS = ["semantic_entropy", "lexical_similarity", "degree_matrix", "luq", "kernel_entropy"]


def policy_on(signal, options=None, *, above=0.7, **others):
    rules = [{"name": "unsure", "when": {signal: {"above": above}}, "action": "refuse"}]
    return Policy.load({"name": "test", "detectors": {signal: options, **others}, "rules": rules})


def ask(signal, model, options=None, question=QUESTION, **others):
    return Guard(policy_on(signal, options, **others), model=model).ask(question)


def weighed(*tokens):
    logprobs = tuple({text: math.log(p) for text, p in token.items()} for token in tokens)
    return Answer("".join(next(iter(token)) for token in tokens), top_logprobs=logprobs)


@pytest.mark.parametrize("signal", SPREADS)
def test_steady_answer_is_allowed_and_a_guess_is_not(signal):
    assert ask(signal, confident("George Eliot")).action == "allow"
    assert ask(signal, guessing("George Eliot")).action == "refuse"


@pytest.mark.parametrize("signal", SPREADS)
def test_refusals_are_not_agreement(signal):
    assert ask(signal, ScriptedModel(Answer("No.", refused=True))).action == "refuse"


def test_a_letter_and_its_option_are_one_meaning():
    model = ScriptedModel("B", ["Oxford"])
    decision = ask("semantic_entropy", model, question="Where was it?\nA. London\nB. Oxford")
    assert decision.signals["semantic_entropy"] == 0


def test_adding_detectors_repeats_no_call():
    others = {name: {} for name in SPREADS[1:]}
    leader = {"perturber": "reframe", "probes": 3}
    decision = ask(SPREADS[0], guessing("Eliot"), inv_entropy=leader, **others)
    assert decision.calls == 1 + 3
    assert decision.signals.keys() >= {*SPREADS, "inv_entropy"}


@pytest.mark.parametrize("signal", [*SPREADS[1:], "p_true", "verbalised"])
def test_a_percentage_is_no_threshold(signal):
    with pytest.raises(PolicyError, match="runs from 0 to 1"):
        policy_on(signal, above=80)


def test_token_entropy_comes_from_the_draft_alone():
    model = ScriptedModel(weighed({"George": 0.5, "Mary": 0.5}, {" Eliot": 1}))
    decision = ask("token_entropy", model, {"top_logprobs": 2})
    assert decision.signals["token_entropy"] == pytest.approx(math.log(2) / 2)
    assert [r.params for r in model.requests] == [{"logprobs": True, "top_logprobs": 2}]


@pytest.mark.parametrize("signal", ["token_entropy", "p_true", "verbalised"])
@pytest.mark.parametrize("aside", ["Written in 1871 by 1 author.", "", ModelError("down")])
def test_nothing_to_read_is_a_failed_check(signal, aside):
    decision = ask(signal, ScriptedModel("George Eliot", aside=aside))
    assert (decision.action, decision.checked) == ("abstain", False)
    assert "Eliot" not in decision.model_dump_json()


@pytest.mark.parametrize(
    ("reply", "doubt"),
    [
        (weighed({"True": 0.5, " true": 0.1, "False": 0.2, "It": 0.2}), 0.25),
        (weighed({"**": 0.99, "True": 0.01}, {"False": 0.9, "True": 0.1}), 0.9),
        (weighed({"False": 0.6, "True": 0.2}, {". The": 1}, {" true": 1}, {" one": 1}), 0.75),
    ],
)
def test_p_true_weighs_the_verdicts_in_one_call(reply, doubt):
    decision = ask("p_true", ScriptedModel("George Eliot", aside=reply))
    assert decision.signals["p_true"] == pytest.approx(doubt)
    assert decision.calls == 2


def test_p_true_does_not_take_not_true_for_true():
    reply = weighed({"Not": 0.9}, {" true": 1})
    assert ask("p_true", ScriptedModel("George Eliot", aside=reply)).signals["p_true"] == 1


def test_p_true_counts_verdicts_where_there_are_no_log_probabilities():
    replies = iter(["Eliot", "True.", "That is not true.", "It isn't quite true", "FALSE", "Hm."])

    async def model(messages):
        return next(replies)

    decision = ask("p_true", model)
    assert decision.signals["p_true"] == 0.75
    assert decision.calls == 1 + 5


@pytest.mark.parametrize(
    ("reply", "confidence"),
    [
        ("80", 0.8),
        ("**80%**", 0.8),
        ("0.8", 0.8),
        ("0,8", 0.8),
        ("8/10", 0.8),
        ("Confidence: 80.", 0.8),
        ("For 1871, about 99.5 percent", 0.995),
        ("1", 0.01),
        ("1.0", 1),
        ("0", 0),
        ("I can't be 100% sure.", None),
        ("150%", None),
        ("-5%", None),
        ("1871", None),
    ],
)
def test_stated_confidence_is_read_as_people_write_it(reply, confidence):
    signals = ask("verbalised", ScriptedModel("George Eliot", aside=reply)).signals
    assert signals.get("verbalised") == (
        confidence if confidence is None else pytest.approx(1 - confidence)
    )


@pytest.mark.parametrize("signal", ["p_true", "verbalised"])
def test_the_model_is_asked_with_its_context_and_its_draft(signal):
    messages = [
        {"role": "system", "content": "Use the notes."},
        {"role": "user", "content": QUESTION},
    ]
    model = ScriptedModel("George Eliot", aside="True, 90%")
    assert ask(signal, model, question=messages).action == "allow"
    draft = {"role": "assistant", "content": "George Eliot"}
    assert model.requests[-1].messages[:-1] == (*messages, draft)
