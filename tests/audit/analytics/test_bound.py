"""The live bound, from spot checks in the log. tests/uncertainty has its simulation."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from guardrail import Guard
from guardrail.audit import AuditLog, NewLabel
from guardrail.uncertainty.betting import upper_bound
from tests.audit.traffic import commit, judged, record
from tests.policies import on_disagreement, policy

CHECKED = policy(review={"spot_check": 1})


def drawn(log, count, settings=CHECKED, **changes):
    like = judged(settings)
    return commit(log, [record(like, **changes) for _ in range(count)])


def label(log, ids, correct=True):
    log.label_all(NewLabel(one, correct) for one in ids)


def test_the_labels_that_it_asks_for_show_the_target(log, guardrail):
    ids = drawn(log, 100)
    assert "no bound yet" in str(*log.bounds())

    label(log, ids[: (first := log.bounds()[0].more)])
    (bound,) = log.bounds()
    assert "more traffic" not in bound.evidence
    assert "With 66 waiting, that takes more" in log.bounds(max_error=0.01)[0].evidence
    assert (first <= 45, bound.at_most <= 0.1, bound.target) == (True, True, 0.05)
    label(log, ids[first : first + bound.more])

    (bound,) = log.bounds(max_error=0.05)
    assert (bound.labelled <= 90, bound.more, bound.waiting) == (True, 0, 100 - bound.labelled)
    assert "With 90% confidence, at most 5% of the answers" in guardrail("audit", "stats")[1]
    assert json.loads(guardrail("audit", "stats", "--json")[1])["bounds"][0]["wrong"] == 0
    assert "your filters" in guardrail("audit", "stats", "--action", "allow")[1]
    assert "your filters" not in guardrail("audit", "stats", "--since", "7d")[1]
    assert "Did you mean 0.1?" in guardrail("audit", "stats", "--max-error", 10)[2]


def test_what_is_skipped_counts_as_wrong_and_what_is_not_reached_does_not():
    ids = drawn(log := AuditLog(), 40)
    label(log, ids[2:30])
    log.feedback(ids[0], True)
    log.erase(ids[1])

    (bound,) = log.bounds()

    assert (bound.labelled, bound.skipped, bound.waiting) == (28, 2, 10)
    assert bound.at_most == upper_bound(2, 30, 0.9)


def test_labelling_in_the_order_offered_skips_nothing_though_a_slow_request_was_logged_last():
    drawn(log := AuditLog(), 3)
    drawn(log, 1, created_at=datetime.now(UTC) - timedelta(minutes=1))

    label(log, log.bounds()[0].to_label[:2])

    assert [(b.labelled, b.skipped, b.waiting) for b in log.bounds()] == [(2, 0, 2)]


def test_it_covers_all_that_is_served_and_nothing_else():
    log, unchecked = AuditLog(), {"checked": False, "signals": {}}
    for served in ({"unchecked": "skipped", **unchecked}, {"error": "late", **unchecked}):
        label(log, drawn(log, 1, **served), False)
    label(log, drawn(log, 1, action="abstain"), False)  # a stream that was ended
    for action, mode in (("abstain", "monitor"), ("escalate", "enforce")):
        label(log, drawn(log, 1, action=action, mode=mode), False)
    label(log, drawn(log, 1, policy()), False)  # someone picked it

    (bound,) = log.bounds()

    assert (bound.labelled, bound.wrong) == (3, 3)
    assert "Withheld drafts labelled wrong, which do not count: 2 of 2." in bound.evidence


@pytest.mark.parametrize(
    ("change", "labelled"),
    [
        ({"mode": "monitor", "sample": 0.5}, 3),
        ({"rules": [rule | {"message": "No."} for rule in CHECKED["rules"]]}, 3),
        ({"rules": on_disagreement("warn")}, 0),
        ({"on_error": "allow"}, 0),
        ({"detectors": policy({"probes": 3})["detectors"]}, 0),
    ],
)
def test_it_starts_afresh_when_what_decides_changes(change, labelled):
    label(log := AuditLog(), drawn(log, 3))
    now = Guard(CHECKED | change).revision
    assert sum(bound.labelled for bound in log.bounds(revision=now)) == labelled

    drawn(log, 1, CHECKED | change)

    assert [bound.labelled for bound in log.bounds()] == [labelled]


def test_it_goes_on_when_clients_may_name_more_models():
    block = {"provider": "openai", "name": "large"}
    label(log := AuditLog(), drawn(log, 3, CHECKED | {"model": block}))
    drawn(log, 1, CHECKED | {"model": block | {"allow": ["*"]}})

    assert [bound.labelled for bound in log.bounds()] == [3]


def test_each_model_has_its_own():
    label(log := AuditLog(), drawn(log, 3, model="large"))
    label(log, drawn(log, 2, model="small"), False)

    found = [(bound.model, bound.wrong, bound.more is None) for bound in log.bounds()]

    assert found == [("large", 0, False), ("small", 2, True)]
