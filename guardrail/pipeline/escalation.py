"""Escalation to a stronger model, whose answer is checked in its turn."""

from dataclasses import replace

from guardrail.base.errors import PolicyError
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import Record, amended
from guardrail.policy.policy import Policy, presets
from guardrail.policy.rules import Rule
from guardrail.text.language import language_of
from guardrail.values.answer import is_structured
from guardrail.values.model import Model, ModelLike, as_model
from guardrail.values.tools import for_probe, hosted_tools

_SERVED = (
    *("text", "message", "tool_calls", "citations", "removed", "replaced"),
    *("released", "retried", "truncated", "awaits_review", "error"),
)
"""The fields of a decision that say what the caller got, and so are the stronger model's."""


class Escalations:
    """A pipeline for each rule that escalates to a model. There is one hop at most."""

    def __init__(self, first: Pipeline, stand_in: ModelLike | None) -> None:
        self._pipelines = {
            rule.name: _pipeline_for(
                first, rule, as_model(stand_in) if stand_in else rule.target.build()
            )
            for rule in first.policy.rules
            if rule.target
        }
        if stand_in and not self._pipelines:
            raise PolicyError(
                "escalate_to replaces the model that a rule escalates to, and no rule has one. "
                "Give a rule `action: escalate` and `to: {provider: ..., name: ...}`."
            )

    async def prepare(self) -> None:
        for pipeline in self._pipelines.values():
            await pipeline.prepare()

    def continue_from(self, earlier: "Escalations") -> None:
        """Keep the count of the budget of each rule that is still there."""
        for name in self._pipelines.keys() & earlier._pipelines.keys():
            self._pipelines[name].ledger.continue_from(earlier._pipelines[name].ledger)

    async def follow(self, record: Record) -> Record:
        """If the decision calls for a stronger model, add its outcome to the record."""
        first = record.decision
        pipeline = self._pipelines.get(first.rule)
        if pipeline is None or first.mode != "enforce":
            return record
        request, notes = record.request, first.notes
        if hosted_tools(request.params):  # the first draft may have run them
            request = replace(request, params=for_probe(request.params))
            notes += ("the stronger model was asked without the provider's own tools",)
        escalation = await pipeline.run(request, tags=record.tags)
        if isinstance(error := escalation.draft_error, PolicyError):  # such as a missing key
            return amended(record, error=f"the escalation failed: {error}")
        if _urges(record) and not _urges(escalation):
            escalation = _with_advice(escalation, record)
        second = escalation.decision
        if pipeline.calibration and pipeline.revision == record.revision:
            notes += (
                f"the calibration was not made for {second.model}, and certifies nothing of it",
            )
        total_ms = round(first.timings.total_ms + second.timings.total_ms, 1)
        return amended(
            replace(record, escalation=escalation),
            **{name: getattr(second, name) for name in _SERVED},
            reason=f"{first.reason} {second.model} was asked: {second.action}.",
            notes=notes,
            calls=first.calls + second.calls,
            usage=first.usage + second.usage,
            cost=first.cost + second.cost if first.cost and second.cost else None,
            timings=first.timings.model_copy(update={"total_ms": total_ms}),
            escalation=second,
        )


def _urges(record: Record) -> bool:
    return any(part.kind == "urgent" for part in record.parts)


def _with_advice(record: Record, first: Record) -> Record:
    """Add the fixed sentence, as the first draft urged the user to get help and this does not."""
    decision = record.decision
    advice = language_of(first.draft.text if first.draft else "").emergency[-1]
    message = " ".join(filter(None, (decision.message, advice)))
    if record.answer is None:
        return amended(record, message=message, text=message)
    if is_structured(record.request, record.draft):
        return amended(record, message=message)
    return amended(record, message=message, text=f"{record.answer.text}\n\n{message}")


def _pipeline_for(first: Pipeline, rule: Rule, model: Model) -> Pipeline:
    if rule.policy is None:
        return first.using(model, as_calibrated=False)
    source = rule.policy if rule.policy in presets() else first.policy.beside(rule.policy)
    # The text is kept, or not, as the first policy says; this checks that a review stays possible.
    policy = Policy.load(source)
    prices = first.policy.prices | policy.prices
    return Pipeline.of(policy.replace(audit=first.policy.audit, prices=prices), model)
