"""``guardrail ask``."""

from pathlib import Path
from typing import Annotated

import typer

from guardrail.cli.common import (
    BaseUrlOption,
    JsonOption,
    ModelOption,
    PolicyOption,
    load_policy,
    parse_tags,
    print_fields,
    print_json,
    printable,
)


def ask(
    question: str,
    policy: PolicyOption,
    image: Annotated[list[Path] | None, typer.Option(help="An image file. Repeatable.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    user: Annotated[str | None, typer.Option(help="Who asked, for the audit log.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="KEY=VALUE, for the audit log.")] = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Get one guarded answer."""
    from guardrail.guard import Guard

    messages = [{"role": "system", "content": system}] if system else []
    decision = Guard(load_policy(policy, model, base_url)).ask(
        [*messages, {"role": "user", "content": question}],
        images=image or [],
        user=user,
        tags=parse_tags(tag),
    )
    if as_json:
        print_json(decision.model_dump(mode="json"))
        return
    typer.echo(printable(decision.text) + "\n")
    shadow = " (shadow mode: not enforced)" if decision.mode == "shadow" else ""
    print_fields(
        [
            ("action", decision.action + shadow),
            ("rule", decision.rule),
            ("reason", decision.reason),
            ("signals", "\n".join(f"{k:<20}{v:.3f}" for k, v in decision.signals.items())),
            ("notes", "\n".join(decision.notes)),
            ("cost", f"{decision.calls} calls, {decision.timings.total_ms / 1000:.1f} s"),
            ("decision", decision.id),
        ]
    )
