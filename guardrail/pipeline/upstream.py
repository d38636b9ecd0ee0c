"""Live calls to models: counted, retried, and held to one limit on concurrency.

`Upstream` makes the calls of one request. `Health` is what all requests know of one model: the
pauses that it asked for, its calls that hang, and the settings that it refuses.
"""

import asyncio
import random
import secrets
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import aclosing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import tenacity

from guardrail.base.concurrency import call, threads_started
from guardrail.base.errors import CheckFailed, InputError, ModelError, PolicyError
from guardrail.base.plugins import Plugin
from guardrail.detectors import paraphrase
from guardrail.detectors.reframe import reframe
from guardrail.inquiry import JUDGING, PARAPHRASE, RESAMPLE, Meter, Probing
from guardrail.pipeline import telemetry
from guardrail.policy.settings import Limits
from guardrail.text.question import distinct, is_whole_question
from guardrail.text.words import well_formed
from guardrail.values.answer import Answer, Piece
from guardrail.values.model import Model, Streaming, WhiteBox, judge_of
from guardrail.values.request import Request

MOST_HUNG = 64
_LONGEST_PAUSE = 3600  # seconds, so that one wrong header does not end the service
_backoff = tenacity.wait_exponential(multiplier=0.25, max=4) + tenacity.wait_random(0, 0.25)
_REGION = "inference_geo"
"""Anthropic's setting for where text may be processed. It binds the guard's own calls too."""


