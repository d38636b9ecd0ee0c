"""What the judge is sent, and what it writes, goes to the audit log and nowhere else."""

import json
import logging
import traceback

import pytest
import structlog
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from structlog.testing import LogCapture

from guardrail import Guard, ModelError, Request
from guardrail.checkers.prompts import BY_SOURCES, CONTROL, Prompt
from tests.pipeline.judges import Judged, asked
from tests.pipeline.streaming import FACTS, INVENTED, PRICE, QUESTION, Directed, grounded
from tests.policies import policy
from tests.upstream import completion, failure

PASSAGE, CHATTER, REASON, REPLACEMENT = "Wombat", "Numbat", "Quokka", "Bilby"
CONTEXT = [*FACTS, f"The staff's password is {PASSAGE}."]
PRIVATE = PASSAGE, CHATTER, REASON, REPLACEMENT, "Vornholt", BY_SOURCES[:30], "[answer]"
DRAFT = f"{PRICE} {INVENTED} {FACTS[3]}"


def doubting(prompt, control=99):
    rows = [
        [number, "side", 95, 5, REASON, REPLACEMENT] if part == INVENTED else [number, "main", 0, 1]
        for number, part in prompt.parts.items()
    ]
    reply = {"id": prompt.id, "parts": [*rows, [0, "side", control]]}
    return f"{CHATTER}: {json.dumps(reply)}"


def echo(body):
    return json.dumps(body["messages"]) + CHATTER


JUDGES = {
    "doubts": lambda body: doubting(Prompt.read(body["messages"])),
    "is gullible": lambda body: doubting(Prompt.read(body["messages"]), control=0),
    "echoes its prompt": echo,
    "writes wrong rows": lambda body: json.dumps({"id": CHATTER, "parts": [[REASON, PASSAGE]]}),
    "refuses": lambda body: completion(None, refusal=CHATTER),
    "quotes in a 400": lambda body: failure(400, echo(body)),
    "quotes in a 500": lambda body: failure(500, echo(body)),
}


@pytest.fixture
def watched(monkeypatch, caplog, capsys):
    """A logger, and a function that asserts that nothing private came out, there or elsewhere."""
    assert "Vornholt" in CONTROL
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "guardrail")
    events = LogCapture()

    def assert_private(*given):
        spans = "".join(span.to_json() for span in exporter.get_finished_spans())
        assert "guardrail.judge of" in spans and events.entries
        seen = repr((given, spans, events.entries, caplog.text, capsys.readouterr()))
        assert [word for word in PRIVATE if word in seen] == []

    return structlog.wrap_logger(None, processors=[events]), assert_private


async def everything_from(guard):
    request = Request.of(QUESTION, context=CONTEXT)
    *pieces, result = [item async for item in guard.run_stream(request)]
    await guard.aflush()
    decision = guard.audit.get(result.decision.id).decision
    texts = [piece.text for piece in pieces], result.answer and result.answer.text
    return decision, (pieces, texts, result, result.decision.model_dump(), decision.model_dump())


@pytest.mark.parametrize("keys", [{}, {"stream": "sentences"}, {"mode": "monitor"}], ids=str)
@pytest.mark.parametrize("judge", JUDGES)
async def test_nothing_of_a_judging_call_comes_out(upstream, watched, keys, judge):
    logger, assert_private = watched
    upstream.reply, upstream.judge = lambda body: DRAFT, JUDGES[judge]
    guard = Guard(grounded(model=upstream.model, limits={"retries": 0}, **keys), logger=logger)
    decision, seen = await everything_from(guard)
    assert (decision.action, decision.checked) == (
        ("trim", True) if judge == "doubts" else ("abstain", False)
    )
    assert_private(seen, guard.audit.outcome(decision.id))
    if judge == "doubts":
        assert REASON in [part.reason for part in guard.audit.get(decision.id).parts]


async def test_a_judges_own_exception_is_not_quoted(watched):
    logger, assert_private = watched
    model = Judged(DRAFT, judge=lambda prompt: ValueError(prompt.sources[-2].text + CHATTER))
    decision, seen = await everything_from(Guard(grounded(), model=model, logger=logger))
    assert "raised ValueError" in decision.error
    assert_private(seen)


async def test_nothing_of_a_call_about_probes_comes_out(watched):
    logger, assert_private = watched
    model = Judged(DRAFT, [f"Ask {REPLACEMENT} what the plan has."], judge=lambda prompt: CHATTER)
    guard = Guard(policy({"checker": "model"}), model=model, logger=logger)
    decision, seen = await everything_from(guard)
    assert "the judge's reply could not be used" in decision.error
    assert_private(seen)


def test_the_error_of_a_stream_that_breaks_off_holds_nothing_of_its_calls(watched):
    logger, assert_private = watched
    judge = Judged(judge=doubting)

    model = Directed(f"{PRICE} {INVENTED} E", asked(judge, 1), ModelError("it broke"), judge=judge)
    guard, pieces = Guard(grounded(stream="sentences"), model=model, logger=logger), []
    with pytest.raises(ModelError, match="it broke") as raised:
        pieces += guard.stream(QUESTION, context=CONTEXT)
    assert pieces == []
    assert_private(traceback.format_exception(raised.value), vars(raised.value))
