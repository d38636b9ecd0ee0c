"""From samples to a calibration: split them, fit to one part, and certify on the other."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean

from guardrail.base.errors import InputError, NotCertified
from guardrail.calibration.certifying import certified
from guardrail.calibration.choosing import SPOT_CHECKS
from guardrail.calibration.fitting import WAVES, baselines, fit, waves_of
from guardrail.calibration.samples import Sample, observe
from guardrail.calibration.simulation import Observation, forecast, trims
from guardrail.checkers.weights import Weights
from guardrail.evaluation.runner import fallback_signals, measuring, score
from guardrail.pipeline.pipeline import Pipeline
from guardrail.policy import Policy, instructions
from guardrail.policy.calibration import Calibration, uses_risk
from guardrail.policy.shortfall import FEWEST_ROWS, fewest_released, fitted_of, labels_for
from guardrail.policy.validity import Settings, ValidFor, deciding_settings, digest

_FOLDS = 5
_ROWS_PER_SOURCE = 3  # with fewer, the exact test on one row of each is about as strong
_ENOUGH_ROWS = 100


@dataclass(frozen=True)
class Goal:
    max_error: float | None = None
    confidence: float = 0.9
    seed: int = 0
    prior: Weights | None = None
    """Starting weights for `words`, for when the shipped ones were fitted to these same rows."""
    max_risk: float = 0.5


async def learn(
    policy: Policy,
    samples: Sequence[Sample],
    goal: Goal,
    model: str | None,
    *,
    recorded: bool,
    settings: Settings | None = None,
) -> Calibration:
    usable = [sample for sample in samples if sample.record.draft]
    fitting, testing = split(usable, goal)
    _check_enough(policy, samples, fitting, goal)
    valid_for = ValidFor.of(
        policy,
        model=model,
        recorded=recorded,
        decisions=deciding_settings(policy) if goal.max_error else None,
        settings=settings,
        instructions=instructions.templates(sample.record.request for sample in usable),
    )
    blank = Calibration(version=1, valid_for=valid_for)
    fitted_rows = await _observe_out_of_fold(policy, blank, fitting, goal)
    blank = _with_baselines(policy, blank, fitting, goal)
    tested_rows = [
        replace(row, correct=sample.tested_label)
        for sample, row in zip(testing, await _observe(policy, blank, testing), strict=True)
    ]
    calibration = conclude(policy, blank, fitted_rows, tested_rows, goal)
    if policy.measure == "as_needed" and waves_of(policy):
        shown = testing or [sample for sample in fitting if sample.is_random]
        calibration = await _with_calls_counted(policy, calibration, shown)
    remarks = tuple(_remarks(policy, samples, calibration))
    return calibration.model_copy(update={"remarks": remarks})


def conclude(
    policy: Policy,
    blank: Calibration,
    fitting: Sequence[Observation],
    testing: Sequence[Observation],
    goal: Goal,
) -> Calibration:
    """Fit, certify and forecast from measured rows. This is the statistical part of `learn`."""
    checked = [row for row in fitting if row.signals is not None]
    calibration = fit(
        blank, checked, by_part=_trims_on_risk(policy), ignoring=fallback_signals(policy)
    )
    if not calibration.risk_model and (goal.max_error or uses_risk(policy)):
        raise InputError(
            f"fewer than {FEWEST_ROWS} labelled rows have all the signals that risk needs. "
            "Add rows, and see what `guardrail eval` says about these."
        )
    if goal.max_error:
        calibration = certified(
            calibration, policy, fitting, testing, goal.max_error, goal.confidence, goal.max_risk
        )
    calibration.verify(policy)
    shown = testing or [row for row in fitting if row.is_random]
    return calibration.model_copy(update={"expected": forecast(policy, calibration, shown)})


async def _with_calls_counted(
    policy: Policy, calibration: Calibration, samples: Sequence[Sample]
) -> Calibration:
    """Update the expected probes and calls by playing the rows back through the pipeline."""
    pipeline = Pipeline(policy, calibration=calibration)
    made = [(await score(pipeline, sample.row)).decision for sample in samples]
    probes = fmean(decision.probes_used for decision in made)
    unpaid = fmean(sample.is_draft_free for sample in samples)
    spent = {"probes": probes, "calls": fmean(decision.calls for decision in made) + unpaid}
    expected = calibration.expected and calibration.expected.model_copy(update=spent)
    return calibration.model_copy(update={"expected": expected})


def _trims_on_risk(policy: Policy) -> bool:
    trimming = (rule for rule in policy.rules if rule.action == "trim")
    return any(signal == "risk" for rule in trimming for _, signal, _ in rule.when.walk())


def split(samples: Sequence[Sample], goal: Goal) -> tuple[list[Sample], list[Sample]]:
    """Split into fitting and test samples. The test has one row per unit, or whole sources.

    The draw depends on the seed and the rows' names alone: never on a label, a signal or the order.
    """
    if goal.max_error is None:
        return list(samples), []
    eligible = [s for s in samples if s.is_random and s.tested_label is not None]
    eligible.sort(
        key=lambda s: (digest(f"{goal.seed} {s.unit}"), digest(f"{goal.seed} {s.row.id}"))
    )
    drawn = list({sample.unit: sample for sample in eligible}.values())
    labelled = accumulate(sample.row.correct is not None for sample in drawn)
    enough = 1 + sum(count < FEWEST_ROWS for count in labelled)  # some may wait for their labels
    testing = drawn[max(enough, fitted_of(len(drawn))) :]
    held = {sample.unit for sample in testing}
    whole = [sample for sample in eligible if sample.unit in held]
    if sum(sample.has_source for sample in whole) >= _ROWS_PER_SOURCE * len(held):
        testing = whole
    return [sample for sample in samples if sample.unit not in held], testing


def _check_enough(
    policy: Policy, samples: Sequence[Sample], fitting: Sequence[Sample], goal: Goal
) -> None:
    random = [sample for sample in samples if sample.is_random]
    if goal.max_error and len(fitting) == sum(bool(s.record.draft) for s in samples):
        labelled = {sample.unit for sample in random if sample.row.correct is not None}
        if not random:
            raise InputError(
                f"only spot checks count towards a certificate, and there is none. {SPOT_CHECKS} "
                f"It takes at least {labels_for(fewest_released(goal.max_error, goal.confidence))}."
            )
        if any(sample.tested_label is not None for sample in random):
            raise _too_few(len(labelled), goal.max_error, goal.confidence)
    checked = [sample for sample in fitting if sample.record.decision.checked]
    if (count := len({sample.unit for sample in checked if sample.is_random})) < FEWEST_ROWS:
        cause = next(filter(None, (sample.record.decision.error for sample in samples)), None)
        raise InputError(
            f"a calibration needs at least {FEWEST_ROWS} different questions or images of ordinary "
            f"traffic that can be checked, and has {count}."
            + (f" The first failure was: {cause}" if cause else "")
        )
    count = len({sample.unit for sample in checked if sample.row.correct is not None})
    if count < FEWEST_ROWS and (goal.max_error or uses_risk(policy)):
        raise InputError(
            f"risk needs at least {FEWEST_ROWS} labelled questions or images, and there are "
            f"{count}. Give each row its accepted `answers`, or a `response` and `correct`."
        )
    counts = [s.wordings for s in samples if s.record.decision.checked and s.wordings]
    most = max(counts, default=0)
    if sum(count in (*WAVES, 2) and count < most for count in counts) > len(counts) / 4:
        raise InputError(
            "these rows were recorded with early stopping, so most of their probes are missing. "
            "Calibrate on the questions themselves, or record with `early_stopping: false`."
        )


def _too_few(units: int, max_error: float, confidence: float) -> NotCertified:
    more = labels_for(fewest_released(max_error, confidence)) - units
    return NotCertified(
        f"nothing can be certified from {units} labelled questions, images or sources. A target "
        f"of {max_error * 100:g}% needs {more:,} more even if all are released and none is wrong.",
        more_rows=more,
    )


async def _observe_out_of_fold(
    policy: Policy, blank: Calibration, samples: Sequence[Sample], goal: Goal
) -> list[Observation]:
    """Measure each row with baselines fitted on other folds, so percentiles are not too low."""
    units = sorted({sample.unit for sample in samples})
    rows: list[Observation] = []
    for fold in range(_FOLDS):
        held = set(units[fold::_FOLDS])
        others = _with_baselines(policy, blank, [s for s in samples if s.unit not in held], goal)
        rows += await _observe(policy, others, [s for s in samples if s.unit in held])
    return rows


async def _observe(
    policy: Policy, calibration: Calibration, samples: Sequence[Sample]
) -> list[Observation]:
    pipeline = Pipeline(
        measuring(policy), calibration=calibration if calibration.baselines else None
    )
    return [await observe(pipeline, sample, waves_of(policy)) for sample in samples]


def _with_baselines(
    policy: Policy, blank: Calibration, samples: Sequence[Sample], goal: Goal
) -> Calibration:
    return blank.model_copy(update={"baselines": baselines(policy, samples, goal.prior)})


def _remarks(policy: Policy, samples: Sequence[Sample], calibration: Calibration) -> Iterator[str]:
    records = [sample.record for sample in samples]
    if lost := sum(record.draft is None for record in records):
        yield f"{lost} rows got no draft, and were left out"
    if failed := sum(bool(record.draft) and not record.decision.checked for record in records):
        yield f"{failed} rows could not be checked, and count with the action on_error"
    if waiting := sum(sample.is_waiting for sample in samples) if calibration.certificate else 0:
        yield f"{waiting} spot checks wait for a label, and counted as wrong"
    if len(calibration.valid_for.instructions) > 1:
        yield (
            f"the rows have {len(calibration.valid_for.instructions)} different system prompts, "
            "and the calibration is for that mix"
        )
    unmarked = sum(s.row.correct is False and not s.row.spans for s in samples)
    if unmarked and trims(policy):
        yield f"{unmarked} wrong rows have no `spans`, and count as wrong however they are trimmed"
    if calibration.rows < _ENOUGH_ROWS:
        yield f"percentiles from {calibration.rows} rows are rough"
    if calibration.risk_model and not calibration.risk_model.weights:
        yield "no signal told right answers from wrong ones here, so risk is a constant"
    for note, count in Counter(n for record in records for n in record.decision.notes).items():
        yield f"{note} ({count} rows)"