@dataclass
class Upstream:
    """The `AnswerSource` that asks real models."""

    request: Request
    model: Model
    paraphraser: Model
    limits: Limits
    deadline: float
    given: Answer | None = None
    """An answer that the caller already has, to be checked in place of a draft."""
    needs_trace: bool = False
    draft_params: dict[str, Any] = field(default_factory=dict)
    """Settings that detectors need on the draft alone, such as logprobs."""
    probes_end: float | None = None
    """The time at which probes are cancelled, if the judge needs time after them."""
    on_piece: Callable[[Piece], None] | None = None
    """Gets the draft's pieces as they arrive, if the model can stream."""
    meter: Meter = field(default_factory=Meter)

    def __post_init__(self) -> None:
        self._slots = asyncio.Semaphore(self.limits.concurrency)

    async def draft(self) -> Answer:
        model, given = self.model, self.given
        if given is None:
            params = _with_needs(self.request.params, self.draft_params)
            return await self._ask("draft", model, replace(self.request, params=params))
        if self.needs_trace and given.trace is None and isinstance(model, WhiteBox):
            with telemetry.span("read", {"gen_ai.request.model": model.name}):
                return await self._once(model, self.request, lambda r: model.read(r, given.text))
        return given

    async def rewordings(self, perturber: Plugin, count: int) -> list[str]:
        question = self.request.question
        if perturber.name == RESAMPLE:
            return [question] * count
        if not question.strip():
            self.meter.notes.append("there is no question to reword, so the probes repeat it all")
            return [question] * count
        if perturber.name == PARAPHRASE:
            candidates = await self._paraphrases(question, count)
        elif perturber.target is reframe:
            candidates = await self._reframed(question, count)
        else:
            candidates = await call(perturber.target, question, count)
        wordings = [] if isinstance(candidates, str) else distinct(question, candidates)
        is_built_in = perturber.name == PARAPHRASE or perturber.target is reframe
        if not wordings and not is_built_in and is_whole_question(question):
            raise CheckFailed(
                f"{perturber.name} gave no list of wordings that differ from the question"
            )
        if not wordings:
            self.meter.notes.append("no rewording was safe, so the probes repeat the message")
        return list(islice(cycle(wordings or [question]), count))

    async def probe(self, probing: Probing, question: str) -> Answer:
        # Its own seed keeps a probe a separate observation, even behind a cache.
        request = self.request.as_probe(
            question, temperature=probing.temperature, seed=secrets.randbits(31)
        )
        async with asyncio.timeout_at(self.probes_end):
            return await self._ask("probe", self.model, request)

    async def aside(self, kind: str, request: Request, model: Model | None = None) -> Answer:
        model = model or (kind in JUDGING and judge_of(self.model)) or self.model
        refused = health_of(model).refused
        if not request.optional <= refused:
            try:
                return await self._ask(kind, model, request)
            except (ModelError, InputError) as error:
                if not _may_refuse_a_setting(error):
                    raise
        params = {key: v for key, v in request.params.items() if key not in request.optional}
        answer = await self._ask(kind, model, replace(request, params=params))
        refused |= request.optional  # only now is it known that nothing else was wrong
        return answer

    async def _paraphrases(self, question: str, count: int) -> list[str]:
        """Return the paraphraser's usable wordings, and fill any shortfall with `reframe`."""
        if not paraphrase.is_worth_asking(question):
            return []
        now = asyncio.get_running_loop().time()
        try:
            # Half of the time is kept for the probes themselves.
            async with asyncio.timeout_at((now + self.deadline) / 2):
                asking = paraphrase.request(question, count, paraphrase.earlier_turns(self.request))
                reply = await self._ask(PARAPHRASE, self.paraphraser, asking)
                found = paraphrase.read(question, reply)
                if len(found) < count and paraphrase.was_thinking(question, reply):
                    asking = paraphrase.with_room_to_think(asking)
                    reply = await self._ask(PARAPHRASE, self.paraphraser, asking)
                    found = paraphrase.read(question, reply)
            cause = f"the paraphraser gave {len(found)} usable wordings of {count}"
        except (ModelError, InputError, TimeoutError) as error:
            found, cause = [], f"the paraphraser failed ({str(error) or 'out of time'})"
        if len(found) >= count:
            return found
        rest = await self._reframed(question, count)
        self.meter.notes.append(f"{cause}; reframe made the rest" if rest else cause)
        return [*found, *rest]

    async def _reframed(self, question: str, count: int) -> list[str]:
        follows = any(message["role"] == "assistant" for message in self.request.messages)
        rule = partial(reframe, question, count, follows=follows)
        return rule() if len(question) < 1000 else await call(rule)  # a thread only if long

    async def _ask(self, kind: str, model: Model, request: Request) -> Answer:
        if model is self.model and (region := self.request.params.get(_REGION)):
            request = replace(request, params={**request.params, _REGION: region})
        is_draft = request.purpose == "draft"
        generate = self._streamed if is_draft and model is self.model else model.generate

        async def attempt() -> Answer:
            async with nullcontext() if is_draft else self._slots:
                return await self._once(model, request, generate)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, ModelError) and e.retryable),
            wait=_wait,
            stop=tenacity.stop_after_attempt(1 + self.limits.retries)
            | tenacity.stop_before_delay(_time_left(self.deadline)),
            reraise=True,
        )
        with telemetry.span(kind, {"gen_ai.request.model": model.name}) as span:
            answer: Answer = await retrying(attempt)
            span.update(telemetry.usage(answer))
        return answer

    async def _streamed(self, request: Request) -> Answer:
        """Get the draft as a stream if the model has one, and pass on its pieces."""
        model, has_begun = self.model, False
        if not (self.on_piece and isinstance(model, Streaming)):
            return await model.generate(request)
        try:
            async with aclosing(model.stream(request)) as items:
                async for item in items:
                    if isinstance(item, Answer):
                        return item
                    has_begun = True
                    self.on_piece(replace(item, text=well_formed(item.text)))
        except ModelError as error:
            error.retryable &= not has_begun  # a retry would not continue the same text
            raise
        raise ModelError(f"the stream of {self.model.name} ended with no whole answer")

    async def _once(
        self, model: Model, request: Request, ask: Callable[[Request], Awaitable[Answer]]
    ) -> Answer:
        health = health_of(model)
        await health.admit(model.name, self.deadline)
        self.meter.admit(request)
        try:
            with health.watching(self.deadline):
                answer = await ask(request)
        except ModelError as error:
            self.meter.calls += error.calls - 1
            raise
        except (InputError, PolicyError):
            raise
        except Exception as error:
            # A foreign message, such as an output parser's, may quote the model.
            kind = type(error).__name__
            raise ModelError(f"{model.name} raised {kind}", detail=f"{kind}: {error}") from None
        self.meter.count(model.name, request, answer)
        return answer


