"""``evaluate``: read, judge, grade, measure and report."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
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
from guardrail.evaluation.runner import Result, judge_for, run
from guardrail.pipeline.pipeline import Pipeline
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.values.model import ModelLike, as_model

Progress = Callable[[int, int], None]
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
    progress: Progress | None = None,
) -> Evaluation:
    """Measure a policy on ``data``: a file, or rows as dicts. The audit log is not touched.

    ``model`` and ``paraphraser`` take the place of the policy's. ``judge`` is a model that grades
    in place of matching, and ``regrade`` sets the rows' own labels aside. ``temperatures`` asks for
    TSU. ``out`` gets each row with its recording, and lets an interrupted run resume; ``report``
    gets an HTML page. ``progress`` is called with the rows done and their total. ``columns`` names
    the column that holds a field, as in ``{"question": "inputs.text"}``.
    """
    policy = Policy.load(policy)
    rows = (
        data
        if isinstance(data, Rows)
        else Rows(
            data,
            limit=limit,
            system=system,
            encoding=encoding,
            columns=columns,
            sheet=sheet,
            limits=policy.limits,
        )
    )
    out, report = (Path(path).expanduser() if path else None for path in (out, report))
    lacking = _lacking_extra(report, is_kept=out is not None)
    if report:
        _check_report(report, rows.path, out)
    if temperatures:
        policy = extra_signals.for_sweep(policy, temperatures)
        _check_recorded_at(temperatures, rows)
    judging = extra_signals.added_to(
        judge_for(policy, rows, model, paraphraser),
        temperatures,
        ask_for_logprobs=model is None and _may_give_logprobs(policy),
    )
    grader = ModelGrader(as_model(judge), policy) if judge else None
    run_sync(plugins.prepare(grader and grader.model))

    leading = ("risk", "unsupported", "disagreement", *policy.signals)
    collector = Collector(next(signal for signal in leading if signal in policy.signals))
    results = run(
        judging,
        rows,
        out=out,
        concurrency=concurrency,
        grader=grader,
        regrade=regrade,
        in_full=bool(out),
    )
    run_sync(_collect(results, collector, rows, progress))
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
        *_notes(overall, measured, collector, judging, grader, temperatures),
    ]
    evaluation = Evaluation(
        data=rows.path.name if rows.path else None,
        policy=policy.name,
        revision=judging.revision.id,
        models=tuple(collector.models),
        temperatures=tuple(temperatures),
        overall=overall,
        groups=dict(zip(groups, by_group, strict=False)),
        notes=tuple(notes),
    )
    if report:
        from guardrail.evaluation.report import render

        report.write_text(render(evaluation, collector), encoding="utf-8")
    return evaluation


async def _collect(
    results: AsyncGenerator[Result], collector: Collector, rows: Rows, progress: Progress | None
) -> None:
    async with aclosing(results):
        async for result in results:
            collector.add(result, rows.source_of(result.row))
            if progress:
                progress(len(collector), len(rows))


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
    judge: Pipeline,
    grader: ModelGrader | None,
    temperatures: Sequence[float],
) -> Iterator[str]:
    """What a reader needs to know in order to trust the figures."""
    if unlabelled := overall.rows - overall.labelled:
        yield f"{_count(unlabelled)} left out of errors and rankings: no `answers`, or no draft"
    if overall.error_unguarded and overall.error_unguarded.value in (0, 1):
        kind = "wrong" if overall.error_unguarded.value else "right"
        yield f"every labelled answer is {kind}, so no signal can be ranked"
    if overall.error_allowed and overall.error_allowed.high == 0:
        yield "no allowed answer was wrong, which gives no interval: see calibrate --max-error"
    if "token_entropy" not in columns.signals:
        yield "token entropy is not to be had: the drafts came with no log probabilities"
    if grader and (others := overall.labelled - int(columns.facts["judged"].sum())):
        yield (
            f"{_count(others)} not graded by {grader.model.name}: it said neither yes nor no, or "
            "the row has its own label (--regrade sets that aside)"
        )
    if judge.calibration and set(collector.models) - {judge.calibration.valid_for.model}:
        yield f'the calibration is for "{judge.calibration.valid_for.model}", unlike some rows'
    if any(rule.target for rule in judge.policy.rules):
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
    """Without the extra, rows are still scored if they will be kept for later."""
    try:
        with needs_extra("eval", "the report" if report else "ranking the signals"):
            import_module("guardrail.evaluation.report" if report else "sklearn")
    except PolicyError as error:
        if report or not is_kept:
            raise
        return [str(error)]
    return []


def _check_report(report: Path, *others: Path | None) -> None:
    """Find out before the calls are paid for that the report cannot be written."""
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
