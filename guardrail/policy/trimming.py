"""Choose the parts that a `trim` rule cuts, and apply the rules to the rest. There is no I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from guardrail.base.errors import CheckFailed
from guardrail.policy.calibration import Calibration, Signals, Wave
from guardrail.policy.decide import NO_TAGS, Levels, RuleOutcome, Tags, Unmeasured, decide, holds
from guardrail.policy.policy import Policy
from guardrail.policy.rules import Rule
from guardrail.text.reading import Reading
from guardrail.text.trimming import CannotTrim, Span, Trimmed, trim
from guardrail.values.decision import RELEASING
from guardrail.values.scores import PartScore

_Scores: TypeAlias = Mapping[Span, Signals]


def decide_by_part(
    policy: Policy,
    signals: Signals,
    parts: Sequence[PartScore],
    reading: Reading,
    calibration: Calibration | None = None,
    wave: Wave | None = None,
    *,
    structured: bool = False,
    tags: Tags = NO_TAGS,
    pending: Collection[str] = (),
) -> RuleOutcome:
    """Decide, and carry out a `trim`. `structured` says that a program reads the answer.

    The rules are applied again to what is left, so trimming cannot bypass another rule.
    Each signal that is scored by part then has its highest value among the parts that are left.
    If that needs a `pending` signal, which can still be measured, `Unmeasured` is raised.
    """
    scale = _Scale(signals, calibration, wave)
    first = outcome = decide(policy, signals, scale.levels, tags=tags)
    if first.action != "trim":
        return first
    scores = _by_span(parts)
    reading = reading.with_claims({p.start: p.claims for p in parts if p.claims is not None})
    doubtful: set[Span] = set()
    applied: list[Rule] = []
    reasons: list[str] = []
    while outcome.action == "trim" and outcome.rule:
        reasons.append(outcome.reason)
        applied.append(outcome.rule)
        doubtful |= _doubtful(outcome.rule, scores, scale, tags)
        try:
            if structured:
                raise CannotTrim("the draft is JSON or a tool call")
            trimmed = trim(reading, doubtful)
        except CannotTrim as why:
            reason = " ".join([*reasons, f"It cannot be trimmed: {why}."])
            return RuleOutcome("abstain", reason, outcome.rule)
        reasons.append(f"That leaves out {len(trimmed.removed)} of {len(reading.parts)} parts.")
        scores = _left(scores, trimmed)
        rest = scale.of(_highest(scores.values(), _names(parts)))
        try:
            outcome = decide(policy, rest, scale.levels, tags=tags, skipping=applied)
        except CheckFailed as error:  # `on_error: allow` must not bring back what was cut
            if isinstance(error, Unmeasured) and any(name in pending for name in error.signals):
                raise
            outcome = RuleOutcome(policy.on_error, f"The check could not be made: {error}.")
        if outcome.action != "allow":
            reasons.append("The rest was judged again.")
    reason = " ".join(reasons if outcome.action == "allow" else [*reasons, outcome.reason])
    if outcome.action not in RELEASING:
        return replace(outcome, reason=reason, passes_on=False)
    return replace(first, reason=reason, trimmed=trimmed, caveat=outcome.message)


@dataclass(frozen=True)
class _Scale:
    """Overlays the signals of a part, or of the trimmed text, on the answer's, and adds `risk`."""

    signals: Signals
    calibration: Calibration | None
    wave: Wave | None

    @property
    def levels(self) -> Levels | None:
        return self.calibration.threshold if self.calibration else None

    def of(self, own: Signals) -> Signals:
        laid = {**self.signals, **own}
        return self.calibration.with_risk(laid, self.wave) if self.calibration else laid


def _names(parts: Sequence[PartScore]) -> set[str]:
    return {name for part in parts for name in part.signals}


def _by_span(parts: Sequence[PartScore]) -> _Scores:
    """Merge all detectors' scores by part. A part that a detector skipped scores 0 for it."""
    names = _names(parts)
    scores: dict[Span, dict[str, float]] = defaultdict(lambda: dict.fromkeys(names, 0.0))
    for part in parts:
        if part.start is not None and part.end is not None and part.signals:
            scores[part.start, part.end].update(part.signals)
    return dict(scores)


def _doubtful(rule: Rule, scores: _Scores, scale: _Scale, tags: Tags) -> set[Span]:
    """The parts for which the rule holds; or the worst, if it holds only for all together."""
    laid = {span: scale.of(own) for span, own in scores.items()}
    if found := {span for span, each in laid.items() if holds(rule.when, each, scale.levels, tags)}:
        return found
    named = [signal for _, signal, bound in rule.when.walk() if bound.above is not None]
    doubt = {span: sum(each.get(signal, 0) for signal in named) for span, each in laid.items()}
    worst = max(doubt.values(), default=None)
    return {span for span in doubt if doubt[span] == worst}


def _left(scores: _Scores, trimmed: Trimmed) -> _Scores:
    return {
        (start, end): own
        for (start, end), own in scores.items()
        if not any(first <= start and end <= last for first, last in trimmed.removed)
    }


def _highest(scores: Iterable[Signals], names: Iterable[str]) -> Signals:
    listed = list(scores)
    return {name: max((own[name] for own in listed), default=0.0) for name in names}
