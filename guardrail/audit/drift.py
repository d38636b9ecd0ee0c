"""Has recent traffic left the range of its calibration?

Each test's p-value is valid or conservative, and the alarm goes at ``rate / tests`` (Bonferroni).
So on independent traffic like the calibration's, one look raises a false alarm with at most that
chance.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import TypeAlias

from pydantic import BaseModel

from guardrail.audit import formulas
from guardrail.audit.database import Database
from guardrail.audit.decode import REST_IS_RIGHT, Reader
from guardrail.audit.query import Filter, StoredRow, scan
from guardrail.audit.revisions import calibration_of, signals_cut_short
from guardrail.base.errors import InputError
from guardrail.policy.calibration import Calibration
from guardrail.values.decision import RELEASING

_Test: TypeAlias = tuple[str, float, float, int, float]
_COLUMNS = ("action", "checked", "signals")


class DriftCheck(BaseModel, frozen=True):
    """``expected`` and ``observed`` are a signal's medians, or else shares."""

    name: str
    expected: float
    observed: float
    n: int
    p_value: float
    alarm: bool


class Drift(BaseModel, frozen=True):
    policy: str
    revision: str
    decisions: int
    alarm: bool
    false_alarm_rate: float
    checks: tuple[DriftCheck, ...]
    note: str | None


def drift(database: Database, where: Filter, window: int, rate: float) -> list[Drift]:
    """Test each policy among the latest ``window`` decisions, in its latest revision."""
    if not 0 < rate < 1:
        raise InputError(f"a false-alarm rate lies between 0 and 1, as 0.01 does; {rate} does not")
    latest: dict[str, StoredRow] = {}
    for row in scan(database, where, ("policy", "revision", "revision_digest"), limit=window):
        latest.setdefault(row["policy"], row)
    reports = []
    for name, row in sorted(latest.items()):
        with database.reading() as connection:
            revision = Reader().revision(connection, row["revision_digest"])
        own = replace(where, revision=row["revision"])
        recent = [r for r in scan(database, own, _COLUMNS, limit=window) if r["checked"]]
        tests: list[_Test] = []
        note: str | None = "the policy has no calibration to compare with"
        if calibration := calibration_of(revision):
            skipped = signals_cut_short(revision, calibration) & calibration.percentiles.keys()
            tests += _signal_tests(calibration, recent, skipped)
            tests += _coverage_test(calibration, recent)
            tests += _error_test(calibration, _spot_checks(database, own, window))
            why = "early stopping changes these, so coverage is tested in their place: "
            note = why + ", ".join(sorted(skipped)) if skipped else None
        checks = tuple(
            DriftCheck(
                name=what, expected=e, observed=o, n=n, p_value=p, alarm=p <= rate / len(tests)
            )
            for what, e, o, n, p in tests
        )
        reports.append(
            Drift(
                policy=name,
                revision=row["revision"],
                decisions=len(recent),
                alarm=any(check.alarm for check in checks),
                false_alarm_rate=rate,
                checks=checks,
                note=note,
            )
        )
    return reports


def _signal_tests(
    calibration: Calibration, recent: list[StoredRow], skip: set[str]
) -> Iterator[_Test]:
    measured = [json.loads(row["signals"]) for row in recent]
    for signal, marks in calibration.percentiles.items():
        values = [signals[signal] for signals in measured if signal in signals]
        if values and calibration.rows and signal not in skip:
            p_value = formulas.shift_p_value(values, marks, calibration.rows)
            yield signal, marks[50], median(values), len(values), p_value


def _coverage_test(calibration: Calibration, recent: list[StoredRow]) -> Iterator[_Test]:
    if recent and (expected := calibration.expected):
        n, m = len(recent), expected.rows
        now, then = sum(row["action"] in RELEASING for row in recent), round(expected.coverage * m)
        higher = formulas.higher_p_value(now, n, then, m)
        lower = formulas.higher_p_value(n - now, n, m - then, m)
        yield "coverage", expected.coverage, now / n, n, min(1, 2 * min(higher, lower))


def _spot_checks(database: Database, where: Filter, window: int) -> list[bool]:
    label = [REST_IS_RIGHT.label("correct")]
    drawn = scan(database, replace(where, sampled=True), ("action",), limit=window, also=label)
    return [r["correct"] for r in drawn if r["action"] in RELEASING and r["correct"] is not None]


def _error_test(calibration: Calibration, labels: list[bool]) -> Iterator[_Test]:
    n, wrong, expected = len(labels), labels.count(False), calibration.expected
    if n and calibration.certificate:
        limit = calibration.certificate.max_error
        yield "error", limit, wrong / n, n, formulas.excess_p_value(wrong, n, limit)
    elif n and expected and expected.error is not None:
        m = round(expected.rows * expected.coverage)
        p_value = formulas.higher_p_value(wrong, n, round(expected.error * m), m)
        yield "error", expected.error, wrong / n, n, p_value
