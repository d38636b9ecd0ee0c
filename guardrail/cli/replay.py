"""``guardrail policy replay``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from guardrail.cli.common import JsonOption, print_json
from guardrail.cli.log_options import UrlOption, counting, filtered, open_log
from guardrail.cli.log_output import gist, one_line, print_table, shorten

if TYPE_CHECKING:
    from guardrail.audit import Filter, Replay, Summary


@filtered
def replay(
    where: Filter,
    policy: Annotated[str, typer.Argument(help="The policy to try: a file, or a preset's name.")],
    url: UrlOption = None,
    examples: Annotated[int, typer.Option(help="How many to show of each change.")] = 3,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the latest so many.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a policy would have changed in past decisions. No model is called."""
    log = open_log(policy, url)
    with counting("replayed") as progress:
        result = log.replay(policy, where, examples=examples, limit=limit, progress=progress)
    if as_json:
        print_json(result.model_dump(mode="json"))
    elif result.decisions:
        _print(result)
    else:
        typer.echo("No decisions match.")


def _print(result: Replay) -> None:
    changed = sum(change.count for change in result.changes)
    untold = sum(group.count for group in result.unknown)
    typer.echo(
        f"Of {result.decisions:,} decisions, {changed:,} would change and {result.unchanged:,} "
        "would not." + (f" For {untold:,}, the stored signals cannot tell." if untold else "")
    )
    if actions := dict.fromkeys([*result.before, *result.after]):
        typer.echo()
        counts = ([a, result.before.get(a, 0), result.after.get(a, 0)] for a in actions)
        print_table(["action", "before", "after"], counts)
    for change in result.changes:
        is_labelled = change.right or change.wrong
        labels = f" (labelled: {change.right} right, {change.wrong} wrong)" if is_labelled else ""
        typer.echo(f"\n{change.before} → {change.after}: {change.count:,}{labels}")
        _print_examples(change.examples)
    for group in result.unknown:
        typer.echo(f"\ncannot tell: {group.count:,} ({one_line(group.reason)})")
        _print_examples(group.examples)
    for note in result.notes:
        typer.echo(f"\nNote: {note}.")


def _print_examples(examples: Iterable[Summary]) -> None:
    for example in examples:
        typer.echo(f"  {one_line(example.id[:12])}  {shorten(gist(example), 100)}")
