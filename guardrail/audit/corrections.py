"""What a reviewer's verdict gives the caller, where that is not the draft itself."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from guardrail.audit import spans
from guardrail.audit.entry import Entry
from guardrail.base.errors import InputError
from guardrail.policy.decide import Verdict
from guardrail.text.trimming import CannotTrim, Span, trim
from guardrail.values.answer import ToolCall, is_structured


def trimmed(entry: Entry, wrong: Sequence[Span]) -> str:
    """The draft without its wrong parts and what hangs on them, with the usual note."""
    try:
        if is_structured(entry.request, entry.final.answer):
            raise CannotTrim("the draft is JSON or a tool call")
        rest = trim(spans.reading(entry), wrong).text
    except CannotTrim as why:
        raise InputError(f"the rest cannot be released: {why}. Correct or reject it.") from None
    return f"{rest}\n\n{Verdict('trim', '').message}"


def corrected_calls(entry: Entry, text: str) -> tuple[ToolCall, ...]:
    """Check a correction. If it spells tool calls as `Evidence.editable` does, return them."""
    final = entry.final
    if text.split() == final.editable.split():
        raise InputError("the correction is the same as the draft. Change it, or approve.")
    looks_like_calls = bool(final.draft_tool_calls) and text.lstrip().startswith(("{", "["))
    if not (looks_like_calls or entry.request.wants_json):
        return ()
    try:
        data = json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise InputError(f"a program reads this answer, and it is not JSON: {error}") from None
    items = data if isinstance(data, list) else [data]
    if not (looks_like_calls and all(map(_is_call, items))):
        return ()
    return _calls(entry, [next(iter(item.items())) for item in items])


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")


def _is_call(item: object) -> bool:
    return isinstance(item, dict) and [type(value) for value in item.values()] == [dict]


def _calls(entry: Entry, wanted: Sequence[tuple[str, Mapping[str, Any]]]) -> tuple[ToolCall, ...]:
    """Each call takes the id of one of the draft's, which the caller may already be waiting for."""
    unused, calls = list(entry.final.draft_tool_calls), []
    for name, arguments in wanted:
        if not (like := next((call for call in unused if call.name == name), None)):
            raise InputError(
                f'the draft has no such call to "{name}". A correction can change the arguments of '
                "its calls, leave some out, or answer in words."
            )
        unused.remove(like)
        calls.append(ToolCall(name, json.dumps(arguments, ensure_ascii=False), like.id))
    return tuple(calls)
