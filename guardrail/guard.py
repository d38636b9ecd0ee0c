"""The guard: draft, measure, decide, record, and only then release."""

from __future__ import annotations

import copy
import sys
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from guardrail.audit import AuditLog
from guardrail.audit.entry import Start
from guardrail.base.concurrency import in_thread, relayed, run_sync
from guardrail.base.errors import InputError
from guardrail.exchange import Exchange, Send
from guardrail.pipeline import backlog as shutdown
from guardrail.pipeline import telemetry
from guardrail.pipeline.backlog import Backlog, running_loop
from guardrail.pipeline.escalation import Escalations
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import GuardResult as GuardResult
from guardrail.pipeline.record import release
from guardrail.policy.calibration import Calibration
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.streams import AsyncStream, Stream
from guardrail.text.words import well_formed
from guardrail.values.answer import Answer, Piece
from guardrail.values.decision import Decision
from guardrail.values.images import ImageInput
from guardrail.values.model import ModelLike, as_model
from guardrail.values.request import Context, Prompt, Request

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


class RunKeywords(TypedDict, total=False):
    """What an adapter may say of a request."""

    user: str | None
    tags: Mapping[str, str] | None
    decision_id: str | None
    """From ``uuid4().hex``, if it must be known before the decision."""
    on_decided: Callable[[Decision], None] | None
    """Is called once, in any thread, with the decision as it is logged: under a monitor, later."""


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
        self._judge = Pipeline.of(self.policy, model, paraphraser)
        self._escalations = Escalations(self._judge, escalate_to)
        self.audit = AuditLog.for_policy(self.policy, audit)
        self._logger = logger
        limits = self.policy.limits
        self._backlog = Backlog(limits.pending_checks, limits.concurrent_checks)
        self._thinkers: set[str] = set()
        if self.policy.mode == "monitor":
            shutdown.also_on_sigterm()

    async def run(
        self,
        request: Request,
        *,
        given: Answer | None = None,
        user: str | None = None,
        tags: Mapping[str, str] | None = None,
        decision_id: str | None = None,
        on_decided: Callable[[Decision], None] | None = None,
    ) -> GuardResult:
        """Take a request through every step. ``RunKeywords`` explains the arguments."""
        return await self._run(request, given, None, user, tags, decision_id, on_decided)

    def run_stream(
        self, request: Request, **keywords: Unpack[RunKeywords]
    ) -> AsyncGenerator[Piece | GuardResult, None]:
        """The pieces that may go out early, and then the result, whose text starts with theirs."""
        return relayed(partial(self._run, request, None, **keywords))

    async def _run(
        self,
        request: Request,
        given: Answer | None,
        send: Send | None,
        user: str | None = None,
        tags: Mapping[str, str] | None = None,
        decision_id: str | None = None,
        on_decided: Callable[[Decision], None] | None = None,
    ) -> GuardResult:
        """All entry points end up here."""
        await self._admit(request, given)
        judge = self._judge
        with telemetry.span("decision", {"guardrail.policy": self.policy.name}) as span:
            start = self._start(request, user, tags, decision_id)
            await self.audit.ready()
            report = partial(self._report, on_decided)
            exchange = Exchange(start, judge, self.audit, self._backlog, report)
            if self.policy.mode == "monitor" and not given:
                record = await exchange.monitored(send)
            elif send and self.streams:
                record = await exchange.by_sentence(send, self._thinkers)
            else:
                record = await exchange.whole(self._escalations, given)
            span.update(telemetry.attributes(record.decision))
        return release(record)

    def ask(self, question: Prompt, **keywords: Unpack[Keywords]) -> Decision:
        """Get a guarded answer to text or to OpenAI-style messages."""
        return run_sync(self.aask(question, **keywords))

    async def aask(self, question: Prompt, **keywords: Unpack[Keywords]) -> Decision:
        return await self._decide(question, None, keywords)

    def stream(self, question: Prompt, **keywords: Unpack[Keywords]) -> Stream:
        """Get the answer's text in pieces, each as early as the policy allows."""
        return Stream(self._items(question, keywords))

    def astream(self, question: Prompt, **keywords: Unpack[Keywords]) -> AsyncStream:
        return AsyncStream(self._items(question, keywords))

    def check(self, question: Prompt, answer: str, **keywords: Unpack[Keywords]) -> Decision:
        """Judge an answer that you already have."""
        return run_sync(self.acheck(question, answer, **keywords))

    async def acheck(self, question: Prompt, answer: str, **keywords: Unpack[Keywords]) -> Decision:
        if not isinstance(answer, str):
            raise InputError(f"the answer must be text, not {type(answer).__name__}")
        return await self._decide(question, Answer(answer), keywords)

    async def prepare(self) -> None:
        """Load weights and find keys now, and not on the first request."""
        await self._judge.prepare()
        await self._escalations.prepare()

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until the checks that are pending are in the log. False if time ran out."""
        return self._backlog.flush(timeout, blocked=running_loop())

    async def aflush(self, timeout: float | None = None) -> bool:  # noqa: ASYNC109
        return await in_thread(self._backlog.flush, timeout)

    @property
    def pending(self) -> int:
        """How many checks a monitor has yet to make or record."""
        return len(self._backlog)

    @property
    def streams(self) -> bool:
        """Whether the policy lets any text out before the draft is whole."""
        mode = self.policy.mode
        return mode == "monitor" or (mode == "enforce" and self.policy.stream == "sentences")

    @property
    def calibration(self) -> Calibration | None:
        """The calibration that is in force."""
        return self._judge.calibration

    def using(self, model: ModelLike) -> Guard:
        """This guard, with its policy and audit log, around another model."""
        guard = copy.copy(self)
        guard._judge = self._judge.using(as_model(model))
        return guard

    async def _decide(self, question: Prompt, given: Answer | None, keywords: Keywords) -> Decision:
        request, labels = self._request(question, **keywords)
        return (await self.run(request, given=given, **labels)).decision

    def _items(
        self, question: Prompt, keywords: Keywords
    ) -> AsyncGenerator[Piece | GuardResult, None]:
        request, labels = self._request(question, **keywords)
        return self.run_stream(request, **labels)

    def _request(
        self,
        question: Prompt,
        /,
        *,
        context: Context | None = None,
        images: Sequence[ImageInput] = (),
        params: Mapping[str, Any] | None = None,
        reword: str | None = None,
        user: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> tuple[Request, RunKeywords]:
        request = Request.of(
            question,
            images=images,
            params=params,
            reword=reword,
            context=context,
            max_image_bytes=self.policy.limits.image_bytes,
        )
        return request, {"user": user, "tags": tags}

    async def _admit(self, request: Request, given: Answer | None) -> None:
        """A guard that only watches passes on any prompt, and fails the check of a long one."""
        limits, watches = self.policy.limits, self.policy.mode != "enforce"
        if given and len(given.text) > limits.prompt_chars:
            raise InputError("the answer is longer than limits.prompt_chars")
        longest = sys.maxsize if watches and not given else limits.prompt_chars
        check = partial(request.check, longest, limits.image_bytes, may_be_blank=watches)
        if request.images:  # decoding them would hold up the loop
            await in_thread(check)
        else:
            check()

    def _start(self, request: Request, user: object, tags: object, id: str | None) -> Start:
        if not isinstance(tags, Mapping | None):
            raise InputError('tags must be a mapping, such as {"app": "helpdesk"}')
        start = Start(
            revision=self._judge.revision,
            request=request,
            model=self._judge.model.name if self._judge.model else "given",
            user=None if user is None else well_formed(str(user)),
            tags={well_formed(str(k)): well_formed(str(v)) for k, v in (tags or {}).items()},
            trace_id=telemetry.trace_id(),
        )
        return replace(start, id=id) if id else start

    def _report(self, on_decided: Callable[[Decision], None] | None, decision: Decision) -> None:
        if self._logger:
            self._logger.info("guardrail.decision", **telemetry.event(decision))
        if on_decided:
            on_decided(decision)
