"""The command tree, and the one place where errors become messages and exit statuses."""

import io
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from guardrail.base.errors import GuardrailError, InputError, PolicyError
from guardrail.cli import ask, audit, evaluate, policy, review, serve
from guardrail.cli.common import printable

app = typer.Typer(
    help="Stop an LLM application from serving answers that its model is probably making up.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would show local variables, and so prompts
)
policy_app = typer.Typer(help="Validate a policy, or try it on past traffic.", no_args_is_help=True)

app.command()(ask.ask)
app.command()(policy.init)
app.command("eval")(evaluate.evaluate)
app.command()(evaluate.calibrate)
app.command()(evaluate.train)
app.command()(serve.serve)
policy_app.command()(policy.check)
policy_app.command()(policy.schema)
policy_app.command()(policy.replay)
app.add_typer(policy_app, name="policy")
app.add_typer(audit.app, name="audit")
app.add_typer(review.app, name="review")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"guardrail {version('uncertainty-guardrail')}")
        raise typer.Exit


@app.callback()
def _options(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that come before a command."""


def main() -> None:
    sys.path.append(str(Path.cwd()))  # for a policy's module:name plug-ins
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow locale must not lose a report
    try:
        app()
    except BrokenPipeError:  # as in `guardrail audit export | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (GuardrailError, OSError) as error:
        typer.echo(f"error: {printable(error)}", err=True)
        is_wrong_input = isinstance(error, InputError | PolicyError | FileNotFoundError)
        sys.exit(2 if is_wrong_input else 1)
