"""Encode a `Record` for storage, as a decision row without any text and its erasable content.

`doubts` picks the stored parts of a draft that an operator should look at first.
"""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from guardrail.audit import privacy
from guardrail.audit.privacy import TextFilter
from guardrail.audit.storage import search
from guardrail.audit.storage.content import Content, sha256, storable, tag_link, to_json, user_link
from guardrail.audit.storage.schema import UNFINISHED
from guardrail.inquiry import JUDGING
from guardrail.pipeline.record import Record, Revision
from guardrail.policy.validity import Settings, settings_of
from guardrail.values.answer import Answer, ToolCall
from guardrail.values.decision import Decision
from guardrail.values.request import Request, text_of
from guardrail.values.scores import PartScore, Quote
from guardrail.values.sources import readable

_LONGEST_NAME = 300
"""The longest name, in characters. PostgreSQL cannot index much more than 2,000 bytes."""
_TEXTUAL = {"text", "message", "tool_calls", "error", "notes", "escalation"}
_random = random.SystemRandom()  # independent of the application's random seed and state
_DOUBTFUL = 0.5


@dataclass(frozen=True, repr=False)
class Encoded:
    """A decision that is ready to be written, with its words for the search index."""

    row: Mapping[str, Any]
    content: Content
    revisions: tuple[_StoredRevision, ...]
    words: Sequence[str]

    @property
    def is_decided(self) -> bool:
        return bool(self.row["action"] != UNFINISHED)


class Encoder:
    """Encodes records. It caches policy revisions, which can hold a large calibration."""

    def __init__(self) -> None:
        self._revisions: dict[str, _StoredRevision] = {}

    def encode(self, record: Record) -> Encoded:
        stages = [record, record.escalation] if record.escalation else [record]
        revisions = tuple(self._revision(stage.revision) for stage in stages)
        variables = frozenset().union(*(revision.key_variables for revision in revisions))
        stored = TextFilter(record.revision.policy, variables)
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
        is_checked = _kind(record) is not None and record.decision.unchecked is None
        row = _columns(record.decision) | {
            "sampled": is_checked and _random.random() < share,
            "details": to_json(details),
            "revision_digest": revisions[0].digest,
        }
        body = _body(record, stored)
        words = search.of_texts(body)
        return Encoded(row, _content(record, body, stored), revisions, words)

    def _revision(self, revision: Revision) -> _StoredRevision:
        if revision.id not in self._revisions:
            if len(self._revisions) >= 64:
                self._revisions.clear()
            self._revisions[revision.id] = _StoredRevision.of(revision)
        return self._revisions[revision.id]


def short_name(name: str) -> str:
    return storable(name[:_LONGEST_NAME])


def stored_calls(calls: tuple[ToolCall, ...], stored: TextFilter) -> list[dict[str, str]]:
    return [
        {"name": stored.text(call.name), "arguments": stored.text(call.arguments), "id": call.id}
        for call in calls
    ]


@dataclass(frozen=True)
class Doubt:
    """A part of a draft that may be wrong, with the most relevant evidence."""

    part: PartScore
    is_cut: bool
    quote: Quote | None

    @property
    def relation(self) -> str:
        """How the evidence relates to the part, such as "contradicted by probe 2"."""
        if self.quote is None:
            return ""
        lead = {"contradicted": "contradicted by", "confirmed": "supported by"}
        return f"{lead.get(self.quote.stance, 'nearest in')} {self.quote.origin}"


def doubts(parts: Sequence[PartScore], removed: Sequence[tuple[int, int]]) -> list[Doubt]:
    """The parts that were cut, contradicted or scored above a half, the worst first."""
    found = [Doubt(part, is_cut(part, removed), _strongest_quote(part)) for part in parts]
    doubtful = (d for d in found if d.is_cut or d.part.score > _DOUBTFUL or _contradictions(d.part))
    return sorted(doubtful, key=lambda d: (-d.is_cut, -_contradictions(d.part), -d.part.score))


