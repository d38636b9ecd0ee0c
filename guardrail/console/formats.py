"""The templates' filters, which write numbers, times, data and outcomes for people."""

import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, get_args

from markupsafe import Markup

from guardrail.audit import Entry
from guardrail.values.decision import Action, Effect

ACTIONS: tuple[Action, ...] = get_args(Action)
EFFECTS: dict[Effect, str] = {
    "whole": "Served whole",
    "revised": "Revised",
    "trimmed": "Trimmed",
    "withheld": "Withheld",
    "escalated": "Escalated",
    "check_failed": "Check failed",
    "no_draft": "No draft",
}
_MISSING = "–"
_AFTER_REVIEW = {
    "pending": "a holding message, until a reviewer decides",
    "approved": "the draft, once a reviewer had approved it",
    "trimmed": "the draft, without the parts that a reviewer marked",
    "corrected": "a reviewer's correction",
    "rejected": "a reviewer rejected the draft",
    "unfinished": "not known: the request is still running, or its process died",
}


def whole(value: float | None) -> str:
    return _MISSING if value is None else f"{value:,.0f}"


def compact(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def number(value: float | None) -> str:
    """A signal's value. A tiny one is not rounded to zero."""
    if value is None:
        return _MISSING
    if abs(value) >= 100 or (abs(value) > 1 and value == round(value)):
        return whole(value)
    return f"{value:.1g}" if 0 < abs(value) < 0.005 else f"{value:.2f}"


def percent(share: float | None) -> str:
    """Format a share as a percentage, never rounding to 0% or 100%."""
    if share is None:
        return _MISSING
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share * 100:.1f}".removesuffix(".0") + "%"


def share(part: float, total: float) -> str:
    return percent(part / total if total else None)


def money(value: float | None) -> str:
    """In the currency of the policy's prices. A small sum keeps three digits."""
    if value is None:
        return _MISSING
    decimals = 2 - math.floor(math.log10(value)) if 0 < value < 0.1 else 2
    return f"{value:,.{decimals}f}"


def duration(ms: float | None) -> str:
    if ms is None:
        return _MISSING
    return f"{ms:.0f} ms" if ms < 1000 else f"{ms / 1000:,.1f} s"


def moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


def age(time: datetime) -> str:
    seconds = (datetime.now(UTC) - time).total_seconds()
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return "just now"


def plural(value: int, noun: str) -> str:
    return f"{value:,} {noun}{'' if value == 1 else 's'}"


def sentence(text: str) -> str:
    """An error's message, which starts in lower case, as a sentence of its own."""
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?")) else ".")


def spaced(name: str) -> str:
    return name.replace("_", " ")


def with_code(text: object) -> Markup:
    """One of our own messages, with what it has in backticks set as code."""
    pieces = enumerate(str(text).split("`"))
    return Markup().join(Markup("<code>{}</code>").format(p) if n % 2 else p for n, p in pieces)


def pretty(data: object) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False, default=dict)


def message_text(message: Mapping[str, Any]) -> str:
    """A chat message as text, with a note in place of each part that is not."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "\n".join(p["text"] if p["type"] == "text" else f"[{p['type']}]" for p in content)
    calls = message.get("tool_calls")
    return f"{content}\n{pretty(calls)}".strip() if calls else content


def outcome_in_words(entry: Entry) -> str:
    """Say what the caller got, and how that differs from the draft."""
    decision, got, answer = entry.decision, entry.outcome, entry.final.answer
    if got.status in _AFTER_REVIEW:
        return _AFTER_REVIEW[got.status]
    if decision.unchecked == "cancelled":
        return "the caller left before the end"
    if entry.has_failed:
        return f"an error, as the model {'broke off' if answer else 'gave no draft'}"
    if answer is None:
        return "the stronger model gave no draft"
    if decision.mode != "enforce":
        return f"{decision.mode} mode serves the draft, whatever the action"
    if not got.released:
        is_own = got.text == answer.said.strip()
        return "the draft's own refusal, as an abstention" if is_own else "the draft was withheld"
    draft = "the stronger model's draft" if entry.escalation else "the draft"
    if decision.removed:
        counts = {"replaced": len(decision.replaced)}
        counts["cut"] = len(decision.removed) - counts["replaced"]
        edits = (f"{plural(count, 'part')} {fate}" for fate, count in counts.items() if count)
        return f"{draft}, with {' and '.join(edits)}"
    if decision.retried:
        return "the model's second reply, after its first tool call was sent back"
    return f"{draft}, with a caveat" if decision.message else draft


_OF_NUMBERS = (whole, compact, number, percent, share, money, duration, plural)
_OF_TEXTS = (sentence, spaced, with_code, pretty, message_text, outcome_in_words)
FILTERS = {each.__name__: each for each in (*_OF_NUMBERS, *_OF_TEXTS, moment, age)}
