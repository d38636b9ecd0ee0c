"""From signals to an action, and whether more probes could still change that action.

There is no I/O here: live traffic, evaluation and replay all decide through these functions.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, product
from types import MappingProxyType
from typing import TypeAlias

from guardrail.base.errors import CheckFailed
from guardrail.detectors.draft import HAS_CONTEXT
from guardrail.policy.policy import Policy
from guardrail.policy.rules import Rule, When, tag_value
from guardrail.text.trimming import Span, Trimmed
from guardrail.values.decision import BY_PART, RELEASING, Action

Levels: TypeAlias = Callable[[str, str], float]
"""Gives the number behind a signal's named threshold, such as p95 or certified."""
Tags: TypeAlias = Mapping[str, str]
NO_TAGS: Tags = MappingProxyType({})
_Truth: TypeAlias = tuple[bool | None, list[str]]
"""Whether conditions hold, and the facts that settle it; or None, and the signals that would."""

_SIDES = {"above": operator.gt, "below": operator.lt}
_MESSAGES: dict[Action, str] = {
    "warn": "This answer may be wrong. Please check it before you rely on it.",
    "trim": "Part of this answer was left out, because it could not be confirmed.",
    "abstain": "I am not sure enough to answer that.",
    "refuse": "I cannot answer that.",
    "escalate": "I am not sure enough to answer that, so a person will look at it.",
}


@dataclass(frozen=True)
class RuleOutcome:
    """The action that a policy's rules chose, and why."""

    action: Action
    reason: str
    rule: Rule | None = None
    passes_on: bool = False
    """The draft is a refusal, and its own words may stand in for the message."""
    trimmed: Trimmed | None = None
    """The text after a `trim` or a `revise`. `decide` alone does not know it."""
    caveat: str | None = None
    """The message of a `warn` that still applies to the trimmed answer."""
    proposal: Trimmed | None = None
    """Under `revise`, the draft with its replacements. Nothing has checked that text, so the rest
    of this outcome is what `trim` would do, which stands unless the proposal passes its check."""
    doubtful: frozenset[Span] = frozenset()
    """The parts that the rules were about, if they cut or withheld the draft."""
    matched: "RuleOutcome | None" = None
    """After a cut, or a failed one, the outcome of the rule that asked for it."""

    @property
    def releases(self) -> bool:
        return self.action in RELEASING

    @property
    def to_human(self) -> bool:
        return self.action == "escalate" and not (self.rule and self.rule.target)

    @property
    def message(self) -> str | None:
        is_to_model = self.action == "escalate" and not self.to_human
        message = _MESSAGES.get("abstain" if is_to_model else self.action)
        if self.trimmed and self.trimmed.removed != self.trimmed.replaced:
            message = _MESSAGES["trim"]
        if self.rule and (self.trimmed or self.rule.action == self.action):  # not a failed cut
            message = self.rule.message or message
        return " ".join(dict.fromkeys(filter(None, (message, self.caveat)))) or None


class Unmeasured(CheckFailed):
    """The action depends on signals that were not measured. Any one of them may decide it."""

    def __init__(self, *signals: str) -> None:
        super().__init__(*signals)
        self.signals = signals

    def __str__(self) -> str:
        return f"the signal {self.signals[0]} could not be measured"


def decide(
    policy: Policy,
    signals: Mapping[str, float],
    levels: Levels | None = None,
    *,
    tags: Tags = NO_TAGS,
    skipping: Collection[Rule] = (),
) -> RuleOutcome:
    """Apply the first rule that matches. A signal that is needed and absent fails the check."""
    misses: list[str] = []
    for rule in policy.rules:
        if rule in skipping:
            continue
        matches, facts = _test(rule.when, signals, levels, tags)
        if matches is None:
            raise Unmeasured(*facts)
        if matches:
            reason = f'Rule "{rule.name}" matched: {" and ".join(facts)}.'
            return RuleOutcome(
                rule.action, reason, rule, rule.pass_on and signals.get("refusal") == 1
            )
        misses += facts
    why = "; ".join(dict.fromkeys(misses))
    return RuleOutcome(policy.default, f"No rule matched: {why}." if why else "There are no rules.")


def holds(
    when: When, signals: Mapping[str, float], levels: Levels | None = None, tags: Tags = NO_TAGS
) -> bool:
    matches, facts = _test(when, signals, levels, tags)
    if matches is None:
        raise Unmeasured(*facts)
    return matches


def skips(policy: Policy, tags: Tags) -> RuleOutcome | None:
    """The outcome, if the request's tags settle it before anything is measured."""
    if not any(rule.when.reads_tags for rule in policy.rules):
        return None
    try:
        outcome = decide(policy, {}, tags=tags)
    except Unmeasured:
        return None
    return outcome if outcome.rule or policy.measure == "as_needed" else None


def open_questions(
    policy: Policy, signals: Mapping[str, float], levels: Levels | None, tags: Tags
) -> Iterator[list[str]]:
    """Yield the missing signals of each rule that may still be reached and match."""
    for rule in policy.rules:
        matches, facts = _test(rule.when, signals, levels, tags)
        if matches is None:
            yield facts
        elif matches and rule.action not in BY_PART:
            return


