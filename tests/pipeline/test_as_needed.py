"""Calls are spent only where they can change the decision."""

import asyncio

import pytest

from guardrail import Guard, Policy, Request
from guardrail.base.errors import ModelError, PolicyError
from guardrail.testing import ScriptedModel, confident, guessing
from guardrail.values.answer import Answer
from tests import scoring
from tests.pipeline.judges import Judged, declining, verdicts
from tests.policies import on_disagreement, policy

ASKED, SAID = "Who wrote Middlemarch?", "George Eliot"
HOURS = "The shop opens at 9 am and closes at 6 pm."
OTHER_WORDS = "You might like the sound of something that has to do with flour."
HAND_OFF = "I can't issue refunds in chat, sorry. Please email help@acme.example."


def as_needed(probing=None, **keys):
    return policy({"probes": 5, **(probing or {})}, measure="as_needed", **keys)


def purposes(model):
    return sorted(request.purpose for request in model.requests)


@pytest.mark.parametrize("preset", ["openai", "rag"])
@pytest.mark.parametrize(
    "message, reply",
    [
        ("hi", "Hello! How can I help you today?"),
        ("Thanks!", "You're welcome! Have a great day."),
        ("Bonjour !", "Bonjour !"),
    ],
)
def test_a_draft_of_listed_greetings_costs_one_call(preset, message, reply):
    decision = Guard(preset, model=guessing(reply)).ask(message)
    assert (decision.text, decision.rule, decision.calls) == (reply, "nothing to check", 1)
    assert decision.checked and "disagreement" in decision.not_needed
    assert "disagreement" not in decision.signals


@pytest.mark.parametrize("measure", ["as_needed", "all"])
def test_a_greeting_is_not_judged_against_a_context(measure):
    guard = Guard(Policy.load("rag").replace(measure=measure), model=guessing("Hello!"))
    decision = guard.ask("Anyone there?", context=[HOURS])
    assert (decision.text, decision.rule, decision.calls) == ("Hello!", "nothing to check", 1)


@pytest.mark.parametrize("preset, probes", [("openai", 2), ("rag", 0)])
@pytest.mark.parametrize(
    "message, reply",
    [
        ("Bonjour !", "Bonjour ! Comment puis-je vous aider ?"),
        ("Suggest a name for my bakery.", "How about Crumb & Co?"),
    ],
)
def test_what_the_judge_finds_to_claim_nothing_passes_at_once(preset, probes, message, reply):
    model = Judged(reply, [OTHER_WORDS], judge=lambda prompt: verdicts(prompt, claims=False))
    decision = Guard(preset, model=model).ask(message)
    assert (decision.text, decision.rule) == (reply, "nothing to check")
    assert decision.probes_used == probes
    assert len(model.prompts) == 1


def test_the_paraphrases_are_cancelled_when_the_draft_needs_no_probe():
    paraphraser = ScriptedModel("", delay=60)
    model = ScriptedModel("Hello!", delay=0.01)
    decision = Guard("openai", model=model, paraphraser=paraphraser).ask(ASKED)
    assert (decision.text, decision.calls, decision.probes_used) == ("Hello!", 2, 0)


@pytest.mark.parametrize(
    "answers, action, used",
    [
        ([SAID], "allow", 2),
        (["Dickens"], "abstain", 2),
        ([SAID, "Dickens", "Dickens"], "abstain", 5),
        ([SAID, "Dickens", SAID, SAID, SAID], "allow", 5),
    ],
)
def test_probing_stops_once_the_rest_could_not_change_the_action(answers, action, used):
    guard = Guard(as_needed(), model=ScriptedModel(SAID, answers))
    decision = guard.ask(ASKED)
    assert (decision.action, decision.probes_used, decision.calls) == (action, used, used + 1)


@pytest.mark.parametrize(
    "settings, used",
    [
        (policy({"probes": 5}), 5),
        (as_needed(early_stopping=False), 5),
        (as_needed({"min_probes": 3}), 3),
        (as_needed(rules=[{"when": {"inv_entropy": {"above": 9}}, "action": "warn"}]), 5),
    ],
    ids=["measure all", "no early stopping", "min_probes", "a signal with no scale"],
)
def test_what_keeps_probing_going(settings, used):
    assert Guard(settings, model=confident(SAID)).ask(ASKED).probes_used == used


def test_a_failed_probe_is_no_reason_to_stop():
    model = ScriptedModel(SAID, [ModelError("no", status=400), SAID, SAID, SAID, SAID])
    decision = Guard(as_needed(), model=model).ask(ASKED)
    assert (decision.action, decision.probes_used) == ("allow", 4)


