"""What one decision learns of an upstream spares the others."""

import asyncio
import threading
import time

import pytest

from guardrail import Guard, ModelError
from guardrail.pipeline import upstream as health
from tests.policies import policy
from tests.server.running import eventually
from tests.upstream import failure

QUESTION = "What is the capital of France?"


def guard_on(upstream, name="mock", **keys):
    return Guard(policy(model=upstream.model | {"name": name}, wait_for_draft=True, **keys))


@pytest.mark.parametrize("status", [429, 503])
def test_long_pause_stops_every_guard_on_that_model_and_no_other(upstream, status):
    upstream.reply = lambda body: failure(status, headers={"retry-after": "60"})
    first, second = guard_on(upstream), guard_on(upstream)
    for guard in (first, second, first):
        with pytest.raises(ModelError) as caught:
            guard.ask(QUESTION)
        assert caught.value.status == status and 0 < caught.value.retry_after <= 60
    assert len(upstream.requests) == 1
    assert first.audit.get(caught.value.decision_id).decision.calls == 0
    upstream.reply = lambda body: "Paris"
    assert guard_on(upstream, "another").ask(QUESTION).action == "allow"


def test_short_pause_is_waited_out_by_the_next_decision(upstream):
    times = []

    def reply(body):
        times.append(time.monotonic())
        return "Paris" if times[1:] else failure(429, headers={"retry-after-ms": "400"})

    upstream.reply = reply
    guard = guard_on(upstream, limits={"retries": 0})
    with pytest.raises(ModelError):
        guard.ask(QUESTION)
    assert guard.ask(QUESTION).action == "allow"
    assert times[1] - times[0] >= 0.4


@pytest.mark.parametrize("fault", [failure(429), failure(400, headers={"retry-after": "60"})])
def test_failure_that_may_be_one_callers_own_pauses_nobody(upstream, fault):
    upstream.reply = lambda body: fault if body.get("user") else "Paris"
    guard = guard_on(upstream, limits={"retries": 0})
    with pytest.raises(ModelError):
        guard.ask(QUESTION, params={"user": "greedy"})
    assert guard.ask(QUESTION).action == "allow"


def test_calls_of_a_draft_that_fails_in_the_end_are_all_counted(upstream):
    unsupported = failure(400, "Unsupported parameter.", param="seed")
    upstream.reply = lambda body: unsupported if "seed" in body else failure(401)
    guard = guard_on(upstream)
    with pytest.raises(ModelError) as caught:
        guard.ask(QUESTION, params={"seed": 1})
    assert guard.audit.get(caught.value.decision_id).decision.calls == len(upstream.requests) == 2


def test_hung_model_holds_a_bounded_number_of_threads_and_recovers(monkeypatch):
    monkeypatch.setattr(health, "MOST_HUNG", 3)
    release, entered = threading.Event(), []

    def model(messages):
        entered.append(messages)
        return release.wait(60) and "Paris"

    guard = Guard(policy(deadline_seconds=0.2, wait_for_draft=True), model=model)

    def status():
        try:
            guard.ask(QUESTION)
        except ModelError as error:
            return error.status
        return 200

    assert [status() for _ in range(8)] == [504] * 3 + [503] * 5
    assert len(entered) == 3
    release.set()
    eventually(lambda: status() == 200)


async def test_calls_that_were_cancelled_early_do_not_count_as_hung(monkeypatch):
    monkeypatch.setattr(health, "MOST_HUNG", 1)
    release, entered = threading.Event(), []

    def model(messages):
        entered.append(messages)
        return (len(entered) > 1 or release.wait(60)) and "Paris"

    guard = Guard(policy(wait_for_draft=True), model=model)
    leaving = asyncio.create_task(guard.aask(QUESTION))
    await asyncio.to_thread(eventually, lambda: entered)
    leaving.cancel()
    assert (await guard.aask(QUESTION)).action == "allow"
    release.set()
