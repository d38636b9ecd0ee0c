"""The neural similarities, on their real default models."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from guardrail import CheckFailed, Guard, Policy, PolicyError
from guardrail.adapters.sentence_transformers import Embedding, Entailment
from guardrail.testing import ScriptedModel
from tests.policies import policy

QUESTION = "What is the capital of France?"


@pytest.fixture
def scored(monkeypatch):
    """The pairs that reach the network."""
    from sentence_transformers import CrossEncoder

    pairs, predict = [], CrossEncoder.predict

    def counting(self, inputs, **options):
        pairs.extend(inputs)
        return predict(self, inputs, **options)

    monkeypatch.setattr(CrossEncoder, "predict", counting)
    return pairs


def test_embedding_has_the_papers_scale_and_its_authors():
    texts = ["Paris", "The capital is Paris.", "Seventeen"]
    shifted, absolute = Embedding()(texts), Embedding(scale="absolute")(texts)
    assert absolute == pytest.approx(abs(2 * shifted - 1))
    assert shifted[0, 0] == pytest.approx(1)
    assert shifted[0, 1] > shifted[0, 2] + 0.2


def test_embedding_reads_a_long_answer_to_its_end():
    start = "It is a long story. " * 50
    assert Embedding()([start + "Cats purr. " * 60, start + "Ships sink. " * 60])[0, 1] < 0.95


def test_entailment_tells_a_rewording_from_another_fact():
    similarity = Entailment()(["Paris", "The capital is Paris.", "Rome", "Paris"], QUESTION)
    assert similarity[0] == pytest.approx([1, 1, 0, 1], abs=0.05)
    assert similarity == pytest.approx(similarity.T)


def test_label_order_is_read_from_the_config(tmp_path):
    from sentence_transformers import CrossEncoder

    texts = ["A dog runs in a park.", "An animal runs.", "Nothing moves."]
    model = CrossEncoder("cross-encoder/nli-deberta-v3-xsmall")
    model.config.id2label = {0: "ENTAILMENT", 1: "NEUTRAL", 2: "CONTRADICTION"}
    model.save(str(tmp_path))  # the real order is contradiction, entailment, neutral
    real = Entailment().relations(texts)
    assert [real[0, 1].argmax(), real[1, 0].argmax(), real[0, 2].argmax()] == [0, 1, 2]
    assert Entailment(str(tmp_path)).relations(texts)[0, 1] == pytest.approx(
        real[0, 1, [2, 0, 1]], abs=1e-5
    )


def test_a_model_without_those_labels_is_refused():
    with pytest.raises(PolicyError, match="entailment, neutral and contradiction"):
        Entailment("sentence-transformers/all-MiniLM-L6-v2")(["a", "b"])


def test_answers_too_long_for_entailment_are_not_cut():
    with pytest.raises(CheckFailed, match="added_words"):
        Entailment()(["yes " * 300, "no " * 300])


def test_detectors_share_the_scores_of_pairs(scored):
    names = ("semantic_entropy", "degree_matrix", "luq", "kernel_entropy")
    rules = [{"name": "split", "when": {"semantic_entropy": {"above": 0.5}}, "action": "abstain"}]
    detectors = {name: {"similarity": "entailment", "probes": 3} for name in names}
    model = ScriptedModel("Lima", ["It is Lima.", "Cusco", "Cusco"])
    guard = Guard(Policy.load(policy(detectors=detectors, rules=rules)), model=model)
    decision = guard.ask("What is the capital of Peru?")
    assert decision.signals["semantic_entropy"] == pytest.approx(np.log(2))
    assert len(scored) == 3 * 2


def test_threads_get_their_own_results_and_score_no_pair_twice(scored):
    cases = [["Oslo", "It is Oslo."], ["Oslo", "Bergen"]] * 4
    with ThreadPoolExecutor(len(cases)) as pool:
        found = pool.map(lambda texts: Entailment()(texts, "Norway's capital?")[0, 1], cases)
    assert [score > 0.5 for score in found] == [True, False] * 4
    assert len(scored) == 4


async def test_weights_load_in_prepare_and_a_failure_names_the_model(tmp_path):
    similarity = Embedding(str(tmp_path))
    with pytest.raises(PolicyError, match=f'cannot load "{tmp_path}"'):
        await similarity.prepare()


@pytest.mark.parametrize(
    "options", [{"similarity": "embedding"}, {"similarity": "entailment"}, {"perturber": "gaap"}]
)
def test_missing_extra_gives_the_install_command_when_the_policy_loads(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(PolicyError, match=r"uncertainty-guardrail\[local\]"):
        Policy.load(policy(options))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"scale": "absolut"}, 'Did you mean "absolute"'), ({"model": ["a"]}, "are names")],
)
def test_wrong_option_does_not_load(options, message):
    with pytest.raises(PolicyError, match=message):
        Policy.load(policy({"similarity": {"name": "embedding", **options}}))
