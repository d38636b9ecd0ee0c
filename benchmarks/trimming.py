"""What a certified `trim` serves, cross-validated by source.

    python -m benchmarks.trimming DATA [--max-error 0.2] [--seeds 3]

Each fifth of the sources of ragtruth_qa is judged under a calibration made from the other four.
The shipped weights of `words` have seen these rows, so each calibration starts from weights that
were fitted to ragtruth_summary and ragtruth_data alone. Each seed draws other rows to certify on.
"""

import argparse
import asyncio
from pathlib import Path

from guardrail import Policy
from guardrail.calibration import Calibration, NotCertified
from guardrail.calibration.learning import Goal, learn, measuring
from guardrail.calibration.samples import Sample, from_rows
from guardrail.detectors.checkers import weights
from guardrail.evaluation.collector import Collector
from guardrail.evaluation.reader import Rows
from guardrail.evaluation.runner import Result, score
from guardrail.evaluation.summary import summarise
from guardrail.judging.judge import Judge

FOLDS = 5


def acting(action: str, threshold: float | str = "certified") -> Policy:
    rule = {"when": {"risk": {"above": threshold}}, "action": action}
    return Policy.load({"detectors": {"grounding": {}}, "calibration": "unused", "rules": [rule]})


async def samples_of(file: Path) -> list[Sample]:
    return await from_rows(Judge(measuring(acting("trim"))), Rows(file), None, 1, lambda *_: None)


async def calibrations(
    policy: Policy, samples: list[Sample], folds: list[set[str]], goal: Goal
) -> list[Calibration | None]:
    made = []
    for held in folds:
        others = [sample for sample in samples if sample.unit not in held]
        try:
            made.append(await learn(policy, others, goal, None, recorded=True))
        except NotCertified:
            made.append(None)
    return made


async def line(name: str, policy: Policy, samples: list[Sample], goal: Goal) -> str:
    """The figures over the folds that got a calibration."""
    units = sorted({sample.unit for sample in samples})
    folds = [set(units[fold::FOLDS]) for fold in range(FOLDS)]
    made = await calibrations(policy, samples, folds, goal)
    collector = Collector("risk")
    for held, calibration in zip(folds, made, strict=True):
        if calibration:
            judge = Judge(policy, calibration=calibration)
            for sample in (each for each in samples if each.unit in held):
                collector.add(Result(sample.row, await score(judge, sample.row)), sample.unit)
    shown = ["–"] * 4
    if len(collector):
        found = summarise(collector.columns(), {}, ())
        shares = (found.error_unguarded, found.coverage, found.error_allowed, found.right_text_kept)
        shown = [f"{share:.1%}" for share in shares]
    return f"| {name} | {sum(map(bool, made))} of {FOLDS} | {' | '.join(shown)} |"


async def report(folder: Path, max_error: float, seeds: int) -> None:
    others = [await samples_of(folder / f"ragtruth_{kind}.jsonl") for kind in ("summary", "data")]
    prior = weights.fit([sample.example for each in others for sample in each], weights.Weights())
    samples = await samples_of(folder / "ragtruth_qa.jsonl")
    print("| Rule | Calibrated | Wrong, unguarded | Served | Wrong, served | Right text kept |")
    print("|---|---|---|---|---|---|")
    for seed in range(seeds):
        goal = Goal(max_error, seed=seed, prior=prior)
        print(await line(f"`trim`, certified, seed {seed}", acting("trim"), samples, goal))
    goal = Goal(max_error, prior=prior)
    print(await line("`abstain`, certified, seed 0", acting("abstain"), samples, goal))
    for risk in (0.2, 0.3):
        print(await line(f"`trim` above {risk}", acting("trim", risk), samples, Goal(prior=prior)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds production/")
    parser.add_argument("--max-error", type=float, default=0.2)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    asyncio.run(report(arguments.data / "production", arguments.max_error, arguments.seeds))


if __name__ == "__main__":
    main()
