"""The local witness, on real weights."""

import pytest
from PIL import Image, ImageDraw

from guardrail import Guard, PolicyError
from guardrail.testing import ScriptedModel
from tests.adapters.transformers.conftest import TEXT

OWLVIT = {"provider": "owlvit", "name": "google/owlvit-base-patch32"}
GERMAN = "Eine Ziege steht auf der Wiese."


def guard(draft, witness=OWLVIT, **options):
    policy = {
        "detectors": {"visual_grounding": {"witness": witness, **options}},
        "rules": [{"when": {"unseen": {"above": 0.97}}, "action": "trim"}],
        "deadline_seconds": 600,
    }
    return Guard(policy, model=ScriptedModel(draft, aside="Yes."))


@pytest.fixture(scope="module")
def ball():
    picture = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(picture).circle((128, 128), 60, "red")
    return picture


def test_it_finds_what_is_in_any_of_the_images_and_nothing_else(ball):
    blank = Image.new("RGB", (8, 8), "white")
    own = guard("There is a red ball. A giraffe is near.")
    decision = own.ask("Describe these.", images=[blank, ball])
    assert (decision.action, decision.calls) == ("trim", 3)
    assert decision.text.startswith("There is a red ball.") and "giraffe" not in decision.text


def test_another_language_fails_the_check(ball):
    decision = guard(GERMAN).ask("Describe this.", images=[ball])
    assert (decision.action, decision.checked) == ("abstain", False)
    assert "only English" in decision.error


def test_another_language_is_left_to_the_second_look(ball):
    decision = guard(GERMAN, second_look=True).ask("Describe this.", images=[ball])
    assert (decision.action, decision.calls) == ("allow", 2)


@pytest.mark.parametrize("name, cause", [("./nowhere", "no such folder"), (TEXT, "not owlvit")])
def test_witness_that_does_not_load_fails_the_check(ball, name, cause):
    decision = guard("A goat.", OWLVIT | {"name": name}).ask("Describe this.", images=[ball])
    assert (decision.action, decision.checked) == ("abstain", False)
    assert cause in decision.error


@pytest.mark.parametrize("extra", [{"params": {"temperature": 0}}, {"api_key_env": "KEY"}])
def test_setting_that_would_be_ignored_is_refused(extra):
    with pytest.raises(PolicyError, match="owlvit"):
        guard("A goat.", OWLVIT | extra)
