"""Evaluate a policy on a data set: run its rows, grade them, compute metrics and report."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from tempfile import TemporaryFile

from guardrail.base import plugins
from guardrail.base.concurrency import run_sync
from guardrail.base.errors import InputError, ModelError, needs_extra
from guardrail.evaluation import extra_signals
from guardrail.evaluation.datasets.reader import Data, Rows
from guardrail.evaluation.grading import ModelGrader
from guardrail.evaluation.metrics.summary import Collector, summarise
from guardrail.evaluation.metrics.thresholds import MOST_ROWS, Trial, tunable
from guardrail.evaluation.results import Evaluation, Metrics
from guardrail.evaluation.runner import pipeline_for, run
from guardrail.evaluation.tables import summary
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.values.model import ModelLike, as_model

SAMPLE = Path(__file__).with_name("sample.jsonl")
"""Answers and tool calls to try a judge on. A model wrote and labelled them."""

_MOST_GROUPS = 100
_ABOUT_THE_SAMPLE = (
    "A model wrote and labelled this sample. It tests the judge, and does not show how often your "
    "own application errs."
)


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

    Args:
        data: A data file, `SAMPLE`, or rows as dicts. For the audit log, pass `(entry.document()
            for entry in log.entries(where))`; rows that a redactor changed need a live judge.
        policy: A `Policy`, a mapping, a file or a preset's name.
        model: The model to use in place of the policy's.
        paraphraser: The model that rewords questions, in place of the policy's.
        judge: A model that grades the answers. Where it says neither yes nor no, matching decides.
        regrade: Whether to grade rows that have a label of their own, too.
        system: The system prompt of live rows that have neither their own nor `messages`.
        temperatures: Two or more rising temperatures, at each of which the probes are sent again
            to measure `Metrics.tsu`. The signals are named like `disagreement@0.3`.
        out: A JSON Lines file for each row with its decision and recording, from which an
            interrupted run resumes. With `out` or `report`, live rows get all their probes.
        report: A file for an HTML report, which needs the `eval` extra.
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
    options = {"system": system, "encoding": encoding, "columns": columns, "sheet": sheet}
    rows = Rows.of(data, policy, limit=limit, **options)
    out, report = (Path(path).expanduser() if path else None for path in (out, report))
    if report:
        with needs_extra("eval", "the report"):
            from guardrail.evaluation.report import render
        _check_report(report, rows.path, out)
    if temperatures:
        policy = extra_signals.for_sweep(policy, temperatures, rows)
    pipeline = pipeline_for(policy, rows, model, paraphraser)
    pipeline = extra_signals.added_to(pipeline, temperatures, has_own_model=model is None)
    grader = ModelGrader(as_model(judge), policy) if judge else None
    run_sync(plugins.prepare(grader and grader.model))
    leading = ("risk", "unsupported", "disagreement", *policy.signals)
    collector = Collector(next(signal for signal in leading if signal in policy.signals))
    trial = Trial(pipeline)

    async def collect() -> None:
        in_full = bool(out or report)
        results = run(pipeline, rows, out, concurrency, grader, regrade=regrade, in_full=in_full)
        async with aclosing(results):
            async for result in results:
                collector.add(result, rows.source_of(result.row))
                await trial.add(result)
                if progress:
                    progress(len(collector.facts), len(rows))

    run_sync(collect())
    if not collector.count("drafted"):
        raise ModelError(f"no row got a draft: {collector.errors.most_common(1)[0][0]}")
    groups = dict(sorted(collector.groups.items())) if len(collector.groups) <= _MOST_GROUPS else {}
    overall, *by_group = summarise(collector, [*groups.values()], temperatures)
    read = [*dict.fromkeys(signal for _, signal in tunable(policy))]
    are_given = len(rows) in (collector.count("given"), rows.live - rows.undrafted)
    findings = summary(overall, read, are_given=are_given)
    evaluation = Evaluation(
        summary=(*_findings(findings, collector), *[_ABOUT_THE_SAMPLE] * (rows.path == SAMPLE)),
        data=rows.path.name if rows.path else None,
        policy=policy.name,
        revision=pipeline.revision.id,
        models=tuple(collector.models),
        temperatures=tuple(temperatures),
        overall=overall,
        groups=dict(zip(groups, by_group, strict=True)),
        signals_read=tuple(read),
        thresholds=tuple(trial.tables(overall)),
        notes=(*rows.notes, *_notes(overall, collector, trial, grader)),
    )
    if report:
        report.touch(mode=0o600)
        report.chmod(0o600)  # it shows withheld drafts
        report.write_text(render(evaluation, collector), encoding="utf-8")
    return evaluation


def _findings(sentences: Sequence[str], collector: Collector) -> Iterator[str]:
    """Yield the summary's sentences, and what they leave out. Failures come before all else."""
    if failed := collector.count("failed"):
        cause = collector.errors.most_common(1)[0][0].rstrip(".")
        yield f"{_count(failed)} failed, and count as neither stopped nor altered: {cause}."
    yield from sentences
    if unread := collector.count("unread"):
        yield f"Mended does not mean right: no label is about the new text of {_count(unread)}."
    if presumed := collector.count("presumed"):
        yield f"Left out: {_count(presumed)} edited, where no label says if the draft was right."
    if passed_on := collector.count("passed_on"):
        yield f"Left out: {_count(passed_on)} that the policy does not check, such as tool calls."


def _notes(
    overall: Metrics, collector: Collector, trial: Trial, grader: ModelGrader | None
) -> Iterator[str]:
    """Yield the caveats that a reader needs in order to interpret the metrics."""
    policy, calibration = trial.policy, trial.calibration
    if unlabelled := overall.rows - overall.labelled:
        yield f"{_count(unlabelled)} left out of errors and rankings: no label or `answers`"
    if overall.error_allowed and overall.error_allowed.high == 0:
        yield "no allowed answer was wrong, which gives no interval: see calibrate --max-error"
    if grader and (others := overall.labelled - collector.count("judged")):
        yield (
            f"{_count(others)} not graded by {grader.model.name}: it said neither yes nor no, or "
            "the row has its own label (--regrade sets that aside)"
        )
    if calibration and set(collector.models) - {calibration.valid_for.model}:
        yield f'the calibration is for "{calibration.valid_for.model}", unlike some rows'
    if any(rule.target for rule in policy.rules):
        yield "escalations to a model are not followed, and count as withheld"
    if trial.is_partial:
        yield (
            "thresholds that need probes or verdicts which these rows lack are left out. "
            "Evaluate the questions with --out or --report, which send every probe"
        )
    if overall.rows > MOST_ROWS:
        yield f"other thresholds were tried on the first {MOST_ROWS:,} rows"
    if chosen := collector.count("chosen"):
        yield (
            f"the labels of {_count(chosen)} are not from spot checks, so the errors may not "
            "be those of your traffic (--sampled takes spot checks alone)"
        )
    if overall.tsu:
        yield "early stopping is off, and calls and probes include those at every temperature"
    if len(collector.groups) > _MOST_GROUPS:
        yield f"there are more than {_MOST_GROUPS} groups, so none is reported on its own"
    for note, count in (collector.notes + collector.failures).most_common(10):
        yield f"{_count(count)}: {note}"


def _count(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"


def _check_report(report: Path, *others: Path | None) -> None:
    """Raise before any model call is made if the report cannot be written."""
    if report.is_dir() or any(other and other.resolve() == report.resolve() for other in others):
        raise InputError(f"the report would overwrite {report}. Choose another --report.")
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=report.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {report}: {error.strerror}") from None
