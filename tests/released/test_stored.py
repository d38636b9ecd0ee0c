"""What a release stored opens whole. Each folder here was written by the commit it is named for."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from guardrail import Guard, Policy, PolicyError
from guardrail.evaluation import evaluate
from guardrail.testing import ScriptedModel, confident, guessing

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/audit.db"))
POLICIES = HERE / "48bfb51/policies"
SHELF = {"context": ["Adler catalogued shelf 0. It holds 10 atlases."]}
QUESTION, RIGHT = "Who catalogued shelf 0?", "Adler catalogued shelf 0."
WRONG = f"{RIGHT} A copy costs $95."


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


@pytest.mark.parametrize("path", sorted(HERE.glob("*/policies/**/*.yaml")), ids=lambda p: p.stem)
def test_each_preset_and_checker_loads_with_its_calibration(path, guardrail):
    status, said, _ = guardrail("policy", "check", path)
    assert (status, "is valid" in said) == (0, True)


@pytest.mark.parametrize(
    "name", ["rag", "rag-calibrated", pytest.param("entailment", marks=pytest.mark.model)]
)
def test_a_policy_with_a_local_checker_decides_with_no_key(name):
    guard = Guard(POLICIES / f"{name}.yaml")
    right, wrong = (guard.check(QUESTION, answer, **SHELF) for answer in (RIGHT, WRONG))
    assert (right.action, right.checked, right.calls) == ("allow", True, 0)
    assert (wrong.action, wrong.text.startswith(f"{RIGHT}\n")) == ("trim", True)


@pytest.mark.parametrize("name", ["model", "other-model"])
def test_a_policy_with_the_model_checker_decides(name, upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    for draft, action in ((RIGHT, "allow"), (WRONG, "trim")):
        model = ScriptedModel(draft, name="gpt-4o-mini")
        decision = Guard(POLICIES / f"{name}.yaml", model=model).ask(QUESTION, **SHELF)
        assert (decision.action, decision.checked, decision.calls) == (action, True, 2)
    assert [body["model"] for body in upstream.requests] == ["gpt-4.1-mini"] * 2 * (name != "model")


@pytest.mark.parametrize("name", ["openai", "openai-calibrated", "rag", "rag-calibrated"])
def test_a_policy_that_probes_decides(name):
    for model, action in ((confident("Adler"), "allow"), (guessing("Adler"), "abstain")):
        model.name = "gpt-4o-mini"
        decision = Guard(POLICIES / f"{name}.yaml", model=model).ask(QUESTION)
        assert (decision.action, decision.checked) == (action, True)


def test_weights_for_features_that_are_gone_give_way_to_the_shipped_ones():
    fitted, shipped = (
        Guard(POLICIES / f"{name}.yaml").check(QUESTION, WRONG, **SHELF)
        for name in ("rag-calibrated", "rag")
    )
    assert fitted.signals["unsupported"] == shipped.signals["unsupported"]
    assert any("may no longer hold" in note for note in fitted.notes)
    assert shipped.notes == ()


def test_the_model_checkers_recording_is_scored_by_a_judge():
    recording, policy = POLICIES / "model.recording.jsonl", Policy.load(POLICIES / "model.yaml")
    with pytest.raises(PolicyError, match=r"no recorded verdicts.*Give a model"):
        evaluate(recording, policy)
    judge, then = ScriptedModel("", name="gpt-4o-mini"), rows(recording.read_text())
    assert evaluate(recording, policy, model=judge).overall.actions == Counter(
        row["action"] for row in then
    )
    assert len(judge.requests) == len(then)


def test_recording_is_scored_with_no_model(stored, guardrail):
    recording, out = stored / "recording.jsonl", stored / "scored.jsonl"
    status, *_ = guardrail("eval", recording, "--policy", stored / "policy.yaml", "--out", out)
    then, now = rows(recording.read_text()), rows(out.read_text())
    assert status == 0
    assert [(row["id"], row["action"]) for row in now] == [
        (row["id"], row.get("action") or ("allow" if row["correct"] else "trim")) for row in then
    ]
