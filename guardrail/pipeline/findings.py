"""What the judge has found out about one request, and the record that it comes to."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from guardrail.base.errors import CheckFailed, GuardrailError, ModelError
from guardrail.detectors.contract import Measurement
from guardrail.inquiry import JUDGING, Meter, Probe
from guardrail.pipeline.record import Record, Revision
from guardrail.policy import Policy
from guardrail.policy.decide import Tags, Verdict
from guardrail.policy.settings import cost_of
from guardrail.policy.validity import Settings
from guardrail.text.declining import declines
from guardrail.text.reasoning import without_reasoning
from guardrail.values.answer import Answer, Usage, is_structured
from guardrail.values.decision import Cost, Decision, Timings, Unchecked
from guardrail.values.request import Request
from guardrail.values.scores import PartScore

_LEFT_OUT = {
    "not_sampled": "The request was not drawn for the sample.",
    "dropped": "The check was dropped, as too many were waiting.",
    "pending": "The answer is checked after it is served.",
    "cancelled": "The caller left before the decision.",
}


@dataclass
class Findings:
    """Filled in step by step, so that whatever came before a failure is still recorded."""

    policy: Policy
    request: Request
    tags: Tags
    draft: Answer | None = None
    signals: dict[str, float] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    not_needed: tuple[str, ...] = ()
    checked: bool = False
    unchecked: Unchecked | None = None
    error: GuardrailError | None = None
    failure: str | None = None
    wave: int | None = None
    settings: Settings | None = None
    notes: list[str] = field(default_factory=list)
    """On this judgement alone. The meter's are on the calls, which a stream's judgements share."""
    _started_at: float = field(default_factory=time.perf_counter)
    _drafted_at: float | None = None

    def drafted(self, draft: Answer) -> Answer:
        self.draft, self._drafted_at = draft, time.perf_counter()
        return draft

    @property
    def sent(self) -> Request:
        """What the model was asked. Under a chain, that is the prompt which the chain built."""
        return (self.draft and self.draft.request) or self.request

    @property
    def parts(self) -> tuple[PartScore, ...]:
        return tuple(part for each in self.measurements for part in each.parts)

    @property
    def passes_unchecked(self) -> bool:
        """Whether the draft is a tool call that the policy lets through."""
        calls = self.draft.tool_calls if self.draft else ()
        is_answer = any(self.request.is_answer_tool(call.name) for call in calls)
        return bool(calls) and not is_answer and self.policy.on_tool_call == "pass"

    def skipped(self, verdict: Verdict) -> Verdict:
        self.unchecked = "skipped"
        return verdict

    def left_out(self, why: Unchecked) -> Verdict:
        self.unchecked = why
        return Verdict("allow", _LEFT_OUT.get(why, "The request was skipped."))

    def failed(self, error: Exception) -> Verdict:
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
            return Verdict("abstain", f"There is no draft: {cause}.")
        return Verdict(self.policy.on_error, f"The check could not be made: {cause}.")

    def record(
        self,
        verdict: Verdict,
        probes: tuple[Probe, ...],
        meter: Meter,
        model: str,
        revision: Revision,
    ) -> Record:
        policy, draft = self.policy, self.draft
        enforced = policy.mode == "enforce"
        refusal = self._own_refusal() if enforced and verdict.passes_on else None
        message = (refusal or verdict.message) if enforced or not draft else None
        answer = self._released(verdict) if enforced else draft
        truncated = draft is not None and draft.finish_reason == "length"
        cost = self._cost(meter)
        cut_off = ["the draft was cut off by the length limit"] * truncated
        decision = Decision(
            action=verdict.action,
            text=self._text(answer, message) if answer else message or "",
            released=answer is not None,
            message=message,
            tool_calls=answer.tool_calls if answer else (),
            removed=verdict.trimmed.removed if verdict.trimmed else (),
            rule=verdict.rule.name if verdict.rule else None,
            reason=verdict.reason,
            signals=self.signals,
            not_needed=self.not_needed,
            checked=self.checked,
            unchecked=self.unchecked,
            error=str(self.error) if self.error else None,
            truncated=truncated,
            notes=tuple(dict.fromkeys([*meter.notes, *self.notes, *cut_off])),
            calls=meter.calls,
            probes_used=sum(p.answer is not None and p.kind not in JUDGING for p in probes),
            usage=meter.usage,
            cost=cost,
            timings=self._timings(),
            model=model,
            policy=policy.name,
            revision=revision.id,
            mode=policy.mode,
            awaits_review=enforced and verdict.to_human,
        )
        return Record(
            decision,
            revision,
            self.sent,
            draft,
            probes,
            answer=answer,
            replaced_message=verdict.message if refusal else None,
            parts=self.parts,
            tokens=tuple(token for m in self.measurements for token in m.tokens),
            failure=self.failure,
            wave=self.wave,
            settings=self.settings,
            tags=self.tags,
            draft_error=None if draft else self.error,
        )

    def _cost(self, meter: Meter) -> Cost | None:
        """A part of the cost would be taken for the whole, so then there is none."""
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

    def _released(self, verdict: Verdict) -> Answer | None:
        if self.draft is None or not verdict.releases:
            return None
        if verdict.trimmed:
            return self.draft.showing(verdict.trimmed.text)
        if self.policy.reasoning == "pass" and not self.passes_unchecked:
            return self.draft
        said = without_reasoning(self.draft.text)
        return self.draft.showing("" if self.passes_unchecked and said != self.draft.text else said)

    def _own_refusal(self) -> str | None:
        """What a provider's filter broke off counts as a refusal, but is the start of an answer."""
        draft = self.draft
        if draft is None or draft.tool_calls or (draft.refused and declines(draft.said) < 1):
            return None
        return draft.said.strip()

    def _text(self, answer: Answer, caveat: str | None) -> str:
        if self.policy.mode == "enforce" and self.passes_unchecked:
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
