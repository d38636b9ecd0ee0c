"""Text that leaves before the decision, under a monitor or sentence by sentence."""

import json
import logging
import threading
from contextlib import contextmanager

import anthropic
import openai
import pytest

from guardrail import Guard
from tests.server.running import (
    CALL,
    QUESTION,
    SECRET,
    TOOLS,
    chat_only,
    eventually,
    guard,
    unstable,
)
from tests.upstream import HANG, RESET, chunk, chunks, completion, failure, is_probe

FIRST, LAST = "The shop opens at 9 in the morning.", "Returns are free for 30 days."
INVENTED = f"Members get 45% off in {SECRET}."
SOURCES = {"guardrail": {"context": [FIRST, LAST]}}


def grounded(upstream, action="trim", **keys):
    rule = {"when": {"unsupported": {"above": 0.5}}, "action": action}
    policy = {"name": "bot", "model": upstream.model, "detectors": {"grounding": {}}}
    return Guard(policy | {"rules": [rule], "limits": {"retries": 0}, **keys})


@pytest.fixture(params=[{"mode": "monitor"}, {"stream": "sentences"}], ids=["monitor", "sentences"])
def early(request):
    return request.param


class Chat:
    @contextmanager
    def open(self, gateway, **fields):
        stream = gateway.openai.chat.completions.stream
        with stream(model="bot", messages=QUESTION, extra_body=SOURCES | fields) as self.events:
            yield (event.delta for event in self.events if event.type == "content.delta")

    def final_text(self):
        return self.events.get_final_completion().choices[0].message.content


class Responses:
    @contextmanager
    def open(self, gateway, **fields):
        stream = gateway.openai.responses.stream
        with stream(model="bot", input=QUESTION, extra_body=SOURCES | fields) as self.events:
            yield (event.delta for event in self.events if event.type.endswith("text.delta"))

    def final_text(self):
        return self.events.get_final_response().output_text


class Messages:
    @contextmanager
    def open(self, gateway, **fields):
        client = anthropic.Anthropic(base_url=gateway.url, api_key="any", max_retries=0)
        with client.messages.stream(
            model="bot", max_tokens=99, messages=QUESTION, extra_body=SOURCES | fields
        ) as self.events:
            yield self.events.text_stream

    def final_text(self):
        return self.events.get_final_text()


@pytest.fixture(params=[Chat, Responses, Messages])
def wire(request):
    return request.param()


def only_row(bot):
    [row] = bot.audit.list()
    return bot.audit.get(row.id)


def test_first_sentence_is_read_before_the_last_is_written(serve, upstream, wire, early):
    seen = threading.Event()
    upstream.reply = lambda body: chunks(f"{FIRST} {LAST[:12]}", lambda: seen.wait(60), LAST[12:])
    bot = grounded(upstream, **early)
    gateway = serve(bot)
    with wire.open(gateway) as texts:
        first = next(texts)
        assert first.startswith(FIRST) and len(bot.audit.list()) == 1
        assert gateway.metric("guardrail_requests_in_flight") == 1
        seen.set()
        assert first + "".join(texts) == wire.final_text() == f"{FIRST} {LAST}"
    eventually(lambda: gateway.metric('guardrail_decisions_total{action="allow"') == 1)
    assert only_row(bot).decision.checked


@pytest.mark.parametrize("action", ["trim", "abstain"])
@pytest.mark.parametrize("route", ["chat", "respond", "message"])
def test_invented_sentence_is_in_no_event(serve, upstream, route, action):
    bot, draft = grounded(upstream, action, stream="sentences"), f"{FIRST} {INVENTED} {LAST}"
    gateway = serve(bot)
    for size in (1, 7, 500):
        cuts = (draft[at : at + size] for at in range(0, len(draft), size))
        scored = [chunk(cut, logprobs={"content": [{"token": cut, "logprob": -1}]}) for cut in cuts]
        upstream.reply = lambda body, scored=scored: chunks(chunk(reasoning=SECRET), *scored)
        response = getattr(gateway, route)(stream=True, top_logprobs=1, **SOURCES)
        decision = bot.audit.get(response.headers["x-guardrail-decision"]).decision
        assert decision.action == action and (LAST in decision.text) == (action == "trim")
        assert json.dumps(decision.text) in response.text
        assert not any(sign in response.text for sign in (SECRET, "45%", '"token"'))


@pytest.mark.parametrize("action", ["trim", "abstain"])
def test_client_adds_up_to_the_decisions_text(serve, upstream, wire, action):
    upstream.reply = lambda body: f"{FIRST} {INVENTED} {LAST}"
    bot = grounded(upstream, action, stream="sentences")
    with wire.open(serve(bot)) as texts:
        assert "".join(texts) == wire.final_text() == only_row(bot).decision.text


