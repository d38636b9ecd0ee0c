"""`guardrail review`."""

from __future__ import annotations

import json
import re
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from guardrail.base.errors import AuditError, InputError, unknown
from guardrail.cli import log_output
from guardrail.cli.common import JsonOption, print_fields, print_json, printable
from guardrail.cli.options import IdArgument, LimitOption, LogPolicyOption, UrlOption, open_log

if TYPE_CHECKING:
    from guardrail.audit import AuditLog
    from guardrail.audit.review.webhooks import Deliveries

app = typer.Typer(help="Work through the drafts that wait for a person.", no_args_is_help=True)

ReviewerOption = Annotated[str | None, typer.Option(help="Your name, for the log.")]
NoteOption = Annotated[str | None, typer.Option(help="A remark that only operators see.")]
SpanOption = Annotated[
    list[str] | None,
    typer.Option(metavar="START:END", help="Offsets of wrong text in the draft. Repeatable."),
]
QuoteOption = Annotated[
    list[str] | None, typer.Option(help="Wrong text, copied from the draft. Repeatable.")
]
_LABELS = {"right": True, "wrong": False}


@app.command("list")
def list_waiting(
    policy: LogPolicyOption = None,
    url: UrlOption = None,
    kind: Annotated[str | None, typer.Option(help="escalation or spot_check.")] = None,
    policy_name: Annotated[str | None, typer.Option(help="Only the policy of this name.")] = None,
    limit: LimitOption = 20,
    after: Annotated[str | None, typer.Option(help="Go on from this decision's id.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the waiting drafts, oldest first."""
    log = open_log(policy, url)
    chosen: Any = kind and kind.lower().replace("-", "_")
    page = log.queue(chosen, limit, after and log.complete_id(after), policy=policy_name)
    if as_json:
        print_json([summary.model_dump(mode="json") for summary in page])
        return
    if page:
        log_output.print_table(
            ["id", "time (UTC)", "kind", "rule", "question → draft"],
            (
                [
                    s.id[:12],
                    f"{s.created_at:%Y-%m-%d %H:%M}",
                    s.waiting,
                    s.rule,
                    log_output.preview(s),
                ]
                for s in page
            ),
        )
    sizes = log.queue_size(policy=policy_name)
    typer.echo("Waiting: " + ", ".join(f"{name} {n:,}" for name, n in sizes.items()))


@app.command()
def resolve(
    decision_id: IdArgument,
    verdict: Annotated[str, typer.Argument(help="approve, trim, correct or reject.")],
    text: Annotated[str | None, typer.Option(help="With correct: the right answer.")] = None,
    span: SpanOption = None,
    quote: QuoteOption = None,
    reviewer: ReviewerOption = None,
    note: NoteOption = None,
    policy: LogPolicyOption = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Approve, trim, correct or reject a draft that awaits review, and send its webhook."""
    log = open_log(policy, url)
    chosen: Any = verdict.lower()
    decision_id = log.complete_id(decision_id)
    spans = _spans(log, decision_id, span or [], quote or [])
    outcome = log.resolve(
        decision_id, chosen, reviewer=reviewer, text=text, spans=spans, note=note, deliver=False
    )
    if as_json:
        print_json(outcome.model_dump(mode="json"))
    elif outcome.status == "final":
        typer.echo("The spot check is recorded.")
    else:
        print_fields([("status", outcome.status), ("the caller gets", outcome.text)])
    for error in log.deliver().errors:
        retry = "`guardrail review deliver` or a gateway will try again"
        typer.echo(f"warning: {printable(error)}; {retry}", err=True)


@app.command()
def label(
    decision_id: IdArgument,
    label: Annotated[str, typer.Argument(help="right or wrong.")],
    span: SpanOption = None,
    quote: QuoteOption = None,
    reviewer: ReviewerOption = None,
    note: NoteOption = None,
    policy: LogPolicyOption = None,
    url: UrlOption = None,
) -> None:
    """Label any decision's draft as right or wrong, and optionally mark the wrong text."""
    if label.lower() not in _LABELS:
        raise InputError(unknown("label", label, _LABELS))
    log = open_log(policy, url)
    decision_id = log.complete_id(decision_id)
    spans = _spans(log, decision_id, span or [], quote or [])
    log.label(decision_id, _LABELS[label.lower()], spans=spans, reviewer=reviewer, note=note)
    typer.echo(f"Labelled as {label.lower()}.")


def _spans(
    log: AuditLog, decision_id: str, offsets: list[str], quotes: list[str]
) -> list[tuple[int, int]]:
    spans = []
    for typed in offsets:
        if not (pair := re.fullmatch(r"\[?\s*(\d{1,9})\s*[-:,]\s*(\d{1,9})[\])]?", typed.strip())):
            raise InputError(f'write a span as START:END, such as 30:49, and not "{typed}"')
        spans.append((int(pair[1]), int(pair[2])))
    answer = log.get(decision_id).final.answer
    draft = answer.content if answer else ""
    for quote in quotes:
        if (count := draft.count(quote)) != 1:
            raise InputError(f'"{quote}" is in the draft {count} times. Quote what is there once.')
        spans.append((start := draft.index(quote), start + len(quote)))
    return spans


@app.command()
def deliver(
    policy: LogPolicyOption = None,
    url: UrlOption = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep running, and retry each when it is due.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Send all undelivered webhooks now. Exit with 1 if some remain."""
    log = open_log(policy, url)
    _report(result := log.deliver(force=True), as_json)
    while watch:
        time.sleep(2)
        try:
            result = log.deliver()
        except AuditError as error:  # report it and go on, as the database may come back
            typer.echo(f"warning: {printable(error)}", err=True)
            continue
        if result.delivered or result.failed:
            _report(result, as_json)
    if result.pending:
        raise typer.Exit(1)


def _report(result: Deliveries, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(result.model_dump(mode="json"), separators=(",", ":")))
        return
    typer.echo(f"Delivered {result.delivered:,}; {result.pending:,} pending.")
    for error in result.errors:
        typer.echo(f"warning: {printable(error)}", err=True)
