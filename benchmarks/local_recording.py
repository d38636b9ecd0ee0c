"""Record a local model's drafts once, so that the benchmarks on them rerun in seconds."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path

from guardrail.evaluation.grading import grade
from guardrail.evaluation.rows import CallDetails, Row
from guardrail.policy.settings import Limits
from guardrail.values.model import Model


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
