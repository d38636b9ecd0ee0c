"""What another policy would have done with past traffic, from what the log holds."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from pydantic import BaseModel

from guardrail.audit.comparison import CannotTell, Comparison, NeedsEntry, Replayed, removed
from guardrail.audit.database import Database
from guardrail.audit.decode import CORRECT, TAGS, Reader, summaries
from guardrail.audit.entry import Entry, Summary
from guardrail.audit.query import Filter, StoredRow, scan
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration
from guardrail.values.decision import Action

_COLUMNS = (
    *("action", "rule", "model", "mode", "released", "checked", "unchecked", "not_needed"),
    *("signals", "details", "revision_digest"),
)
_PAGE = 500


class Change(BaseModel, frozen=True):
    before: Action
    after: Action
    count: int
    right: int
    """How many of these drafts are labelled as right."""
    wrong: int
    examples: tuple[Summary, ...]


class Unknown(BaseModel, frozen=True):
    """Decisions for which the stored signals cannot tell."""

    reason: str
    count: int
    examples: tuple[Summary, ...]


class Replay(BaseModel, frozen=True):
    decisions: int
    unchanged: int
    changes: tuple[Change, ...]
    unknown: tuple[Unknown, ...]
    before: dict[Action, int]
    """The actions that were taken, where the new one is known."""
    after: dict[Action, int]
    notes: tuple[str, ...]


@dataclass
class _Group:
    labels: Counter[bool | None] = field(default_factory=Counter)
    examples: list[int] = field(default_factory=list)


def replay(
    database: Database,
    policy: Policy,
    calibration: Calibration | None,
    where: Filter | None,
    examples: int,
    limit: int | None,
    progress: Callable[[int], None] | None,
) -> Replay:
    policy = policy.with_checkers(calibration.valid_for.detectors) if calibration else policy
    calibration, notes = _calibration_for(policy, calibration)
    known: dict[tuple[Action, Action], _Group] = defaultdict(_Group)
    unknown: dict[str, _Group] = defaultdict(_Group)
    rescored = recut = 0
    chosen = scan(database, where, _COLUMNS, limit=limit, also=[CORRECT, TAGS.label("tags")])
    for count, (row, result) in enumerate(_replayed(database, chosen, policy, calibration), 1):
        details = row["details"]
        if isinstance(result, CannotTell):
            group = unknown[str(result)]
        else:
            group = known[row["action"], result.action]
            rescored += result.is_rescored
            is_trimmed_again = row["action"] == result.action == "trim"
            recut += is_trimmed_again and result.removed != removed(details)
        group.labels[_draft_is_right(row)] += 1
        if len(group.examples) < examples:
            group.examples.append(row["seq"])
        if progress and count % 1000 == 0:
            progress(count)
    if recut:
        notes += (f"{recut:,} of the answers that are still trimmed would lose other parts",)
    if rescored:
        notes += (
            f"{rescored:,} of the decisions were measured by an older signal version, and are "
            "replayed from the values stored then. Today's scoring may differ",
        )
    return _report(database, known, unknown, notes)


def _draft_is_right(row: StoredRow) -> bool | None:
    """A label on a stronger model's answer does not say, nor does "right" on what a trim left."""
    correct: bool | None = row["correct"]
    was_cut = row["mode"] == "enforce" and "removed" in row["details"]
    return None if "escalation" in row["details"] or (was_cut and correct) else correct


def _replayed(
    database: Database, rows: Iterator[StoredRow], policy: Policy, calibration: Calibration | None
) -> Iterator[tuple[StoredRow, Replayed | CannotTell]]:
    """Each row with what becomes of it. Whole entries are read only where they are needed."""
    reader = Reader()
    comparisons: dict[str, Comparison] = {}

    def attempt(row: StoredRow, entry: Entry | None) -> Replayed | CannotTell:
        if (digest := row["revision_digest"]) not in comparisons:
            with database.reading() as connection:
                past = reader.revision(connection, digest)
            comparisons[digest] = Comparison(past, policy, calibration)
        try:
            return comparisons[digest].replayed(row, row["details"], entry)
        except CannotTell as why:
            return why

    while page := {
        row["seq"]: row | {"details": json.loads(row["details"])} for row in islice(rows, _PAGE)
    }:
        results = {}
        for seq, row in page.items():
            with suppress(NeedsEntry):
                results[seq] = attempt(row, None)
        for entry in reader.by_seq(database, [seq for seq in page if seq not in results]):
            results[entry.seq] = attempt(page[entry.seq], entry)
        yield from ((row, results[seq]) for seq, row in page.items() if seq in results)


def _report(
    database: Database,
    known: dict[tuple[Action, Action], _Group],
    unknown: dict[str, _Group],
    notes: tuple[str, ...],
) -> Replay:
    before: Counter[Action] = Counter()
    after: Counter[Action] = Counter()
    for (old, new), group in known.items():
        before[old] += group.labels.total()
        after[new] += group.labels.total()
    with database.reading() as connection:
        changes = [
            Change(
                before=old,
                after=new,
                count=group.labels.total(),
                right=group.labels[True],
                wrong=group.labels[False],
                examples=tuple(summaries(connection, group.examples)),
            )
            for (old, new), group in known.items()
            if old != new
        ]
        untold = [
            Unknown(
                reason=reason,
                count=group.labels.total(),
                examples=tuple(summaries(connection, group.examples)),
            )
            for reason, group in unknown.items()
        ]
    return Replay(
        decisions=before.total() + sum(group.count for group in untold),
        unchanged=before.total() - sum(change.count for change in changes),
        changes=tuple(sorted(changes, key=lambda change: -change.count)),
        unknown=tuple(sorted(untold, key=lambda group: -group.count)),
        before=before,
        after=after,
        notes=notes,
    )


def _calibration_for(
    policy: Policy, calibration: Calibration | None
) -> tuple[Calibration | None, tuple[str, ...]]:
    """A certificate is for one set of rules. A guard refuses others; replay is for trying them."""
    if calibration is None:
        if policy.calibration is None:
            return None, ()
        calibration = Calibration.load(policy.beside(policy.calibration))
    for_any_rules = calibration.valid_for.model_copy(update={"decisions": None})
    calibration.model_copy(update={"valid_for": for_any_rules}).verify(policy)
    is_void = calibration.valid_for.policy_mismatch(policy)
    note = "the certificate is not for this policy; calibrate again before you use it"
    return calibration, (note,) if is_void else ()
