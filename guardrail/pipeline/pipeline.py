"""A policy, bound to its models: it prepares them, and starts a `Run` for each request.

The pipeline drafts, checks and decides. `Guard` adds the audit log; evaluation does without one.
"""

from __future__ import annotations

import asyncio
import copy
import math
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypedDict, Unpack

from guardrail.base import plugins
from guardrail.base.errors import CheckFailed, GuardrailError, ModelError, PolicyError
from guardrail.base.memory import with_memory
from guardrail.base.plugins import Plugin
from guardrail.detectors.contract import Detector, Fitted, declaration_of
from guardrail.inquiry import PARAPHRASE, AnswerSource, Inquiry, Meter, Probing
from guardrail.pipeline.budget import Ledger
from guardrail.pipeline.detector_runner import DetectorRunner
from guardrail.pipeline.record import Record, Revision
from guardrail.pipeline.run import RequestState, Run
from guardrail.pipeline.upstream import Upstream
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration
from guardrail.policy.decide import NO_TAGS, Tags, skips
from guardrail.policy.validity import settings_in_force
from guardrail.values.answer import Answer
from guardrail.values.model import (
    Model,
    ModelLike,
    ModelSpec,
    WhiteBox,
    as_model,
    judge_of,
    takes_asides,
)
from guardrail.values.request import Request

_NO_MODEL = "the policy names no model to ask"
NO_JUDGE = (
    "{why}, so nothing can judge the answer. Give a model (model=..., --model, or a `model` block "
    "in the policy or its checker), or choose a local checker (`checker: entailment` or `words`)."
)
_FOR_THE_JUDGE = 0.25
"""The share of the deadline reserved for the judge, so that a hung probe cannot fail the check."""


class RunOptions(TypedDict, total=False):
    """The keywords of `Pipeline.run` and `Pipeline.running`."""

    given: Answer | None
    """An answer to check in place of a fresh draft."""
    source: AnswerSource | None
    """A recording that answers in place of the models."""
    tags: Tags
    may_retry: bool
    """Whether a doubted tool call may go back to a live model. By default it may."""
    state: RequestState
    """That of the `LiveDraft` which wrote `given`, if it is this request's own draft."""
    is_prefix: bool
    """Whether `given` is only the start of that draft, which is never probed or mended."""


