"""The policy and the judge that rows are measured by: every probe is sent, and nothing decided."""

import copy
from collections.abc import Iterator
from typing import Any

from guardrail.evaluation.needs import fallbacks, signal_in
from guardrail.judging.judge import Judge
from guardrail.policy import Policy
from guardrail.policy.spending import Budget

WAVES = (1, 3, 9)


def measuring(policy: Policy) -> Policy:
    """The policy without all that needs a calibration, or could leave a signal out.

    Only a fallback stays on demand: in use it sees none but its own requests either.
    """
    rules = list(_demands(policy))
    return policy.replace(
        rules=rules,
        measure="as_needed" if rules else "all",
        early_stopping=False,
        calibration=None,
        mode="enforce",
        sample=1,
        stream="whole",
        budget=Budget(request=policy.budget.request),
    )


def thorough(judge: Judge) -> Judge:
    """A judge of a `measuring` policy, which runs all but the fallbacks whatever its rules."""
    on_demand = fallbacks(judge.policy)
    if not on_demand:
        return judge
    named = zip(judge.policy.detectors, judge.detectors, strict=True)
    wider = copy.copy(judge)
    wider.detectors = [*judge.detectors, *(each for name, each in named if name not in on_demand)]
    return wider


def fallback_signals(policy: Policy) -> set[str]:
    """Risk is not fitted to these, or every request would have to pay for them."""
    return {signal for name in fallbacks(policy) for signal in policy.declarations[name].signals}


def waves_of(policy: Policy) -> list[int]:
    """The numbers of probes after which it is worth asking whether to go on."""
    probings = [each.probing for each in policy.declarations.values() if each.probing]
    least = max((probing.min_probes or 1 for probing in probings), default=1)
    most = max((probing.probes for probing in probings), default=0)
    return sorted({max(wave, least) for wave in WAVES if max(wave, least) * 1.5 <= most})


def _demands(policy: Policy) -> Iterator[dict[str, Any]]:
    """Rules that need a fallback where the policy's do, and never match."""
    for name, conditions in fallbacks(policy).items():
        read = (signal_in(rule.when, policy.declarations[name]) for rule in policy.rules)
        for when, signal in zip(conditions, filter(None, read), strict=True):
            never = {signal: {"below": 0}}
            yield {"when": when.model_dump(exclude_none=True) | never, "action": "allow"}
