"""Format audit log entries, statistics and drift reports for the terminal."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer

from guardrail.cli.common import print_fields, printable, spans

if TYPE_CHECKING:
    from guardrail.audit import Drift, EnforcementForecast, Entry, ErrorBound, Stats, Summary
    from guardrail.audit.entry import Evidence
    from guardrail.values.decision import Cost

_TOKEN_SIGNALS = ("conflict", "token_entropy")
_LEAST_CERTAIN = 8
_LEADS = {
    "contradicted": "contradicted by",
    "not mentioned": "nearest in",
    "confirmed": "supported by",
}
"""How a quote is introduced, with the most telling kind of quote first."""


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a line for each row. Only the last column is cut to fit the terminal."""
    lines = [list(header), *([one_line(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    room = max(shutil.get_terminal_size((140, 0)).columns - sum(widths[:-1]) - 2 * len(header), 30)
    for number, (*cells, last) in enumerate(lines):
        padded = (cell.ljust(width) for cell, width in zip(cells, widths, strict=False))
        line = "  ".join((*padded, shorten(last, room))).rstrip()
        typer.echo(typer.style(line, dim=True) if number == 0 else line)


def one_line(value: object) -> str:
    return "" if value is None else " ".join(printable(value).split())


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def preview(summary: Summary) -> str:
    if summary.erased:
        return "(erased)"
    if not summary.question:
        return "(digests only)"
    return f"{shorten(one_line(summary.question), 60)} → {one_line(summary.draft)}"


def print_summaries(page: Sequence[Summary], name: str, value: Callable[[Summary], object]) -> None:
    """Print a page of decisions, with one column of the caller's choice."""
    print_table(
        ["id", "time (UTC)", name, "rule", "question → draft"],
        (
            [s.id[:12], f"{s.created_at:%Y-%m-%d %H:%M}", value(s), s.rule or why, preview(s)]
            for s in page
            for why in ["(error)" if s.failed else s.unchecked and f"({s.unchecked})"]
        ),
    )


def print_entry(entry: Entry) -> None:
    from guardrail.values.request import text_of

    decision, usage = entry.decision, entry.decision.usage
    cost = f"{decision.calls} calls, {usage.input_tokens} + {usage.output_tokens} tokens"
    messages = [(message["role"], text_of(message)) for message in entry.messages]
    print_fields(
        [
            ("decision", decision.id),
            ("time", f"{decision.created_at:%Y-%m-%d %H:%M:%S} UTC"),
            ("policy", f"{decision.policy}, revision {decision.revision}"),
            ("stored", None if entry.stored == "text" else entry.stored),
            ("user id", entry.user),
            ("tags", ", ".join(f"{key}={value}" for key, value in entry.tags.items())),
            ("trace", entry.trace_id),
            *messages,
            ("context", _context(entry)),
            ("images", len(entry.images) or None),
            *_evidence(entry),
            ("served", entry.delivered if entry.stored == "text" else decision.text),
            ("notes", "\n".join(decision.notes)),
            ("cost", f"{cost}, {decision.timings.total_ms / 1000:.1f} s"),
            ("money", decision.cost and _cost(decision.cost)),
            *_reviews(entry),
        ]
    )
    if entry.escalation:
        typer.echo("\nThe escalation:")
        print_fields(_evidence(entry.escalation))


def _context(entry: Entry) -> str | None:
    if entry.context is None:
        return None
    passages = enumerate(entry.context, 1)
    lines = (f"passage {number}: {shorten(one_line(text), 100)}" for number, text in passages)
    return "\n".join(lines) or "no passages"


def _doubts(evidence: Evidence) -> Iterator[str]:
    from guardrail.audit.entry import is_doubtful

    for part in sorted(evidence.parts, key=lambda part: (not evidence.fate(part), -part.score)):
        if not ((fate := evidence.fate(part)) or is_doubtful(part)):
            continue
        yield f"{one_line(part.label)}{fate and f' ({fate})'}: {one_line(part.text)}"
        quotes = [q for stance in _LEADS for q in part.quotes if q.stance == stance and q.text]
        for q in quotes[:1]:
            yield f"  {_LEADS[q.stance]} {one_line(q.origin)}: {shorten(one_line(q.text), 300)}"
        if part.replacement:
            yield f"  {'with' if fate == 'replaced' else 'proposed'}: {one_line(part.replacement)}"
        if part.reason:
            yield f"  reason: {shorten(one_line(part.reason), 300)}"


def _evidence(evidence: Evidence) -> Iterator[tuple[str, object]]:
    from guardrail.inquiry import JUDGING

    decision, answer = evidence.decision, evidence.answer
    yield "model", decision.model
    if first := evidence.doubted_call:
        calls = (f"{call.name} {call.arguments}" for call in first.tool_calls)
        yield "sent back", "\n".join([*calls, *(p.reason for p in first.parts if p.reason)])
    yield "draft", answer and (answer.content or "(empty)")
    yield "edited", evidence.edited
    if evidence.mended and not decision.replaced:
        yield "not mended", f"{evidence.mended.draft}\n(This did not pass its own check.)"
    mode = "" if decision.mode == "enforce" else f" ({decision.mode} mode)"
    yield "action", decision.action + mode
    yield "unchecked", decision.unchecked and decision.unchecked.replace("_", " ")
    yield "rule", decision.rule
    yield "reason", decision.reason
    yield "removed", spans(decision.removed)
    yield "doubtful", "\n".join(_doubts(evidence))
    yield "failure", evidence.failure
    yield "signals", "\n".join(f"{name:<20}{value:.3f}" for name, value in decision.signals.items())
    yield "not needed", ", ".join(decision.not_needed)
    for number, probe in enumerate(sorted(evidence.probes, key=lambda p: p.kind in JUDGING), 1):
        reply = f"(failed: {probe.error})" if probe.answer is None else probe.answer
        refused = "(refused) " if probe.refused else ""
        name = probe.kind if probe.kind in JUDGING else f"probe {number}"
        yield name, f"{shorten(one_line(probe.prompt), 200)}\n→ {refused}{reply}"
    if len(evidence.parts) > 1:
        yield "parts", "\n".join(f"{p.score:.2f}  {one_line(p.text)}" for p in evidence.parts)
    yield "least certain", "\n".join(_least_certain(evidence))


def _least_certain(evidence: Evidence) -> Iterator[str]:
    if not evidence.tokens:
        return
    names = list(evidence.tokens[0].scores)
    shown = [name for name in names if name in (*_TOKEN_SIGNALS, "ignorance")] or names
    by = next((name for name in (*_TOKEN_SIGNALS, *names) if name in names), "")
    ranked = sorted(enumerate(evidence.tokens, 1), key=lambda pair: -pair[1].scores.get(by, 0))
    for place, token in ranked[:_LEAST_CERTAIN]:
        scores = "  ".join(f"{n} {token.scores[n]:.3f}" for n in shown if n in token.scores)
        yield f"{place:>3} {token.text!r:<16} {scores}"


def _reviews(entry: Entry) -> Iterator[tuple[str, object]]:
    yield "waiting", entry.waiting and f"for review ({entry.waiting.replace('_', ' ')})"
    for label in entry.labels:
        said = "right" if label.rest_correct or label.correct else "wrong"
        said = entry.review.verdict if entry.review and label.source == "review" else said
        who = f" by {label.reviewer}" if label.reviewer else ""
        note = f"\n{label.note}" if label.note else ""
        yield label.source, f"{said},{who} at {label.created_at:%Y-%m-%d %H:%M} UTC{note}"
    draft = answer.content if (answer := entry.final.answer) else ""
    marked = (f"{start}:{end} {one_line(draft[start:end])}" for start, end in entry.spans or ())
    yield "marked wrong", "\n".join(marked)
    if review := entry.review:
        calls = "\n".join(f"{call.name} {call.arguments}" for call in review.tool_calls)
        yield "released" if review.verdict == "trim" else "correction", review.text or calls


def print_for_labelling(entry: Entry) -> None:
    """Print a request and its answer, without the scores that would sway a reviewer."""
    from guardrail.values.request import text_of
    from guardrail.values.sources import readable

    final, passages = entry.final, enumerate(entry.context or (), 1)
    shown, images = "".join(map(text_of, entry.messages)), len(entry.images)
    print_fields(
        [
            ("decision", entry.decision.id),
            *((f"passage {number}", text) for number, text in passages if text not in shown),
            *((message["role"], readable(message)) for message in entry.messages),
            ("images", f"{images}, which only the console shows" if images else None),
            ("draft" if final.edited else "answer", final.editable),
            ("cut", None if final.edited else spans(entry.decision.removed)),
            ("answer", final.edited),
        ]
    )


def print_bound(bound: ErrorBound) -> None:
    typer.echo(f"\nWrong answers of {one_line(bound.policy)}, with {one_line(bound.model)}:")
    typer.echo(f"{typer.style(str(bound), bold=True)}\n{bound.evidence}")


def _forecast(forecast: EnforcementForecast) -> str:
    shares = {effect: share * forecast.requests for effect, share in forecast.shares.items()}
    lines = [_shares(shares), f"That is for the {forecast.requests:,} in shadow or monitor mode."]
    if forecast.cost:
        lines.append(f"It would cost {_cost(forecast.cost)}.")
    if estimated := forecast.estimated:
        lines.append(f"{estimated:,} requests had no check, and are estimated from the others.")
    return "\n".join([*lines, *forecast.left_out])


def print_totals(stats: Stats, failures: Sequence[tuple[str, int]]) -> None:
    """Print what callers got and what enforcing would change, and then the details."""
    causes = "".join(f"\n{n:,} × {shorten(one_line(error), 200)}" for error, n in failures)
    causes += "\n`guardrail audit list --failed` lists them." if failures else ""
    count = max(stats.decisions, 1)
    print_fields(
        [
            ("decisions", f"{stats.decisions:,}"),
            ("callers got", _shares(stats.effects)),
            ("if enforced", stats.if_enforced and _forecast(stats.if_enforced)),
            ("failures", f"{stats.failures:,} ({stats.failures / count:.1%}){causes}"),
            ("cost", stats.cost and f"{_cost(stats.cost)}, for {stats.priced:,} with prices"),
        ]
    )
    typer.echo()
    revised, spared = f"{stats.revisions}, from edits or changes of mode", _counts(stats.not_needed)
    cached = f" ({stats.cached_tokens:,} cached)" if stats.cached_tokens else ""
    coverage = f"{stats.coverage:.1%} of {stats.checked:,} checked drafts pass the rules"
    print_fields(
        [
            ("results", _counts(stats.results)),
            ("coverage", coverage if stats.checked else "unknown: no draft was checked"),
            ("retried", f"{stats.retried:,} tool calls" if stats.retried else None),
            ("calls", f"{stats.calls:,} ({stats.calls / count:.1f} a decision, with its draft)"),
            ("tokens", f"{stats.input_tokens:,} in{cached}, {stats.output_tokens:,} out"),
            ("latency", ", ".join(f"{name} {ms:,} ms" for name, ms in stats.latency_ms.items())),
            ("revisions", revised if stats.revisions > 1 else None),
            ("not needed", spared and f"no rule had to measure {spared}"),
        ]
    )


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items() if count)


def _shares(counts: Mapping[Any, float]) -> str:
    total = sum(counts.values())
    lines = ((name.replace("_", " "), n) for name, n in counts.items() if n)
    return "\n".join(f"{name:<13}{n:,.0f} ({n / total:.1%})" for name, n in lines)


def _cost(cost: Cost) -> str:
    return f"{_money(cost.total)} ({_money(cost.draft)} draft, {_money(cost.checks)} checks)"


def _money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.6f}".rstrip("0").rstrip(".")


def print_groups(by: str, groups: Sequence[Stats]) -> None:
    results = [name for name in groups[0].results if any(group.results[name] for group in groups)]
    table = [
        {
            "decisions": g.decisions,
            **{"failures" if name == "error" else name: g.results[name] for name in results},
            "coverage": f"{g.coverage:.1%}" if g.checked else None,
            **{f"{p} ms": g.latency_ms[p] for p in ("p50", "p95")},
            "calls": g.calls,
            "tokens": g.input_tokens + g.output_tokens,
            **({"cost": g.cost and _money(g.cost.total)} if any(o.cost for o in groups) else {}),
            "labelled wrong": g.error and f"{g.error.wrong:,} of {g.error.n:,}",
        }
        for g in groups
    ]
    lines = ([g.group or "(none)", *row.values()] for g, row in zip(groups, table, strict=True))
    print_table([one_line(by), *table[0]], lines)


def print_drift(drift: Drift) -> None:
    title = f"\nDrift of {one_line(drift.policy)}, revision {one_line(drift.revision)}: "
    if not drift.checks:
        typer.echo(f"{title}not tested; {drift.note or 'no decision was checked'}.")
        return
    verdict = typer.style("ALARM", fg="red", bold=True) if drift.alarm else "no alarm"
    chance = f"{drift.false_alarm_rate * 100:g}%"
    typer.echo(f"{title}{verdict} (the chance of a false alarm is at most {chance})")
    print_table(
        ["test", "calibrated", "now", "n", "p", ""],
        (
            [c.name, f"{c.expected:.3g}", f"{c.observed:.3g}", c.n, f"{c.p_value:.2g}", mark]
            for c in drift.checks
            for mark in ["ALARM" if c.alarm else ""]
        ),
    )
    if drift.note:
        typer.echo(f"Note: {printable(drift.note)}.")
