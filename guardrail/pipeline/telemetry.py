"""OpenTelemetry spans and structlog events, for applications that want them. They hold no text."""

import asyncio
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from guardrail.values.answer import Answer
from guardrail.values.decision import Decision


@contextmanager
def span(name: str, attributes: Mapping[str, Any] | None = None) -> Iterator[dict[str, Any]]:
    """Trace the block. What the block puts in the yielded dict becomes attributes.

    A failure is recorded by its type alone, since its message or its cause may quote a model.
    """
    found: dict[str, Any] = {}
    trace = sys.modules.get("opentelemetry.trace")  # an application that uses it has imported it
    if trace is None or isinstance(
        provider := trace.get_tracer_provider(), trace.ProxyTracerProvider
    ):
        yield found
        return
    with provider.get_tracer("guardrail").start_as_current_span(
        f"guardrail.{name}",
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        try:
            yield found
        except asyncio.CancelledError:
            found["guardrail.cancelled"] = True
            raise
        except Exception as error:
            found["error.type"] = type(error).__name__
            raise
        finally:
            current.set_attributes(found)
            if "error.type" in found:
                current.set_status(trace.StatusCode.ERROR)


def trace_id() -> str | None:
    trace = sys.modules.get("opentelemetry.trace")
    context = trace.get_current_span().get_span_context() if trace else None
    return f"{context.trace_id:032x}" if context and context.is_valid else None


def attributes(decision: Decision) -> dict[str, Any]:
    """A decision as span attributes. Tokens are on the calls' spans, to be summed once."""
    return {
        "guardrail.decision.id": decision.id,
        "guardrail.revision": decision.revision,
        "guardrail.action": decision.action,
        "guardrail.released": decision.released,
        "guardrail.checked": decision.checked,
        "guardrail.calls": decision.calls,
        **({"guardrail.rule": decision.rule} if decision.rule else {}),
        **({"error.type": "CheckFailed"} if decision.error else {}),
        **{f"guardrail.signal.{name}": value for name, value in decision.signals.items()},
    }


def usage(answer: Answer) -> dict[str, Any]:
    """What one call cost, as span attributes."""
    return {
        "gen_ai.usage.input_tokens": answer.usage.input_tokens,
        "gen_ai.usage.output_tokens": answer.usage.output_tokens,
    }


def event(decision: Decision) -> dict[str, Any]:
    """A decision as the fields of a log event."""
    fields = decision.model_dump(
        mode="json", exclude={"text", "message", "tool_calls", "escalation"}
    )
    return {"decision_id": fields.pop("id"), **fields}
