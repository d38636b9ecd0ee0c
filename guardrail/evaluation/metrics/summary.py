"""Collect a few numbers from each evaluated row, and compute the policy's and signals' metrics."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from guardrail.evaluation.extra_signals import at_temperature, is_swept
from guardrail.evaluation.metrics import ranking
from guardrail.evaluation.metrics.ranking import Array, Indices, Ranking, estimate, mean, ratio
from guardrail.evaluation.results import BASELINES, CurvePoint, Metrics, SignalMetrics
from guardrail.evaluation.runner import Result
from guardrail.policy.validity import digest
from guardrail.text.words import unify
from guardrail.values.decision import RELEASING, effect_of

_COVERAGES = np.arange(1, 21) / 20
_EXAMPLES = 10


def scored(
    action: str, checked: bool, correct: bool | None, is_wrong: bool | None
) -> dict[str, Any]:
    """Say how one decision counts towards each share, or None where it does not count.

    `correct` is about the draft, and `is_wrong` about the text that is served. What a failed or
    skipped check does is not the rules' doing, so it is neither a catch nor a false alarm.
    """
    released, is_whole = action in RELEASING, action in ("allow", "warn")
    return {
        "coverage": released,
        "error_unguarded": None if correct is None else not correct,
        "error_allowed": is_wrong if released else None,
        "wrong_caught": not (released and is_wrong) if checked and correct is False else None,
        "right_altered": not is_whole if checked and correct else None,
    }


def as_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    """Turn rows into columns, with NaN where a row has no value."""
    names = dict.fromkeys(chain.from_iterable(rows))
    return {name: np.array([row.get(name) for row in rows], dtype=float) for name in names}


@dataclass
class Collector:
    """What the results have come to so far. Text is kept only for a few examples."""

    lead: str
    """The signal that orders the examples."""
    facts: list[dict[str, Any]] = field(default_factory=list)
    signals: list[Mapping[str, float]] = field(default_factory=list)
    outcomes: list[tuple[str, str]] = field(default_factory=list)
    """Each row's action and its effect, which is `missed` if an edit left the wrong text in."""
    units: list[int] = field(default_factory=list)
    """Rows with one source, image or prompt are not independent, and so share a unit."""
    groups: dict[str, list[int]] = field(default_factory=dict)
    models: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    """The errors, each with the start of what the provider said."""
    misses: list[Result] = field(default_factory=list)
    """Wrong answers that looked safest."""
    false_alarms: list[Result] = field(default_factory=list)
    """Right answers that were altered, and looked worst."""
    mended: list[Result] = field(default_factory=list)
    _spellings: dict[str, str] = field(default_factory=dict)

    def add(self, result: Result, source: str | None = None) -> None:
        row, record, decision = result.row, result.record, result.record.decision
        marked, removed, cost = row.marked, decision.removed, decision.cost
        failed, drafted = decision.error is not None, record.draft is not None
        is_wrong = marked.is_wrong(removed, record.edited if decision.replaced else None)
        facts = scored(decision.action, decision.checked, row.known_correct, is_wrong) | {
            "right_text": marked.right_text(),
            "right_text_left": marked.right_text(removed) * (decision.action in RELEASING),
            "calls": decision.calls,
            "probes": decision.probes_used,
            "tokens": decision.usage.input_tokens + decision.usage.output_tokens,
            "cost_draft": cost and cost.draft,
            "cost_checks": cost and cost.checks,
            "failed": failed,
            "passed_on": not (decision.checked or decision.error),
            "drafted": drafted,
            "given": not row.details.calls,
            "unread": bool(decision.replaced) and is_wrong is None,
            "presumed": row.made_under.is_presumed_wrong,
            "judged": result.grader is not None,
            "chosen": row.is_chosen and row.correct is not None,
        }
        if group := " ".join(unify(row.group or "").split()):
            name = self._spellings.setdefault(group.casefold().rstrip("."), group)
            self.groups.setdefault(name, []).append(len(self.facts))
        self.facts.append(facts)
        self.signals.append(decision.signals)
        effect = effect_of(decision.action, failed=failed, has_draft=drafted)
        self.outcomes.append((decision.action, "missed" if facts["error_allowed"] else effect))
        self.units.append(int(digest(source or row.image or row.prompt)[:15], 16))
        self.models.update([row.model] if row.model else [])
        self.notes.update(decision.notes)
        if decision.error:
            said = " ".join((record.failure or "").split())[:200]
            self.errors[decision.error] += 1
            self.failures[f"{decision.error}: {said}" if said else decision.error] += 1
        if is_wrong:
            self.misses = sorted([*self.misses, result], key=self._alarm)[:_EXAMPLES]
        elif facts["right_altered"]:
            worst = sorted([*self.false_alarms, result], key=self._alarm, reverse=True)
            self.false_alarms = worst[:_EXAMPLES]
        elif decision.replaced and len(self.mended) < 3 * _EXAMPLES:
            self.mended.append(result)

    def count(self, fact: str) -> int:
        """Count the rows of which a fact is true."""
        return sum(bool(facts[fact]) for facts in self.facts)

    def _alarm(self, result: Result) -> tuple[bool, float]:
        decision = result.record.decision
        return decision.action not in RELEASING, decision.signals.get(self.lead, math.inf)


