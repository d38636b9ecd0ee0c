"""Run the steps of one request through the pipeline, and build its record."""

from __future__ import annotations

import json
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from guardrail.base.errors import CheckFailed, GuardrailError, ModelError
from guardrail.inquiry import JUDGING, AnswerSource, Inquiry, Meter, Probe
from guardrail.pipeline.citations import citations
from guardrail.pipeline.detector_runner import DetectorRunner
from guardrail.pipeline.record import Attempt, Record, Revision
from guardrail.policy import Policy
from guardrail.policy.decide import RuleOutcome
from guardrail.policy.settings import cost_of
from guardrail.policy.trimming import after_second_check, urgent_advice
from guardrail.policy.validity import Settings
from guardrail.text.declining import declines
from guardrail.text.reasoning import without_reasoning
from guardrail.values.answer import Answer, Usage, is_structured
from guardrail.values.decision import Citation, Cost, Decision, Timings, Unchecked
from guardrail.values.model import Model
from guardrail.values.request import Request
from guardrail.values.scores import PartScore
from guardrail.values.tools import for_probe, hosted_tools

_SENT_BACK = (
    "None of this turn's calls was run, and the user has not seen them. A check doubted these "
    "arguments: {doubts}\nMake the calls again with the values that the conversation and the tool "
    "results give. If those do not give a value, look it up or ask the user."
)
_LEFT_OUT = {
    "not_sampled": "The request was not drawn for the sample.",
    "dropped": "The check was dropped, as too many were waiting.",
    "pending": "The answer is checked after it is served.",
    "cancelled": "The caller left before the decision.",
}


@dataclass
class RequestState:
    """What all the runs of one request share. A stream has a run for each prefix of its draft."""

    meter: Meter
    is_live: bool = False
    """Whether the draft is written apart from the runs, by a `LiveDraft`."""
    probes: tuple[Probe, ...] = ()
    """The extra calls of the runs that have ended."""
    memory: dict[object, Any] = field(default_factory=dict)
    started_at: float = field(default_factory=time.perf_counter)
    drafted_at: float | None = None

    def timings(self) -> Timings:
        now = time.perf_counter()
        draft_ms = round(1000 * ((self.drafted_at or now) - self.started_at), 1)
        total_ms = round(1000 * (now - self.started_at), 1)
        return Timings(draft_ms=draft_ms, check_ms=round(total_ms - draft_ms, 1), total_ms=total_ms)


