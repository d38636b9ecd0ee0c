"""The commands that work on rows of data: `eval`, `calibrate` and `train`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from guardrail.base.errors import InputError, NotCertified
from guardrail.cli import common
from guardrail.cli.common import load_policy, open_log, print_json, printable, read_rows

if TYPE_CHECKING:
    from guardrail.audit import Filter
    from guardrail.calibration import Calibration
    from guardrail.evaluation import Evaluation
    from guardrail.policy import Policy
    from guardrail.values.model import Model

FromAuditOption = Annotated[bool, Option("--from-audit", help="Use the audit log's decisions.")]


@common.with_filter
def evaluate(
    where: Filter,
    data: Annotated[
        Path | None, Argument(help="JSON Lines, JSON, CSV, TSV or .xlsx. By default, a sample.")
    ] = None,
    policy: common.PolicyOption = "rag",
    from_audit: FromAuditOption = False,
    url: common.UrlOption = None,
    drafted_by: Annotated[str | None, Option(help="Only this model's decisions.")] = None,
    out: Annotated[Path | None, Option(help="Record each row here, and resume from it.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report here.")] = None,
    limit: common.LimitOption = None,
    concurrency: common.ConcurrencyOption = 4,
    system: common.SystemOption = None,
    temperatures: Annotated[str, Option(help="Measure TSU over these, as in 0.3,0.7,1.4.")] = "",
    judge: Annotated[str | None, Option(help="A model that grades, in place of matching.")] = None,
    judge_base_url: Annotated[str | None, Option(help="Its API, if not the policy's.")] = None,
    regrade: Annotated[bool, Option("--regrade", help="Grade labelled rows too.")] = False,
    column: common.ColumnOption = None,
    sheet: common.SheetOption = None,
    encoding: common.EncodingOption = None,
    model: common.ModelOption = None,
    base_url: common.BaseUrlOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Measure a policy on your data or, with no file, on a labelled sample."""
    from guardrail import evaluation as library
    from guardrail.evaluation.datasets.reader import Data

    where = replace(where, model=drafted_by)
    if data and from_audit:
        raise InputError("give either a file of rows or --from-audit")
    if not from_audit and (url or where != type(where)()):
        raise InputError("--url and the filters choose from the audit log, so add --from-audit")
    try:
        sweep = [float(number) for number in temperatures.replace(",", " ").split()]
    except ValueError:
        raise InputError(f'write --temperatures like 0.3,0.7,1, not "{temperatures}"') from None
    loaded = load_policy(policy, model, base_url)
    source: Data = data or library.SAMPLE
    if from_audit:
        if not (log := open_log(policy, url)).list(where, limit=1):
            raise InputError("the audit log has no such decision. See `guardrail audit list`.")
        source = (entry.document() for entry in log.entries(where))
    rows = read_rows(
        source, loaded, limit=limit, system=system, columns=column, sheet=sheet, encoding=encoding
    )
    with common.progress_bar() as progress:
        evaluation = library.evaluate(
            rows,
            loaded,
            judge=_grader(loaded, judge, judge_base_url),
            regrade=regrade,
            temperatures=sweep,
            out=out,
            report=report,
            concurrency=concurrency,
            progress=progress,
        )
    if as_json:
        print_json(evaluation)
    else:
        _print(evaluation)
    for path in filter(None, (out, report)):
        typer.echo(f"Wrote {path}", err=True)
    if evaluation.overall.failed == evaluation.overall.rows:
        raise typer.Exit(1)


