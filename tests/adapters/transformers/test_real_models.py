"""The presets and the adapter, on real weights."""

import asyncio

import pytest
from PIL import Image, ImageDraw

from guardrail import Guard, Policy
from guardrail.detectors.contract import SIGNAL_VERSION
from tests.adapters.transformers.support import assert_same_trace, request

CAPITAL = "What is the capital of France?"


@pytest.fixture(scope="module")
def red_circle():
    picture = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(picture).circle((128, 128), 80, "red")
    return picture


@pytest.mark.parametrize("name", ["local-text", "local-vision"])
def test_preset_has_a_calibration_of_this_release(name):
    guard = Guard(name)
    assert guard.calibration.valid_for.signal_version == SIGNAL_VERSION
    assert guard.calibration.risk_model.weights


def test_vision_preset_tells_conflict_from_ignorance():
    rules = Policy.load("local-vision").rules
    actions = {signal: rule.action for rule in rules for signal in rule.when.bounds}
    assert actions["conflict"] != actions["ignorance"]


async def test_reading_a_draft_gives_the_trace_of_writing_it(smollm, smolvlm, red_circle):
    asked = request("What color is the circle?", [red_circle], max_tokens=4)
    for model, question, word in (
        (smollm, request(CAPITAL, max_tokens=8), "Paris"),
        (smolvlm, asked, "red"),
    ):
        draft = await model.generate(question)
        assert word in draft.text
        assert_same_trace((await model.read(question, draft.text)).trace, draft.trace)


async def test_spellings_of_one_word_are_one_hypothesis(smolvlm, red_circle):
    asked = request("Is there a circle? Answer yes or no.", [red_circle])
    answers = await asyncio.gather(*(smolvlm.read(asked, word) for word in ("Yes", "yes", "No")))
    upper, lower, opposite = (answer.trace.probability[0] for answer in answers)
    assert upper == pytest.approx(lower, abs=1e-4)
    assert upper > 0.5 > opposite


def test_check_withholds_an_answer_that_the_model_would_not_give(smollm):
    rules = [{"when": {"surprise": {"above": 0.9}}, "action": "abstain"}]
    guard = Guard({"detectors": {"euq": {}}, "rules": rules, "deadline_seconds": 600}, model=smollm)
    right, wrong = (
        guard.check(CAPITAL, f"The capital of France is {c}.") for c in ("Paris", "Oslo")
    )
    assert (right.action, wrong.action, wrong.checked) == ("allow", "abstain", True)


def test_vision_preset_sends_a_drawing_to_a_person(smolvlm, red_circle):
    guard = Guard(Policy.load("local-vision").replace(deadline_seconds=600), model=smolvlm)
    decision = guard.ask("Is there a tomato? Answer yes or no.", images=[red_circle])
    assert (decision.action, decision.rule, decision.calls) == ("escalate", "unfamiliar", 1)


def test_vision_preset_names_the_preset_for_a_long_answer(smolvlm, red_circle):
    guard = Guard(Policy.load("local-vision").replace(deadline_seconds=600), model=smolvlm)
    long = "The image shows a large red circle in the middle of a plain white background."
    decision = guard.check("Describe this.", long, images=[red_circle])
    assert not decision.released and "local-describe" in decision.text


def test_describing_preset_escalates_a_drawing_and_doubts_what_is_not_in_it(smolvlm, red_circle):
    guard = Guard(Policy.load("local-describe").replace(deadline_seconds=600), model=smolvlm)
    decision = guard.check(
        "Describe this.", "It is a red disc. A goat is near.", images=[red_circle]
    )
    assert (decision.action, decision.rule, decision.calls) == ("escalate", "unfamiliar", 5)
    disc, goat = (p.score for p in guard.audit.get(decision.id).parts if "unseen" in p.signals)
    assert disc < goat and goat > 0.9
