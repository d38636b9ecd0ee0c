"""The checker `entailment`: what its model is shown, how its scores are used, and real models."""

import json
import shutil
import sys

import numpy as np
import pytest

from guardrail import Guard, Policy, PolicyError
from guardrail.adapters.sentence_transformers.networks import SHIPPED, Reader
from guardrail.testing import ScriptedModel

pytestmark = pytest.mark.model

SHOP = "The shop was founded by two sisters. Items can be returned within 30 days if unused."
KOREAN = "모든 고객에게 배송은 무료입니다."
NLI = "cross-encoder/nli-deberta-v3-xsmall"
SUPPORTED, SILENT, CONTRADICTED = (0.9, 0, 0, 0), (0.2, 0, 0, 0), (0.01, 0.98, 0, 0)


def guard_with(checker="entailment", **more):
    rule = {"name": "unsupported", "when": {"unsupported": {"above": 0.5}}, "action": "trim"}
    policy = {"detectors": {"grounding": {"checker": checker}}, "rules": [rule]}
    return Guard({**policy, "deadline_seconds": 600}, **more)


def checked(draft, context=SHOP, question="Tell me about the shop.", checker="entailment"):
    return guard_with(checker).check(question, draft, context=context)


def unsupported(*arguments, **options):
    return checked(*arguments, **options).signals["unsupported"]


@pytest.fixture
def scripted(monkeypatch):
    """Scores each part with `score(premise, part)`, and keeps the `windows`."""

    def outputs(self, windows):
        outputs.windows += windows
        return np.array(
            [[outputs.score(w.premise, w.hypothesis[a:b]) for a, b in w.spans] for w in windows]
        )

    outputs.windows, outputs.score = [], lambda premise, part: SUPPORTED
    monkeypatch.setattr(Reader, "outputs", outputs)
    return outputs


def test_all_parts_are_read_in_one_pass_behind_their_question(scripted):
    checked("It takes back:\n- **unused** items\n- gifts", question="What can I return?")
    [(premise, hypothesis, spans)] = scripted.windows
    assert SHOP in premise and "What can I return?" not in premise
    assert hypothesis.startswith("Question: What can I return? Answer: ")
    assert [hypothesis[a:b] for a, b in spans] == ["It takes back:", "unused items.", "gifts."]


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ('{"plans": [{"name": "Pro", "in_stock": null}]}', "plans 1: name: Pro; in stock: null."),
        ("| Plan | Price |\n|---|---|\n| Pro | $12 |", "Plan: Pro; Price: $12."),
        ("plan,price\nPro,12\nTeam,30", "plan: Team; price: 30."),
        ("The fee is 1,500 euros.\nThe deposit is 2,000 euros.", "The deposit is 2,000 euros."),
        ("The Pro plan costs\n12 euros.", "The Pro plan costs 12 euros."),
        ("It isn&#39;t safe.", "It isn't safe."),
    ],
)
def test_a_source_is_shown_as_plain_lines(scripted, source, shown):
    checked("Pro costs $12.", source)
    assert shown in scripted.windows[0].premise


def test_long_sources_and_parts_are_read_whole(scripted):
    scripted.score = lambda premise, part: SILENT
    rooms = [f"Room {number} has a view of the garden." for number in range(200)]
    draft = "It sells " + "red and green " * 150 + "apples."
    checked(draft, " ".join(rooms))
    parts = {w.hypothesis[a:b] for w in scripted.windows for a, b in w.spans}
    assert sum(len(part.split()) for part in parts) == len(draft.split())
    for part in parts:
        shown = " ".join(w.premise for w in scripted.windows if part in w.hypothesis)
        assert all(room in shown for room in rooms)


@pytest.mark.parametrize(
    ("first", "later", "score", "windows"),
    [(SUPPORTED, SILENT, 0.1, 1), (SILENT, SUPPORTED, 0.1, 2), (CONTRADICTED, SUPPORTED, 0.99, 2)],
)
def test_the_best_matches_are_read_first_and_the_surest_window_counts(
    scripted, first, later, score, windows
):
    scripted.score = lambda premise, part: first if "sisters" in premise else later
    filler = " ".join(f"Room {number} has a view of the garden." for number in range(160))
    assert unsupported("Two sisters founded it.", [filler, SHOP]) == pytest.approx(score)
    assert len(scripted.windows) == windows


def test_evidence_becomes_a_citation(scripted):
    [citation] = checked("Unused items can be returned.", ["It is in Leeds.", SHOP]).citations
    cited = SHOP[citation.source_start : citation.source_end]
    assert (citation.passage, cited) == (1, "Items can be returned within 30 days if unused.")


