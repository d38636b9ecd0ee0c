"""Signals that an evaluation measures in addition to the policy's own. No rule reads them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from guardrail.base.errors import CheckFailed, InputError
from guardrail.detectors.baselines import TokenEntropy
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.probing import ProbingDetector
from guardrail.evaluation.datasets.rows import Row
from guardrail.inquiry import Inquiry
from guardrail.pipeline.pipeline import Pipeline
from guardrail.policy import Policy

_AT = "@"


@dataclass(frozen=True)
class AtTemperature:
    """A detector's signals at another temperature, named like `disagreement@0.3`."""

    detector: ProbingDetector

    @property
    def declaration(self) -> Declaration:
        signals, temperature = self.detector.declaration.signals, self.detector.temperature
        return Declaration(signals=tuple(at_temperature(name, temperature) for name in signals))

    async def measure(self, inquiry: Inquiry) -> Measurement:
        try:
            found = await self.detector.measure(inquiry)
        except CheckFailed:
            return Measurement({})
        own = (name for name in self.detector.declaration.signals if name in found.signals)
        temperature = self.detector.temperature
        return Measurement({at_temperature(name, temperature): found.signals[name] for name in own})


def at_temperature(signal: str, temperature: float) -> str:
    return f"{signal}{_AT}{temperature:g}"


def is_swept(signal: str) -> bool:
    return _AT in signal


def for_sweep(policy: Policy, temperatures: Sequence[float], rows: Iterable[Row]) -> Policy:
    """The policy, with the time and the probes that all the temperatures need."""
    is_rising = len(temperatures) > 1 and all(a < b for a, b in pairwise(temperatures))
    if not (is_rising and temperatures[0] >= 0 and temperatures[-1] <= 2):
        raise InputError("give two or more rising temperatures from 0 to 2, such as 0.3,0.7,1,1.4")
    if not any(isinstance(d, ProbingDetector) for d in policy.measuring.values()):
        raise InputError(f'"{policy.name}" sends no probes, so it has no temperature to vary')
    for row in rows:
        recorded = {variant.temperature for variant in row.variants}
        if recorded and (absent := [t for t in temperatures if t not in recorded]):
            raise InputError(
                f"row {row.id} was not recorded at temperature {absent[0]:g}. "
                "TSU needs live rows, or a recording made with the same temperatures."
            )
    deadline = policy.deadline_seconds * (len(temperatures) + 1)
    return policy.replace(deadline_seconds=deadline, early_stopping=False, measure="all")


def added_to(pipeline: Pipeline, temperatures: Sequence[float], *, has_own_model: bool) -> Pipeline:
    """Copy the pipeline, adding token entropy and each probing detector at each temperature."""
    added: list[Any] = []
    if "token_entropy" not in pipeline.policy.signals:
        spec = pipeline.policy.model if has_own_model else None
        may_ask = spec and spec.provider == "openai" and "logprobs" not in spec.params
        unasked = Declaration(signals=("token_entropy",))
        added.append(_Entropy(TokenEntropy().declaration if may_ask else unasked))
    added += [
        AtTemperature(detector.model_copy(update={"temperature": temperature}))
        for detector in pipeline.detectors
        if isinstance(detector, ProbingDetector)
        for temperature in temperatures
    ]
    return pipeline.with_detectors([*pipeline.detectors, *added])


@dataclass(frozen=True)
class _Entropy:
    """Token entropy wherever the draft shows it: in its trace, or in its log probabilities."""

    declaration: Declaration

    async def measure(self, inquiry: Inquiry) -> Measurement:
        if (trace := inquiry.draft.trace) and trace.tokens:
            return Measurement({"token_entropy": fmean(trace.entropy)})
        return await TokenEntropy().measure(inquiry)
