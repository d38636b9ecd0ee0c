"""The checker `entailment`: what it is shown and may overrule, and then on its real model."""

import sys

import numpy as np
import pytest

from guardrail import Guard, Policy, PolicyError
from guardrail.adapters.sentence_transformers import Entailment
from guardrail.adapters.sentence_transformers.checker import EntailmentChecker
from guardrail.adapters.sentence_transformers.networks import Classifier
from guardrail.checkers.weights import Weights
from guardrail.testing import ScriptedModel

pytestmark = pytest.mark.model

SHOP = (
    "The shop was founded by two sisters. Customers may return any item within 30 days. "
    "The shop is in Leeds. Delivery is free. The founders sold it to a rival."
)
GERMAN = "Die Lieferung ist für alle Kunden nicht teuer."
ENTAILS, CONTRADICTS = (0.99, 0.01, 0), (0, 0.01, 0.99)


def checked(draft, context=SHOP, checker="entailment"):
    guard = Guard({"detectors": {"grounding": {"checker": checker}}})
    return guard.check("Tell me about the shop.", draft, context=[context])


def unsupported(draft, context=SHOP, checker="entailment"):
    return checked(draft, context, checker).signals["unsupported"]


def disagreement(question, draft, probe, checker="entailment"):
    probing = {"checker": checker, "perturber": "resample", "probes": 2}
    guard = Guard({"detectors": {"inv_entropy": probing}}, model=ScriptedModel(draft, [probe]))
    return guard.ask(question).signals["disagreement"]


@pytest.fixture
def scripted(monkeypatch):
    """Gives ``relations`` for every pair, and keeps the ``pairs``."""

    def outputs(self, pairs):
        outputs.pairs += pairs
        return np.array([outputs.relations] * len(pairs))

    outputs.pairs, outputs.relations = [], ENTAILS
    monkeypatch.setattr(Classifier, "outputs", outputs)
    return outputs


def test_a_part_is_set_beside_the_sentences_that_cover_it(scripted):
    draft = "Two sisters founded the Leeds shop."
    unsupported(draft)
    assert scripted.pairs == [("The shop was founded by two sisters. The shop is in Leeds.", draft)]


def test_only_the_suspects_are_reread(scripted):
    invented = "It hosts a poetry festival for sailors."
    draft = f"The shop was founded by two sisters. {invented} The founders sold it to a rival."
    unsupported(draft, checker={"name": "entailment", "suspects": 1})
    assert [hypothesis for _, hypothesis in scripted.pairs] == [invented]


def test_entailment_never_clears_a_figure_that_the_context_lacks(scripted):
    assert unsupported("Customers may return any item within 60 days.") > 0.5


def test_a_sure_contradiction_decides(scripted):
    scripted.relations = CONTRADICTS
    assert unsupported("The shop was founded by two sisters.") > 0.5


@pytest.mark.parametrize(
    ("draft", "context"),
    [
        ("The shop offers free parking.", '{"shop": "Bogo", "parking": false}'),
        ('{"city": "The shop is in York today"}', SHOP),
        ("Die Lieferung ist für alle Kunden nicht kostenlos.", GERMAN),
        ("The shop sells " + "red and green " * 100 + "apples.", SHOP),
        ("Leeds.", SHOP),
        ("The shop is in the city of Leeds.", ""),
    ],
    ids=["data", "a field", "German", "endless", "bare", "no context"],
)
def test_what_the_model_cannot_read_is_left_to_words(scripted, draft, context):
    assert unsupported(draft, context) == unsupported(draft, context, "words")
    assert not scripted.pairs


@pytest.mark.parametrize(
    ("draft", "context", "why"),
    [
        ("Die Lieferung ist für alle Kunden nicht kostenlos.", SHOP, "across languages"),
        ("Delivery to all customers is free.", GERMAN, "across languages"),
        ("Yes.", SHOP, "a bare yes or no"),
    ],
    ids=["German", "German context", "yes"],
)
def test_what_neither_can_read_fails_the_check(scripted, draft, context, why):
    decision = checked(draft, context)
    assert not decision.checked and not decision.released
    assert why in decision.error
    assert not scripted.pairs


def test_it_builds_on_a_calibrations_weights(scripted):
    scripted.relations = (0.3, 0.7, 0)
    grounding = Policy.load({"detectors": {"grounding": {"checker": "entailment"}}}).measuring
    doubting = grounding["grounding"].fitted(Weights(intercept=5).model_dump())
    guard = Guard({"detectors": {"grounding": doubting}})
    draft = "Two sisters founded the shop."  # a copy would pass under any weights
    assert guard.check("Who?", draft, context=[SHOP]).signals["unsupported"] > 0.5
    assert unsupported(draft) < 0.5


def test_it_shares_its_model_with_the_similarity():
    assert EntailmentChecker()._classifier is Entailment()._classifier


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(PolicyError, match=r"uncertainty-guardrail\[local\]"):
        Policy.load({"detectors": {"grounding": {"checker": "entailment"}}})


def test_the_real_model_clears_a_paraphrase():
    context = "The physician purchased a large automobile."
    draft = "The doctor bought a big car."
    assert unsupported(draft, context) < 0.5 < unsupported(draft, context, "words")


def test_the_real_model_sees_a_contradiction_in_other_words():
    context = "The council rejected the plan for the new bridge over the river."
    draft = "The council backed the plan for the new bridge over the river."
    assert unsupported(draft, context, "words") < 0.5 < unsupported(draft, context)


def test_the_real_model_tells_a_probes_rewording_from_its_rival():
    question = "What was her job?"
    assert disagreement(question, "A doctor.", "A physician.", "words") > 0.5
    assert disagreement(question, "A doctor.", "A physician.") < 0.2
    assert disagreement(question, "A doctor.", "A lawyer.") > 0.8
