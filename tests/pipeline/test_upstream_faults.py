"""What an API can do to a decision, over real HTTP."""

import asyncio
import threading
import time
from collections import Counter
from itertools import count

import pytest

from guardrail import Guard, ModelError, PolicyError
from tests.policies import policy
from tests.upstream import HANG, RESET, TRICKLE, Raw, completion, failure, is_probe

QUESTION = "What is the capital of France?"
NOW = {"retry-after": "0"}
FAULTS = {
    "429": failure(429, headers=NOW),
    "500": failure(500, headers=NOW),
    "reset": RESET,
    "html": Raw("<html>Sign in</html>"),
    "error body": Raw({"error": {"message": "overloaded"}}),
    "no choices": Raw({"choices": []}),
    "null content": completion(None),
}
each_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


def guard_on(upstream, probing=None, **keys):
    return Guard(policy(probing, model=upstream.model, **keys))


@each_fault
def test_probe_that_fails_once_is_retried(upstream, fault):
    seen = Counter()

    def reply(body):
        seen[body.get("seed")] += 1
        return fault if is_probe(body) and seen[body["seed"]] == 1 else "Paris"

    upstream.reply = reply
    decision = guard_on(upstream).ask(QUESTION)
    assert (decision.action, decision.probes_used, decision.calls) == ("allow", 4, 9)
    assert len(upstream.requests) == 9
    assert decision.usage.output_tokens == 10


@each_fault
def test_too_few_probes_give_on_error(upstream, fault):
    upstream.reply = lambda body: fault if is_probe(body) else "Paris"
    decision = guard_on(upstream, on_error="refuse", limits={"retries": 1}).ask(QUESTION)
    assert (decision.action, decision.checked, decision.calls) == ("refuse", False, 9)
    assert "0 of 4 probes" in decision.error


def test_failed_probe_is_missing_evidence_and_not_disagreement(upstream):
    turn = count()
    upstream.reply = lambda body: failure(400) if is_probe(body) and next(turn) == 0 else "Paris"
    decision = guard_on(upstream).ask(QUESTION)
    assert (decision.action, decision.probes_used, decision.signals["disagreement"]) == (
        "allow",
        3,
        0,
    )


def test_retry_waits_as_long_as_the_server_asks(upstream):
    times = []

    def reply(body):
        if is_probe(body):
            times.append(time.monotonic())
        return (
            failure(429, headers={"retry-after": "1"})
            if is_probe(body) and not times[1:]
            else "Paris"
        )

    upstream.reply = reply
    assert guard_on(upstream, {"probes": 1}).ask(QUESTION).action == "allow"
    assert times[1] - times[0] >= 1


def test_retry_that_would_pass_the_deadline_is_not_made(upstream):
    busy = failure(429, headers={"retry-after": "3600"})
    upstream.reply = lambda body: busy if is_probe(body) else "Paris"
    decision = guard_on(upstream).ask(QUESTION)
    assert (decision.calls, decision.checked) == (5, False)
    assert "429" in decision.error


@pytest.mark.parametrize("stall", [HANG, TRICKLE], ids=["hang", "trickle"])
def test_stalled_probes_are_cancelled_at_the_deadline(upstream, stall):
    upstream.reply = lambda body: stall if is_probe(body) else "Paris"
    decision = guard_on(upstream, deadline_seconds=2).ask(QUESTION)
    assert (decision.action, decision.checked) == ("abstain", False)
    assert all(upstream.hung_up.acquire(timeout=20) for _ in range(4))


def test_one_stalled_probe_does_not_spoil_the_others(upstream):
    turn = count()
    upstream.reply = lambda body: HANG if is_probe(body) and next(turn) == 0 else "Paris"
    decision = guard_on(upstream, deadline_seconds=5).ask(QUESTION)
    assert (decision.action, decision.probes_used) == ("allow", 3)


def test_blocking_function_that_hangs_does_not_hold_up_the_decision():
    release = threading.Event()

    def model(messages):
        return "Paris" if messages[0]["content"] == QUESTION or release.wait(60) else ""

    decision = Guard(policy(deadline_seconds=1), model=model).ask(QUESTION)
    release.set()
    assert (decision.action, decision.checked) == ("abstain", False)


@pytest.mark.parametrize(
    "fault, status", [(failure(503, headers=NOW), 503), (failure(401), 401), (HANG, 504)]
)
def test_failed_draft_is_recorded_and_raised(upstream, fault, status):
    upstream.reply = lambda body: "Paris" if is_probe(body) else fault
    guard = guard_on(upstream, on_error="allow", deadline_seconds=2)
    with pytest.raises(ModelError) as caught:
        guard.ask(QUESTION)
    assert caught.value.status == status
    assert guard.audit.get(caught.value.decision_id).decision.error


