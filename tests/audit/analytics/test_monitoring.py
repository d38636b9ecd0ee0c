"""Statistics, drift and replay."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from guardrail import Answer, InputError, ModelError, Policy, ToolCall, Usage
from guardrail.audit import AuditLog, Filter
from guardrail.audit.analytics.drift import excess_p_value, higher_p_value, shift_p_value
from guardrail.detectors.contract import SIGNAL_VERSION
from guardrail.pipeline.record import Revision
from guardrail.policy.calibration import Calibration
from guardrail.policy.validity import deciding_settings
from guardrail.testing import ScriptedModel, confident, guessing
from guardrail.values.decision import Timings
from tests.audit.traffic import QUESTION, commit, guard, judged, record
from tests.policies import policy

MIDNIGHT = datetime(2026, 3, 1, tzinfo=UTC)
UNIFORM = list(np.linspace(0, 1, 101))


def above(threshold, action="abstain", signal="disagreement"):
    return [{"when": {signal: {"above": threshold}}, "action": action}]


def calibration(settings, **parts):
    loaded = Policy.load(settings)
    valid_for = {"model": None, "signal_version": SIGNAL_VERSION}
    valid_for |= {
        "detectors": loaded.document()["detectors"],
        "decisions": deciding_settings(loaded),
    }
    counts = {"rows": 200, "released": 100, "wrong": 3}
    return Calibration.model_validate(
        {
            "version": 1,
            "valid_for": valid_for,
            "rows": 400,
            "percentiles": {"disagreement": UNIFORM},
            "certificate": {"max_error": 0.1, "confidence": 0.9, "threshold": 0.5, **counts},
            "expected": {"rows": 200, "coverage": 0.5, "probes": 4, "calls": 5}
            | {"actions": {}, "rules": {}},
            **parts,
        }
    )


def traffic(log, values, *, wave=None, spot_check=0, **parts):
    """Decisions at these values of disagreement, under a calibrated policy."""
    settings = policy(rules=above(0.5), review={"spot_check": spot_check})
    revision = Revision(Policy.load(settings).document(), calibration(settings, **parts).document())
    like = replace(record(revision=revision.id), revision=revision, wave=wave)
    actions = ["abstain" if value > 0.5 else "allow" for value in values]
    return commit(
        log,
        [
            record(like, signals={"disagreement": value}, action=action, released=action == "allow")
            for value, action in zip(values, actions, strict=True)
        ],
    )


def test_stats_add_up_as_a_whole_and_in_groups(log):
    def at(hours, ms, **changes):
        timings = Timings(draft_ms=0, check_ms=0, total_ms=ms)
        time = MIDNIGHT + timedelta(hours=hours)
        return record(created_at=time, timings=timings, calls=3, usage=Usage(10, 2), **changes)

    commit(
        log,
        [
            at(-0.5, 50, tags={"app": "a", "id": "1"}),
            at(0.5, 1234, tags={"app": "a", "id": "2"}, action="warn", model="other"),
            at(0.6, 70, tags={"app": "b"}, action="abstain", released=False, error="late"),
            at(2, 60, action="abstain", mode="shadow"),
        ],
    )

    def groups(by):
        return {stats.group: (stats.decisions, stats.coverage) for stats in log.stats(by=by)}

    (total,) = log.stats()
    unused = {"trim": 0, "revise": 0, "refuse": 0, "escalate": 0}
    assert total.actions == {"allow": 1, "warn": 1, "abstain": 2, **unused}
    assert (total.coverage, total.failures, total.error) == (0.5, 1, None)
    assert (total.calls, total.input_tokens, total.output_tokens) == (12, 40, 8)
    assert (total.results["abstain"], total.results["error"], total.served) == (1, 1, 3)
    assert {action for action, n in total.unenforced.items() if n} == {"abstain"}
    assert total.latency_ms == {"p50": 60, "p95": 1200, "p99": 1200}
    assert groups("day") == {"2026-02-28": (1, 1), "2026-03-01": (3, 1 / 3)}
    assert list(groups("hour")) == ["2026-02-28T23", "2026-03-01T00", "2026-03-01T02"]
    assert groups("tag:app") == {"a": (2, 1), "b": (1, 0), None: (1, 0)}
    assert groups("model")["other"] == (1, 1)
    assert len(groups("revision")) == 1
    assert log.stats(Filter(action="refuse")) == []
    with pytest.raises(InputError, match='mean "hour"'):
        log.stats(by="hours")


def test_live_error_counts_only_spot_checks_that_were_let_through(log):
    *served, withheld = traffic(log, [0.1] * 10 + [0.9], spot_check=1)
    (hand_picked,) = traffic(log, [0.1])
    for number, one in enumerate([withheld, hand_picked, *served]):
        log.label(one, number >= 4)

    error = log.stats()[0].error

    assert (error.wrong, error.n, error.rate) == (2, 10, 0.2)


@pytest.mark.parametrize(("count", "n"), [(0, 1), (1, 1), (3, 40), (130, 1000), (1000, 1000)])
def test_the_closed_forms_agree_with_scipy(count, n):
    from scipy import stats

    test = stats.binomtest(count, n, 0.1, alternative="greater")
    fisher = stats.fisher_exact([[count, n - count], [20, 180]], alternative="greater")

    assert excess_p_value(count, n, 0.1) == pytest.approx(test.pvalue)
    assert higher_p_value(count, n, 20, 200) == pytest.approx(fisher.pvalue)


@pytest.mark.parametrize(("m", "n"), [(30, 1000), (400, 20), (400, 1000)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_false_alarms_stay_under_the_stated_rate(m, n, has_ties):
    rng = np.random.default_rng(0)

    def draw(size):
        return rng.binomial(5, 0.2, size) / 5 if has_ties else rng.beta(1, 3, size)

    p_values = [shift_p_value(draw(n), np.percentile(draw(m), range(101)), m) for _ in range(300)]

    assert np.mean(np.array(p_values) <= 0.1) <= 0.1


def test_the_alarm_is_quiet_on_traffic_like_the_calibrations_and_goes_on_a_shift(log):
    traffic(log, np.linspace(0, 1, 100))
    (quiet,) = log.drift()
    traffic(log, np.linspace(0.4, 1, 100))

    (loud,) = log.drift(window=100)

    assert (quiet.alarm, quiet.decisions, quiet.false_alarm_rate) == (False, 100, 0.01)
    assert {check.name for check in loud.checks if check.alarm} == {"disagreement", "coverage"}


def test_the_alarm_goes_when_spot_checks_are_worse_than_certified():
    log = AuditLog()
    served = traffic(log, np.linspace(0, 1, 40), spot_check=1)[:20]
    for number, one in enumerate(served):
        log.label(one, number >= 2)
    assert not log.drift()[0].alarm

    for one in served[:10]:
        log.label(one, False)

    assert [check.name for check in log.drift()[0].checks if check.alarm] == ["error"]


def test_drift_says_what_it_cannot_test():
    log = AuditLog()
    guard(name="plain").ask(QUESTION)
    traffic(log, [0, 1] * 50, waves=[{"probes": 2, "drift": {"disagreement": (-0.2, 0.2)}}])

    plain, early = log.drift()

    assert (plain.checks, "no calibration" in plain.note) == ((), True)
    assert ([check.name for check in early.checks], early.alarm) == (["coverage"], False)
    assert "disagreement" in early.note


def test_replay_counts_what_would_change_and_gives_examples(log):
    ids = traffic(log, [0.1, 0.35, 0.4, 0.45, 0.7, 0.95])
    log.label(ids[1], False)
    rules = above(0.9, "refuse") + above(0.3)

    result = log.replay(policy(rules=rules), examples=2)

    assert (result.decisions, result.unchanged, result.unknown) == (6, 2, ())
    assert [(c.before, c.after, c.count, c.wrong) for c in result.changes] == [
        ("allow", "abstain", 3, 1),
        ("abstain", "refuse", 1, 0),
    ]
    assert [example.id for example in result.changes[0].examples] == [ids[3], ids[2]]
    assert result.after == {"allow": 1, "abstain": 4, "refuse": 1}
    assert log.replay(policy(rules=rules), limit=1).after == {"refuse": 1}


def test_replaying_the_same_policy_changes_nothing_and_calls_no_model():
    log, late = AuditLog(), ModelError("late")
    models = [confident("Eliot"), guessing("Austen"), ScriptedModel(late)]
    models += [
        ScriptedModel("Eliot", [late]),
        ScriptedModel(Answer("", tool_calls=(ToolCall("f", "{}"),))),
    ]
    ids = commit(log, [judged(model=model) for model in models])
    log.erase(ids[1])

    assert log.replay(policy()).unchanged == 5
    result = log.replay(policy(on_error="refuse", on_tool_call="check"))
    assert [(c.after, c.examples[0].id) for c in result.changes] == [("refuse", ids[3])]
    assert [(u.count, "tool call" in u.reason) for u in result.unknown] == [(1, True)]


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        (policy({"probes": 9}), "inv_entropy had other options (probes)"),
        (policy(model={"provider": "openai", "name": "new"}), 'from "scripted", not "new"'),
        (policy(detectors={"euq": {}}, rules=above(0.5, signal="conflict")), "euq was not in use"),
    ],
)
def test_replay_says_where_the_stored_signals_cannot_tell(changed, reason):
    asking = guard()
    asking.ask(QUESTION)

    result = asking.audit.replay(changed)

    assert (result.unchanged, result.changes) == (0, ())
    assert reason in result.unknown[0].reason


@pytest.mark.parametrize(
    ("block", "unchanged"),
    [
        ({"name": "chosen"}, 1),
        ({"name": "other", "allow": ["*"]}, 1),
        ({}, 1),
        ({"name": "other"}, 0),
        ({"allow": ["other*"]}, 0),
    ],
)
def test_replay_goes_by_the_model_that_the_client_named(block, unchanged):
    passing_on = policy(model={"provider": "openai", "name": "usual", "allow": ["*"]})
    commit(log := AuditLog(), [record(judged(passing_on), model="chosen")])

    assert log.replay(policy(model={"provider": "openai", **block})).unchanged == unchanged


def test_replay_cannot_tell_near_a_new_threshold_where_probing_stopped_early():
    log, waves = AuditLog(), [{"probes": 2, "drift": {"disagreement": (-0.1, 0.1)}}]
    _, near = traffic(log, [0, 0.25], wave=2, waves=waves)
    traffic(log, [0.25], waves=waves)

    result = log.replay(policy(rules=above(0.3)))

    assert result.unchanged == 2
    assert [example.id for example in result.unknown[0].examples] == [near]


def test_other_rules_can_be_tried_under_a_certificate(tmp_path):
    log, path = AuditLog(), tmp_path / "calibration.json"
    traffic(log, [0.1, 0.3])
    calibration(policy(rules=above(0.5))).save(path)

    result = log.replay(policy(rules=above("p20"), calibration=str(path)))

    assert result.after == {"allow": 1, "abstain": 1}
    assert "calibrate again" in result.notes[0]
    assert log.replay(policy(rules=above(0.5), calibration=str(path))).notes == ()
