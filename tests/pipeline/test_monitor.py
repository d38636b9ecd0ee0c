import asyncio
import copy
import sqlite3
from contextlib import closing

import cloudpickle
import pytest

from guardrail import AuditError, Guard, Measurement, ModelError
from guardrail.audit import AuditLog
from guardrail.testing import ScriptedModel, guessing
from guardrail.values.request import Request
from tests.pipeline.streaming import (
    CONTEXT,
    INVENTED,
    PRICE,
    QUESTION,
    Directed,
    Gate,
    forever,
    grounded,
)
from tests.policies import policy


class Gated:
    """A detector that measures only when the test lets it."""

    signals = ("doubt",)

    def __init__(self):
        self.gate = Gate()
        self.loops = []

    async def measure(self, inquiry):
        self.loops.append(asyncio.get_running_loop())
        await self.gate()
        return Measurement({"doubt": 1})


def gated(**keys):
    detector = Gated()
    rules = [{"when": {"doubt": {"above": 0.5}}, "action": "abstain"}]
    keys = {"detectors": {"gated": detector}, "rules": rules, "mode": "monitor", **keys}
    return Guard(keys, model=ScriptedModel(INVENTED)), detector


def actions(guard):
    return [entry.decision.action for entry in guard.audit.entries()]


def test_the_answer_comes_before_its_check_and_after_its_row(audit_url):
    guard, detector = gated()
    decision = guard.ask(QUESTION, user="ann", tags={"app": "desk"})
    assert (decision.text, decision.unchecked, decision.checked) == (INVENTED, "pending", False)
    assert (actions(guard), guard.pending) == (["unfinished"], 1)
    assert not guard.flush(timeout=0.01)
    detector.gate.open()
    assert guard.flush()
    entry = guard.audit.get(decision.id)
    assert (entry.decision.action, entry.decision.text) == ("abstain", INVENTED)
    assert (entry.user, entry.tags, guard.pending) == ("ann", {"app": "desk"}, 0)
    assert guard.audit.verify().ok


def test_pieces_go_out_as_they_come():
    gate = Gate()
    guard = Guard(grounded(mode="monitor"), model=Directed("Zan", gate, "zibar"))
    stream = guard.stream(QUESTION, context=CONTEXT)
    assert (next(stream), actions(guard)) == ("Zan", ["unfinished"])
    gate.open()
    assert list(stream) == ["zibar"]
    assert stream.decision.text == "Zanzibar"


async def test_the_check_costs_what_it_does_in_shadow_mode_and_is_reported_once():
    shadow = await Guard(policy(mode="shadow"), model=guessing("Oslo")).aask("Who won?")
    guard, decided = Guard(policy(mode="monitor"), model=guessing("Oslo")), []
    result = await guard.run(
        Request.of("Who won?"), decision_id="a" * 32, on_decided=decided.append
    )
    await guard.aflush()
    [later] = decided
    assert (result.decision.calls, later.id) == (1, "a" * 32)
    assert (later.action, later.calls) == (shadow.action, shadow.calls)


@pytest.mark.parametrize(("sample", "fewest", "most"), [(0, 0, 0), (0.5, 8, 52)])
async def test_a_share_is_checked_and_the_rest_is_recorded_as_not_sampled(sample, fewest, most):
    guard = Guard(grounded(mode="monitor", sample=sample), model=ScriptedModel(PRICE))
    await asyncio.gather(*(guard.aask(QUESTION, context=CONTEXT) for _ in range(60)))
    await guard.aflush()
    found = [(e.decision.checked, e.decision.unchecked) for e in guard.audit.entries()]
    assert fewest <= found.count((True, None)) <= most
    assert found.count((True, None)) + found.count((False, "not_sampled")) == 60


def test_a_full_queue_drops_checks_and_says_so(caplog):
    guard, detector = gated(limits={"pending_checks": 3, "concurrent_checks": 2})
    decisions = [guard.ask(QUESTION) for _ in range(5)]
    assert [each.unchecked for each in decisions] == ["pending"] * 3 + ["dropped"] * 2
    assert {each.text for each in decisions} == {INVENTED}
    assert len(detector.loops) == 2
    assert len([line for line in caplog.messages if "dropped" in line]) == 1
    detector.gate.open()
    guard.flush()
    assert [e.decision.unchecked for e in guard.audit.entries()] == [None] * 3 + ["dropped"] * 2


def test_a_check_runs_on_the_callers_loop_and_outlives_it():
    guard, detector = gated(limits={"concurrent_checks": 1})

    async def ask_twice():
        await guard.aask(QUESTION)
        await guard.aask(QUESTION)
        assert detector.loops == [asyncio.get_running_loop()]

    asyncio.run(ask_twice())
    detector.gate.open()
    assert guard.flush(10)
    assert actions(guard) == ["abstain"] * 2


async def test_a_blocking_flush_inside_a_loop_does_not_wait_for_that_loop():
    guard, detector = gated()
    await guard.aask(QUESTION)
    detector.gate.open()
    assert guard.flush(10)
    await asyncio.sleep(0.01)
    assert actions(guard) == ["abstain"]