def spared(policy: Policy, tags: Tags, has_context: float) -> set[str]:
    """Return the detectors that make calls and that no rule needs for this kind of request."""
    read = policy.signals_read
    wanted = set(chain(*open_questions(policy, {HAS_CONTEXT: has_context}, None, tags)))
    return {
        name
        for name, each in policy.declarations.items()
        if each.makes_calls
        and not read.isdisjoint(each.signals)
        and wanted.isdisjoint([*each.signals, "risk"])
    }


def _test(when: When, signals: Mapping[str, float], levels: Levels | None, tags: Tags) -> _Truth:
    """Evaluate a rule's conditions. One that fails decides, even if other signals are missing."""
    truths = [_has_tag(key, values, tags) for key, values in (when.tags or {}).items()]
    truths += [
        _compare(signal, signals.get(signal, math.nan), side, threshold, levels)
        for signal, bound in when.bounds.items()
        for side, threshold in bound.limits.items()
    ]
    if when.any:
        options = [_test(option, signals, levels, tags) for option in when.any]
        truths.append(_combined(options, settled_by=True))
    return _combined(truths, settled_by=False)


def _combined(truths: list[_Truth], *, settled_by: bool) -> _Truth:
    for truth in truths:
        if truth[0] is settled_by:
            return truth
    if absent := [name for matches, names in truths if matches is None for name in names]:
        return None, absent
    return not settled_by, [fact for _, facts in truths for fact in facts]


def _has_tag(key: str, values: tuple[str, ...], tags: Tags) -> _Truth:
    """Test a tag. The reason quotes the policy's values only: a caller's tag may be personal."""
    matches = key in tags and tag_value(tags[key]) in values
    return matches, [f"the tag {key} is {'' if matches else 'not '}{' or '.join(values)}"]


def _compare(
    signal: str, value: float, side: str, threshold: float | str, levels: Levels | None
) -> _Truth:
    if not math.isfinite(value):
        return None, [signal]
    if not isinstance(threshold, str):
        limit, shown = threshold, f"{threshold:g}"
    elif levels:
        limit = levels(signal, threshold)
        shown = f"{limit:.4g} ({threshold})"
    else:
        raise CheckFailed(f"{threshold} of {signal} needs a calibration")
    matches = bool(_SIDES[side](value, limit))
    return matches, [f"{signal} {value:.4g} is {'' if matches else 'not '}{side} {shown}"]


SPREAD = 0.5
"""The assumed standard deviation of the probes' scores, for early stopping.

It is the largest standard deviation that values from 0 to 1 can have. On the development half of
`gpt35_paraphrased` it matched the action of all five probes for 97.8% of answers, with 2.86 probes.
"""
_WAVES = (2, 3, 5, 10, 20, 40)


def waves_of(policy: Policy) -> tuple[int, ...]:
    """Return the probe counts at which the policy checks whether it can stop early."""
    probings = [each.probing for each in policy.declarations.values() if each.probing]
    if not (probings and policy.early_stopping and policy.measure == "as_needed"):
        return ()
    fewest = max(each.min_probes or 0 for each in probings)
    return tuple(wave for wave in _WAVES if fewest <= wave < max(p.probes for p in probings))


def settled(policy: Policy, signals: Mapping[str, float], asked: int, tags: Tags = NO_TAGS) -> bool:
    """Whether probing can stop: the outcome is the same anywhere within the signals' margins.

    After k of n probes, the margin of a mean is its standard error, s · √(1/k − 1/n). A probing
    detector's signal that does not run from 0 to 1 has no margin, and counts as not measured.
    """
    ends = {name: {signals[name]} for name in policy.signals_read & signals.keys()}
    for declared in policy.declarations.values():
        if declared.probing is None:
            continue
        margin = SPREAD * math.sqrt(max(0, 1 / asked - 1 / declared.probing.probes))
        for name in ends.keys() & set(declared.signals):
            if name in declared.unit_signals:
                ends[name] |= {max(0, signals[name] - margin), min(1, signals[name] + margin)}
            elif margin:
                del ends[name]
    refusal = {"refusal": signals.get("refusal", 0)}
    cases = (refusal | dict(zip(ends, values, strict=True)) for values in product(*ends.values()))
    return decides_alike(policy, cases, None, tags)


def decides_alike(
    policy: Policy, cases: Iterable[Mapping[str, float]], levels: Levels | None, tags: Tags
) -> bool:
    """Whether all these values that the signals may end up with lead to the same outcome."""
    try:
        outcomes = [decide(policy, signals, levels, tags=tags) for signals in cases]
    except CheckFailed:
        return False
    effects = {(o.action, o.passes_on, str(o.rule and o.rule.target)) for o in outcomes}
    # Further probes may change which parts are cut.
    return len(effects) == 1 and outcomes[0].action not in BY_PART