def summarise(
    collector: Collector, groups: Sequence[Sequence[int]] = (), temperatures: Sequence[float] = ()
) -> list[Metrics]:
    """Compute the metrics of all rows, and then of each group."""
    facts, signals = as_columns(collector.facts), as_columns(collector.signals)
    units, wrong = np.array(collector.units), facts["error_unguarded"]
    names = [name for name in signals if not (name in BASELINES or is_swept(name))]
    # `risk` is a probability already. The others' are fitted once, on all rows.
    probabilities = {
        name: values if name == "risk" else ranking.held_out_probability(values, wrong, units)
        for name, values in signals.items()
    }
    rising = {
        name: rises(np.array([signals[each] for each in swept]))
        for name in signals
        if (swept := [at_temperature(name, t) for t in temperatures]) and set(swept) <= set(signals)
    }

    def metrics(rows: Indices) -> Metrics:
        own = {name: values[rows] for name, values in signals.items()}
        outcomes = [collector.outcomes[row] for row in rows]
        averaged = {name: facts[name][rows] for name in facts if name in Metrics.model_fields}
        left, written = (facts[name][rows, None] for name in ("right_text_left", "right_text"))
        tsu = _means({name: values[rows] for name, values in rising.items()}, units[rows])

        def effects(share: str) -> Counter[str]:
            return Counter(outcomes[at][1] for at in np.flatnonzero(~np.isnan(averaged[share])))

        return Metrics(
            rows=len(rows),
            labelled=(~np.isnan(wrong[rows])).sum(),
            failed=averaged.pop("failed").sum(),
            actions=Counter(action for action, _ in outcomes),
            wrong_drafts=effects("wrong_caught"),
            right_drafts=effects("right_altered"),
            right_text_kept=estimate(lambda w: ratio(w @ left, w @ written), units[rows])[0],
            signals={
                name: measure(name, own, probabilities[name][rows], wrong[rows], units[rows])
                if name in own
                else SignalMetrics()
                for name in (*names, *BASELINES)
            },
            tsu={name: share for name, share in tsu.items() if share},
            **_means(averaged, units[rows]),
        )

    return [metrics(np.array(rows)) for rows in (range(len(units)), *groups)]


def rises(values: Array) -> Array:
    """For values (temperatures × rows): 1 where v(t₁) < … < v(tₖ), else 0; NaN if one is absent.

    Its mean is TSU, from Song et al., arXiv 2506.09684.
    """
    steps = np.diff(values, axis=0)
    return np.where(np.isnan(steps).any(axis=0), np.nan, (steps > 1e-12).all(axis=0))


def measure(
    name: str, signals: Mapping[str, Array], probability: Array, wrong: Array, units: Indices
) -> SignalMetrics:
    """Measure how well one of the signals ranks the wrong rows above the right ones."""
    ranked = Ranking(values := signals[name], wrong)
    if not len(ranked.rows):
        return SignalMetrics()
    whole = ranked.tally(np.ones((1, len(wrong))))
    right_kept, wrong_kept = whole.right[0].cumsum(), whole.wrong[0].cumsum()
    coverage = (right_kept + wrong_kept) / len(ranked.rows)
    # The level that reaches each coverage, and the level before each large tie.
    reaching = np.searchsorted(coverage, _COVERAGES - 1e-9)
    cuts = np.union1d(reaching, np.flatnonzero(np.diff(coverage) > _COVERAGES[0]))
    pairs = {}
    for baseline in (each for each in BASELINES if each != name and each in signals):
        shared = np.where(np.isnan(values + signals[baseline]), np.nan, wrong)
        if not np.isnan(shared).all():
            pairs[baseline] = Ranking(values, shared), Ranking(signals[baseline], shared)

    def statistic(weights: Array) -> Array:
        tally = ranked.tally(weights)
        ranks = [f(tally) for f in (ranking.auroc, ranking.prr_precision, ranking.prr_rejection)]
        gains = [
            ranking.auroc(ours.tally(weights)) - ranking.auroc(theirs.tally(weights))
            for ours, theirs in pairs.values()
        ]
        brier = mean(weights, (probability - wrong) ** 2)
        return np.column_stack([*ranks, brier, *gains, ranking.error_up_to(tally, cuts)])

    auroc, precision, rejection, brier, *rest = estimate(statistic, units)
    levels = [*ranked.levels, math.inf]
    curve = (
        CurvePoint(
            coverage=coverage[at],
            threshold=_round_between(levels[at], levels[at + 1]),
            error=error,
            right_lost=right_kept[-1] - right_kept[at],
            wrong_served=wrong_kept[at],
        )
        for at, error in zip(cuts, rest[len(pairs) :], strict=True)
        if error
    )
    return SignalMetrics(
        rows=len(ranked.rows),
        auroc=auroc,
        prr_precision=precision,
        prr_rejection=rejection,
        brier=brier,
        auroc_gain={baseline: gain for baseline, gain in zip(pairs, rest, strict=False) if gain},
        risk_coverage=tuple(curve),
    )


def _means(quantities: Mapping[str, Array], units: Indices) -> dict[str, Any]:
    if not quantities:
        return {}
    table = np.column_stack(list(quantities.values()))
    return dict(zip(quantities, estimate(lambda w: mean(w, table), units), strict=True))


def _round_between(low: float, high: float) -> float:
    """A number with few digits in [low, high), so that it works in a policy as it is printed."""
    rounded = (math.ceil(low * 10**digits) / 10**digits for digits in range(2, 13))
    return next((each for each in rounded if low <= each < high), low)
