"""The results of an evaluation."""

from pydantic import BaseModel

BASELINES = ("answer_length", "token_entropy")
"""Signals that cost no extra call. Any other has to beat them to be worth its calls."""


class Estimate(BaseModel, frozen=True):
    """A value with its 95% interval, from 1,000 seeded bootstrap resamples.

    Rows that share a source, an image or a prompt are drawn together.

    Attributes:
        value: The value on the rows themselves.
        low: The lower end of the interval.
        high: The upper end of the interval.
    """

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


class CurvePoint(BaseModel, frozen=True):
    """The result, on the labelled rows, of withholding answers that score above `threshold`."""

    coverage: float
    threshold: float
    error: Estimate
    right_lost: int = 0
    wrong_served: int = 0


class SignalMetrics(BaseModel, frozen=True):
    """How well one signal finds wrong answers. A metric that the rows leave undefined is None.

    Attributes:
        rows: The number of rows that have a label and on which the signal was measured.
        auroc: The chance that a wrong answer scores above a right one.
        prr_precision: The average precision of the right answers, which is the Inv-Entropy paper's
            PRR. Chance is the accuracy.
        prr_rejection: The area under the rejection curve, from random (0) to perfect (1), which is
            LM-Polygraph's PRR.
        brier: The squared error of P(wrong), from an isotonic fit on other rows in five folds.
            `risk` is taken as it is. The fit needs the `eval` extra.
        auroc_gain: The paired difference from each baseline's AUROC.
        risk_coverage: Thresholds about 5% of coverage apart, each with its `threshold`,
            `coverage`, `error`, `right_lost` and `wrong_served`, if this signal alone withheld
            whole answers. For the policy's own rules, see `Evaluation.thresholds`.
    """

    rows: int = 0
    auroc: Estimate | None = None
    prr_precision: Estimate | None = None
    prr_rejection: Estimate | None = None
    brier: Estimate | None = None
    auroc_gain: dict[str, Estimate] = {}
    risk_coverage: tuple[CurvePoint, ...] = ()


class Metrics(BaseModel, frozen=True):
    """The policy's metrics and each signal's, on all rows or on one group.

    Attributes:
        rows: The number of rows.
        labelled: How many are known to be right or wrong.
        failed: How many got no draft, or could not be checked.
        actions: How many got each action.
        wrong_caught: The share of checked wrong drafts that were withheld, or whose wrong text was
            cut or mended.
        right_altered: The share of checked right drafts that were not served whole.
        wrong_drafts: How many checked wrong drafts were `withheld`, `escalated`, `trimmed`,
            `revised`, or `missed`, which means that wrong text was served.
        right_drafts: The same for the right ones, most of which should be `whole`.
        coverage: The share of drafts that were released, whole or edited.
        error_unguarded: The share of drafts that are wrong.
        error_allowed: The share of released answers that are wrong. A trimmed one is wrong if any
            character of a span is left, apart from white space and list markers. A mended one is
            otherwise left out, unless its own text has a label.
        right_text_kept: The share of the characters known to be right that reached the caller.
            Those in a part that was rewritten count as lost.
        calls: Model calls per answer, the judge's included.
        probes: Probes per answer.
        tokens: Input and output tokens per answer, as far as the models report them.
        cost_draft: The cost of a draft, if the policy has prices. It is unknown for a logged
            decision that called a judge or a probe.
        cost_checks: The cost of checking a draft, if the policy has prices.
        signals: Each signal's metrics.
        tsu: Temperature sensitivity of uncertainty, which needs no labels: for each signal, the
            share of rows where it rises strictly from each temperature to the next.
    """

    rows: int
    labelled: int
    failed: int
    actions: dict[str, int]
    wrong_caught: Estimate | None = None
    right_altered: Estimate | None = None
    wrong_drafts: dict[str, int] = {}
    right_drafts: dict[str, int] = {}
    coverage: Estimate | None
    error_unguarded: Estimate | None
    error_allowed: Estimate | None
    right_text_kept: Estimate | None = None
    calls: Estimate | None
    probes: Estimate | None
    tokens: Estimate | None = None
    cost_draft: Estimate | None = None
    cost_checks: Estimate | None = None
    signals: dict[str, SignalMetrics]
    tsu: dict[str, Estimate] = {}


class ThresholdResult(BaseModel, frozen=True):
    """The shares of `Metrics` at one threshold. The coverage is between its two figures."""

    threshold: float
    wrong_caught: float | None
    right_altered: float | None
    error_allowed: float | None
    coverage: float
    least_coverage: float
    """The coverage if every mended text whose second check is not known were to fail it."""


class RuleThresholds(BaseModel, frozen=True):
    """What the whole policy gives with other thresholds for one signal of one rule."""

    rule: str
    signal: str
    results: tuple[ThresholdResult, ...]


class Evaluation(BaseModel, frozen=True):
    """The result of `evaluate`. Its JSON is what `guardrail eval --json` prints.

    Attributes:
        summary: The main findings, in a few sentences.
        data: The data file's name, if there was a file.
        policy: The policy's name.
        revision: The id of the policy's revision.
        models: The models that wrote the drafts.
        temperatures: The temperatures over which TSU was measured.
        overall: The metrics of all rows.
        groups: The metrics for each value of `group`, if there are at most 100.
        signals_read: The detectors' scores above which a rule alters an answer.
        thresholds: For each such `rule` and `signal`, the `results` of other thresholds.
        notes: What a reader needs to know in order to trust the figures.
    """

    summary: tuple[str, ...] = ()
    data: str | None
    policy: str
    revision: str
    models: tuple[str, ...]
    temperatures: tuple[float, ...] = ()
    overall: Metrics
    groups: dict[str, Metrics]
    signals_read: tuple[str, ...] = ()
    thresholds: tuple[RuleThresholds, ...] = ()
    notes: tuple[str, ...]
