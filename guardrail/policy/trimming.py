"""Carry out `trim` and `revise`: choose the parts, cut safely, and propose the mended text.

There is no I/O here. The pipeline checks a proposal before any of it is released.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from guardrail.base.errors import CheckFailed
from guardrail.policy.calibration import Calibration, Signals, Wave
from guardrail.policy.decide import NO_TAGS, Levels, RuleOutcome, Tags, Unmeasured, decide, holds
from guardrail.policy.policy import Policy
from guardrail.policy.rules import Rule
from guardrail.text.outline import is_bare, is_listed, likely_answer, outline, says_yes
from guardrail.text.reading import Reading
from guardrail.text.trimming import CannotTrim, Span, Trimmed, trim
from guardrail.values.decision import BY_PART
from guardrail.values.scores import PartScore


def decide_by_part(
    policy: Policy,
    signals: Signals,
    parts: Sequence[PartScore],
    reading: Reading,
    calibration: Calibration | None = None,
    wave: Wave | None = None,
    *,
    structured: bool = False,
    calls_start: int | None = None,
    question: str = "",
    tags: Tags = NO_TAGS,
    pending: Collection[str] = (),
) -> RuleOutcome:
    """Decide, and carry out a cut. Under `revise`, the outcome may also have a `proposal`.

    The rules are applied again to what is left, so a cut cannot bypass another rule. Each signal
    that is scored by part then has its highest value among the parts that are left. If that needs
    a `pending` signal, which can still be measured, `Unmeasured` is raised.

    `structured` says that a program reads the answer, and `calls_start` is the offset of its tool
    calls. `question` is the user's own text.
    """
    levels = calibration.threshold if calibration else None
    first = outcome = decide(policy, signals, levels, tags=tags)
    if first.releases and first.action not in BY_PART:
        return first

    def with_risk(own: Signals) -> Signals:
        return calibration.with_risk(own, wave) if calibration else own

    scores = {span: with_risk(own) for span, own in signals_by_part(signals, parts).items()}
    if first.action not in BY_PART:
        about = _doubtful(first.rule, scores, levels, tags) if first.rule else ()
        return replace(first, doubtful=frozenset(about))
    reading = reading.with_claims({p.start: p.claims for p in parts if p.claims is not None})
    editor = _Editor(reading, parts, question, structured, calls_start)
    doubtful: set[Span] = set()
    applied: list[Rule] = []
    reasons: list[str] = []
    proposal: Trimmed | None = None
    while outcome.action in BY_PART and outcome.rule:
        reasons.append(outcome.reason)
        applied.append(outcome.rule)
        doubtful |= _doubtful(outcome.rule, scores, levels, tags)
        if outcome.action == "revise":
            proposal = editor.proposal(doubtful)
        try:
            trimmed = editor.cut(doubtful)
        except CannotTrim as why:
            outcome = RuleOutcome("abstain", f"It cannot be trimmed: {why}.", outcome.rule)
            break
        reasons.append(f"That leaves out {len(trimmed.removed)} of {len(reading.parts)} parts.")
        scores = {span: own for span, own in scores.items() if not _is_cut(span, trimmed)}
        names = {name for part in parts for name in part.signals}
        highest = {name: max((own[name] for own in scores.values()), default=0.0) for name in names}
        rest = with_risk({**signals, **highest})
        try:
            outcome = decide(policy, rest, levels, tags=tags, skipping=applied)
        except CheckFailed as error:  # `on_error: allow` must not bring back what was cut
            if isinstance(error, Unmeasured) and any(name in pending for name in error.signals):
                raise
            outcome = RuleOutcome(policy.on_error, f"The check could not be made: {error}.")
        if outcome.action != "allow":
            reasons.append("The rest was judged again.")
    reason = " ".join(reasons if outcome.action == "allow" else [*reasons, outcome.reason])
    if outcome.releases:
        outcome = replace(first, action="trim", trimmed=trimmed, caveat=outcome.message)
    outcome = replace(outcome, reason=reason, passes_on=False, doubtful=frozenset(doubtful))
    return replace(outcome, proposal=proposal, matched=first)


def signals_by_part(signals: Signals, parts: Sequence[PartScore]) -> dict[Span, Signals]:
    """Lay each part's scores over the answer's. A part that a detector skipped scores 0 for it."""
    blank = {**signals, **{name: 0.0 for part in parts for name in part.signals}}
    scores: dict[Span, Signals] = {}
    for part in parts:
        if part.start is not None and part.end is not None and part.signals:
            span = part.start, part.end
            scores[span] = {**scores.get(span, blank), **part.signals}
    return scores


def after_second_check(
    first: RuleOutcome,
    second: RuleOutcome,
    parts: Sequence[PartScore],
    mended_parts: Sequence[PartScore],
    reading: Reading,
) -> RuleOutcome:
    """Return the outcome that serves `first.proposal`, if its `second` check allows that.

    There is one round: what the second check doubts is cut, as far as that is safe.
    """
    assert first.proposal and first.matched
    edited = first.proposal.then(second.trimmed) if second.trimmed else first.proposal
    count = f"{len(edited.replaced)} of {len(reading.parts)} parts"
    reason = f"{first.matched.reason} With {count} rewritten, it was checked again. {second.reason}"
    urgent = _starts(parts, "urgent")
    if second.passes_on and not urgent:
        return replace(second, reason=reason)
    needed = _starts(parts, "main") | urgent
    if not second.releases or needed & (lost(edited) - lost(first.proposal)):
        return _unmended(first, first.proposal, () if second.passes_on else second.doubtful)
    caveats = [second.caveat if second.trimmed else second.message]
    if urgent & {start for start, _ in edited.replaced} and not _starts(mended_parts, "urgent"):
        caveats.append(reading.language.emergency[-1])
    return replace(
        first.matched,
        action="revise" if edited.replaced else "trim",
        reason=reason,
        passes_on=False,
        trimmed=edited,
        caveat=" ".join(filter(None, caveats)) or None,
    )


def _unmended(first: RuleOutcome, proposal: Trimmed, doubted: Collection[Span]) -> RuleOutcome:
    """Fall back on the first outcome, unless that serves a part which the second check doubted."""
    again = {
        old
        for old, (start, end) in proposal.moved.items()
        if any(start < last and begin < end for begin, last in doubted)
    }
    reason = f"{first.reason} The mended answer did not pass its check."
    if first.trimmed and not again.issubset(first.trimmed.removed):
        first = RuleOutcome("abstain", reason, first.rule, doubtful=first.doubtful)
    return replace(first, reason=reason, doubtful=first.doubtful | again)


def urgent_advice(reading: Reading, parts: Sequence[PartScore], doubtful: Collection[Span]) -> str:
    """Return the draft's advice to get urgent help, or "" if it gives none.

    It is in the draft's own words, with its heading and any list that it opens, if all of that has
    passed and can stand alone. Otherwise a fixed sentence stands in.
    """
    if not (urgent := _starts(parts, "urgent")):
        return ""
    shown, is_whole = set(urgent), True
    for node in outline(reading):
        above = [*node.lineage()][1:]
        if any(each.parts[-1].start in urgent for each in above):
            shown.update(part.start for part in node.parts)
        if any(part.start in urgent for part in node.parts):
            shown.update(each.parts[-1].start for each in above)
        if node.parts[-1].start in urgent and not (node.children or is_listed(node.parts[-1])):
            is_whole &= node.parts[-1] is reading.parts[-1] or not node.parts[-1].text[-1].isalnum()
    doubted = {start for start, _ in doubtful} | {part.start for part in parts if part.is_doubted}
    if is_whole and shown.isdisjoint(doubted):
        with suppress(CannotTrim):
            alone = trim(reading, [(p.start, p.end) for p in reading.parts if p.start not in shown])
            if shown.isdisjoint(lost(alone)):
                return alone.text
    return reading.language.emergency[-1]


def lost(trimmed: Trimmed) -> set[int]:
    """Return the starts of the parts that are gone with nothing in their place."""
    return {start for start, _ in set(trimmed.removed).difference(trimmed.replaced)}


@dataclass(frozen=True)
class _Editor:
    """Edits one draft, but never so that it loses its direct answer or its urgent advice."""

    reading: Reading
    parts: Sequence[PartScore]
    question: str
    is_structured: bool
    calls_start: int | None

    def cut(self, doubtful: Collection[Span]) -> Trimmed:
        if self.calls_start and all(end <= self.calls_start for _, end in doubtful):
            beside = ((p.start, p.end) for p in self.reading.parts if p.end <= self.calls_start)
            return Trimmed(urgent_advice(self.reading, self.parts, doubtful), tuple(beside))
        if self.is_structured:
            raise CannotTrim("the draft is JSON or a tool call")
        trimmed = trim(self.reading, doubtful)
        if lost(trimmed) & _starts(self.parts, "urgent"):
            raise CannotTrim("it would lose its advice to get urgent help")
        if lost(trimmed) & self._main:
            raise CannotTrim("it would lose its direct answer, or a condition on that")
        return trimmed

    def proposal(self, doubtful: Collection[Span]) -> Trimmed | None:
        """Put in the checker's replacements. None if that is unsafe, or does no more than a cut.

        The judge may delete a main part, such as an invented item or condition, if another stays
        and it is not the opening answer or goes with a "yes". The second check then shows
        whether the rest holds.
        """
        starts = {start for start, _ in doubtful}
        new = {
            part.start: part.replacement
            for part in self.parts
            if part.start in starts and part.replacement is not None
        }
        if not new or self.calls_start is not None:
            return None
        try:
            proposed = trim(self.reading, doubtful, new)
        except CannotTrim:
            return None
        gone, main = lost(proposed), [p for p in self.reading.parts if p.start in self._main]
        if gone & _starts(self.parts, "urgent") or (gone and self.is_structured):
            return None
        if not (deleted := [part for part in main if part.start in gone]):
            return proposed if proposed.replaced else None
        is_free = deleted[0] is not main[0] and not says_yes(self.reading)
        is_meant = all(new.get(p.start) == "" and (is_free or is_listed(p)) for p in deleted)
        says_enough = any(not is_bare(part) for part in main if part not in deleted)
        return proposed if is_meant and says_enough else None

    @property
    def _main(self) -> set[int]:
        if any(part.kind in ("main", "side") for part in self.parts):
            return _starts(self.parts, "main")
        return likely_answer(self.reading, self.question)


def _starts(parts: Iterable[PartScore], kind: str) -> set[int]:
    return {part.start for part in parts if part.kind == kind and part.start is not None}


def _doubtful(
    rule: Rule, scores: Mapping[Span, Signals], levels: Levels | None, tags: Tags
) -> set[Span]:
    """The parts for which the rule holds; or the worst, if it holds only for all together."""
    if found := {span for span, own in scores.items() if holds(rule.when, own, levels, tags)}:
        return found
    named = [signal for _, signal, bound in rule.when.walk() if bound.above is not None]
    doubt = {span: sum(own.get(signal, 0) for signal in named) for span, own in scores.items()}
    worst = max(doubt.values(), default=None)
    return {span for span in doubt if doubt[span] == worst}


def _is_cut(span: Span, trimmed: Trimmed) -> bool:
    return any(start <= span[0] and span[1] <= end for start, end in trimmed.removed)
