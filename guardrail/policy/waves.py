"""When probing may stop, for a policy that has no calibration to tell it."""

import math
from collections.abc import Iterator, Mapping
from itertools import product

from guardrail.policy.decide import NO_TAGS, Tags, Unmeasured, Verdict, decide
from guardrail.policy.policy import Policy

SPREAD = 0.5
"""How far one probe's score plausibly lies from the others'. See docs/benchmarks/calls.md."""
_WAVES = (2, 3, 5, 10, 20, 40)


def waves_of(policy: Policy) -> tuple[int, ...]:
    """The numbers of probes after which the policy looks whether it can stop."""
    probings = [each.probing for each in policy.declarations.values() if each.probing]
    if not (probings and policy.early_stopping and policy.measure == "as_needed"):
        return ()
    fewest = max(each.min_probes or 0 for each in probings)
    return tuple(wave for wave in _WAVES if fewest <= wave < max(p.probes for p in probings))


def margin(asked: int, probes: int) -> float:
    """How far the rest may move a mean: the standard error s · √(1/k − 1/n) of k draws out of n."""
    return SPREAD * math.sqrt(max(0, 1 / asked - 1 / probes))


def settled(policy: Policy, signals: Mapping[str, float], asked: int, tags: Tags = NO_TAGS) -> bool:
    """Whether the caller gets the same, wherever within their margins the signals end up."""
    try:
        outcomes = {
            _outcome(decide(policy, outlook, tags=tags))
            for outlook in _outlooks(policy, signals, asked)
        }
    except Unmeasured:
        return False
    # Further probes may change which parts are cut.
    return len(outcomes) == 1 and outcomes.pop()[0] != "trim"


def _outlooks(
    policy: Policy, signals: Mapping[str, float], asked: int
) -> Iterator[dict[str, float]]:
    """A signal of the probes that has no scale from 0 to 1 has no margin, and counts as absent."""
    ends = {name: {signals[name]} for name in policy.signals_read & signals.keys()}
    for declared in policy.declarations.values():
        if declared.probing is None:
            continue
        shift = margin(asked, declared.probing.probes)
        for name in ends.keys() & set(declared.signals):
            if name in declared.unit_signals:
                ends[name] |= {max(0, signals[name] - shift), min(1, signals[name] + shift)}
            elif shift:
                del ends[name]
    for values in product(*ends.values()):
        yield {"refusal": signals.get("refusal", 0), **dict(zip(ends, values, strict=True))}


def _outcome(verdict: Verdict) -> tuple[object, ...]:
    return verdict.action, verdict.passes_on, verdict.action == "escalate" and str(verdict.rule)
