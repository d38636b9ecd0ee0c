"""The calibration file: its contents, and how they are applied. This needs no extra."""

from __future__ import annotations

import json
import math
import os
import shlex
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, JsonValue, PrivateAttr, ValidationError, model_validator

from guardrail.base.errors import CheckFailed, PolicyError
from guardrail.policy import Policy
from guardrail.policy.decide import NO_TAGS, Tags, decides_alike
from guardrail.policy.rules import CERTIFIED
from guardrail.policy.validity import Settings, Stored, ValidFor, uncertifiable
from guardrail.values.model import Model
from guardrail.values.request import Request

VERSION = 1
PERCENTS = np.arange(101)

Share = Annotated[float, Field(ge=0, le=1)]
Percentiles = Annotated[tuple[float, ...], Field(min_length=101, max_length=101)]
Signals = Mapping[str, float]


class RiskModel(Stored):
    """risk = 1 / (1 + exp(-(intercept + Σ weight · asinh(signal)))).

    asinh is nearly linear from 0 to 1, and logarithmic for counts such as an answer's length.
    """

    intercept: float
    weights: dict[str, float]

    def reads(self, signals: Signals) -> bool:
        """Whether all that it needs was measured."""
        return self.weights.keys() <= signals.keys()

    def log_odds(self, signals: Signals) -> float:
        """The log-odds that the answer is wrong."""
        terms = (weight * math.asinh(signals[name]) for name, weight in self.weights.items())
        return self.intercept + sum(terms)


def probability(log_odds: float) -> float:
    """The logistic function, in a form that cannot overflow."""
    return (1 + math.tanh(log_odds / 2)) / 2


class Wave(Stored):
    """A round of probes after which probing may stop early."""

    probes: int = Field(ge=1)
    risk: RiskModel | None = None
    drift: dict[str, tuple[float, float]]
    """The range by which the remaining probes usually move each signal; for risk, its log-odds."""

    def extremes(self, signals: Signals) -> Iterator[Signals]:
        """Yield the signals as they are, and shifted to the low and the high end of `drift`."""
        yield signals
        for end in (0, 1):
            shifts = {name: drift[end] for name, drift in self.drift.items() if name in signals}
            moved = {name: signals[name] + shift for name, shift in shifts.items()}
            if self.risk and "risk" in shifts:
                moved["risk"] = probability(self.risk.log_odds(signals) + shifts["risk"])
            yield moved


class Certificate(Stored):
    """With this confidence, at most `max_error` of the answers released are wrong."""

    max_error: Share
    confidence: Share
    threshold: Share
    rows: int
    """The independent questions, or whole sources, that it was tested on. None was fitted to."""
    released: int
    """How many of their answers were released. A source can have several."""
    wrong: int
    """How many of those counted as wrong."""

    def __str__(self) -> str:
        return (
            f"With {self.confidence * 100:g}% confidence, at most {self.max_error * 100:g}% of "
            "the answers that this policy releases are wrong."
        )

    @property
    def evidence(self) -> str:
        """A sentence on the rows that it rests on."""
        units = "sources" if self.released > self.rows else "questions or sources"
        return (
            f"It was tested on {self.rows:,} {units}. The policy released {self.released:,} of "
            f"their answers, and {self.wrong:,} of those counted as wrong."
        )


class Forecast(Stored):
    """What the policy did with the calibration's rows: the certifying ones, if there are any."""

    rows: int
    coverage: Share
    """The share of drafts that were released."""
    error: Share | None = None
    """The share of the labelled ones among those that were wrong, after any trimming."""
    probes: float
    calls: float
    actions: dict[str, Share]
    rules: dict[str, Share]


