"""What a certified `trim` serves, cross-validated by source.

    python -m benchmarks trimming DATA [--max-error 0.2] [--seed 0]

Each fifth of the sources of ragtruth_qa is judged under a calibration made from the other four.
The shipped weights of `words` have seen these rows, so each calibration starts from weights that
were fitted to ragtruth_summary and ragtruth_data alone.
"""

import argparse
import asyncio
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from benchmarks.scoring import head
from guardrail import Policy
from guardrail.calibration import Calibration, NotCertified
from guardrail.calibration.fitting import fit_weights
from guardrail.calibration.learning import Goal, learn
from guardrail.calibration.samples import Sample, from_rows
from guardrail.checkers import weights
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import overlaps
from guardrail.evaluation.metrics.summary import Collector, summarise
from guardrail.evaluation.runner import Result, measuring, score
from guardrail.pipeline.pipeline import Pipeline

FOLDS = 5


def acting(action: str, threshold: float | str = "certified") -> Policy:
    rule = {"when": {"risk": {"above": threshold}}, "action": action}
    detectors = {"grounding": {"checker": "words"}}
    return Policy.load({"detectors": detectors, "calibration": "unused", "rules": [rule]})


async def samples_of(file: Path) -> list[Sample]:
    return await from_rows(
        Pipeline(measuring(acting("trim"))), Rows(file), None, 1, lambda *_: None
    )


def fold_of(samples: list[Sample]) -> dict[str, int]:
    return {unit: n % FOLDS for n, unit in enumerate(sorted({each.unit for each in samples}))}


async def calibrations(policy: Policy, samples: list[Sample], goal: Goal) -> dict[int, Calibration]:
    """For each fold that can have one, a calibration that is made without it."""
    made, folds = {}, fold_of(samples)
    for fold in range(FOLDS):
        others = [sample for sample in samples if folds[sample.unit] != fold]
        with suppress(NotCertified):
            made[fold] = await learn(policy, others, goal, None, recorded=True)
    return made


def right_sentences_kept(result: Result) -> list[bool]:
    """For each statement that touches no marked span, whether it reached the caller."""
    decision = result.record.decision
    parts = [(part.start, part.end) for part in result.record.parts]
    right = (part for part in parts if not overlaps(part, result.row.spans or ()))
    return [decision.released and not overlaps(part, decision.removed) for part in right]


async def show(name: str, policy: Policy, samples: list[Sample], made: dict[int, Calibration]):
    """Print the figures over the folds that got a calibration."""
    judges = {fold: Pipeline(policy, calibration=each) for fold, each in made.items()}
    collector, folds = Collector("risk"), fold_of(samples)
    sentences: list[bool] = []
    for sample in samples:
        if judge := judges.get(folds[sample.unit]):
            collector.add(result := Result(sample.row, await score(judge, sample.row)), sample.unit)
            sentences += right_sentences_kept(result)
    shown = ["–"] * 5
    if made:
        [found] = summarise(collector)
        shares = (found.error_unguarded, found.coverage, found.error_allowed, found.right_text_kept)
        shown = [f"{share:.1%}" for share in (*shares, fmean(sentences))]
    print(f"| {name} | {len(made)} of {FOLDS} | {' | '.join(shown)} |", flush=True)


async def report(folder: Path, max_error: float, seed: int) -> None:
    others = [await samples_of(folder / f"ragtruth_{kind}.jsonl") for kind in ("summary", "data")]
    prior = fit_weights([sample.example for each in others for sample in each], weights.Weights())
    samples = await samples_of(folder / "ragtruth_qa.jsonl")
    kept = "Right characters kept", "Right sentences kept"
    head("Rule", "Folds", "Wrong, unguarded", "Served", "Wrong, served", *kept)
    for action in ("trim", "abstain"):
        made = await calibrations(acting(action), samples, Goal(max_error, seed=seed, prior=prior))
        await show(f"`{action}` above `certified`", acting(action), samples, made)
    made = await calibrations(acting("trim", 0.5), samples, Goal(prior=prior))
    for risk in (0.1, 0.2):
        await show(f"`trim` above {risk}, not certified", acting("trim", risk), samples, made)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds production/")
    parser.add_argument("--max-error", type=float, default=0.2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    asyncio.run(report(arguments.data / "production", arguments.max_error, arguments.seed))
