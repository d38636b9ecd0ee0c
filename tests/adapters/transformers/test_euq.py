import json
from dataclasses import replace

import numpy as np
import pytest

from guardrail import Answer, CheckFailed, Guard, PolicyError
from guardrail.calibration import calibrate
from guardrail.detectors.euq import EUQ
from guardrail.evaluation.datasets.rows import CallDetails, Row
from guardrail.uncertainty.familiarity import Familiarity
from guardrail.values.answer import Trace

WIDTH = 8


def trace(seed=0, tokens=3, shift=0.0, **changes):
    rng = np.random.default_rng(seed)
    arrays = {
        "features": rng.normal(1, size=(tokens, WIDTH)),
        "frame_weight": rng.normal(size=(tokens, 2, WIDTH)),
        "frame_bias": np.zeros((tokens, 2)),
        "entropy": rng.uniform(size=tokens),
        "probability": rng.uniform(size=tokens),
        "released_weights": rng.uniform(size=(tokens, 2)),
        "input_features": rng.normal(shift, size=(1, 12)),
    } | changes
    return Trace(("secret",) * tokens, **{k: np.float32(v) for k, v in arrays.items()})


def calibrated(seeds=range(100), **options):
    state = EUQ().fit([Answer("x", trace=trace(seed)) for seed in seeds])
    return EUQ(**options).fitted(json.loads(json.dumps(state)))


def test_recorded_trace_scores_exactly_as_the_live_one():
    restored = Trace.from_json(json.loads(json.dumps(trace().to_json())))
    assert calibrated().score(restored) == calibrated().score(trace())


@pytest.mark.parametrize(
    "damage",
    [{"tokens": ["a"]}, {"features": None}, {"entropy": {"shape": [3], "data": "AAAA"}}],
)
def test_damaged_recording_is_refused(damage):
    with pytest.raises(ValueError, match="not a"):
        Trace.from_json(trace().to_json() | damage)


def test_trace_does_not_show_the_draft_when_printed():
    assert "secret" not in repr(trace())


@pytest.mark.parametrize("scale", [0, 1, 10_000])
def test_every_signal_is_given_for_the_answer_and_each_token(scale):
    measured = calibrated().score(replace(trace(), features=trace().features * scale))
    assert len(measured.tokens) == 3
    for scores in (measured.signals, *(token.scores for token in measured.tokens)):
        assert scores.keys() == set(EUQ.declaration.signals)
        assert all(0 <= scores[name] <= 1 for name in EUQ.declaration.unit_signals)


@pytest.mark.parametrize(("pooling", "pool"), [("mean", np.mean), ("max", np.max)])
def test_plain_poolings_are_what_they_say(pooling, pool):
    measured = EUQ(pooling=pooling).score(trace())
    conflicts = [token.scores["conflict"] for token in measured.tokens]
    assert measured.signals["conflict"] == pytest.approx(pool(conflicts))
    assert measured.signals["token_entropy"] == pytest.approx(trace().entropy.mean())


def test_certain_tokens_do_not_dilute_a_doubtful_one():
    measured = EUQ(pooling="doubt").score(trace(tokens=50, probability=[0.5] + [1] * 49))
    assert measured.signals["conflict"] == pytest.approx(
        measured.tokens[0].scores["conflict"], 1e-4
    )


@pytest.mark.parametrize(
    ("tokens", "counts"),
    [
        (("The", " capital", " is"), False),
        (("\n", "Paris", "."), False),
        (("The", "odore", "."), True),
        (("No", ",", " never"), True),
        (("A", ".", " London"), True),
        (("", "東", "京"), True),
        (("The", " ", "."), True),
    ],
)
def test_doubt_about_the_wording_alone_does_not_count(tokens, counts):
    unsure_start = replace(trace(probability=[0.3, 0.99, 0.99]), tokens=tokens)
    assert (EUQ().score(unsure_start).signals["surprise"] > 0.5) == counts


def test_ignorance_rises_on_unfamiliar_input_and_nothing_else_moves():
    usual, strange = (calibrated().score(trace(500, shift=shift)).signals for shift in (0, 4))
    assert usual["ignorance"] < 0.6 < 0.99 < strange["ignorance"]
    assert usual | {"ignorance": 0} == strange | {"ignorance": 0}


@pytest.mark.parametrize(
    "euq",
    [EUQ(), calibrated(discounting=False), calibrated(seeds=[*range(5)] * 20)],
    ids=["uncalibrated", "switched off", "five inputs, however often"],
)
def test_input_is_not_judged_without_a_picture_of_ordinary_traffic(euq):
    assert euq.score(trace(shift=4)) == euq.score(trace())


def test_one_unfamiliar_image_among_familiar_ones_is_enough():
    inputs = np.concatenate([trace(1).input_features, trace(shift=4).input_features])
    assert calibrated().score(trace(input_features=inputs)).signals["ignorance"] > 0.99


def test_about_one_new_ordinary_input_in_twenty_is_beyond_distance_one():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2400, 10)) @ rng.normal(size=(10, 200)) + rng.normal(size=(2400, 200))
    assert 0.01 < (Familiarity.fit(inputs[:400]).distance(inputs[400:]) > 1).mean() < 0.08


def test_fitting_leaves_the_policys_own_detector_uncalibrated():
    euq = EUQ()
    euq.fitted(euq.fit([Answer("x", trace=trace())]))
    assert euq.score(trace()) == EUQ().score(trace())


def test_calibration_that_is_damaged_or_for_another_model_is_refused():
    with pytest.raises(PolicyError, match="damaged"):
        EUQ().fitted({"mean": 3, "familiarity": None})
    for changes in ({"features": np.ones((3, 5))}, {"input_features": np.ones((1, 5))}):
        with pytest.raises(CheckFailed, match="another width"):
            calibrated().score(trace(**changes))


@pytest.mark.parametrize(
    "broken", [None, trace(tokens=0), trace(features=np.full((3, WIDTH), np.nan))]
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_draft_without_a_sound_trace_is_never_a_pass(broken):
    class Model:
        name = "scripted"

        async def generate(self, request, *_):
            return Answer("Paris.", trace=broken)

        read = generate

    rules = [{"when": {"conflict": {"above": 0.99}}, "action": "warn"}]
    decision = Guard({"detectors": {"euq": {}}, "rules": rules}, model=Model()).ask("Where?")
    assert (decision.action, decision.checked) == ("abstain", False)


@pytest.mark.parametrize("pictures", [19, 21, 30])
def test_few_pictures_give_a_threshold_that_ordinary_ones_pass(pictures):
    def row(seed):
        typical = trace(input_features=trace(seed).input_features)
        recording = CallDetails.of(draft := Answer("secret" * 3, trace=typical))
        return Row(
            id=str(seed), question=f"Shelf {seed}?", response=draft.text, recording=recording
        )

    rule = {"when": {"ignorance": {"above": "p95"}}, "action": "abstain"}
    policy = {"detectors": {"euq": {}}, "rules": [rule], "calibration": "unwritten.json"}
    made = calibrate([row(seed).document() for seed in range(pictures)], policy)
    euq, limit = EUQ().fitted(made.baselines["euq"]), made.threshold("ignorance", "p95")
    new = [trace(input_features=trace(seed).input_features) for seed in range(100, 200)]
    assert sum(euq.score(each).signals["ignorance"] > limit + 1e-6 for each in new) < 25