class Calibration(Stored):
    """What `calibrate` learned about one model under one policy.

    A detector that names no checker takes its calibration's, and a file that names none stands for
    `words`. To move to the judge, write `checker: model` and calibrate again. A file whose
    `valid_for` has no `instructions` notes any change of the system prompt and may have a threshold
    above 0.5; calibrate again to renew it.

    The instructions are the lines that the rows' system prompts share. Text next to the passages is
    treated as context, unless the passages are passed as `context=`. A function or chain has no
    model name to compare, so it may use any file that was made from recordings.
    """

    version: Literal[1]
    """The version of the file format."""
    valid_for: ValidFor
    """The model, detectors, rules and instructions that it was made for."""
    rows: int = 0
    """The rows that the percentiles come from."""
    certificate: Certificate | None = None
    """The certified error rate and its threshold, if one was asked for."""
    expected: Forecast | None = None
    """The coverage, error and calls that the policy had on the rows."""
    remarks: tuple[str, ...] = ()
    """Warnings from the calibration run."""
    risk_model: RiskModel | None = None
    """The model that gives `risk` once all probes are in."""
    waves: tuple[Wave, ...] = ()
    """The rounds of probes after which probing may stop."""
    percentiles: dict[str, Percentiles] = Field({})
    """Each signal's 0th to 100th percentile, with all probes in."""
    baselines: dict[str, dict[str, JsonValue]] = Field({})
    """What each detector learned of ordinary traffic."""

    _source: str = PrivateAttr("the calibration")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if any(a.probes >= b.probes for a, b in pairwise(self.waves)):
            raise ValueError("the waves are out of order")
        if any(list(values) != sorted(values) for values in self.percentiles.values()):
            raise ValueError("the percentiles are out of order")
        if self.certificate and self.valid_for.decisions is None:
            raise ValueError("the certificate does not say which rules it is for")
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Calibration:
        """Read the calibration file at `path`.

        Args:
            path: A JSON file that `save` or `guardrail calibrate` wrote.

        Raises:
            PolicyError: The file is missing, invalid or from a newer release.
        """
        again = f"Write it with `guardrail calibrate DATA --policy POLICY --out {path}`."
        try:
            data = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise PolicyError(f"{path}: {error.strerror}. {again}") from None
        except (ValueError, RecursionError) as error:
            raise PolicyError(f"{path} is not JSON ({error}). {again}") from None
        version = data.get("version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise PolicyError(
                f"{path} has version {version}, and this release reads {VERSION}. "
                "Upgrade guardrail."
            )
        try:
            calibration = cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
            raise PolicyError(f"{path} is not a valid calibration ({cause}). {again}") from None
        calibration._source = str(path)
        return calibration

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file at `path` atomically, so that a starting guard never reads half of it."""
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        entries = (f'  "{key}": {json.dumps(value)}' for key, value in self.document().items())
        partial = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            partial.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def document(self) -> dict[str, Any]:
        """Return the file's contents as JSON data."""
        return self.model_dump(mode="json")

    def verify(self, policy: Policy) -> None:
        """Raise `PolicyError` if this was not made for `policy`, or lacks what its rules need."""
        if self.certificate and (why := uncertifiable(policy)):
            raise PolicyError(f"{self._source} cannot certify this policy: {why}.")
        self._refuse(self.valid_for.policy_mismatch(policy))
        for signal, threshold in (each for rule in policy.rules for each in rule.thresholds):
            if signal == "risk" and not self.risk_model:
                lack = "no risk model. Calibrate on rows with `answers` or `correct`"
            elif threshold == CERTIFIED and not self.certificate:
                lack = "no certified threshold. Calibrate with --max-error"
            elif isinstance(threshold, str) and signal not in self.percentiles:
                lack = f"no percentiles of {signal}. Calibrate on rows that give it"
            else:
                continue
            raise PolicyError(f"{self._source} has {lack}, or change the rule on {signal}.")

    def verify_model(self, model: Model) -> None:
        """Raise `PolicyError` if this was made for another `model`."""
        self._refuse(self.valid_for.model_mismatch(model))

    def outdated(self, policy: Policy, source: str = "POLICY") -> str | None:
        """Return a warning if the calibration relies on signals whose scoring has since changed.

        Args:
            policy: The policy whose rules say which signals matter.
            source: The policy's path, for the command that renews the calibration.
        """
        if not (rescored := self.valid_for.rescored(self._rests_on(policy))):
            return None
        command = f"guardrail calibrate DATA --policy {shlex.quote(source)}"
        if proof := self.certificate:
            command += f" --max-error {proof.max_error:g} --confidence {proof.confidence:g}"
        return (
            f"the scoring of {', '.join(rescored)} has changed since the calibration was made, so "
            f"its {'certificate' if proof else 'thresholds'} may no longer hold. "
            f"Renew it with `{command}`"
        )

    def why_not_in_force(self, policy: Policy) -> str | None:
        """Say why no certificate covers what `policy` serves, or return `None` if this one does."""
        if self.certificate is None:
            return "the policy has none"
        if mismatch := self.valid_for.policy_mismatch(policy):
            return f"it was made for {mismatch}"
        if policy.mode != "enforce":
            return f"in {policy.mode} mode every draft is served"
        return uncertifiable(policy) or self.outdated(policy)

    def _rests_on(self, policy: Policy) -> Iterator[str]:
        """Yield the signals that the calibration's percentiles, risk or fitted detectors use.

        With a certificate or early stopping, that is every signal in the rules.
        """
        needs_all = self.certificate or (self.waves and policy.early_stopping)
        fitted = [d.signals for name, d in policy.declarations.items() if name in self.baselines]
        for signal, threshold in (each for rule in policy.rules for each in rule.thresholds):
            if signal == "risk":
                yield from self.risk_model.weights if self.risk_model else ()
            elif needs_all or isinstance(threshold, str) or any(signal in each for each in fitted):
                yield signal

    def notes(self, request: Request, settings: Settings | None = None) -> tuple[str, ...]:
        """Return a note for each way in which `request` or `settings` departs from `valid_for`."""
        notes = []
        if mismatch := self.valid_for.draft_mismatch(request, settings):
            notes.append(f"this request is outside the certificate, which is for {mismatch}")
        if not self.valid_for.has_instructions_of(request):
            notes.append("the calibration was made under another system prompt, and may not hold")
        return tuple(notes)

    def length_notes(self, policy: Policy, signals: Signals) -> tuple[str, ...]:
        """Return a note if the answer is far longer than any that the thresholds come from."""
        longest = self.percentiles.get("answer_length", (math.inf,))[-1]
        length = signals.get("answer_length", 0)
        is_longer = length > max(2 * longest, longest + 10)
        if not (is_longer and any(rule.needs_calibration for rule in policy.rules)):
            return ()
        words = f"{longest:.0f} word{'s' * (longest != 1)}"
        return (
            f"the calibration was made on answers of up to {words}, "
            "and its thresholds may not hold for one so much longer",
        )

    def threshold(self, signal: str, level: str) -> float:
        """Return the value of `level` (`certified`, `p95`) for `signal`, or raise `CheckFailed`."""
        if level == CERTIFIED and self.certificate:
            return self.certificate.threshold
        if level == CERTIFIED or signal not in self.percentiles:
            raise CheckFailed(f"the calibration has no {level} of {signal}")
        return float(np.interp(float(level[1:]), PERCENTS, self.percentiles[signal]))

    def with_risk(self, signals: Signals, wave: Wave | None = None) -> dict[str, float]:
        """Add `risk` to `signals` if possible, by the model for probe round `wave` or for all."""
        model = wave.risk if wave else self.risk_model
        if model is None or not model.reads(signals):
            return dict(signals)
        return {**signals, "risk": probability(model.log_odds(signals))}

    def settled(self, policy: Policy, signals: Signals, wave: Wave, tags: Tags = NO_TAGS) -> bool:
        """Whether probing can stop: the action is the same at both ends of the signals' drift."""
        return decides_alike(policy, wave.extremes(signals), self.threshold, tags)

    def _refuse(self, mismatch: str | None) -> None:
        if mismatch:
            raise PolicyError(
                f"{self._source} was made for {mismatch}. Run `guardrail calibrate` again."
            )
