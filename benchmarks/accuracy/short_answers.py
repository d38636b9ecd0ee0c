"""How well `risk` finds wrong answers in recorded traffic, and how much a certificate releases.

    python -m benchmarks short-answers DATA [--similarity entailment]

Rows are scored, fitted, stopped and certified by the code behind `guardrail calibrate`. Every risk
comes from a fit to other rows, and that fit chooses its penalty by cross-validation of its own. The
checker is `words`.
"""

import argparse
import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.model_selection import StratifiedKFold

from benchmarks.scoring import source_of
from guardrail.calibration import Calibration, NotCertified
from guardrail.calibration.certifying import forecast
from guardrail.calibration.fitting import waves_of
from guardrail.calibration.learning import Goal, conclude, split
from guardrail.calibration.samples import from_rows, observe
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.metrics.ranking import Ranking, auroc, estimate
from guardrail.evaluation.runner import measuring
from guardrail.evaluation.simulation import Observation, simulate
from guardrail.pipeline.pipeline import Pipeline
from guardrail.policy import Policy
from guardrail.policy.validity import ValidFor

REPEATS, FOLDS, SPLITS = 10, 5, 50
BASELINES = ("semantic_entropy", "degree_matrix", "luq", "kernel_entropy")


def policy_of(threshold: float | str = 0.5, **options) -> Policy:
    rule = {"when": {"risk": {"above": threshold}}, "action": "abstain"}
    detectors = {"inv_entropy": {"checker": "words", **options}}
    return Policy.load({"detectors": detectors, "calibration": "-", "rules": [rule]})


async def measured(path: Path, policy: Policy, waves=None) -> tuple[list, list[Observation]]:
    judge = Pipeline(measuring(policy).replace(deadline_seconds=3600))
    samples = await from_rows(judge, Rows(path), None, 1, lambda done, total: None)
    waves = waves_of(policy) if waves is None else waves
    return samples, [await observe(judge, sample, waves) for sample in samples]


def fitted(policy: Policy, fitting, testing=(), goal: Goal | None = None) -> Calibration:
    blank = Calibration(version=1, valid_for=ValidFor.of(policy))
    return conclude(policy, blank, fitting, testing, goal or Goal())


def out_of_fold(policy: Policy, rows: list[Observation]) -> tuple[np.ndarray, float]:
    """Each row's risk in each repeat, and the mean number of probes."""
    risks, probes = np.zeros((2, REPEATS, len(rows)))
    for repeat in range(REPEATS):
        folds = StratifiedKFold(FOLDS, shuffle=True, random_state=repeat)
        for train, test in folds.split(rows, [row.correct for row in rows]):
            calibration = fitted(policy, [rows[i] for i in train])
            for i in test:
                outcome = simulate(policy, calibration, rows[i])
                risks[repeat, i] = 1 if outcome.risk is None else outcome.risk
                probes[repeat, i] = outcome.reading.probes
    return risks, probes.mean()


def alone(rows: list[Observation], signal: str) -> tuple[np.ndarray, float]:
    values = [[(row.signals or {}).get(signal, np.inf) for row in rows]]
    return np.array(values), np.mean([row.readings[None].probes for row in rows])


def without(rows: list[Observation], *names: str) -> list[Observation]:
    def dropped(reading):
        kept = reading.signals and {k: v for k, v in reading.signals.items() if k not in names}
        return replace(reading, signals=kept)

    return [replace(r, readings={w: dropped(v) for w, v in r.readings.items()}) for r in rows]


def area(scores: np.ndarray, wrong: np.ndarray) -> Callable:
    """AUROC averaged over the repeats, as a statistic to resample."""
    rankings = [Ranking(values, wrong) for values in scores]
    return lambda weights: np.mean([auroc(r.tally(weights)) for r in rankings], axis=0)[:, None]


def table(title: str, samples, scores: dict[str, tuple], groups=()) -> None:
    """The first score is compared with each of the others, on the same resamples of the rows."""
    wrong = np.array([not sample.row.correct for sample in samples], dtype=float)
    labels = {"all rows": wrong} | {
        f"`{group}`": np.where([s.row.group == group for s in samples], wrong, np.nan)
        for group in groups
    }
    heads = [head for name in labels for head in (f"AUROC, {name}", "First row's gain")]
    held_out = np.where([source_of(sample.row) % 2 for sample in samples], wrong, np.nan)
    heads.append("AUROC, held out")
    print(f"\n{title}\n\n| Score | Probes | {' | '.join(heads)} |\n|{'---|' * (len(heads) + 2)}")
    first = next(iter(scores.values()))[0]
    for name, (values, probes) in scores.items():
        cells = []
        for label in labels.values():
            ours, theirs = area(first, label), area(values, label)
            own, gain = estimate(
                lambda w, a=ours, b=theirs: np.hstack([b(w), a(w) - b(w)]), np.arange(len(wrong))
            )
            cells += [f"{own:.3f}", "" if values is first else f"{gain:+.3f}"]
        cells.append(f"{area(values, held_out)(np.ones((1, len(wrong)))).item():.3f}")
        print(f"| {name} | {probes:.1f} | {' | '.join(cells)} |", flush=True)