class Pipeline:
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
        self._declarations = list(map(declaration_of, self.detectors))
        self.revision = Revision(policy.document(), calibration.document() if calibration else None)
        declared = policy.declarations.values()
        self._probings = [each.probing for each in declared if each.probing]
        self._paraphrases = any(p.perturber.name == PARAPHRASE for p in self._probings)
        self._helpers = [paraphraser] if self._paraphrases else []
        self._judges_probes = any(policy.declarations[name].probing for name in policy.judged)
        self._judges_sources = any(
            each.asks_drafting_model_to_judge and not each.probing for each in declared
        )
        self._checks_need_model = any(
            d.probing or d.asks_aside or d.needs_trace or d.asks_drafting_model_to_judge
            for d in declared
        )
        self._outdated = calibration.outdated(policy) if calibration else None
        self._other_models = [(spec, spec.build()) for d in declared for spec in d.other_models]
        self.is_model_chosen = True
        """False for a preset's own model, which never judges a given answer against its sources."""
        self.standby: LazyPipeline | None = None
        """In an evaluation, the pipeline whose judge checks recorded rows that have no verdicts."""
        self.ledger = Ledger(policy.budget)
        if model:
            self._check_fit(model)

    @classmethod
    def of(
        cls, policy: Policy, model: ModelLike | None = None, paraphraser: ModelLike | None = None
    ) -> Pipeline:
        """Build the models that were not passed, and load the policy's calibration."""
        pipeline = cls(
            policy, None, _model(paraphraser, policy.paraphraser), load_calibration(policy)
        )
        chosen = _model(model, policy.model)
        pipeline = pipeline.using(chosen) if chosen else pipeline
        pipeline.is_model_chosen = model is not None or not policy.has_preset_model
        return pipeline

    def using(self, model: Model, *, as_calibrated: bool = True) -> Pipeline:
        """Copy the pipeline around another model, for which the calibration must be valid."""
        self._check_fit(model)
        if self.calibration and as_calibrated:
            self.calibration.verify_model(model)
        pipeline = copy.copy(self)
        pipeline.model, pipeline.is_model_chosen = model, True
        return pipeline

    def with_detectors(self, detectors: Sequence[Detector]) -> Pipeline:
        """Copy the pipeline with these detectors. Any beyond the policy's own always run."""
        pipeline = copy.copy(self)
        pipeline.detectors = list(detectors)
        pipeline._declarations = list(map(declaration_of, detectors))
        return pipeline

    async def prepare(self) -> None:
        """Load weights and connect, outside any deadline."""
        await plugins.prepare(self.model, *self._helpers, *self._checks)

    @with_memory(32)
    async def run(self, request: Request, **options: Unpack[RunOptions]) -> Record:
        """Take a request as far as its record: the steps of `Guard` before the audit log."""
        async with self.running(request, **options) as run:
            await run.get_draft()
            await run.split_into_parts()
            await run.check_and_decide()
            await run.mend()
        return run.finish()

    @asynccontextmanager
    async def running(self, request: Request, **options: Unpack[RunOptions]) -> AsyncIterator[Run]:
        """Hold a run's steps to the deadline. A failure in the block becomes the run's outcome."""
        policy, tags = self.policy, options.get("tags", NO_TAGS)
        given, recording, state = options.get("given"), options.get("source"), options.get("state")
        is_own_draft, skipped = bool(state) or not given, skips(policy, tags)
        unready = None
        # A lone question needs the judge too, since only the judge can say that it holds no facts.
        if self._judges_sources and not (is_own_draft or skipped):
            unready = await _failure_of(self._require_model())
            if isinstance(unready, PolicyError):
                raise unready
        unready = unready or await self.try_to_prepare(given, with_checks=not skipped)
        unready = unready or (None if skipped else self._uncheckable(request))
        deadline = asyncio.get_running_loop().time() + policy.deadline_seconds
        source = recording or self._source(request, given, deadline)
        state = state or RequestState(source.meter)
        source.meter = state.meter
        run = self.new_run(request, source, tags, state, deadline, options.get("is_prefix", False))
        run.is_given, run.unready, run.outcome = given is not None, unready, skipped
        may_ask = not recording and (is_own_draft or self.is_model_chosen)
        if may_ask and options.get("may_retry", True) and self._retries_calls:
            run.ask_again = partial(self._ask_again, state.meter, deadline)
        try:
            async with asyncio.timeout_at(deadline):
                yield run
        except Exception as error:
            run.fail(error)
        except asyncio.CancelledError:
            run.leave_unchecked("cancelled")
            raise
        finally:
            state.probes += run.inquiry.close()
        if self.model and is_own_draft and not recording:
            run.settings = settings_in_force(policy, self.model, run.sent)
        if self.calibration and not skipped:
            run.notes += self.calibration.notes(run.sent, run.settings)
            run.notes += self.calibration.length_notes(policy, run.detectors.signals)
        if self._outdated:
            run.notes.append(self._outdated)

    def new_run(
        self,
        request: Request,
        source: AnswerSource,
        tags: Tags,
        state: RequestState,
        deadline: float = math.inf,
        is_prefix: bool = False,
    ) -> Run:
        """Make a run that has taken no step yet."""
        policy = self.policy
        # Probes are cut off a little early, to leave time for scoring those that did arrive.
        cutoff = deadline - min(policy.deadline_seconds / 10, 2)
        inquiry = Inquiry(
            request,
            source,
            self._probings,
            cutoff,
            self._other_models,
            needed=policy.signals_needed,
            memory=state.memory,
            may_probe=not is_prefix,
            skips_tool=policy.skips_tool,
        )
        detectors = DetectorRunner(
            policy, self.detectors, self._declarations, self.calibration, inquiry, request, tags
        )
        return Run(policy, self.revision, self.model, request, source, state, detectors, is_prefix)

    def upstream(
        self, request: Request, model: Model | None, deadline: float = math.inf
    ) -> Upstream:
        """Make the `Upstream` through which one request calls a model."""
        policy = self.policy
        if model is None:
            raise PolicyError(
                f'the policy "{policy.name}" names no model. Name one in its model block, '
                "or pass one: Guard(policy, model=...)."
            )
        upstream = Upstream(request, model, self.paraphraser or model, policy.limits, deadline)
        upstream.meter.allowance = self.ledger.allowance()
        upstream.needs_trace = policy.needs_trace
        for each in self._declarations:
            upstream.draft_params |= each.draft_params
        if self._judges_probes and deadline < math.inf:
            upstream.probes_end = deadline - _FOR_THE_JUDGE * policy.deadline_seconds
        return upstream

    async def try_to_prepare(
        self, given: Answer | None, *, with_checks: bool
    ) -> GuardrailError | None:
        """Prepare what one request can need, and return the error if that fails."""

        async def prepare() -> None:
            if not given or (self._checks_need_model and with_checks):
                # A given answer may need no call, and then no key. If it does, the call fails.
                may_do_without = given and self.policy.measure == "as_needed"
                with suppress(*[PolicyError] if may_do_without else []):
                    await plugins.prepare(self.model, *(self._helpers if with_checks else ()))
            if with_checks:
                await plugins.prepare(*self._checks)

        return await _failure_of(prepare())

    async def for_judging(self, request: Request) -> Upstream:
        """Make an `Upstream` that asks the judge for the verdicts that a recording lacks."""
        if any(each.asks_drafting_model_to_judge for each in self.policy.declarations.values()):
            await self._require_model()
        await plugins.prepare(*self._checks)
        return self.upstream(request, self.model or NoModel())

    async def _ask_again(self, meter: Meter, deadline: float, request: Request) -> Answer:
        return await replace(self.upstream(request, self.model, deadline), meter=meter).draft()

    async def _require_model(self) -> None:
        """Raise unless there is a model, which the user chose, to judge a given answer."""
        if self.model is None or not self.is_model_chosen:
            whose = "the only model is the preset's, which you did not choose"
            raise PolicyError(NO_JUDGE.format(why=whose if self.model else "there is no model"))
        try:
            await plugins.prepare(self.model)
        except PolicyError as error:
            raise PolicyError(f"{error} {NO_JUDGE.format(why='It is not ready')}") from None

    def _uncheckable(self, request: Request) -> CheckFailed | None:
        """Return an error for a request that enforce mode would have refused."""
        if request.uncheckable:
            return CheckFailed(request.uncheckable)
        if self.policy.mode != "enforce" and request.characters > self.policy.limits.prompt_chars:
            return CheckFailed("the prompt is longer than limits.prompt_chars")
        return None

    @property
    def _checks(self) -> list[object]:
        return [*self.detectors, *(model for _, model in self._other_models)]

    @property
    def _retries_calls(self) -> bool:
        if self.model is None or self.policy.mode != "enforce":
            return False
        return getattr(self.model, "takes_retries", takes_asides(self.model))

    def _source(self, request: Request, given: Answer | None, deadline: float) -> AnswerSource:
        model = self.model
        if model is None and given:
            if self._other_models:
                model = NoModel()
            elif self.policy.measure == "as_needed" or not self._checks_need_model:
                return GivenAnswerSource(given)
        return replace(self.upstream(request, model, deadline), given=given)

    def _fitted(self, name: str, detector: Detector) -> Detector:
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
            if declaration.asks_drafting_model_to_judge and judge_of(model) is None:
                raise PolicyError(
                    NO_JUDGE.format(why=f"no chat model can be found in {model.name}")
                )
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


