"""What drift and replay read from a stored revision.

It stays plain data. To build a ``Policy`` from it would import names that the database supplies.
"""

from __future__ import annotations

from pydantic import ValidationError

from guardrail.base.errors import AuditError
from guardrail.judging.record import Revision
from guardrail.policy.calibration import Calibration, Wave

_OF_THE_DRAFT_ALONE = {"answer_length", "evasive"}


def calibration_of(revision: Revision) -> Calibration | None:
    if revision.calibration is None:
        return None
    try:
        return Calibration.model_validate(revision.calibration)
    except ValidationError:
        raise AuditError(
            f'a stored calibration of "{revision.policy["name"]}" cannot be read. '
            "If a newer release wrote it, upgrade; else run: guardrail audit verify"
        ) from None


def signals_cut_short(revision: Revision, calibration: Calibration) -> set[str]:
    """The signals whose stored values may come from fewer probes than the calibration's did."""
    if not (calibration.waves and revision.policy["early_stopping"]):
        return set()
    moving = {name for wave in calibration.waves for name in wave.drift}
    return (moving | {"risk"}) - _OF_THE_DRAFT_ALONE


def wave_of(calibration: Calibration | None, probes: int | None) -> Wave | None:
    waves = calibration.waves if calibration else ()
    return next((wave for wave in waves if wave.probes == probes), None)
