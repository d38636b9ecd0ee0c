"""Encode a `Record` for storage, as a decision row without any text and its erasable content."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from guardrail.audit import privacy
from guardrail.audit.privacy import TextFilter
from guardrail.audit.storage import search
from guardrail.audit.storage.content import Content, sha256, storable, tag_link, to_json, user_link
from guardrail.audit.storage.schema import UNFINISHED
from guardrail.inquiry import JUDGING
from guardrail.pipeline.record import Attempt, Record, Revision
from guardrail.policy.validity import Settings, settings_of
from guardrail.values.answer import Answer, ToolCall
from guardrail.values.decision import Decision
from guardrail.values.request import Request, text_of
from guardrail.values.scores import PartScore
from guardrail.values.sources import readable

_LONGEST_NAME = 300
"""The longest name, in characters. PostgreSQL cannot index much more than 2,000 bytes."""
_COPIED = (
    *("id", "created_at", "action", "revision", "mode", "released", "checked", "unchecked"),
    *("awaits_review", "retried", "calls", "probes_used"),
)
_TEXTUAL = {"text", "message", "tool_calls", "error", "notes", "escalation"}
_random = random.SystemRandom()  # independent of the application's random seed and state


@dataclass(frozen=True, repr=False)
class Encoded:
    """A decision that is ready to be written, with its words for the search index."""

    row: Mapping[str, Any]
    content: Content
    revisions: Sequence[Mapping[str, str]]
    words: Sequence[str]

    @property
    def is_decided(self) -> bool:
        return bool(self.row["action"] != UNFINISHED)


class Encoder:
    """Encodes records. It caches policy revisions, which can hold a large calibration."""

    def __init__(self) -> None:
        self._revisions: dict[str, Mapping[str, str]] = {}

    def encode(self, record: Record) -> Encoded:
        stages = [record, record.escalation] if record.escalation else [record]
        revisions = [self._revision(stage.revision) for stage in stages]
        stored = TextFilter(*(stage.revision.policy for stage in stages))
        details = _details(record.decision)
        details |= {"draft": _kind(record), "wave": record.wave, "trace_id": record.trace_id}
        if record.escalation:
            second = record.escalation.decision
            details["escalation"] = second.model_dump(mode="json", exclude=_TEXTUAL) | {
                "reason": _details(second)["reason"],
                "failed": second.error is not None,
                "revision_digest": revisions[1]["digest"],
            }
        share = record.revision.policy.get("review", {}).get("spot_check", 0)
        is_answer = details["draft"] == "answer" and record.decision.unchecked in (None, "skipped")
        row = _columns(record.decision) | {
            "sampled": (is_answer or record.decision.checked) and _random.random() < share,
            "details": to_json(details),
            "revision_digest": revisions[0]["digest"],
        }
        body = _body(record, stored)
        words = search.of_texts(body)
        return Encoded(row, _content(record, body, stored), revisions, words)

    def _revision(self, revision: Revision) -> Mapping[str, str]:
        """Return a revision's row."""
        if revision.id not in self._revisions:
            privacy.load_redactor(revision.policy.get("audit", {}).get("redactor"))
            document = to_json(asdict(revision) | {"policy": privacy.without_keys(revision.policy)})
            if len(self._revisions) >= 64:
                self._revisions.clear()
            row = {"id": revision.id, "document": document, "digest": sha256(document.encode())}
            self._revisions[revision.id] = row
        return self._revisions[revision.id]


def short_name(name: str) -> str:
    return storable(name[:_LONGEST_NAME])


def stored_calls(calls: tuple[ToolCall, ...], stored: TextFilter) -> list[dict[str, str]]:
    return [
        {"name": stored.text(call.name), "arguments": stored.text(call.arguments), "id": call.id}
        for call in calls
    ]