def test_client_that_leaves_ends_the_call_and_has_its_row(serve, upstream, wire, early):
    upstream.reply = lambda body: chunks(f"{FIRST} {LAST[:12]}", HANG)
    bot = grounded(upstream, deadline_seconds=600, **early)
    gateway = serve(bot)
    with wire.open(gateway) as texts:
        next(texts)
    assert upstream.hung_up.acquire(timeout=60)
    eventually(lambda: gateway.metric('guardrail_responses_total{status="499"}') == 1)
    assert gateway.metric("guardrail_requests_in_flight") == 0
    assert gateway.metric('guardrail_unchecked_total{cause="cancelled"') == 1
    assert only_row(bot).decision.unchecked == "cancelled" and FIRST in only_row(bot).draft


def test_failure_has_its_status_before_any_text_and_is_an_event_after(serve, upstream, wire, early):
    gateway = serve(grounded(upstream, **early))
    upstream.reply = lambda body: failure(401)
    with (
        pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)),
        wire.open(gateway),
    ):
        pass
    seen = threading.Event()
    upstream.reply = lambda body: chunks(f"{FIRST} {LAST[:12]}", lambda: seen.wait(60), RESET)
    with wire.open(gateway) as texts:
        next(texts)
        seen.set()
        with pytest.raises((openai.APIError, anthropic.APIError), match="guardrail audit show"):
            list(texts)
    eventually(lambda: gateway.metric('guardrail_responses_total{status="502"}') == 1)
    judged = "stream" in early  # the first sentence, before it went out
    assert gateway.metric("guardrail_upstream_calls_total") == len(upstream.requests) == 2 + judged
    assert gateway.metric("guardrail_decisions_total") == 0


def test_tool_call_arrives_whole(serve, upstream, early):
    halves = [
        CALL | {"function": {"name": "weather", "arguments": '{"a"'}},
        {"function": {"arguments": ": 1}"}},
    ]
    calls = [chunk(tool_calls=[half | {"index": 0}]) for half in halves]
    upstream.reply = chat_only(lambda body: chunks(*calls, finish_reason="tool_calls"))
    client = serve(grounded(upstream, **early)).openai
    with client.chat.completions.stream(
        model="bot", messages=QUESTION, extra_body={"tools": TOOLS}
    ) as events:
        [call] = events.get_final_completion().choices[0].message.tool_calls
    with client.responses.stream(model="bot", input=QUESTION) as events:
        [item] = events.get_final_response().output
    assert (
        (call.id, call.function.arguments) == (item.call_id, item.arguments) == ("c1", '{"a": 1}')
    )


def test_monitor_relays_the_upstreams_chunks(serve, upstream):
    upstream.reply = lambda body: chunks(chunk(reasoning="Hm") | {"vendor": 1}, "Par", "is")
    create = serve(grounded(upstream, mode="monitor")).openai.chat.completions.create
    options = {"stream": True, "stream_options": {"include_usage": True}}
    _, thought, *texts, ending, usage = create(model="bot", messages=QUESTION, **options)
    assert (thought.id, thought.vendor, thought.choices[0].delta.reasoning) == (
        "chatcmpl-1",
        1,
        "Hm",
    )
    assert [each.choices[0].delta.content for each in texts] == ["Par", "is"]
    assert (ending.guardrail["unchecked"], usage.usage.total_tokens) == ("pending", 12)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat", "respond"])
def test_monitor_answers_before_the_check_and_counts_it_later(serve, upstream, route, stream):
    go_on, reply = threading.Event(), unstable()
    upstream.reply = lambda body: (not is_probe(body) or go_on.wait(60)) and reply(body)
    bot = guard(upstream, mode="monitor")
    gateway = serve(bot)
    response = getattr(gateway, route)(stream=stream, guardrail={"tags": {"app": "desk"}})
    assert SECRET in response.text and gateway.metric("guardrail_pending_checks") == 1
    id = response.headers["x-guardrail-decision"]
    feedback = gateway.http.post(f"/v1/decisions/{id}/feedback", json={"correct": False})
    go_on.set()
    assert feedback.status_code == 200, feedback.text
    eventually(lambda: gateway.metric('guardrail_decisions_total{action="abstain"') == 1)
    row = bot.audit.get(id)
    assert (row.decision.action, row.tags, row.correct) == ("abstain", {"app": "desk"}, False)
    assert gateway.metric('guardrail_decisions_total{action="allow"') == 0


def test_monitor_passes_on_sound_and_a_request_without_a_question(serve, upstream):
    upstream.reply = lambda body: completion(None, audio={"data": "UklGRg"})
    gateway = serve(guard(upstream, mode="monitor", sample=0))
    assert "UklGRg" in gateway.chat(messages=[{"role": "user", "content": ""}]).text
    eventually(lambda: gateway.metric('guardrail_unchecked_total{cause="not_sampled"') == 1)
    assert gateway.metric("guardrail_decisions_total") == 0


def test_request_log_has_the_action_of_a_stream(serve, upstream, caplog):
    upstream.reply = lambda body: f"{FIRST} {INVENTED} {LAST}"
    gateway = serve(grounded(upstream, stream="sentences"))
    with caplog.at_level(logging.INFO, "guardrail.server.requests"):
        id = gateway.chat(stream=True, **SOURCES).headers["x-guardrail-decision"]
        line = json.loads(eventually(lambda: caplog.messages)[0])
    assert (line["decision_id"], line["action"], line["status"]) == (id, "trim", 200)
