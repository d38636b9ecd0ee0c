"""`guardrail review`."""

from __future__ import annotations

import json
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from guardrail.base.errors import AuditError, InputError, unknown
from guardrail.cli import common, log_output
from guardrail.cli.common import JsonOption, print_fields, print_json, printable

if TYPE_CHECKING:
    from guardrail.audit import AuditLog, Filter, NewLabel
    from guardrail.audit.review.webhooks import Deliveries

app = typer.Typer(help="Work through the drafts that wait for a person.", no_args_is_help=True)

ReviewerOption = Annotated[str | None, Option(help="Your name, for the log.")]
NoteOption = Annotated[str | None, Option(help="A remark that only operators see.")]
SpanOption = Annotated[
    list[str] | None,
    Option(metavar="START:END", help="Offsets of wrong text in the draft. Repeatable."),
]
QuoteOption = Annotated[
    list[str] | None, Option(help="Wrong text, copied from the draft. Repeatable.")
]
_LABELS = {"right": True, "wrong": False}
_MOST_LABELS = 2000  # guards cannot write while a file's labels are stored


@app.command("list")
@common.with_log
def list_waiting(
    log: AuditLog,
    kind: Annotated[str | None, Option(help="escalation or spot_check.")] = None,
    policy_name: common.PolicyNameOption = None,
    limit: common.PageOption = 20,
    after: Annotated[str | None, Option(help="Go on from this decision's id.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the waiting drafts, oldest first."""
    chosen: Any = kind and kind.lower().replace("-", "_")
    page = log.queue(chosen, limit, after and log.complete_id(after), policy=policy_name)
    if as_json:
        print_json(page)
        return
    if page:
        log_output.print_summaries(page, "kind", lambda summary: summary.waiting)
    sizes = log.queue_size(policy=policy_name)
    typer.echo("Waiting: " + ", ".join(f"{name} {n:,}" for name, n in sizes.items()))


@app.command()
@common.with_log
def resolve(
    log: AuditLog,
    decision_id: common.IdArgument,
    verdict: Annotated[str, Argument(help="approve, trim, correct or reject.")],
    text: Annotated[str | None, Option(help="With correct: the right answer.")] = None,
    span: SpanOption = None,
    quote: QuoteOption = None,
    reviewer: ReviewerOption = None,
    note: NoteOption = None,
    as_json: JsonOption = False,
) -> None:
    """Approve, trim, correct or reject a draft that awaits review, and send its webhook."""
    chosen: Any = verdict.lower()
    decision_id = log.complete_id(decision_id)
    spans = _spans(log, decision_id, span or [], quote or [])
    outcome = log.resolve(
        decision_id, chosen, reviewer=reviewer, text=text, spans=spans, note=note, deliver=False
    )
    if as_json:
        print_json(outcome)
    elif outcome.status == "final":
        typer.echo("The spot check is recorded.")
    else:
        print_fields([("status", outcome.status), ("the caller gets", outcome.text)])
    for error in log.deliver().errors:
        retry = "`guardrail review deliver` or a gateway will try again"
        typer.echo(f"warning: {printable(error)}; {retry}", err=True)


@app.command()
@common.with_log
def label(
    log: AuditLog,
    decision_id: common.OptionalIdArgument = None,
    label: Annotated[str | None, Argument(help="right or wrong.")] = None,
    span: SpanOption = None,
    quote: QuoteOption = None,
    file: Annotated[
        Path | None, Option(help="A table with the columns id, label and optionally note.")
    ] = None,
    encoding: common.EncodingOption = None,
    reviewer: ReviewerOption = None,
    note: NoteOption = None,
    policy_name: common.PolicyNameOption = None,
    model: Annotated[str | None, Option(help="Only this model's spot checks.")] = None,
    since: common.SinceOption = None,
) -> None:
    """Say whether answers are right: one by its id, all in a file, or each spot check in turn.

    A label is about the answer after any trim or revise. Spot checks from before a change of the
    rules or the judge are passed over, since the bound has started afresh.
    """
    from guardrail.audit import Filter

    if (decision_id and file) or (not decision_id and (span or quote or note)):
        raise InputError("give either --file, or one ID with its label and any span, quote or note")
    if decision_id and not label:
        raise InputError("say right or wrong after the id")
    if file:
        log.label_all(labels := _read_labels(log, file, encoding, reviewer))
        wrong = sum(not each.correct for each in labels)
        typer.echo(f"Labelled {len(labels) - wrong:,} as right and {wrong:,} as wrong.")
    elif decision_id and label:
        if (word := label.lower()) not in _LABELS:
            raise InputError(unknown("label", label, _LABELS))
        decision_id = log.complete_id(decision_id)
        spans = _spans(log, decision_id, span or [], quote or []) or None
        log.label(decision_id, _LABELS[word], spans=spans, reviewer=reviewer, note=note)
        is_spared = word == "wrong" and log.get(decision_id).answer_correct
        spared = " That text was cut, so the answer counts as right." if is_spared else ""
        typer.echo(f"Labelled as {word}.{spared}")
    else:
        _label_by_keyboard(log, reviewer, Filter(policy=policy_name, model=model, since=since))


def _label_by_keyboard(log: AuditLog, reviewer: str | None, where: Filter) -> None:
    """Ask about each spot check that counts towards a bound, and then print the bounds."""
    from guardrail.audit.review.labels import WHAT_IS_WRONG

    in_use = [(latest.policy, latest.model) for latest in log.list(where, limit=1)]
    bounds = sorted(log.bounds(where), key=lambda bound: (bound.policy, bound.model) not in in_use)
    ids = [one for bound in bounds for one in bound.to_label]
    typer.echo(f"{WHAT_IS_WRONG}\n" if ids else "No spot check of the policy as it stands waits.")
    for decision_id in ids:
        if not (entry := log.get(decision_id)).waiting:  # someone else was quicker
            continue
        log_output.print_for_labelling(entry)
        if (key := _key("Is the answer right? (y)es, (n)o, (s)kip, (q)uit: ", "ynsq")) == "q":
            break
        if key != "s":
            log.label(decision_id, key == "y", reviewer=reviewer)
    bounds = log.bounds(where)
    typer.echo(f"Spot checks left: {sum(len(bound.to_label) for bound in bounds):,}")
    for bound in bounds:
        log_output.print_bound(bound)


def _key(question: str, keys: str) -> str:
    """Read one of `keys`: a key press, or a line from a pipe. The pipe's end means the last."""
    while True:
        typer.echo(question, nl=False)
        typed = typer.getchar() if sys.stdin.isatty() else sys.stdin.readline() or keys[-1]
        typer.echo(f"{printable(key := typed.strip()[:1].lower())}\n")
        if key and key in keys:
            return key


def _read_labels(
    log: AuditLog, path: Path, encoding: str | None, reviewer: str | None
) -> list[NewLabel]:
    """Read and validate a whole file. A row whose label is blank is not labelled yet."""
    from guardrail.evaluation.datasets.files import read_records

    labels: dict[str, NewLabel] = {}
    for place, record in read_records(path, key="id", encoding=encoding):
        try:
            if new := _read_label(log, record, reviewer):
                if labels.setdefault(new.decision_id, new) != new:
                    raise InputError("an earlier line gives this decision another label or note")
                if len(labels) > _MOST_LABELS:
                    raise InputError(f"a file holds at most {_MOST_LABELS:,} labels. Split it")
        except (InputError, ValueError) as error:
            raise InputError(f"{place}: {str(error).rstrip('.')}. No label was stored.") from None
    if not labels:
        raise InputError(f"{path} has no labels. Write right or wrong in its column `label`.")
    return list(labels.values())


def _read_label(log: AuditLog, record: object, reviewer: str | None) -> NewLabel | None:
    from guardrail.audit import NewLabel
    from guardrail.audit.review import labels
    from guardrail.evaluation.datasets import cells

    named = record.items() if isinstance(record, dict) else ()
    row = {cells.field_name(name): "" if v is None else str(v).strip() for name, v in named}
    if "sampled" in row:  # an export, whose column `correct` can hold users' feedback
        row.pop("correct", None)
    if not (given := [row[name] for name in ("label", "correct") if name in row]):
        raise InputError('add a column named "label", with right or wrong')
    if not (said := {cells.label(value) for value in given if value}):
        return None
    if len(said) > 1:
        raise InputError('"label" and "correct" disagree')
    entry, note = log.get(log.complete_id(row.get("id", ""))), row.get("note") or None
    labels.require_draft(entry)
    labels.content(entry, note=note)
    return NewLabel(entry.decision.id, said.pop(), reviewer=reviewer, note=note)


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
@common.with_log
def deliver(
    log: AuditLog,
    watch: Annotated[
        bool, Option("--watch", help="Keep running, and retry each when it is due.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Send all undelivered webhooks now. Exit with 1 if some remain."""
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