def certificates(samples, rows: list[Observation], max_error: float) -> None:
    """Calibrate on the whole file; then on four fifths, to report on rows that it never saw."""
    policy = policy_of("certified", probes=9)
    observed = {sample.row.id: row for sample, row in zip(samples, rows, strict=True)}
    ways = {"all 250; reported on the certifying rows": 0, "200; reported on the other 50": 50}
    for name, spared in ways.items():
        found = []
        for seed in range(SPLITS):
            order = np.random.default_rng(seed).permutation(len(samples))
            goal = Goal(max_error, seed=seed)
            parts = split([samples[i] for i in order[spared:]], goal)
            fitting, testing = ([observed[sample.row.id] for sample in part] for part in parts)
            try:
                calibration = fitted(policy, fitting, testing, goal)
            except NotCertified:
                continue
            found.append(
                forecast(policy, calibration, [rows[i] for i in order[:spared]] or testing)
            )
        coverage = [f.coverage for f in found] + [0] * (SPLITS - len(found))
        low, median, high = np.percentile(coverage, (25, 50, 75))
        error = np.average([f.error or 0 for f in found], weights=[f.coverage for f in found])
        print(
            f"| {max_error} | {name} | {len(found)} of {SPLITS} | {median:.3f} ({low:.2f} to "
            f"{high:.2f}) | {error:.2f} | {np.mean([f.probes for f in found]):.1f} |",
            flush=True,
        )


async def paraphrased(folder: Path) -> None:
    path, policy = folder / "gpt35_paraphrased.jsonl", policy_of(probes=9)
    samples, rows = await measured(path, policy)
    _, three = await measured(path, policy_of(probes=3), waves=())
    scores = {
        "`risk`, stopping early": out_of_fold(policy, rows),
        "`risk`, always 9 probes": out_of_fold(policy.replace(early_stopping=False), rows),
        "`risk`, always 3 probes": out_of_fold(policy_of(probes=3), three),
        "`risk` without `evasive`": out_of_fold(policy, without(rows, "evasive")),
        "`risk` without `worst_part`": out_of_fold(policy, without(rows, "worst_part")),
        "`risk` without both, always 3 probes": out_of_fold(
            policy_of(probes=3), without(three, "evasive", "worst_part")
        ),
        "`disagreement`, 3 probes": alone(three, "disagreement"),
        **{
            f"`{name}`": alone(rows, name)
            for name in ("disagreement", "instability", "inv_entropy")
        },
    }
    table(path.stem, samples, scores, groups=["answered"])
    print("\n| Target | Rows | Certified | Coverage: median (quartiles) | Error | Probes |")
    print("|---" * 6 + "|")
    certificates(samples, rows, 0.3)

    calibration = fitted(policy, rows)
    path = folder / "gpt35_confidently_wrong.jsonl"
    samples, rows = await measured(path, policy)
    outcomes = [simulate(policy, calibration, row) for row in rows]
    risks = np.array([[1 if outcome.risk is None else outcome.risk for outcome in outcomes]])
    scores = {
        "`risk`, fitted to the other file": (risks, np.mean([o.reading.probes for o in outcomes])),
        **{f"`{name}`": alone(rows, name) for name in ("disagreement", "inv_entropy")},
    }
    table(path.stem, samples, scores)


async def sampled(folder: Path, similarity: str) -> None:
    path, probing = folder / "llama13b_sampled.jsonl", {"perturber": "resample", "probes": 19}
    policy = policy_of(**probing)
    samples, rows = await measured(path, policy)
    detectors = {name: {**probing, "similarity": similarity} for name in BASELINES}
    detectors["lexical_similarity"] = probing
    _, others = await measured(path, Policy.load({"detectors": detectors}), waves=())
    scores = {
        "`risk`, all probes": out_of_fold(policy.replace(early_stopping=False), rows),
        "`risk`, stopping early": out_of_fold(policy, rows),
        **{f"`{name}`": alone(others, name) for name in detectors},
    }
    table(f"{path.stem}, baselines by {similarity}", samples, scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds recorded/")
    parser.add_argument("--similarity", default="added_words", help="the one for the baselines")
    arguments = parser.parse_args()
    asyncio.run(paraphrased(arguments.data / "recorded"))
    asyncio.run(sampled(arguments.data / "recorded", arguments.similarity))
