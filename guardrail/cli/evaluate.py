"""``guardrail eval``."""

from pathlib import Path
from typing import Annotated

import typer

from guardrail.cli.common import BaseUrlOption, ModelOption, PolicyOption, load_policy


def evaluate(
    data: Path,
    policy: PolicyOption,
    out: Annotated[Path | None, typer.Option(help="Write each row here, and resume.")] = None,
    limit: int | None = None,
    concurrency: int = 4,
    system: str | None = None,
    regrade: bool = False,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
) -> None:
    """Measure a policy on your own data."""
    from guardrail.concurrency import run_sync
    from guardrail.evaluation.reader import Rows
    from guardrail.evaluation.runner import judge_for, run

    rows = Rows(data, limit=limit, system=system)
    judge = judge_for(load_policy(policy, model, base_url), rows)

    async def work() -> None:
        done = 0
        async for _ in run(judge, rows, out=out, concurrency=concurrency, regrade=regrade):
            done += 1
            if done % 10 == 0:
                typer.echo(f"{done}/{len(rows)}", err=True)

    run_sync(work())
