"""visual_grounding and the preset local-describe, on descriptions of photos.

    python -m benchmarks local-describe DATA CACHE [--model NAME]

CACHE keeps the model's answers. This then makes the calibration that the preset ships with:

    guardrail calibrate CACHE/SmolVLM-256M-Instruct.jsonl --policy policies/local-describe.yaml \\
        --out policies/local-describe.calibration.json

An object is absent if COCO's annotations lack it: the measure CHAIR (Rohrbach et al., 2018).
"""

from __future__ import annotations

import argparse
import asyncio
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from benchmarks.accuracy.local_study import compared, folds, held_out, save, units_of, with_model
from benchmarks.scoring import head, line
from guardrail import Decision, Model, Policy
from guardrail.detectors.visual_grounding import claims_of
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.recording import recorded
from guardrail.evaluation.datasets.rows import Row
from guardrail.evaluation.metrics.ranking import estimate
from guardrail.evaluation.runner import score
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import Record
from guardrail.text.reading import read

BATCH = 8
OF_TOKENS = ("token_entropy", "conflict", "ignorance")
THRESHOLDS = (0.9, 0.94, 0.95, 0.96, 0.97, 0.98, 0.99)
LEAST_KEPT = 0.85
WITNESSES = {
    "the model's second look": {"witness": None},
    "the witness": {"second_look": False},
    "both": {},
}
SHARES = ("Absent mentions cut", "Right text kept", "Of right descriptions", "Served")


@dataclass(frozen=True)
class Mention:
    start: int
    end: int
    kind: str
    is_absent: bool


class Labeller:
    """CHAIR's words give the labels, and nothing else."""

    def __init__(self, photos: Path) -> None:
        self._kinds = json.loads((photos / "object_words.json").read_bytes())
        words = "|".join(map(re.escape, sorted(self._kinds, key=len, reverse=True)))
        self._word = re.compile(rf"\b({words})(?:e?s)?\b", re.IGNORECASE)
        lines = (photos / "descriptions.jsonl").read_text(encoding="utf-8").splitlines()
        self._objects = {row["id"]: row["objects"] for row in map(json.loads, lines)}

    def mentions(self, row: Row) -> Iterator[Mention]:
        for found in self._word.finditer(row.response):
            kind = self._kinds[found[1].lower()]
            yield Mention(*found.span(), kind, kind not in self._objects[row.id])

    def labelled(self, row: Row) -> Row:
        spans = tuple((m.start, m.end) for m in self.mentions(row) if m.is_absent)
        return row.model_copy(update={"spans": spans, "correct": not spans})


def described(rows: Sequence[Row], policy: Policy, model: Model, cache: Path) -> Iterator[Row]:
    """Each row with its draft and the model's replies to the detector, a batch to a file."""
    asking = [{"when": {"unseen": {"above": 0.5}}, "action": "warn"}]
    judge = Pipeline(policy.replace(rules=asking, calibration=None, deadline_seconds=3600), model)

    async def ask(batch: Sequence[Row]) -> list[Row]:
        records = await asyncio.gather(*(judge.run(r.request(policy.limits)) for r in batch))
        return list(map(recorded, batch, records))

    for start in range(0, len(rows), BATCH):
        if not (file := cache / f"{start:03d}.jsonl").exists():
            save(asyncio.run(ask(rows[start : start + BATCH])), file)
        yield from map(Row.model_validate_json, file.read_text(encoding="utf-8").splitlines())


def replayed(rows: Sequence[Row], options: Mapping[str, object], threshold: float) -> list[Record]:
    """The records under the rule on `unseen` alone, with these changes to the preset's options."""
    own = Policy.load("local-describe").document()["detectors"]["visual_grounding"]
    rules = [{"when": {"unseen": {"above": threshold}}, "action": "trim"}]
    policy = {"detectors": {"visual_grounding": {**own, **options}}, "rules": rules}
    pipeline = Pipeline(Policy.load(policy))

    async def every() -> list[Record]:
        return [await score(pipeline, row) for row in rows]

    return asyncio.run(every())


def doubt_of(row: Row, record: Record, mention: Mention) -> float:
    """The detector's doubt about an object, which is none if it did not ask about it."""
    word = row.response[mention.start : mention.end].lower().split()[-1]
    quotes = {part.start: part.quotes for part in record.parts}
    chances = (
        float(re.findall(r"([\d.]+)%", quote.text)[-1]) / 100
        for part, claims in claims_of(read(row.response, row.question)).items()
        if part.start <= mention.start < part.end
        for claim, quote in zip(claims, quotes[part.start], strict=True)
        if word in claim.thing
    )
    return 1 - min(chances, default=1)


