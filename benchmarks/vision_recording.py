"""Put the photos' questions, and one fixed question on every other picture, to the vision model."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image
from rich.console import Console
from rich.progress import track

from benchmarks import vision_images
from benchmarks.local_recording import record
from guardrail import Policy
from guardrail.adapters.transformers import TransformersModel
from guardrail.evaluation.reader import Rows
from guardrail.evaluation.rows import Row

SAME_QUESTION = "Is there a person in the image? Answer yes or no."
DEPTHS = (3, 6, 9, 12)
"""Encoder blocks that could summarise an image. The product uses the middle one, 6."""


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
    def __init__(self, data: Path, cache: Path) -> None:
        self._data, self._cache = data, cache / "vision"
        self._states: dict[int, np.ndarray] = {}

    def pictures(self) -> list[Picture]:
        jobs = list(self._jobs())
        return [self._picture(*job) for job in track(jobs, "Asking", console=Console(stderr=True))]

    def _jobs(self) -> Iterator[tuple[str, int, Callable[[], Image.Image], list[Row]]]:
        rows = sorted(Rows(self._data / "photos/questions.jsonl"), key=lambda row: row.image)
        photos = {image: list(asked) for image, asked in groupby(rows, lambda row: row.image)}
        tones = [vision_images.tone(_open(image)) for image in photos]

        def matched(image: Image.Image, seed: int) -> Callable[[], Image.Image]:
            return partial(vision_images.matched, image, tones, seed)

        for number, (image, asked) in enumerate(photos.items()):
            yield "photo", number, partial(_open, image), asked
            # An eighth of the photos for each alteration keeps the run short.
            for turn, (kind, alter) in enumerate(vision_images.ALTERATIONS.items()):
                if number % 8 == turn:
                    yield kind, number, partial(alter, _open(image)), []
        listing = self._data / "unfamiliar/images.jsonl"
        for number, row in enumerate(map(json.loads, listing.read_text().splitlines())):
            yield row["kind"], number, matched(_open(listing.parent / row["image"]), number), []
        for kind in vision_images.KINDS:
            for number in range(4):
                yield kind, number, matched(vision_images.drawn(kind, number), number), []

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
