"""Evaluate a policy on a data set: run its rows, grade them, compute metrics and report."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from guardrail.base import plugins
from guardrail.base.concurrency import run_sync
from guardrail.base.errors import InputError, ModelError, PolicyError, needs_extra
from guardrail.evaluation import extra_signals
from guardrail.evaluation.datasets.reader import Data, Rows
from guardrail.evaluation.grading import ModelGrader
from guardrail.evaluation.metrics.collector import Collector, Columns
from guardrail.evaluation.metrics.summary import Measurer, summarise
from guardrail.evaluation.results import Evaluation, Metrics
from guardrail.evaluation.runner import pipeline_for, run
from guardrail.pipeline.pipeline import Pipeline
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.values.model import ModelLike, as_model

_MOST_GROUPS = 100


def evaluate(
    data: Data,
    policy: PolicyLike,
    *,
    model: ModelLike | None = None,
    paraphraser: ModelLike | None = None,
    judge: ModelLike | None = None,
    regrade: bool = False,
    system: str | None = None,
    temperatures: Sequence[float] = (),
    out: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    concurrency: int = 4,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Measure a policy on your own data. Nothing is written to the audit log.

    A row with a recording is scored from it, and any other row is run live. A live run asks an
    OpenAI-compatible model for log probabilities, unless the policy has `params: {logprobs:
    false}`. Measure a calibrated policy on other rows than it was fitted to.

    An open answer is right if it holds most of the words that an accepted answer adds to the
    question, with every number and list item, and puts no other in their place. Case, accents,
    order, endings and the spelling of numbers are ignored. Yes/no rows compare the verdict, rows
    with `choices` the letter, and an unanswerable row is right if the model declines.

    Args:
        data: A JSON Lines, JSON, CSV, TSV or .xlsx file, or rows as dicts, with field names in any
            case. A cell of `answers` or `choices` is split at `|`, else at line breaks, else at
            `;`. Titles, blank rows, repeated headers and a last row of totals are skipped. A
            workbook's formulas are read as their saved values, and its errors as blank. Beside
            `messages`, `question` is the words that probes may change, and a last assistant turn
            is the `response` if the row has `answers`. For the audit log, pass `(entry.document()
            for entry in log.entries(where))`; rows that a redactor changed need a live judge.
        policy: A `Policy`, a mapping, a file or a preset's name.
        model: The model to use in place of the policy's.
        paraphraser: The model that rewords questions, in place of the policy's.
        judge: A model that grades the answers. Where it says neither yes nor no, matching decides.
        regrade: Whether to grade rows that have a label of their own, too.
        system: The system prompt of live rows that have neither their own nor `messages`.
        temperatures: Two or more rising temperatures, at each of which the probes are sent again
            to measure `Metrics.tsu`. The signals are named like `disagreement@0.3`.
        out: A JSON Lines file for each row with its recording, from which an interrupted run
            resumes. It gets `id`, `correct`, `action`, `text`, `removed`, `signals`, `probes_used`
            and `calls`, and where they apply `rule`, `error`, `notes`, `judge`, `cost` and
            `not_needed`. Other columns are carried along. Of a recording's `variants`, one whose
            prompt is the question holds resamples, one with `kind` and `temperature` serves only a
            detector that asks for the same, and the judge's have the kinds `judge of sources` and
            `judge of probes`. With `out`, the policy's own figures need no `eval` extra.
        report: A file for an HTML report.
        limit: How many of the first rows to use.
        concurrency: How many rows are run at once.
        encoding: The file's encoding, if it is not UTF-8.
        columns: The column that holds a field, as in `{"question": "inputs.text"}`.
        sheet: The workbook's sheet, if several have questions.
        progress: A function that is called with the number of rows done and their total.

    Returns:
        The metrics for all rows and for each group.

    Raises:
        InputError: A row or an argument is not valid. Rows are checked before any call is made.
        PolicyError: The policy is not valid, or a model or the `eval` extra is missing.
        ModelError: No row got a draft, five drafts failed in a row, or the grading model failed.
    """
    policy = Policy.load(policy)
    if not isinstance(data, Rows):
        data = Rows(
            data,
            limit=limit,
            system=system,
            encoding=encoding,
            columns=columns,
            sheet=sheet,
            limits=policy.limits,
        )
    rows = data
    out, report = (Path(path).expanduser() if path else None for path in (out, report))
    lacking = _lacking_extra(report, is_kept=out is not None)
    if report:
        _check_report(report, rows.path, out)
    if temperatures:
        policy = extra_signals.for_sweep(policy, temperatures)
        _check_recorded_at(temperatures, rows)
    pipeline = extra_signals.added_to(
        pipeline_for(policy, rows, model, paraphraser),
        temperatures,
        ask_for_logprobs=model is None and _may_give_logprobs(policy),
    )
    grader = ModelGrader(as_model(judge), policy) if judge else None
    run_sync(plugins.prepare(grader and grader.model))

    leading = ("risk", "unsupported", "disagreement", *policy.signals)
    collector = Collector(next(signal for signal in leading if signal in policy.signals))

    async def collect() -> None:
        results = run(
            pipeline,
            rows,
            out=out,
            concurrency=concurrency,
            grader=grader,
            regrade=regrade,
            in_full=bool(out),
        )
        async with aclosing(results):
            async for result in results:
                collector.add(result, rows.source_of(result.row))
                if progress:
                    progress(len(collector), len(rows))

    run_sync(collect())
    measured = collector.columns()
    if not measured.facts["drafted"].any():
        raise ModelError(f"no row got a draft: {collector.notes.most_common(1)[0][0]}")

    groups = collector.groups()
    overall, *by_group = _measure(
        measured, groups if len(groups) <= _MOST_GROUPS else {}, temperatures, ranks=not lacking
    )
    notes = [
        *lacking,
        *rows.notes,
        *_notes(overall, measured, collector, pipeline, grader, temperatures),
    ]
    evaluation = Evaluation(
        data=rows.path.name if rows.path else None,
        policy=policy.name,
        revision=pipeline.revision.id,
        models=tuple(collector.models),
        temperatures=tuple(temperatures),
        overall=overall,
        groups=dict(zip(groups, by_group, strict=False)),
        notes=tuple(notes),
    )
    if report:
        from guardrail.evaluation.report import render

        report.touch(mode=0o600)  # it shows withheld drafts
        report.write_text(render(evaluation, collector), encoding="utf-8")
    return evaluation


