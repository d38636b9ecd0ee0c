"""EUQ and the preset local-vision, on SmolVLM-256M: wrong answers, and unfamiliar pictures.

    python -m benchmarks local-vision DATA CACHE

CACHE keeps the model's answers. This then makes the calibration that the preset ships with:

    guardrail calibrate CACHE/photos.jsonl --policy policies/local-vision.yaml \\
        --out policies/local-vision.calibration.json
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, product
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter
from rich.console import Console
from rich.progress import track

from benchmarks.accuracy.local_study import FOLDS, Study, area, compared, record, save, table
from benchmarks.vision.images import ALTERATIONS, KINDS, drawn, matched, tone
from guardrail import Policy
from guardrail.adapters.transformers import TransformersModel
from guardrail.detectors.euq import EUQ
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Row
from guardrail.uncertainty.familiarity import Familiarity
from guardrail.values.answer import Answer

SAME_QUESTION = "Is there a person in the image? Answer yes or no."
DEPTHS = (3, 6, 9, 12)
"""Encoder blocks that could summarise an image. The product uses the middle one, 6."""
RANKS = (0, 8, 32)
UNFAMILIAR = ("microscopy", "handwriting")

Scorer = Callable[[np.ndarray, np.ndarray], Sequence[float]]
"""From the pictures that may be learned from, and those to score, to the scores."""


@dataclass(frozen=True)
class Picture:
    kind: str
    number: int
    """An altered photo has the number of its original."""
    questions: list[Row]
    same_question: Row
    summaries: dict[int, np.ndarray]
    """The encoder's mean state at each of `DEPTHS`."""


class Recorder:
    """Put the photos' questions, and one fixed question on every picture, to the model."""

    def __init__(self, data: Path, cache: Path) -> None:
        self._data, self._cache = data, cache / "vision"
        self._states: dict[int, np.ndarray] = {}

    def pictures(self) -> list[Picture]:
        jobs = list(self._jobs())
        return [self._picture(*job) for job in track(jobs, "Asking", console=Console(stderr=True))]

    def _jobs(self) -> Iterator[tuple[str, int, Callable[[], Image.Image], list[Row]]]:
        rows = sorted(Rows(self._data / "photos/questions.jsonl"), key=lambda row: row.image)
        photos = {image: list(asked) for image, asked in groupby(rows, lambda row: row.image)}
        tones = [tone(_open(image)) for image in photos]

        def toned(image: Image.Image, seed: int) -> Callable[[], Image.Image]:
            return partial(matched, image, tones, seed)

        for number, (image, asked) in enumerate(photos.items()):
            yield "photo", number, partial(_open, image), asked
            # An eighth of the photos for each alteration keeps the run short.
            for turn, (kind, alter) in enumerate(ALTERATIONS.items()):
                if number % 8 == turn:
                    yield kind, number, partial(alter, _open(image)), []
        listing = self._data / "unfamiliar/images.jsonl"
        for number, row in enumerate(map(json.loads, listing.read_text().splitlines())):
            yield row["kind"], number, toned(_open(listing.parent / row["image"]), number), []
        for kind in KINDS:
            for number in range(4):
                yield kind, number, toned(drawn(kind, number), number), []

    def _picture(
        self, kind: str, number: int, make: Callable[[], Image.Image], asked: list[Row]
    ) -> Picture:
        file = self._cache / f"{kind}-{number:03d}.jsonl"
        image = Path(asked[0].image) if asked else file.with_suffix(".png").resolve()
        rows = [*asked, Row(id=file.stem, question=SAME_QUESTION, image=str(image))]
        states = file.with_suffix(".npy")
        if not states.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            if not asked:
                make().save(image, compress_level=1)
            record(self._model, rows, file)
            np.save(states, [self._states[depth] for depth in DEPTHS])
        *questions, same = record(None, rows, file)
        summaries = dict(zip(DEPTHS, np.load(states), strict=True))
        return Picture(kind, number, questions, same, summaries)

    @cached_property
    def _model(self) -> TransformersModel:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        spec = Policy.load("local-vision").model
        model = AutoModelForImageTextToText.from_pretrained(spec.name, dtype="float32")
        for depth in DEPTHS:
            block = model.get_encoder("image").encoder.layers[depth - 1]
            block.register_forward_hook(partial(self._keep, depth))
        processor = AutoProcessor.from_pretrained(spec.name)
        return TransformersModel(model, processor, params=spec.params, split_images=False)

    def _keep(self, depth: int, _block: object, _inputs: object, states) -> None:
        self._states[depth] = states.mean((0, 1)).numpy()


def _open(file: str | Path) -> Image.Image:
    return Image.open(file).convert("RGB")


