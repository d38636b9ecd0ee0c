"""What another policy would have done with past traffic, from the stored signals alone."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import BaseModel

from guardrail.audit.comparison import CannotTell, Comparison
from guardrail.audit.database import Database
from guardrail.audit.decode import CORRECT, Reader, summaries
from guardrail.audit.entry import Summary
from guardrail.audit.query import Filter, scan
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration
from guardrail.values.decision import Action

_COLUMNS = ("action", "model", "checked", "signals", "details", "revision_digest")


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
    (calibration, notes), reader = _calibration_for(policy, calibration), Reader()
    comparisons: dict[str, Comparison] = {}
    known: dict[tuple[Action, Action], _Group] = defaultdict(_Group)
    unknown: dict[str, _Group] = defaultdict(_Group)
    for count, row in enumerate(scan(database, where, _COLUMNS, limit=limit, also=[CORRECT]), 1):
        if (digest := row["revision_digest"]) not in comparisons:
            with database.reading() as connection:
                past = reader.revision(connection, digest)
            comparisons[digest] = Comparison(past, policy, calibration)
        details = json.loads(row["details"])
        try:
            group = known[row["action"], comparisons[digest].action(row, details)]
        except CannotTell as why:
            group = unknown[str(why)]
        # After an escalation to a model, the label is about that model's answer.
        group.labels[None if "escalation" in details else row["correct"]] += 1
        if len(group.examples) < examples:
            group.examples.append(row["seq"])
        if progress and count % 1000 == 0:
            progress(count)
    return _report(database, known, unknown, notes)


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
