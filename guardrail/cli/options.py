"""The options that choose a command's input: decisions in an audit log, or rows in a file."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from guardrail.base.errors import InputError
from guardrail.cli.common import note, parse_tags

if TYPE_CHECKING:
    from guardrail.audit import AuditLog, Filter
    from guardrail.evaluation.datasets.reader import Data, Rows
    from guardrail.policy import Policy

LogPolicyOption = Annotated[
    str | None, typer.Option("--policy", "-p", help="Use the audit log of this policy.")
]
UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url",
        help="The audit log's URL. By default GUARDRAIL_AUDIT_URL, else the policy's, "
        "else sqlite:///guardrail.db.",
    ),
]
IdArgument = Annotated[str, typer.Argument(metavar="ID", help="A decision's id, or its start.")]
LimitOption = Annotated[int, typer.Option("--limit", "-n", help="How many to show.")]

ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="FIELD=NAME",
        help="The column that holds a field, as in question=inputs.text. Repeat it for others.",
    ),
]
SheetOption = Annotated[str | None, typer.Option(help="The workbook's sheet, if it has several.")]
EncodingOption = Annotated[
    str | None, typer.Option(help="The data's encoding, such as cp1252, if it is not UTF-8.")
]


def open_log(policy: str | None, url: str | None) -> AuditLog:
    """Open a log that exists. A command never creates one."""
    from guardrail.audit import AuditLog

    if policy is None:
        return AuditLog(url, create=False)
    return AuditLog.for_policy(policy, url, create=False)


def _filter_options(
    since: Annotated[str | None, typer.Option(help="A date in UTC, or an age such as 7d.")] = None,
    until: Annotated[str | None, typer.Option(help="The same; exclusive.")] = None,
    action: Annotated[str | None, typer.Option(help="Only this action.")] = None,
    rule: Annotated[str | None, typer.Option(help="Only this rule.")] = None,
    policy_name: Annotated[str | None, typer.Option(help="Only the policy of this name.")] = None,
    revision: Annotated[str | None, typer.Option(help="Only this policy revision.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="Only KEY=VALUE. Repeatable.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only those with an error.")] = False,
    sampled: Annotated[bool, typer.Option("--sampled", help="Only spot checks.")] = False,
    unchecked: Annotated[
        str | None, typer.Option(help="Only those skipped, not_sampled, dropped or cancelled.")
    ] = None,
    search: Annotated[str | None, typer.Option(help="Words in the message or draft.")] = None,
) -> None:
    """Declare the options of a filter, which `filtered` adds to a command."""


def _filter(policy_name: str | None, tag: list[str] | None, **options: Any) -> Filter:
    from guardrail.audit import Filter

    if unchecked := options["unchecked"]:
        options["unchecked"] = unchecked.lower().replace("-", "_")
    # A flag that is not given chooses all decisions, and not those for which it is false.
    given = {name: value for name, value in options.items() if value is not False}
    return Filter(policy=policy_name, tags=parse_tags(tag), **given)


def filtered(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of a filter, in place of its parameter `where`.

    An option that the command has already keeps its own meaning.
    """
    later = {"Filter": Any}  # a stand-in, as importing the real one would slow --help down
    own = inspect.signature(command, eval_str=True, locals=later).parameters
    offered = inspect.signature(_filter_options, eval_str=True, locals=later).parameters
    added = {name: parameter for name, parameter in offered.items() if name not in own}

    @functools.wraps(command)
    def run(**options: Any) -> None:
        command(where=_filter(**{name: options.pop(name) for name in added}), **options)

    parameters = [p for p in (*own.values(), *added.values()) if p.name != "where"]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


@contextmanager
def counting(work: str) -> Iterator[Callable[[int], None]]:
    """Show on stderr how many rows are done, if that is a terminal."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn

    console = Console(stderr=True)
    with Progress(
        SpinnerColumn(),
        work + " {task.completed:,.0f} rows",
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task(work, total=None)
        yield lambda count: progress.update(task, completed=count)


def read_rows(
    data: Data,
    policy: Policy,
    *,
    limit: int | None,
    system: str | None,
    columns: list[str] | None,
    sheet: str | None,
    encoding: str | None,
) -> Rows:
    """Validate every row. If model calls may follow, first print how the file was read."""
    from guardrail.evaluation.datasets.reader import Rows

    rows = Rows(
        data,
        limit=limit,
        system=system,
        encoding=encoding,
        columns=_by_field(columns or []),
        sheet=sheet,
        limits=policy.limits,
    )
    if rows.undrafted or (rows.live and policy.model):
        for remark in rows.notes:
            note(remark)
    return rows


def _by_field(pairs: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in pairs:
        field, equals, name = pair.partition("=")
        if not equals:
            raise InputError(f'write --column as FIELD=NAME, such as question=prompt, not "{pair}"')
        if columns.setdefault(field, name) != name:
            raise InputError(f"--column names two columns for {field}")
    return columns
