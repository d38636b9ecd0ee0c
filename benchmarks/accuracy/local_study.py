"""Record a local model's drafts once, and measure a preset on rows that it was not fitted to."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from guardrail import Decision, Policy
from guardrail.calibration import calibrate
from guardrail.calibration.fitting import fit_risk
from guardrail.detectors.euq import EUQ, Pooling
from guardrail.evaluation.datasets.rows import CallDetails, Row
from guardrail.evaluation.grading import grade
from guardrail.evaluation.metrics.ranking import Ranking, auroc, estimate
from guardrail.evaluation.runner import score
from guardrail.pipeline.pipeline import Pipeline
from guardrail.policy.settings import Limits
from guardrail.values.model import Model

FOLDS = 5
PUBLISHED = ("conflict", "ignorance")


def record(model: Model | None, rows: Sequence[Row], file: Path) -> list[Row]:
    """The rows with their drafts and labels: from `file`, or from one batch that is saved there."""
    if not file.exists():
        save(asyncio.run(_answered(model, rows)), file)
    recorded = map(Row.model_validate_json, file.read_text(encoding="utf-8").splitlines())
    return [row.model_copy(update={"correct": grade(row, row.response or "")}) for row in recorded]


def save(rows: Sequence[Row], file: Path) -> None:
    """Write rows that `guardrail eval` and `guardrail calibrate` read with no model."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(".partial")
    partial.write_text("".join(json.dumps(row.document()) + "\n" for row in rows), encoding="utf-8")
    partial.replace(file)


async def _answered(model: Model, rows: Sequence[Row]) -> list[Row]:
    drafts = await asyncio.gather(*(model.generate(row.request(Limits())) for row in rows))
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


def area(values: np.ndarray, positive: np.ndarray) -> float:
    ranking = Ranking(values, positive.astype(float))
    return float(auroc(ranking.tally(np.ones((1, len(values)))))[0])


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


def table(heads: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)


class Study:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.drafts = [row.recording.answer(row.response) for row in rows]
        self.wrong = np.array([not row.correct for row in rows])
        self.units = np.array([row.image or row.question for row in rows])
        self._all = np.arange(len(rows))
        self._states: dict[bytes, dict] = {}

    def report(self, preset: str) -> None:
        decisions = self.decisions(Policy.load(preset))
        published = EUQ(pooling="mean", discounting=False)
        as_published, ours = (self._crossed(each, self._all) for each in (published, EUQ()))
        nested, chosen = self._nested()
        scores: dict[str, np.ndarray] = {}
        for name in ("token_entropy", "released_conflict", "released_ignorance"):
            scores[f"`{name}`"] = ours[:, EUQ.declaration.signals.index(name)]
        for name in PUBLISHED:
            scores[f"contender {name}, as published"] = as_published[
                :, EUQ.declaration.signals.index(name)
            ]
        scores["a logistic fit of those two"] = self._risks(published, self._all, PUBLISHED)
        for name in ("conflict", "ignorance", "habit", "surprise"):
            scores[f"`{name}`"] = ours[:, EUQ.declaration.signals.index(name)]
        for pooling in get_args(Pooling):
            scores[f"fit of all, `pooling: {pooling}`"] = self._risks(
                EUQ(pooling=pooling), self._all
            )
        scores[f"fit of all, pooling chosen in each fold ({', '.join(chosen)})"] = nested
        scores["`risk` of the preset"] = np.array([d.signals["risk"] for d in decisions])
        print(f"\n{len(self.rows)} answers, {self.wrong.mean():.0%} of them wrong.")
        self._compare(scores)
        self._firing(decisions)

    def decisions(self, policy: Policy) -> list[Decision]:
        """Each row's decision, under a calibration that `calibrate` made from the other folds."""
        found: dict[int, Decision] = {}
        for train, test in folds(self.units):
            calibration = calibrate([self.rows[i].document() for i in train], policy)
            judge = Pipeline(policy, calibration=calibration)
            found |= {i: asyncio.run(score(judge, self.rows[i])).decision for i in test}
        return [found[i] for i in self._all]

    def _compare(self, scores: Mapping[str, np.ndarray]) -> None:
        base = scores["`token_entropy`"]
        lines = [[name, *compared(v, base, self.wrong, self.units)] for name, v in scores.items()]
        table(["Score", "AUROC", "Gain over `token_entropy`"], lines)
        pair = (scores[f"fit of all, `pooling: {each}`"] for each in (EUQ().pooling, "mean"))
        _, gain = compared(*pair, self.wrong, self.units)
        print(f"\nThe default pooling's gain over the mean: {gain}")

    def _firing(self, decisions: Sequence[Decision]) -> None:
        outcomes = np.array([f"{d.rule or 'none'} | `{d.action}`" for d in decisions])
        lines = [
            [outcome, f"{(met := outcomes == outcome).mean():.1%}", f"{self.wrong[met].mean():.0%}"]
            for outcome in np.unique(outcomes)
        ]
        table(["Rule", "Action", "Share of answers", "Wrong among them"], lines)

    def _nested(self) -> tuple[np.ndarray, list[str]]:
        """Each fold's risks, by the pooling that did best in a cross-validation of the others."""
        risks, chosen = np.zeros(len(self.rows)), []
        for train, test in folds(self.units):
            merit = {
                pooling: area(self._risks(EUQ(pooling=pooling), train), self.wrong[train])
                for pooling in get_args(Pooling)
            }
            chosen.append(max(merit, key=merit.__getitem__))
            risks[test] = self._risks(EUQ(pooling=chosen[-1]), self._all)[test]
        return risks, list(dict.fromkeys(chosen))

    def _risks(
        self, euq: EUQ, among: np.ndarray, names: Sequence[str] = EUQ.declaration.signals
    ) -> np.ndarray:
        """Held-out log-odds. Only the unlabelled baseline is cross-fitted once for all folds."""
        signals = self._crossed(euq, among)[
            :, [EUQ.declaration.signals.index(name) for name in names]
        ]
        wrong, units, risks = self.wrong[among] * 1.0, self.units[among], np.zeros(len(among))
        for train, test in folds(units):
            [model] = fit_risk(names, signals[None, train], wrong[train], list(units[train]))
            risks[test] = [model.log_odds(dict(zip(names, s, strict=True))) for s in signals[test]]
        return risks

    def _crossed(self, euq: EUQ, among: np.ndarray) -> np.ndarray:
        """Each row's signals, under a baseline that was fitted to the other folds."""
        signals = np.zeros((len(among), len(EUQ.declaration.signals)))
        for train, test in folds(self.units[among]):
            if (key := among[train].tobytes()) not in self._states:
                self._states[key] = euq.fit([self.drafts[i] for i in among[train]])
            fitted = euq.fitted(self._states[key])
            found = (fitted.score(self.drafts[i].trace).signals for i in among[test])
            signals[test] = [[each[name] for name in EUQ.declaration.signals] for each in found]
        return signals
