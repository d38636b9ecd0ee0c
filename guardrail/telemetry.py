"""OpenTelemetry spans and structlog events, for applications that want them. They hold no text."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from guardrail.decision import Decision


@contextmanager
def span(name: str, attributes: Mapping[str, Any] | None = None) -> Iterator[dict[str, Any]]:
    """Trace the block. What the block puts in the yielded dict becomes attributes."""
    found: dict[str, Any] = {}
    trace = sys.modules.get("opentelemetry.trace")  # set up means imported
    if trace is None:
        yield found
        return
    tracer = trace.get_tracer("guardrail")
    with tracer.start_as_current_span(f"guardrail.{name}", attributes=attributes) as current:
        yield found
        current.set_attributes(found)


def trace_id() -> str | None:
    trace = sys.modules.get("opentelemetry.trace")
    context = trace.get_current_span().get_span_context() if trace else None
    return f"{context.trace_id:032x}" if context and context.is_valid else None


def attributes(decision: Decision) -> dict[str, Any]:
    """A decision as span attributes."""
    return {
        "gen_ai.request.model": decision.model,
        "gen_ai.usage.input_tokens": decision.usage.input_tokens,
        "gen_ai.usage.output_tokens": decision.usage.output_tokens,
        "guardrail.decision.id": decision.id,
        "guardrail.action": decision.action,
        "guardrail.rule": decision.rule or "",
        "guardrail.checked": decision.checked,
        "guardrail.calls": decision.calls,
        **{f"guardrail.signal.{name}": value for name, value in decision.signals.items()},
    }


def event(decision: Decision) -> dict[str, Any]:
    """A decision as the fields of a log event."""
    fields = decision.model_dump(
        mode="json", exclude={"text", "message", "tool_calls", "escalation"}
    )
    return {"decision_id": fields.pop("id"), **fields}
