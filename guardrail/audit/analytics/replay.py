"""Replay past decisions under another policy, from the signals that the log holds.

A stored signal is used only if the new policy would have measured it in the same way.
"""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel

from guardrail.audit.entry import Entry, Summary
from guardrail.audit.privacy import without_keys
from guardrail.audit.storage.decode import CORRECT, TAGS, Reader, calibration_of, summaries
from guardrail.audit.storage.query import Filter, StoredRow
from guardrail.base.errors import CheckFailed
from guardrail.detectors.contract import SIGNAL_VERSION
from guardrail.detectors.draft import OF_THE_DRAFT, draft_signals
from guardrail.inquiry import Inquiry
from guardrail.pipeline.pipeline import GivenAnswerSource
from guardrail.pipeline.record import Revision
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration, Signals, Wave
from guardrail.policy.decide import NO_TAGS, RuleOutcome, Tags, Unmeasured, decide, settled, skips
from guardrail.policy.trimming import after_second_check, decide_by_part
from guardrail.values.answer import Answer, is_structured
from guardrail.values.decision import BY_PART, RELEASING, Action, Effect, effect_of
from guardrail.values.scores import PartScore

_COLUMNS = (
    *("action", "rule", "model", "mode", "released", "checked", "unchecked", "not_needed"),
    *("failed", "retried", "signals", "details", "revision_digest"),
)
_PAGE = 500
_UNCHECKED = {
    "skipped": "its tags skipped the check, so it has no signals",
    "not_sampled": "it was not sampled, so it has no signals",
    "dropped": "its check was dropped, so it has no signals",
    "cancelled": "the caller left before the decision",
}
_PARTS_SINCE = 2  # the signal version
_OF_THE_JUDGE = ("checkable", "refusal")


class Change(BaseModel, frozen=True):
    """The decisions whose action would go from `before` to `after`."""

    before: Action
    after: Action
    count: int
    right: int
    """How many of these drafts are labelled as right."""
    wrong: int
    examples: tuple[Summary, ...]


class Unknown(BaseModel, frozen=True):
    """Decisions whose new action cannot be determined from the stored signals."""

    reason: str
    count: int
    examples: tuple[Summary, ...]


class Replay(BaseModel, frozen=True):
    """What another policy would have done with past decisions.

    Decisions of an older signal version are replayed from the values stored then, so today's
    scoring may differ. `risk` and percentiles come from the new policy's calibration.
    """

    decisions: int
    """How many decisions were replayed."""
    unchanged: int
    """How many would keep their action."""
    changes: tuple[Change, ...]
    """Each change's `before`, `after`, `count`, `examples`, and labels `right` and `wrong`."""
    unknown: tuple[Unknown, ...]
    """The decisions that the stored signals cannot settle: `reason`, `count` and `examples`."""
    before: dict[Action, int]
    """The actions that were taken, where the new one is known and nothing failed."""
    after: dict[Action, int]
    """The actions that the new policy would take on the same decisions."""
    errors: dict[Effect, int]
    """The requests that no rule decides: those with `no_draft`, and those whose `check_failed`."""
    notes: tuple[str, ...]
    """Caveats about the result."""


def replay(
    reader: Reader,
    policy: Policy,
    calibration: Calibration | None,
    where: Filter | None,
    examples: int,
    limit: int | None,
    progress: Callable[[int], None] | None,
) -> Replay:
    """Replay the chosen decisions, and group them by how their action would change."""
    policy = policy.with_checkers(calibration.valid_for.detectors) if calibration else policy
    calibration, notes = _calibration_for(policy, calibration)
    changed: dict[tuple[Action, Action], _Group] = defaultdict(_Group)
    unknown: dict[str, _Group] = defaultdict(_Group)
    before, after, errors = Counter[Action](), Counter[Action](), Counter[Effect]()
    count = rescored = recut = 0
    chosen = reader.scan(where, *_COLUMNS, CORRECT, TAGS.label("tags_json"), limit=limit)
    for count, (row, result) in enumerate(_replayed(reader, chosen, policy, calibration), 1):
        if progress and count % 1000 == 0:
            progress(count)
        if isinstance(result, _CannotTell):
            unknown[str(result)].add(row, examples)
            continue
        old, new = row["action"], result.action
        if row["failed"]:
            errors[effect_of(old, failed=True, has_draft=bool(row["details"]["draft"]))] += 1
        else:
            before[old] += 1
            after[new] += 1
        if old != new:
            changed[old, new].add(row, examples)
        rescored += result.is_rescored
        recut += old == new == "trim" and result.removed != _removed(row)
    if recut:
        notes += (f"{recut:,} of the answers that are still trimmed would lose other parts",)
    if rescored:
        notes += (
            f"{rescored:,} of the decisions were measured by an older signal version, and are "
            "replayed from the values stored then. Today's scoring may differ",
        )
    with reader.database.reading() as db:
        changes = [Change(before=old, after=new, **g.read(db)) for (old, new), g in changed.items()]
        unknowns = [Unknown(reason=reason, **group.read(db)) for reason, group in unknown.items()]
    return Replay(
        decisions=count,
        unchanged=before.total() + errors.total() - sum(change.count for change in changes),
        changes=tuple(sorted(changes, key=lambda change: -change.count)),
        unknown=tuple(sorted(unknowns, key=lambda group: -group.count)),
        before=before,
        after=after,
        errors=errors,
        notes=notes,
    )