class Health:
    """The state of one model, shared by all threads and loops. Deadlines use the loop's clock."""

    def __init__(self) -> None:
        self.refused: set[str] = set()
        """The optional parameters, such as `response_format`, that the model has rejected."""
        self._resumes_at = 0.0
        self._status = 429
        self._abandoned: dict[Future[Any], float] = {}
        """The threads of cancelled calls, each with the time from which it counts as hung."""

    async def admit(self, name: str, deadline: float) -> None:
        """Wait out a pause, if that leaves half of the time for the call. Else fail at once."""
        while (pause := self._resumes_at - time.monotonic()) > 0:
            if 2 * pause > _time_left(deadline):
                message = f"{name} asked for a pause (status {self._status}), so it was not called"
                raise ModelError(message, status=self._status, retry_after=pause)
            await asyncio.sleep(pause * random.uniform(1, 1.1))  # so that not all return at once
        if len(self._abandoned) >= MOST_HUNG and (hung := self._hung()) >= MOST_HUNG:
            raise ModelError(
                f"{name} was not called, as {hung} blocking calls to it hang past their deadline. "
                "Give its client a timeout.",
                status=503,
            )

    @contextmanager
    def watching(self, deadline: float) -> Iterator[None]:
        """Record a `Retry-After` pause, or any threads left running, when the call ends."""
        with threads_started() as threads:
            try:
                yield
            except ModelError as error:
                self._pause(error)
                raise
            except asyncio.CancelledError:
                for thread in threads:  # nothing can stop them
                    self._abandoned[thread] = time.monotonic() + _time_left(deadline)
                    thread.add_done_callback(self._abandoned.pop)
                raise

    def _pause(self, error: ModelError) -> None:
        # Any other failure may be one request's own, which must not hold up the others.
        if error.retry_after and (error.status == 429 or error.status == 503):
            until = time.monotonic() + min(error.retry_after, _LONGEST_PAUSE)
            if until > self._resumes_at:
                self._resumes_at, self._status = until, error.status

    def _hung(self) -> int:
        now = time.monotonic()
        return sum(since <= now for since in self._abandoned.copy().values())


_by_service: dict[int, Health] = {}  # by identity, as many models cannot be hashed


def health_of(model: Model) -> Health:
    """Return the health that the model shares with all others that have the same `service`."""
    service = getattr(model, "service", model)
    if id(service) not in _by_service:
        try:
            weakref.finalize(service, _by_service.pop, id(service), None)
        except TypeError:  # it has slots, and its id could pass to another object unseen
            return Health()
    return _by_service.setdefault(id(service), Health())


def _time_left(deadline: float) -> float:
    return deadline - asyncio.get_running_loop().time()


def _may_refuse_a_setting(error: ModelError | InputError) -> bool:
    """Whether the error may mean a rejected parameter. Servers and clients word that variously."""
    if isinstance(error, InputError):
        return True
    is_about_the_request = error.status in (None, 400, 422, 501) and not error.retryable
    return is_about_the_request and error.code != "context_length_exceeded"


def _with_needs(asked: Mapping[str, Any], needed: Mapping[str, Any]) -> dict[str, Any]:
    """Add the parameters that detectors need. A caller's value stays, unless it is too low."""
    params = dict(asked)
    for key, need in needed.items():
        given = params.get(key)
        if given is None or (isinstance(given, int) and isinstance(need, int) and given < need):
            params[key] = need
    return params


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked_for = error.retry_after if isinstance(error, ModelError) else None
    return _backoff(state) if asked_for is None else asked_for
