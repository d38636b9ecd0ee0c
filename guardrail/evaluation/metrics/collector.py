"""Collect a few numbers from each evaluated row, and the text of only the worst mistakes."""

from __future__ import annotations

import hashlib
import math
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import get_args

import numpy as np

from guardrail.evaluation.metrics.ranking import Array, Indices
from guardrail.evaluation.runner import Result
from guardrail.text.words import unify
from guardrail.values.decision import RELEASING, Action

ACTIONS: tuple[Action, ...] = get_args(Action)
_WORST = 10
_DISTINCT_NOTES = 200


@dataclass(frozen=True)
class Columns:
    """One value for each row. NaN stands for a signal or a label that the row lacks."""

    units: Indices
    """Rows with one source, image or prompt are not independent, and so share a unit."""
    facts: dict[str, Array]
    signals: dict[str, Array]

    def where(self, chosen: Indices) -> Columns:
        return Columns(
            self.units[chosen],
            {name: values[chosen] for name, values in self.facts.items()},
            {name: values[chosen] for name, values in self.signals.items()},
        )


class Collector:
    """Collects results. `lead` is the signal that orders the worst of them."""

    def __init__(self, lead: str) -> None:
        self.lead = lead
        self.models: dict[str, None] = {}
        self.notes: Counter[str] = Counter()
        self.misses: list[Result] = []
        """Wrong answers that looked safest."""
        self.false_alarms: list[Result] = []
        """Right answers that were withheld or trimmed, and looked worst."""
        self._units = array("q")
        self._facts: dict[str, array[float]] = {}
        self._signals: dict[str, array[float]] = {}
        self._groups: dict[str, array[int]] = {}
        self._spellings: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._units)

    def add(self, result: Result, source: str | None = None) -> None:
        row, decision = result.row, result.record.decision
        released = decision.action in RELEASING
        marked, removed = row.marked, decision.removed
        is_left = marked is not None and marked.is_wrong(removed)
        facts = {
            "wrong": math.nan if row.correct is None else not row.correct,
            "wrong_left": is_left if marked else math.nan,
            "right_text": marked.right_text() if marked else 0,
            "right_text_kept": marked.right_text(removed) if marked and released else 0,
            "released": released,
            "action": ACTIONS.index(decision.action),
            "failed": decision.error is not None,
            "drafted": result.record.draft is not None,
            "judged": result.grader is not None,
            "calls": decision.calls,
            "probes": decision.probes_used,
            "cost_draft": decision.cost.draft if decision.cost else math.nan,
            "cost_checks": decision.cost.checks if decision.cost else math.nan,
            "spared": bool(decision.not_needed) or result.record.wave is not None,
            "logged": row.made_under.policy is not None,
            "spot_check": row.made_under.spot_check == "labelled",
        }
        self._append(self._facts, facts)
        self._append(self._signals, decision.signals)
        if group := " ".join(unify(row.group or "").split()):
            name = self._spellings.setdefault(group.casefold().rstrip("."), group)
            self._groups.setdefault(name, array("q")).append(len(self._units))
        self._units.append(_unit(source or row.image or row.prompt))
        if row.model:
            self.models[row.model] = None
        for note in (*decision.notes, *filter(None, [decision.error])):
            if note in self.notes or len(self.notes) < _DISTINCT_NOTES:
                self.notes[note] += 1
        if is_left:
            self.misses = sorted([*self.misses, result], key=self._alarm)[:_WORST]
        elif row.correct and (removed or not released):
            ranked = sorted([*self.false_alarms, result], key=self._alarm, reverse=True)
            self.false_alarms = ranked[: _WORST // 2]

    def columns(self) -> Columns:
        return Columns(
            np.array(self._units),
            {name: np.array(values) for name, values in self._facts.items()},
            {name: np.array(values) for name, values in self._signals.items()},
        )

    def groups(self) -> dict[str, Indices]:
        return {name: np.array(rows) for name, rows in sorted(self._groups.items())}

    def _append(self, columns: dict[str, array[float]], values: dict[str, float]) -> None:
        for name in values:
            if name not in columns:
                columns[name] = array("d", [math.nan]) * len(self._units)
        for name, column in columns.items():
            column.append(values.get(name, math.nan))

    def _alarm(self, result: Result) -> tuple[bool, float]:
        decision = result.record.decision
        return decision.action not in RELEASING, decision.signals.get(self.lead, math.inf)


def _unit(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)
