"""What an evaluation found. Its JSON is what ``guardrail eval --json`` prints."""

from pydantic import BaseModel

BASELINES = ("answer_length", "token_entropy")
"""Signals that cost no extra call. Any other has to beat them to be worth its calls."""


class Estimate(BaseModel, frozen=True):
    """A value and its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


class CurvePoint(BaseModel, frozen=True):
    """What a rule that withholds answers above ``threshold`` gives, on the labelled rows."""

    coverage: float
    threshold: float
    error: Estimate
    right_lost: int = 0
    wrong_served: int = 0


class SignalMetrics(BaseModel, frozen=True):
    """How well one signal finds wrong answers. What the rows leave undefined is None."""

    rows: int = 0
    """Those that have both the signal and a label."""
    auroc: Estimate | None = None
    prr_precision: Estimate | None = None
    prr_rejection: Estimate | None = None
    brier: Estimate | None = None
    auroc_gain: dict[str, Estimate] = {}
    """The paired difference from each baseline's AUROC."""
    risk_coverage: tuple[CurvePoint, ...] = ()


class Metrics(BaseModel, frozen=True):
    """The policy's figures and each signal's, on all rows or on one group."""

    rows: int
    labelled: int
    failed: int
    """Rows that got no draft, or whose check could not be made."""
    actions: dict[str, int]
    coverage: Estimate | None
    """The share of rows whose draft was released, by allow, warn or trim."""
    error_unguarded: Estimate | None
    error_allowed: Estimate | None
    """The share of wrong answers among those released, as they stand after trimming."""
    right_text_kept: Estimate | None = None
    """The share of the characters known to be right that reached the caller."""
    calls: Estimate | None
    probes: Estimate | None
    cost_draft: Estimate | None = None
    """For an answer, at the policy's prices, over the rows whose cost is known."""
    cost_checks: Estimate | None = None
    signals: dict[str, SignalMetrics]
    tsu: dict[str, Estimate] = {}
    """For each signal, the share of rows where it rises strictly with the temperature."""


class Evaluation(BaseModel, frozen=True):
    data: str | None
    policy: str
    revision: str
    models: tuple[str, ...]
    temperatures: tuple[float, ...] = ()
    overall: Metrics
    groups: dict[str, Metrics]
    notes: tuple[str, ...]
