"""From samples to a calibration: split them, fit to one part, and certify on the other."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

from scipy.stats import mannwhitneyu

from guardrail.base.errors import InputError, NotCertified
from guardrail.calibration.certifying import Goal, certified, forecast
from guardrail.calibration.fitting import FEWEST_ROWS, WAVES, baselines, fit, waves_of
from guardrail.calibration.learn_then_test import fewest_released
from guardrail.calibration.samples import SPOT_CHECKS, Sample, observe
from guardrail.evaluation.runner import fallback_signals, measuring, score
from guardrail.evaluation.simulation import Observation
from guardrail.pipeline.pipeline import Pipeline
from guardrail.policy import Policy, instructions
from guardrail.policy.calibration import Calibration
from guardrail.policy.validity import Settings, ValidFor, deciding_settings, digest
from guardrail.values.decision import BY_PART

_FOLDS = 5
_FITTED_SHARE = 1 / 4  # a risk model has few parameters, and a certificate needs many rows
_ROWS_PER_SOURCE = 3  # with fewer, the exact test on one row of each is about as strong
_ENOUGH_ROWS = 100


async def learn(
    policy: Policy,
    samples: Sequence[Sample],
    goal: Goal,
    model: str | None,
    *,
    recorded: bool,
    settings: Settings | None = None,
) -> Calibration:
    """Make a calibration. Tool calls that the policy passes unchecked take no part in it."""
    drafted = [sample for sample in samples if sample.record.draft]
    usable = [s for s in drafted if s.record.decision.checked or s.record.decision.error]
    fitting, testing = split(usable, goal)
    _check_enough(policy, samples, fitting, testing, goal)
    valid_for = ValidFor.of(
        policy,
        model=model,
        recorded=recorded,
        decisions=deciding_settings(policy) if goal.max_error else None,
        settings=settings,
        instructions=instructions.templates(sample.record.request for sample in usable),
    )

    # Each row is measured with baselines from other folds, or the percentiles would be too low.
    units, fitted_rows = sorted({sample.unit for sample in fitting}), []
    folds = [set(units[fold::_FOLDS]) for fold in range(_FOLDS)]
    rests = [[sample for sample in fitting if sample.unit not in held] for held in folds]
    learned = baselines(policy, [fitting, *rests], goal.prior)
    blank, *others = (Calibration(version=1, valid_for=valid_for, baselines=b) for b in learned)
    for held, other in zip(folds, others, strict=True):
        fitted_rows += await _observe(policy, other, [s for s in fitting if s.unit in held])
    tested = zip(testing, await _observe(policy, blank, testing), strict=True)
    tested_rows = [replace(row, correct=sample.tested_label) for sample, row in tested]
    made = conclude(policy, blank, fitted_rows, tested_rows, goal)
    if policy.measure == "as_needed" and waves_of(policy):
        shown = testing or [sample for sample in fitting if sample.is_random]
        made = await _with_calls_counted(policy, made, shown)
    return made.model_copy(update={"remarks": (*made.remarks, *_remarks(policy, samples, made))})


def conclude(
    policy: Policy,
    blank: Calibration,
    fitting: Sequence[Observation],
    testing: Sequence[Observation],
    goal: Goal,
) -> Calibration:
    """Fit, certify and forecast from measured rows. This is the statistical part of `learn`."""
    checked = [row for row in fitting if row.signals is not None]
    by_part = any(rule.action in BY_PART and "risk" in rule.signals for rule in policy.rules)
    made = fit(blank, checked, by_part=by_part, ignoring=fallback_signals(policy))
    if not made.risk_model and (goal.max_error or "risk" in policy.signals_read):
        raise InputError(
            f"risk needs {FEWEST_ROWS} labelled questions or images that have all its signals. "
            "Give each row its accepted `answers`, or a `response` and `correct`."
        )
    shown = testing or [row for row in fitting if row.is_random]
    warnings = tuple(_at_chance(made, shown))
    try:
        made = certified(made, policy, fitting, testing, goal) if goal.max_error else made
    except NotCertified as error:
        raise explained(error, warnings) from None
    made.verify(policy)
    return made.model_copy(update={"expected": forecast(policy, made, shown), "remarks": warnings})


def split(samples: Sequence[Sample], goal: Goal) -> tuple[list[Sample], list[Sample]]:
    """Split into fitting and test samples. The test has one row per unit, or whole sources.

    The draw depends on the seed and the rows' names alone: never on a label, a signal or the order.
    """
    if goal.max_error is None:
        return list(samples), []
    eligible = [s for s in samples if s.is_random and s.tested_label is not None]
    eligible.sort(key=lambda s: [digest(f"{goal.seed} {name}") for name in (s.unit, s.row.id)])
    drawn = list({sample.unit: sample for sample in eligible}.values())
    labelled = accumulate(sample.row.correct is not None for sample in drawn)
    enough = 1 + sum(count < FEWEST_ROWS for count in labelled)  # some may wait for their labels
    testing = drawn[max(enough, math.ceil(len(drawn) * _FITTED_SHARE)) :]
    held = {sample.unit for sample in testing}
    whole = [sample for sample in eligible if sample.unit in held]
    if sum(sample.has_source for sample in whole) >= _ROWS_PER_SOURCE * len(held):
        testing = whole
    return [sample for sample in samples if sample.unit not in held], testing


def explained(error: NotCertified, causes: Sequence[str]) -> NotCertified:
    """Put the likely causes before the error's message."""
    if causes:
        error.message = ". ".join([*causes, error.message[0].upper() + error.message[1:]])
        error.args = (error.message,)
    return error