def _measure(
    columns: Columns,
    groups: Mapping[str, np.ndarray],
    temperatures: Sequence[float],
    *,
    ranks: bool,
) -> Iterator[Metrics]:
    """All rows first, then each group."""
    measurer = Measurer(columns) if ranks else None
    for rows in (np.arange(len(columns.units)), *groups.values()):
        signals = measurer.measure(rows) if measurer else {}
        yield summarise(columns.where(rows), signals, temperatures)


def _notes(
    overall: Metrics,
    columns: Columns,
    collector: Collector,
    pipeline: Pipeline,
    grader: ModelGrader | None,
    temperatures: Sequence[float],
) -> Iterator[str]:
    """Yield the caveats that a reader needs in order to interpret the metrics."""
    if unlabelled := overall.rows - overall.labelled:
        yield f"{_count(unlabelled)} left out of errors and rankings: no `answers`, or no draft"
    if overall.error_unguarded and overall.error_unguarded.value in (0, 1):
        kind = "wrong" if overall.error_unguarded.value else "right"
        yield f"every labelled answer is {kind}, so no signal can be ranked"
    if overall.error_allowed and overall.error_allowed.high == 0:
        yield "no allowed answer was wrong, which gives no interval: see calibrate --max-error"
    if "token_entropy" not in columns.signals:
        yield "token entropy is not available: the drafts came with no log probabilities"
    if grader and (others := overall.labelled - int(columns.facts["judged"].sum())):
        yield (
            f"{_count(others)} not graded by {grader.model.name}: it said neither yes nor no, or "
            "the row has its own label (--regrade sets that aside)"
        )
    if pipeline.calibration and set(collector.models) - {pipeline.calibration.valid_for.model}:
        yield f'the calibration is for "{pipeline.calibration.valid_for.model}", unlike some rows'
    if any(rule.target for rule in pipeline.policy.rules):
        yield "escalations to a model are not followed, and count as withheld"
    if spared := int(columns.facts["spared"].sum()):
        yield (
            f"{_count(spared)} did not need every signal or probe. A signal is ranked only where "
            "it was measured, so compare signals under `measure: all` and `early_stopping: false`"
        )
    chosen = columns.facts["logged"] * (1 - columns.facts["spot_check"])
    if unsampled := int(chosen[~np.isnan(columns.facts["wrong"])].sum()):
        yield (
            f"the labels of {_count(unsampled)} are not from spot checks, so the errors may not "
            "be those of your traffic (--sampled takes spot checks alone)"
        )
    if temperatures:
        yield "early stopping is off, and calls and probes include those at every temperature"
    if len(collector.groups()) > _MOST_GROUPS:
        yield f"there are more than {_MOST_GROUPS} groups, so none is reported on its own"
    for note, count in collector.notes.most_common(10):
        yield f"{_count(count)}: {note}"


def _count(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"


def _may_give_logprobs(policy: Policy) -> bool:
    spec = policy.model
    return spec is not None and spec.provider == "openai" and "logprobs" not in spec.params


def _lacking_extra(report: Path | None, *, is_kept: bool) -> list[str]:
    """Return a note if the `eval` extra is missing but the rows are saved; else raise for it."""
    try:
        with needs_extra("eval", "the report" if report else "ranking the signals"):
            import_module("guardrail.evaluation.report" if report else "sklearn")
    except PolicyError as error:
        if report or not is_kept:
            raise
        return [str(error)]
    return []


def _check_report(report: Path, *others: Path | None) -> None:
    """Raise before any model call is made if the report cannot be written."""
    if report.is_dir() or any(other and other.resolve() == report.resolve() for other in others):
        raise InputError(f"the report would overwrite {report}. Choose another --report.")
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=report.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {report}: {error.strerror}") from None


def _check_recorded_at(temperatures: Sequence[float], rows: Rows) -> None:
    for row in rows:
        recorded = {variant.temperature for variant in row.variants}
        if recorded and (absent := [t for t in temperatures if t not in recorded]):
            raise InputError(
                f"row {row.id} was not recorded at temperature {absent[0]:g}. "
                "TSU needs live rows, or a recording made with the same temperatures."
            )
