"""Run the steps of one request through the pipeline, and build its record."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from guardrail.base.errors import CheckFailed, GuardrailError, ModelError
from guardrail.inquiry import JUDGING, AnswerSource, Inquiry, Meter, Probe
from guardrail.pipeline.detector_runner import DetectorRunner
from guardrail.pipeline.record import Record, Revision
from guardrail.policy import Policy
from guardrail.policy.decide import RuleOutcome, Tags
from guardrail.policy.settings import cost_of
from guardrail.policy.validity import Settings
from guardrail.text.declining import declines
from guardrail.text.reasoning import without_reasoning
from guardrail.values.answer import Answer, Usage, is_structured
from guardrail.values.decision import Cost, Decision, Timings, Unchecked
from guardrail.values.model import Model
from guardrail.values.request import Request

_LEFT_OUT = {
    "not_sampled": "The request was not drawn for the sample.",
    "dropped": "The check was dropped, as too many were waiting.",
    "pending": "The answer is checked after it is served.",
    "cancelled": "The caller left before the decision.",
}


@dataclass
class Run:
    """A request in progress. Whatever came before a failure is still recorded."""

    policy: Policy
    revision: Revision
    model: Model | None
    request: Request
    tags: Tags
    source: AnswerSource
    inquiry: Inquiry
    detectors: DetectorRunner
    is_given: bool = False
    """Whether the draft was written before this run began."""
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
    record: Record = field(init=False, repr=False)
    """The run's record, which `finish` sets."""
    _started_at: float = field(default_factory=time.perf_counter)
    _drafted_at: float | None = None

    async def get_draft(self) -> None:
        """Request the draft, and in parallel the probes that are sure to be needed."""
        if self.unready and self.policy.mode == "enforce":
            raise self.unready
        waits = self.policy.wait_for_draft or self.request.params.get("tools")
        if not (self.is_given or self.outcome or self.unready or waits):
            self.detectors.start()
        self.draft = self.inquiry.draft = await self.source.draft()
        self._drafted_at = time.perf_counter()
        if self.unready:
            raise self.unready

    async def split_into_parts(self) -> None:
        """Split the draft into sentences, list items and the like, unless it needs no check."""
        if self.outcome:
            self.unchecked = "skipped"
        elif self._passes_unchecked:
            self.outcome = RuleOutcome(
                "allow", "The draft is a tool call, and on_tool_call is pass."
            )
        elif self.inquiry.draft.is_empty:
            raise CheckFailed("the draft is empty")
        else:
            await self.detectors.read_draft()

    async def check_and_decide(self) -> None:
        """Run the detectors that the rules need, and apply the first rule that matches."""
        self.outcome = self.outcome or await self.detectors.check_and_decide()

    @property
    def sent(self) -> Request:
        """What the model was asked. Under a chain, that is the prompt which the chain built."""
        return (self.draft and self.draft.request) or self.request

    @property
    def _passes_unchecked(self) -> bool:
        """Whether the draft is a tool call that the policy lets through."""
        calls = self.draft.tool_calls if self.draft else ()
        is_answer = any(self.request.is_answer_tool(call.name) for call in calls)
        return bool(calls) and not is_answer and self.policy.on_tool_call == "pass"

    def leave_unchecked(self, why: Unchecked) -> None:
        """End without a check. A cancelled request counts as served only in monitor mode."""
        is_served = why != "cancelled" or (self.draft and self.policy.mode == "monitor")
        self.unchecked = why
        self.outcome = RuleOutcome("allow" if is_served else "abstain", _LEFT_OUT[why])

    def fail(self, error: Exception) -> None:
        """End with the policy's `on_error`, or with `abstain` if there is no draft."""
        if isinstance(error, GuardrailError):
            self.error, self.failure = error, getattr(error, "detail", None)
        elif isinstance(error, TimeoutError):
            late = "the check was not done" if self.draft else "the model did not answer"
            self.error = ModelError(f"{late} within {self.policy.deadline_seconds:g} s", status=504)
        else:  # a plug-in's fault, whose message may quote the draft
            self.error = CheckFailed(f"a detector raised {type(error).__name__}")
            self.failure = f"{type(error).__name__}: {error}"
        cause = str(self.error).rstrip(".")
        if self.draft is None:
            self.outcome = RuleOutcome("abstain", f"There is no draft: {cause}.")
        else:
            failed = RuleOutcome(self.policy.on_error, f"The check could not be made: {cause}.")
            self.outcome = self.detectors.salvaged(failed)

    def finish(self, probes: tuple[Probe, ...]) -> Record:
        """Make the record, with the decision that the caller may see."""
        assert self.outcome
        outcome, meter, detectors = self.outcome, self.source.meter, self.detectors
        policy, draft = self.policy, self.draft
        enforced = policy.mode == "enforce"
        refusal = self._own_refusal() if enforced and outcome.passes_on else None
        message = (refusal or outcome.message) if enforced or not draft else None
        answer = self._released(outcome) if enforced else draft
        truncated = draft is not None and draft.finish_reason == "length"
        cost = self._cost(meter)
        cut_off = ["the draft was cut off by the length limit"] * truncated
        decision = Decision(
            action=outcome.action,
            text=self._text(answer, message) if answer else message or "",
            released=answer is not None,
            message=message,
            tool_calls=answer.tool_calls if answer else (),
            removed=outcome.trimmed.removed if outcome.trimmed else (),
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
            timings=self._timings(),
            model=self.model.name if self.model else "given" if self.is_given else "recorded",
            policy=policy.name,
            revision=self.revision.id,
            mode=policy.mode,
            awaits_review=enforced and outcome.to_human,
        )
        self.record = Record(
            decision,
            self.revision,
            self.sent,
            draft,
            probes,
            answer=answer,
            replaced_message=outcome.message if refusal else None,
            parts=detectors.parts,
            tokens=tuple(token for m in detectors.measurements for token in m.tokens),
            failure=self.failure,
            wave=detectors.stopped_at,
            settings=self.settings,
            tags=self.tags,
            draft_error=None if draft else self.error,
        )
        return self.record

    def _cost(self, meter: Meter) -> Cost | None:
        """Return the cost, or None if any of it is unknown, as a partial sum would mislead."""
        prices = self.policy.prices
        if not prices:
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

    def _own_refusal(self) -> str | None:
        """Return the draft's own refusal, but not an answer that a provider's filter cut off."""
        draft = self.draft
        if draft is None or draft.tool_calls or (draft.refused and declines(draft.said) < 1):
            return None
        return draft.said.strip()

    def _text(self, answer: Answer, caveat: str | None) -> str:
        if self.policy.mode == "enforce" and self._passes_unchecked:
            return ""  # text beside an unchecked call was not checked either
        if caveat and not is_structured(self.request, self.draft):
            return f"{answer.text}\n\n{caveat}".strip()
        return answer.text

    def _timings(self) -> Timings:
        now = time.perf_counter()
        total = 1000 * (now - self._started_at)
        check = 1000 * (now - (self._drafted_at or now))
        return Timings(
            draft_ms=round(total - check, 1), check_ms=round(check, 1), total_ms=round(total, 1)
        )
