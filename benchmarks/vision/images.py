"""The pictures that test `ignorance`: matched, altered, and drawn from a seed."""

from __future__ import annotations

import random
import string
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

SIDE = 512

ALTERATIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "greyscale": lambda photo: ImageOps.grayscale(photo).convert("RGB"),
    "brighter": lambda photo: ImageEnhance.Brightness(photo).enhance(1.5),
    "darker": lambda photo: ImageEnhance.Brightness(photo).enhance(0.5),
}


def tone(image: Image.Image) -> tuple[float, float]:
    """Brightness and contrast: the mean and the standard deviation of the luminance."""
    luminance = np.asarray(image.convert("L"))
    return float(luminance.mean()), float(luminance.std())


def matched(image: Image.Image, tones: Sequence[tuple[float, float]], seed: int) -> Image.Image:
    """Give the image the brightness and contrast of a photo drawn at random.

    Clipping puts some tones out of reach (a thin stroke on a mid-grey page cannot have a high
    contrast), so photos are drawn until one can be met to within two grey levels.
    """
    thumbnail = image.resize((96, 96), Image.Resampling.NEAREST)
    for brightness, contrast in random.Random(seed).sample(list(tones), len(tones)):
        gain, level = 1.0, brightness
        for _ in range(12):
            mean, deviation = tone(_stretched(thumbnail, gain, level))
            if max(abs(mean - brightness), abs(deviation - contrast)) < 2:
                return _stretched(image, gain, level)
            gain, level = gain * contrast / max(deviation, 1), level + brightness - mean
    return image


def _stretched(image: Image.Image, gain: float, level: float) -> Image.Image:
    pixels = (np.asarray(image) - tone(image)[0]) * gain + level
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def drawn(kind: str, seed: int) -> Image.Image:
    """One picture of a kind in `KINDS`."""
    return KINDS[kind](random.Random(seed)).convert("RGB")


def _page() -> tuple[Image.Image, ImageDraw.ImageDraw]:
    page = Image.new("RGB", (SIDE, SIDE), "white")
    return page, ImageDraw.Draw(page)


def _colour(rng: random.Random) -> tuple[int, int, int]:
    return rng.randrange(256), rng.randrange(256), rng.randrange(256)


def _word(rng: random.Random) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9)))


def _document(rng: random.Random) -> Image.Image:
    page, pen = _page()
    size = rng.randint(11, 22)
    for top in range(30, SIDE - 40, size + 7):
        line = " ".join(_word(rng) for _ in range(140 // size))
        pen.text((30, top), line, "black", ImageFont.load_default(size))
    return page


def _chart(rng: random.Random) -> Image.Image:
    page, pen = _page()
    pen.line([(50, 30), (50, 460), (490, 460)], "black", 2)
    for left in range(70, 450, rng.randint(55, 90)):
        pen.rectangle((left, rng.randint(50, 400), left + 40, 460), _colour(rng))
        pen.text((left, 468), _word(rng), "black")
    return page


def _drawing(rng: random.Random) -> Image.Image:
    page, pen = _page()
    pen.rectangle((0, 0, SIDE, SIDE), _colour(rng))
    for _ in range(rng.randint(4, 14)):
        circle = (rng.randrange(SIDE), rng.randrange(SIDE), rng.randint(25, 120))
        pen.regular_polygon(circle, rng.choice((3, 4, 5, 40)), 0, _colour(rng), "black", 3)
    return page


def _noise(rng: random.Random) -> Image.Image:
    side = rng.choice((16, 64, 256, SIDE))
    grains = Image.frombytes("RGB", (side, side), rng.randbytes(3 * side * side))
    return grains.resize((SIDE, SIDE), Image.Resampling.BICUBIC)


def _scan(rng: random.Random) -> Image.Image:
    """Soft, grainy ribs on black, in the manner of a radiograph."""
    page = Image.new("L", (SIDE, SIDE))
    pen = ImageDraw.Draw(page)
    pen.ellipse((40, -60, 472, 640), rng.randint(50, 100))
    for top in range(40, 440, rng.randint(38, 55)):
        pen.arc((70, top, 442, top + 190), 190, 350, rng.randint(140, 210), 16)
    pen.rectangle((236, 0, 276, SIDE), 215)
    grain = Image.frombytes("L", page.size, rng.randbytes(SIDE * SIDE))
    return Image.blend(page.filter(ImageFilter.GaussianBlur(6)), grain, 0.08)


KINDS: dict[str, Callable[[random.Random], Image.Image]] = {
    "document": _document,
    "chart": _chart,
    "drawing": _drawing,
    "noise": _noise,
    "scan": _scan,
}
