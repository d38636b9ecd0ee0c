"""Draft, measure and decide: everything before the audit log. Evaluation uses it on its own."""

from __future__ import annotations

import asyncio
import copy
import math
from contextlib import suppress

from guardrail.base import plugins
from guardrail.base.errors import CheckFailed, PolicyError
from guardrail.detectors.contract import AnyDetector, Fitted, Measurement, declaration_of
from guardrail.detectors.draft import draft_signals
from guardrail.detectors.inquiry import PARAPHRASE, Inquiry, Source
from guardrail.judging.findings import Findings
from guardrail.judging.given import Given
from guardrail.judging.record import Record, Revision
from guardrail.judging.upstream import Upstream
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration, Wave
from guardrail.policy.decide import NO_TAGS, Tags, Verdict
from guardrail.policy.settings import ModelSpec
from guardrail.policy.trimming import decide_by_part
from guardrail.values.answer import Answer
from guardrail.values.model import Model, ModelLike, WhiteBox, as_model, takes_asides
from guardrail.values.request import Request


class Judge:
    """A policy, bound to the models and the calibration that it works with."""

    def __init__(
        self,
        policy: Policy,
        model: Model | None = None,
        paraphraser: Model | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.policy = policy
        self.model = model
        self.paraphraser = paraphraser
        self.calibration = calibration
        self.detectors = [self._fitted(*item) for item in policy.measuring.items()]
        self.revision = Revision(policy.document(), calibration.document() if calibration else None)
        self._probings = [each.probing for each in policy.declarations.values() if each.probing]
        self._paraphrases = any(p.perturber.name == PARAPHRASE for p in self._probings)
        self._outdated = calibration.outdated(policy) if calibration else None
        if model:
            self._check_fit(model)

    @classmethod
    def of(
        cls, policy: Policy, model: ModelLike | None = None, paraphraser: ModelLike | None = None
    ) -> Judge:
        """Build the models that were not passed, and load the policy's calibration."""
        judge = cls(policy, None, _model(paraphraser, policy.paraphraser), load_calibration(policy))
        chosen = _model(model, policy.model)
        return judge.using(chosen) if chosen else judge

    def using(self, model: Model, *, as_calibrated: bool = True) -> Judge:
        """The same judge around another model, which the calibration must have been made for."""
        self._check_fit(model)
        if self.calibration and as_calibrated:
            self.calibration.verify_model(model)
        judge = copy.copy(self)
        judge.model = model
        return judge

    async def prepare(self) -> None:
        """Load weights and connect, outside any deadline."""
        paraphraser = self.paraphraser if self._paraphrases else None
        await plugins.prepare(self.model, paraphraser, *self.detectors)

    async def judge(
        self,
        request: Request,
        *,
        given: Answer | None = None,
        source: Source | None = None,
        tags: Tags = NO_TAGS,
    ) -> Record:
        """Judge a fresh draft, a ``given`` answer, or what a recorded ``source`` holds."""
        if given and not self._asks_about_drafts:  # then no key and no weights are needed
            await plugins.prepare(*self.detectors)
            source = source or (None if self.model else Given(given))
        else:
            await self.prepare()
        deadline = asyncio.get_running_loop().time() + self.policy.deadline_seconds
        source = source or self._upstream(request, given, deadline)
        # Probes are cut off a little early, to leave time for scoring those that did arrive.
        cutoff = deadline - min(self.policy.deadline_seconds / 10, 2)
        inquiry = Inquiry(request, source, self._probings, cutoff)
        found = Findings(self.policy, request, tags)
        try:
            async with asyncio.timeout_at(deadline):
                inquiry.wave = self._waves[0].probes if self._waves else None
                if not (self.policy.wait_for_draft or request.params.get("tools") or given):
                    inquiry.start()
                if not given and any(d.reads_context for d in self.policy.declarations.values()):
                    inquiry.read_context()
                inquiry.draft = found.drafted(await source.draft())
                verdict = await self._examine(inquiry, found)
        except Exception as error:
            verdict = found.failed(error)
        finally:
            probes = inquiry.close()
        if self.calibration:
            source.meter.notes += self.calibration.notes(request)
        if self._outdated:
            source.meter.notes.append(self._outdated)
        model = self.model.name if self.model else "given" if given else "recorded"
        return found.record(verdict, probes, source.meter, model, self.revision)

    async def _examine(self, inquiry: Inquiry, found: Findings) -> Verdict:
        if found.passes_unchecked:
            return Verdict("allow", "The draft is a tool call, and on_tool_call is pass.")
        if inquiry.draft.is_empty:
            raise CheckFailed("the draft is empty")
        if not await self._settles_early(inquiry, found):
            inquiry.wave = None
            await self._measure(inquiry, found)
            if self.calibration:
                found.signals = self.calibration.with_risk(found.signals)
        verdict = decide_by_part(
            self.policy,
            found.signals,
            found.parts,
            inquiry.reading,
            self.calibration,
            next((wave for wave in self._waves if wave.probes == found.wave), None),
            structured=found.is_structured,
            tags=found.tags,
        )
        found.checked = True
        return verdict

    async def _settles_early(self, inquiry: Inquiry, found: Findings) -> bool:
        if self.calibration is None:
            return False
        for wave in self._waves:
            inquiry.wave = wave.probes
            with suppress(CheckFailed):  # later probes may make up for those that failed
                await self._measure(inquiry, found)
                found.signals = self.calibration.with_risk(found.signals, wave)
                if self.calibration.settled(self.policy, found.signals, wave):
                    found.wave = wave.probes
                    return True
        return False

    async def _measure(self, inquiry: Inquiry, found: Findings) -> None:
        results = await asyncio.gather(
            *(_measured(detector, inquiry) for detector in self.detectors), return_exceptions=True
        )
        found.measurements = [result for result in results if not isinstance(result, BaseException)]
        signals: dict[str, float] = {}
        for measurement in found.measurements:
            for name, value in measurement.signals.items():
                signals.setdefault(name, float(value))
        found.signals = {name: value for name, value in signals.items() if math.isfinite(value)}
        found.signals = draft_signals(inquiry) | found.signals
        for result in results:
            if isinstance(result, BaseException):
                raise result
        if broken := sorted(signals.keys() - found.signals.keys()):
            raise CheckFailed(f"the signal {broken[0]} is not a finite number")

    @property
    def _asks_about_drafts(self) -> bool:
        declarations = self.policy.declarations.values()
        return any(d.probing or d.asks_aside or d.needs_trace for d in declarations)

    @property
    def _waves(self) -> tuple[Wave, ...]:
        return self.calibration.waves if self.calibration and self.policy.early_stopping else ()

    def _upstream(self, request: Request, given: Answer | None, deadline: float) -> Upstream:
        if self.model is None:
            raise PolicyError(
                f'the policy "{self.policy.name}" names no model. Add a model block to it, '
                "or pass one: Guard(policy, model=...)."
            )
        params = {k: v for d in self.detectors for k, v in declaration_of(d).draft_params.items()}
        return Upstream(
            request,
            self.model,
            self.paraphraser or self.model,
            self.policy.limits,
            deadline,
            given,
            self.policy.needs_trace,
            params,
        )

    def _fitted(self, name: str, detector: AnyDetector) -> AnyDetector:
        state = self.calibration.baselines.get(name) if self.calibration else None
        return detector.fitted(state) if state and isinstance(detector, Fitted) else detector

    def _check_fit(self, model: Model) -> None:
        if self.policy.needs_trace and not isinstance(model, WhiteBox):
            raise PolicyError(
                f"euq reads the model's output head, which {model.name} does not show. "
                "Use the transformers adapter, or the detector inv_entropy."
            )
        if takes_asides(model):
            return
        for name, declaration in self.policy.declarations.items():
            if declaration.asks_aside:
                raise PolicyError(
                    f"{name} puts a question of its own to the model, which {model.name} cannot "
                    "take. Guard the chat model itself, or use another detector."
                )
        if self._paraphrases and not self.paraphraser:
            raise PolicyError(
                f"{model.name} cannot be asked for paraphrases. Give the policy a `paraphraser` "
                "model, or use `perturber: reframe`, which needs none."
            )


async def _measured(detector: AnyDetector, inquiry: Inquiry) -> Measurement:
    measurement = await detector.measure(inquiry)
    if not measurement.signals.keys() <= set(declaration_of(detector).signals):
        # The signal is not named: a plug-in may have made its name from the draft.
        raise CheckFailed(f"{type(detector).__name__} gave a signal that it did not declare")
    return measurement


def _model(passed: ModelLike | None, spec: ModelSpec | None) -> Model | None:
    if passed is not None:
        return as_model(passed)
    return spec.build() if spec else None


def load_calibration(policy: Policy) -> Calibration | None:
    if policy.calibration is None:
        return None
    calibration = Calibration.load(policy.beside(policy.calibration))
    calibration.verify(policy)
    return calibration
