"""From signals to an action. No I/O: live traffic, evaluation and replay all come through here."""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from guardrail.base.errors import CheckFailed
from guardrail.policy.policy import Policy
from guardrail.policy.rules import Rule, When
from guardrail.text.trimming import Trimmed
from guardrail.values.decision import Action

Levels: TypeAlias = Callable[[str, str], float]
"""Gives the number behind a signal's named threshold, such as p95 or certified."""

_SIDES = {"above": operator.gt, "below": operator.lt}
_MESSAGES: dict[Action, str] = {
    "warn": "This answer may be wrong. Please check it before you rely on it.",
    "trim": "Part of this answer was left out, because it could not be confirmed.",
    "abstain": "I am not sure enough to answer that.",
    "refuse": "I cannot answer that.",
    "escalate": "I am not sure enough to answer that, so a person will look at it.",
}


@dataclass(frozen=True)
class Verdict:
    action: Action
    reason: str
    rule: Rule | None = None
    passes_on: bool = False
    """The draft is a refusal, and its own words may stand in for the message."""
    trimmed: Trimmed | None = None
    """What is left after a `trim`. Only `decide_by_part` knows it."""
    caveat: str | None = None
    """The warning that a trimmed answer is still owed."""

    @property
    def to_human(self) -> bool:
        return self.action == "escalate" and not (self.rule and self.rule.target)

    @property
    def message(self) -> str | None:
        is_to_model = self.action == "escalate" and not self.to_human
        message = _MESSAGES.get("abstain" if is_to_model else self.action)
        if self.rule and self.rule.action == self.action:  # not a `trim` that came to abstain
            message = self.rule.message or message
        return f"{message} {self.caveat}" if self.caveat else message


def decide(
    policy: Policy,
    signals: Mapping[str, float],
    levels: Levels | None = None,
    *,
    skipping: Collection[Rule] = (),
) -> Verdict:
    """Apply the first rule that matches. A signal that is needed and absent fails the check."""
    misses: list[str] = []
    for rule in policy.rules:
        if rule in skipping:
            continue
        matches, facts = _test(rule.when, signals, levels)
        if matches:
            reason = f'Rule "{rule.name}" matched: {" and ".join(facts)}.'
            return Verdict(rule.action, reason, rule, rule.pass_on and signals.get("refusal") == 1)
        misses += facts
    why = "; ".join(dict.fromkeys(misses))
    return Verdict(policy.default, f"No rule matched: {why}." if why else "There are no rules.")


def holds(when: When, signals: Mapping[str, float], levels: Levels | None = None) -> bool:
    return _test(when, signals, levels)[0]


def _test(
    when: When, signals: Mapping[str, float], levels: Levels | None
) -> tuple[bool, list[str]]:
    """Whether the conditions hold, and the facts that settle it."""
    facts = []
    for signal, bound in when.bounds.items():
        value = signals.get(signal, math.nan)
        if not math.isfinite(value):
            raise CheckFailed(f"the signal {signal} could not be measured")
        for side, threshold in bound.limits.items():
            limit, shown = _resolve(signal, threshold, levels)
            if not _SIDES[side](value, limit):
                return False, [f"{signal} {value:.4g} is not {side} {shown}"]
            facts.append(f"{signal} {value:.4g} is {side} {shown}")
    if not when.any:
        return True, facts
    misses = []
    for option in when.any:
        matches, found = _test(option, signals, levels)
        if matches:
            return True, facts + found
        misses += found
    return False, misses


def _resolve(signal: str, threshold: float | str, levels: Levels | None) -> tuple[float, str]:
    if not isinstance(threshold, str):
        return threshold, f"{threshold:g}"
    if levels is None:
        raise CheckFailed(f"{threshold} of {signal} needs a calibration")
    limit = levels(signal, threshold)
    return limit, f"{limit:.4g} ({threshold})"