def _columns(decision: Decision) -> dict[str, Any]:
    cost = decision.cost if decision.cost and math.isfinite(decision.cost.total) else None
    return {
        **{name: getattr(decision, name) for name in _COPIED},
        "rule": decision.rule and short_name(decision.rule),
        "policy": short_name(decision.policy),
        "model": short_name(decision.model),
        "failed": decision.error is not None,
        # A provider's absurd count must not make the insert fail.
        **{name: min(max(int(n), 0), 2**31) for name, n in asdict(decision.usage).items()},
        "draft_cost": cost and float(cost.draft),
        "check_cost": cost and float(cost.checks),
        "not_needed": to_json(decision.not_needed) if decision.not_needed else None,
        "latency_ms": round(decision.timings.total_ms),
        "signals": to_json(_finite(decision.signals)),
    }


def _details(decision: Decision) -> dict[str, Any]:
    return {
        # After an error the reason quotes it, so the real reason is stored in the erasable content.
        "reason": "The check could not be made." if decision.error else decision.reason,
        "truncated": decision.truncated,
        **decision.model_dump(include={"removed", "replaced", "citations"}, exclude_defaults=True),
        "timings": dict(decision.timings),
    }


def _kind(record: Record) -> str | None:
    """Classify the draft for replay: "answer", "tool_call", or None if there was no draft."""
    if record.draft is None or record.draft_error:
        return None
    return "tool_call" if record.request.would_act(record.draft.tool_calls) else "answer"


def _body(record: Record, stored: TextFilter) -> dict[str, Any]:
    request = record.request
    params = {str(k): stored.parameter(v) for k, v in privacy.without_keys(request.params).items()}
    return _evidence(record, stored) | {
        "store": stored.store,
        "user": None if record.user is None else stored.text(str(record.user)),
        "question": _question(request, stored),
        "messages": stored.data(request.messages),
        "context": stored.data(request.context),
        # One text, so that long tool lists are shared; in ASCII, or an emoji would widen it all.
        "params": json.dumps(params, separators=(",", ":")),
        "settings": record.settings and _settings(record.settings, record.revision, stored),
        "escalation": record.escalation and _evidence(record.escalation, stored),
    }


def _settings(settings: Settings, revision: Revision, stored: TextFilter) -> dict[str, Any]:
    """Filter the caller's model settings. The policy's own are in its revision, so they stay."""
    own = settings_of(revision.policy.get("model") or {}, {})
    return {
        name: value if own.get(name) == settings[name] else stored.parameter(value)
        for name, value in privacy.without_keys(settings).items()
    }


def _content(record: Record, body: dict[str, Any], stored: TextFilter) -> Content:
    final = (record.escalation or record).draft
    links = [tag_link(key, value) for key, value in record.tags.items()]
    is_readable = stored.store == "text"
    return Content.of(
        stored.salt,
        body,
        question=body["question"] if is_readable else "",
        draft=stored.text(final.content) if final and is_readable else "",
        tags={key: stored.readable(str(value)) for key, value in record.tags.items()},
        links=links if record.user is None else [*links, user_link(record.user)],
    )


def _question(request: Request, stored: TextFilter) -> str:
    if not any(message["role"] == "user" for message in request.messages):
        return stored.text("\n\n".join(map(text_of, request.messages)))
    return stored.pieces(request.prompt)(request.question) or stored.text(request.prompt)


