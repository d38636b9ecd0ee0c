"""Which answers are written together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from .inputs import Prompt
from .passes import Generation
from .pictures import Picture

_MOST_BATCH_TOKENS = 16_384
"""Bounds the memory that a batch's attention cache takes."""
_STEP_COST = 8
"""To write a token takes at least as long as to read this many."""


def batches(
    rows: Sequence[Generation], context: int, shared: Callable[[Sequence[Prompt]], int]
) -> list[list[Generation]]:
    """The rows in batches, the quickest first. `shared` counts the tokens read once for all.

    Rows about different images share no prefix, so each reads its own. Those about one image keep
    to themselves if that would cost more than their steps do, as with many yes-or-no questions.
    """
    by_scene: dict[tuple[Picture, ...], list[Generation]] = defaultdict(list)
    for row in rows:
        by_scene[row.prompt.pictures].append(row)
    groups: list[list[Generation]] = [[]]
    for pictures, group in by_scene.items():
        saved = (len(group) - 1) * shared([row.prompt for row in group])
        if not pictures or saved > _STEP_COST * _longest(group):
            groups.append(group)
        else:
            groups[0] += group
    return sorted((batch for group in groups for batch in _split(group, context)), key=_longest)


def _split(rows: Sequence[Generation], context: int) -> Iterator[list[Generation]]:
    batch: list[Generation] = []
    for row in sorted(rows, key=lambda row: len(row.prompt.ids)):
        if batch and not _fit_together([*batch, row], context):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _fit_together(rows: Sequence[Generation], context: int) -> bool:
    width = len(rows[-1].prompt.ids) + _longest(rows)
    is_separable = all(row.prompt.is_separable for row in rows)
    return is_separable and width <= min(context, _MOST_BATCH_TOKENS // len(rows))


def _longest(rows: Sequence[Generation]) -> int:
    return max(row.sampling.max_tokens for row in rows)