@dataclass
class Run:
    """A request in progress. Whatever came before a failure is still recorded."""

    policy: Policy
    revision: Revision
    model: Model | None
    request: Request
    source: AnswerSource
    state: RequestState
    detectors: DetectorRunner
    is_prefix: bool
    """Whether the draft is only the start of a streamed one."""
    is_given: bool = False
    """Whether the draft was written before this run began."""
    ask_again: Callable[[Request], Awaitable[Answer]] | None = None
    """Gets another draft, if this request may have one."""
    unready: GuardrailError | None = None
    """Why no check can be made, such as a missing key. In shadow mode there is still a draft."""
    outcome: RuleOutcome | None = None
    """What the policy chose. The request's tags may settle that before there is a draft."""
    draft: Answer | None = None
    unchecked: Unchecked | None = None
    error: GuardrailError | None = None
    failure: str | None = None
    settings: Settings | None = None
    notes: list[str] = field(default_factory=list)
    """Notes on this run alone. Notes on calls are in the meter, which a stream's runs share."""
    _doubted_call: Attempt | None = None
    _mended: Run | None = None
    """The run that checks the draft with its replacements."""

    async def get_draft(self) -> None:
        """Request the draft, and in parallel the probes that are sure to be needed."""
        if self.unready and self.policy.mode == "enforce":
            raise self.unready
        request = self.request
        waits = self.policy.wait_for_draft or request.params.get("tools") or request.fills_cache
        if not (self.is_given or self.outcome or self.unready or waits):
            self.detectors.start()
        self.draft = self.inquiry.draft = await self.source.draft()
        if not self.state.is_live:
            self.state.drafted_at = time.perf_counter()
        if self.unready:
            raise self.unready

    async def split_into_parts(self) -> None:
        """Split the draft into sentences, list items and the like, unless it needs no check."""
        if self.outcome:
            self.unchecked = "skipped"
        elif self._passes_unchecked and self.policy.on_tool_call == "pass":
            why = "The draft is a tool call, and on_tool_call is pass."
            self.outcome = RuleOutcome("allow", why)
        elif self._passes_unchecked:
            why = "The draft calls only tools that the policy does not check."
            self.outcome, self.unchecked = RuleOutcome("allow", why), "skipped"
        elif self.inquiry.draft.is_empty:
            raise CheckFailed("the draft is empty")
        else:
            await self.detectors.read_draft()

    async def check_and_decide(self) -> None:
        """Run the detectors that the rules need, and apply the first rule that matches."""
        self.outcome = self.outcome or await self.detectors.check_and_decide()

    async def mend(self) -> None:
        """Give a doubted draft one more try. Until that has passed, the first outcome stands."""
        if not self.is_prefix:
            await self._retry_call()
            await self._check_replacements()

    async def _retry_call(self) -> None:
        """Send a doubted tool call back to the model, and decide on the second reply instead."""
        assert self.outcome and self.draft
        if self.outcome.releases or not self.ask_again or self.inquiry.calls_start is None:
            return
        arguments = (p for p in self.detectors.parts if (p.start or 0) >= self.inquiry.calls_start)
        if not (doubted := [part for part in arguments if part.is_doubted and part.reason]):
            return
        reply = await self.ask_again(_sent_back(self.request, self.draft, doubted))
        advice = urgent_advice(self.inquiry.reading, self.detectors.parts, self.outcome.doubtful)
        if advice and not reply.text.strip():
            reply = reply.showing(advice)
        second = self._about(replace(reply, request=self.draft.request), is_mended=False)
        await second.split_into_parts()
        await second.check_and_decide()
        self._doubted_call = self._attempt
        self.draft, self.detectors = second.draft, second.detectors
        self.outcome, self.unchecked = second.outcome, second.unchecked

    async def _check_replacements(self) -> None:
        """Check the text that `revise` proposes as a fresh draft, and take it if it passes."""
        assert self.outcome and self.draft
        if not (proposal := self.outcome.proposal) or self.draft.tool_calls:
            return
        second = self._mended = self._about(self.draft.showing(proposal.text), is_mended=True)
        if not self.sent.fits_format(proposal.text):
            raise CheckFailed("the mended answer does not fit the response_format")
        await second.split_into_parts()
        await second.check_and_decide()
        assert second.outcome
        checks = self.detectors.parts, second.detectors.parts
        self.outcome = after_second_check(
            self.outcome, second.outcome, *checks, self.inquiry.reading
        )

    def _about(self, draft: Answer, *, is_mended: bool) -> Run:
        """Start on another answer to the same request, with the same meter and deadline."""
        detectors = self.detectors.about(draft, is_mended=is_mended)
        return replace(self, draft=draft, detectors=detectors, outcome=None)

    @property
    def inquiry(self) -> Inquiry:
        return self.detectors.inquiry

    @property
    def _attempt(self) -> Attempt:
        return Attempt(self.inquiry.draft, self.detectors.parts, self.detectors.signals)

    @property
    def sent(self) -> Request:
        """What the model was asked. Under a chain, that is the prompt which the chain built."""
        return (self.draft and self.draft.request) or self.request

    @property
    def _passes_unchecked(self) -> bool:
        """Whether the draft is a tool call that the policy lets through."""
        calls = self.draft.tool_calls if self.draft else ()
        if not self.request.would_act(calls):
            return False
        is_exempt = all(self.policy.skips_tool(call.name) for call in calls)
        return is_exempt or self.policy.on_tool_call == "pass"

    def leave_unchecked(self, why: Unchecked) -> None:
        """End without a check. A cancelled request counts as served only in monitor mode."""
        is_served = why != "cancelled" or (self.draft and self.policy.mode == "monitor")
        self.unchecked = why
        self.outcome = RuleOutcome("allow" if is_served else "abstain", _LEFT_OUT[why])

    def fail(self, error: Exception) -> None:
        """End with the policy's `on_error`, or with `abstain` if there is no draft.

        A failure while mending changes nothing, or `on_error: allow` would serve what was doubted.
        """
        failure = getattr(error, "detail", None)
        if isinstance(error, TimeoutError):
            late = "the check was not done" if self.draft else "the model did not answer"
            error = ModelError(f"{late} within {self.policy.deadline_seconds:g} s", status=504)
        elif not isinstance(error, GuardrailError):  # a plug-in's fault, which may quote the draft
            failure = f"{type(error).__name__}: {error}"
            error = CheckFailed(f"a detector raised {type(error).__name__}")
        cause = str(error).rstrip(".")
        if self.detectors.checked:
            self.notes.append(f"the draft could not be mended: {cause}")
            return
        self.error, self.failure = error, failure
        if self.draft is None:
            self.outcome = RuleOutcome("abstain", f"There is no draft: {cause}.")
        else:
            failed = RuleOutcome(self.policy.on_error, f"The check could not be made: {cause}.")
            self.outcome = self.detectors.salvaged(failed)

    def finish(self) -> Record:
        """Make the record, with the decision that the caller may see."""
        assert self.outcome
        outcome, detectors = self.outcome, self.detectors
        meter, probes = self.state.meter, self.state.probes
        policy, draft, trimmed = self.policy, self.draft, outcome.trimmed
        enforced = policy.mode == "enforce"
        own_words = self._own_words(outcome) if enforced and not outcome.releases else None
        message = (own_words or outcome.message) if enforced or not draft else None
        answer = self._released(outcome) if enforced else draft
        text = self._text(answer, message) if answer else message or ""
        truncated = draft is not None and draft.finish_reason == "length"
        cost = self._cost(meter)
        cut_off = ["the draft was cut off by the length limit"] * truncated
        decision = Decision(
            action=outcome.action,
            text=text,
            released=answer is not None,
            message=message,
            tool_calls=answer.tool_calls if answer else (),
            removed=trimmed.removed if trimmed else (),
            replaced=trimmed.replaced if trimmed else (),
            citations=self._citations(text) if answer and detectors.checked else (),
            retried=self._doubted_call is not None,
            rule=outcome.rule.name if outcome.rule else None,
            reason=outcome.reason,
            signals=detectors.signals,
            not_needed=detectors.not_needed,
            checked=detectors.checked,
            unchecked=self.unchecked,
            error=str(self.error) if self.error else None,
            truncated=truncated,
            notes=tuple(dict.fromkeys([*meter.notes, *self.notes, *cut_off])),
            calls=meter.calls,
            probes_used=sum(p.answer is not None and p.kind not in JUDGING for p in probes),
            usage=meter.usage,
            cost=cost,
            timings=self.state.timings(),
            model=self.model.name if self.model else "given" if self.is_given else "recorded",
            policy=policy.name,
            revision=self.revision.id,
            mode=policy.mode,
            awaits_review=enforced and outcome.to_human,
        )
        return Record(
            decision,
            self.revision,
            self.sent,
            draft,
            probes,
            answer=answer,
            replaced_message=outcome.message if own_words else None,
            edited=trimmed.text if trimmed else None,
            mended=self._mended._attempt if self._mended else None,
            doubted_call=self._doubted_call,
            parts=detectors.parts,
            tokens=tuple(token for m in detectors.measurements for token in m.tokens),
            failure=self.failure,
            wave=detectors.stopped_at,
            settings=self.settings,
            tags=detectors.tags,
            draft_error=None if draft else self.error,
        )

    def _cost(self, meter: Meter) -> Cost | None:
        """Return the cost, or None if any of it is unknown, as a partial sum would mislead."""
        prices = self.policy.prices
        is_unfinished = self.state.is_live and self.state.drafted_at is None
        if is_unfinished or not prices:
            return None
        if unpriced := [each.model for each in meter.charges if each.model not in prices]:
            self.notes.append(f"the cost is unknown, as prices has no entry for {unpriced[0]}")
            return None
        if self.draft and meter.calls and meter.usage == Usage():
            self.notes.append("the cost is unknown, as the model reports no tokens")
            return None
        return cost_of(meter.charges, prices)

    def _released(self, outcome: RuleOutcome) -> Answer | None:
        if self.draft is None or not outcome.releases:
            return None
        if outcome.trimmed:
            return self.draft.showing(outcome.trimmed.text)
        if self.policy.reasoning == "pass" and not self._passes_unchecked:
            return self.draft
        said = without_reasoning(self.draft.text)
        return self.draft.showing(
            "" if self._passes_unchecked and said != self.draft.text else said
        )

    @property
    def _served(self) -> Run:
        """The run that checked the text which is served."""
        outcome = self.outcome if self.policy.mode == "enforce" else None
        is_mended = outcome and not outcome.proposal and (outcome.releases or outcome.passes_on)
        return self._mended if self._mended and is_mended else self

    def _own_words(self, outcome: RuleOutcome) -> str | None:
        """Return a message with the words of a withheld draft: its refusal, or its urgent advice.

        An answer that a provider's filter cut off is no refusal.
        """
        draft, parts = self._served.draft, self.detectors.parts
        if draft is None:
            return None
        is_filtered = draft.refused and declines(draft.said) < 1
        if outcome.passes_on and not (draft.tool_calls or is_filtered):
            return draft.said.strip()
        advice = urgent_advice(self.inquiry.reading, parts, outcome.doubtful) if parts else ""
        return f"{advice}\n\n{outcome.message}" if advice else None

    def _citations(self, text: str) -> tuple[Citation, ...]:
        served = self._served
        trimmed = served.outcome.trimmed if served.outcome else None
        removed = trimmed.removed if trimmed and self.policy.mode == "enforce" else ()
        return citations(text, served.inquiry, served.detectors.parts, set(removed))

    def _text(self, answer: Answer, caveat: str | None) -> str:
        if self.policy.mode == "enforce" and self._passes_unchecked:
            return ""  # text beside an unchecked call was not checked either
        if caveat and not is_structured(self.request, self.draft):
            return f"{answer.text}\n\n{caveat}".strip()
        return answer.text


def _sent_back(request: Request, draft: Answer, doubted: Sequence[PartScore]) -> Request:
    """Continue the conversation with a result for each call, which says why none of them ran."""
    doubts = [{"argument": p.label, "value": p.text, "reason": p.reason} for p in doubted]
    content = _SENT_BACK.format(doubts=json.dumps(doubts, ensure_ascii=False))
    turn = draft.as_message()
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": content}
        for call in turn["tool_calls"]
    ]
    return replace(
        request,
        messages=(*request.messages, turn, *results),
        # The first draft may have run the provider's own tools, which must not run twice.
        params=for_probe(request.params) if hosted_tools(request.params) else request.params,
        withheld_turns=1 + len(results),
    )
