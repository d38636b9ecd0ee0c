"""What local-describe costs beside a plain `generate`, and what it gains from batching.

    python -m benchmarks describe-speed DATA [--model NAME] [--photos N] [--threads N] [--batched]

On one thread, times are CPU times, which other work disturbs little. On more they are by the clock,
and the machine must be idle. The sides take turns, and no side sees a photo twice.
"""

from __future__ import annotations

import argparse
import asyncio
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks.scoring import head, line
from guardrail import Guard, Policy
from guardrail.adapters.transformers import TransformersModel

QUESTION = "Describe this image in detail."
AT_ONCE = 8


class Sides:
    """Three ways to have some photos described, on the same weights."""

    def __init__(self, name: str, folder: str) -> None:
        preset = Policy.load("local-describe")
        rules = [{"when": {"unseen": {"above": 0.97}}, "action": "trim"}]  # needs no calibration
        policy = preset.replace(rules=rules, calibration=None, deadline_seconds=3600)
        self._params = preset.model.params
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(
            name, dtype="float32"
        )
        self._processor = transformers.AutoProcessor.from_pretrained(name)
        self._single, self._batched = (
            Guard(policy, model=self._adapter(), audit=f"sqlite:///{folder}/audit.db")
            for _ in range(2)
        )
        for guard in (self._single, self._batched):  # opens the log, and loads the tagger
            guard.ask(QUESTION, params={"max_tokens": 1})

    def plain(self, photos: Sequence[Path]) -> None:
        content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        for photo in photos:
            text = self._processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
            inputs = self._processor(
                text=text, images=[Image.open(photo)], do_image_splitting=False, return_tensors="pt"
            )
            with torch.inference_mode():
                ids = self._model.generate(**inputs, max_new_tokens=self._params["max_tokens"])
            self._processor.decode(ids[0])

    def one_after_another(self, photos: Sequence[Path]) -> None:
        for photo in photos:
            asyncio.run(_describe(self._single, [photo]))

    def at_once(self, photos: Sequence[Path]) -> None:
        asyncio.run(_describe(self._batched, photos))

    def _adapter(self) -> TransformersModel:
        loaded = self._model, self._processor
        return TransformersModel(*loaded, params=self._params, split_images=False)


async def _describe(guard: Guard, photos: Sequence[Path]) -> None:
    for decision in await asyncio.gather(*(guard.aask(QUESTION, images=[p]) for p in photos)):
        if not decision.checked:
            raise RuntimeError(decision.reason)


def _seconds(side: Callable[[Sequence[Path]], None], photos: Sequence[Path]) -> float:
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    side(photos)
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=Policy.load("local-describe").model.name)
    parser.add_argument("--photos", type=int, default=16)
    parser.add_argument("--batched", action="store_true", help=f"also time {AT_ONCE} at once")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    photos = sorted((args.data / "photos/images").iterdir())[: args.photos]
    plain = single = batched = 0.0
    with tempfile.TemporaryDirectory() as folder:
        sides = Sides(args.model, folder)
        for start in range(0, len(photos), AT_ONCE):
            for photo in (batch := photos[start : start + AT_ONCE]):
                plain += _seconds(sides.plain, [photo])
                single += _seconds(sides.one_after_another, [photo])
            batched += _seconds(sides.at_once, batch) if args.batched else 0
    head(args.model, "Seconds a photo", "Times plain")
    spent = {"plain": plain, "guarded": single, f"guarded, {AT_ONCE} at once": batched}
    for side, seconds in spent.items():
        if seconds:
            line(side, f"{seconds / len(photos):.2f}", f"{seconds / plain:.2f}")
