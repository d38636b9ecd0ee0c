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

import sqlalchemy as sa
from pydantic import BaseModel

from guardrail.audit.analytics import stats as formulas
from guardrail.audit.analytics.stats import LET_THROUGH
from guardrail.audit.storage.database import Database
from guardrail.audit.storage.decode import (
    REST_IS_RIGHT,
    Reader,
    behaviour,
    calibration_of,
    signals_cut_short,
)
from guardrail.audit.storage.query import Filter, StoredRow, scan
from guardrail.audit.storage.schema import decisions
from guardrail.base.errors import InputError
from guardrail.pipeline.record import Revision
from guardrail.policy.calibration import Calibration
from guardrail.values.decision import RELEASING

_Test: TypeAlias = tuple[str, float, float, int, float]
_COLUMNS = ("action", "checked", "signals", "not_needed", "details", "revision_digest")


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
    """Test each policy among the latest ``window`` decisions, as it behaves in its latest one."""
    if not 0 < rate < 1:
        raise InputError(f"a false-alarm rate lies between 0 and 1, as 0.01 does; {rate} does not")
    latest: dict[str, StoredRow] = {}
    for row in scan(database, where, ("policy", "revision", "revision_digest"), limit=window):
        latest.setdefault(row["policy"], row)
    return [
        _report(_Traffic(database, replace(where, policy=name), window, row), rate)
        for name, row in sorted(latest.items())
    ]


class _Traffic:
    """A policy's recent decisions, from the revisions that behave as its latest does."""

    def __init__(self, database: Database, where: Filter, window: int, latest: StoredRow) -> None:
        self._database, self._where, self._window = database, where, window
        self._reader = Reader()
        self.latest = latest
        self.revision = self._revision(latest["revision_digest"])

    def checked(self) -> list[StoredRow]:
        tried = [decisions.c.unchecked.is_(None)]
        found = scan(self._database, self._where, _COLUMNS, limit=self._window, only=tried)
        return self._alike([row for row in found if row["checked"]])

    def spot_checks(self) -> list[bool]:
        """Whether each was right, of those that were let through and have a label."""
        label = [sa.case((LET_THROUGH, REST_IS_RIGHT)).label("correct")]
        drawn = replace(self._where, sampled=True)
        found = scan(self._database, drawn, ["revision_digest"], limit=self._window, also=label)
        return [row["correct"] for row in self._alike(list(found)) if row["correct"] is not None]

    def _alike(self, rows: list[StoredRow]) -> list[StoredRow]:
        digests = {row["revision_digest"] for row in rows}
        alike = {d for d in digests if behaviour(self._revision(d)) == behaviour(self.revision)}
        return [row for row in rows if row["revision_digest"] in alike]

    def _revision(self, digest: str) -> Revision:
        with self._database.reading() as connection:
            return self._reader.revision(connection, digest)


def _report(traffic: _Traffic, rate: float) -> Drift:
    recent = traffic.checked()
    tests: list[_Test] = []
    note: str | None = "the policy has no calibration to compare with"
    if calibration := calibration_of(traffic.revision):
        skipped = _incomparable(traffic.revision, calibration, recent)
        tests += _signal_tests(calibration, recent, skipped)
        tests += _coverage_test(calibration, recent)
        tests += _error_test(calibration, traffic.spot_checks())
        why = "these were not always measured in full, so coverage is tested in their place: "
        note = why + ", ".join(sorted(skipped)) if skipped else None
    checks = tuple(
        DriftCheck(name=what, expected=e, observed=o, n=n, p_value=p, alarm=p <= rate / len(tests))
        for what, e, o, n, p in tests
    )
    return Drift(
        policy=traffic.latest["policy"],
        revision=traffic.latest["revision"],
        decisions=len(recent),
        alarm=any(check.alarm for check in checks),
        false_alarm_rate=rate,
        checks=checks,
        note=note,
    )


def _incomparable(revision: Revision, calibration: Calibration, rows: list[StoredRow]) -> set[str]:
    """The drafts for which a signal was needed are no fair sample, nor is a probing cut short."""
    has_stopped = any(json.loads(row["details"]).get("wave") for row in rows)
    names = signals_cut_short(revision, calibration, has_stopped)
    for row in rows:
        if not_needed := json.loads(row["not_needed"] or "[]"):
            names.update(not_needed, {"risk"} - json.loads(row["signals"]).keys())
    return names & calibration.percentiles.keys()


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


def _error_test(calibration: Calibration, labels: list[bool]) -> Iterator[_Test]:
    n, wrong, expected = len(labels), labels.count(False), calibration.expected
    if n and calibration.certificate:
        limit = calibration.certificate.max_error
        yield "error", limit, wrong / n, n, formulas.excess_p_value(wrong, n, limit)
    elif n and expected and expected.error is not None:
        m = round(expected.rows * expected.coverage)
        p_value = formulas.higher_p_value(wrong, n, round(expected.error * m), m)
        yield "error", expected.error, wrong / n, n, p_value
