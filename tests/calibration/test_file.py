import json
import subprocess
import sys

import pytest

from guardrail import Guard, ModelError, PolicyError
from guardrail.calibration import Calibration, calibrate
from guardrail.testing import ScriptedModel, confident, guessing
from tests.calibration.rows import RISKY, certifying, recorded
from tests.policies import policy

QUESTION = "Who wrote Middlemarch?"


def test_a_clear_case_stops_early_unless_the_policy_says_not_to(tmp_path):
    path = tmp_path / "calibration.json"
    rules = certifying(path, rules=[{**RISKY, "when": {"risk": {"above": 0.7}}}])
    calibrate(recorded(100), rules).save(path)
    model = confident("Eliot")
    early = Guard(rules, model=model).ask(QUESTION)
    full = Guard(rules | {"early_stopping": False}, model=confident("Eliot")).ask(QUESTION)
    assert early.action == full.action == "allow"
    assert early.probes_used < full.probes_used == 5
    assert len(model.requests) == early.calls == early.probes_used + 1


def test_a_guess_is_withheld_at_the_certified_threshold(file):
    decision = Guard(certifying(file), model=guessing("Eliot")).ask(QUESTION)
    assert (decision.action, decision.rule) == ("abstain", "risky")
    assert "(certified)" in decision.reason


def test_later_waves_make_up_for_a_failed_first_probe(file):
    model = ScriptedModel("Eliot", [ModelError("down"), *["Eliot"] * 4])
    decision = Guard(certifying(file), model=model).ask(QUESTION)
    assert (decision.action, decision.checked) == ("allow", True)


def test_a_decision_under_another_system_prompt_says_so(file):
    guard = Guard(certifying(file), model=confident("Eliot"))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    assert "another system prompt" in " ".join(guard.ask(messages).notes)
    assert guard.ask(QUESTION).notes == ()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"detectors": policy({"probes": 7})["detectors"]}, "probes: 5, and the policy has 7"),
        ({"rules": [{**RISKY, "action": "warn"}]}, "rules.1.action"),
        ({"rules": [RISKY, *policy()["rules"]]}, "rules.2: unset"),
        ({"on_error": "allow"}, "on_error"),
        ({"default": "warn"}, "default"),
        ({"early_stopping": False}, "early_stopping"),
        ({"model": {"provider": "openai", "name": "x", "params": {"temperature": 2}}}, "params"),
    ],
)
def test_another_policy_does_not_load(file, change, cause):
    with pytest.raises(PolicyError, match=cause):
        Guard(certifying(file) | change, model=confident("Eliot"))


def test_another_model_does_not_load_but_a_function_may_stand_for_a_recorded_one(file):
    with pytest.raises(PolicyError, match='the model "scripted", not "other"'):
        Guard(certifying(file), model=ScriptedModel("Eliot", name="other"))
    assert Guard(certifying(file), model=lambda messages: "Eliot").ask(QUESTION).released


def test_a_file_from_before_an_option_existed_loads_while_that_is_at_its_default(file):
    file.write_text(file.read_text().replace('"replications": 1, ', ""))
    assert "replications" not in file.read_text()
    Guard(certifying(file), model=confident("Eliot"))
    changed = policy({"probes": 5, "replications": 2})["detectors"]
    with pytest.raises(PolicyError, match="replications"):
        Guard(certifying(file, detectors=changed), model=confident("Eliot"))


def test_names_messages_and_mode_may_change(file):
    rules = [{**RISKY, "name": "unsure", "message": "No idea."}]
    changed = certifying(file, rules=rules, name="other", mode="shadow")
    assert Guard(changed, model=guessing("Eliot")).ask(QUESTION).rule == "unsure"


@pytest.mark.parametrize(("labelled", "lack"), [(False, "no risk model"), (True, "no certified")])
def test_a_rule_that_needs_what_the_file_lacks_does_not_load(tmp_path, labelled, lack):
    path = tmp_path / "calibration.json"
    calibrate(recorded(15, labelled=labelled), policy({"probes": 5})).save(path)
    with pytest.raises(PolicyError, match=lack):
        Guard(certifying(path), model=confident("Eliot"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_loads_the_same(file, calibration, encoding):
    file.write_text(json.dumps(calibration.document(), indent=1), encoding, newline="\r\n")
    assert Calibration.load(file).document() == calibration.document()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "Upgrade guardrail"),
        ('"signal_version": ', '"signal_version": 9', "signal version 9"),
        ('"max_error": 0.2', '"max_error": NaN', "certificate.max_error"),
        ('"certificate"', '"certifcate"', "certifcate"),
        ('"probes": 1,', '"probes": 4,', "out of order"),
        ('"instructions": ["', '"instructions": ["Be brief.', "valid_for.instructions"),
        ("\n}", "", "is not JSON"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(file, old, new, cause):
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(PolicyError, match=cause):
        Guard(certifying(file), model=confident("Eliot"))


def test_a_missing_file_says_how_to_write_it():
    with pytest.raises(PolicyError, match="guardrail calibrate"):
        Guard(certifying(), model=confident("Eliot"))


def test_using_a_calibration_needs_no_extra(file):
    code = (
        "import sys; sys.modules.update(scipy=None, sklearn=None)\n"
        "from guardrail import Guard\n"
        f"print(Guard({certifying(file)!r}, model=lambda m: 'Eliot').ask({QUESTION!r}).action)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "allow\n"
