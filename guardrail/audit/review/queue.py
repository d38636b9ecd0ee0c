"""The review queue: which drafts wait, who has reserved each, and the verdicts on them."""

import heapq
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import sqlalchemy as sa

from guardrail.audit.entry import STATUS_AFTER, AlreadyResolved, Entry, ReviewVerdict, Waiting
from guardrail.audit.review import labels, webhooks
from guardrail.audit.storage.chain import Appender
from guardrail.audit.storage.content import sha256, storable
from guardrail.audit.storage.encode import short_name
from guardrail.audit.storage.schema import queue
from guardrail.base.errors import InputError, unknown
from guardrail.policy.decide import RuleOutcome
from guardrail.text.trimming import CannotTrim, Span, trim
from guardrail.values.answer import ToolCall, is_structured

_HOLD = timedelta(minutes=10)
_FREE = {"reviewer": None, "session": None, "held_until": None}


@dataclass(frozen=True)
class ReviewQueue:
    """The waiting drafts of one kind or both, and of one policy or all."""

    kind: Waiting | None = None
    policy: str | None = None

    def __post_init__(self) -> None:
        if self.kind and self.kind not in get_args(Waiting):
            raise InputError(unknown("kind", self.kind, get_args(Waiting)))

    def page(self, connection: sa.Connection, limit: int, *conditions: Any) -> list[int]:
        """Return the oldest row numbers. Each kind is queried separately, to use its index."""
        query = sa.select(queue.c.seq).where(*self._scope, *conditions)
        query = query.order_by(queue.c.seq).limit(limit)
        kinds = [self.kind] if self.kind else get_args(Waiting)
        pages = [connection.scalars(query.where(queue.c.kind == kind)).all() for kind in kinds]
        return list(heapq.merge(*pages))[:limit]

    def sizes(self, connection: sa.Connection) -> dict[str, int]:
        query = sa.select(queue.c.kind, sa.func.count()).where(*self._scope).group_by(queue.c.kind)
        counts = {row[0]: row[1] for row in connection.execute(query)}
        return dict.fromkeys(get_args(Waiting), 0) | counts

    def claim(
        self,
        connection: sa.Connection,
        reviewer: str,
        session: str,
        wanted: int | None,
        after: int | None,
    ) -> int | None:
        """Reserve one draft for a session, and free its others. This needs the chain's lock."""
        now, session = datetime.now(UTC), sha256(storable(session).encode())
        is_mine = queue.c.session == session
        is_free = sa.or_(queue.c.held_until.is_(None), queue.c.held_until < now, is_mine)
        seq: int | None
        if wanted is not None:
            seq = connection.scalar(sa.select(queue.c.seq).where(queue.c.seq == wanted, is_free))
        else:
            held = connection.scalar(sa.select(queue.c.seq).where(is_mine)) or 0
            first = queue.c.seq == held if after is None else queue.c.seq > after
            found = self.page(connection, 1, first, is_free) or self.page(connection, 1, is_free)
            seq = found[0] if found else None
        if seq is not None:
            hold = {"reviewer": short_name(reviewer), "session": session, "held_until": now + _HOLD}
            connection.execute(queue.update().where(is_mine), _FREE)
            connection.execute(queue.update().where(queue.c.seq == seq), hold)
        return seq

    @property
    def _scope(self) -> list[sa.ColumnElement[bool]]:
        return [] if self.policy is None else [queue.c.policy == short_name(self.policy)]


def resolve(
    appender: Appender,
    entry: Entry,
    verdict: ReviewVerdict,
    *,
    text: str | None,
    spans: labels.Spans | None,
    reviewer: str | None,
    note: str | None,
) -> None:
    """Validate a verdict, append it to the chain, and take the draft off the queue."""
    if verdict not in STATUS_AFTER:
        raise InputError(unknown("verdict", verdict, STATUS_AFTER))
    _require_waiting(entry)
    if verdict == "correct" and not (text and text.strip()):
        raise InputError("a correction needs the right answer as its text")
    if verdict != "correct" and text:
        raise InputError(f"text goes with the verdict correct, not {verdict}. Use a note.")
    if verdict == "trim" and not spans:
        raise InputError("the verdict trim needs spans: mark the parts that are wrong")
    is_right = verdict == "approve"
    wrong = labels.in_draft(entry, spans, is_right=is_right) if spans else ()
    calls = _corrected_calls(entry, text) if text else ()
    if verdict == "trim" and entry.waiting == "escalation":
        text = trimmed(entry, wrong)
    rest = labels.is_rest_right(entry, wrong) if verdict == "trim" else None
    texts = labels.content(entry, calls, text=None if calls else text, note=note)
    details = {"verdict": verdict, "reviewer": reviewer, **({"spans": wrong} if wrong else {})}
    appender.event("review", entry.seq, details, correct=is_right, rest_correct=rest, content=texts)
    appender.connection.execute(queue.delete().where(queue.c.seq == entry.seq))
    if entry.waiting == "escalation":
        webhooks.enqueue(appender, entry.seq, entry.revision)


def trimmed(entry: Entry, wrong: Sequence[Span]) -> str:
    """Return the draft without its wrong parts and those that depend on them, plus a note."""
    try:
        if is_structured(entry.request, entry.final.answer):
            raise CannotTrim("the draft is JSON or a tool call")
        rest = trim(labels.reading(entry), wrong).text
    except CannotTrim as why:
        raise InputError(f"the rest cannot be released: {why}. Correct or reject it.") from None
    return f"{rest}\n\n{RuleOutcome('trim', '').message}"


def _require_waiting(entry: Entry) -> None:
    name = f"decision {entry.decision.id}"
    if review := entry.review:
        raise AlreadyResolved(
            f"{name} was already {STATUS_AFTER[review.verdict]} "
            f"by {review.reviewer or 'a reviewer'} at {review.created_at:%Y-%m-%d %H:%M:%S} UTC"
        )
    if entry.waiting is None:
        why = "It was erased." if entry.stored == "erased" else "It can be given a label."
        raise InputError(f"{name} is not waiting for review. {why}")


def _corrected_calls(entry: Entry, text: str) -> tuple[ToolCall, ...]:
    """Validate a correction, and return its tool calls if it has `Evidence.editable`'s form."""
    final = entry.final
    if text.split() == final.editable.split():
        raise InputError("the correction is the same as the draft. Change it, or approve.")
    looks_like_calls = bool(final.draft_tool_calls) and text.lstrip().startswith(("{", "["))
    if not (looks_like_calls or entry.request.wants_json):
        return ()
    try:
        data = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise InputError(f"a program reads this answer, and it is not JSON: {error}") from None
    items = data if isinstance(data, list) else [data]
    return _calls(entry, items) if looks_like_calls and all(map(_is_call, items)) else ()


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")


def _is_call(item: object) -> bool:
    return isinstance(item, dict) and [type(value) for value in item.values()] == [dict]


def _calls(entry: Entry, wanted: Sequence[Mapping[str, Any]]) -> tuple[ToolCall, ...]:
    """Build the corrected tool calls, reusing the draft's call ids, which the caller may hold."""
    unused, calls = list(entry.final.draft_tool_calls), []
    for name, arguments in (pair for call in wanted for pair in call.items()):
        if not (like := next((call for call in unused if call.name == name), None)):
            raise InputError(
                f'the draft has no such call to "{name}". A correction can change the arguments of '
                "its calls, leave some out, or answer in words."
            )
        unused.remove(like)
        calls.append(ToolCall(name, json.dumps(arguments, ensure_ascii=False), like.id))
    return tuple(calls)
