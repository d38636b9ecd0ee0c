"""The thresholds in a policy's rules, as numbers, and the same rules with other thresholds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration
from guardrail.policy.rules import Path, Rule


@dataclass(frozen=True)
class Threshold:
    rule: Rule
    place: Path
    """The keys that lead to it from the list of rules."""
    signal: str
    side: str
    written: float | str
    value: float

    @property
    def key(self) -> str:
        """Its form field's name. It uses the rule's name, so links survive reordering rules."""
        return ".".join(map(str, (self.rule.name, *self.place[2:])))

    def is_crossed_by(self, value: float) -> bool:
        return value > self.value if self.side == "above" else value < self.value


def thresholds(policy: Policy, calibration: Calibration | None) -> list[Threshold]:
    def value(signal: str, written: float | str) -> float:
        if isinstance(written, str) and calibration:
            return calibration.threshold(signal, written)
        return float(written)

    return [
        Threshold(rule, (*path, side), signal, side, written, value(signal, written))
        for index, rule in enumerate(policy.rules)
        for path, signal, bound in rule.when.walk(index, "when")
        for side, written in bound.limits.items()
    ]


def rules_with(policy: Policy, changes: Mapping[Path, str]) -> list[dict[str, Any]]:
    """The rules as JSON data, with some thresholds as someone typed them."""
    rules = [
        rule.model_dump(mode="json", exclude_none=True, exclude_unset=True) for rule in policy.rules
    ]
    for (*steps, side), typed in changes.items():
        holder: Any = rules
        for step in steps:
            holder = holder[step]
        holder[side] = typed
    return rules
