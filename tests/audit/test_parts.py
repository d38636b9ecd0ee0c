import csv
import io
import re
import shutil
from pathlib import Path

import pytest

from guardrail import Guard, Policy
from guardrail.audit import AuditLog
from guardrail.values.scores import Quote
from tests.audit.traffic import everything_stored
from tests.scoring import DRAFT, guard, policy, rule

CONTEXT = ["Home: Cows come from Devon. Cats purr."]
RELEASED = Path(__file__).parents[1] / "released" / "bb7c217"


def redact(text):
    """It knows a secret only by the word before it."""
    return re.sub(r"(?<=Home: )[^.]+", "[place]", text).replace("Cats", "[animals]")


def test_an_entry_keeps_its_context_and_each_parts_evidence(log):
    decision = guard().ask("Pets?", context=CONTEXT)
    entry = log.get(decision.id)
    part = entry.parts[1]
    assert (entry.decision, entry.request.context) == (decision, tuple(CONTEXT))
    assert (entry.draft[part.start : part.end], part.signals) == (part.text, {"doubt": 0.9})
    assert part.quotes == (Quote("contradicted", "Cows come from Devon.", "passage 1"),)
    assert log.stats()[0].actions["trim"] == log.stats()[0].coverage == 1


@pytest.mark.parametrize("audit", [{"store": "digests"}, {"redactor": f"{__name__}:redact"}])
def test_quotes_and_context_are_filtered_and_offsets_are_kept(audit):
    guarded = guard(audit=audit)
    entry = guarded.audit.get(guarded.ask("Pets?", context=CONTEXT).id)
    assert b"Devon" not in everything_stored() and b"Cats" not in everything_stored()
    assert ((entry.parts[1].start, entry.parts[1].end),) == entry.decision.removed
    (unknown,) = guarded.audit.replay(guarded.policy).unknown
    assert "not stored as it was written" in unknown.reason


def test_show_names_the_doubtful_part_and_export_the_cut(guardrail):
    id = guard().ask("Pets?", context=CONTEXT).id
    shown = guardrail("audit", "show", id)[1]
    assert "sentence 2 (cut): Cows come from Zanzibar." in shown
    assert "contradicted by passage 1: Cows come from Devon." in shown
    (row,) = csv.DictReader(io.StringIO(guardrail("audit", "export", "--format", "csv")[1]))
    assert (row["action"], row["removed"]) == ("trim", "[[11, 35]]")


@pytest.mark.parametrize("before", [rule("allow"), rule("abstain"), rule()])
@pytest.mark.parametrize(
    "after", [[rule()], [rule("warn")], [rule(), rule("refuse", 0.3)], [rule("trim", 0.3)]]
)
def test_replay_gives_what_the_policy_does_live(before, after, tmp_path):
    drafts = [
        DRAFT,
        "Zanzibar.",
        f"{DRAFT} Perhaps hens fly.",
        '{"a": "Zanzibar", "b": 1}',
        "Cats.",
    ]
    past, live = (
        guard(before),
        Guard(policy(*after, name="live"), audit=f"sqlite:///{tmp_path}/live.db"),
    )
    for draft in drafts:
        past.check("Pets?", draft)
    actions = [live.check("Pets?", draft).action for draft in drafts]
    replay = past.audit.replay(live.policy)
    assert not replay.unknown and replay.after == {a: actions.count(a) for a in actions}


def test_replay_says_when_a_trim_would_cut_elsewhere():
    past = guard(draft=f"{DRAFT} Perhaps hens fly.")
    past.ask("Pets?")
    assert past.audit.replay(past.policy).notes == ()
    assert "lose other parts" in past.audit.replay(policy(rule("trim", 0.3))).notes[0]


@pytest.fixture
def released(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "stored")
    return AuditLog(f"sqlite:///{folder / 'audit.db'}"), Policy.load(folder / "policy.yaml")


def test_decisions_of_the_first_release_are_replayed_with_a_note(released):
    log, then = released
    replay = log.replay(then)
    assert replay.unchanged == replay.decisions > 0
    assert any("older signal version" in note for note in replay.notes)
    newer = [rule("warn", 0, "checkable")]
    assert log.replay(then.replace(rules=newer, calibration=None)).after["warn"] > 0
    trimming = then.replace(rules=[rule(signal="disagreement")], calibration=None)
    assert "signals of each part" in log.replay(trimming).unknown[0].reason