def test_check_decides_at_once():
    guard = Guard(grounded("abstain", mode="monitor", sample=0), model=ScriptedModel(""))
    decision = guard.check(QUESTION, INVENTED, context=CONTEXT)
    assert (decision.action, decision.text) == ("abstain", INVENTED)


@pytest.mark.parametrize("mode", ["monitor", "shadow"])
def test_a_prompt_over_the_limit_is_answered_and_its_check_fails(mode):
    guard = Guard(grounded(mode=mode, limits={"prompt_chars": 9}), model=ScriptedModel(PRICE))
    decision = guard.ask(QUESTION)
    guard.flush()
    assert decision.text == PRICE
    assert "limits.prompt_chars" in guard.audit.get(decision.id).decision.error


def test_a_stream_is_tried_again_only_before_its_first_piece():
    class Flaky(Directed):
        def stream(self, request):
            self.steps = (
                [PRICE] if self.calls else [ModelError("busy", retryable=True, retry_after=0)]
            )
            return super().stream(request)

    stream = Guard(grounded(mode="monitor", sample=0), model=Flaky()).stream(QUESTION)
    assert (list(stream), stream.decision.calls) == ([PRICE], 2)


def test_only_silence_counts_against_the_deadline(monkeypatch):
    monkeypatch.setattr("guardrail.pipeline.drafting.PATIENCE", 0)
    steps = ["word ", lambda: asyncio.sleep(0.06)] * 10
    guard = Guard(grounded(mode="monitor", deadline_seconds=0.5), model=Directed(*steps, forever))
    stream = guard.stream(QUESTION)
    assert [next(stream) for _ in range(10)] == ["word "] * 10
    with pytest.raises(ModelError, match=r"fell silent for 0\.5 s") as raised:
        next(stream)
    assert guard.audit.get(raised.value.decision_id).decision.text == "word " * 10


def test_leaving_a_loop_early_ends_the_call_and_leaves_a_row():
    model = Directed("Zan", forever)
    guard = Guard(grounded(mode="monitor"), model=model)
    for _ in guard.stream(QUESTION):
        break
    assert model.cut_short.is_set()
    [entry] = guard.audit.entries()
    assert (entry.decision.unchecked, entry.draft, entry.decision.calls) == ("cancelled", "Zan", 1)


@pytest.mark.parametrize("keys", [{}, {"mode": "monitor"}, {"stream": "sentences"}])
@pytest.mark.parametrize("streams", [False, True])
async def test_a_cancelled_caller_ends_the_call_and_leaves_a_row(keys, streams):
    called = asyncio.Event()

    async def announce():
        called.set()

    model = Directed(announce, forever)
    guard = Guard(grounded(**keys), model=model)
    asking = asyncio.ensure_future(anext(guard.astream("Hi?")) if streams else guard.aask("Hi?"))
    await called.wait()
    asking.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asking
    assert model.cut_short.is_set()
    [entry] = guard.audit.entries()
    assert (entry.decision.unchecked, entry.decision.released) == ("cancelled", False)


@pytest.mark.parametrize("keys", [{}, {"mode": "monitor"}, {"stream": "sentences"}])
def test_a_request_fails_before_it_spends_when_the_log_is_locked(tmp_path, keys):
    log, model = AuditLog(timeout=0.05), ScriptedModel(PRICE)
    log.ping()
    with closing(sqlite3.connect(tmp_path / "audit.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(AuditError):
            list(Guard(grounded(**keys), model=model, audit=log).stream(QUESTION))
    assert model.requests == []


@pytest.mark.parametrize("keys", [{"mode": "monitor"}, {"stream": "sentences"}])
def test_no_text_leaves_if_its_row_cannot_be_begun(monkeypatch, keys):
    async def refuse(self, start):
        raise AuditError("the disk is full")

    monkeypatch.setattr(AuditLog, "begin", refuse)
    model = Directed(f"{PRICE} E", forever)
    with pytest.raises(AuditError):
        next(Guard(grounded(**keys), model=model).stream(QUESTION, context=CONTEXT))
    assert model.cut_short.is_set()


def test_an_outcome_that_cannot_be_stored_is_logged_and_its_row_stays(monkeypatch, caplog):
    async def refuse(self, record):
        raise AuditError("the disk is full")

    monkeypatch.setattr(AuditLog, "commit", refuse)
    guard = Guard(grounded(mode="monitor"), model=ScriptedModel(PRICE))
    decision = guard.ask(QUESTION)
    assert (guard.flush(10), guard.pending) == (False, 0)
    assert f"{decision.id} was not recorded: the disk is full" in caplog.text
    assert actions(guard) == ["unfinished"]


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda g: cloudpickle.loads(cloudpickle.dumps(g))]
)
@pytest.mark.parametrize("keys", [{}, {"mode": "monitor"}, {"budget": {"day": {"calls": 99}}}])
def test_a_guard_that_was_used_can_be_copied(copied, keys):
    guard = Guard(policy(**keys), model=lambda messages: "Oslo")
    guard.ask("Who won?")
    twin = copied(guard)
    assert twin.pending == 0
    assert twin.ask("Who won?").text == "Oslo"
    assert guard.flush(10) and twin.flush(10)
    assert actions(twin) == ["allow"] * 2
