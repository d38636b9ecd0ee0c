"""Calibrate a policy from a data set or from the labels in an audit log."""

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
    """Fit a calibration, and certify an error rate if one is asked for.

    Unlabelled rows give percentiles and a stopping rule, and labels add `risk`. With the checker
    `words` or `entailment`, ten labelled rows of both kinds also fit the weights of `words`, which
    changes `unsupported` in every rule. Under `trim`, `risk` is fitted to single parts, so an
    answer's is near its worst part's, and such drafts never stop early. Under `measure: as_needed`
    every signal is still measured, except that of a detector other than `grounding` that makes
    calls and whose rules all depend on `has_context` or a tag; `risk` does not read that one.

    In an audit log, a repeated question counts once, and erased or unfinished decisions and
    passed-on tool calls do not count. A spot check that went to a stronger model counts as wrong,
    as does what was cut from an answer that is labelled without spans. Redacted text is what is
    measured, and drafts whose stored probes are incomplete are probed again. Rows made under other
    model settings are left out, and a `response` that does not state its settings is trusted.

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
        from guardrail.calibration.choosing import RowSelection, decisions_in
        from guardrail.calibration.learning import Goal, learn
        from guardrail.calibration.samples import from_rows
        from guardrail.evaluation.datasets.reader import Rows
        from guardrail.evaluation.runner import check_out, measuring, pipeline_for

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
    pipeline = pipeline_for(measuring(loaded), rows, model, paraphraser)
    chat = pipeline.model or (None if model is None else as_model(model))
    name = chat.name if chat else loaded.model.name if loaded.model else None
    selection = RowSelection(list(rows))
    selection.keep_own(loaded, name)
    if max_error or uses_risk(loaded):
        _check_labelled(selection.rows)
    if max_error:
        selection.keep_certifying(loaded, chat)
    selection.check_measurable(pipeline)
    samples = run_sync(from_rows(pipeline, rows, out, concurrency, progress, selection.rows))
    goal = Goal(max_error, confidence, seed, max_risk=max_risk)
    with selection.explaining():
        made = run_sync(
            learn(
                loaded,
                samples,
                goal,
                _model_of(samples) or name,
                recorded=pipeline.model is None,
                settings=selection.settings,
            )
        )
    return made.model_copy(update={"remarks": (*made.remarks, *selection.remarks, *rows.notes)})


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
    """Raise before any model call is made if no row has or can get a label."""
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
