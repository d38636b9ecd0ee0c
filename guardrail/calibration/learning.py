"""From samples to a calibration: split them, fit to one part, and certify on the other."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from guardrail.base.errors import InputError, NotCertified
from guardrail.calibration.baselines import baselines
from guardrail.calibration.certifying import certified
from guardrail.calibration.fitting import FEWEST_ROWS, fit
from guardrail.calibration.learn_then_test import fewest_released
from guardrail.calibration.samples import Sample, observe
from guardrail.calibration.simulation import Observation, forecast, trims
from guardrail.detectors.checkers.weights import Weights
from guardrail.judging.judge import Judge
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration, uses_risk
from guardrail.policy.validity import ValidFor, deciding_settings, digest

_WAVES = (1, 3, 9)
_FITTED_SHARE = 1 / 4  # a risk model has few parameters, and a certificate needs many rows
_FOLDS = 5
_ROWS_PER_SOURCE = 3  # with fewer, the exact test on one row of each is about as strong
_ENOUGH_ROWS = 100
_MOST_SYSTEM_PROMPTS = 100


@dataclass(frozen=True)
class Goal:
    max_error: float | None = None
    confidence: float = 0.9
    seed: int = 0
    prior: Weights | None = None
    """The weights that `words` starts from, where the shipped ones have seen the rows."""


def measuring(policy: Policy) -> Policy:
    """The policy without all that needs a calibration, so that every probe is sent."""
    return policy.replace(rules=(), calibration=None)


def waves_of(policy: Policy) -> list[int]:
    """The numbers of probes after which it is worth asking whether to go on."""
    probings = [each.probing for each in policy.declarations.values() if each.probing]
    least = max((probing.min_probes or 1 for probing in probings), default=1)
    most = max((probing.probes for probing in probings), default=0)
    return sorted({max(wave, least) for wave in _WAVES if max(wave, least) * 1.5 <= most})


async def learn(
    policy: Policy, samples: Sequence[Sample], goal: Goal, model: str | None, *, recorded: bool
) -> Calibration:
    usable = [sample for sample in samples if sample.record.draft]
    fitting, testing = split(usable, goal)
    _check_enough(policy, samples, fitting, goal)
    prompts = Counter(digest(sample.record.request.system_prompt) for sample in usable)
    valid_for = ValidFor.of(
        policy,
        model=model,
        recorded=recorded,
        decisions=deciding_settings(policy) if goal.max_error else None,
        system_prompts=tuple(prompt for prompt, _ in prompts.most_common(_MOST_SYSTEM_PROMPTS)),
    )
    blank = Calibration(version=1, valid_for=valid_for)
    fitted_rows = await _observe_out_of_fold(policy, blank, fitting, goal)
    blank = _with_baselines(policy, blank, fitting, goal)
    tested_rows = await _observe(policy, blank, testing)
    calibration = conclude(policy, blank, fitted_rows, tested_rows, goal)
    remarks = tuple(_remarks(policy, samples, calibration))
    return calibration.model_copy(update={"remarks": remarks})


def conclude(
    policy: Policy,
    blank: Calibration,
    fitting: Sequence[Observation],
    testing: Sequence[Observation],
    goal: Goal,
) -> Calibration:
    """The statistics of `learn`, once the rows are measured."""
    checked = [row for row in fitting if row.signals is not None]
    calibration = fit(blank, checked, by_part=_trims_on_risk(policy))
    if not calibration.risk_model and (goal.max_error or uses_risk(policy)):
        raise InputError(
            f"fewer than {FEWEST_ROWS} labelled rows have all the signals that risk needs. "
            "Add rows, and see what `guardrail eval` says about these."
        )
    if goal.max_error:
        calibration = certified(
            calibration, policy, fitting, testing, goal.max_error, goal.confidence
        )
    calibration.verify(policy)
    shown = testing or [row for row in fitting if row.is_random]
    return calibration.model_copy(update={"expected": forecast(policy, calibration, shown)})


def _trims_on_risk(policy: Policy) -> bool:
    trimming = (rule for rule in policy.rules if rule.action == "trim")
    return any(signal == "risk" for rule in trimming for _, signal, _ in rule.when.walk())


def split(samples: Sequence[Sample], goal: Goal) -> tuple[list[Sample], list[Sample]]:
    """The samples to fit to, and those to certify on: one of each other unit, or whole sources.

    The draw depends on the seed and the rows' names alone: never on a label, a signal or the order.
    """
    if goal.max_error is None:
        return list(samples), []
    eligible = [s for s in samples if s.is_random and s.row.correct is not None]
    eligible.sort(
        key=lambda s: (digest(f"{goal.seed} {s.unit}"), digest(f"{goal.seed} {s.row.id}"))
    )
    drawn = list({sample.unit: sample for sample in eligible}.values())
    testing = drawn[max(FEWEST_ROWS, math.ceil(len(drawn) * _FITTED_SHARE)) :]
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
                "only spot checks count towards a certificate, and none has a label. "
                "Set `review: {spot_check: 0.05}`, and label those with `guardrail review resolve`."
            )
        if labelled:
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
    counts = [sample.wordings for sample in samples if sample.record.decision.checked]
    most = max(counts)
    if sum(count in _WAVES and count < most for count in counts) > len(counts) / 4:
        raise InputError(
            "these rows were recorded with early stopping, so most of their probes are missing. "
            "Calibrate on the questions themselves, or record with `early_stopping: false`."
        )


def _too_few(units: int, max_error: float, confidence: float) -> NotCertified:
    released = fewest_released(max_error, confidence)
    more = max(math.ceil(released / (1 - _FITTED_SHARE)), released + FEWEST_ROWS) - units
    return NotCertified(
        f"nothing can be certified from {units} labelled questions, images or sources. A target "
        f"of {max_error * 100:g}% needs {more:,} more even if all are released and none is wrong.",
        more_rows=more,
    )


async def _observe_out_of_fold(
    policy: Policy, blank: Calibration, samples: Sequence[Sample], goal: Goal
) -> list[Observation]:
    """A row looks more ordinary to a baseline that has seen it, which would lower percentiles."""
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
    judge = Judge(measuring(policy), calibration=calibration if calibration.baselines else None)
    return [await observe(judge, sample, waves_of(policy)) for sample in samples]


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
    unmarked = sum(s.row.correct is False and not s.row.spans for s in samples)
    if unmarked and trims(policy):
        yield f"{unmarked} wrong rows have no `spans`, and count as wrong however they are trimmed"
    if calibration.rows < _ENOUGH_ROWS:
        yield f"percentiles from {calibration.rows} rows are rough"
    if calibration.risk_model and not calibration.risk_model.weights:
        yield "no signal told right answers from wrong ones here, so risk is a constant"
    for note, count in Counter(n for record in records for n in record.decision.notes).items():
        yield f"{note} ({count} rows)"
