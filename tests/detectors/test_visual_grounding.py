import json
import math

import pytest
from PIL import Image

from guardrail import Answer, Guard, ModelError
from guardrail.evaluation import evaluate
from tests.upstream import completion

PICTURE = Image.new("RGB", (8, 8), "red")
DRAFT = "A goat stands in a meadow. An owl sits on a fence. The light is soft."
CUT = "A goat stands in a meadow. The light is soft."


class Looker:
    """Describes any picture in the same words, and says yes unless told what else to say."""

    name = "looker"

    def __init__(self, draft=DRAFT, **replies):
        self.draft, self.replies, self.asked = draft, replies, []

    async def generate(self, request):
        if request.purpose == "draft":
            return Answer(self.draft)
        self.asked.append(request)
        reply = next((r for word, r in self.replies.items() if word in request.prompt), "Yes.")
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, str):
            return Answer(reply)
        return Answer("No", top_logprobs=({" Yes": math.log(reply), "No": math.log(1 - reply)},))


def guard(model, **options):
    rules = [{"when": {"unseen": {"above": 0.8}}, "action": "trim"}]
    return Guard({"detectors": {"visual_grounding": options}, "rules": rules}, model=model)


def describe(model, **options):
    return guard(model, **options).ask("Describe this.", images=[PICTURE])


@pytest.mark.parametrize("reply", [0.1, "No.", "**No**, there is no owl."])
def test_sentence_with_a_thing_that_is_not_found_is_cut(reply):
    model = Looker(owl=reply)
    decision = describe(model)
    assert (decision.action, decision.checked) == ("trim", True)
    assert decision.text.startswith(CUT) and "owl" not in repr(decision)
    assert decision.signals["unseen"] == pytest.approx(0.9 if reply == 0.1 else 1)
    assert decision.calls == 1 + decision.signals["things_named"] == 1 + len(model.asked)


@pytest.mark.parametrize(
    "asked, action",
    [
        ("Describe this image in detail.", "trim"),
        ("Describe the animal.", "abstain"),
        ("What stands there?", "abstain"),
        ("what is this", "abstain"),
        ("Explain what he holds.", "abstain"),
        ("It bit hard and swells fast. Describe this.", "abstain"),
    ],
)
def test_only_an_open_description_may_lose_its_first_sentence(asked, action):
    assert guard(Looker(goat=0.1)).ask(asked, images=[PICTURE]).action == action


def test_a_lean_towards_no_is_weighed_and_not_taken_for_a_no():
    assert describe(Looker(owl=0.4)).text == DRAFT


def test_model_sees_every_image_and_nothing_that_could_lead_it():
    model = Looker("A goat. A goat!")
    history = [{"role": "system", "content": "Reply in JSON."}, {"role": "user", "content": "Hm?"}]
    guard(model).ask(history, images=[PICTURE, PICTURE.resize((9, 9))])
    [asked] = model.asked
    assert (len(asked.messages), len(asked.images)) == (1, 2)
    assert asked.prompt.endswith("Does one of the images show any goat?")


@pytest.mark.parametrize("reply", ["It is hard to say.", "", ModelError("down")])
def test_part_whose_question_got_no_verdict_is_not_a_pass(reply):
    assert describe(Looker(owl=reply)).text.startswith(CUT)


def test_parts_beyond_the_cap_are_not_a_pass():
    model = Looker()
    decision = describe(model, questions=3)
    assert len(model.asked) == 3
    assert decision.text.startswith("A goat stands in a meadow.") and "owl" not in decision.text


@pytest.mark.parametrize("reply", ["Perhaps a goat.", ModelError("down")])
def test_check_fails_if_no_question_gets_a_verdict(reply):
    decision = describe(Looker(image=reply))
    assert (decision.action, decision.checked) == ("abstain", False)
    assert "goat" not in repr(decision)


def test_request_without_a_picture_cannot_be_checked():
    decision = guard(Looker()).ask("Describe a farm.")
    assert (decision.action, decision.checked) == ("abstain", False)
    assert "no picture" in decision.error


def test_another_language_is_asked_about_sentence_by_sentence():
    model = Looker("Eine Ziege steht auf der Wiese. Auf dem Zaun sitzt eine Eule.", Eule="No")
    assert describe(model).text.startswith("Eine Ziege steht auf der Wiese.\n")
    assert len(model.asked) == 2


def test_log_shows_what_was_asked_of_each_part():
    own = guard(Looker(owl=0.1))
    entry = own.audit.get(own.ask("Describe this.", images=[PICTURE]).id)
    owl, fence = entry.parts[1].quotes
    assert (owl.stance, fence.stance) == ("contradicted", "confirmed")
    assert "any owl" in owl.text and "10.0%" in owl.text


def test_api_model_is_asked_for_log_probabilities_with_the_image(upstream):
    def reply(body):
        question = body["messages"][-1]["content"][-1]["text"]
        if "yes or no" not in question:
            return DRAFT
        yes = 0.05 if "owl" in question else 0.95
        top = [{"token": t, "logprob": math.log(p)} for t, p in (("Yes", yes), ("No", 1 - yes))]
        top.append({"token": "Yes", "logprob": -20})  # another token with the same text
        answer = completion("Yes")
        answer.body["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
        return answer

    upstream.reply = reply
    rules = [{"when": {"unseen": {"above": 0.8}}, "action": "trim"}]
    policy = {"model": upstream.model, "detectors": {"visual_grounding": {}}, "rules": rules}
    decision = Guard(policy).ask("Describe this.", images=[PICTURE])
    assert decision.text.startswith(CUT)
    assert decision.signals["unseen"] == pytest.approx(0.95)
    assert all(
        body["messages"][0]["content"][0]["type"] == "image_url" for body in upstream.requests
    )


def test_recording_scores_as_the_live_call_did(tmp_path):
    PICTURE.save(tmp_path / "farm.png")
    rows = [{"question": "Describe this.", "image": str(tmp_path / "farm.png")}]
    model, out = Looker(owl=0.1), tmp_path / "recorded.jsonl"
    evaluate(rows, guard(model).policy, model=model, out=out)
    evaluate(out, guard(model).policy, out=tmp_path / "again.jsonl")
    again = json.loads((tmp_path / "again.jsonl").read_text().splitlines()[-1])
    assert again["text"].startswith(CUT), again


WITNESS = Looker()
OTHER = {"provider": f"{__name__}:witness", "name": "other"}


def witness(spec):
    return WITNESS


@pytest.fixture
def other():
    WITNESS.replies, WITNESS.asked = {}, []
    return WITNESS


def test_witness_is_asked_in_place_of_the_model_that_wrote(other):
    model, other.replies = Looker(goat="No."), {"owl": 0.1}
    assert describe(model, witness=OTHER).text.startswith(CUT)
    assert not model.asked and all(request.images for request in other.asked)


def test_second_look_and_witness_weigh_the_same(other):
    other.replies = {"owl": 0.01, "goat": 0.1, "image": 0.9}
    decision = describe(Looker(owl=0.5, image=0.9), witness=OTHER, second_look=True)
    assert decision.text.startswith(CUT)
    assert decision.signals["unseen"] == pytest.approx(99**0.5 / (1 + 99**0.5))


@pytest.mark.parametrize("second_look", [False, True])
@pytest.mark.parametrize("reply", ["It is hard to say.", ModelError("down")])
def test_check_fails_if_the_witness_leaves_one_question_open(other, reply, second_look):
    other.replies = {"owl": reply}
    decision = describe(Looker(), witness=OTHER, second_look=second_look)
    assert (decision.action, decision.checked) == ("abstain", False)
