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
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from benchmarks.accuracy.local_study import area, compared, folds, save, table
from guardrail import Policy
from guardrail.calibration import calibrate
from guardrail.detectors.self_report import weighed_verdict
from guardrail.detectors.visual_grounding import question_on, things
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.recording import recorded
from guardrail.evaluation.datasets.rows import Row
from guardrail.evaluation.runner import score
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import Record
from guardrail.text.reading import read
from guardrail.values.model import Model

BATCH = 8
OF_TOKENS = ("token_entropy", "conflict", "ignorance")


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


def held_out(rows: Sequence[Row], policy: Policy) -> list[Record]:
    """Each row's record, under a calibration that was made from the photos of the other folds."""
    found: dict[int, Record] = {}
    for train, test in folds(np.array([row.image for row in rows])):
        judge = Pipeline(policy, calibration=calibrate([rows[i].document() for i in train], policy))
        found |= {i: asyncio.run(score(judge, rows[i])) for i in test}
    return [found[i] for i in range(len(rows))]


def object_scores(row: Row, record: Record, mention: Mention) -> dict[str, float]:
    """An object that the detector did not ask about gets no doubt at all."""
    replies = {probe.prompt: probe.answer for probe in record.probes}
    word = row.response[mention.start : mention.end].lower().split()[-1]
    asked = (
        question_on(thing)
        for part in read(row.response, row.question).statements
        if part.start <= mention.start < part.end
        for thing in things(part.text)
        if word in thing
    )
    chances = [weighed_verdict(replies[question]) or 0 for question in asked if question in replies]
    lead = "".join(token.text for token in record.tokens).index(row.response)
    ends = accumulate(len(token.text) for token in record.tokens)
    first = next(
        t for t, end in zip(record.tokens, ends, strict=True) if end - lead > mention.start
    )
    return {
        **{f"`{name}` at the word": first.scores[name] for name in OF_TOKENS},
        "how late in the text it comes": mention.start,
        "`visual_grounding`": 1 - min(chances, default=1),
    }


def report_objects(rows: Sequence[Row], records: Sequence[Record], labeller: Labeller) -> None:
    firsts = [
        (number, mention)
        for number, row in enumerate(rows)
        for mention in {m.kind: m for m in reversed(list(labeller.mentions(row)))}.values()
    ]
    scored = [object_scores(rows[n], records[n], mention) for n, mention in firsts]
    columns = {name: np.array([each[name] for each in scored]) for name in scored[0]}
    absent, units = np.array([m.is_absent for _, m in firsts]), np.array([n for n, _ in firsts])
    other = np.array([not _is_dev(rows[n]) for n in units])
    base, missed = columns["`token_entropy` at the word"], (columns["`visual_grounding`"] == 0)
    print(f"\n{len(absent)} objects named, {absent.sum()} absent, {missed.sum()} not asked about.")
    lines = [
        [name, *compared(values, base, absent, units), f"{area(values[other], absent[other]):.3f}"]
        for name, values in columns.items()
    ]
    table(["Score", "AUROC", "Gain over `token_entropy`", "AUROC, other half"], lines)


def report_descriptions(rows: Sequence[Row], records: Sequence[Record]) -> None:
    wrong = np.array([not row.correct for row in rows])
    signals = ("unseen", "things_named", "answer_length", "conflict")
    areas = [area(np.array([r.decision.signals[s] for r in records]), wrong) for s in signals]
    table(["Whole descriptions", *signals], [["AUROC", *(f"{each:.3f}" for each in areas)]])
    pairs = list(zip(rows, records, strict=True))
    halves = {
        "all": pairs,
        "dev half": [pair for pair in pairs if _is_dev(pair[0])],
        "other half": [pair for pair in pairs if not _is_dev(pair[0])],
    }
    heads = ["Photos", "Wrong, unguarded", "Wrong among those served", "Right text kept", "Served"]
    table(heads, [[f"{name}: {len(own)}", *_outcome(own)] for name, own in halves.items()])
    rules = [f"{record.decision.rule} | {record.decision.action}" for record in records]
    table(["Rule", "Action", "Photos"], [[r, str(rules.count(r))] for r in sorted(set(rules))])


def _outcome(pairs: Sequence[tuple[Row, Record]]) -> list[str]:
    """Right text is the characters of the parts that name no absent object."""
    served = still_wrong = right = kept = 0
    for row, record in pairs:
        decision, starts = record.decision, [start for start, _ in row.spans]
        parts = [(part.start, part.end) for part in read(row.response, row.question).parts]
        good = {(a, b) for a, b in parts if not any(a <= start < b for start in starts)}
        left = set(parts) - set(decision.removed) if decision.released else set()
        served += decision.released
        still_wrong += bool(left - good)
        right += sum(end - start for start, end in good)
        kept += sum(end - start for start, end in good & left)
    unguarded = np.mean([not row.correct for row, _ in pairs])
    shares = unguarded, still_wrong / served, kept / right, served / len(pairs)
    return [f"{share:.1%}" for share in shares]


def _is_dev(row: Row) -> bool:
    """All choices were made on these photos."""
    return zlib.crc32(row.id.encode()) % 2 == 0


def main(model: Model | None = None) -> None:
    policy = Policy.load("local-describe")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--model", default=policy.model.name)
    args = parser.parse_args()
    policy = policy.replace(model=policy.document()["model"] | {"name": args.model})
    cache, labeller = args.cache / Path(args.model).name, Labeller(args.data / "photos")
    asked = list(Rows(args.data / "photos/descriptions.jsonl"))
    drafts = described(asked, policy, model or policy.model.build(), cache)
    rows = list(map(labeller.labelled, drafts))
    save(rows, cache.parent / f"{cache.name}.jsonl")
    records = held_out(rows, policy)
    report_objects(rows, records, labeller)
    report_descriptions(rows, records)