def _evidence(record: Record, stored: TextFilter) -> dict[str, Any]:
    decision, draft = record.decision, record.draft
    whole = draft.content if draft else ""
    spelt = "".join(token.text for token in record.tokens)
    # Tokens are kept only if the filter changed nothing, or they could spell what it hid.
    is_unchanged = stored.text(whole) == whole
    shows_tokens = is_unchanged and stored.text(spelt) == spelt
    # A judge splits and rephrases texts, so a redactor might miss the secrets in what it writes.
    is_retold = any(probe.kind in JUDGING for probe in record.probes) or any(
        part.quotes or part.reason or part.replacement for part in record.parts
    )
    retold = stored.pieces(whole, *_quotable(record)) if is_retold else stored.text

    def attempt(other: Attempt | None) -> dict[str, Any] | None:
        if other is None:
            return None
        return {
            "draft": stored.text(other.draft.text),
            "tool_calls": stored_calls(other.draft.tool_calls, stored),
            "parts": list(_parts(other.draft.content, other.parts, stored, retold)),
            "signals": _finite(other.signals),
        }

    texts = {
        "text": stored.text(decision.text),
        "message": _message(record, stored),
        "tool_calls": stored_calls(decision.tool_calls, stored),
        "notes": [stored.readable(note) for note in decision.notes],
    }
    if decision.error is not None:
        texts["error"] = stored.readable(decision.error)
        texts["reason"] = stored.readable(decision.reason)
    return {
        "decision": texts,
        "draft": draft and _answer(draft, stored),
        "edited": stored.optional(record.edited),
        "mended": attempt(record.mended),
        "doubted_call": attempt(record.doubted_call),
        "filtered": not is_unchanged,
        "probes": [
            {
                "kind": probe.kind,
                "prompt": kept(probe.prompt),
                "answer": probe.answer and kept(probe.answer.content),
                "refused": bool(probe.answer and probe.answer.refused),
                "error": stored.optional(probe.error),
                "wording": probe.wording,
                "temperature": probe.temperature,
            }
            for probe in record.probes
            for kept in [retold if probe.kind in JUDGING else stored.text]
        ],
        "parts": list(_parts(whole, record.parts, stored, retold)),
        "tokens": [[t.text if shows_tokens else "", _finite(t.scores)] for t in record.tokens],
        "failure": stored.optional(record.failure),
    }


def _message(record: Record, stored: TextFilter) -> str | None:
    """Return the message to store. Only a model's refusal is filtered, not the policy's text."""
    message, replaced = record.decision.message, (record.escalation or record).replaced_message
    if replaced is None:
        return message
    return stored.optional(message) if stored.store == "text" else replaced


def _answer(answer: Answer, stored: TextFilter) -> dict[str, Any]:
    return {
        "text": stored.text(answer.text),
        "tool_calls": stored_calls(answer.tool_calls, stored),
        "finish_reason": str(answer.finish_reason),
        "refused": answer.refused,
    }


def _parts(
    whole: str, parts: Sequence[PartScore], stored: TextFilter, retold: Callable[[str], str]
) -> Iterator[list[Any]]:
    """Yield each part as a list of its fields. Older rows may hold only the first three."""
    is_unchanged, piece = stored.text(whole) == whole, stored.pieces(whole)
    for part in parts:
        if math.isfinite(part.score):
            yield [
                part.label if is_unchanged else stored.text(part.label),
                part.text if is_unchanged else piece(part.text),
                float(part.score),
                *(None if at is None else int(at) for at in (part.start, part.end)),
                _finite(part.signals),
                [[q.stance, retold(q.text), stored.readable(q.origin)] for q in part.quotes],
                retold(part.reason),
                part.claims,
                part.kind,
                part.replacement and (retold(part.replacement) or None),  # "" would mean "delete"
                [list(map(int, excerpt)) for excerpt in part.excerpts],
            ]


def _finite(scores: Mapping[str, float]) -> dict[str, float]:
    """Plain floats, without NaN and the infinities, which JSON cannot spell."""
    return {name: float(score) for name, score in scores.items() if math.isfinite(score)}


def _quotable(record: Record) -> Iterator[str]:
    """Yield the texts other than the draft that a part's evidence or the judge can quote."""
    yield from (p.answer.content for p in record.probes if p.answer and p.kind not in JUDGING)
    yield from (other.draft.content for other in (record.mended, record.doubted_call) if other)
    yield from map(readable, record.request.messages)
    yield from record.request.context or ()
    yield from (source.text for source in record.request.sources)
