"""The guard: draft, measure, decide, record, and only then release."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from guardrail.audit import AuditLog
from guardrail.base.concurrency import in_thread, run_sync
from guardrail.base.errors import InputError, ModelError
from guardrail.judging import telemetry
from guardrail.judging.escalation import Escalations
from guardrail.judging.judge import Judge
from guardrail.judging.record import Record
from guardrail.policy.calibration import Calibration
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.text.unicode import well_formed
from guardrail.values.answer import Answer
from guardrail.values.context import Context
from guardrail.values.decision import Decision
from guardrail.values.images import ImageInput
from guardrail.values.model import ModelLike, as_model
from guardrail.values.request import Prompt, Request

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


class Keywords(TypedDict, total=False):
    """What may go with a question."""

    context: Context | None
    images: Sequence[ImageInput]
    params: Mapping[str, Any]
    reword: str
    user: str | None
    tags: Mapping[str, str] | None


@dataclass(frozen=True)
class Ruling:
    """A decision and, if it released one, the answer as it may be shown, without any caveat.

    An answer that was trimmed, or lost its thinking, has no native reply and no token scores.
    """

    decision: Decision
    answer: Answer | None


class Guard:
    """Guards a model with a policy. One guard serves any number of threads and event loops.

    ``model``, ``paraphraser`` and ``escalate_to`` take the place of the policy's model blocks,
    and ``audit`` of its database. ``logger`` is a structlog logger that gets an event per decision.
    """

    def __init__(
        self,
        policy: PolicyLike,
        *,
        model: ModelLike | None = None,
        paraphraser: ModelLike | None = None,
        escalate_to: ModelLike | None = None,
        audit: AuditLog | str | None = None,
        logger: FilteringBoundLogger | None = None,
    ) -> None:
        self.policy = Policy.load(policy)
        self._judge = Judge.of(self.policy, model, paraphraser)
        self._escalations = Escalations(self._judge, escalate_to)
        self.audit = AuditLog.for_policy(self.policy, audit)
        self._logger = logger

    async def run(
        self,
        request: Request,
        *,
        given: Answer | None = None,
        user: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Ruling:
        """Take a request through every step. All entry points end up here."""
        limits = self.policy.limits
        if given and len(given.text) > limits.prompt_chars:
            raise InputError("the answer is longer than limits.prompt_chars")
        if request.images:  # decoding them would hold up the loop
            await in_thread(request.check, limits.prompt_chars, limits.image_bytes)
        else:
            request.check(limits.prompt_chars, limits.image_bytes)
        labels = _labels(user, tags)
        with telemetry.span("decision", {"guardrail.policy": self.policy.name}) as span:
            record = await self._judge.judge(request, given=given)
            record = await self._escalations.follow(record)
            record = replace(record, trace_id=telemetry.trace_id(), **labels)
            await self.audit.commit(record)
            span.update(telemetry.attributes(record.decision))
        if self._logger:
            self._logger.info("guardrail.decision", **telemetry.event(record.decision))
        return _release(record)

    def ask(self, question: Prompt, **keywords: Unpack[Keywords]) -> Decision:
        """Get a guarded answer to text or to OpenAI-style messages."""
        return run_sync(self.aask(question, **keywords))

    async def aask(self, question: Prompt, **keywords: Unpack[Keywords]) -> Decision:
        return await self._decide(question, None, **keywords)

    def check(self, question: Prompt, answer: str, **keywords: Unpack[Keywords]) -> Decision:
        """Judge an answer that you already have."""
        return run_sync(self.acheck(question, answer, **keywords))

    async def acheck(self, question: Prompt, answer: str, **keywords: Unpack[Keywords]) -> Decision:
        if not isinstance(answer, str):
            raise InputError(f"the answer must be text, not {type(answer).__name__}")
        return await self._decide(question, Answer(answer), **keywords)

    async def prepare(self) -> None:
        """Load weights and find keys now, and not on the first request."""
        await self._judge.prepare()
        await self._escalations.prepare()

    @property
    def calibration(self) -> Calibration | None:
        """The calibration that is in force."""
        return self._judge.calibration

    def using(self, model: ModelLike) -> Guard:
        """This guard, with its policy and audit log, around another model."""
        guard = copy.copy(self)
        guard._judge = self._judge.using(as_model(model))
        return guard

    async def _decide(
        self,
        question: Prompt,
        given: Answer | None,
        /,
        *,
        context: Context | None = None,
        images: Sequence[ImageInput] = (),
        params: Mapping[str, Any] | None = None,
        reword: str | None = None,
        user: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Decision:
        request = Request.of(
            question,
            images=images,
            params=params,
            reword=reword,
            context=context,
            max_image_bytes=self.policy.limits.image_bytes,
        )
        return (await self.run(request, given=given, user=user, tags=tags)).decision


def _release(record: Record) -> Ruling:
    decision, error = record.decision, record.draft_error
    if isinstance(error, ModelError):
        # A fresh error: the first one's detail, context and frames may hold a model's text.
        raise ModelError(
            f"{error} (see `guardrail audit show {decision.id}`)",
            status=error.status,
            retry_after=error.retry_after,
            decision_id=decision.id,
            code=error.code,
            param=error.param,
        )
    if error:
        raise error
    return Ruling(decision, (record.escalation or record).answer)


def _labels(user: object, tags: object) -> dict[str, Any]:
    if not isinstance(tags, Mapping | None):
        raise InputError('tags must be a mapping, such as {"app": "helpdesk"}')
    return {
        "user": None if user is None else well_formed(str(user)),
        "tags": {well_formed(str(k)): well_formed(str(v)) for k, v in (tags or {}).items()},
    }
