"""Write entries as JSON Lines, or as CSV that a spreadsheet opens without running any of it."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import TextIO

from guardrail.audit.entry import Entry

_COLUMNS = (
    *("id", "created_at", "action", "rule", "reason", "released", "checked", "error"),
    *("policy", "revision", "model", "mode", "calls", "probes_used"),
    *("input_tokens", "output_tokens", "total_ms", "user", "tags", "question", "draft", "text"),
    *("stored", "sampled", "correct", "verdict", "reviewer", "correction", "removed"),
    *("spans", "context", "filtered", "unchecked", "not_needed"),
    *("cached_tokens", "draft_cost", "check_cost"),
)
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def counted(entries: Iterable[Entry], progress: Callable[[int], None] | None) -> Iterator[Entry]:
    for count, entry in enumerate(entries, 1):
        yield entry
        if progress and count % 1000 == 0:
            progress(count)


def write_json_lines(entries: Iterable[Entry], out: TextIO) -> int:
    count = 0
    for entry in entries:
        out.write(json.dumps(entry.document()) + "\n")
        count += 1
    return count


def write_csv(entries: Iterable[Entry], signals: Sequence[str], out: TextIO) -> int:
    """One row for each decision and a column for each signal. Probes and images are left out."""
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, (*_COLUMNS, *signals)))
    count = 0
    for entry in entries:
        decision, review, answer = entry.decision, entry.review, entry.final.answer
        values = dict(decision) | {
            "created_at": decision.created_at.isoformat(),
            **asdict(decision.usage),
            "draft_cost": decision.cost and decision.cost.draft,
            "check_cost": decision.cost and decision.cost.checks,
            "total_ms": decision.timings.total_ms,
            "tags": _json(entry.tags),
            "context": _json(entry.context),
            "spans": _json(entry.spans),
            "not_needed": _json(decision.not_needed),
            "draft": answer and answer.content,
            "removed": _json(decision.removed),
            "verdict": review and review.verdict,
            "reviewer": review and review.reviewer,
            "correction": review and review.text,
        }
        row = [values[name] if name in values else getattr(entry, name) for name in _COLUMNS]
        writer.writerow(map(_cell, (*row, *map(decision.signals.get, signals))))
        count += 1
    return count


def _json(data: object) -> str | None:
    return json.dumps(data, ensure_ascii=False) if data else None


def _cell(value: object) -> object:
    """A leading apostrophe makes a spreadsheet read a would-be formula as text."""
    if not isinstance(value, str):
        return value
    text = _CONTROL.sub("\ufffd", value)
    return f"'{text}" if _FORMULA.match(text) else text
