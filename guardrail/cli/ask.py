"""`guardrail ask`."""

from pathlib import Path
from typing import Annotated

import typer

from guardrail.base.errors import InputError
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
    spans,
)


def ask(
    question: str,
    policy: PolicyOption,
    context: Annotated[
        list[Path] | None, typer.Option(help="A text file to answer from. Repeatable.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of the --context files, if it is not UTF-8.")
    ] = None,
    answer: Annotated[
        str | None, typer.Option(help="Check this answer instead of generating one.")
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image file. Repeatable.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    user: Annotated[str | None, typer.Option(help="Who asked, for the audit log.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="KEY=VALUE, for the audit log.")] = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    as_json: JsonOption = False,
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
        print_json(decision.model_dump(mode="json"))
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
