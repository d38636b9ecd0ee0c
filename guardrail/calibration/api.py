"""`calibrate`: the way in, for Python and the command line alike."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from guardrail.base.concurrency import run_sync
from guardrail.base.errors import InputError, needs_extra
from guardrail.policy.calibration import Calibration, thresholds_of, uses_risk
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.policy.rules import CERTIFIED
from guardrail.policy.shortfall import check_target
from guardrail.policy.validity import uncertifiable
from guardrail.values.model import ModelLike, as_model

if TYPE_CHECKING:
    from guardrail.audit import AuditLog, Filter
    from guardrail.calibration.samples import Sample
    from guardrail.evaluation.datasets.reader import Data
    from guardrail.evaluation.datasets.rows import Row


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
    max_risk: float = 0.5,
    where: Filter | None = None,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Calibration:
    """Fit a calibration to a file of rows, a list of them, or the labels in an audit log.

    Unlabelled rows give percentiles and a stopping rule, and labels add ``risk``. With
    ``max_error``, a threshold is certified or ``NotCertified`` is raised. ``record`` is a file
    that keeps the model's answers, so that a second run does not pay for them again.
    No certified threshold lies above ``max_risk``. ``where`` chooses among the log's decisions.
    The calibration that the policy names need not exist yet.
    """
    with needs_extra("eval", "calibrating"):
        from guardrail.audit import AuditLog
        from guardrail.calibration.choosing import Choice, decisions_in
        from guardrail.calibration.learning import Goal, learn
        from guardrail.calibration.samples import from_rows
        from guardrail.evaluation.datasets.reader import Rows
        from guardrail.evaluation.runner import check_out, judge_for, measuring

    loaded = Policy.load(policy)
    _check_goal(loaded, max_error, confidence, max_risk)
    if isinstance(data, AuditLog):
        if system or limit:
            raise InputError("the audit log takes no system or limit")
        data = decisions_in(data, loaded, where)
    elif where:
        raise InputError("only the decisions of an audit log can be filtered, not a file's rows")
    if not isinstance(data, Rows):
        data = Rows(
            data,
            limit=limit,
            system=system,
            encoding=encoding,
            columns=columns,
            sheet=sheet,
            limits=loaded.limits,
        )
    rows = data
    if out := Path(record) if record else None:
        check_out(out, rows.path)
    judge = judge_for(measuring(loaded), rows, model, paraphraser)
    chat = judge.model or (None if model is None else as_model(model))
    name = chat.name if chat else loaded.model.name if loaded.model else None
    choice = Choice(list(rows))
    choice.keep_own(loaded, name)
    if max_error or uses_risk(loaded):
        _check_labelled(choice.rows)
    if max_error:
        choice.keep_certifying(loaded, chat)
    choice.check_measurable(judge)
    samples = run_sync(from_rows(judge, rows, out, concurrency, progress, choice.rows))
    goal = Goal(max_error, confidence, seed, max_risk=max_risk)
    with choice.explaining():
        made = run_sync(
            learn(
                loaded,
                samples,
                goal,
                _model_of(samples) or name,
                recorded=judge.model is None,
                settings=choice.settings,
            )
        )
    return made.model_copy(update={"remarks": (*made.remarks, *choice.remarks, *rows.notes)})


def _check_goal(
    policy: Policy, max_error: float | None, confidence: float, max_risk: float
) -> None:
    check_target(max_error, confidence)
    if not 0 < max_risk <= 1:
        raise InputError(f"max-risk must be above 0 and at most 1, not {max_risk:g}")
    if max_error is None and ("risk", CERTIFIED) in thresholds_of(policy):
        raise InputError(
            "a rule uses `certified`, so say what share of released answers may be wrong, "
            "as in --max-error 0.1."
        )
    if max_error and (why := uncertifiable(policy)):
        raise InputError(f"this policy cannot be certified: {why}.")


def _check_labelled(rows: Sequence[Row]) -> None:
    """Find this out before any call is paid for."""
    if any(row.made_under.spot_check for row in rows):
        return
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
