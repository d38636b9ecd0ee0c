"""The drift alarm: test whether recent traffic still resembles a policy's calibration.

Each test's p-value is valid or conservative, and the alarm is raised at `rate / tests`
(Bonferroni). On independent traffic like the calibration's, one look therefore raises a false alarm
with at most that chance. The tests are written out, since the base install has no SciPy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import TypeAlias

import numpy as np
from pydantic import BaseModel

from guardrail.audit.analytics.bound import decided_alike, spot_checks
from guardrail.audit.storage.decode import Reader, calibration_of
from guardrail.audit.storage.query import Filter, StoredRow
from guardrail.audit.storage.schema import decisions
from guardrail.base.errors import InputError
from guardrail.detectors.draft import OF_THE_DRAFT
from guardrail.pipeline.record import Revision
from guardrail.policy.calibration import Calibration
from guardrail.values.decision import RELEASING

_Test: TypeAlias = tuple[str, float, float, int, float]
_COLUMNS = ("action", "checked", "signals", "not_needed", "details", "revision_digest")


class DriftCheck(BaseModel, frozen=True):
    """One test. `expected` and `observed` are medians for a signal, and otherwise shares."""

    name: str
    expected: float
    observed: float
    n: int
    p_value: float
    alarm: bool


class Drift(BaseModel, frozen=True):
    """The result of testing one policy's recent traffic against its calibration.

    Each signal gets a Kolmogorov-Smirnov test, and coverage gets Fisher's exact test. The error on
    spot checks gets a binomial test against the certified limit, or Fisher's test without one.
    A signal is left out if early stopping changes it or some decision did not need it.
    """

    policy: str
    """The policy's name."""
    revision: str
    """Its latest revision, whose calibration is the reference."""
    decisions: int
    """How many checked decisions were tested."""
    alarm: bool
    """Whether any test raised the alarm."""
    false_alarm_rate: float
    """The rate that the tests share. It assumes independent requests."""
    checks: tuple[DriftCheck, ...]
    """Each test's `name`, `expected` and `observed` value, `n`, `p_value` and `alarm`."""
    note: str | None
    """What could not be tested, and why."""


def drift(reader: Reader, where: Filter, window: int, rate: float) -> list[Drift]:
    """Test each policy seen in the latest `window` decisions, using its latest revision."""
    if not 0 < rate < 1:
        raise InputError(f"a false-alarm rate lies between 0 and 1, as 0.01 does; {rate} does not")
    latest: dict[str, StoredRow] = {}
    for row in reader.scan(where, "policy", "revision", "revision_digest", limit=window):
        latest.setdefault(row["policy"], row)
    return [
        _report(reader, replace(where, policy=name), row, window, rate)
        for name, row in sorted(latest.items())
    ]


def excess_p_value(count: int, n: int, limit: float) -> float:
    """The chance of `count` or more in `n`, at a rate of `limit`: Σ C(n, k) pᵏ (1 − p)ⁿ⁻ᵏ."""
    if count == 0 or limit in (0, 1):
        return float(count == 0 or limit == 1)
    terms = [
        _log_choose(n, k) + k * math.log(limit) + (n - k) * math.log1p(-limit)
        for k in range(count, n + 1)
    ]
    return min(1.0, math.fsum(map(math.exp, terms)))


def higher_p_value(count: int, n: int, reference: int, m: int) -> float:
    """Fisher's exact test that `count` in `n` is no higher a rate than `reference` in `m`.

    With t = count + reference, it is Σ over k ≥ count of C(n, k) C(m, t − k) / C(n + m, t).
    """
    total = count + reference
    terms = [
        _log_choose(n, k) + _log_choose(m, total - k) - _log_choose(n + m, total)
        for k in range(count, min(n, total) + 1)
    ]
    return min(1.0, math.fsum(map(math.exp, terms)))


