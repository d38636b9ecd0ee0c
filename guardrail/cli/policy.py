"""The commands `init`, `policy check`, `policy schema` and `policy replay`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from guardrail.base.errors import InputError, unknown
from guardrail.cli import common
from guardrail.cli.common import JsonOption, open_log, print_fields, print_json, progress_bar
from guardrail.cli.log_output import one_line, preview, print_table, shorten

if TYPE_CHECKING:
    from guardrail.audit import Filter, Replay, Summary
    from guardrail.policy import Policy


def init(
    path: Annotated[Path, Argument(help="The file to write.")] = Path("policy.yaml"),
    preset: Annotated[
        str, Option(help="openai, rag, local-text, local-vision or local-describe.")
    ] = "openai",
) -> None:
    """Write a commented policy to start from."""
    from guardrail.policy.policy import Policy, presets

    if preset not in presets():
        raise InputError(unknown("preset", preset, presets()))
    source = presets()[preset]
    copies = {path: source}
    if calibration := Policy.load(source).calibration:
        copies[path.parent / calibration] = source.parent / calibration
    for target, original in copies.items():
        if target.exists() and (target == path or target.read_bytes() != original.read_bytes()):
            raise InputError(f"{target} exists already. Move it, or name another place.")
    for target, original in copies.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(original.read_bytes())
        typer.echo(f"Wrote {target}")
    typer.echo(f'Try it: guardrail ask "Who wrote Middlemarch?" --policy {path}')


def check(
    policy: Annotated[str, Argument(help="A policy file, or a preset's name.")],
    as_json: JsonOption = False,
) -> None:
    """Validate a policy and its calibration. No model is called."""
    from guardrail.pipeline.escalation import Escalations
    from guardrail.pipeline.pipeline import Pipeline
    from guardrail.policy import Policy
    from guardrail.policy.remarks import remarks

    pipeline = Pipeline.of(Policy.load(policy))
    Escalations(pipeline, None)
    loaded = pipeline.policy
    outdated = pipeline.calibration.outdated(loaded, policy) if pipeline.calibration else None
    notes = [*([outdated] if outdated else []), *remarks(loaded)]
    judges = _judges(loaded)
    if as_json:
        found = {"revision": pipeline.revision.id, "signals": loaded.signals, "notes": notes}
        print_json({"valid": True, **found, "judges": judges, "policy": loaded.document()})
        return
    typer.echo(f"{policy} is valid.\n")
    print_fields(
        [
            ("name", loaded.name),
            ("revision", pipeline.revision.id),
            ("model", pipeline.model.name if pipeline.model else "none: the code must pass one"),
            ("judge", "\n".join(f"{name}: {who}" for name, who in judges.items()) or "none"),
            ("signals", ", ".join(loaded.signals)),
            ("rules", "\n".join(f"{rule.name}: {rule.action}" for rule in loaded.rules)),
            ("default", loaded.default),
            ("on_error", loaded.on_error),
            ("measure", loaded.measure),
            ("mode", loaded.mode),
            ("stream", loaded.stream),
            *(("budget", f"{cap} per {span}") for span, cap in loaded.budget if cap),
            *(("note", note) for note in notes),
        ]
    )


def schema(as_json: JsonOption = True) -> None:
    """Print the JSON Schema of policy files, for editors."""
    from guardrail.policy.remarks import json_schema

    print_json(json_schema())


@common.with_filter
def replay(
    where: Filter,
    policy: Annotated[str, Argument(help="The policy to try: a file, or a preset's name.")],
    url: common.UrlOption = None,
    examples: Annotated[int, Option(help="How many to show of each change.")] = 3,
    limit: Annotated[int | None, Option(min=1, help="Only the latest so many.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a policy would have changed in past decisions. No model is called."""
    log = open_log(policy, url)
    with progress_bar("replayed") as progress:
        result = log.replay(policy, where, examples=examples, limit=limit, progress=progress)
    if as_json:
        print_json(result)
    elif result.decisions:
        _print_replay(result)
    else:
        typer.echo("No decisions match.")


def _judges(policy: Policy) -> dict[str, str]:
    """Return the name of the judge model for each detector that calls one."""
    drafting = "the model that answers" + (f" ({policy.model.name})" if policy.model else "")
    return {
        name: ", ".join(spec.name for spec in policy.declarations[name].other_models) or drafting
        for name in policy.judged
    }


def _print_replay(result: Replay) -> None:
    changed = sum(change.count for change in result.changes)
    undecided = sum(group.count for group in result.unknown)
    typer.echo(
        f"Of {result.decisions:,} decisions, {changed:,} would change and {result.unchanged:,} "
        "would not." + (f" For {undecided:,}, the stored signals cannot tell." if undecided else "")
    )
    if actions := dict.fromkeys([*result.before, *result.after]):
        typer.echo()
        counts = ([a, result.before.get(a, 0), result.after.get(a, 0)] for a in actions)
        print_table(["action", "before", "after"], counts)
    for failure, count in result.errors.items():
        typer.echo(f"Apart from these, {failure.replace('_', ' ')}: {count:,}")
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
        typer.echo(f"  {one_line(example.id[:12])}  {shorten(preview(example), 100)}")
