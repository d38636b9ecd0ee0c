"""What a release stored opens whole. Each folder here was written by the commit it is named for."""

import json
import shutil
from pathlib import Path

import pytest

from guardrail import Guard
from guardrail.testing import confident, guessing

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/audit.db"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def as_far_as(then, now):
    """Today's value, without the fields that have been added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: as_far_as(then[key], now[key]) for key in then if key in now}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return list(map(as_far_as, then, now))
    return now


def test_audit_log_verifies_and_exports_every_field(stored, guardrail, monkeypatch):
    monkeypatch.setenv("GUARDRAIL_AUDIT_URL", f"sqlite:///{stored / 'audit.db'}")
    assert guardrail("audit", "verify")[0] == 0
    status, exported, _ = guardrail("audit", "export")
    then = rows((stored / "export.jsonl").read_text())
    assert (status, as_far_as(then, rows(exported))) == (0, then)


def test_audit_log_takes_new_decisions(stored):
    url = f"sqlite:///{stored / 'audit.db'}"
    guard = Guard(stored / "policy.yaml", model=confident("Adler"), audit=url)
    assert guard.audit.get(guard.ask("Who catalogued shelf 3?").id).draft == "Adler"
    assert guard.audit.verify().ok


@pytest.mark.parametrize(
    "model, action", [(confident("Adler"), "allow"), (guessing("Adler"), "escalate")]
)
def test_the_first_policy_and_calibration_decide_as_they_did(model, action):
    decision = Guard(HERE / "bb7c217/policy.yaml", model=model).ask("Who catalogued shelf 3?")
    assert (decision.action, decision.checked) == (action, True)


def test_the_second_policy_and_calibration_decide_with_no_model():
    guard = Guard(HERE / "48bfb51/policy.yaml")
    for row in rows((HERE / "48bfb51/recording.jsonl").read_text()):
        decision = guard.check(row["question"], row["response"], context=row["context"])
        assert decision.action == ("allow" if row["correct"] else "trim")


@pytest.mark.parametrize("path", sorted(HERE.glob("*/policies/*.yaml")), ids=lambda p: p.stem)
def test_each_preset_and_checker_loads_with_its_calibration(path, guardrail):
    status, said, _ = guardrail("policy", "check", path)
    assert (status, "is valid" in said) == (0, True)


def test_recording_is_scored_with_no_model(stored, guardrail):
    recording, out = stored / "recording.jsonl", stored / "scored.jsonl"
    status, *_ = guardrail("eval", recording, "--policy", stored / "policy.yaml", "--out", out)
    then, now = rows(recording.read_text()), rows(out.read_text())
    assert status == 0
    assert [(row["id"], row["action"]) for row in now] == [
        (row["id"], row.get("action") or ("allow" if row["correct"] else "trim")) for row in then
    ]
