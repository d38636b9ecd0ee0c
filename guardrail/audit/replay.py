"""What another policy would have done with past traffic, from the stored signals alone."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pydantic import BaseModel

from guardrail.audit.database import Database
from guardrail.audit.decode import CORRECT, Reader, summaries
from guardrail.audit.entry import Summary
from guardrail.audit.privacy import without_keys
from guardrail.audit.query import Filter, Row, scan
from guardrail.audit.revisions import calibration_of, stopped_at
from guardrail.decision import Action
from guardrail.detectors.base import SIGNAL_VERSION
from guardrail.errors import CheckFailed
from guardrail.judge import load_calibration
from guardrail.policy import Policy
from guardrail.policy.decide import decide

if TYPE_CHECKING:
    from guardrail.calibration.file import Calibration
    from guardrail.record import Revision

_COLUMNS = ("action", "model", "checked", "probes_used", "signals", "details", "revision_digest")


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


@dataclass
class _Group:
    labels: Counter[bool | None] = field(default_factory=Counter)
    examples: list[int] = field(default_factory=list)


class _CannotTell(Exception):
    pass


def replay(
    database: Database,
    policy: Policy,
    where: Filter | None,
    examples: int,
    limit: int | None,
    progress: Callable[[int], None] | None,
) -> Replay:
    calibration, reader = load_calibration(policy), Reader()
    comparisons: dict[str, _Comparison] = {}
    known: dict[tuple[Action, Action], _Group] = defaultdict(_Group)
    unknown: dict[str, _Group] = defaultdict(_Group)
    count = 0
    for count, row in enumerate(scan(database, where, _COLUMNS, limit=limit, also=[CORRECT]), 1):
        if (digest := row["revision_digest"]) not in comparisons:
            with database.reading() as connection:
                past = reader.revision(connection, digest)
            comparisons[digest] = _Comparison(past, policy, calibration)
        details = json.loads(row["details"])
        try:
            group = known[row["action"], comparisons[digest].action(row, details["draft"])]
        except _CannotTell as why:
            group = unknown[str(why)]
        # After an escalation to a model, the label is about that model's answer.
        group.labels[None if "escalation" in details else row["correct"]] += 1
        if len(group.examples) < examples:
            group.examples.append(row["seq"])
        if progress and count % 1000 == 0:
            progress(count)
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
        decisions=count,
        unchanged=before.total() - sum(change.count for change in changes),
        changes=tuple(sorted(changes, key=lambda change: -change.count)),
        unknown=tuple(sorted(untold, key=lambda group: -group.count)),
        before=before,
        after=after,
    )


class _Comparison:
    """The new policy beside one past revision: which of the stored signals it would have got."""

    def __init__(self, past: Revision, policy: Policy, calibration: Calibration | None) -> None:
        self._past, self._past_calibration = past, calibration_of(past)
        self._policy, self._calibration = policy, calibration
        self._document = without_keys(policy.document())
        self._stale = {
            signal: why
            for name, detector in policy.measuring.items()
            if (why := self._difference(name))
            for signal in detector.signals
        }

    def action(self, row: Row, draft: str | None) -> Action:
        policy = self._policy
        self._require_same_model(row["model"])
        if draft is None:
            return "abstain"
        if draft == "tool_call" and policy.on_tool_call == "pass":
            return "allow"
        if row["checked"]:
            return self._decide(json.loads(row["signals"]), row["probes_used"])
        if draft == "tool_call" and self._past.policy["on_tool_call"] == "pass":
            raise _CannotTell("a tool call was passed on, so it has no signals")
        settings = ("detectors", "deadline_seconds", "limits")
        if any(self._document[key] != self._past.policy[key] for key in settings):
            raise _CannotTell("the check failed, and might not with these detectors and limits")
        return policy.on_error

    def _decide(self, stored: dict[str, float], probes_used: int) -> Action:
        policy, calibration = self._policy, self._calibration
        signals = {n: v for n, v in stored.items() if n not in self._stale and n != "risk"}
        wave = stopped_at(self._past, self._past_calibration, probes_used)
        if calibration and wave:
            alike = (other for other in calibration.waves if other.probes == wave.probes)
            wave = next(alike, None) or wave.model_copy(update={"risk": None})
        if calibration:
            signals = calibration.with_risk(signals, wave)
        try:
            verdict = decide(policy, signals, calibration.threshold if calibration else None)
        except CheckFailed as error:
            raise _CannotTell(self._why_absent(error)) from None
        judge = calibration or self._past_calibration
        if wave and judge and not judge.settled(policy, signals, wave):
            raise _CannotTell("probing stopped early, too near one of the new thresholds")
        return verdict.action

    def _why_absent(self, error: CheckFailed) -> str:
        for signal, why in self._stale.items():
            if signal in str(error).split():
                return f"the rules need {signal}, and {why}"
        return f"from what is stored, {error}"

    def _difference(self, detector: str) -> str | None:
        then, now = self._past.policy, self._document
        if self._past.signal_version != SIGNAL_VERSION:
            return f"it was measured by signal version {self._past.signal_version}"
        if detector not in then["detectors"]:
            return f"{detector} was not in use"
        options, used = now["detectors"][detector], then["detectors"][detector]
        if changed := sorted(key for key in options | used if options.get(key) != used.get(key)):
            return f"{detector} had other options ({', '.join(changed)})"
        if "perturber" in options and now.get("paraphraser") != then.get("paraphraser"):
            return f"{detector} had another paraphraser"
        old, new = (
            calibration.baselines.get(detector) if calibration else None
            for calibration in (self._past_calibration, self._calibration)
        )
        return None if old == new else f"{detector} had another calibration's baseline"

    def _require_same_model(self, name: str) -> None:
        then, now = self._past.policy.get("model"), self._document.get("model")
        if now is None or now == then:
            return
        if now["name"] != (then["name"] if then else name):
            raise _CannotTell(f'the drafts are from "{name}", not "{now["name"]}"')
        if then and any(now.get(key) != then.get(key) for key in ("params", "revision")):
            raise _CannotTell(f'the drafts are from "{name}" with other settings')
