"""Check a draft and decide: which detectors run, and how many probes they get.

Checking and deciding take turns. The rules are applied to the signals at hand, and if they need
one more, the cheapest detector that gives it runs. Probes are sent in rounds (`Wave`), until more
of them could not change the action.
"""

import asyncio
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from guardrail.base.concurrency import in_thread_if_long
from guardrail.base.errors import CheckFailed
from guardrail.detectors.contract import Declaration, Detector, Measurement
from guardrail.detectors.draft import (
    HAS_CONTEXT,
    OF_THE_DRAFT,
    draft_signals,
    has_given_context,
    seems_to_hold_facts,
)
from guardrail.inquiry import Inquiry, JudgeFailed
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration, Wave
from guardrail.policy.decide import (
    RuleOutcome,
    Tags,
    Unmeasured,
    open_questions,
    settled,
    spared,
    waves_of,
)
from guardrail.policy.policy import Measure
from guardrail.policy.trimming import decide_by_part
from guardrail.text.declining import is_greeting
from guardrail.values.answer import Answer, is_structured
from guardrail.values.request import Request
from guardrail.values.scores import PartScore


@dataclass
class DetectorRunner:
    """Runs the detectors for one request. What it has measured is kept if a later step fails."""

    policy: Policy
    detectors: Sequence[Detector]
    """The policy's detectors, then any that an evaluation adds. The added ones always run."""
    declarations: Sequence[Declaration]
    """What each of them needs and gives."""
    calibration: Calibration | None
    inquiry: Inquiry
    request: Request
    tags: Tags
    signals: dict[str, float] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    not_needed: tuple[str, ...] = ()
    checked: bool = False
    """Whether the signals decided the action."""
    stopped_at: int | None = None
    """The number of wordings at which probing stopped early, if it did."""
    _results: dict[int, Measurement | BaseException] = field(default_factory=dict)
    """Each detector's measurement or error, by its index in `detectors`."""
    _free: dict[str, float] = field(default_factory=dict)
    """The signals that need no detector."""
    _guesses: dict[str, float] = field(default_factory=dict)
    """Signals guessed from the wording. They are used only if no judge will give them."""
    _has_context: float | None = None
    """The signal `has_context`, once no detector can change it."""
    _idle: dict[float, set[int]] = field(default_factory=dict)
    """The indexes of the detectors that can be skipped, for each value of `has_context`."""

    def __post_init__(self) -> None:
        self._waves: dict[int, Wave | None] = {}
        if self.calibration is None:
            self._waves = dict.fromkeys(waves_of(self.policy))
        elif self.policy.early_stopping:
            self._waves = {wave.probes: wave for wave in self.calibration.waves}
        self.inquiry.round_size = next(iter(self._waves), None)

    @property
    def parts(self) -> tuple[PartScore, ...]:
        return tuple(part for each in self.measurements for part in each.parts)

    def about(self, draft: Answer, *, is_mended: bool) -> Self:
        """Return a runner that has measured nothing yet, for another answer to the same request."""
        inquiry = self.inquiry.about(draft, is_mended=is_mended)
        setup = self.policy, self.detectors, self.declarations, self.calibration
        runner = type(self)(*setup, inquiry, self.request, self.tags)
        if is_mended and HAS_CONTEXT in self.signals:  # so that the same rules are reached
            runner._free[HAS_CONTEXT] = self.signals[HAS_CONTEXT]
        return runner

    def start(self) -> None:
        """Send the probes that are sure to be needed, in parallel with the draft.

        If the draft alone could make them unnecessary, only start rewording the question.
        """
        if self.policy.measure == "all":
            unsure = self._spared(has_context=0) | self._spared(has_context=1)
            sure = (each for at, each in enumerate(self.declarations) if at not in unsure)
            self.inquiry.start(each.probing for each in sure if each.probing)
            return
        for place, signals in enumerate(open_questions(self.policy, {}, None, self.tags)):
            givers = [self.declarations[at] for at in self._givers(signals)]
            probings = [each.probing for each in givers if each.probing]
            if len(probings) < len(givers) or HAS_CONTEXT in signals:
                return  # something cheaper may settle it
            if not probings:
                continue
            if place == 0 and set(signals).isdisjoint(OF_THE_DRAFT.signals) and len(givers) == 1:
                self.inquiry.start(probings)
            elif not is_greeting(self.inquiry.question):
                self.inquiry.start_rewording(probings)
            return

    async def read_draft(self) -> None:
        """Split the draft into parts, and take the signals that need no detector."""
        await in_thread_if_long(len(self.inquiry.draft.content), self._read_draft)
        self.signals = self._signals({})

    async def check_and_decide(self) -> RuleOutcome:
        """Measure what the rules need, round by round, and return the action that they choose."""
        for probes in self._waves:
            try:
                outcome = await self._decide_with(probes)
            except JudgeFailed:
                raise
            except CheckFailed:
                continue  # later probes may make up for those that failed
            if not (self._has_probed or "risk" in self.signals):
                return self._concluded(outcome)
            if self._is_settled(probes):
                self.stopped_at = probes
                return self._concluded(outcome)
        return self._concluded(await self._decide_with(None))

    def salvaged(self, failed: RuleOutcome) -> RuleOutcome:
        """Return the `on_error` outcome, unless it would release what a rule cuts or withholds."""
        if failed.releases and self.parts:
            with suppress(CheckFailed):
                if (outcome := self._decide(pending=())).trimmed or not outcome.releases:
                    return outcome
        return failed

    async def _decide_with(self, probes: int | None) -> RuleOutcome:
        """Decide with this many probes, or with all, and measure whatever that takes."""
        self.inquiry.round_size = probes
        self._results = {n: r for n, r in self._results.items() if not self.declarations[n].probing}
        await self._measure(self._run_up_front(self.policy.measure))
        if places := self._run_up_front(self.policy.measure):  # now that `has_context` is known
            await self._measure(places)
        while True:
            pending = [signal for signal in self.policy.signals if self._givers([signal])]
            try:
                return self._decide(pending)
            except Unmeasured as lack:
                if not (givers := self._givers(lack.signals)):
                    raise
            cheapest = min(givers, key=lambda at: _cost(self.declarations[at]))
            # A calibration's probe rounds were fitted with every signal measured.
            needs_all = self.calibration and self._waves and self.declarations[cheapest].probing
            await self._measure({*self._run_up_front("all"), cheapest} if needs_all else [cheapest])

    def _read_draft(self) -> None:
        inquiry = self.inquiry
        self._free |= draft_signals(inquiry)
        if not (inquiry.reading.only_greets or inquiry.draft.refused):
            self._guesses = {name: self._free.pop(name) for name in ("checkable", "refusal")}
        if not self.policy.reads_context:
            return
        if has_given_context(inquiry.request):
            self._free[HAS_CONTEXT] = 1.0
        else:
            self._guesses[HAS_CONTEXT] = float(seems_to_hold_facts(inquiry.request.sources))

    def _signals(self, measured: dict[str, float]) -> dict[str, float]:
        if not self._givers([HAS_CONTEXT]):
            self._has_context = (self._guesses | measured | self._free).get(HAS_CONTEXT)
        guessed = {name: v for name, v in self._guesses.items() if not self._givers([name])}
        return self._free | guessed | {n: v for n, v in measured.items() if n not in self._free}

    def _run_up_front(self, measure: Measure) -> list[int]:
        """The detectors that run before any rule asks for them."""
        if measure == "as_needed":
            return [at for at in self._unmeasured if at >= len(self.policy.detectors)]
        if self.policy.reads_context and HAS_CONTEXT not in self.signals:
            idle = (self._spared(0) | self._spared(1)).difference(self._givers([HAS_CONTEXT]))
        else:
            idle = self._spared(self.signals.get(HAS_CONTEXT, 0))
        return [at for at in self._unmeasured if at not in idle]

    def _spared(self, has_context: float) -> set[int]:
        if has_context not in self._idle:
            names = spared(self.policy, self.tags, has_context)
            places = {at for at, name in enumerate(self.policy.detectors) if name in names}
            self._idle[has_context] = places
        return self._idle[has_context]

    def _decide(self, pending: Collection[str]) -> RuleOutcome:
        return decide_by_part(
            self.policy,
            self.signals,
            self.parts,
            self.inquiry.reading,
            self.calibration,
            self._wave,
            structured=is_structured(self.request, self.inquiry.draft),
            calls_start=self.inquiry.calls_start,
            question=self.request.asking,
            tags=self.tags,
            pending=pending,
        )

    async def _measure(self, places: Collection[int]) -> None:
        results = await asyncio.gather(*map(self._measured, places), return_exceptions=True)
        self._results.update(zip(places, results, strict=True))
        in_order = [self._results[at] for at in sorted(self._results)]
        self.measurements = [each for each in in_order if isinstance(each, Measurement)]
        signals: dict[str, float] = {}
        for measurement in self.measurements:
            for name, value in measurement.signals.items():
                signals.setdefault(name, float(value))
        finite = {name: value for name, value in signals.items() if math.isfinite(value)}
        self.signals = self._signals(finite)
        for result in in_order:
            if isinstance(result, BaseException):
                raise result
        if broken := sorted(signals.keys() - finite.keys()):
            raise CheckFailed(f"the signal {broken[0]} is not a finite number")
        if self.calibration:
            self.signals = self.calibration.with_risk(self.signals, self._wave)

    async def _measured(self, at: int) -> Measurement:
        detector = self.detectors[at]
        measurement = await detector.measure(self.inquiry)
        declared = self.declarations[at]
        if not measurement.signals.keys() <= {*declared.signals, *declared.judged_signals}:
            # The signal is not named: a plug-in may have made its name from the draft.
            raise CheckFailed(f"{type(detector).__name__} gave a signal that it did not declare")
        return measurement

    def _is_settled(self, probes: int) -> bool:
        signals, tags = self.signals, self.tags
        if self.calibration and self._wave:
            return self.calibration.settled(self.policy, signals, self._wave, tags)
        return self.inquiry.all_answered and settled(self.policy, signals, probes, tags)

    def _concluded(self, outcome: RuleOutcome) -> RuleOutcome:
        self.checked = True
        judged = {signal for each in self.declarations for signal in each.judged_signals}
        absent = (signal for signal in self.policy.signals if signal not in self.signals)
        self.not_needed = tuple(name for name in absent if name in judged or self._givers([name]))
        return outcome

    def _givers(self, signals: Collection[str]) -> list[int]:
        """The detectors that have not run yet, and give one of the signals or a term of risk."""
        wanted = set(signals)
        if "risk" in wanted and self.calibration and self.calibration.risk_model:
            wanted |= self.calibration.risk_model.weights.keys()
        # A detector that this request skips is not run just for `checkable` or `refusal`.
        idle = () if self._has_context is None else self._spared(self._has_context)
        judged = wanted - self._free.keys()
        return [
            at
            for at in self._unmeasured
            if wanted.intersection(self.declarations[at].signals)
            or (at not in idle and judged.intersection(self.declarations[at].judged_signals))
        ]

    @property
    def _unmeasured(self) -> list[int]:
        return [at for at in range(len(self.detectors)) if at not in self._results]

    @property
    def _has_probed(self) -> bool:
        return any(self.declarations[at].probing for at in self._results)

    @property
    def _wave(self) -> Wave | None:
        return self._waves.get(self.inquiry.round_size or 0)


def _cost(declared: Declaration) -> tuple[int, bool]:
    probes = declared.probing.probes if declared.probing else 0
    return probes, declared.makes_calls
