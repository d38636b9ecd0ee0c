"""What the commands share: their options, their inputs and how they print."""

from __future__ import annotations

import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from operator import methodcaller
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from guardrail.base.errors import InputError, PolicyError

if TYPE_CHECKING:
    from guardrail.audit import AuditLog, Filter
    from guardrail.evaluation.datasets.reader import Data, Rows
    from guardrail.policy import Policy

PolicyOption = Annotated[str, Option("--policy", "-p", help="A policy file, or a preset's name.")]
ModelOption = Annotated[str | None, Option(help="A model's name, in place of the policy's.")]
BaseUrlOption = Annotated[str | None, Option(help="The API's address, in place of the policy's.")]
SystemOption = Annotated[str | None, Option(help="The application's system prompt.")]
LimitOption = Annotated[int | None, Option(help="Use only the first rows.")]
ConcurrencyOption = Annotated[int, Option(help="Rows in flight at once.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]
UrlOption = Annotated[
    str | None,
    Option(
        help="The audit log's URL. By default GUARDRAIL_AUDIT_URL, else the policy's, "
        "else sqlite:///guardrail.db."
    ),
]
_ID_HELP = "A decision's id, or its start."
IdArgument = Annotated[str, typer.Argument(metavar="ID", help=_ID_HELP)]
OptionalIdArgument = Annotated[str | None, typer.Argument(metavar="[ID]", help=_ID_HELP)]
SinceOption = Annotated[str | None, Option(help="A date in UTC, or an age such as 7d.")]
UntilOption = Annotated[str | None, Option(help="The same; exclusive.")]
PolicyNameOption = Annotated[str | None, Option(help="Only the policy of this name.")]
PageOption = Annotated[int, Option("--limit", "-n", help="How many to show.")]

ColumnOption = Annotated[
    list[str] | None,
    Option(metavar="FIELD=NAME", help="A field's column, as in question=inputs.text. Repeatable."),
]
SheetOption = Annotated[str | None, Option(help="The workbook's sheet, if it has several.")]
EncodingOption = Annotated[str | None, Option(help="The file's encoding, if not UTF-8.")]

_Command = Callable[..., None]
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def load_policy(source: str, model: str | None = None, base_url: str | None = None) -> Policy:
    """Load a policy, with `--model` and `--base-url` applied."""
    from guardrail.policy import Policy

    policy = Policy.load(source)
    changes = {key: value for key, value in (("name", model), ("base_url", base_url)) if value}
    if not changes:
        return policy
    if policy.model is None and not model:
        raise PolicyError(f"{source} names no model, so --base-url needs --model too")
    current = dict(policy.model) if policy.model else {"provider": "openai"}
    return policy.replace(model=current | changes)


def read_rows(data: Data, policy: Policy, *, columns: list[str] | None, **options: Any) -> Rows:
    """Validate every row. If model calls may follow, first print how the file was read."""
    from guardrail.evaluation.datasets.reader import Rows

    by_field: dict[str, str] = {}
    for field, equals, name in (pair.partition("=") for pair in columns or ()):
        if not equals:
            raise InputError(f'write --column as FIELD=NAME, as in question=prompt, not "{field}"')
        if by_field.setdefault(field, name) != name:
            raise InputError(f"--column names two columns for {field}")
    rows = Rows.of(data, policy, columns=by_field, **options)
    for remark in rows.notes if rows.undrafted or (rows.live and policy.model) else ():
        note(remark)
    return rows


def open_log(
    policy: Annotated[
        str | None, Option("--policy", "-p", help="Use the audit log of this policy.")
    ] = None,
    url: UrlOption = None,
) -> AuditLog:
    """Open a log that exists. A command never creates one."""
    from guardrail.audit import AuditLog

    if policy is None:
        return AuditLog(url, create=False)
    return AuditLog.for_policy(policy, url, create=False)


def _filter_options(
    since: SinceOption = None,
    until: UntilOption = None,
    action: Annotated[str | None, Option(help="Only this action.")] = None,
    rule: Annotated[str | None, Option(help="Only this rule.")] = None,
    policy_name: PolicyNameOption = None,
    revision: Annotated[str | None, Option(help="Only this policy revision.")] = None,
    model: Annotated[str | None, Option(help="Only this model.")] = None,
    user: Annotated[str | None, Option(help="Only this user.")] = None,
    tag: Annotated[list[str] | None, Option(help="Only KEY=VALUE. Repeatable.")] = None,
    failed: Annotated[bool, Option("--failed", help="Only those with an error.")] = False,
    sampled: Annotated[bool, Option("--sampled", help="Only spot checks.")] = False,
    unchecked: Annotated[
        str | None, Option(help="Only those skipped, not_sampled, dropped or cancelled.")
    ] = None,
    search: Annotated[str | None, Option(help="Words in the message or draft.")] = None,
) -> None:
    """Declare the options of a filter, which `with_filter` adds to a command."""


def _filter(policy_name: str | None, tag: list[str] | None, **options: Any) -> Filter:
    from guardrail.audit import Filter

    if unchecked := options["unchecked"]:
        options["unchecked"] = unchecked.lower().replace("-", "_")
    # A flag that is not given chooses all decisions, and not those for which it is false.
    given = {name: value for name, value in options.items() if value is not False}
    return Filter(policy=policy_name, tags=parse_tags(tag), **given)


def _with_options(
    target: str, declared: Callable[..., object], build: Callable[..., object], command: _Command
) -> _Command:
    """Give a command the parameters of `declared` as options, and `build` its `target` from them.

    An option that the command has already keeps its own meaning.
    """
    later = {"Filter": Any, "AuditLog": Any}  # importing the real ones would slow --help down
    own = inspect.signature(command, eval_str=True, locals=later).parameters
    offered = inspect.signature(declared, eval_str=True, locals=later).parameters
    added = {name: parameter for name, parameter in offered.items() if name not in own}

    @functools.wraps(command)
    def run(**options: Any) -> None:
        options[target] = build(**{name: options.pop(name) for name in added})
        command(**options)

    parameters = [p for p in (*own.values(), *added.values()) if p.name != target]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


with_filter = functools.partial(_with_options, "where", _filter_options, _filter)
with_log = functools.partial(_with_options, "log", open_log, open_log)


def parse_tags(pairs: list[str] | None) -> dict[str, str]:
    if any("=" not in pair for pair in pairs or ()):
        raise InputError("write --tag as KEY=VALUE")
    return dict(pair.split("=", 1) for pair in pairs or ())


def printable(text: object) -> str:
    """Escape control characters, so that a prompt or an answer cannot control the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def note(text: str) -> None:
    typer.echo(f"note: {printable(text)}", err=True)


def spans(removed: Iterable[tuple[int, int]]) -> str:
    listed = ", ".join(f"{start} to {end}" for start, end in removed)
    return listed and f"characters {listed}"


def print_json(data: Any) -> None:
    """Print JSON data, which may be or hold pydantic models."""
    dump = methodcaller("model_dump", mode="json")
    typer.echo(json.dumps(data, indent=2, allow_nan=False, default=dump))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Print names and values in two columns, leaving out those that are empty."""
    shown = [(name, printable(value)) for name, value in fields if value not in (None, "")]
    width = max(len(name) for name, _ in shown) + 2
    for name, value in shown:
        indented = value.replace("\n", "\n" + " " * width)
        typer.echo(typer.style(printable(name).ljust(width), dim=True) + indented)


@contextmanager
def progress_bar(work: str = "") -> Iterator[Callable[..., None]]:
    """Show on stderr how many rows are done: as a bar, or in a log as a line for each tenth."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(work, *columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(work, total=None)

    def advance(done: int, total: int | None = None) -> None:
        bar.update(task, completed=done, total=total)
        if total and not console.is_terminal and done * 10 // total > (done - 1) * 10 // total:
            typer.echo(f"{done}/{total} rows", err=True)

    with bar if console.is_terminal else nullcontext():
        yield advance