@dataclass
class GivenAnswerSource:
    """The source of an answer that is already written, where there is no model to ask."""

    answer: Answer
    meter: Meter = field(default_factory=Meter)

    async def draft(self) -> Answer:
        return self.answer

    async def rewordings(self, perturber: Plugin, count: int) -> list[str]:
        raise ModelError(_NO_MODEL)

    async def probe(self, probing: Probing, question: str) -> Answer:
        raise ModelError(_NO_MODEL)

    async def aside(self, kind: str, request: Request, model: Model | None = None) -> Answer:
        raise ModelError(_NO_MODEL)


class NoModel:
    """A placeholder for the guarded model, for when only the checker has a model to call."""

    name = "given"

    async def generate(self, request: Request) -> Answer:
        raise ModelError(_NO_MODEL)


@dataclass
class LazyPipeline:
    """A pipeline whose models are built only if a recording turns out to need them."""

    policy: Policy
    model: Model | None

    @property
    def name(self) -> str | None:
        named = self.model or self.policy.model
        return named.name if named else None

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline.of(self.policy, self.model)


async def _failure_of(preparing: Awaitable[None]) -> GuardrailError | None:
    try:
        await preparing
    except GuardrailError as error:
        return error
    except Exception as error:
        kind = type(error).__name__
        return ModelError(f"prepare() raised {kind}", status=503, detail=f"{kind}: {error}")
    return None


def _model(passed: ModelLike | None, spec: ModelSpec | None) -> Model | None:
    if passed is not None:
        return as_model(passed)
    return spec.build() if spec and spec.name else None


def load_calibration(policy: Policy) -> Calibration | None:
    """Load the calibration that the policy names, and verify that it was made for it."""
    if policy.calibration is None:
        return None
    calibration = Calibration.load(policy.beside(policy.calibration))
    calibration.verify(policy)
    return calibration
