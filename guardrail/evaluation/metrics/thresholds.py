"""Try other thresholds in a policy's own rules, with its other rules and its early stopping."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from guardrail.evaluation.metrics.summary import scored
from guardrail.evaluation.results import Metrics, RuleThresholds, ThresholdResult
from guardrail.evaluation.runner import Result, fallback_signals, measuring
from guardrail.evaluation.simulation import Observation, observe, rounds_of, simulate
from guardrail.pipeline.pipeline import Pipeline
from guardrail.policy import Policy
from guardrail.policy.rules import Rule, When

MOST_ROWS = 2000
_MOST_THRESHOLDS = 10


def tunable(policy: Policy) -> list[tuple[Rule, str]]:
    """Return each rule that alters answers above a detector's score, with that signal."""
    scores = {"risk"}.union(*(declared.signals for declared in policy.declarations.values()))
    return [
        (rule, signal)
        for rule in policy.rules
        if rule.action not in ("allow", "warn") and not rule.pass_on
        for signal in {s: None for _, s, bound in rule.when.walk() if bound.above is not None}
        if signal in scores
    ]


class Trial:
    """The first rows of an evaluation, kept so that they can be decided again."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.policy, self.calibration = policy, calibration = pipeline.policy, pipeline.calibration
        self.is_partial = False
        """Whether a threshold was left out, as it needs evidence that some row lacks."""
        never_stops = measuring(policy).replace(early_stopping=False)
        self._measuring = Pipeline(never_stops, calibration=calibration)
        self._waves = [*rounds_of(policy, calibration)]
        self._wanted = policy.signals_read - fallback_signals(policy)
        self._checked: list[tuple[Observation, bool | None]] = []
        self._unchecked: list[dict[str, Any]] = []

    async def add(self, result: Result) -> None:
        row, record, decision = result.row, result.record, result.record.decision
        if len(self._checked) + len(self._unchecked) == MOST_ROWS:
            return
        if decision.checked:
            is_complete = not (record.wave or self._wanted.intersection(decision.not_needed))
            seen = await observe(self._measuring, row, record, self._waves, is_complete=is_complete)
            self._checked.append((seen, row.known_correct))
        else:
            is_wrong = row.marked.is_wrong(decision.removed)
            self._unchecked.append(scored(decision.action, False, row.known_correct, is_wrong))

    def tables(self, overall: Metrics) -> Iterator[RuleThresholds]:
        """Yield the results for each rule whose threshold makes a difference."""
        for rule, signal in tunable(self.policy):
            curve = overall.signals[signal].risk_coverage if signal in overall.signals else ()
            spread = curve[::-1][:: len(curve) // _MOST_THRESHOLDS + 1]
            own = (bound.above for _, name, bound in rule.when.walk() if name == signal)
            levels = {p.threshold for p in spread} | {at for at in own if isinstance(at, float)}
            tried = [self._tried(rule, signal, level) for level in sorted(levels, reverse=True)]
            self.is_partial |= None in tried
            results = tuple(filter(None, tried))
            if len({(r.coverage, r.wrong_caught, r.right_altered) for r in results}) > 1:
                yield RuleThresholds(rule=str(rule.name), signal=signal, results=results)

    def _tried(self, rule: Rule, signal: str, threshold: float) -> ThresholdResult | None:
        moved = rule.model_copy(update={"when": _moved(rule.when, signal, threshold)})
        rules = tuple(moved if each is rule else each for each in self.policy.rules)
        policy = self.policy.model_copy(update={"rules": rules})
        facts = [shares | {"least_coverage": shares["coverage"]} for shares in self._unchecked]
        for row, correct in self._checked:
            if not (found := simulate(policy, self.calibration, row)).checked:
                return None
            shares = scored(found.verdict.action, True, correct, found.is_wrong)
            facts.append(shares | {"least_coverage": found.released and not found.is_assumed})
        means: dict[str, Any] = {}
        for name in ThresholdResult.model_fields.keys() - {"threshold"}:
            known = [row[name] for row in facts if row[name] is not None]
            means[name] = fmean(known) if known else None
        return ThresholdResult(threshold=threshold, **means)


def _moved(when: When, signal: str, threshold: float) -> When:
    changes: dict[str, object] = {}
    if (bound := when.bounds.get(signal)) and bound.above is not None:
        changes[signal] = bound.model_copy(update={"above": threshold})
    if when.any:
        changes["any"] = tuple(_moved(option, signal, threshold) for option in when.any)
    return when.model_copy(update=changes)