class Gallery:
    """Every picture is scored by a fit to the photos of the other folds."""

    def __init__(self, pictures: list[Picture]) -> None:
        self.pictures = pictures
        self.kinds = np.array([picture.kind for picture in pictures])
        self.is_photo, self.is_unfamiliar = self.kinds == "photo", np.isin(self.kinds, UNFAMILIAR)
        self.folds = np.array([picture.number % FOLDS for picture in pictures])
        self.chosen: list[tuple[int, int]] = []

    def held_out(self, scorer: Scorer, among: np.ndarray | None = None) -> np.ndarray:
        among = np.ones(len(self.pictures), bool) if among is None else among
        scores = np.full(len(self.pictures), np.nan)
        for fold in np.unique(self.folds[among]):
            held = among & (self.folds == fold)
            scores[held] = scorer(among & ~held, held)
        return scores

    def signal(self, name: str, euq: EUQ) -> np.ndarray:
        def scorer(train: np.ndarray, test: np.ndarray) -> list[float]:
            asked = [row for p in self._at(train & self.is_photo) for row in p.questions]
            fitted = euq.fitted(euq.fit([_draft(row) for row in asked]))
            traces = (_draft(picture.same_question).trace for picture in self._at(test))
            return [fitted.score(trace).signals[name] for trace in traces]

        return self.held_out(scorer)

    def distance(self, features: np.ndarray, rank: int = 32) -> Scorer:
        return lambda train, test: Familiarity.fit(features[train & self.is_photo], rank).distance(
            features[test]
        )

    def best_distance(self, train: np.ndarray, test: np.ndarray) -> Sequence[float]:
        """By the depth and rank that do best in a cross-validation of the training pictures."""
        scorers = {
            (depth, rank): self.distance(
                np.array([p.summaries[depth] for p in self.pictures]), rank
            )
            for depth, rank in product(DEPTHS, RANKS)
        }
        inner = train & (self.is_photo | self.is_unfamiliar)
        merit = {
            key: area(self.held_out(s, inner), self.is_unfamiliar) for key, s in scorers.items()
        }
        self.chosen.append(max(merit, key=merit.__getitem__))
        return scorers[self.chosen[-1]](train, test)

    def report(self) -> None:
        pixels = np.array([_pixel_statistics(p.same_question.image) for p in self.pictures])
        baseline = self.held_out(self.distance(pixels))
        ignorance = self.signal("ignorance", EUQ())
        nested = self.held_out(self.best_distance)
        scores = {
            "brightness alone": pixels[:, 0],
            "low contrast alone": -pixels[:, 1],
            "distance in pixel statistics": baseline,
            "`token_entropy`": self.signal("token_entropy", EUQ()),
            "`released_ignorance`": self.signal("released_ignorance", EUQ()),
            "contender ignorance, as published": self.signal(
                "ignorance", EUQ(pooling="mean", discounting=False)
            ),
            "distance in the encoder, depth and rank chosen in each fold": nested,
            "`ignorance`": ignorance,
        }
        among = self.is_photo | self.is_unfamiliar
        base, positive, units = baseline[among], self.is_unfamiliar[among], np.flatnonzero(among)
        lines = [
            [name, *compared(base if v is baseline else v[among], base, positive, units)]
            for name, v in scores.items()
        ]
        table(["Score", "AUROC", "Gain over pixel statistics"], lines)
        print(f"\nThe folds chose (depth, rank): {', '.join(map(str, self.chosen))}")
        heads = ["Kind", "Pictures", "AUROC", "Above p95", "Pixels: AUROC", "Pixels: above p95"]
        kinds = (*UNFAMILIAR, *KINDS, *ALTERATIONS)
        table(heads, [self._line(kind, ignorance, baseline) for kind in kinds])

    def _line(self, kind: str, *scores: np.ndarray) -> list[str]:
        is_kind = self.kinds == kind
        cells, among = [kind, str(is_kind.sum())], is_kind | self.is_photo
        for values in scores:
            above = values[is_kind] > np.percentile(values[self.is_photo], 95)
            cells += [f"{area(values[among], is_kind[among]):.3f}", f"{above.mean():.0%}"]
        return cells

    def _at(self, mask: np.ndarray) -> list[Picture]:
        return [self.pictures[index] for index in np.flatnonzero(mask)]


def _draft(row: Row) -> Answer:
    return row.recording.answer(row.response)


def _pixel_statistics(file: str) -> list[float]:
    """Brightness and contrast, then the mean and spread of each colour, saturation and edges."""
    image = Image.open(file).convert("RGB").resize((256, 256))
    edges = image.convert("L").filter(ImageFilter.FIND_EDGES)
    planes = [
        np.asarray(plane) for plane in (*image.split(), image.convert("HSV").split()[1], edges)
    ]
    return [*tone(image), *(float(f(plane)) for plane in planes for f in (np.mean, np.std))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    args = parser.parse_args()
    pictures = Recorder(args.data, args.cache).pictures()
    rows = [row for picture in pictures for row in picture.questions]
    save(rows, args.cache / "photos.jsonl")
    Study(rows).report("local-vision")
    Gallery(pictures).report()