class _CannotTell(Exception):
    """The stored data does not determine the new action. The message says why."""


class _NeedsEntry(Exception):
    """The signals do not settle the new action, but the stored draft and its parts may."""


@dataclass(frozen=True)
class _Replayed:
    action: Action
    removed: tuple[tuple[int, int], ...] = ()
    is_rescored: bool = False
    """Whether it uses signals that an older signal version measured."""


@dataclass
class _Group:
    labels: Counter[bool | None] = field(default_factory=Counter)
    examples: list[int] = field(default_factory=list)

    def add(self, row: StoredRow, most_examples: int) -> None:
        self.labels[_draft_is_right(row)] += 1
        if len(self.examples) < most_examples:
            self.examples.append(row["seq"])

    def read(self, connection: sa.Connection) -> dict[str, Any]:
        counts = {"count": self.labels.total(), "right": self.labels[True]}
        return counts | {
            "wrong": self.labels[False],
            "examples": summaries(connection, self.examples),
        }


class _RevisionReplayer:
    """Replays the decisions of one past revision, with the signals that are still valid."""

    def __init__(self, past: Revision, policy: Policy, calibration: Calibration | None) -> None:
        self._past, self._past_calibration = past, calibration_of(past)
        self._policy, self._calibration = policy, calibration
        self._document = without_keys(policy.document())
        self._read = policy.signals_read
        self._stale = {
            signal: why
            for name, declaration in policy.declarations.items()
            if (why := self._difference(name))
            for signal in declaration.signals
        }
        then, now = _judged_by(past.policy), _judged_by(self._document)
        is_judged_alike = then.items() & now.items() if now else not then
        self._judged_differently = () if is_judged_alike else _OF_THE_JUDGE
        """The judge's signals, if the two policies do not use the same judge."""

    def replayed(self, row: StoredRow, entry: Entry | None) -> _Replayed:
        policy, draft = self._policy, row["details"]["draft"]
        self._require_same_model(row["model"])
        if row["unchecked"] == "cancelled":
            raise _CannotTell(_UNCHECKED["cancelled"])
        if draft is None:
            return _Replayed("abstain")
        tags = self._tags(row)
        if skipped := skips(policy, tags):
            return _Replayed(skipped.action)
        if draft == "tool_call" and self._passes_calls(entry):
            return _Replayed("allow")
        if draft == "tool_call" and not (row["checked"] or row["failed"]):
            raise _CannotTell("a tool call was passed on, so it has no signals")
        if row["unchecked"]:
            raise _CannotTell(_UNCHECKED[row["unchecked"]])
        if row["failed"] and policy.on_error != self._past.policy["on_error"]:
            return _Replayed(policy.on_error)
        if row["failed"]:
            return _Replayed(row["action"], _removed(row))
        result = self._decide(row, tags, entry)
        if result.action in RELEASING and _was_ended(row):
            raise _CannotTell("the stream was ended, so the rest of the draft was not checked")
        is_newly_doubted = row["action"] in RELEASING and result.action not in RELEASING
        if draft == "tool_call" and is_newly_doubted and not row["retried"]:
            raise _CannotTell("the tool call would be doubted, and may pass at its second try")
        return result

    def _passes_calls(self, entry: Entry | None) -> bool:
        if self._policy.on_tool_call == "pass":
            return True
        if entry is None:
            raise _NeedsEntry
        names = [call.name for call in entry.draft_tool_calls]
        return bool(names) and all(map(self._policy.skips_tool, names))

    def _tags(self, row: StoredRow) -> Tags:
        if not any(rule.when.reads_tags for rule in self._policy.rules):
            return NO_TAGS
        if row["tags_json"] is None:
            raise _CannotTell("the rules need its tags, which were erased")
        return dict(json.loads(row["tags_json"]))

    def _decide(self, row: StoredRow, tags: Tags, entry: Entry | None) -> _Replayed:
        policy, calibration = self._policy, self._calibration
        signals, stopped_at = self._usable(row["signals"]), row["details"].get("wave")
        lacking = self._read.intersection(OF_THE_DRAFT.signals) - signals.keys()
        if lacking and not policy.asks_a_judge:  # these can be computed from the draft
            signals = draft_signals(_inquiry(entry, "the rules need a newer signal")) | signals
        wave = _wave_of(self._past_calibration, stopped_at)
        if calibration and wave:  # the old risk model must not stand in for the new one
            wave = _wave_of(calibration, stopped_at) or wave.model_copy(update={"risk": None})
        if calibration:
            signals = calibration.with_risk(signals, wave)
        levels = calibration.threshold if calibration else None
        try:
            verdict = decide(policy, signals, levels, tags=tags)
            if stopped_at and not self._is_settled(signals, stopped_at, wave, tags):
                raise _CannotTell("probing stopped early, too near one of the new thresholds")
            if verdict.action in BY_PART:
                verdict = self._edit(signals, wave, tags, entry)
        except CheckFailed as error:
            raise _CannotTell(self._why_absent(error, row["not_needed"])) from None
        removed = verdict.trimmed.removed if verdict.trimmed else ()
        return _Replayed(verdict.action, removed, self._past.signal_version < SIGNAL_VERSION)

    def _usable(self, signals: Signals) -> dict[str, float]:
        unusable = {*self._stale, *self._judged_differently, "risk"}
        return {name: value for name, value in signals.items() if name not in unusable}

    def _is_settled(self, signals: Signals, probes: int, wave: Wave | None, tags: Tags) -> bool:
        if wave and (calibration := self._calibration or self._past_calibration):
            return calibration.settled(self._policy, signals, wave, tags)
        return settled(self._policy, signals, probes, tags)

    def _edit(
        self, signals: Signals, wave: Wave | None, tags: Tags, entry: Entry | None
    ) -> RuleOutcome:
        """Trim or revise the stored draft. A mended text counts only if it was checked then."""

        def by_part(inquiry: Inquiry, signals: Signals, parts: Sequence[PartScore]) -> RuleOutcome:
            spans = {(part.start, part.end) for part in inquiry.reading.parts}
            if not all((part.start, part.end) in spans for part in parts if part.signals):
                raise _CannotTell("trim needs the signals of each part, and the parts differ now")
            return decide_by_part(
                self._policy,
                signals,
                [replace(part, signals=self._usable(part.signals)) for part in parts],
                inquiry.reading,
                self._calibration,
                wave,
                structured=is_structured(inquiry.request, inquiry.draft),
                calls_start=inquiry.calls_start,
                question=inquiry.request.asking,
                tags=tags,
                pending=self._read - signals.keys(),
            )

        if self._past.signal_version < _PARTS_SINCE:
            raise _CannotTell("trim needs the signals of each part, which were not stored then")
        if entry is None:
            raise _NeedsEntry
        inquiry, mended = _inquiry(entry, "trim needs the text"), entry.mended
        first = by_part(inquiry, signals, entry.parts)
        if not first.proposal:
            return first
        if not (mended and mended.draft == first.proposal.text):
            raise _CannotTell("it would be revised, and nothing has checked that mended text")
        again: Signals = self._usable(mended.signals)
        again = self._calibration.with_risk(again, wave) if self._calibration else again
        second = by_part(inquiry.about(Answer(mended.draft), is_mended=True), again, mended.parts)
        checks = entry.parts, mended.parts
        return after_second_check(first, second, *checks, inquiry.reading)

    def _why_absent(self, error: CheckFailed, not_needed: Sequence[str]) -> str:
        whys = dict.fromkeys(not_needed, "it was not needed then")
        whys |= dict.fromkeys(self._judged_differently, "another checker measured it") | self._stale
        absent = [*error.signals] if isinstance(error, Unmeasured) else []
        if "risk" in absent and self._calibration and self._calibration.risk_model:
            absent += self._calibration.risk_model.weights
        for signal in absent:
            if signal in whys:
                return f"the rules need {signal}, and {whys[signal]}"
        return f"from what is stored, {error}"

    def _difference(self, detector: str) -> str | None:
        then, now = self._past.policy, self._document
        if self._past.signal_version > SIGNAL_VERSION:
            return f"it was measured by signal version {self._past.signal_version}"
        if detector not in then["detectors"]:
            return f"{detector} was not in use"
        options, used = now["detectors"][detector], then["detectors"][detector]
        used = self._policy.detectors[detector].defaults | used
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
        if now is None or now == then or not (block := self._policy.model):
            return
        named_then = then["name"] if then else name
        is_clients_choice = name != named_then or not block.name
        is_passed_on = is_clients_choice and block.passes_on and block.allows(name)
        if not (is_passed_on or block.name in (name, named_then)):
            instead = f'not "{block.name}"' if block.name else "which `allow` does not list"
            raise _CannotTell(f'the drafts are from "{name}", {instead}')
        if then and any(now.get(key) != then.get(key) for key in ("params", "revision")):
            raise _CannotTell(f'the drafts are from "{name}" with other settings')