def test_key_that_the_server_echoes_goes_no_further(upstream, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    upstream.reply = lambda body: failure(401, "Incorrect API key: sk-very-secret")
    with pytest.raises(ModelError, match="check the key") as caught:
        guard_on(upstream).ask(QUESTION)
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("audit.db*"))
    assert b"Incorrect API key" in stored
    assert b"sk-very-secret" not in stored + str(caught.value).encode()


def test_missing_key_is_named(upstream):
    with pytest.raises(PolicyError, match="set MY_KEY"):
        Guard(policy(model=upstream.model | {"api_key_env": "MY_KEY"})).ask(QUESTION)


@pytest.mark.parametrize(
    "refusal",
    [
        completion(None, refusal="Paris"),
        completion("", "content_filter"),
        failure(400, code="content_filter"),
    ],
)
def test_refused_probes_decline_and_never_agree(upstream, refusal):
    upstream.reply = lambda body: refusal if is_probe(body) else "Paris"
    signals = guard_on(upstream).ask(QUESTION).signals
    assert signals["declined"] > 0.5
    assert signals["disagreement"] == signals["instability"] == pytest.approx(1)


@pytest.mark.parametrize("param", ["temperature", "n", "seed"])
@pytest.mark.parametrize(
    "complaint",
    [
        lambda param: failure(400, "Unsupported parameter.", param=param),
        lambda param: Raw([{"error": {"message": f'Unknown name "{param}"'}}], 400),
        lambda param: Raw({"detail": f"Unexpected keys: {{'{param}'}}"}, 422),
    ],
)
def test_rejected_parameter_is_left_out_remembered_and_noted(upstream, param, complaint):
    upstream.reply = lambda body: complaint(param) if param in body else "Paris"
    guard, params = guard_on(upstream), {"n": 1, "max_tokens": 50}
    first = guard.ask(QUESTION, params=params)
    assert (first.action, first.calls) == ("allow", len(upstream.requests))
    second = guard.ask(QUESTION, params=params)
    assert (second.calls, second.notes) == (5, (f"mock rejects {param}, so it was left out",))


def test_one_callers_bad_value_does_not_switch_a_parameter_off(upstream):
    too_hot = failure(400, "Invalid temperature", param="temperature")
    upstream.reply = lambda body: too_hot if body.get("temperature", 0) > 2 else "Paris"
    guard = guard_on(upstream)
    with pytest.raises(ModelError):
        guard.ask(QUESTION, params={"temperature": 70})
    assert guard.ask(QUESTION).notes == ()


def test_probes_are_separate_observations_behind_a_cache_and_at_temperature_zero(upstream):
    guard = guard_on(upstream, {"perturber": "resample"})
    decisions = [guard.ask(QUESTION, params={"temperature": 0}) for _ in range(2)]
    probes = list(filter(is_probe, upstream.requests))
    assert len({str(body) for body in probes}) == 8
    assert {body["temperature"] for body in probes} == {0.7}
    assert all(guard.audit.get(decision.id).draft == "Paris" for decision in decisions)


def test_draft_and_probes_are_in_flight_together(upstream):
    together = threading.Barrier(5, timeout=20)
    upstream.reply = lambda body: together.wait() * "" + "Paris"
    assert guard_on(upstream).ask(QUESTION).calls == 5


def test_probes_keep_to_the_concurrency_limit_and_can_wait_for_the_draft():
    active, peak, order = 0, 0, []

    async def model(messages):
        nonlocal active, peak
        active += 1
        peak = max(peak, active)
        order.append((messages[0]["content"], active))
        await asyncio.sleep(0.01)
        active -= 1
        return "Paris"

    Guard(policy({"probes": 8}, limits={"concurrency": 2}, wait_for_draft=True), model=model).ask(
        QUESTION
    )
    assert (peak, order[0], order[1][1]) == (2, (QUESTION, 1), 1)


async def test_cancelled_caller_cancels_its_calls(upstream):
    upstream.reply = lambda body: HANG
    task = asyncio.create_task(guard_on(upstream).aask(QUESTION))
    while len(upstream.requests) < 5:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    task.cancel()
    for _ in range(5):
        assert await asyncio.to_thread(upstream.hung_up.acquire, timeout=20)


def test_one_guard_serves_one_event_loop_after_another(upstream):
    guard = guard_on(upstream)
    assert [asyncio.run(guard.aask(QUESTION)).calls for _ in range(3)] == [5, 5, 5]
