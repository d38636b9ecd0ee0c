"""Calibrating on a judge's graded verdicts, and which checker a calibration is for."""

import json
import re

import numpy as np
import pytest

from guardrail import Answer, Guard, Policy, PolicyError
from guardrail.calibration import NotCertified, calibrate
from guardrail.checkers.prompts import BY_SOURCES, Prompt
from guardrail.evaluation import evaluate
from guardrail.pipeline.pipeline import load_calibration
from tests.calibration.rows import RISKY
from tests.policies import policy

CONTEXT = "The archive lists every shelf and its grade."
GROUNDED = {
    "name": "shelves",
    "detectors": {"grounding": {}},
    "rules": [RISKY],
    "calibration": "calibration.json",
}
PROBING = policy({"probes": 5, "checker": "model"}, rules=[RISKY], calibration="calibration.json")


class Grader:
    """It drafts the grade that a question names, and as a judge gives a part the grade in it."""

    name = "grader"

    def __init__(self):
        self.judged = self.drafted = 0

    async def generate(self, request):
        prompt = Prompt.read(request.messages)
        if prompt is None:
            self.drafted += 1
            grade = re.search(r"grade (\d+)", request.prompt)[1]
            return Answer(
                sentence(grade, "Said again, its" if request.purpose == "probe" else "Its")
            )
        self.judged += 1
        grades = {n: int(re.search(r"\d+", text)[0]) for n, text in prompt.parts.items()}
        if prompt.instructions == BY_SOURCES:
            rows = [[n, "main", grade, 1] for n, grade in grades.items()]
            reply = {"parts": [*rows, [0, "side", 99]]}
        else:
            reply = {
                "others": [{"parts": [*map(list, grades.items()), [0, 30]]}] * len(prompt.others)
            }
        return Answer(json.dumps({"id": prompt.id, **reply}))


def sentence(grade, opening="Its"):
    return f"{opening} shelf was given the grade {grade} in the archive."


def question(number, grade):
    return f"Does shelf {number} have the grade {grade} in the archive?"


def graded(count):
    """Each row's number, grade and label. The answers with a grade above 60 are wrong."""
    grades = np.random.default_rng(0).choice([2, 5, 15, 25, 35, 45, 70, 85, 95], count)
    return [(number, int(grade), bool(grade < 60)) for number, grade in enumerate(grades)]


def given(count):
    return [
        {"question": question(n, g), "context": CONTEXT, "response": sentence(g), "correct": right}
        for n, g, right in graded(count)
    ]


def actions(settings, **keys):
    guard = Guard(Policy.load(settings), model=Grader())
    return [guard.ask(question(0, grade), **keys).action for grade in (5, 25, 95)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_graded_verdicts_give_a_certified_threshold():
    model = Grader()
    made = calibrate(given(90), GROUNDED, max_error=0.2, model=model, record="kept.jsonl")
    assert (model.judged, model.drafted) == (90, 0)
    assert made.certificate.released > 20 and made.risk_model.weights["unsupported"] > 0
    assert len(set(made.percentiles["unsupported"])) >= 9 and made.baselines == {}
    made.save("calibration.json")
    assert actions(GROUNDED, context=CONTEXT) == ["allow", "allow", "abstain"]
    assert calibrate("kept.jsonl", GROUNDED, max_error=0.2).certificate == made.certificate


def test_a_judge_at_chance_is_named_first_with_advice_that_applies():
    rows = [row | {"correct": number % 2 == 0} for number, row in enumerate(given(50))]
    with pytest.raises(NotCertified, match=r"^the signals do no better than chance") as caught:
        calibrate(rows, GROUNDED, max_error=0.1, model=Grader())
    assert "a stronger judge" in str(caught.value) and "probes" not in str(caught.value)


def test_recorded_probes_are_judged_once_for_all_waves():
    openings = ("Surely", "Clearly", "Plainly", "Really", "Truly")
    rows = [
        {
            "question": question(number, grade),
            "response": sentence(grade),
            "correct": is_right,
            "variants": [
                {"prompt": f"{o}, shelf {number}?", "responses": [sentence(grade, f"{o} its")]}
                for o in openings
            ],
        }
        for number, grade, is_right in graded(90)
    ]
    model = Grader()
    made = calibrate(rows, PROBING, max_error=0.2, model=model, record="kept.jsonl")
    assert (model.judged, model.drafted) == (90, 0)
    assert [wave.probes for wave in made.waves] == [1, 3] and made.expected.probes < 5
    assert made.certificate.released > 20 and "disagreement" in made.risk_model.weights
    made.save("calibration.json")
    assert actions(PROBING) == ["allow", "allow", "abstain"]
    overall = evaluate("kept.jsonl", PROBING).overall
    assert overall.probes.value < 5 and overall.actions.keys() == {"allow", "abstain"}


@pytest.mark.parametrize("settings, context", [(GROUNDED, CONTEXT), (PROBING, None)])
def test_the_logs_verdicts_certify_with_no_call(settings, context):
    serving = settings | {"calibration": None, "review": {"spot_check": 1}}
    signal = "unsupported" if context else "disagreement"
    serving["rules"] = [{"when": {signal: {"above": 0.5}}, "action": "warn"}]
    guard = Guard(serving, model=Grader())
    for number, grade, is_right in graded(60):
        guard.audit.label(guard.ask(question(number, grade), context=context).id, is_right)
    idle = Grader()
    made = calibrate(guard.audit, settings, max_error=0.25, model=idle)
    assert (idle.judged, idle.drafted) == (0, 0)
    made.save("calibration.json")
    assert actions(settings, context=context) == ["allow", "allow", "abstain"]


def test_with_no_judge_it_stops_before_any_call(upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    with pytest.raises(PolicyError, match=r"Give a model.*or choose a local checker"):
        calibrate(given(20), "rag")
    assert upstream.requests == []


def test_a_judge_of_the_checkers_own_binds_the_calibration_to_no_model(upstream):
    settings = naming({"name": "model", "model": upstream.model}, rules=[])
    assert calibrate(given(12), settings).valid_for.model is None
    assert len(upstream.requests) == 12


def naming(checker, **keys):
    return GROUNDED | {"detectors": {"grounding": {"checker": checker} if checker else {}}} | keys


@pytest.mark.parametrize(
    "stored, taken",
    [
        ({"checker": "words"}, "words"),
        ({"checker": "model"}, "model"),
        ({"checker": {"name": "model", "max_tokens": 900}}, {"name": "model", "max_tokens": 900}),
        ({}, "words"),
    ],
)
def test_a_policy_that_names_no_checker_takes_its_calibrations(stored, taken, tmp_path):
    document = {
        "version": 1,
        "valid_for": {"signal_version": 2, "detectors": {"grounding": stored}},
    }
    (tmp_path / "calibration.json").write_text(json.dumps(document))
    rules = [{"when": {"unsupported": {"above": 0.5}}, "action": "trim"}]
    loaded = Policy.load(naming(None, rules=rules))
    assert loaded.document()["detectors"] == {"grounding": {"checker": taken}}
    assert load_calibration(loaded)
    with pytest.raises(PolicyError, match=r"was made for detectors\.grounding\.checker"):
        load_calibration(Policy.load(naming("model" if taken == "words" else "words", rules=rules)))


def test_with_no_calibration_yet_the_checker_is_the_judge():
    assert Policy.load(GROUNDED).document()["detectors"] == {"grounding": {"checker": "model"}}
