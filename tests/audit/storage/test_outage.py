"""What was served is recorded, even if the database goes away before its outcome is known."""

from contextlib import contextmanager

import pytest

from guardrail import AuditError, Guard, Request
from guardrail.audit import AuditLog
from guardrail.base.concurrency import run_sync
from guardrail.pipeline import backlog
from guardrail.testing import ScriptedModel
from tests.audit.traffic import connection
from tests.pipeline.streaming import CONTEXT, HISTORY, PRICE, QUESTION, Directed, Gate, grounded
from tests.server.running import eventually


@pytest.fixture(autouse=True)
def outcomes(monkeypatch):
    for name in ("kept", "size", "lost"):
        monkeypatch.setattr(backlog.outcomes, name, 0)
    return backlog.outcomes


class SlowJudge(ScriptedModel):
    def __init__(self):
        super().__init__(PRICE)
        self.gate = Gate()

    async def generate(self, request):
        if request.purpose == "aside":
            await self.gate()
        return await super().generate(request)


def guarding(model, **keys):
    log = AuditLog(timeout=60)
    log.ping()
    return Guard(grounded(**keys), model=model, audit=log)


@contextmanager
def away(guard):
    """Another connection holds the log's lock for longer than the guard waits."""
    database = guard.audit._database
    with connection() as holder:
        holder.exec_driver_sql("UPDATE guardrail_head SET seq = seq")
        database.timeout = 0.1
        yield
    database.timeout = 60


def test_checks_that_end_in_an_outage_are_written_after_it(audit_url, outcomes):
    guard, decided = guarding(model := SlowJudge(), mode="monitor"), []
    request = Request.of(QUESTION, context=CONTEXT)
    ids = [run_sync(guard.run(request, on_decided=decided.append)).decision.id for _ in range(5)]

    with away(guard):
        model.gate.open()
        eventually(lambda: outcomes.kept == 5)
        assert (guard.flush(0), guard.pending, decided) == (False, 5, [])
        with pytest.raises(AuditError):
            guard.ask(QUESTION)

    assert guard.flush()
    assert [(e.draft, e.decision.checked) for e in map(guard.audit.get, ids)] == [(PRICE, True)] * 5
    assert sorted(decision.id for decision in decided) == sorted(ids)
    assert (outcomes.kept, outcomes.size, outcomes.lost, guard.audit.verify().ok) == (0, 0, 0, True)


@pytest.mark.parametrize(
    "keys", [{"mode": "monitor"}, {"mode": "monitor", "sample": 0}, {"stream": "sentences"}]
)
@pytest.mark.parametrize("leaves", [False, True])
def test_a_stream_that_ends_in_an_outage_keeps_its_outcome(keys, leaves, outcomes, monkeypatch):
    monkeypatch.setattr("guardrail.audit.row._CANCELLED_WAIT_SECONDS", 0)
    guard = guarding(Directed(f"{PRICE} The", gate := Gate(), HISTORY[3:]), **keys)
    with guard.stream(QUESTION, context=CONTEXT) as stream:
        text = next(stream)
        with away(guard):
            if leaves:
                stream.close()
            else:
                gate.open()
                assert text + "".join(stream) == f"{PRICE} {HISTORY}"
            eventually(lambda: outcomes.kept)

    assert guard.flush()
    (entry,) = guard.audit.entries()
    assert entry.draft == (f"{PRICE} The" if leaves else f"{PRICE} {HISTORY}")


def test_what_does_not_fit_in_memory_is_counted_as_lost(outcomes, monkeypatch, caplog):
    monkeypatch.setattr(backlog, "_MOST_KEPT", 500_000)
    guard = guarding(model := SlowJudge(), mode="monitor")
    for number in range(5):
        guard.ask(QUESTION, context=[*CONTEXT, str(number) * 100_000])

    with away(guard):
        model.gate.open()
        eventually(lambda: outcomes.kept + outcomes.lost == 5)
        assert 0 < outcomes.size <= 500_000

    assert (guard.flush(), guard.flush()) == (False, True)
    assert guard.audit.stats()[0].unfinished <= outcomes.lost == caplog.text.count("not recorded")
    assert 0 < outcomes.lost < 5


def test_a_process_that_ends_does_not_wait_for_ever(outcomes, monkeypatch, caplog):
    monkeypatch.setattr(backlog, "_LAST_WAIT", 0.1)
    guard = guarding(model := SlowJudge(), mode="monitor")
    guard.ask(QUESTION, context=CONTEXT)

    with away(guard):
        model.gate.open()
        backlog.finish_all()

    assert "1 outcomes are lost" in caplog.text
    assert guard.flush()
