"""The guard. Start reading at `Guard._answer_whole`, which shows every step of a request.

A request is drafted, split into parts, checked, decided, mended and recorded, and then released.
`_answer_by_sentence` and `_answer_monitored` take the same steps, but release text earlier.
"""

from __future__ import annotations

import asyncio
import copy
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, Unpack

from guardrail.audit import AuditLog
from guardrail.audit.entry import Start
from guardrail.audit.row import AuditRow
from guardrail.base.concurrency import in_thread, relayed, run_sync
from guardrail.base.errors import InputError
from guardrail.base.memory import with_memory
from guardrail.pipeline import telemetry
from guardrail.pipeline.backlog import Backlog, flush_on_sigterm, running_loop
from guardrail.pipeline.drafting import LiveDraft
from guardrail.pipeline.escalation import Escalations
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import GuardResult as GuardResult
from guardrail.pipeline.record import Revision, release
from guardrail.pipeline.sentences import SentenceReleaser
from guardrail.policy.calibration import Calibration
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.streams import AsyncStream, Stream
from guardrail.text.unfinished import starts_in_thought
from guardrail.text.words import well_formed
from guardrail.values.answer import Answer, Piece
from guardrail.values.decision import Decision
from guardrail.values.images import ImageInput
from guardrail.values.model import ModelLike, as_model
from guardrail.values.request import Context, Prompt, Request

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_Send: TypeAlias = Callable[[Piece], None]


class Keywords(TypedDict, total=False):
    """The keywords that may go with a question. `Guard.ask` explains them."""

    context: Context | None
    images: Sequence[ImageInput]
    params: Mapping[str, Any]
    reword: str
    user: str | None
    tags: Mapping[str, str] | None


class RunKeywords(TypedDict, total=False):
    """The keywords that an adapter may pass with a request. `Guard.run` explains them."""

    user: str | None
    tags: Mapping[str, str] | None
    decision_id: str | None
    on_decided: Callable[[Decision], None] | None


