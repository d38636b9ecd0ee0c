"""Whether a policy can decide on the start of a draft, as `stream: sentences` needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from guardrail.base.options import Problem
from guardrail.detectors.has_context import HAS_CONTEXT
from guardrail.policy.rules import Bound, Path, Rule, When

if TYPE_CHECKING:
    from guardrail.policy.policy import Policy

_OR_WHOLE = "or use `stream: whole`."


def check(policy: Policy) -> None:
    """Probes may serve the requests that have no context, which are then answered whole."""
    if policy.stream != "sentences":
        return
    probing = {name: each.signals for name, each in policy.declarations.items() if each.probing}
    grounds = HAS_CONTEXT in policy.signals
    conditions = [
        (rule, *condition)
        for index, rule in enumerate(policy.rules)
        for condition in _conditions(rule.when, ("rules", index, "when"), bool(probing) and grounds)
    ]
    read = {signal for _, _, signal, _ in conditions}
    for name, signals in probing.items():
        if not (grounds and policy.measure == "as_needed" and read.isdisjoint(signals)):
            raise Problem(
                f"{name} compares whole answers, so it cannot pass one sentence at a time. "
                f"Take it out, {_OR_WHOLE}",
                "stream",
            )
    for rule, path, signal, bound in conditions:
        _check_condition(policy, rule, signal, bound, path)
    for index, rule in enumerate(policy.rules):
        if rule.target:
            raise Problem(
                f"{rule.target.name} cannot take over an answer that has begun to stream. "
                f"Choose another action, {_OR_WHOLE}",
                *("rules", index, "to"),
            )


def _conditions(when: When, path: Path, has_context: bool) -> Iterator[tuple[Path, str, Bound]]:
    """Every bound; or with ``has_context``, those that can matter to a request that has one."""
    if has_context and _holds_with_context(when) is False:
        return
    yield from (((*path, signal), signal, bound) for signal, bound in when.bounds.items())
    options = when.any or ()
    if not (has_context and any(map(_holds_with_context, options))):
        for index, option in enumerate(options):
            yield from _conditions(option, (*path, "any", index), has_context)


def _holds_with_context(when: When) -> bool | None:
    """None if that turns on more than the context."""
    if (bound := when.bounds.get(HAS_CONTEXT)) is None:
        return None
    if isinstance(bound.below, int | float) and bound.below <= 1:
        return False
    is_alone = len(when.bounds) == 1 and not (when.any or when.tags) and bound.below is None
    return (is_alone and isinstance(bound.above, int | float) and bound.above < 1) or None


def _check_condition(policy: Policy, rule: Rule, signal: str, bound: Bound, path: Path) -> None:
    by_part = [name for each in policy.declarations.values() for name in each.part_signals]
    is_nothing_to_check = (signal, bound.limits) == ("checkable", {"below": 1})
    if signal in ("context_length", HAS_CONTEXT, "refusal") or is_nothing_to_check:
        return
    if signal not in by_part:
        raise Problem(
            f"{signal} is known only when the answer is whole, and by then its sentences are out. "
            f"Use a signal that is scored for each part ({', '.join(by_part) or 'add grounding'}), "
            f"{_OR_WHOLE}",
            *path,
        )
    if bound.below is not None and rule.action in ("abstain", "refuse"):
        raise Problem(
            f"{signal} can rise with every sentence, so a stream cannot end because it is low. "
            f"Take `below` out, {_OR_WHOLE}",
            *path,
        )
