"""Calibrate a policy from a data set or from the labels in an audit log."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from guardrail.base.concurrency import run_sync
from guardrail.base.errors import InputError, NotCertified, needs_extra
from guardrail.policy.calibration import Calibration
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.policy.validity import settings_in_force
from guardrail.values.model import ModelLike, as_model

if TYPE_CHECKING:
    from guardrail.audit import AuditLog, Filter
    from guardrail.evaluation.datasets.reader import Data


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
    """Fit a calibration, and certify an error rate if one is asked for.

    Unlabelled rows give percentiles and a stopping rule, and labels add `risk`. With the checker
    `words`, ten labelled rows of both kinds also fit that checker's weights, which
    changes `unsupported` in every rule. Under `trim` and `revise`, `risk` is fitted to parts.
    It does not read a probing detector whose rules all depend on `has_context` or a tag.

    A mended answer counts as wrong unless a label is about that very text. In an audit log, so
    does a spot check that waits or that went to a stronger model.

    Args:
        data: A file or a list of rows, as for `evaluate`, or an `AuditLog`.
        policy: A `Policy`, a mapping, a file or a preset's name. The calibration that it names
            need not exist yet. With no `certified` rule, it is tested as it stands.
        max_error: The share of released answers that may be wrong. None certifies nothing.
        confidence: The probability with which the certificate must hold.
        model: The model to use in place of the policy's.
        paraphraser: The model that rewords questions, in place of the policy's.
        system: The system prompt of live rows that have none of their own.
        limit: How many of the first rows to use.
        record: A file that keeps the model's answers, so that a second run does not pay again.
        concurrency: How many rows are run at once.
        seed: Seeds the choice of test rows. Set it once, as trying several voids the guarantee.
        max_risk: The highest threshold that may be certified.
        where: A filter on the decisions, if `data` is an audit log.
        encoding: The file's encoding, if it is not UTF-8.
        columns: The column that holds a field, as in `{"question": "inputs.text"}`.
        sheet: The workbook's sheet, if several have questions.
        progress: A function that is called with the number of rows done and their total.

    Returns:
        The calibration, which `save` writes to a file.

    Raises:
        NotCertified: The rows do not support `max_error`. The error says what they do support.
        InputError: A row or an argument is not valid, or there are too few rows or labels.
        PolicyError: The policy is not valid, or a model or the `eval` extra is missing.
        ModelError: Five drafts failed in a row.
    """
    with needs_extra("eval", "calibrating"):
        from guardrail.audit import AuditLog
        from guardrail.calibration import samples
        from guardrail.calibration.certifying import Goal
        from guardrail.calibration.learning import explained, learn
        from guardrail.evaluation.datasets.reader import Rows
        from guardrail.evaluation.journal import check_out
        from guardrail.evaluation.runner import measuring, needs_calls, pipeline_for

    policy = Policy.load(policy)
    goal = Goal(max_error, confidence, seed, max_risk=max_risk)
    goal.check(policy)
    if isinstance(data, AuditLog):
        if system or limit:
            raise InputError("the audit log takes no system or limit")
        data = samples.decisions_in(data, policy, where)
    elif where:
        raise InputError("only the decisions of an audit log can be filtered, not a file's rows")
    options = {"system": system, "encoding": encoding, "columns": columns, "sheet": sheet}
    rows = Rows.of(data, policy, limit=limit, **options)
    if out := Path(record).expanduser() if record else None:
        check_out(out, rows.path)
    pipeline = pipeline_for(measuring(policy), rows, model, paraphraser)
    chat = pipeline.model or (None if model is None else as_model(model))
    name = chat.name if chat else policy.model.name if policy.model else None

    chosen = samples.own_rows(list(rows), policy, name)
    labels = ((r.answers, r.correct, r.letter, r.made_under.spot_check) for r in chosen)
    if (max_error or "risk" in policy.signals_read) and all(set(each) == {None} for each in labels):
        raise InputError(
            "risk and certificates need labels, and no row has one. "
            "Give each row its accepted `answers`, or a `response` and `correct`."
        )
    settings, remarks = None, list[str]()
    if max_error:
        # Only the application knows the settings of a function, and then the rows must tell.
        is_stated = policy.model is not None or hasattr(chat, "params")
        if is_stated or any(row.response is None for row in chosen):
            settings = settings_in_force(policy, chat)
        else:
            settings = samples.commonest_settings(chosen)
        chosen, remarks = samples.certifying_rows(chosen, policy, settings)
    if pipeline.model is None and any(r.is_recorded and needs_calls(pipeline, r) for r in chosen):
        raise InputError(
            "the log does not hold every probe that this policy measures with, so the drafts "
            "must be probed again. Give the policy a model block, or pass a model."
        )

    measured = run_sync(samples.from_rows(pipeline, rows, out, concurrency, progress, chosen))
    models = sorted({each.row.model for each in measured if each.row.model})
    if len(models) > 1:
        raise InputError(f"a calibration is for one model, not {models[0]} and {models[1]}")
    name = models[0] if models else name
    recorded = pipeline.model is None
    try:
        made = run_sync(learn(policy, measured, goal, name, recorded=recorded, settings=settings))
    except NotCertified as error:
        causes = [remark for remark in remarks if "left out" in remark]
        if waiting := sum(each.is_waiting for each in measured):
            causes.append(f"{waiting:,} spot checks wait for a label, and so count as wrong")
        raise explained(error, causes) from None
    return made.model_copy(update={"remarks": (*made.remarks, *remarks, *rows.notes)})
