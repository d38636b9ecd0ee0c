"""The options, policy loading and terminal output that most commands share."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from guardrail.base.errors import InputError, PolicyError

if TYPE_CHECKING:
    from guardrail.policy import Policy

PolicyOption = Annotated[
    str, typer.Option("--policy", "-p", help="A policy file, or a preset's name.")
]
ModelOption = Annotated[
    str | None, typer.Option("--model", help="A model's name, in place of the policy's.")
]
BaseUrlOption = Annotated[
    str | None, typer.Option("--base-url", help="The API's address, in place of the policy's.")
]
SystemOption = Annotated[str | None, typer.Option(help="The application's system prompt.")]
LimitOption = Annotated[int | None, typer.Option(help="Use only the first rows.")]
ConcurrencyOption = Annotated[int, typer.Option(help="Rows in flight at once.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]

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
    typer.echo(json.dumps(data, indent=2, allow_nan=False))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Print names and values in two columns, leaving out those that are empty."""
    shown = [(name, printable(value)) for name, value in fields if value not in (None, "")]
    width = max(len(name) for name, _ in shown) + 2
    for name, value in shown:
        indented = value.replace("\n", "\n" + " " * width)
        typer.echo(typer.style(printable(name).ljust(width), dim=True) + indented)


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Show progress on stderr: a bar on a terminal, and a line for each tenth in a log."""
    if not sys.stderr.isatty():
        yield _log
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _log(done: int, total: int) -> None:
    if done * 10 // total > (done - 1) * 10 // total:
        typer.echo(f"{done}/{total} rows", err=True)
