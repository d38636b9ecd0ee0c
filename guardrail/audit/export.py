"""Write entries as JSON Lines, or as CSV that a spreadsheet opens without running any of it."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Sequence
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
    *("edited", "replaced", "retried", "answer_correct", "draft_correct"),
)
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def write_json_lines(entries: Iterable[Entry], out: TextIO) -> None:
    """Write a line for each decision, with all its evidence."""
    out.writelines(json.dumps(entry.document()) + "\n" for entry in entries)


def write_csv(entries: Iterable[Entry], signals: Sequence[str], out: TextIO) -> None:
    """One row for each decision and a column for each signal. Probes and images are left out."""
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, (*_COLUMNS, *signals)))
    for entry in entries:
        decision, review, answer = entry.decision, entry.review, entry.final.answer
        values = dict(decision) | {
            "created_at": decision.created_at.isoformat(),
            **asdict(decision.usage),
            "draft_cost": decision.cost and decision.cost.draft,
            "check_cost": decision.cost and decision.cost.checks,
            "total_ms": decision.timings.total_ms,
            "draft": answer and answer.content,
            "edited": entry.final.edited,
            "verdict": review and review.verdict,
            "reviewer": review and review.reviewer,
            "correction": review and review.text,
        }
        row = [values[name] if name in values else getattr(entry, name) for name in _COLUMNS]
        writer.writerow(map(_cell, (*row, *map(decision.signals.get, signals))))


def _cell(value: object) -> object:
    """A leading apostrophe makes a spreadsheet read a would-be formula as text."""
    if isinstance(value, dict | tuple):
        value = json.dumps(value, ensure_ascii=False) if value else None
    if not isinstance(value, str):
        return value
    text = _CONTROL.sub("\ufffd", value)
    return f"'{text}" if _FORMULA.match(text) else text
