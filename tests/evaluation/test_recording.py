import json
import math
from itertools import count

import numpy as np
import pytest

from guardrail import Answer, ModelError, Policy
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.recording import Recorded
from guardrail.evaluation.runner import pipeline_for, run, score
from guardrail.testing import ScriptedModel
from guardrail.values.answer import Trace
from guardrail.values.request import Request
from tests.policies import policy

QUESTION = "What is the capital of Peru?"
LOGPROBS = ({"Lima": math.log(0.7), "Cusco": math.log(0.3)},)
PARAPHRASES = "Which city is Peru's capital?\nName the capital city of Peru."
REPLIES = ["Lima", "Cusco", "It is Lima.", Answer("", refused=True), "Quito", "Lima", "Lima, Peru"]


async def results(rows, settings, model=None, out=None):
    rows = Rows(rows)
    pipeline = pipeline_for(Policy.load(settings), rows, model)
    return [result async for result in run(pipeline, rows, out=out)]


async def live_then_replayed(tmp_path, row, settings, model):
    first, second = tmp_path / "live.jsonl", tmp_path / "again.jsonl"
    await results([row], settings, model, first)
    await results(first, settings, out=second)
    live, again = (json.loads(path.read_text()) for path in (first, second))
    del live["resume_key"]
    live.pop("notes", None), again.pop("notes", None)
    assert again == live
    return live


@pytest.mark.parametrize(
    "row",
    [
        {"question": QUESTION},
        {"question": f"I am in a hurry. {QUESTION} Answer in one word."},
        {"question": QUESTION, "context": "Peru is big.", "choices": ["Lima", "Cusco"]},
        {"question": QUESTION, "response": "Cusco", "system": "Be brief."},
    ],
    ids=["plain", "instructions", "choices", "given"],
)
@pytest.mark.parametrize(
    "detectors",
    [
        {"inv_entropy": {"perturber": "paraphrase", "probes": 3}},
        {"inv_entropy": {"perturber": "reframe", "probes": 3, "replications": 2}},
        {"inv_entropy": {"perturber": "resample"}},
        {"inv_entropy": {"perturber": "reframe"}, "degree_matrix": {"temperature": 1.2}},
        {"inv_entropy": {"perturber": "reframe"}, "p_true": {}, "token_entropy": {}},
    ],
    ids=["paraphrase", "replications", "resample", "temperatures", "asides"],
)
async def test_a_recording_replays_to_the_same_decision(tmp_path, row, detectors):
    sure = Answer("True", top_logprobs=({"True": math.log(0.8), "False": math.log(0.2)},))
    paraphrases = PARAPHRASES if detectors["inv_entropy"]["perturber"] == "paraphrase" else ""
    aside = sure if "p_true" in detectors else paraphrases
    model = ScriptedModel(Answer("Lima", top_logprobs=LOGPROBS), REPLIES, aside=aside)
    live = await live_then_replayed(tmp_path, row, policy(detectors=detectors), model)
    assert "error" not in live
    assert live["calls"] == len(model.requests)


async def test_failures_and_retries_replay_too(tmp_path):
    busy = ModelError("busy", retryable=True, retry_after=0)
    model = ScriptedModel("Lima", [busy, "Lima", ModelError("no"), "Cusco", ""])
    live = await live_then_replayed(tmp_path, {"question": QUESTION}, policy(), model)
    assert (live["calls"], live["probes_used"]) == (6, 2)


async def test_a_trace_is_kept(tmp_path):
    random = np.random.default_rng(0)
    shapes = {"features": (1, 4), "frame_weight": (1, 2, 4), "frame_bias": (1, 2), "entropy": (1,)}
    shapes |= {"probability": (1,), "released_weights": (1, 2), "input_features": (0, 0)}
    trace = Trace(("Lima",), **{k: random.random(s, np.float32) for k, s in shapes.items()})

    class Local(ScriptedModel):
        async def read(self, request, text): ...

    model = Local(Answer("Lima", trace=trace))
    live = await live_then_replayed(
        tmp_path, {"question": QUESTION}, {"detectors": {"euq": {}}}, model
    )
    assert 0 < live["signals"]["conflict"] < 1


def recording(*variants):
    return {"question": QUESTION, "response": "Lima", "variants": variants}


RESAMPLES = {"prompt": QUESTION, "responses": ["Lima"] * 4}
REWORDED = [{"prompt": f"Name {n} capital of Peru.", "responses": ["Cusco"]} for n in "ab"]


async def decide(row, **probing):
    [result] = await results([row], policy({"probes": 2, **probing}))
    return result.record.decision


@pytest.mark.parametrize(
    ("perturber", "disagreement", "calls"),
    [("paraphrase", 1, 4), ("reframe", 1, 3), ("resample", 0, 3)],
)
async def test_variants_of_no_kind_serve_any_perturber(perturber, disagreement, calls):
    decision = await decide(recording(RESAMPLES, *REWORDED), perturber=perturber)
    assert (decision.signals["disagreement"], decision.calls) == (disagreement, calls)


async def test_resamples_stand_in_for_rewordings_and_say_so():
    decision = await decide(recording(RESAMPLES))
    assert decision.action == "allow" and "instability" not in decision.signals
    assert "resamples stand in for reframe" in decision.notes[0]


async def test_a_short_recording_says_so():
    decision = await decide(recording(*REWORDED), probes=9)
    assert decision.probes_used == 2 and "fewer than the policy's 9" in decision.notes[0]


@pytest.mark.parametrize(
    ("made_with", "cause"),
    [({"kind": "gaap"}, "no reframe probes, only gaap"), ({"temperature": 1}, "temperature 0.7")],
)
async def test_probes_made_another_way_are_not_passed_off(made_with, cause):
    decision = await decide(recording(*(variant | made_with for variant in REWORDED)))
    assert not decision.checked and cause in decision.error


async def test_a_recorded_row_asks_no_model_even_if_there_is_one():
    numbers = count()
    rows = Rows([recording(*REWORDED), {"question": QUESTION}])
    pipeline = pipeline_for(Policy.load(policy()), rows, lambda messages: str(next(numbers)))
    await score(pipeline, next(iter(rows)))
    assert next(numbers) == 0


async def test_each_aside_of_one_kind_gets_its_own_recorded_answer():
    asked = {"Is there a sink?": "no", "Is there a cat?": "yes"}
    variants = [{"prompt": q, "responses": [a], "kind": "look"} for q, a in asked.items()]
    [row] = Rows([{"question": "What is here?", "response": "A cat.", "variants": variants}])
    assert (await Recorded(row).aside("look", Request.of("Is there a cat?"))).text == "yes"
    with pytest.raises(ModelError, match="not in the recording"):
        await Recorded(row).aside("look", Request.of("Is there a dog?"))
