"""Rows that are committed before their decisions, and whether the log can be written at all."""

import asyncio
import io
import json
from dataclasses import replace

import pytest

from guardrail import AuditError, InputError, Request
from guardrail.audit import AuditLog, Filter
from guardrail.audit.entry import Start
from guardrail.testing import guessing
from tests.audit.traffic import QUESTION, commit, connection, everything_stored, judged, record, sql
from tests.policies import on_disagreement, policy


def begin(log, like=None, **known):
    like = like or record()
    known = {"revision": like.revision, "request": like.request, "model": "m"} | known
    start = Start(**known)
    asyncio.run(log.begin(start))
    return start, start.finish(like)


def test_a_row_without_an_outcome_shows_as_unfinished(log, guardrail):
    start, _ = begin(log, user="u1", tags={"app": "books"})

    entry, (stats,) = log.get(start.id), log.stats()
    assert (entry.unfinished, entry.question, entry.draft) == (True, QUESTION, None)
    for where in (None, Filter(action="unfinished"), Filter(user="u1", tags={"app": "books"})):
        assert [(s.id, s.action) for s in log.list(where)] == [(start.id, "unfinished")]
    assert (stats.decisions, stats.unfinished, stats.failures) == (0, 1, 0)
    assert (log.outcome(start.id).status, log.outcome(start.id).released) == ("unfinished", False)
    assert (log.replay(policy()).decisions, log.drift(), log.verify().ok) == (0, [], True)
    log.export(out := io.StringIO())
    assert json.loads(out.getvalue())["action"] == "unfinished"
    for command in (["list"], ["stats"], ["show", start.id], ["export", "--format", "csv"]):
        status, printed, _ = guardrail("audit", *command)
        assert (status, "unfinished" in printed) == (0, True)


@pytest.mark.parametrize("key", [None, "a key for the chain"])
def test_the_outcome_is_a_later_event_and_the_request_counts_once(audit_url, key):
    log = AuditLog(key=key)
    start, outcome = begin(log, user="u1")
    (other,) = commit(log, [record()])
    head = log.verify().head

    commit(log, [outcome])

    entry, (stats,) = log.get(start.id), log.stats()
    assert (entry.decision, entry.draft, entry.user) == (outcome.decision, "George Eliot", "u1")
    assert [summary.id for summary in log.list()] == [other, start.id]
    assert log.list(Filter(action="unfinished")) == []
    assert (stats.decisions, stats.unfinished, log.replay(policy()).unchanged) == (2, 0, 2)
    assert (log.verify(head).ok, log.verify().rows) == (True, 3)
    commit(log, [outcome, outcome])  # as after a write that was never confirmed
    assert log.verify().rows == 3


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE guardrail_decisions SET action = 'refuse'",
        "UPDATE guardrail_decisions SET failed = true",
        "UPDATE guardrail_contents SET draft = 'Dickens'",
        "UPDATE guardrail_events SET details = '[]'",
        "DELETE FROM guardrail_events",
    ],
)
def test_a_change_to_a_finished_row_breaks_the_chain(log, change):
    commit(log, [begin(log)[1]])

    sql(change)

    assert log.verify().fault.seq == 1


def test_a_start_and_its_outcome_may_arrive_together(log):
    like = record()
    start = Start(revision=like.revision, request=like.request, model="m")

    async def both():
        await asyncio.gather(log.begin(start), log.commit(start.finish(like)))

    asyncio.run(both())

    assert ([s.action for s in log.list()], log.verify().ok) == (["allow"], True)


def test_a_start_may_arrive_after_its_outcome_but_another_may_not_take_its_id(log):
    like = record()
    start = Start(revision=like.revision, request=like.request, model="m")
    commit(log, [start.finish(like)])

    asyncio.run(log.begin(start))
    with pytest.raises(AuditError):
        begin(log, id=start.id)

    assert ([s.action for s in log.list()], log.verify().ok) == (["allow"], True)


def test_an_erasure_holds_for_an_outcome_that_arrives_after_it(log):
    like = judged(policy(rules=on_disagreement("escalate")), guessing("Jane Austen"))
    start, outcome = begin(log, like, user="u1")

    assert log.erase(user="u1") == 1
    commit(log, [outcome])

    assert (log.get(start.id).stored, log.get(start.id).decision.action) == ("erased", "escalate")
    assert b"Austen" not in everything_stored() and b"Middlemarch" not in everything_stored()
    assert (log.queue(), log.verify().ok) == ([], True)


def test_a_finished_row_is_reviewed_erased_and_pruned_like_any_other(log):
    like = judged(policy(rules=on_disagreement("escalate")), guessing("Jane Austen"))
    start, outcome = begin(log, like, request=Request.of("An earlier wording. " * 50))
    commit(log, [replace(outcome, request=Request.of("A long question. " * 50))])

    assert [summary.id for summary in log.queue()] == [start.id]
    assert log.resolve(start.id, "approve").text == "Jane Austen"
    assert (log.erase(start.id), log.verify().ok) == (1, True)
    assert sql("SELECT digest FROM guardrail_blobs") == []
    assert (log.prune("0s").decisions, log.verify().ok) == (1, True)


def test_an_outcome_whose_start_was_pruned_gets_a_row_of_its_own(log):
    start, outcome = begin(log)
    log.prune("0s")

    commit(log, [outcome])

    assert (log.get(start.id).draft, log.verify().ok) == ("George Eliot", True)


def test_feedback_that_comes_before_the_outcome_is_kept(log):
    start, outcome = begin(log)

    log.feedback(start.id, False, note="Not so.")
    with pytest.raises(InputError, match="no draft"):
        log.label(start.id, True)
    assert list(log.labelled()) == []
    commit(log, [outcome])

    (entry,) = log.labelled()
    assert (entry.correct, entry.labels[0].note, log.verify().ok) == (False, "Not so.", True)


def test_a_locked_log_is_not_ready_until_it_is_free_again(audit_url):
    log = AuditLog(timeout=0.3)
    log.ping()

    with connection() as other:
        other.exec_driver_sql("UPDATE guardrail_head SET seq = seq")
        for fresh in (True, False):
            with pytest.raises(AuditError, match=r"lock|did not answer"):
                asyncio.run(log.ready(fresh=fresh))

    asyncio.run(AuditLog().ready())
    assert (sql("SELECT digest FROM guardrail_blobs"), log.verify().rows) == ([], 0)


@pytest.mark.parametrize(
    "fault, cure, cause",
    [
        ("query_only = 1", "query_only = 0", "readonly"),
        ("max_page_count = 1", "max_page_count = 9999", "full"),
    ],
)
def test_a_full_or_read_only_log_is_not_ready(fault, cure, cause):
    log = AuditLog("sqlite://")  # its one connection keeps the setting

    def apply(setting):
        with log._database.reading() as opened:
            opened.exec_driver_sql(f"PRAGMA {setting}")

    apply(fault)
    with pytest.raises(AuditError, match=cause):
        asyncio.run(log.ready())
    apply(cure)
    asyncio.run(log.ready())
