from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Guard
from guardrail.console.shading import shaded
from guardrail.testing import ScriptedModel
from guardrail.values.scores import PartScore, TokenScore
from tests import scoring
from tests.console.site import Console, ask, words

TOKENS = [
    TokenScore(" It", {"conflict": 0.0, "token_entropy": 4.0}),
    TokenScore(" is", {"token_entropy": 0.8}),
    TokenScore(" red", {"conflict": 1.0, "token_entropy": 0.0}),
]


def evidence(draft, tokens, reason=""):
    decision = SimpleNamespace(reason=reason, removed=())
    return SimpleNamespace(draft=draft, tokens=tokens, parts=(), filtered=False, decision=decision)


def levels(shading):
    return [(span.text, span.level) for span in shading.spans if span.score is not None]


@given(st.text("ab \n"), st.lists(st.text("abc \n", max_size=3)))
def test_spans_spell_the_draft_whatever_the_tokens_spell(draft, texts):
    tokens = [TokenScore(text, {"conflict": 0.5}) for text in texts]
    assert "".join(span.text for span in shaded(evidence(draft, tokens)).spans) == draft


def test_tokens_are_shaded_by_the_signal_that_decided_unless_another_is_wanted():
    found = evidence("It is red", TOKENS, 'Rule "r" matched: token_entropy 1.6 is above 1.')
    assert levels(shaded(found)) == [("It", 5), ("is", 1), ("red", 0)]
    assert levels(shaded(found, "conflict")) == [("It", 0), ("red", 5)]
    assert shaded(found, "unheard of").by == "token_entropy"


def test_only_the_unstable_sentence_is_shaded(console):
    model = ScriptedModel("Eliot wrote it. It is from 1874.", ["Eliot wrote it. It is from 1902."])
    stable, unstable = levels(shaded(console.log.get(ask(console.guard, model))))
    assert stable == ("Eliot wrote it.", 0) and unstable[1] > 0


def test_json_is_shaded_field_by_field(console):
    model = ScriptedModel('{"by": "Eliot", "year": 1874}', ['{"by": "Eliot", "year": 1902}'])
    page = console.get(f"/decisions/{ask(console.guard, model)}").text
    assert '<mark class="shade-5" title="year: 1.00">1874</mark>' in page
    assert '<mark class="shade-0" title="by: 0.00">Eliot</mark>' in page


@pytest.mark.parametrize("audit", [{}, {"redactor": "tests.audit.test_parts:redact"}])
def test_a_cut_is_struck_out_and_named_with_its_rival(audit):
    console = Console(scoring.guard(audit=audit), key=None)
    draft = "# Pets\n\nCats purr.\n\n| Pet | Home |\n|---|---|\n| cow | Zanzibar |\n| dog | here |"
    id = console.guard.check("Pets?", draft, context="Cows come from Devon.").id
    page = console.get(f"/decisions/{id}")
    assert '<del><mark class="shade-4" title="row 1: 0.90">| cow | Zanzibar |</mark>' in page.text
    assert "Cows come from Devon. contradicted by passage 1" in words(page)


def test_a_part_is_shaded_where_it_stands_and_not_where_the_thinking_has_it():
    guard = scoring.guard(draft="<think>Cats purr.</think>Cats purr.")
    spans = shaded(guard.audit.get(guard.ask("Pets?").id)).spans
    assert [(s.text, s.score) for s in spans[:2]] == [
        ("<think>Cats purr.</think>", None),
        ("Cats purr.", 0),
    ]


def test_a_released_entry_without_offsets_is_shaded():
    found = evidence("Eliot wrote it. It is from 1874.", ())
    found.parts = [
        PartScore("sentence 1", "Eliot wrote it.", 0),
        PartScore("sentence 2", "It is from 1874.", 1),
    ]
    assert levels(shaded(found)) == [("Eliot wrote it.", 0), ("It is from 1874.", 5)]


def test_a_spot_check_of_a_trimmed_answer_shows_what_was_served():
    console = Console(scoring.guard(review={"spot_check": 1}), key=None)
    console.guard.ask("Pets?")
    assert "as it was served Cats purr. Dogs bark." in words(console.get("/review"))


def test_overview_and_policy_check_name_an_outdated_calibration(guardrail):
    path = Path(__file__).parents[1] / "released" / "bb7c217" / "policy.yaml"
    console = Console(Guard(path), key=None)
    assert "guardrail calibrate DATA" in words(console.get("/"))
    assert "guardrail calibrate DATA" in console.log.get(console.allowed()).decision.notes[-1]
    assert "guardrail calibrate DATA" in words(console.get("/"))
    status, out, _ = guardrail("policy", "check", path)
    assert status == 0 and f"guardrail calibrate DATA --policy {path}" in out
