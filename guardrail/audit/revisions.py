"""What drift and replay read from a stored revision.

It stays plain data. To build a ``Policy`` from it would import names that the database supplies.
"""

from __future__ import annotations

from pydantic import ValidationError

from guardrail.base.errors import AuditError
from guardrail.detectors.draft import OF_THE_DRAFT
from guardrail.judging.record import Revision
from guardrail.policy.calibration import Calibration, Wave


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


def behaviour(revision: Revision) -> object:
    """All that bears on signals and actions. Messages, names, the mode and the like do not."""
    policy = revision.policy
    rules = [(rule["when"], rule["action"]) for rule in policy["rules"]]
    settings = [policy.get(key) for key in ("model", "paraphraser", "detectors", "default")]
    return revision.calibration, revision.signal_version, rules, settings


def signals_cut_short(revision: Revision, calibration: Calibration, has_stopped: bool) -> set[str]:
    """The signals whose stored values may come from fewer probes than the calibration's did."""
    if calibration.waves and revision.policy["early_stopping"]:
        moving = {"risk", *(name for wave in calibration.waves for name in wave.drift)}
    else:
        moving = set(calibration.percentiles if has_stopped else ())
    return moving - set(OF_THE_DRAFT.signals) - {"evasive"}


def wave_of(calibration: Calibration | None, probes: int | None) -> Wave | None:
    waves = calibration.waves if calibration else ()
    return next((wave for wave in waves if wave.probes == probes), None)