def calibrate(
    policy: common.PolicyOption,
    data: Annotated[Path | None, Argument(help="Rows like your traffic, as for eval.")] = None,
    out: Annotated[Path | None, Option(help="By default, the file that the policy names.")] = None,
    max_error: Annotated[
        float | None, Option(help="The share of wrong answers to certify.")
    ] = None,
    confidence: Annotated[float, Option(help="How sure the certificate must be.")] = 0.9,
    from_audit: FromAuditOption = False,
    url: common.UrlOption = None,
    since: common.SinceOption = None,
    until: common.UntilOption = None,
    max_risk: Annotated[float, Option(help="Certify no threshold above this risk.")] = 0.5,
    column: common.ColumnOption = None,
    sheet: common.SheetOption = None,
    encoding: common.EncodingOption = None,
    record: Annotated[Path | None, Option(help="Record each row here, and resume from it.")] = None,
    system: common.SystemOption = None,
    limit: common.LimitOption = None,
    concurrency: common.ConcurrencyOption = 4,
    seed: Annotated[int, Option(help="Draws the rows that certify. Choose it once.")] = 0,
    model: common.ModelOption = None,
    base_url: common.BaseUrlOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Fit percentiles, risk and early stopping, and certify an error rate."""
    from guardrail import calibration as library
    from guardrail.audit import Filter

    if (data is not None) == from_audit:
        raise InputError("give either a file of rows or --from-audit")
    loaded = load_policy(policy, model, base_url)
    named = loaded.beside(loaded.calibration) if loaded.calibration else None
    target = _target(out, named, record)
    rows = data and read_rows(
        data, loaded, limit=limit, system=system, columns=column, sheet=sheet, encoding=encoding
    )
    try:
        with common.progress_bar() as progress:
            calibration = library.calibrate(
                rows or open_log(policy, url),
                loaded,
                max_error=max_error,
                confidence=confidence,
                system=system,
                limit=limit,
                record=record,
                concurrency=concurrency,
                seed=seed,
                max_risk=max_risk,
                where=Filter(since=since, until=until) if since or until else None,
                progress=progress,
            )
    except NotCertified as error:
        if as_json:
            offer = {"max_error": error.max_error, "coverage": error.coverage}
            print_json({"error": str(error), "certifiable": offer, "more_rows": error.more_rows})
        raise
    calibration.save(target)
    if loaded.model and (made_for := calibration.valid_for.model) != loaded.model.name:
        common.note(f'the rows are from "{made_for}", so it will load for no other model')
    if not named or named.resolve() != target.resolve():
        common.note(f"to use it, put `calibration: {target.resolve()}` in the policy")
    if as_json:
        shown = {"valid_for", "rows", "certificate", "expected", "risk_model", "remarks"}
        print_json({"out": str(target), **calibration.model_dump(mode="json", include=shown)})
    else:
        common.print_fields([*_described(calibration), ("wrote", target)])


def train(
    data: Annotated[Path, Argument(help="Rows with context, response, correct and spans.")],
    out: Annotated[Path, Option(help="A new folder for the adapter.")],
    base: Annotated[
        str | None, Option(help="Start a new adapter on this encoder, not from the shipped one.")
    ] = None,
    layers: Annotated[
        int | None, Option(min=1, help="Start a new adapter on this many of the encoder's layers.")
    ] = None,
    language: Annotated[
        list[str] | None, Option(help="A language of the rows, such as de. Repeat it.")
    ] = None,
    epochs: Annotated[int, Option(min=1, help="Passes over the rows.")] = 2,
    rate: Annotated[float, Option(min=0, max=1, help="The learning rate.")] = 2e-4,
    device: Annotated[str | None, Option(help="Such as cpu. By default, any GPU.")] = None,
    column: common.ColumnOption = None,
    sheet: common.SheetOption = None,
    encoding: common.EncodingOption = None,
) -> None:
    """Train the local checker `entailment` on labelled answers."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Name a new folder with --out")
    rows = read_rows(data, load_policy("rag"), columns=column, sheet=sheet, encoding=encoding)
    training = import_module("guardrail.adapters.sentence_transformers.training")
    with common.progress_bar() as done:
        remarks = training.train(
            rows,
            out,
            base=base,
            layers=layers,
            languages=tuple(language or ()),
            epochs=epochs,
            rate=rate,
            device=device,
            done=done,
        )
    typer.echo("\n".join([*remarks, f"Use it with checker: {{name: entailment, model: {out}}}"]))


def _grader(policy: Policy, name: str | None, base_url: str | None) -> Model | None:
    """Build the grading model, on the policy's provider or on the API at `base_url`."""
    from guardrail.values.model import ModelSpec

    if base_url and not name:
        raise InputError("--judge-base-url needs --judge MODEL too")
    block: dict[str, object] = {"provider": "openai", "base_url": base_url}
    if policy.model and not base_url:
        block = policy.model.model_dump(include={*ModelSpec.model_fields} - {"params", "revision"})
    spec = policy.replace(paraphraser=block | {"name": name}).paraphraser if name else None
    return spec.build() if spec else None


def _print(evaluation: Evaluation) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from guardrail.evaluation.tables import tables

    typer.echo(printable("\n".join(evaluation.summary)) + "\n")
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 200
    layout = "\n{}" if console.width < 140 else " ({})"
    for table in (each for each in tables(evaluation) if not each.is_detail):
        console.print(Text(printable(table.title), "bold"))
        console.print(Text(table.caption, "dim"), end="\n" * bool(table.caption))
        shown = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
        for position, name in enumerate(table.header):
            shown.add_column(name, justify="right" if position else "left", overflow="fold")
        for row in table.rows:
            cells = (
                (printable(value), (rest and layout.format(rest), "dim")) for value, rest in row
            )
            shown.add_row(*(Text.assemble(*cell) for cell in cells))
        console.print(shown, "")
    actions = ", ".join(f"{n:,} {action}" for action, n in evaluation.overall.actions.items())
    typer.echo(printable(f'Actions of "{evaluation.policy}": {actions}. Intervals are 95%.'))
    for note in evaluation.notes:
        typer.echo(f"note: {printable(note)}")


def _target(out: Path | None, named: Path | None, record: Path | None) -> Path:
    """Return the calibration's path, after checking before any model call that it is writable."""
    from guardrail.policy.policy import presets

    if not out and (not named or named.parent in {path.parent for path in presets().values()}):
        raise InputError("say where to write the calibration, with --out FILE")
    out = out or Path(str(named))
    is_other = out.is_file() and out.stat().st_size and b'"valid_for"' not in out.read_bytes()
    if is_other or out.is_dir() or (record and record.resolve() == out.resolve()):
        raise InputError(f"{out} is not a calibration, and would be lost. Choose another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=out.parent).close()
    return out


def _described(calibration: Calibration) -> Iterator[tuple[str, object]]:
    yield "remarks", "\n".join(calibration.remarks)
    if proof := calibration.certificate:
        yield "certified", f"{proof}\n{proof.evidence}"
        yield "threshold", f"risk {proof.threshold:.3f}" if proof.threshold < 1 else None
    if expected := calibration.expected:
        yield "coverage", f"{expected.coverage:.0%} of drafts released"
        if expected.error is not None and not proof:
            yield "error", f"{expected.error:.0%} of those wrong on these rows; not certified"
        yield "cost", f"{expected.probes:.1f} probes and {expected.calls:.1f} calls an answer"
        yield "rules fired", "\n".join(f"{k}: {share:.0%}" for k, share in expected.rules.items())
    yield "model", calibration.valid_for.model
    yield "fitted to", f"{calibration.rows} rows"
    yield "adapted", ", ".join(calibration.baselines)
    yield "risk from", calibration.risk_model and ", ".join(calibration.risk_model.weights)
