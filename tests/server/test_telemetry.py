import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from guardrail import AuditError, ModelError
from guardrail.testing import ScriptedModel, confident, guessing
from tests.server.running import SECRET, eventually, guard, unstable
from tests.upstream import HANG, failure, is_probe

ASKED = "What is the capital of Ruritania?"


@pytest.fixture
def spans(monkeypatch):
    """OpenTelemetry is set up for this test alone, which its own setter would not allow."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


def named(spans, name):
    return [span for span in spans() if span.name == f"guardrail.{name}"]


def assert_no_text(spans):
    exported = "".join(span.to_json() for span in spans())
    assert "guardrail.decision" in exported
    assert SECRET not in exported and "Ruritania" not in exported and "Quartz" not in exported


def test_blocking_call_nests_in_the_applications_span_and_its_row_has_the_trace_id(spans):
    bot = guard(model=guessing(SECRET), detectors={"inv_entropy": {"probes": 2}})
    with trace.get_tracer("app").start_as_current_span("request") as outer:
        decision = bot.ask(ASKED)
    (parent,) = named(spans, "decision")
    children = [span.name for span in spans() if span.parent == parent.context]
    calls = ("draft", "judge of probes", "paraphrase", "probe", "probe")
    assert sorted(children) == [f"guardrail.{name}" for name in calls]
    assert parent.parent == outer.context
    assert parent.attributes["guardrail.action"] == "abstain"
    assert parent.attributes["guardrail.decision.id"] == decision.id
    assert parent.attributes["guardrail.signal.disagreement"] == decision.signals["disagreement"]
    assert bot.audit.get(decision.id).trace_id == f"{outer.context.trace_id:032x}"
    assert_no_text(spans)


def test_without_opentelemetry_set_up_there_is_no_trace_id():
    bot = guard(model=confident("Paris"))
    assert bot.audit.get(bot.ask(ASKED).id).trace_id is None


@pytest.mark.parametrize("error", [ValueError(SECRET), ModelError("no", detail=SECRET)])
def test_failures_are_marked_by_their_type_alone(spans, error):
    guard(model=ScriptedModel(SECRET, [error])).ask(ASKED)
    with pytest.raises(ModelError):
        guard(model=ScriptedModel(error), wait_for_draft=True).ask(ASKED)
    for span in (*named(spans, "probe"), named(spans, "draft")[1]):
        assert (span.status.is_ok, span.attributes["error.type"]) == (False, "ModelError")
    assert not any(span.status.is_ok for span in named(spans, "decision"))
    assert_no_text(spans)


def test_error_that_passes_through_a_span_leaves_no_message(spans, monkeypatch):
    def fail(*args):
        raise AuditError(SECRET)

    bot = guard(model=confident("Paris"))
    monkeypatch.setattr(type(bot.audit), "commit", fail)
    with pytest.raises(AuditError):
        bot.ask(ASKED)
    assert named(spans, "decision")[0].attributes["error.type"] == "AuditError"
    assert_no_text(spans)


def test_gateway_continues_an_incoming_trace(spans, serve, upstream):
    upstream.reply = unstable()
    bot, trace_id = guard(upstream), "0af7651916cd43dd8448eb211c80319c"
    response = serve(bot).chat({"traceparent": f"00-{trace_id}-b7ad6b7169203331-01"})
    assert bot.audit.get(response.headers["x-guardrail-decision"]).trace_id == trace_id
    assert {f"{span.context.trace_id:032x}" for span in spans()} == {trace_id}
    assert sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in spans()) == 30
    assert_no_text(spans)


def test_probes_that_are_cancelled_end_their_spans_without_an_error(spans, serve, upstream):
    def reply(body):
        eventually(lambda: len(upstream.requests) == 3)
        return HANG if is_probe(body) else failure(400, SECRET)

    upstream.reply = reply
    assert serve(guard(upstream)).chat({"traceparent": "nonsense"}).status_code == 400
    eventually(lambda: len(named(spans, "probe")) == 2)
    assert all(
        s.attributes["guardrail.cancelled"] and s.status.is_ok for s in named(spans, "probe")
    )
    assert_no_text(spans)