class Guard:
    """Checks a model's answers for hallucinations, and releases only what a policy allows.

    Make one guard and share it. It serves any number of threads and event loops, survives a fork,
    and its blocking calls work under gevent.

    With OpenTelemetry, each request is a span `guardrail.decision` with the attributes
    `guardrail.policy`, `.revision`, `.decision.id`, `.action`, `.rule`, `.released`, `.checked`,
    `.calls` and `.signal.NAME`. Its children have `gen_ai.request.model`, `gen_ai.usage.*` and
    `guardrail.cancelled`; a failure shows as `error.type` alone. The audit row has the trace id.

    Args:
        policy: A preset's name, a path, a mapping or a `Policy`.
        model: Takes the place of the policy's model: a `Model`, a LangChain chat model, or a
            blocking or async function from chat messages to text. A function is called several
            times at once, and keeps its own temperature. The model is also the judge, unless the
            checker names another.
        paraphraser: Takes the place of the policy's model for rewording questions.
        escalate_to: Takes the place of the model that a rule escalates to.
        audit: An `AuditLog` or a database URL, in place of `GUARDRAIL_AUDIT_URL` and the policy's.
        logger: A structlog logger, which gets one `guardrail.decision` event for each decision,
            without text. Otherwise decisions are not logged.

    Attributes:
        policy: The policy that is in force.
        audit: The audit log, which has the evidence for each decision.
        model: The model that answers, if there is one.
        has_policys_model: Whether that model comes from the policy, and not from the code.

    Raises:
        PolicyError: The policy is invalid, or cannot work with these models or its calibration.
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
        self._pipeline = Pipeline.of(self.policy, model, paraphraser)
        self.model, self.has_policys_model = self._pipeline.model, model is None
        self._escalations = Escalations(self._pipeline, escalate_to)
        self.audit = AuditLog.for_policy(self.policy, audit)
        self._logger = logger
        limits = self.policy.limits
        self._backlog = Backlog(limits.pending_checks, limits.concurrent_checks)
        self._thinkers: set[str] = set()  # models seen to start a draft with unmarked thinking
        if self.policy.mode == "monitor":
            flush_on_sigterm()

    def ask(self, question: Prompt, **keywords: Unpack[Keywords]) -> Decision:
        """Get a guarded answer.

        Args:
            question: Text, or OpenAI-style messages.
            **keywords: All are optional.

                - `context`: up to 1,000 passages, as texts or LangChain documents.
                - `images`: paths, bytes, Pillow images or `data:` URLs.
                - `params`: OpenAI-style settings, such as `max_tokens` or `tools`.
                - `reword`: the exact words that probes may change; by default, the sentence that
                  asks. A question that cannot be reworded, such as "2", is asked again as it is.
                - `user`, `tags`: stored with the decision. Rules can read `tags`.

        Returns:
            The decision. Its `text` is what may be shown, also if the check failed.

        Raises:
            InputError: The question, a passage or an image cannot be used, or the request is over
                `limits.prompt_chars`. No call was made.
            ModelError: The model gave no draft.
            PolicyError: There is no model, or a key or an extra is missing.
            AuditError: The decision could not be recorded, so nothing was released.
        """
        return run_sync(self.aask(question, **keywords))

    async def aask(self, question: Prompt, **keywords: Unpack[Keywords]) -> Decision:
        """The async form of `ask`, with the same arguments, result and errors."""
        request, labels = self._request(question, **keywords)
        return (await self.run(request, **labels)).decision

    def stream(self, question: Prompt, **keywords: Unpack[Keywords]) -> Stream:
        """Get the answer's text in pieces, each as early as the policy allows.

        Under `stream: sentences`, each sentence goes out once it has passed; after about twenty,
        they are checked in small groups. From the first doubt on, the rest waits for the whole
        draft. An answer to a request that holds no facts is probed and judged whole. If the rest is
        withheld, the decision's `text` is what went out plus the message, and `removed` covers the
        rest. If the process dies meanwhile, the audit row stays `unfinished`.

        Args:
            question: Text, or OpenAI-style messages.
            **keywords: Those of `ask`.

        Returns:
            An iterator and context manager of texts, which add up to its `decision.text`.

        Raises:
            GuardrailError: Any error of `ask`, here or while iterating.
        """
        request, labels = self._request(question, **keywords)
        return Stream(self.run_stream(request, **labels))

    def astream(self, question: Prompt, **keywords: Unpack[Keywords]) -> AsyncStream:
        """The form of `stream` for `async for`, with the same arguments and errors."""
        request, labels = self._request(question, **keywords)
        return AsyncStream(self.run_stream(request, **labels))

    def check(self, question: Prompt, answer: str, **keywords: Unpack[Keywords]) -> Decision:
        """Check an answer that you already have.

        Args:
            question: The text or messages that were answered.
            answer: The answer to check.
            **keywords: Those of `ask`.

        Returns:
            The decision on that answer.

        Raises:
            InputError: The question or the answer cannot be used.
            PolicyError: `grounding` needs a judge, and you chose no model. A preset's is not used.
            AuditError: The decision could not be recorded.
        """
        return run_sync(self.acheck(question, answer, **keywords))

    async def acheck(self, question: Prompt, answer: str, **keywords: Unpack[Keywords]) -> Decision:
        """The async form of `check`, with the same arguments, result and errors."""
        if not isinstance(answer, str):
            raise InputError(f"the answer must be text, not {type(answer).__name__}")
        request, labels = self._request(question, **keywords)
        return (await self.run(request, given=Answer(answer), **labels)).decision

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
        """Guard a ready-made `Request`. Adapters use this in place of `ask` and `check`.

        Args:
            request: What the model is asked.
            given: An answer to check in place of a fresh draft.
            user: Stored with the decision.
            tags: Stored with the decision. Rules can read them.
            decision_id: From `uuid4().hex`, if it must be known beforehand.
            on_decided: Is called once, in any thread, with the decision as it is logged. In
                monitor mode, that is after this returns.

        Returns:
            The `decision`, and the `answer` if one was released.

        Raises:
            GuardrailError: Any error of `ask`.
        """
        keywords = RunKeywords(user=user, tags=tags, decision_id=decision_id, on_decided=on_decided)
        return await self._answer(request, given, keywords, None)

    def run_stream(
        self, request: Request, **keywords: Unpack[RunKeywords]
    ) -> AsyncGenerator[Piece | GuardResult, None]:
        """The streaming form of `run`, with the same keywords and errors.

        Yields:
            The pieces that may go out early, and then the result, whose text starts with theirs.
        """
        return relayed(partial(self._answer, request, None, keywords))

    async def prepare(self) -> None:
        """Load weights and find keys now, and not on the first request.

        Raises:
            PolicyError: A key or an extra is missing.
        """
        await self._pipeline.prepare()
        await self._escalations.prepare()

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until a monitor's pending checks are in the audit log.

        The process also waits for them when it ends or gets SIGTERM; a second SIGTERM ends it at
        once. Checks beyond `limits.pending_checks` are recorded as `dropped`, with a warning a
        minute to the logger `guardrail`.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Returns:
            Whether all were done in time.
        """
        return self._backlog.flush(timeout, blocked=running_loop())

    async def aflush(self, timeout: float | None = None) -> bool:  # noqa: ASYNC109
        """The async form of `flush`, with the same argument and result."""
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
    def revision(self) -> Revision:
        """The policy and calibration that are in force, as the audit log stores them."""
        return self._pipeline.revision

    @property
    def calibration(self) -> Calibration | None:
        """The calibration that is in force."""
        return self._pipeline.calibration

    def using(self, model: ModelLike) -> Guard:
        """Put this guard's policy and audit log around another model.

        Args:
            model: Anything that the constructor takes as `model`.

        Returns:
            A new guard. This one stays as it is.

        Raises:
            PolicyError: The policy or its calibration does not fit the model.
        """
        guard = copy.copy(self)
        guard._pipeline = self._pipeline.using(as_model(model))
        guard.model, guard.has_policys_model = guard._pipeline.model, False
        return guard

    def continue_from(self, earlier: Guard) -> None:
        """Count this guard's budget on from another's, as when a policy is reloaded.

        Args:
            earlier: The guard that this one replaces.
        """
        self._escalations.continue_from(earlier._escalations)
        self._pipeline.ledger.continue_from(earlier._pipeline.ledger)

    async def _answer(
        self, request: Request, given: Answer | None, keywords: RunKeywords, send: _Send | None
    ) -> GuardResult:
        """Choose when text is released. Every entry point ends up here."""
        if self.policy.mode == "monitor" and not given:
            return await self._answer_monitored(request, keywords, send)
        if send and self.streams:
            return await self._answer_by_sentence(request, keywords, send)
        return await self._answer_whole(request, keywords, given)

    @with_memory(32)
    async def _answer_whole(
        self, request: Request, keywords: RunKeywords, given: Answer | None
    ) -> GuardResult:
        """Take a request through every step. No text leaves before the last one."""
        async with self._audit_row(request, given, **keywords) as row:
            async with self._pipeline.running(request, given=given, tags=row.start.tags) as run:
                row.if_cancelled = run.finish
                await run.get_draft()  # 1. Draft: ask the model, or take the given answer.
                await run.split_into_parts()  # 2. Split it into sentences and list items.
                await run.check_and_decide()  # 3. Check them, until 4. a rule decides.
                await run.mend()  # 5. Rewrite what is doubted, or retry a call; check again.
            record = await self._escalations.follow(run.finish())  # A stronger model redoes 1 to 5.
            record = await row.commit(record)  # 6. Record it in the audit log.
        return release(record)  # 7. Release what the decision allows.

    @with_memory(4)  # the sources' index, and the latest prefixes of the draft
    async def _answer_by_sentence(
        self, request: Request, keywords: RunKeywords, send: _Send
    ) -> GuardResult:
        """Like `_answer_whole`, but check each prefix of the draft and release what passes."""
        async with self._audit_row(request, None, **keywords) as row:
            draft = LiveDraft(self._pipeline, request, row.start.tags)
            thinks = draft.model in self._thinkers
            sentences = SentenceReleaser(draft, self.policy, opens_thinking=thinks)
            row.if_cancelled = lambda: sentences.outcome(draft.unchecked("cancelled"))
            async with aclosing(row.begin_beside(draft.pieces())) as pieces:
                async for _ in pieces:  # 1. Draft, piece by piece.
                    if text := await sentences.advance():  # 2 to 4, on the draft so far.
                        send(Piece(text))  # 7, early.
                    if sentences.ended:
                        break
            record = sentences.ended or await draft.check_whole()  # 2 to 5, on all of it.
            if starts_in_thought(draft.text):
                self._thinkers.add(draft.model)
            record = await row.commit(sentences.outcome(record))  # 6. Record.
        return release(record)  # 7. Release the rest.

    async def _answer_monitored(
        self, request: Request, keywords: RunKeywords, send: _Send | None
    ) -> GuardResult:
        """Vary `_answer_whole`: release the draft as it comes, and check it afterwards."""
        async with self._audit_row(request, None, **keywords) as row:
            draft = LiveDraft(self._pipeline, request, row.start.tags)
            row.if_cancelled = lambda: draft.unchecked("cancelled")
            async with aclosing(row.begin_beside(draft.pieces(streamed=bool(send)))) as pieces:
                async for piece in pieces:  # 1. Draft, piece by piece.
                    if send:
                        send(piece)  # 7, early.
            if draft.error:
                record = await row.commit(await draft.check_whole())
            elif secrets.SystemRandom().random() >= self.policy.sample:
                record = await row.commit(draft.unchecked("not_sampled"))
            else:
                record = await row.check_later(draft)  # 2 to 6, in the backlog.
        return release(record)

    @asynccontextmanager
    async def _audit_row(
        self,
        request: Request,
        given: Answer | None,
        /,
        *,
        user: str | None = None,
        tags: Mapping[str, str] | None = None,
        decision_id: str | None = None,
        on_decided: Callable[[Decision], None] | None = None,
    ) -> AsyncIterator[AuditRow]:
        """Validate and trace a request, and make sure it is recorded even if it is cancelled."""
        await self._admit(request, given)
        with telemetry.span("decision", {"guardrail.policy": self.policy.name}) as span:
            start = self._start(request, user, tags, decision_id)
            await self.audit.ready()
            row = AuditRow(start, self.audit, self._backlog, partial(self._report, on_decided))
            try:
                yield row
            except asyncio.CancelledError:
                await row.commit_cancelled()
                raise
            if row.decision:
                span.update(telemetry.attributes(row.decision))

    def _request(self, question: Prompt, /, **keywords: Any) -> tuple[Request, RunKeywords]:
        """Split the keywords of `ask` into the request, and the labels for its decision."""
        labels = RunKeywords(user=keywords.pop("user", None), tags=keywords.pop("tags", None))
        size, length = self.policy.limits.image_bytes, self.policy.longest_prompt
        return Request.of(question, max_image_bytes=size, max_chars=length, **keywords), labels

    async def _admit(self, request: Request, given: Answer | None) -> None:
        """Validate the input. Outside enforce mode, a long prompt only fails its check."""
        limits, watches = self.policy.limits, self.policy.mode != "enforce"
        if given and len(given.text) > limits.prompt_chars:
            raise InputError("the answer is longer than limits.prompt_chars")
        longest = limits.prompt_chars if given else self.policy.longest_prompt
        check = partial(request.check, longest, limits.image_bytes, may_be_blank=watches)
        if request.images:  # decoding them would hold up the loop
            await in_thread(check)
        else:
            check()

    def _start(self, request: Request, user: object, tags: object, id: str | None) -> Start:
        if not isinstance(tags, Mapping | None):
            raise InputError('tags must be a mapping, such as {"app": "helpdesk"}')
        start = Start(
            revision=self._pipeline.revision,
            request=request,
            model=self._pipeline.model.name if self._pipeline.model else "given",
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
