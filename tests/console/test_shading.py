from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from guardrail.console.shading import shaded
from guardrail.testing import ScriptedModel
from guardrail.values.scores import TokenScore
from tests.console.site import ask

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