def is_cut(part: PartScore, removed: Sequence[tuple[int, int]]) -> bool:
    return part.start is not None and any(start <= part.start < end for start, end in removed)


@dataclass(frozen=True)
class _StoredRevision:
    id: str
    document: str
    digest: str
    key_variables: frozenset[str]

    @classmethod
    def of(cls, revision: Revision) -> _StoredRevision:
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


def _columns(decision: Decision) -> dict[str, Any]:
    cost = decision.cost if decision.cost and math.isfinite(decision.cost.total) else None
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
        # A provider's absurd count must not make the insert fail.
        **{name: min(max(int(n), 0), 2**31) for name, n in asdict(decision.usage).items()},
        "draft_cost": cost and float(cost.draft),
        "check_cost": cost and float(cost.checks),
        "unchecked": decision.unchecked,
        "not_needed": to_json(decision.not_needed) if decision.not_needed else None,
        "latency_ms": round(decision.timings.total_ms),
        "signals": to_json(_finite(decision.signals)),
    }


def _details(decision: Decision) -> dict[str, Any]:
    return {
        # After an error the reason quotes it, so the real reason is stored in the erasable content.
        "reason": "The check could not be made." if decision.error else decision.reason,
        "truncated": decision.truncated,
        **({"removed": decision.removed} if decision.removed else {}),
        "timings": dict(decision.timings),
    }


def _kind(record: Record) -> str | None:
    """Classify the draft for replay: "answer", "tool_call", or None if there was no draft."""
    if record.draft is None or record.draft_error:
        return None
    is_answer = [record.request.is_answer_tool(call.name) for call in record.draft.tool_calls]
    return "tool_call" if is_answer and not any(is_answer) else "answer"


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
    # The judge's prompt and reply split and rephrase texts, so a redactor might miss secrets.
    is_judged = any(probe.kind in JUDGING for probe in record.probes)
    retold = stored.pieces(whole, *_quotable(record)) if is_judged else stored.text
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
        "parts": list(_parts(record, stored)),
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


def _parts(record: Record, stored: TextFilter) -> Iterator[list[Any]]:
    """Yield each part as a list of its fields. Older rows may hold only the first three."""
    whole = record.draft.content if record.draft else ""
    is_unchanged = stored.text(whole) == whole
    piece = stored.pieces(whole)
    is_quoting = any(part.quotes or part.reason for part in record.parts)
    quoting = stored.pieces(whole, *_quotable(record)) if is_quoting else stored.text
    for part in record.parts:
        if not math.isfinite(part.score):
            continue
        label, text = part.label, part.text
        if not is_unchanged:
            label, text = stored.text(label), piece(text)
        offsets = [None if at is None else int(at) for at in (part.start, part.end)]
        quotes = [[q.stance, quoting(q.text), stored.readable(q.origin)] for q in part.quotes]
        has_verdict = part.reason or part.claims is not None
        checked = [quoting(part.reason), part.claims] if has_verdict else []
        yield [label, text, float(part.score), *offsets, _finite(part.signals), quotes, *checked]


def _finite(scores: Mapping[str, float]) -> dict[str, float]:
    """Plain floats, without NaN and the infinities, which JSON cannot spell."""
    return {name: float(score) for name, score in scores.items() if math.isfinite(score)}


def _quotable(record: Record) -> Iterator[str]:
    """Yield the texts other than the draft that a part's evidence or the judge can quote."""
    yield from (p.answer.content for p in record.probes if p.answer and p.kind not in JUDGING)
    yield from map(readable, record.request.messages)
    yield from record.request.context or ()
    yield from (source.text for source in record.request.sources)


def _contradictions(part: PartScore) -> int:
    return sum(quote.stance == "contradicted" for quote in part.quotes)


def _strongest_quote(part: PartScore) -> Quote | None:
    order = ("contradicted", "not mentioned", "confirmed")
    quotes = (q for stance in order for q in part.quotes if q.stance == stance and q.text)
    return next(quotes, None)
