"""Prices, budgets, and prompts that a provider's cache can serve."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from guardrail import Guard
from guardrail.base.errors import ModelError
from guardrail.pipeline import budget
from guardrail.testing import ScriptedModel, confident, guessing
from guardrail.values.answer import Answer, Usage
from tests.policies import on_disagreement, policy
from tests.upstream import completion, is_probe

ASKED = "Who wrote Middlemarch?"
DRAFT = Answer("George Eliot", usage=Usage(1000, 100))
PROBE = Answer("George Eliot", usage=Usage(1000, 50, cached_tokens=800))
PRICE = {"input": 2, "output": 10, "cached_input": 0.5}


def test_cost_is_split_into_the_draft_and_the_checks():
    guard = Guard(policy(prices={"scripted": PRICE}), model=ScriptedModel(DRAFT, [PROBE]))
    decision = guard.ask(ASKED)
    assert decision.usage == Usage(5000, 300, cached_tokens=3200)
    assert decision.cost.draft == pytest.approx((1000 * 2 + 100 * 10) / 1e6)
    assert decision.cost.checks == pytest.approx(4 * (200 * 2 + 800 * 0.5 + 50 * 10) / 1e6)
    assert guard.check(ASKED, "George Eliot").cost.draft == 0


def test_cached_input_costs_the_same_unless_it_has_a_price():
    prices = {"scripted": {"input": 1, "output": 0}}
    decision = Guard(policy(prices=prices), model=ScriptedModel(DRAFT, [PROBE])).ask(ASKED)
    assert decision.cost.total == pytest.approx(5000 / 1e6)


def test_each_model_is_charged_at_its_own_price():
    to = {"provider": "openai", "name": "stronger"}
    prices = {name: {"input": n, "output": 0} for name, n in [("scripted", 1), ("stronger", 100)]}
    settings = policy(rules=on_disagreement("escalate", to=to), prices=prices)
    first = ScriptedModel(DRAFT, [Answer("Dickens", usage=Usage(10, 0))])
    guard = Guard(settings, model=first, escalate_to=ScriptedModel(DRAFT, name="stronger"))
    cost = guard.ask(ASKED).cost
    assert (cost.draft * 1e6, cost.checks * 1e6) == pytest.approx((101_000, 400_040))


@pytest.mark.parametrize(
    "prices, draft, note",
    [
        ({}, DRAFT, None),
        ({"other": PRICE}, DRAFT, "the cost is unknown, as prices has no entry for scripted"),
        ({"scripted": PRICE}, "Eliot", "the cost is unknown, as the model reports no tokens"),
    ],
)
def test_a_cost_that_is_not_known_is_not_zero(prices, draft, note):
    decision = Guard(policy(prices=prices), model=ScriptedModel(draft)).ask(ASKED)
    assert (decision.cost, decision.notes) == (None, (note,) if note else ())


@pytest.mark.parametrize("on_error", ["abstain", "warn"])
@pytest.mark.parametrize("calls", [0, 3])
def test_a_spent_budget_is_a_failed_check_and_no_call_passes_the_cap(on_error, calls):
    model = confident("George Eliot")
    settings = policy(budget={"request": {"calls": calls}}, on_error=on_error)
    decision = Guard(settings, model=model).ask(ASKED)
    assert (decision.action, decision.checked, decision.unchecked) == (on_error, False, None)
    assert decision.error == f"the budget of {calls} checking calls per request is spent"
    assert decision.calls == len(model.requests) == 1 + calls


def test_paraphrases_and_retries_count_against_the_budget():
    model = ScriptedModel("Eliot", [ModelError("busy", status=503, retry_after=0, retryable=True)])
    settings = policy({"perturber": "paraphrase"}, budget={"request": {"calls": 6}})
    assert "budget" in Guard(settings, model=model).ask(ASKED).error
    assert len(model.requests) == 7


def test_a_cap_that_an_early_stop_keeps_to_fails_only_the_unclear_cases():
    settings = policy(budget={"request": {"calls": 2}}, measure="as_needed")
    assert Guard(settings, model=confident("Eliot")).ask(ASKED).action == "allow"
    assert Guard(settings, model=guessing("Eliot")).ask(ASKED).rule == "unstable"
    torn = ScriptedModel("Eliot", ["Eliot", "Dickens"])
    assert "budget" in Guard(settings, model=torn).ask(ASKED).error


def test_a_prompt_too_long_for_the_cap_on_tokens_is_not_probed():
    model = confident("George Eliot")
    guard = Guard(policy(budget={"request": {"tokens": 500}}), model=model)
    decision = guard.ask(ASKED, context=["A long passage. " * 200])
    assert decision.error == "the budget of 500 checking tokens per request is spent"
    assert len(model.requests) == 1
    assert guard.ask(ASKED).checked


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, time=lambda: clock.now)
    monkeypatch.setattr(budget, "time", clock)
    return clock


@pytest.mark.parametrize("cap", [{"calls": 8}, {"tokens": 8000}])
def test_a_periods_budget_is_shared_and_comes_back(clock, cap):
    guard = Guard(policy(budget={"hour": cap}), model=ScriptedModel(DRAFT, [PROBE]))
    assert [guard.ask(ASKED).checked for _ in range(2)] == [True, True]
    clock.now = 3599
    assert "per hour is spent" in guard.using(confident("Eliot")).ask(ASKED).error
    clock.now = 3600
    assert guard.ask(ASKED).checked


def test_requests_side_by_side_do_not_pass_a_periods_cap(clock):
    model = ScriptedModel("George Eliot", delay=0.01)
    guard = Guard(policy(budget={"day": {"calls": 10}}), model=model)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(guard.ask, [ASKED] * 8))
    assert sum(request.purpose != "draft" for request in model.requests) == 10


def test_a_guard_with_a_budget_can_be_copied():
    guard = Guard(policy(budget={"day": {"calls": 9}}), model=lambda messages: "George Eliot")
    assert copy.deepcopy(guard).ask(ASKED).checked


def test_probes_repeat_the_prompt_byte_for_byte_up_to_the_question(upstream):
    def reply(body):
        answer = completion("George Eliot")
        answer.body["usage"]["prompt_tokens_details"] = {"cached_tokens": 8 * is_probe(body)}
        return answer

    upstream.reply = reply
    messages = [
        {"role": "system", "content": "Sei genau.\r\n\tCafé  "},
        {"role": "user", "content": "Hi", "name": "ada"},
        {"role": "assistant", "content": "Hello!"},
        {"role": "user", "content": ASKED},
    ]
    params = {
        "tools": [{"type": "function", "function": {"name": "z", "parameters": {"b": 1, "a": 2}}}],
        "prompt_cache_key": "shop",
    }
    guard = Guard(policy(model=upstream.model))
    decision = guard.ask(messages, context=["Middlemarch  is a novel. "], params=params)
    draft, *probes = (
        json.dumps([body["prompt_cache_key"], body["tools"], body["messages"]])
        for body in upstream.requests
    )
    prefix = draft[: draft.rindex(ASKED)]
    assert "a novel" in prefix and len(set(probes)) == 4
    assert all(probe.startswith(prefix) for probe in probes)
    assert decision.usage.cached_tokens == 32
