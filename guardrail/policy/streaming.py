"""Whether a policy can decide on the start of a draft, as `stream: sentences` needs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from guardrail.base.options import Problem
from guardrail.policy.rules import Bound, Path, Rule

if TYPE_CHECKING:
    from guardrail.policy.policy import Policy

_OR_WHOLE = "or use `stream: whole`."


def check(policy: Policy) -> None:
    if policy.stream != "sentences":
        return
    for name, declaration in policy.declarations.items():
        if declaration.probing:
            raise Problem(
                f"{name} compares whole answers, so it cannot pass one sentence at a time. "
                f"Take it out, {_OR_WHOLE}",
                "stream",
            )
    for index, rule in enumerate(policy.rules):
        if rule.target:
            raise Problem(
                f"{rule.target.name} cannot take over an answer that has begun to stream. "
                f"Choose another action, {_OR_WHOLE}",
                *("rules", index, "to"),
            )
        for path, signal, bound in rule.when.walk("rules", index, "when"):
            _check_condition(policy, rule, signal, bound, path)


def _check_condition(policy: Policy, rule: Rule, signal: str, bound: Bound, path: Path) -> None:
    by_part = [name for each in policy.declarations.values() for name in each.part_signals]
    is_nothing_to_check = (signal, bound.limits) == ("checkable", {"below": 1})
    if signal in ("context_length", "has_context", "refusal") or is_nothing_to_check:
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