def _judged_by(policy: Mapping[str, Any]) -> dict[str, str]:
    """The checker, as JSON, of each detector in a policy's document that asks a judge."""
    checkers = {name: options.get("checker") for name, options in policy["detectors"].items()}
    return {
        name: json.dumps(checker, sort_keys=True)
        for name, checker in checkers.items()
        if (checker.get("name") if isinstance(checker, dict) else checker) == "model"
    }


def _removed(row: StoredRow) -> tuple[tuple[int, int], ...]:
    return tuple((start, end) for start, end in row["details"].get("removed", ()))


def _was_ended(row: StoredRow) -> bool:
    """Whether some sentences had been streamed when a rule withheld the rest."""
    is_withheld = row["mode"] == "enforce" and row["action"] not in RELEASING
    return is_withheld and row["released"] and "escalation" not in row["details"]


def _inquiry(entry: Entry | None, need: str) -> Inquiry:
    """Build an `Inquiry` around the stored draft, so that it can be analysed again."""
    if entry is None:
        raise _NeedsEntry
    if entry.stored != "text" or entry.filtered or not entry.answer:
        raise _CannotTell(f"{need}, and the draft is not stored as it was written")
    request = entry.request
    if not any(message["role"] == "user" for message in request.messages):  # a chain's prompt
        request = replace(request, messages=({"role": "user", "content": entry.question},))
    inquiry = Inquiry(request, GivenAnswerSource(entry.answer), (), math.inf)
    inquiry.draft = entry.answer
    return inquiry