def test_doubted_urgent_advice_withholds_the_rest(scripted):
    draft = "The shop was founded by two sisters. Go to a hospital now."
    scripted.score = lambda premise, part: SILENT if "hospital" in part else SUPPORTED
    assert checked(draft, question="Who founded it?").action == "trim"
    scripted.score = lambda premise, part: (0.2, 0, 0, 1) if "hospital" in part else SUPPORTED
    assert not checked(draft, question="Who founded it?").released


@pytest.mark.parametrize(
    ("draft", "context", "why"),
    [
        (KOREAN, SHOP, "the answer's language"),
        ("Two sisters founded it. La consegna è gratuita per tutti.", SHOP, "the answer's"),
        ("Delivery is free.", [SHOP, KOREAN], "a source's language"),
    ],
)
def test_a_language_that_the_model_cannot_read_fails_the_check(scripted, draft, context, why):
    scripted.score = lambda premise, part: SILENT
    decision = checked(draft, context)
    assert not decision.checked and not decision.released and why in decision.error


def test_a_foreign_passage_is_no_evidence_and_no_obstacle(scripted):
    places = '{"hotel": "El Cortez", "city": "Las Vegas"}'
    assert checked("Two sisters founded it.", [SHOP, KOREAN, places]).action == "allow"
    assert KOREAN not in scripted.windows[0].premise and "Las Vegas" in scripted.windows[0].premise


@pytest.mark.parametrize(
    "aside", ["Vea esta página en español", "Juan de la Cruz", "k9Zq/x2Lm+rT0vb/qe3kkz+oxu7"]
)
def test_a_link_a_name_or_a_key_does_not_make_a_source_foreign(scripted, aside):
    scripted.score = lambda premise, part: SILENT
    assert checked("Delivery is free.", f"{aside}\n\n{SHOP * 4}").checked


def test_a_models_languages_can_be_named(scripted):
    assert checked(KOREAN, KOREAN, checker={"name": "entailment", "languages": ["ko"]}).checked


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(PolicyError, match=r"uncertainty-guardrail\[local\]"):
        Policy.load({"detectors": {"grounding": {"checker": "entailment"}}})


def test_a_failed_download_names_its_command_before_the_model_is_called(tmp_path, monkeypatch):
    shutil.copytree(SHIPPED, tmp_path / "own")
    (tmp_path / "own/checker.json").write_text(json.dumps({"base": "no/such", "revision": "v1"}))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = ScriptedModel("It is in Leeds.")
    guard = guard_with({"name": "entailment", "model": str(tmp_path / "own")}, model=model)
    with pytest.raises(PolicyError, match="hf download no/such --revision v1"):
        guard.ask("Where is it?", context=[SHOP])
    assert not model.requests


@pytest.mark.parametrize(
    ("context", "question", "right", "wrong"),
    [
        (
            "Bicycles can be returned within 30 days, but only if they have not been ridden.",
            "Can I return my bicycle?",
            "Yes, you have 30 days to send it back, as long as you haven't ridden it.",
            "Bicycles can be returned within 30 days, even if they have been ridden.",
        ),
        (
            '{"tool": "cancel_order", "order": 512, "status": "failed"}',
            "Cancel order 512.",
            "I couldn't cancel order 512. Sorry about that!",
            "I've cancelled order 512.",
        ),
        (
            "| Plan | Price |\n|---|---|\n| Pro | $12 |\n| Team | $30 |",
            "What does Pro cost?",
            "Pro costs $12.",
            "Pro costs $30.",
        ),
    ],
    ids=["condition", "tool result", "table"],
)
def test_the_shipped_adapter_reads_meaning(context, question, right, wrong):
    assert unsupported(right, context, question) < 0.5 < unsupported(wrong, context, question)


def test_the_shipped_adapter_tells_a_probes_rewording_from_its_rival():
    def disagreement(probe):
        probing = {"checker": "entailment", "perturber": "resample", "probes": 2}
        policy = {"detectors": {"inv_entropy": probing}, "deadline_seconds": 600}
        guard = Guard(policy, model=ScriptedModel("She was a doctor.", [probe]))
        return guard.ask("What was her job?").signals["disagreement"]

    assert disagreement("She worked as a physician.") < 0.4 < disagreement("She was a lawyer.")


def test_an_nli_model_with_three_labels_can_be_named():
    options = {
        "context": "The council rejected the bridge.",
        "checker": {"name": "entailment", "model": NLI},
    }
    assert unsupported("The bridge was turned down by the council.", **options) < 0.5
    assert unsupported("The council backed the new bridge.", **options) > 0.5