def token_at(row: Row, record: Record, mention: Mention) -> Mapping[str, float]:
    start = "".join(token.text for token in record.tokens).index(row.response) + mention.start
    ends = accumulate(len(token.text) for token in record.tokens)
    return next(t.scores for t, end in zip(record.tokens, ends, strict=True) if end > start)


def report_objects(rows: Sequence[Row], records: Sequence[Record], labeller: Labeller) -> None:
    """Score the first mention of each kind of object in each description."""
    firsts = [
        (number, mention)
        for number, row in enumerate(rows)
        for mention in {m.kind: m for m in reversed(list(labeller.mentions(row)))}.values()
    ]
    tokens = [token_at(rows[n], records[n], mention) for n, mention in firsts]
    scores = {f"`{name}` at the word": np.array([t[name] for t in tokens]) for name in OF_TOKENS}
    for name, options in WITNESSES.items():
        own = replayed(rows, options, THRESHOLDS[-1])
        scores[name] = np.array([doubt_of(rows[n], own[n], mention) for n, mention in firsts])
    absent, units = np.array([m.is_absent for _, m in firsts]), np.array([n for n, _ in firsts])
    head(f"{len(absent)} objects, {absent.sum()} absent", "AUROC", "Gain over `token_entropy`")
    for name, values in scores.items():
        line(name, *compared(values, scores["`token_entropy` at the word"], absent, units))


def counts(row: Row, decision: Decision) -> list[tuple[int, int]]:
    """The numerator and the denominator of each of `SHARES`, for one description.

    Right text is the characters of the parts that name no absent object. A description that is
    withheld loses all its parts.
    """
    parts = {(part.start, part.end) for part in read(row.response, row.question).parts}
    left = parts - set(decision.removed) if decision.released else set()
    wrong = [(a, b) for start, _ in row.spans for a, b in parts if a <= start < b]
    right = parts.difference(wrong)
    kept, written = (sum(end - start for start, end in each) for each in (right & left, right))
    cut = sum(part not in left for part in wrong)
    whole = (0, 0) if wrong else (kept, written)
    return [(cut, len(wrong)), (kept, written), whole, (decision.released, 1)]


def tally(rows: Sequence[Row], records: Sequence[Record]) -> np.ndarray:
    return np.array([counts(row, each.decision) for row, each in zip(rows, records, strict=True)])


def shares(counted: np.ndarray) -> list[str]:
    def statistic(weights: np.ndarray) -> np.ndarray:
        return (weights @ counted[..., 0]) / (weights @ counted[..., 1])

    return [f"{each:.1%}" for each in estimate(statistic, np.arange(len(counted)))]


def swept(rows: Sequence[Row], options: Mapping[str, object]) -> Iterator[np.ndarray]:
    """The counts at each threshold. What is allowed at one is allowed at all that are higher."""
    records: dict[int, Record] = {}
    doubted = range(len(rows))
    for threshold in THRESHOLDS:
        again = replayed([rows[i] for i in doubted], options, threshold)
        records.update(zip(doubted, again, strict=True))
        doubted = [i for i in doubted if records[i].decision.action != "allow"]
        yield tally(rows, list(records.values()))


def report_cuts(rows: Sequence[Row], records: Sequence[Record]) -> None:
    """Each fold gets the lowest threshold that keeps enough of the other folds' right text."""
    head("Asked", "Threshold", *SHARES)
    for name, options in WITNESSES.items():
        by_threshold = np.array(list(swept(rows, options)))
        crossed, chosen = np.zeros_like(by_threshold[0]), set()
        for train, test in folds(units_of(rows)):
            kept, written = by_threshold[:, train, 1].sum(1).T
            best = min(np.flatnonzero(kept >= LEAST_KEPT * written), default=-1)
            crossed[test] = by_threshold[best, test]
            chosen.add(THRESHOLDS[best])
        line(name, f"cross-validated: {sorted(chosen)}", *shares(crossed))
        for threshold, counted in zip(THRESHOLDS, by_threshold, strict=True):
            line(name, threshold, *shares(counted))
    line("the preset, with all its rules", "its own", *shares(tally(rows, records)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--model")
    args = parser.parse_args()
    policy = with_model("local-describe", args.model)
    cache, labeller = args.cache / Path(policy.model.name).name, Labeller(args.data / "photos")
    asked = list(Rows(args.data / "photos/descriptions.jsonl"))
    rows = list(map(labeller.labelled, described(asked, policy, policy.model.build(), cache)))
    save(rows, cache.parent / f"{cache.name}.jsonl")
    records = held_out(rows, policy)
    untraced = (row.recording.model_copy(update={"trace": None}) for row in rows)  # for speed
    rows = [row.model_copy(update={"recording": r}) for row, r in zip(rows, untraced, strict=True)]
    report_objects(rows, records, labeller)
    report_cuts(rows, records)
