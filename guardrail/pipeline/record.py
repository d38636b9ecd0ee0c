"""The record of a request, which goes to the audit log, and the part of it that is released."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from guardrail.base.errors import GuardrailError, ModelError
from guardrail.detectors.contract import SIGNAL_VERSION
from guardrail.inquiry import Probe
from guardrail.policy.validity import Settings
from guardrail.values.answer import Answer
from guardrail.values.decision import Decision
from guardrail.values.request import Request
from guardrail.values.scores import PartScore, TokenScore


@dataclass(frozen=True)
class Revision:
    """The policy, calibration and signal version that a decision was made under, as JSON data."""

    policy: Mapping[str, Any]
    calibration: Mapping[str, Any] | None = None
    signal_version: int = SIGNAL_VERSION

    @cached_property
    def id(self) -> str:
        content = json.dumps([self.policy, self.calibration, self.signal_version], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Attempt:
    """Another text that was checked for the same request, beside the record's own draft."""

    draft: Answer
    parts: tuple[PartScore, ...]
    signals: Mapping[str, float]


@dataclass(frozen=True)
class Record:
    """A decision with all its evidence. It may hold withheld text, so no caller gets it."""

    decision: Decision
    revision: Revision
    request: Request
    draft: Answer | None
    probes: tuple[Probe, ...] = ()
    parts: tuple[PartScore, ...] = ()
    tokens: tuple[TokenScore, ...] = ()
    answer: Answer | None = None
    """The draft as it may be shown, if it was released: cut or mended, and without its thinking."""
    replaced_message: str | None = None
    """The policy's own message, if `decision.message` holds words of the draft: its own refusal,
    or its advice to get urgent help."""
    edited: str | None = None
    """The text after a `trim` or `revise`, without its note, even if the mode did not serve it."""
    mended: Attempt | None = None
    """The draft with its replacements, and the second check of it, whether or not it passed."""
    doubted_call: Attempt | None = None
    """The first reply, if its tool call was sent back. `draft` is then the second reply."""
    failure: str | None = None
    """The details of `decision.error`, which may quote the model."""
    draft_error: GuardrailError | None = None
    """Why there is no draft."""
    wave: int | None = None
    """The number of wordings at which probing stopped early, if it did."""
    settings: Settings | None = None
    """The model settings that the draft was generated with, if the guard generated it."""
    escalation: Record | None = None
    user: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    trace_id: str | None = None


@dataclass(frozen=True)
class GuardResult:
    """A decision and, if it released one, the answer as it may be shown, without any caveat.

    One that was cut or mended, or lost its thinking, has no native reply and no token scores.
    """

    decision: Decision
    answer: Answer | None


def amended(record: Record, **changes: Any) -> Record:
    """The record, with some fields of its decision changed."""
    return replace(record, decision=record.decision.model_copy(update=changes))


def release(record: Record) -> GuardResult:
    """Return what the caller may see of a record, or raise the reason why there is no draft."""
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
    return GuardResult(decision, (record.escalation or record).answer)
