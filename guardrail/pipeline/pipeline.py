"""A policy, bound to its models: it prepares them, and starts a `Run` for each request.

The pipeline drafts, checks and decides. `Guard` adds the audit log; evaluation does without one.
"""

from __future__ import annotations

import asyncio
import copy
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypedDict, Unpack

from guardrail.base import plugins
from guardrail.base.errors import CheckFailed, GuardrailError, ModelError, PolicyError
from guardrail.base.memory import with_memory
from guardrail.base.plugins import Plugin
from guardrail.detectors.contract import Detector, Fitted, declaration_of
from guardrail.inquiry import PARAPHRASE, AnswerSource, Inquiry, Meter, Probing
from guardrail.pipeline.budget import Ledger
from guardrail.pipeline.detector_runner import DetectorRunner
from guardrail.pipeline.record import Record, Revision
from guardrail.pipeline.run import Run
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
    """The keywords of `Pipeline.run`, which `Pipeline.running` explains."""

    given: Answer | None
    source: AnswerSource | None
    tags: Tags
    drafted_on: Meter | None
    memory: dict[object, Any] | None
    is_start: bool
    may_retry: bool
    on_cancel: Callable[[Record], None] | None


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
        self._probings = [each.probing for each in policy.declarations.values() if each.probing]
        self._paraphrases = any(p.perturber.name == PARAPHRASE for p in self._probings)
        self._judges_probes = any(policy.declarations[name].probing for name in policy.judged)
        self._outdated = calibration.outdated(policy) if calibration else None
        specs = [spec for each in policy.declarations.values() for spec in each.other_models]
        self._other_models = [(spec, spec.build()) for spec in specs]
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
        return run.record

    @asynccontextmanager
    async def running(
        self,
        request: Request,
        *,
        given: Answer | None = None,
        source: AnswerSource | None = None,
        tags: Tags = NO_TAGS,
        drafted_on: Meter | None = None,
        memory: dict[object, Any] | None = None,
        is_start: bool = False,
        may_retry: bool = True,
        on_cancel: Callable[[Record], None] | None = None,
    ) -> AsyncIterator[Run]:
        """Hold a run's steps to the deadline. A failure in the block ends up in `run.record`.

        Args:
            request: What the model is asked.
            given: An answer to check in place of a fresh draft.
            source: A recording that answers in place of the models.
            tags: The request's tags, which rules may read.
            drafted_on: The meter that counted `given`, if that is this request's own draft.
            memory: What the checks of one stream share.
            is_start: Whether `given` is only a prefix of a draft, which is never probed.
            may_retry: Whether a doubted tool call may go back to a live model.
            on_cancel: Gets the record of the work done so far, if the caller cancels.
        """
        skipped = skips(self.policy, tags)
        unready = None
        if given and not (drafted_on or skipped) and self._judges_sources:
            unready = await _failure_of(self._require_model())
            if isinstance(unready, PolicyError):
                raise unready
        unready = unready or await self._prepared(given, is_skipped=skipped is not None)
        unready = unready or (None if skipped else self._uncheckable(request))
        deadline = asyncio.get_running_loop().time() + self.policy.deadline_seconds
        may_retry &= source is None and (self.is_model_chosen or not given or bool(drafted_on))
        source = source or self._source(request, given, deadline)
        source.meter = drafted_on or source.meter
        run = self.new_run(request, source, tags, deadline, memory, may_probe=not is_start)
        run.is_given, run.unready, run.outcome = given is not None, unready, skipped
        run.is_start = is_start
        may_retry &= self.policy.mode == "enforce"
        if (
            may_retry
            and self.model
            and getattr(self.model, "takes_retries", takes_asides(self.model))
        ):
            run.ask_again = partial(self._ask_again, source.meter, deadline)
        try:
            async with asyncio.timeout_at(deadline):
                yield run
        except Exception as error:
            run.fail(error)
        except asyncio.CancelledError:
            run.leave_unchecked("cancelled")
            record = run.finish(run.inquiry.close())
            if on_cancel:
                on_cancel(record)
            raise
        finally:
            probes = run.inquiry.close()
        if self.model and isinstance(source, Upstream) and (drafted_on or not given):
            run.settings = settings_in_force(self.policy, self.model, run.sent)
        if self.calibration and not skipped:
            run.notes += self.calibration.notes(run.sent, run.settings)
            run.notes += self.calibration.length_notes(self.policy, run.detectors.signals)
        if self._outdated:
            run.notes.append(self._outdated)
        run.finish(probes)

    def new_run(
        self,
        request: Request,
        source: AnswerSource,
        tags: Tags,
        deadline: float = math.inf,
        memory: dict[object, Any] | None = None,
        *,
        may_probe: bool = True,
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
            memory=memory,
            may_probe=may_probe,
            skips_tool=policy.skips_tool,
        )
        detectors = DetectorRunner(
            policy, self.detectors, self._declarations, self.calibration, inquiry, request, tags
        )
        return Run(policy, self.revision, self.model, request, tags, source, inquiry, detectors)

    def upstream(self, request: Request) -> Upstream:
        """Make the `Upstream` for a draft that is generated before its check, with no deadline."""
        return self._upstream(request, self.model, None, math.inf)

    async def unready(self, *, with_checks: bool) -> GuardrailError | None:
        """Prepare the models for a `LiveDraft`, and return the error if that fails."""
        return await self._prepared(None, is_skipped=not with_checks)

    async def for_judging(self, request: Request) -> Upstream:
        """Make an `Upstream` that asks the judge for the verdicts that a recording lacks."""
        if any(each.asks_drafting_model_to_judge for each in self.policy.declarations.values()):
            await self._require_model()
        await plugins.prepare(*self._checks)
        return self._upstream(request, self.model or NoModel(), None, math.inf)

    async def _ask_again(self, meter: Meter, deadline: float, request: Request) -> Answer:
        upstream = self._upstream(request, self.model, None, deadline)
        upstream.meter = meter
        return await upstream.draft()

    async def _require_model(self) -> None:
        """Raise unless there is a model, which the user chose, to judge a given answer."""
        if self.model is None or not self.is_model_chosen:
            whose = "the only model is the preset's, which you did not choose"
            raise PolicyError(NO_JUDGE.format(why=whose if self.model else "there is no model"))
        try:
            await plugins.prepare(self.model)
        except PolicyError as error:
            raise PolicyError(f"{error} {NO_JUDGE.format(why='It is not ready')}") from None

    @property
    def _judges_sources(self) -> bool:
        """Whether the drafting model is the judge of the sources.

        It is needed even for a lone question, since only the judge can say that it holds no facts.
        """
        declarations = self.policy.declarations.values()
        return any(d.asks_drafting_model_to_judge and not d.probing for d in declarations)

    async def _prepared(self, given: Answer | None, *, is_skipped: bool) -> GuardrailError | None:
        """Prepare what this request can need, and return the error if that fails."""

        async def prepare() -> None:
            if not given or (self._asks_about_drafts and not is_skipped):
                # A given answer may need no call, and then no key. If it does, the call fails.
                may_do_without = given and self.policy.measure == "as_needed"
                with suppress(*[PolicyError] if may_do_without else []):
                    await plugins.prepare(self.model, *(() if is_skipped else self._helpers))
            if not is_skipped:
                await plugins.prepare(*self._checks)

        return await _failure_of(prepare())

    def _uncheckable(self, request: Request) -> CheckFailed | None:
        """Return an error for a request that enforce mode would have refused."""
        if request.uncheckable:
            return CheckFailed(request.uncheckable)
        if self.policy.mode != "enforce" and request.characters > self.policy.limits.prompt_chars:
            return CheckFailed("the prompt is longer than limits.prompt_chars")
        return None

    @property
    def _helpers(self) -> list[Model]:
        return [self.paraphraser] if self._paraphrases and self.paraphraser else []

    @property
    def _checks(self) -> list[object]:
        return [*self.detectors, *(model for _, model in self._other_models)]

    @property
    def _asks_about_drafts(self) -> bool:
        declarations = self.policy.declarations.values()
        return any(
            d.probing or d.asks_aside or d.needs_trace or d.asks_drafting_model_to_judge
            for d in declarations
        )

    def _source(self, request: Request, given: Answer | None, deadline: float) -> AnswerSource:
        model = self.model
        if model is None and given:
            if self._other_models:
                model = NoModel()
            elif self.policy.measure == "as_needed" or not self._asks_about_drafts:
                return GivenAnswerSource(given)
        return self._upstream(request, model, given, deadline)

    def _upstream(
        self, request: Request, model: Model | None, given: Answer | None, deadline: float
    ) -> Upstream:
        if model is None:
            raise PolicyError(
                f'the policy "{self.policy.name}" names no model. Name one in its model block, '
                "or pass one: Guard(policy, model=...)."
            )
        params = {k: v for each in self._declarations for k, v in each.draft_params.items()}
        upstream = Upstream(
            request,
            model,
            self.paraphraser or model,
            self.policy.limits,
            deadline,
            given,
            self.policy.needs_trace,
            params,
        )
        upstream.meter.allowance = self.ledger.allowance()
        if self._judges_probes and deadline < math.inf:
            upstream.probes_end = deadline - _FOR_THE_JUDGE * self.policy.deadline_seconds
        return upstream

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
