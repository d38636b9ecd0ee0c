"""From a ``Record`` to what is stored: a decision row without any text, and its content."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from guardrail.audit import privacy
from guardrail.audit.content import Content, sha256, storable, tag_link, to_json, user_link
from guardrail.audit.privacy import Veil
from guardrail.base.errors import InputError
from guardrail.judging.record import Record, Revision
from guardrail.values.answer import Answer, ToolCall
from guardrail.values.decision import Decision
from guardrail.values.request import Request, text_of

_LONGEST_NAME = 300
"""Characters. PostgreSQL cannot index a value of much more than 2,000 bytes."""
_TEXTUAL = {"text", "message", "tool_calls", "error", "notes", "escalation"}
_lottery = random.SystemRandom()  # the application's seed neither steers it nor is moved by it


@dataclass(frozen=True)
class StoredRevision:
    id: str
    document: str
    digest: str
    key_variables: frozenset[str]

    @classmethod
    def of(cls, revision: Revision) -> StoredRevision:
        privacy.load_redactor(revision.policy.get("audit", {}).get("redactor"))
        policy = privacy.without_keys(revision.policy)
        document = to_json(
            {
                "policy": policy,
                "calibration": revision.calibration,
                "signal_version": revision.signal_version,
            }
        )
        return cls(revision.id, document, sha256(document.encode()), privacy.key_variables(policy))


@dataclass(frozen=True, repr=False)
class Encoded:
    row: Mapping[str, Any]
    content: Content
    revisions: tuple[StoredRevision, ...]


class Encoder:
    """Keeps the revisions that it has seen, which can hold a large calibration."""

    def __init__(self) -> None:
        self._revisions: dict[str, StoredRevision] = {}

    def encode(self, record: Record) -> Encoded:
        stages = [record, record.escalation] if record.escalation else [record]
        revisions = tuple(self._revision(stage.revision) for stage in stages)
        variables = frozenset().union(*(revision.key_variables for revision in revisions))
        veil = Veil(record.revision.policy, variables)
        details = _details(record.decision)
        details |= {"draft": _kind(record), "wave": record.wave, "trace_id": record.trace_id}
        if record.escalation:
            second = record.escalation.decision
            details["escalation"] = second.model_dump(mode="json", exclude=_TEXTUAL) | {
                "reason": _details(second)["reason"],
                "failed": second.error is not None,
                "revision_digest": revisions[1].digest,
            }
        share = record.revision.policy.get("review", {}).get("spot_check", 0)
        row = _columns(record.decision) | {
            "sampled": record.draft is not None and _lottery.random() < share,
            "details": to_json(details),
            "revision_digest": revisions[0].digest,
        }
        return Encoded(row, _content(record, veil), revisions)

    def _revision(self, revision: Revision) -> StoredRevision:
        if revision.id not in self._revisions:
            if len(self._revisions) >= 64:
                self._revisions.clear()
            self._revisions[revision.id] = StoredRevision.of(revision)
        return self._revisions[revision.id]


def short_name(name: str) -> str:
    return storable(name[:_LONGEST_NAME])


def _columns(decision: Decision) -> dict[str, Any]:
    return {
        "id": decision.id,
        "created_at": decision.created_at,
        "action": decision.action,
        "rule": decision.rule and short_name(decision.rule),
        "policy": short_name(decision.policy),
        "revision": decision.revision,
        "model": short_name(decision.model),
        "mode": decision.mode,
        "released": decision.released,
        "checked": decision.checked,
        "failed": decision.error is not None,
        "awaits_review": decision.awaits_review,
        "calls": decision.calls,
        "probes_used": decision.probes_used,
        "input_tokens": _count(decision.usage.input_tokens),
        "output_tokens": _count(decision.usage.output_tokens),
        "latency_ms": round(decision.timings.total_ms),
        "signals": to_json(_scores(decision.signals)),
    }


def _details(decision: Decision) -> dict[str, Any]:
    return {
        # After an error the reason quotes it, and so goes with the content.
        "reason": "The check could not be made." if decision.error else decision.reason,
        "truncated": decision.truncated,
        "timings": dict(decision.timings),
    }


def _kind(record: Record) -> str | None:
    """What replay must know of a draft: whether there was one, and if ``on_tool_call`` applies."""
    if record.draft is None:
        return None
    is_answer = [record.request.is_answer_tool(call.name) for call in record.draft.tool_calls]
    return "tool_call" if is_answer and not any(is_answer) else "answer"


def _content(record: Record, veil: Veil) -> Content:
    request, final = record.request, (record.escalation or record).draft
    question = _question(request, veil)
    params = privacy.without_keys(request.params)
    if veil.store == "digests":  # even the keys of a tool's schema are the caller's text
        params = {k: repr(v) if isinstance(v, dict | list) else v for k, v in params.items()}
    body = _evidence(record, veil) | {
        "store": veil.store,
        "user": veil.optional(record.user),
        "question": question,
        "messages": veil.data(request.messages),
        "params": to_json(veil.data(params)),  # as one text, so that long tool lists are shared
        "escalation": record.escalation and _evidence(record.escalation, veil),
    }
    links = [tag_link(key, value) for key, value in record.tags.items()]
    is_readable = veil.store == "text"
    return Content.of(
        veil.salt,
        body,
        question=question if is_readable else "",
        draft=veil.text(final.content) if final and is_readable else "",
        tags={key: veil.readable(value) for key, value in record.tags.items()},
        links=links if record.user is None else [*links, user_link(record.user)],
    )


def _question(request: Request, veil: Veil) -> str:
    try:
        return veil.piece(request.question, request.prompt) or veil.text(request.prompt)
    except InputError:  # a prompt that a chain built need not have a user's turn
        return veil.text("\n\n".join(map(text_of, request.messages)))


def _evidence(record: Record, veil: Veil) -> dict[str, Any]:
    decision, draft = record.decision, record.draft
    whole = draft.content if draft else ""
    spelt = "".join(token.text for token in record.tokens)
    is_unchanged = veil.text(whole) == whole  # or else its pieces could spell what was hidden
    shows_tokens = is_unchanged and veil.text(spelt) == spelt
    said = {
        "text": veil.text(decision.text),
        "message": decision.message,  # the policy's own words
        "tool_calls": _calls(decision.tool_calls, veil),
        "notes": [veil.readable(note) for note in decision.notes],
    }
    if decision.error is not None:
        said |= {"error": veil.readable(decision.error), "reason": veil.readable(decision.reason)}
    return {
        "decision": said,
        "draft": draft and _answer(draft, veil),
        "probes": [
            {
                "kind": probe.kind,
                "prompt": veil.text(probe.prompt),
                "answer": probe.answer and veil.text(probe.answer.content),
                "refused": bool(probe.answer and probe.answer.refused),
                "error": veil.optional(probe.error),
                "wording": probe.wording,
                "temperature": probe.temperature,
            }
            for probe in record.probes
        ],
        "parts": [
            [part.label, part.text, float(part.score)]
            if is_unchanged
            else [veil.text(part.label), _part(part.text, whole, veil), float(part.score)]
            for part in record.parts
            if math.isfinite(part.score)
        ],
        "tokens": [[t.text if shows_tokens else "", _scores(t.scores)] for t in record.tokens],
        "failure": veil.optional(record.failure),
    }


def _part(text: str, whole: str, veil: Veil) -> str:
    return veil.piece(text, whole) if text in whole else ""


def _answer(answer: Answer, veil: Veil) -> dict[str, Any]:
    return {
        "text": veil.text(answer.text),
        "tool_calls": _calls(answer.tool_calls, veil),
        "finish_reason": str(answer.finish_reason),
        "refused": answer.refused,
    }


def _calls(calls: tuple[ToolCall, ...], veil: Veil) -> list[dict[str, str]]:
    return [
        {"name": veil.text(call.name), "arguments": veil.text(call.arguments), "id": call.id}
        for call in calls
    ]


def _scores(scores: Mapping[str, float]) -> dict[str, float]:
    """Plain floats, without NaN and the infinities, which JSON cannot spell."""
    return {name: float(score) for name, score in scores.items() if math.isfinite(score)}


def _count(tokens: int) -> int:
    """An upstream can report any number, and that must not cost the row."""
    return min(max(int(tokens), 0), 2**31)
