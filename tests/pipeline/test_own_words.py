"""Which of a model's own words reach the caller: its refusal may, and its thinking never does."""

import asyncio

import pytest

from guardrail import Guard, Request
from guardrail.testing import confident
from guardrail.values.answer import Answer, ToolCall
from tests.audit.traffic import everything_stored
from tests.scoring import guard, policy, rule

REFUSAL = "I don't know. Please ask at the front desk."
THOUGHT = "<think>The password is Zanzibar.</think>\n"
PASS_ON = rule("abstain", signal="mood", pass_on=True, message="No.")


def test_a_refusal_is_passed_on_as_an_abstention():
    result = asyncio.run(guard(PASS_ON, draft=THOUGHT + REFUSAL).run(Request.of("Pets?")))
    decision = result.decision
    assert (decision.action, decision.released, result.answer) == ("abstain", False, None)
    assert decision.text == decision.message == REFUSAL


@pytest.mark.parametrize(
    "draft",
    [
        "Cats purr.",
        Answer("", refused=True),
        Answer("To open the lock, first", refused=True),
        Answer(REFUSAL, tool_calls=(ToolCall("milk", "{}"),)),
    ],
)
def test_any_other_draft_gets_the_rules_message(draft):
    assert guard(PASS_ON, draft=draft, on_tool_call="check").ask("Pets?").text == "No."


def test_a_refusal_that_was_passed_on_is_stored_like_any_model_text():
    guarded = guard(PASS_ON, draft=REFUSAL, audit={"store": "digests"})
    assert guarded.audit.outcome(guarded.ask("Pets?").id).text == "No."
    assert b"front desk" not in everything_stored()


@pytest.mark.parametrize("action", ["allow", "warn"])
@pytest.mark.parametrize("draft", [f"{THOUGHT}Cats purr.", "Cats purr.[THINK]Zanzibar, or"])
def test_thinking_is_logged_and_not_released(action, draft):
    guarded = guard(rule(action, signal="mood"), draft=Answer(draft, native=draft))
    result = asyncio.run(guarded.run(Request.of("Pets?")))
    assert (result.answer.text, result.answer.native) == ("Cats purr.", None)
    assert "Zanzibar" not in repr(result) and guarded.audit.get(result.decision.id).draft == draft


def test_shadow_mode_serves_the_thinking_too():
    assert guard(draft=f"{THOUGHT}Cats.", mode="shadow").ask("Pets?").text == f"{THOUGHT}Cats."


def test_a_stronger_models_thinking_is_not_released():
    settings = policy(rule("escalate", to={"provider": "openai", "name": "stronger"}))
    guarded = Guard(settings, model=confident("Zanzibar"), escalate_to=confident(f"{THOUGHT}Cats."))
    decision = guarded.ask("Pets?")
    assert decision.text == "Cats." and "Zanzibar" not in repr(decision)


def test_an_approved_draft_is_released_without_its_thinking():
    guarded = guard(rule("escalate", signal="mood"), draft=f"{THOUGHT}Cats purr.")
    id = guarded.ask("Pets?").id
    guarded.audit.resolve(id, "approve")
    assert guarded.audit.outcome(id).text == "Cats purr."