def _at_chance(calibration: Calibration, rows: Sequence[Observation]) -> Iterator[str]:
    """Warn unless wrong drafts clearly have a higher risk than right ones (Mann-Whitney, 5%)."""
    risks = [(calibration.with_risk(row.signals or {}).get("risk"), row.correct) for row in rows]
    wrong, right = ([r for r, c in risks if r is not None and c is kind] for kind in (False, True))
    if min(len(wrong), len(right)) < FEWEST_ROWS:
        return
    if not mannwhitneyu(wrong, right, alternative="greater").pvalue < 0.05:
        yield (
            "the signals do no better than chance at finding wrong answers, so no threshold will "
            f"improve on the {len(wrong) / len(wrong + right):.0%} that are wrong with no guard"
        )


def _check_enough(
    policy: Policy,
    samples: Sequence[Sample],
    fitting: Sequence[Sample],
    testing: Sequence[Sample],
    goal: Goal,
) -> None:
    random = [sample for sample in samples if sample.is_random]
    if goal.max_error and not testing and any(s.tested_label is not None for s in random):
        units = len({sample.unit for sample in random if sample.row.correct is not None})
        tested = fewest_released(goal.max_error, goal.confidence)
        more = max(math.ceil(tested / (1 - _FITTED_SHARE)), tested + FEWEST_ROWS) - units
        if more > 0:
            raise NotCertified(
                f"nothing can be certified from {units} labelled questions, images or sources. A "
                f"target of {goal.max_error * 100:g}% needs {more:,} more even if none is wrong.",
                more_rows=more,
            )
    checked = [sample for sample in fitting if sample.record.decision.checked]
    if (count := len({sample.unit for sample in checked if sample.is_random})) < FEWEST_ROWS:
        causes = [f"Of the {len(samples):,} rows, any that repeat a question count once."]
        if chosen := len(samples) - len(random):
            causes.append(
                f"{chosen:,} are not spot checks, and only help to fit risk. {SPOT_CHECKS}"
            )
        if errors := [*filter(None, (sample.record.decision.error for sample in samples))]:
            causes.append(f"{len(errors):,} failed, the first with: {errors[0]}")
        raise InputError(
            f"a calibration needs at least {FEWEST_ROWS} different questions or images of ordinary "
            f"traffic that can be checked, and has {count}. {' '.join(causes)}"
        )
    probed = (s.record.probes for s in samples if s.record.decision.checked)
    counts = [*filter(None, (max((p.wording for p in each), default=0) for each in probed))]
    most = max(counts, default=0)
    if sum(count in (*WAVES, 2) and count < most for count in counts) > len(counts) / 4:
        raise InputError(
            "these rows were recorded with early stopping, so most of their probes are missing. "
            "Calibrate on the questions themselves, or record with `early_stopping: false`."
        )


async def _observe(
    policy: Policy, calibration: Calibration, samples: Sequence[Sample]
) -> list[Observation]:
    fitted = calibration if calibration.baselines else None
    pipeline = Pipeline(measuring(policy), calibration=fitted)
    return [await observe(pipeline, sample, waves_of(policy)) for sample in samples]


async def _with_calls_counted(
    policy: Policy, calibration: Calibration, samples: Sequence[Sample]
) -> Calibration:
    """Update the expected probes and calls by playing the rows back through the pipeline."""
    pipeline = Pipeline(policy, calibration=calibration)
    made = [await score(pipeline, sample.row) for sample in samples]
    # In use, a draft that came with its row costs a call, as does a second check that it lacks.
    unpaid = sum(not sample.row.details.calls for sample in samples)
    unpaid += sum(bool(record.mended and not record.mended.parts) for record in made)
    calls = fmean(record.decision.calls for record in made) + unpaid / len(made)
    spent = {"probes": fmean(record.decision.probes_used for record in made), "calls": calls}
    expected = calibration.expected and calibration.expected.model_copy(update=spent)
    return calibration.model_copy(update={"expected": expected})


def _remarks(policy: Policy, samples: Sequence[Sample], calibration: Calibration) -> Iterator[str]:
    records, actions = [s.record for s in samples], {rule.action for rule in policy.rules}
    if lost := sum(record.draft is None for record in records):
        yield f"{lost} rows got no draft, and were left out"
    if failed := sum(bool(record.draft and record.decision.error) for record in records):
        yield f"{failed} rows could not be checked, and count with the action on_error"
    if passed := sum(not (record.decision.checked or record.decision.error) for record in records):
        yield f"{passed} rows are tool calls that the policy does not check, and were left out"
    if waiting := sum(sample.is_waiting for sample in samples) if calibration.certificate else 0:
        yield f"{waiting} spot checks wait for a label, and counted as wrong"
    if (prompts := len(calibration.valid_for.instructions)) > 1:
        yield f"the rows have {prompts} different system prompts, and it is for that mix"
    unmarked = sum(s.row.correct is False and not s.row.spans for s in samples)
    if unmarked and actions & BY_PART:
        yield f"{unmarked} wrong rows have no `spans`, and count as wrong however they are trimmed"
    if calibration.expected and "revise" in calibration.expected.actions:
        yield "a mended answer counts as wrong unless a label is about that very text"
    if calibration.rows < _ENOUGH_ROWS:
        yield f"percentiles from {calibration.rows} rows are rough"
    for note, count in Counter(n for record in records for n in record.decision.notes).items():
        yield f"{note} ({count} rows)"
