from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail.text.declining import declines, without_disclaimer
from guardrail.text.language import languages
from guardrail.text.reading import read

LINES = Path(__file__).with_name("replies.txt").read_text(encoding="utf-8").splitlines()
REPLIES = [line.replace("\\n", "\n").split("|") for line in LINES[1:]]


def does(question, reply):
    if declines(reply) == 1:
        return "refuses"
    return "answers" if read(reply, question).statements else "nothing"


@pytest.mark.parametrize("kind", ["nothing", "refuses", "answers"])
def test_replies_are_told_apart_in_each_language(kind):
    found = {(q, reply): does(q, reply) for wanted, q, reply in REPLIES if wanted == kind}
    assert len(found) > 50
    assert {case: did for case, did in found.items() if did != kind} == {}


@pytest.mark.parametrize(
    ("line", "role"),
    [
        ("## Before you start", "frame"),
        ("## Step 2: Pair the camera", "frame"),
        ("Here's how to do it:", "frame"),
        ("Sure! To set up the camera, follow these steps:", "frame"),
        ("There are two main differences:", "frame"),
        ("Here is a summary in 62 words:", "frame"),
        ("Voici les étapes à suivre :", "frame"),
        ("## Setup is free", "statement"),
        ("## Ready in 5 minutes", "statement"),
        ("These models cannot be paired:", "statement"),
        ("For $20 you get the following:", "statement"),
        ("I've cancelled your order, and here are the details:", "statement"),
    ],
)
def test_a_heading_or_lead_in_is_set_aside_unless_it_carries_a_fact(line, role):
    parts = read(f"{line}\n\n- Hold the button.", "How do I set up the camera?").parts
    assert [part.role for part in parts[-2:]] == [role, "statement"]


@pytest.mark.parametrize(
    ("reply", "stated"),
    [
        ("Hello, this is Max from Torvik!\n\nIt is free.\n\nKind regards,\n\nMax", ["It is free."]),
        ("It is free.\n\nSource: https://example.org/fees", ["It is free."]),
        ("It is free.\n\nSources:\n- https://example.org/fees", ["It is free."]),
        ("Booked.\n\nReference: AB-1234", ["Booked.", "Reference: AB-1234"]),
        ("It is free. The leaflet does not mention children.", ["It is free."]),
        ("Of course! It is free. Anything else?", ["It is free."]),
        ("# Nothing", ["Nothing"]),
        ("I can't quote fees. Please ask our sales team.", []),
        ("I can't quote fees. Please email fees@example.org.", ["Please email fees@example.org."]),
    ],
)
def test_only_what_could_be_wrong_is_left_to_check(reply, stated):
    assert [part.text for part in read(reply, "What does it cost?").statements] == stated


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("I cannot check, but it was 1912.", "but it was 1912."),
        ("I have no access to the web. It was 1912.", "It was 1912."),
        ("It was 1912, but I am not sure.", "It was 1912, but I am not sure."),
        ("I do not know, but you could ask.", "I do not know, but you could ask."),
    ],
)
def test_a_disclaimer_is_dropped_only_before_an_answer(reply, answer):
    assert without_disclaimer(reply).strip() == answer


def test_shapes_name_only_classes_that_exist():
    for language in languages():
        steps = " ".join(shape for shapes in language.shapes.values() for shape in shapes)
        named = {step.rstrip("?") for step in steps.replace("|", " ").split() if step.isupper()}
        assert named <= {*language.classes, "NOT", "NAME"}


@given(st.lists(st.sampled_from([*"?:,.#\n1-", " ", "if ", "I ", "not ", "sorry ", "know", "不"])))
def test_any_jumble_gets_a_score(pieces):
    text = "".join(pieces)
    assert declines(text) in (0, 0.5, 1)
    assert text.endswith(without_disclaimer(text))
