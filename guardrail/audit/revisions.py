"""What drift and replay read from a stored revision.

It stays plain data. To build a ``Policy`` from it would import names that the database supplies.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import ValidationError

from guardrail.errors import AuditError

if TYPE_CHECKING:
    from guardrail.calibration.file import Calibration, Wave
    from guardrail.record import Revision


def calibration_of(revision: Revision) -> Calibration | None:
    if revision.calibration is None:
        return None
    from guardrail.calibration.file import Calibration

    try:
        return Calibration.model_validate(revision.calibration)
    except ValidationError:
        raise AuditError(
            f'a stored calibration of "{revision.policy["name"]}" cannot be read. '
            "If a newer release wrote it, upgrade; else run: guardrail audit verify"
        ) from None


def stops_early(revision: Revision, calibration: Calibration) -> bool:
    return bool(calibration.waves and revision.policy["early_stopping"])


def probe_dependent(calibration: Calibration) -> set[str]:
    """The signals that may move as more probes come in."""
    moving = {name for wave in calibration.waves for name in wave.drift}
    return (moving | {"risk"}) - {"answer_length"}


def stopped_at(revision: Revision, calibration: Calibration | None, probes: int) -> Wave | None:
    """The wave after which a decision with so many answered probes may have stopped."""
    if calibration is None or not stops_early(revision, calibration):
        return None
    repeats = max(
        options.get("replications", 1) for options in revision.policy["detectors"].values()
    )
    # Each wording is answered `repeats` times, the original too, for which the draft is one answer.
    return next((w for w in calibration.waves if probes < (w.probes + 1) * repeats), None)
