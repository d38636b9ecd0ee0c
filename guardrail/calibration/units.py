"""Which rows are not independent of each other, and so count once."""

from pathlib import Path

from guardrail.policy.validity import digest
from guardrail.text.words import words
from guardrail.values.request import Request


def unit_of(request: Request, image: str | None = None) -> str:
    """Questions about one image are one unit, and so is a question that is there twice."""
    if not (image := image or next(iter(request.images), None)):
        return digest(" ".join(words(request.prompt)))
    # Use only a path's folder and name, so that the split is the same on every machine.
    return digest(image if ":" in image[:6] else "/".join(Path(image).parts[-2:]))
