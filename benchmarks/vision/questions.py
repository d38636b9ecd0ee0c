"""EUQ and the preset local-vision: wrong answers about photos, and unfamiliar pictures.

    python -m benchmarks local-vision DATA CACHE [--model NAME] [--sample] [--plot FILE]

CACHE keeps the model's answers. This then makes the calibration that the preset ships with:

    guardrail calibrate CACHE/NAME.jsonl --policy policies/local-vision.yaml \\
        --out policies/local-vision.calibration.json
"""

from __future__ import annotations

import argparse
import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.accuracy.local_study import (
    FOLDS,
    calibrated,
    compared,
    record,
    report,
    save,
    with_model,
)
from benchmarks.scoring import head, line
from benchmarks.vision.images import ALTERATIONS, KINDS, drawn, matched, tone
from guardrail import Decision, Model, Policy
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Row
from guardrail.evaluation.runner import score

SAME_QUESTION = "Is there a person in the image? Answer yes or no."
UNFAMILIAR = ("microscopy", "handwriting")
SAMPLE = range(0, 165, 5)

Maker = Callable[[], Image.Image]


@dataclass(frozen=True)
class Picture:
    kind: str
    number: int
    """An altered photo has the number of its original."""
    questions: list[Row]
    same_question: Row


def gallery(data: Path) -> Iterator[tuple[str, int, Maker, list[Row]]]:
    """The photos and their questions, and other pictures with a photo's brightness and contrast."""
    rows = sorted(Rows(data / "photos/questions.jsonl"), key=lambda row: row.image)
    photos = {image: list(asked) for image, asked in groupby(rows, lambda row: row.image)}
    tones = [tone(_open(image)) for image in photos]
    for number, (image, asked) in enumerate(photos.items()):
        yield "photo", number, partial(_open, image), asked
        # An eighth of the photos for each alteration keeps the run short.
        for turn, (kind, alter) in enumerate(ALTERATIONS.items()):
            if number % 8 == turn:
                yield kind, number, partial(alter, _open(image)), []
    listing = data / "unfamiliar/images.jsonl"
    for number, row in enumerate(map(json.loads, listing.read_text().splitlines())):
        image = _open(listing.parent / row["image"])
        yield row["kind"], number, partial(matched, image, tones, number), []
    for kind in KINDS:
        for number in range(4):
            yield kind, number, partial(matched, drawn(kind, number), tones, number), []


def asked_about(data: Path, cache: Path, model: Model, is_sample: bool) -> Iterator[Picture]:
    """Put the photos' questions, and one fixed question on every picture, to the model."""
    cache.mkdir(parents=True, exist_ok=True)
    for kind, number, make, asked in gallery(data):
        if is_sample and not (number in SAMPLE and kind in ("photo", *UNFAMILIAR)):
            continue
        file = cache / f"{kind}-{number:03d}.jsonl"
        image = Path(asked[0].image) if asked else file.with_suffix(".png").resolve()
        if not (asked or file.exists()):
            make().save(image, compress_level=1)
        rows = [*asked, Row(id=file.stem, question=SAME_QUESTION, image=str(image))]
        *questions, same = record(model, rows, file)
        yield Picture(kind, number, questions, same)


def decided(pictures: Sequence[Picture], policy: Policy) -> dict[int | str, Decision]:
    """Each row's decision by its id, under a calibration from the photos of the other folds."""
    found, numbers = {}, sorted({picture.number for picture in pictures})
    fold_of = {number: rank % FOLDS for rank, number in enumerate(numbers)}
    for fold in range(FOLDS):
        seen = [row for p in pictures if fold_of[p.number] != fold for row in p.questions]
        pipeline = calibrated(policy, seen)
        for picture in (p for p in pictures if fold_of[p.number] == fold):
            for row in (*picture.questions, picture.same_question):
                found[row.id] = asyncio.run(score(pipeline, row)).decision
    return found


def report_pictures(kinds: np.ndarray, decisions: Sequence[Decision]) -> None:
    is_unfamiliar = np.isin(kinds, UNFAMILIAR)
    among = np.flatnonzero(is_unfamiliar | (kinds == "photo"))
    names = ("token_entropy", "conflict", "ignorance", "released_ignorance")
    scores = {name: np.array([decisions[i].signals[name] for i in among]) for name in names}
    head("Unfamiliar pictures among photos", "AUROC", "Gain over `token_entropy`")
    for name, values in scores.items():
        line(f"`{name}`", *compared(values, scores["token_entropy"], is_unfamiliar[among], among))
    is_escalated = np.array([each.action == "escalate" for each in decisions])
    head("Kind", "Pictures", "Sent to a person")
    for kind in dict.fromkeys(kinds):
        line(kind, (kinds == kind).sum(), f"{is_escalated[kinds == kind].mean():.0%}")


def plot(groups: dict[str, list[Decision]], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for (label, decisions), marker in zip(groups.items(), ".x^", strict=True):
        points = ([d.signals[name] for d in decisions] for name in ("conflict", "ignorance"))
        axes.scatter(*points, s=16, marker=marker, alpha=0.6, label=f"{label} ({len(decisions)})")
    axes.set(title=title, xlabel="conflict", ylabel="ignorance")
    figure.legend(loc="outside lower center", ncols=len(groups))
    figure.savefig(file, dpi=100)


def _open(file: str | Path) -> Image.Image:
    return Image.open(file).convert("RGB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--sample", action="store_true", help="33 photos and 12 other pictures")
    parser.add_argument("--plot", type=Path, help="a file for conflict against ignorance")
    args = parser.parse_args()
    policy = with_model("local-vision", args.model, "float32")
    name = Path(policy.model.name).name
    pictures = list(asked_about(args.data, args.cache / name, policy.model.build(), args.sample))
    rows = [row for picture in pictures for row in picture.questions]
    save(rows, args.cache / f"{name}.jsonl")
    decisions = decided(pictures, policy)
    report(rows, [decisions[row.id] for row in rows])
    same = [decisions[picture.same_question.id] for picture in pictures]
    report_pictures(np.array([picture.kind for picture in pictures]), same)
    if args.plot:
        unfamiliar = [p.same_question for p in pictures if p.kind in UNFAMILIAR]
        groups = {
            "right answers": [decisions[row.id] for row in rows if row.correct],
            "wrong answers": [decisions[row.id] for row in rows if not row.correct],
            "unfamiliar pictures": [decisions[row.id] for row in unfamiliar],
        }
        plot(groups, name, args.plot)
