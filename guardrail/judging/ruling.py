"""What a caller gets of a record."""

from dataclasses import dataclass

from guardrail.base.errors import ModelError
from guardrail.judging.record import Record
from guardrail.values.answer import Answer
from guardrail.values.decision import Decision


@dataclass(frozen=True)
class Ruling:
    """A decision and, if it released one, the answer as it may be shown, without any caveat.

    An answer that was trimmed, or lost its thinking, has no native reply and no token scores.
    """

    decision: Decision
    answer: Answer | None


def release(record: Record) -> Ruling:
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