def shift_p_value(values: Sequence[float], percentiles: Sequence[float], m: int) -> float:
    """A two-sample Kolmogorov-Smirnov test, against the 0th to 100th percentile of `m` values.

    At its k-th percentile, the reference's distribution function passes k/100, give or take 1/m.
    That bounds the distance D from below, ties included, and p = 2 exp(−2 D² nm / (n + m)).
    """
    ordered, marks, n = np.sort(values), np.asarray(percentiles), len(values)
    slack = 1e-5 * np.maximum(abs(marks), 1)  # the percentiles may have been rounded
    levels = np.linspace(0, 1, len(marks))
    under = np.searchsorted(ordered, marks - slack) / n
    up_to = np.searchsorted(ordered, marks + slack, side="right") / n
    distance = max(0.0, float(np.maximum(levels - up_to, under - levels).max()) - 1 / m)
    return min(1.0, 2 * math.exp(-2 * distance**2 * n * m / (n + m)))


def _report(reader: Reader, where: Filter, latest: StoredRow, window: int, rate: float) -> Drift:
    revision, tried = reader.revision(latest["revision_digest"]), [decisions.c.unchecked.is_(None)]
    found = reader.scan(where, *_COLUMNS, limit=window, only=tried)
    recent = decided_alike(reader, [row for row in found if row["checked"]], revision)
    tests: list[_Test] = []
    note: str | None = "the policy has no calibration to compare with"
    if calibration := calibration_of(revision):
        skipped = _incomparable(revision, calibration, recent)
        tests += _signal_tests(calibration, recent, skipped)
        tests += _coverage_test(calibration, recent)
        drawn = decided_alike(reader, spot_checks(reader, where, window), revision)
        tests += _error_test(calibration, [row["correct"] for row in drawn if row["served"]])
        why = "these were not always measured in full, so coverage is tested in their place: "
        note = why + ", ".join(sorted(skipped)) if skipped else None
    checks = tuple(
        DriftCheck(name=what, expected=e, observed=o, n=n, p_value=p, alarm=p <= rate / len(tests))
        for what, e, o, n, p in tests
    )
    return Drift(
        policy=latest["policy"],
        revision=latest["revision"],
        decisions=len(recent),
        alarm=any(check.alarm for check in checks),
        false_alarm_rate=rate,
        checks=checks,
        note=note,
    )


def _incomparable(revision: Revision, calibration: Calibration, rows: list[StoredRow]) -> set[str]:
    """Return the signals whose stored values are biased by skipping or by early stopping."""
    if calibration.waves and revision.policy["early_stopping"]:
        cut_short = {"risk", *(name for wave in calibration.waves for name in wave.drift)}
    else:
        has_stopped = any(row["details"].get("wave") for row in rows)
        cut_short = set(calibration.percentiles if has_stopped else ())
    names = cut_short - {*OF_THE_DRAFT.signals, "evasive"}
    for row in rows:
        if row["not_needed"]:
            names.update(row["not_needed"], {"risk"} - row["signals"].keys())
    return names & calibration.percentiles.keys()


def _signal_tests(
    calibration: Calibration, rows: list[StoredRow], skip: set[str]
) -> Iterator[_Test]:
    for signal, marks in calibration.percentiles.items():
        values = [row["signals"][signal] for row in rows if signal in row["signals"]]
        if values and calibration.rows and signal not in skip:
            p_value = shift_p_value(values, marks, calibration.rows)
            yield signal, marks[50], median(values), len(values), p_value


def _coverage_test(calibration: Calibration, recent: list[StoredRow]) -> Iterator[_Test]:
    if recent and (expected := calibration.expected):
        n, m = len(recent), expected.rows
        now, then = sum(row["action"] in RELEASING for row in recent), round(expected.coverage * m)
        higher = higher_p_value(now, n, then, m)
        lower = higher_p_value(n - now, n, m - then, m)
        yield "coverage", expected.coverage, now / n, n, min(1, 2 * min(higher, lower))


def _error_test(calibration: Calibration, labels: list[bool | None]) -> Iterator[_Test]:
    n, wrong, expected = len(labels) - labels.count(None), labels.count(False), calibration.expected
    if n and calibration.certificate:
        limit = calibration.certificate.max_error
        yield "error", limit, wrong / n, n, excess_p_value(wrong, n, limit)
    elif n and expected and expected.error is not None:
        m = round(expected.rows * expected.coverage)
        p_value = higher_p_value(wrong, n, round(expected.error * m), m)
        yield "error", expected.error, wrong / n, n, p_value


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
