"""The options by which `eval` and `calibrate` read a file of rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from guardrail.base.errors import InputError
from guardrail.cli.common import printable

if TYPE_CHECKING:
    from guardrail.evaluation.reader import Data, Rows
    from guardrail.policy import Policy

ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="FIELD=NAME",
        help="The column that holds a field, as in question=inputs.text. Repeat it for others.",
    ),
]
SheetOption = Annotated[str | None, typer.Option(help="The workbook's sheet, if it has several.")]
EncodingOption = Annotated[
    str | None, typer.Option(help="The data's encoding. By default it is detected.")
]


def read_rows(
    data: Data,
    policy: Policy,
    *,
    limit: int | None,
    system: str | None,
    columns: list[str] | None,
    sheet: str | None,
    encoding: str | None,
) -> Rows:
    """Check every row. If calls may follow, say how the file was read before they are paid for."""
    from guardrail.evaluation.reader import Rows

    rows = Rows(
        data,
        limit=limit,
        system=system,
        encoding=encoding,
        columns=_by_field(columns or []),
        sheet=sheet,
        limits=policy.limits,
    )
    if rows.undrafted or (rows.live and policy.model):
        for note in rows.notes:
            typer.echo(f"note: {printable(note)}", err=True)
    return rows


def _by_field(pairs: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in pairs:
        field, equals, name = pair.partition("=")
        if not equals:
            raise InputError(f'write --column as FIELD=NAME, such as question=prompt, not "{pair}"')
        if columns.setdefault(field, name) != name:
            raise InputError(f"--column names two columns for {field}")
    return columns
