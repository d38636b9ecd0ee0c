"""``guardrail init``, ``policy check`` and ``policy schema``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from guardrail.base.errors import InputError, unknown
from guardrail.cli.common import JsonOption, print_fields, print_json

if TYPE_CHECKING:
    from guardrail.policy import Policy


def init(
    path: Annotated[Path, typer.Argument(help="The file to write.")] = Path("policy.yaml"),
    preset: Annotated[
        str, typer.Option(help="openai, rag, local-text, local-vision or local-describe.")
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
    policy: Annotated[str, typer.Argument(help="A policy file, or a preset's name.")],
    as_json: JsonOption = False,
) -> None:
    """Validate a policy and its calibration. No model is called."""
    from guardrail.judging.escalation import Escalations
    from guardrail.judging.judge import Judge
    from guardrail.policy import Policy
    from guardrail.policy.remarks import remarks

    judge = Judge.of(Policy.load(policy))
    Escalations(judge, None)
    loaded = judge.policy
    outdated = judge.calibration.outdated(loaded, policy) if judge.calibration else None
    notes = [*([outdated] if outdated else []), *remarks(loaded)]
    judges = _judges(loaded)
    if as_json:
        found = {"revision": judge.revision.id, "signals": loaded.signals, "notes": notes}
        print_json({"valid": True, **found, "judges": judges, "policy": loaded.document()})
        return
    typer.echo(f"{policy} is valid.\n")
    print_fields(
        [
            ("name", loaded.name),
            ("revision", judge.revision.id),
            ("model", judge.model.name if judge.model else "none: the code must pass one"),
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


def _judges(policy: "Policy") -> dict[str, str]:
    """Who is sent the answer and its sources, for each detector that calls a judge."""
    drafting = "the model that answers" + (f" ({policy.model.name})" if policy.model else "")
    return {
        name: ", ".join(spec.name for spec in policy.declarations[name].other_models) or drafting
        for name in policy.judged
    }


def schema(as_json: JsonOption = True) -> None:
    """Print the JSON Schema of policy files, for editors."""
    from guardrail.policy.schema import json_schema

    print_json(json_schema())