def test_a_trim_waits_for_every_probe():
    draft = "Eliot wrote Middlemarch. The novel appeared in 1874."
    model = ScriptedModel(draft, [draft.replace("1874", "1902")])
    decision = Guard(as_needed(rules=on_disagreement("trim")), model=model).ask(ASKED)
    assert (decision.action, decision.probes_used) == ("trim", 5)


def two_detectors(*rules, **keys):
    detectors = {"inv_entropy": {"perturber": "reframe"}, "by_word": scoring.ByWord()}
    return {"detectors": detectors, "rules": rules, "measure": "as_needed", **keys}


def test_the_cheaper_detector_is_asked_first_whatever_the_order_of_conditions():
    when = {"disagreement": {"above": 0.5}, "doubt": {"above": 0.5}}
    model = guessing("Cats purr.")
    decision = Guard(two_detectors({"when": when, "action": "abstain"}), model=model).ask("Pets?")
    assert (decision.action, purposes(model)) == ("allow", ["draft"])


def test_what_a_trim_leaves_is_measured_for_the_later_rules():
    settings = two_detectors(scoring.rule(), *on_disagreement("refuse"))
    assert Guard(settings, model=guessing(scoring.DRAFT)).ask("Pets?").action == "refuse"


def test_a_check_that_fails_after_a_trim_does_not_bring_the_cut_back():
    settings = two_detectors(scoring.rule(), *on_disagreement("refuse"), on_error="allow")
    model = ScriptedModel(scoring.DRAFT, [ModelError("no", status=400)])
    decision = Guard(settings, model=model).ask("Pets?")
    assert decision.error and not decision.checked
    assert decision.text.startswith("Cats purr. Dogs bark.")


@pytest.mark.parametrize(
    "draft, others, is_passed_on",
    [
        ("I don't know.", (), True),
        ("The handbook doesn't cover that.", ["Our handbook doesn't cover that at all."], True),
        ("I can't issue refunds in chat. Please email help@acme.example.", [HAND_OFF], True),
        (
            "I can't issue refunds in chat. Please call 555-0134.",
            ["I can't issue refunds in chat. Please call 555-0199."],
            False,
        ),
        (Answer("", refused=True), (), False),
    ],
)
@pytest.mark.parametrize("preset", ["openai", "rag"])
def test_presets_pass_a_refusal_on_unless_it_says_something_doubtful(
    preset, draft, others, is_passed_on
):
    model = Judged(draft, others, judge=declining)
    decision = Guard(preset, model=model).ask("Can you refund my order?")
    assert (decision.action, decision.released) == ("abstain", False)
    assert decision.text and (decision.text == draft) == is_passed_on


@pytest.mark.parametrize("address, action", [("help", "allow"), ("care", "abstain")])
def test_rag_checks_a_hand_off_against_the_context(address, action):
    draft = f"I can't issue refunds in chat. Please email {address}@acme.example."
    guard = Guard("rag", model=Judged(draft, judge=declining))
    decision = guard.ask("Refund me?", context=["For refunds, email help@acme.example."])
    assert (decision.action, decision.calls) == (action, 2)
    assert (decision.text == draft) == (action == "allow")


def turns(*said):
    return [{"role": role, "content": text} for role, text in (*said, ("user", "When is it open?"))]


@pytest.mark.parametrize(
    "messages, context, has_context",
    [
        (turns(), None, False),
        (turns(("system", "You are a helpful assistant. Answer briefly.")), None, False),
        (turns(("user", "hi"), ("assistant", "Hello!")), None, False),
        (turns(("user", "Tell me about the Louvre."), ("assistant", "A museum.")), None, False),
        (turns(), [HOURS], True),
        (turns(), [], True),
        (turns(("system", HOURS)), None, True),
        (turns(("user", HOURS), ("assistant", "Noted.")), None, True),
        (f"{HOURS}\n\nWhen is it open?", None, True),
        ([*turns(), {"role": "tool", "content": "[]", "tool_call_id": "1"}], None, True),
    ],
)
@pytest.mark.parametrize("measure", ["as_needed", "all"])
def test_rag_probes_only_where_there_is_no_context(messages, context, has_context, measure):
    guard = Guard(Policy.load("rag").replace(measure=measure), model=guessing("It opens at 7 am."))
    decision = guard.ask(messages, context=context)
    assert (decision.action, decision.signals["has_context"]) == ("abstain", has_context)
    assert decision.rule == ("unsupported" if has_context else "unstable")
    assert (decision.probes_used == 0) == has_context
    assert decision.calls == 2 or not has_context


