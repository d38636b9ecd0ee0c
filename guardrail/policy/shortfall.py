"""Estimate how many more labels a certificate needs. This needs no extra."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from guardrail.policy.validity import check_target

FEWEST_ROWS = 10
_FITTED_SHARE = 1 / 4  # a risk model has few parameters, and a certificate needs many rows
_POWER = 0.8  # the chance of success that the estimate aims for


@dataclass(frozen=True)
class Shortfall:
    """How far some spot checks are from a certificate. `str` gives it as advice."""

    max_error: float
    confidence: float
    more: int | None
    """The labels to add; None if the released answers are wrong too often for any number."""
    waiting: int

    def __str__(self) -> str:
        target = f"{self.max_error * 100:g}%"
        if self.more is None:
            advice = (
                f"More labels will not certify {target} under these rules. "
                f"`guardrail calibrate --from-audit --max-error {self.max_error:g}` "
                "looks for a stricter threshold."
            )
        elif self.more:
            advice = f"About {self.more:,} more labelled spot checks would certify {target}."
        else:
            advice = (
                f"The labels are probably enough to certify {target}: "
                f"run `guardrail calibrate --from-audit --max-error {self.max_error:g}`."
            )
        if self.waiting:
            advice += f" Label the {self.waiting:,} that wait: until then they count as wrong."
        return advice


def shortfall(
    max_error: float,
    confidence: float = 0.9,
    *,
    labelled: int,
    released: int,
    wrong: int,
    waiting: int = 0,
) -> Shortfall:
    """Estimate the labels needed, given how many were `labelled`, `released` and `wrong`."""
    check_target(max_error, confidence)
    needed = released_needed(released, wrong, max_error, confidence)
    if math.isinf(needed):
        return Shortfall(max_error, confidence, None, waiting)
    coverage = (released + 1) / (labelled + 1)
    more = labels_for(needed / coverage) - labelled
    return Shortfall(max_error, confidence, round_up(more) if more > 0 else 0, waiting)


def released_needed(released: float, wrong: float, max_error: float, confidence: float) -> float:
    """How many released rows like these would probably pass; infinite if too many are wrong.

    At true error e, a one-sided test needs n = ((z_c √(α(1-α)) + z_p √(e(1-e))) / (α - e))²
    rows for confidence c and power p. e is estimated with up to half a wrong row added, so that
    a few rows without an error do not read as e = 0.
    """
    error = (wrong + min(1, 10 * max_error) / 2) / (released + 1)
    if not wrong:
        error = min(error, max_error / 4)
    if error >= max_error:
        return math.inf
    z = NormalDist().inv_cdf
    noise = z(confidence) * math.sqrt(max_error * (1 - max_error))
    noise += z(_POWER) * math.sqrt(error * (1 - error))
    return max((noise / (max_error - error)) ** 2, fewest_released(max_error, confidence))


def fewest_released(max_error: float, confidence: float) -> int:
    """How many released rows pass if none is wrong: the least n with (1 - α)ⁿ <= 1 - c."""
    return math.ceil(math.log1p(-confidence) / math.log1p(-max_error))


def fitted_of(labelled: int) -> int:
    """Return how many labelled units are used for fitting. The rest are used to certify."""
    return max(FEWEST_ROWS, math.ceil(labelled * _FITTED_SHARE))


def labels_for(tested: float) -> int:
    """How many labelled units leave this many to certify on."""
    return max(math.ceil(tested / (1 - _FITTED_SHARE)), math.ceil(tested) + FEWEST_ROWS)


def round_up(count: float) -> int:
    """Round up to two significant digits, which is all that such an estimate is good for."""
    step: int = 10 ** max(1, int(math.log10(count)) - 1)
    return math.ceil(count / step) * step
