"""`guardrail calibrate`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated

import typer

from guardrail.base.errors import InputError, NotCertified
from guardrail.cli.common import (
    BaseUrlOption,
    ConcurrencyOption,
    JsonOption,
    LimitOption,
    ModelOption,
    PolicyOption,
    SystemOption,
    load_policy,
    print_fields,
    print_json,
    printable,
    progress_bar,
)
from guardrail.cli.options import (
    ColumnOption,
    EncodingOption,
    SheetOption,
    UrlOption,
    open_log,
    read_rows,
)

if TYPE_CHECKING:
    from guardrail.calibration import Calibration
    from guardrail.policy import Policy

_SUMMARY = ("valid_for", "rows", "certificate", "expected", "risk_model", "remarks")


def calibrate(
    policy: PolicyOption,
    data: Annotated[
        Path | None, typer.Argument(help="Rows like your traffic, as for eval.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The file to write. By default, the one the policy names.")
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(help="Certify that at most this share of answers is wrong.")
    ] = None,
    confidence: Annotated[float, typer.Option(help="How sure the certificate must be.")] = 0.9,
    from_audit: Annotated[
        bool, typer.Option("--from-audit", help="Use the labels in the policy's audit log.")
    ] = False,
    url: UrlOption = None,
    since: Annotated[
        str | None, typer.Option(help="Only decisions from this date in UTC, or this age, on.")
    ] = None,
    until: Annotated[str | None, typer.Option(help="The same; exclusive.")] = None,
    max_risk: Annotated[
        float, typer.Option(help="Certify no threshold above this risk, whatever the target.")
    ] = 0.5,
    column: ColumnOption = None,
    sheet: SheetOption = None,
    encoding: EncodingOption = None,
    record: Annotated[
        Path | None, typer.Option(help="Keep the model's answers here, and resume from them.")
    ] = None,
    system: SystemOption = None,
    limit: LimitOption = None,
    concurrency: ConcurrencyOption = 4,
    seed: Annotated[int, typer.Option(help="Draws the rows that certify. Choose it once.")] = 0,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit percentiles, risk and early stopping, and certify an error rate."""
    from guardrail import calibration as library
    from guardrail.audit import Filter

    if (data is not None) == from_audit:
        raise InputError("give either a file of rows or --from-audit")
    loaded = load_policy(policy, model, base_url)
    target = _target(loaded, out, record)
    rows = data and read_rows(
        data, loaded, limit=limit, system=system, columns=column, sheet=sheet, encoding=encoding
    )
    try:
        with progress_bar() as progress:
            calibration = library.calibrate(
                rows or open_log(policy, url),
                loaded,
                max_error=max_error,
                confidence=confidence,
                system=system,
                limit=limit,
                record=record,
                concurrency=concurrency,
                seed=seed,
                max_risk=max_risk,
                where=Filter(since=since, until=until) if since or until else None,
                progress=progress,
            )
    except NotCertified as error:
        if as_json:
            offer = {"max_error": error.max_error, "coverage": error.coverage}
            print_json({"error": str(error), "certifiable": offer, "more_rows": error.more_rows})
        raise
    calibration.save(target)
    for advice in _advice(loaded, calibration, target):
        typer.echo(f"note: {printable(advice)}", err=True)
    if as_json:
        document = calibration.document()
        print_json({"out": str(target), **{key: document[key] for key in _SUMMARY}})
    else:
        typer.echo(f"Wrote {target}\n")
        print_fields(_summary(calibration))


def _target(policy: Policy, out: Path | None, record: Path | None) -> Path:
    """Return the output path, after checking that it is writable before any model call."""
    from guardrail.policy.policy import presets

    if out is None:
        own = policy.beside(policy.calibration) if policy.calibration else None
        if own is None or own.parent in {path.parent for path in presets().values()}:
            raise InputError("say where to write the calibration, with --out FILE")
        out = own
    is_other = out.is_file() and out.stat().st_size and b'"valid_for"' not in out.read_bytes()
    if is_other or out.is_dir() or (record and record.resolve() == out.resolve()):
        raise InputError(f"{out} is not a calibration, and would be lost. Choose another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=out.parent).close()
    return out


def _advice(policy: Policy, calibration: Calibration, target: Path) -> Iterator[str]:
    made_for = calibration.valid_for.model
    if policy.model and made_for != policy.model.name:
        yield f'the rows are from "{made_for}", so it will not load for "{policy.model.name}"'
    if not policy.calibration or policy.beside(policy.calibration).resolve() != target.resolve():
        yield f"to use it, put `calibration: {target.resolve()}` in the policy"


def _summary(calibration: Calibration) -> Iterator[tuple[str, object]]:
    yield "model", calibration.valid_for.model
    yield "fitted to", f"{calibration.rows} rows"
    if calibration.baselines:
        yield "adapted", ", ".join(calibration.baselines)
    if model := calibration.risk_model:
        yield "risk from", ", ".join(model.weights)
    if proof := calibration.certificate:
        yield (
            "certified",
            f"at most {proof.max_error * 100:g}% of released answers wrong, with "
            f"{proof.confidence * 100:g}% confidence, at risk up to {proof.threshold:.3f}\n"
            f"({proof.wrong} wrong of {proof.released} released, "
            f"from {proof.rows} other rows or sources)",
        )
    if expected := calibration.expected:
        yield "coverage", f"{expected.coverage:.0%} of drafts released"
        if expected.error is not None and not calibration.certificate:
            yield "error", f"{expected.error:.0%} of those wrong on these rows; not certified"
        yield "cost", f"{expected.probes:.1f} probes and {expected.calls:.1f} calls an answer"
        yield "rules fired", "\n".join(f"{k}: {share:.0%}" for k, share in expected.rules.items())
    yield "remarks", "\n".join(calibration.remarks)
