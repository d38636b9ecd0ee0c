"""`guardrail eval`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from guardrail.base.errors import InputError
from guardrail.cli.common import (
    BaseUrlOption,
    ConcurrencyOption,
    JsonOption,
    LimitOption,
    ModelOption,
    PolicyOption,
    SystemOption,
    load_policy,
    print_json,
    printable,
    progress_bar,
)
from guardrail.cli.options import (
    ColumnOption,
    EncodingOption,
    SheetOption,
    UrlOption,
    filtered,
    open_log,
    read_rows,
)

if TYPE_CHECKING:
    from guardrail.audit import AuditLog, Filter
    from guardrail.evaluation import Evaluation
    from guardrail.policy import Policy
    from guardrail.values.model import Model


@filtered
def evaluate(
    where: Filter,
    policy: PolicyOption,
    data: Annotated[
        Path | None, typer.Argument(help="Rows in JSON Lines, JSON, CSV, TSV or .xlsx.")
    ] = None,
    from_audit: Annotated[
        bool, typer.Option("--from-audit", help="Use the audit log's decisions, as filtered below.")
    ] = False,
    url: UrlOption = None,
    drafted_by: Annotated[str | None, typer.Option(help="Only this model's decisions.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write each row and its recording here, and resume from it.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report here.")] = None,
    limit: LimitOption = None,
    concurrency: ConcurrencyOption = 4,
    system: SystemOption = None,
    temperatures: Annotated[
        str | None, typer.Option(help="Measure TSU over these, such as 0.3,0.7,1,1.4.")
    ] = None,
    judge: Annotated[
        str | None, typer.Option(help="A model that grades the answers, in place of matching.")
    ] = None,
    judge_base_url: Annotated[
        str | None, typer.Option(help="The judge's API, if it is not the policy's.")
    ] = None,
    regrade: Annotated[
        bool, typer.Option("--regrade", help="Grade rows that have a label, too.")
    ] = False,
    column: ColumnOption = None,
    sheet: SheetOption = None,
    encoding: EncodingOption = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a policy on your own data."""
    from guardrail import evaluation as library

    if (data is not None) == from_audit:
        raise InputError("give either a file of rows or --from-audit")
    where = replace(where, model=drafted_by)
    if data and (url or where != type(where)()):
        raise InputError("--url and the filters choose from the audit log, so add --from-audit")
    loaded = load_policy(policy, model, base_url)
    source = data or _decisions(open_log(policy, url), where)
    rows = read_rows(
        source, loaded, limit=limit, system=system, columns=column, sheet=sheet, encoding=encoding
    )
    with progress_bar() as progress:
        evaluation = library.evaluate(
            rows,
            loaded,
            judge=_judge(loaded, judge, judge_base_url),
            regrade=regrade,
            temperatures=_numbers(temperatures) if temperatures else (),
            out=out,
            report=report,
            concurrency=concurrency,
            progress=progress,
        )
    if as_json:
        print_json(evaluation.model_dump(mode="json"))
    else:
        _print(evaluation)
    for path in filter(None, (out, report)):
        typer.echo(f"Wrote {path}", err=True)


def _decisions(log: AuditLog, where: Filter) -> Iterator[dict[str, Any]]:
    if not log.list(where, limit=1):
        raise InputError("the audit log has no such decision. See `guardrail audit list`.")
    return (entry.document() for entry in log.entries(where))


def _numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f'write --temperatures like 0.3,0.7,1,1.4, not "{text}"') from None


def _judge(policy: Policy, name: str | None, base_url: str | None) -> Model | None:
    """Build the grading model, on the policy's provider or on the API at `base_url`."""
    if name is None:
        if base_url:
            raise InputError("--judge-base-url needs --judge MODEL too")
        return None
    block: dict[str, object] = {"provider": "openai", "base_url": base_url}
    if policy.model and not base_url:
        block = policy.model.model_dump(exclude={"params", "revision", "allow"})
    spec = policy.replace(paraphraser=block | {"name": name}).paraphraser
    return spec.build() if spec else None


def _print(evaluation: Evaluation) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from guardrail.evaluation.results import tables

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    layout = "\n{}" if console.width < 140 else " ({})"
    for table in tables(evaluation):
        console.print(Text(printable(table.title), "bold"))
        shown = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
        for position, name in enumerate(table.header):
            shown.add_column(name, justify="right" if position else "left", overflow="fold")
        for row in table.rows:
            texts = [Text(printable(cell.value)) for cell in row]
            for text, cell in zip(texts, row, strict=True):
                text.append(layout.format(cell.interval) if cell.interval else "", "dim")
            shown.add_row(*texts)
        console.print(shown, "")
    actions = ", ".join(
        f"{count:,} {action}" for action, count in evaluation.overall.actions.items()
    )
    typer.echo(f"Actions: {actions}. Ranges are 95% bootstrap intervals.")
    for note in evaluation.notes:
        typer.echo(f"note: {printable(note)}")
