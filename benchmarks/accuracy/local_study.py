"""Record a local model's drafts once, and measure a preset on rows that it was not fitted to."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.scoring import head, line
from guardrail import Answer, Decision, Policy
from guardrail.calibration import calibrate
from guardrail.evaluation.datasets.rows import CallDetails, Row
from guardrail.evaluation.grading import grade
from guardrail.evaluation.metrics.ranking import Ranking, auroc, estimate
from guardrail.evaluation.runner import score
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import Record
from guardrail.policy.settings import Limits
from guardrail.values.model import Model

FOLDS = 5
SIGNALS = (
    *("token_entropy", "conflict", "ignorance", "habit", "surprise", "risk"),
    *("released_conflict", "released_ignorance", "answer_length"),
)


def record(model: Model, rows: Sequence[Row], file: Path) -> list[Row]:
    """The rows with their drafts and labels: from `file`, or from one batch that is saved there."""
    if not file.exists():
        save(asyncio.run(_answered(model, rows)), file)
    recorded = map(Row.model_validate_json, file.read_text(encoding="utf-8").splitlines())
    return [
        row.model_copy(update={"correct": grade(row, row.response)}) if row.correct is None else row
        for row in recorded
    ]


def save(rows: Sequence[Row], file: Path) -> None:
    """Write rows that `guardrail eval` and `guardrail calibrate` read with no model."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(".partial")
    partial.write_text("".join(json.dumps(row.document()) + "\n" for row in rows), encoding="utf-8")
    partial.replace(file)


async def _answered(model: Model, rows: Sequence[Row]) -> list[Row]:
    """A row that has a response keeps it, and gains the model's trace of it."""

    async def drafted(row: Row) -> Answer:
        request = row.request(Limits())
        if row.response:
            return await model.read(request, row.response)
        return await model.generate(request)

    drafts = await asyncio.gather(*map(drafted, rows))
    return [
        row.model_copy(
            update={"response": draft.text, "recording": CallDetails.of(draft), "model": model.name}
        )
        for row, draft in zip(rows, drafts, strict=True)
    ]


def folds(units: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Indices to fit to and to test on. The rows of one unit, such as a photo, stay together."""
    fold = np.unique(units, return_inverse=True)[1] % FOLDS
    for held in range(FOLDS):
        yield np.flatnonzero(fold != held), np.flatnonzero(fold == held)


def compared(
    values: np.ndarray, base: np.ndarray, positive: np.ndarray, units: np.ndarray
) -> tuple[str, str]:
    """AUROC, and its gain over `base` on the same resamples of the units."""
    ours, theirs = (Ranking(each, positive.astype(float)) for each in (values, base))

    def both(weights: np.ndarray) -> np.ndarray:
        own = auroc(ours.tally(weights))
        return np.column_stack([own, own - auroc(theirs.tally(weights))])

    own, gain = estimate(both, units)
    return f"{own:.3f}", "" if values is base else f"{gain:+.3f}"


def with_model(preset: str, name: str | None, dtype: str | None = None) -> Policy:
    """A preset for another model. Its calibration is made anew in each fold."""
    policy = Policy.load(preset)
    changes = {key: value for key, value in {"name": name, "dtype": dtype}.items() if value}
    return policy.replace(model=policy.document()["model"] | changes, deadline_seconds=3600)


def calibrated(policy: Policy, rows: Sequence[Row]) -> Pipeline:
    return Pipeline(policy, calibration=calibrate([row.document() for row in rows], policy))


def held_out(rows: Sequence[Row], policy: Policy) -> list[Record]:
    """Each row's record, under a calibration that was made from the other folds."""
    found: dict[int, Record] = {}
    for train, test in folds(units_of(rows)):
        pipeline = calibrated(policy, [rows[i] for i in train])
        found |= {i: asyncio.run(score(pipeline, rows[i])) for i in test}
    return [found[i] for i in range(len(rows))]


def units_of(rows: Sequence[Row]) -> np.ndarray:
    return np.array([row.image or row.question for row in rows])


def report(rows: Sequence[Row], decisions: Sequence[Decision]) -> None:
    """Print how well each signal finds the wrong answers, and what each rule caught."""
    wrong = np.array([not row.correct for row in rows])
    print(f"\n{len(rows)} answers, {wrong.mean():.0%} of them wrong.")
    names = [name for name in SIGNALS if name in decisions[0].signals]
    scores = {name: np.array([each.signals[name] for each in decisions]) for name in names}
    head("Signal", "AUROC", "Gain over `token_entropy`")
    for name, values in scores.items():
        line(f"`{name}`", *compared(values, scores["token_entropy"], wrong, units_of(rows)))
    outcomes = np.array([f"{each.rule or 'none'} | `{each.action}`" for each in decisions])
    head("Rule", "Action", "Share of answers", "Wrong among them")
    for outcome in np.unique(outcomes):
        line(outcome, f"{(met := outcomes == outcome).mean():.1%}", f"{wrong[met].mean():.0%}")
