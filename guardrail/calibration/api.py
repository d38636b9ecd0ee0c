"""`calibrate`: the way in, for Python and the command line alike."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from guardrail.base.concurrency import run_sync
from guardrail.base.errors import InputError, needs_extra
from guardrail.judging.judge import Judge
from guardrail.policy.calibration import Calibration, thresholds_of, uses_risk
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.policy.rules import CERTIFIED
from guardrail.values.model import ModelLike, as_model

if TYPE_CHECKING:
    from guardrail.audit import AuditLog
    from guardrail.calibration.samples import Sample
    from guardrail.evaluation.reader import Data, Rows


def calibrate(
    data: Data | AuditLog,
    policy: PolicyLike,
    *,
    max_error: float | None = None,
    confidence: float = 0.9,
    model: ModelLike | None = None,
    paraphraser: ModelLike | None = None,
    system: str | None = None,
    limit: int | None = None,
    record: str | os.PathLike[str] | None = None,
    concurrency: int = 4,
    seed: int = 0,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Calibration:
    """Fit a calibration to a file of rows, a list of them, or the labels in an audit log.

    Unlabelled rows give percentiles and a stopping rule, and labels add ``risk``. With
    ``max_error``, a threshold is certified or ``NotCertified`` is raised. ``record`` is a file
    that keeps the model's answers, so that a second run does not pay for them again.
    The calibration that the policy names need not exist yet.
    """
    with needs_extra("eval", "calibrating"):
        from guardrail.audit import AuditLog, Filter
        from guardrail.calibration.from_log import from_entries
        from guardrail.calibration.learning import Goal, learn, measuring
        from guardrail.calibration.samples import from_rows
        from guardrail.evaluation.reader import Rows
        from guardrail.evaluation.runner import judge_for

    loaded = Policy.load(policy)
    _check_goal(loaded, max_error, confidence)
    if isinstance(data, AuditLog):
        if system or limit or record or concurrency < 1:
            raise InputError(
                "the audit log takes no system, limit or record, and a concurrency of at least 1"
            )
        judge = Judge.of(measuring(loaded), model, paraphraser)
        entries = list(data.labelled(Filter(policy=loaded.name)))
        samples = run_sync(from_entries(judge, entries, concurrency, progress))
        notes = []
    else:
        rows = Rows(data, limit=limit, system=system)
        if max_error or uses_risk(loaded):
            _check_labelled(rows)
        judge = judge_for(measuring(loaded), rows, model, paraphraser)
        notes = rows.notes
        out = Path(record) if record else None
        samples = run_sync(from_rows(judge, rows, out, concurrency, progress))
    named = _model_of(samples) or _model_name(judge, model)
    goal = Goal(max_error, confidence, seed)
    made = run_sync(learn(loaded, samples, goal, named, recorded=judge.model is None))
    return made.model_copy(update={"remarks": (*made.remarks, *notes)})


def _check_goal(policy: Policy, max_error: float | None, confidence: float) -> None:
    for name, value in (("max-error", max_error), ("confidence", confidence)):
        if value is not None and not 0 < value < 1:
            hint = f" Did you mean {value / 100:g}?" if 1 < value < 100 else ""
            raise InputError(f"{name} must be above 0 and below 1, not {value:g}.{hint}")
    if confidence < 0.5:
        raise InputError(f"a confidence of {confidence:g} is worse than a coin. Try 0.9.")
    if max_error is None and ("risk", CERTIFIED) in thresholds_of(policy):
        raise InputError(
            "a rule uses `certified`, so say what share of released answers may be wrong, "
            "as in --max-error 0.1."
        )


def _check_labelled(rows: Rows) -> None:
    """Find this out before any call is paid for."""
    if all(row.answers is None and row.correct is None and not row.letter for row in rows):
        raise InputError(
            "risk and certificates need labels, and no row has one. "
            "Give each row its accepted `answers`, or a `response` and `correct`."
        )


def _model_of(samples: Sequence[Sample]) -> str | None:
    names = sorted({sample.row.model for sample in samples if sample.row.model})
    if len(names) > 1:
        raise InputError(f"a calibration is for one model, and the rows have {', '.join(names)}")
    return names[0] if names else None


def _model_name(judge: Judge, model: ModelLike | None) -> str | None:
    if model is not None:
        return as_model(model).name
    return judge.policy.model.name if judge.policy.model else None