def _draft_is_right(row: StoredRow) -> bool | None:
    """Return the label, unless it is about an escalated or edited answer and not the draft."""
    correct: bool | None = row["correct"]
    details = row["details"].keys()
    is_about_other = details & {"escalation", "replaced"} or (correct and "removed" in details)
    return None if is_about_other else correct


def _replayed(
    reader: Reader, rows: Iterator[StoredRow], policy: Policy, calibration: Calibration | None
) -> Iterator[tuple[StoredRow, _Replayed | _CannotTell]]:
    """Yield each row with its replayed result. Full entries are loaded only when needed."""
    replayers: dict[str, _RevisionReplayer] = {}

    def attempt(row: StoredRow, entry: Entry | None) -> _Replayed | _CannotTell:
        if (digest := row["revision_digest"]) not in replayers:
            replayers[digest] = _RevisionReplayer(reader.revision(digest), policy, calibration)
        try:
            return replayers[digest].replayed(row, entry)
        except _CannotTell as why:
            return why

    while page := {row["seq"]: row for row in islice(rows, _PAGE)}:
        results = {}
        for seq, row in page.items():
            with suppress(_NeedsEntry):
                results[seq] = attempt(row, None)
        for entry in reader.by_seq([seq for seq in page if seq not in results]):
            results[entry.seq] = attempt(page[entry.seq], entry)
        yield from ((row, results[seq]) for seq, row in page.items() if seq in results)


def _calibration_for(
    policy: Policy, calibration: Calibration | None
) -> tuple[Calibration | None, tuple[str, ...]]:
    """Return the calibration and any warning. Unlike a guard, replay accepts changed rules."""
    if calibration is None:
        if policy.calibration is None:
            return None, ()
        calibration = Calibration.load(policy.beside(policy.calibration))
    for_any_rules = calibration.valid_for.model_copy(update={"decisions": None})
    calibration.model_copy(update={"valid_for": for_any_rules}).verify(policy)
    is_void = calibration.valid_for.policy_mismatch(policy)
    note = "the certificate is not for this policy; calibrate again before you use it"
    return calibration, (note,) if is_void else ()


def _wave_of(calibration: Calibration | None, probes: int | None) -> Wave | None:
    waves = calibration.waves if calibration else ()
    return next((wave for wave in waves if wave.probes == probes), None)
