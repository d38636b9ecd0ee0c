"""Costs, and decisions for which something was not measured, in statistics, drift and replay."""

import asyncio
import io
import json
from dataclasses import replace

import numpy as np
import pytest

from guardrail import Policy, Request, Usage
from guardrail.audit import AuditLog, Filter
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import Revision
from guardrail.testing import confident
from guardrail.values.decision import Cost
from tests.audit.analytics.test_monitoring import above, calibration, traffic
from tests.audit.traffic import QUESTION, commit, judged, record
from tests.policies import policy

SMALL_TALK = {"name": "chat", "when": {"tags": {"topic": "chat"}}, "action": "allow"}
SHORT = {"name": "short", "when": {"answer_length": {"below": 99}}, "action": "allow"}


def unchecked(why, like=None, **changes):
    return record(like, unchecked=why, checked=False, signals={}, **changes)


def reasons(replay):
    return " ".join(unknown.reason for unknown in replay.unknown)


def test_costs_and_what_was_not_measured_are_stored_and_added_up(log, guardrail):
    paid = {"cost": Cost(draft=0.1 + 0.2, checks=1e-7), "usage": Usage(100, 5, cached_tokens=80)}
    records = [
        record(not_needed=("disagreement",), mode="monitor", action="trim", **paid),
        record(mode="monitor", action="abstain", **paid),
        record(checked=False, error="down", action="abstain", released=False),
        *(unchecked(why) for why in ("skipped", "not_sampled", "not_sampled", "dropped")),
    ]

    ids = commit(log, records)

    (stats,) = log.stats()
    assert (log.get(ids[0]).decision, log.verify().ok) == (records[0].decision, True)
    assert {name: n for name, n in stats.results.items() if n} == (
        {"trim": 1, "abstain": 1, "error": 1, "skipped": 1, "not_sampled": 2, "dropped": 1}
    )
    assert (stats.actions["allow"], stats.checked, stats.coverage, stats.served) == (0, 2, 0.5, 6)
    assert (stats.cost.draft, stats.cost.checks) == pytest.approx((0.6, 2e-7))
    assert (stats.priced, stats.cached_tokens, stats.not_needed) == (2, 160, {"disagreement": 1})
    assert [summary.id for summary in log.list(Filter(unchecked="dropped"))] == ids[-1:]
    printed = " ".join(guardrail("audit", "stats", "--by", "mode")[1].split())
    for line in (
        "if enforced trimmed 1 (50.0%) withheld 1",
        "not_sampled (2)",
        "0.6 draft",
        "160 cached",
    ):
        assert line in printed
    assert "(dropped)" in guardrail("audit", "list", "--unchecked", "dropped")[1]
    log.export(out := io.StringIO())
    assert json.loads(out.getvalue().splitlines()[0])["cost"] == dict(paid["cost"])


def test_a_draft_that_was_not_checked_is_no_spot_check():
    log, like = AuditLog(), judged(policy(review={"spot_check": 1}))

    checked, _ = commit(log, [record(like), unchecked("not_sampled", like)])

    assert [summary.id for summary in log.queue()] == [checked]


@pytest.mark.parametrize(
    "why, reason", [("not_sampled", "not sampled"), ("dropped", "dropped"), ("cancelled", "left")]
)
def test_replay_takes_an_unchecked_draft_for_neither_a_pass_nor_a_failure(why, reason):
    commit(log := AuditLog(), [unchecked(why)])

    result = log.replay(policy())

    assert (result.after, reason in reasons(result)) == ({}, True)


def test_replay_reads_tags():
    log, skipping = AuditLog(), policy(rules=[SMALL_TALK, *above(0.5)])
    judge = Pipeline.of(Policy.load(skipping), confident("Eliot"))
    topics = "chat", "pay"
    _, refund = commit(
        log,
        [asyncio.run(judge.run(Request.of(QUESTION), tags={"topic": t})) for t in topics],
    )
    strict = policy(rules=[SMALL_TALK, {"when": {"tags": {"topic": "pay"}}, "action": "refuse"}])

    assert log.replay(skipping).unchanged == 2
    assert log.replay(strict).after == {"allow": 1, "refuse": 1}
    assert "tags skipped the check" in reasons(log.replay(policy()))
    log.erase(refund)
    assert "erased" in reasons(log.replay(strict))


def test_replay_cannot_tell_where_new_rules_reach_a_signal_that_was_not_needed():
    log, thrifty = AuditLog(), policy(measure="as_needed", rules=[SHORT, *above(0.5)])
    commit(log, [judged(thrifty)])

    assert log.replay(thrifty).unchanged == 1
    result = log.replay(policy(measure="as_needed", rules=above(0.5)))
    assert reasons(result) == "the rules need disagreement, and it was not needed then"


def test_replay_knows_of_an_early_stop_without_a_calibration():
    log, thrifty = AuditLog(), policy({"probes": 5}, measure="as_needed", rules=above(0.5))
    commit(log, [stopped := judged(thrifty)])

    assert (stopped.wave is not None, log.replay(thrifty).unchanged) == (True, 1)
    assert "stopped early" in reasons(log.replay(thrifty | {"rules": above(0.05)}))


def test_replay_does_not_pass_the_unseen_rest_of_a_stream():
    commit(log := AuditLog(), [record(action="abstain", released=True)])

    assert "stream was ended" in reasons(log.replay(policy()))


def test_drift_leaves_out_unchecked_rows_and_signals_that_were_not_always_needed():
    log = AuditLog()
    like = log.get(traffic(log, np.linspace(0, 1, 40))[0])
    like = replace(record(), revision=like.revision)
    commit(log, [unchecked("not_sampled", like) for _ in range(60)])

    (before,) = log.drift(window=40)
    commit(log, [record(like, signals={}, not_needed=("disagreement",))])
    (after,) = log.drift(window=40)

    assert (before.decisions, before.alarm, len(before.checks)) == (40, False, 2)
    assert ([c.name for c in after.checks], "disagreement" in after.note) == (["coverage"], True)


@pytest.mark.parametrize("edit, stays", [({"message": "No."}, True), ({"action": "warn"}, False)])
def test_an_alarm_outlasts_an_edit_that_changes_no_decision(guardrail, edit, stays):
    log, edited = AuditLog(), policy(rules=[above(0.5)[0] | edit])
    traffic(log, np.linspace(0.6, 1, 40))
    revision = Revision(Policy.load(edited).document(), calibration(edited).document())
    commit(log, [replace(record(revision=revision.id), revision=revision)])

    assert guardrail("audit", "stats", "--fail-on-drift")[0] == int(stays)
    assert log.drift()[0].decisions == (41 if stays else 1)