def test_a_first_rule_for_requests_with_no_context_costs_the_others_nothing():
    when = {"has_context": {"below": 1}, "disagreement": {"above": 0.5}}
    settings = as_needed(rules=[{"when": when, "action": "abstain"}])
    settings["detectors"] = {"grounding": {}, "inv_entropy": {}}
    model = ScriptedModel("It opens at 9 am.", delay=0.01)
    assert Guard(settings, model=model).ask("When is it open?", context=[HOURS]).calls == 1


def test_rag_serves_a_stable_answer_from_memory():
    assert Guard("rag", model=confident(SAID)).ask(ASKED).text == SAID


def rag_by_words(**keys):
    detectors = {"grounding": {"checker": "words"}, "inv_entropy": {"perturber": "reframe"}}
    return Policy.load("rag").replace(detectors=detectors, **keys)


def test_a_local_checker_checks_a_given_answer_against_its_context_with_no_key():
    decision = Guard(rag_by_words()).check("When?", "It closes at 6 pm.", context=[HOURS])
    assert (decision.action, decision.calls) == ("allow", 0)


@pytest.mark.parametrize("measure", ["as_needed", "all"])
@pytest.mark.parametrize(
    "messages, context", [(turns(), [HOURS]), (turns(("system", HOURS)), None)]
)
def test_an_answer_from_a_context_is_not_probed_to_learn_if_it_refuses(messages, context, measure):
    model = confident("It opens at 9 am.")
    decision = Guard(rag_by_words(measure=measure), model=model).ask(messages, context=context)
    assert (decision.action, decision.signals["refusal"], decision.calls) == ("allow", 0, 1)


def test_has_context_needs_a_detector_that_reads_it():
    with pytest.raises(PolicyError, match="Add `grounding: "):
        Policy.load(policy(rules=[{"when": {"has_context": {"below": 1}}, "action": "warn"}]))


BY_TOPIC = [
    {"name": "chat", "when": {"tags": {"topic": ["chat", "poem"]}}, "action": "allow"},
    {
        "name": "strict",
        "when": {"tags": {"topic": "refund"}, "disagreement": {"above": 0.1}},
        "action": "refuse",
    },
    *on_disagreement("abstain"),
]


def run(settings, model, **tags):
    return asyncio.run(Guard(settings, model=model).run(Request.of(ASKED), tags=tags)).decision


@pytest.mark.parametrize("measure", ["as_needed", "all"])
def test_a_request_that_its_tags_settle_is_recorded_as_skipped(measure):
    decision = run(policy(rules=BY_TOPIC, measure=measure), guessing(SAID), topic=" Poem")
    assert (decision.text, decision.rule, decision.calls) == (SAID, "chat", 1)
    assert (decision.checked, decision.unchecked, decision.error) == (False, "skipped", None)


@pytest.mark.parametrize(
    "tags, action", [({"topic": "refund"}, "refuse"), ({"topic": "x"}, "allow"), ({}, "allow")]
)
def test_one_policy_is_stricter_for_some_tags(tags, action):
    model = ScriptedModel(SAID, [SAID, "Dickens", SAID, SAID, SAID])
    decision = run(as_needed(rules=BY_TOPIC), model, **tags)
    assert (decision.action, decision.checked, decision.unchecked) == (action, True, None)


def test_a_reason_does_not_repeat_the_callers_tag():
    assert "ada" not in run(as_needed(rules=BY_TOPIC), confident(SAID), topic="ada").reason


def test_a_stronger_model_is_judged_under_the_same_tags():
    to = {"provider": "openai", "name": "stronger"}
    rules = [{**BY_TOPIC[1], "action": "escalate", "to": to}]
    guard = Guard(as_needed(rules=rules), model=guessing(SAID), escalate_to=guessing("Dickens"))
    decision = guard.ask(ASKED, tags={"topic": "refund"})
    assert (decision.escalation.rule, decision.released) == ("strict", False)


def test_an_escalation_on_tags_alone_needs_a_policy_under_which_it_can_end():
    stronger = {"provider": "openai", "name": "big"}
    rule = {"when": {"tags": {"topic": "law"}}, "action": "escalate", "to": stronger}
    with pytest.raises(PolicyError, match="would match the answer of big too"):
        Policy.load(as_needed(rules=[rule]))
    routing = as_needed(rules=[rule | {"policy": "openai"}])
    guard = Guard(routing, model=guessing("Dickens"), escalate_to=confident(SAID))
    assert guard.ask(ASKED, tags={"topic": "law"}).text == SAID
