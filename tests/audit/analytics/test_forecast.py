"""What a monitor says that enforcing would do, against enforcing the same traffic."""

import asyncio
import random
from contextlib import suppress

import pytest

from guardrail import Answer, Guard, ModelError, Usage
from guardrail.audit import AuditLog
from guardrail.testing import ScriptedModel
from guardrail.values.decision import Cost
from tests.audit.traffic import commit, judged, record
from tests.policies import policy

CONTEXT = "The Pro plan costs $12 per month. It keeps 30 days of history."
DRAFTS = {
    "right": CONTEXT,
    "partly": "The Pro plan costs $12 per month. Zebras get 75 free llamas.",
    "wrong": "Zebras get 75 free llamas.",
    "unjudged": "It keeps 30 days of history.",
}
PRICES = {"small": {"input": 1, "output": 4}, "large": {"input": 10, "output": 40}}
BANNED = {"when": {"tags": {"topic": "legal"}}, "action": "refuse"}
TRIM = {"when": {"unsupported": {"above": 0.5}}, "action": "trim"}


class Shop(ScriptedModel):
    async def generate(self, request):
        sent = str(request.messages)
        kind = next((kind for kind in DRAFTS if f"Case {kind}?" in sent), None)
        if kind is None or (kind == "unjudged" and request.purpose == "aside"):
            raise ModelError("it is down")
        text = (
            (await super().generate(request)).text if request.purpose == "aside" else DRAFTS[kind]
        )
        return Answer(text, usage=Usage(len(sent) // 4, len(text) // 4))


def totals(rules, traffic, **keys):
    settings = {"detectors": {"grounding": {}}, "rules": rules, "prices": PRICES, **keys}
    stronger = Shop("", name="large") if "to" in rules[-1] else None
    guard = Guard(settings, model=Shop("", name="small"), escalate_to=stronger, audit="sqlite://")

    async def ask(kind, topic):
        with suppress(ModelError):
            await guard.aask(f"Case {kind}?", context=CONTEXT, tags={"topic": topic})

    async def ask_all():
        await asyncio.gather(*(ask(*each) for each in traffic))
        await guard.aflush()

    asyncio.run(ask_all())
    return guard.audit.stats()[0]


def test_a_sample_foretells_enforcing_with_tag_rules_and_failures(monkeypatch):
    monkeypatch.setattr("secrets.SystemRandom.random", random.Random(0).random, raising=False)
    kinds = [*DRAFTS, "down", "down"]
    traffic = [(kind, topic) for kind in kinds for topic in ("legal", "plans", "plans")]

    enforced = totals([BANNED, TRIM], traffic)
    exact = totals([BANNED, TRIM], traffic, mode="monitor").if_enforced
    sampled = totals([BANNED, TRIM], traffic * 20, mode="monitor", sample=0.2).if_enforced

    shares = {effect: count / len(traffic) for effect, count in enforced.effects.items()}
    assert {effect for effect in shares if not shares[effect]} == {"revised", "escalated"}
    assert exact.shares == pytest.approx(shares)
    assert ["retries of 6 requests with no draft" in each for each in exact.left_out] == [True]
    assert exact.cost.total == pytest.approx(enforced.cost.total)
    assert (sampled.requests, sampled.estimated > 150) == (20 * len(traffic), True)
    assert sampled.shares == pytest.approx(shares, abs=0.1)  # two standard errors
    assert sampled.cost.total == pytest.approx(20 * enforced.cost.total, rel=0.3)


def test_escalations_stand_apart_and_their_cost_is_named_as_left_out():
    rules = [TRIM | {"action": "escalate", "to": {"provider": "openai", "name": "large"}}]

    forecast = totals(rules, [("right", ""), ("wrong", "")], mode="monitor").if_enforced

    assert (forecast.shares["escalated"], forecast.shares["withheld"]) == (0.5, 0)
    assert forecast.left_out == (
        "It leaves out the cost and the answers of the stronger model, for 1 request.",
    )


def test_a_deadline_and_a_budget_that_only_enforcing_would_meet_are_named():
    like = judged(policy(mode="monitor", sample=0.5, budget={"day": {"calls": 100}}))
    slow = like.decision.timings.model_copy(update={"total_ms": 33_000})
    left = record(like, unchecked="not_sampled", checked=False)
    commit(log := AuditLog(), [record(like, timings=slow), left])

    deadline, budget = log.stats()[0].if_enforced.left_out

    assert ("deadline_seconds, which 2 requests" in deadline, "budget" in budget) == (True, True)


def test_requests_from_before_the_policy_had_prices_are_named():
    before, after = (judged(policy(mode="monitor", prices=prices)) for prices in ({}, PRICES))
    commit(log := AuditLog(), [record(before), record(after, cost=Cost(draft=1, checks=2))])

    forecast = log.stats()[0].if_enforced

    assert forecast.left_out == ("The cost leaves out 1 request without a price.",)
