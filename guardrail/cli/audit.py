"""`guardrail audit`."""

from __future__ import annotations

import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer
from typer import Option

from guardrail.base.errors import InputError
from guardrail.cli import common, log_output
from guardrail.cli.common import JsonOption, print_fields, print_json, printable, progress_bar

if TYPE_CHECKING:
    from guardrail.audit import AuditLog, Filter

app = typer.Typer(help="Read, check and trim the audit log.", no_args_is_help=True)


@app.command("list")
@common.with_filter
@common.with_log
def list_decisions(
    log: AuditLog,
    where: Filter,
    limit: common.PageOption = 20,
    before: Annotated[str | None, Option(help="Go on from this decision's id.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List decisions, newest first."""
    page = log.list(where, limit, before and log.complete_id(before))
    if as_json:
        print_json(page)
    elif not page:
        typer.echo("No decisions match.")
    else:
        log_output.print_summaries(page, "action", lambda summary: summary.action)


@app.command()
@common.with_log
def show(log: AuditLog, decision_id: common.IdArgument, as_json: JsonOption = False) -> None:
    """Show a decision with its draft and evidence."""
    entry = log.get(log.complete_id(decision_id))
    if as_json:
        print_json(entry.document(calibration=True))
    else:
        log_output.print_entry(entry)


@app.command()
@common.with_filter
@common.with_log
def stats(
    log: AuditLog,
    where: Filter,
    by: Annotated[
        str | None,
        Option(
            help="minute, hour, day, month, policy, revision, model, rule, action, mode or tag:KEY."
        ),
    ] = None,
    false_alarm_rate: Annotated[float, Option(help="Of the drift alarm.")] = 0.01,
    fail_on_drift: Annotated[
        bool, Option("--fail-on-drift", help="Exit with 1 on a drift alarm.")
    ] = False,
    max_error: Annotated[
        float | None, Option(help="Say how many more labels would show this error rate.")
    ] = None,
    confidence: Annotated[float, Option(help="Of the bound on wrong answers.")] = 0.9,
    as_json: JsonOption = False,
) -> None:
    """Show results and cost, what enforcing would do, a bound on wrong answers, and drift."""
    bounds = log.bounds(where, confidence=confidence, max_error=max_error)
    groups = log.stats(where, by) if by else []
    total = next(iter(log.stats(where)), None)
    drifts = log.drift(where, false_alarm_rate=false_alarm_rate)
    if as_json:
        print_json({"total": total, "groups": groups, "drift": drifts, "bounds": bounds})
    elif total is None:
        typer.echo("No decisions match.")
    else:
        log_output.print_totals(total, log.failures(where))
        if by and groups:
            typer.echo()
            log_output.print_groups(by, groups)
        for bound in bounds:
            log_output.print_bound(bound)
        whole = type(where)(policy=where.policy, model=where.model, since=where.since)
        if bounds and where != whole:
            typer.echo("That is only among the decisions that your filters choose.")
        if not bounds:
            typer.echo(
                "\nA bound on wrong answers needs spot checks of the policy as it stands. "
                "`review: {spot_check: 0.1}` or `serve --spot-check 0.1` draws them."
            )
        for drift in drifts:
            if drift.checks or fail_on_drift:
                log_output.print_drift(drift)
    if fail_on_drift and any(drift.alarm for drift in drifts):
        raise typer.Exit(1)


@app.command()
@common.with_filter
@common.with_log
def export(
    log: AuditLog,
    where: Filter,
    format: Annotated[
        str | None, Option(help="jsonl, or csv (the default when --out ends in .csv).")
    ] = None,
    out: Annotated[Path | None, Option(help="A file, in place of stdout.")] = None,
) -> None:
    """Write decisions as JSON Lines or CSV, oldest first."""
    is_csv_file = out is not None and out.suffix.lower() == ".csv"
    kind: Any = (format or ("csv" if is_csv_file else "jsonl")).lower()
    # Excel reads CSV as UTF-8 only if it starts with a byte order mark.
    encoding = "utf-8-sig" if out and kind == "csv" else "utf-8"
    with progress_bar("exported") as progress, _output(out, encoding) as file:
        count = log.export(file, where, format=kind, progress=progress)
    if out:
        typer.echo(f"Wrote {_decisions(count)} to {out}.", err=True)


@contextmanager
def _output(path: Path | None, encoding: str) -> Iterator[TextIO]:
    """Open stdout, or a temporary file that replaces `path` only once it is complete."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding=encoding, newline="")
        yield sys.stdout
        return
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"--out must name a file in a folder that exists, and {path} does not")
    if path.exists():
        with path.open("rb") as earlier:
            is_database = earlier.read(15) == b"SQLite format 3"
        if is_database:
            raise InputError(f"{path} is a database. --url names the log, and --out the export.")
    handle, partial = tempfile.mkstemp(dir=path.parent, prefix=".export")  # for its owner only
    try:
        with os.fdopen(handle, "w", encoding=encoding, newline="") as file:
            yield file
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


@app.command()
@common.with_log
def verify(
    log: AuditLog,
    head: Annotated[str | None, Option(help="The head of an earlier check.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check the hash chain. Exit with 1 if a row was changed, removed or inserted."""
    with progress_bar("verified") as progress:
        result = log.verify(head, progress=progress)
    if as_json:
        print_json(result)
    elif result.fault:
        typer.echo(f"The chain is broken: {printable(result.fault.message)}.")
    else:
        typer.echo("The chain is intact.")
        print_fields(
            [
                ("rows", f"{result.rows:,}"),
                ("pruned", f"through row {result.pruned_through}" if result.pruned_through else ""),
                ("keyed", f"from row {result.keyed_from}" if result.keyed_from else "no"),
                ("head", result.head),
            ]
        )
    if not result.ok:
        raise typer.Exit(1)


@app.command()
@common.with_log
def erase(
    log: AuditLog,
    decision_id: common.OptionalIdArgument = None,
    user: Annotated[str | None, Option(help="Erase all decisions of this user.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Remove the texts, images, user and tags of a decision, or of a user's decisions."""
    count = log.erase(None if decision_id is None else log.complete_id(decision_id), user=user)
    if as_json:
        print_json({"erased": count})
    else:
        typer.echo(f"Erased {_decisions(count)}.")


@app.command()
@common.with_log
def prune(
    log: AuditLog,
    older_than: Annotated[str, Option(help="An age such as 90d, or a date in UTC.")],
    as_json: JsonOption = False,
) -> None:
    """Remove old decisions altogether."""
    pruned = log.prune(older_than)
    if as_json:
        print_json(pruned)
        return
    typer.echo(f"Pruned {_decisions(pruned.decisions)}.")
    if pruned.unreviewed:
        typer.echo(f"{pruned.unreviewed:,} of them still waited for a review or a webhook.")
    if pruned.erased:
        typer.echo(f"Erased {_decisions(pruned.erased)} that younger rows precede in the chain.")
    if pruned.copies_remain:
        typer.echo(
            "Copies of their text remain in the database's files, because another connection, "
            "such as a backup, is still reading. Prune again when it has finished."
        )


def _decisions(count: int) -> str:
    return f"{count:,} decision{'' if count == 1 else 's'}"
