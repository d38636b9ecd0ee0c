"""`guardrail ask`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from guardrail.base.errors import InputError
from guardrail.cli import common
from guardrail.cli.common import load_policy, parse_tags, print_fields, print_json, printable, spans


def ask(
    question: str,
    policy: common.PolicyOption,
    context: Annotated[list[Path] | None, Option(help="A text to answer from. Repeatable.")] = None,
    encoding: common.EncodingOption = None,
    answer: Annotated[
        str | None, Option(help="Check this answer instead of generating one.")
    ] = None,
    image: Annotated[list[Path] | None, Option(help="An image file. Repeatable.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    user: Annotated[str | None, Option(help="Who asked, for the audit log.")] = None,
    tag: Annotated[list[str] | None, Option(help="KEY=VALUE, for the audit log.")] = None,
    model: common.ModelOption = None,
    base_url: common.BaseUrlOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Get one guarded answer."""
    from guardrail.guard import Guard, Keywords

    guard = Guard(load_policy(policy, model, base_url))
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": question})
    keywords = Keywords(images=image or [], user=user, tags=parse_tags(tag))
    if context:
        most = guard.policy.limits.prompt_chars
        keywords["context"] = [_passage(path, most, encoding) for path in context]
    if answer is None:
        decision = guard.ask(messages, **keywords)
    else:
        decision = guard.check(messages, answer, **keywords)
    if as_json:
        print_json(decision)
        return
    typer.echo(printable(decision.text) + "\n")
    shadow = " (shadow mode: not enforced)" if decision.mode == "shadow" else ""
    print_fields(
        [
            ("action", decision.action + shadow),
            ("rule", decision.rule),
            ("reason", decision.reason),
            ("removed", spans(decision.removed)),
            ("signals", "\n".join(f"{k:<20}{v:.3f}" for k, v in decision.signals.items())),
            ("notes", "\n".join(decision.notes)),
            ("cost", f"{decision.calls} calls, {decision.timings.total_ms / 1000:.1f} s"),
            ("decision", decision.id),
        ]
    )


def _passage(path: Path, most: int, encoding: str | None) -> str:
    from guardrail.evaluation.datasets.files import open_text

    if not path.is_file():
        raise InputError(f"{path}: no such file")
    with open_text(path, encoding) as file:
        text = file.read(most + 1)
    if text.startswith("%PDF-") or "\0" in text:
        raise InputError(f"{path} is not plain text. Save it as UTF-8, or name its --encoding.")
    if len(text) > most:
        raise InputError(
            f"{path} has over {most:,} characters. Shorten it, or raise limits.prompt_chars."
        )
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text.strip()
