"""The gateway under the preset rag, whose judge is the upstream's own model."""

import base64
import json
import logging
from itertools import count

import pytest

from guardrail import Guard, Policy
from guardrail.checkers.prompts import BY_PROBES, BY_SOURCES, CONTROL
from tests.server.running import PIXEL, TOOLS, eventually, write
from tests.upstream import by_words, failure, is_judging, is_probe, prompt_of

PASSAGE = "A kettle can be returned within 30 days of delivery. Return postage costs 4 euros."
ASKED = "What are the terms for returning a kettle?"
KEPT, MADE_UP = "A kettle can be returned within 30 days of delivery.", "Postage costs 12 euros."
DRAFT = f"{KEPT} {MADE_UP}"
MESSAGES = [{"role": "system", "content": PASSAGE}, {"role": "user", "content": ASKED}]
REASON, REPLACEMENT, ASIDE = "Quartz is the reason.", "Basalt costs 77 euros.", "Gneiss, I think."
CAPS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}
FORMAT = {"type": "json_schema", "json_schema": {"name": "mine", "schema": {"type": "object"}}}


@pytest.fixture(params=["chat", "responses"])
def upstream(upstream, request):
    upstream.model["options"] = {"api": request.param}
    upstream.reply = lambda body: DRAFT
    return upstream


@pytest.fixture(params=["chat", "chat stream", "respond", "respond stream", "check"])
def send(request):
    route, _, stream = request.param.partition(" ")

    def send(gateway, messages=MESSAGES, answer=DRAFT, **fields):
        if route == "check":
            body = {"messages": messages, "answer": answer, **fields}
            return gateway.http.post("/v1/check", json=body)
        fields["messages" if route == "chat" else "input"] = messages
        return getattr(gateway, route)(stream=bool(stream), **fields)

    return send


def rag(upstream, checker=None, **changes):
    if checker:
        named = {"checker": {"name": "model", **checker}}
        changes["detectors"] = {"grounding": named, "inv_entropy": named}
    return Guard(Policy.load("rag").replace(name="bot", model=upstream.model, **changes))


def entry_of(bot, response):
    """The row of a request, once it is finished."""
    id = response.headers["x-guardrail-decision"]
    eventually(lambda: not bot.audit.get(id).unfinished)
    return bot.audit.get(id)


def judged(upstream):
    return list(filter(is_judging, upstream.requests))


def format_of(body):
    """The name of the schema that a body of either API asks for."""
    wanted = body.get("response_format", {}).get("json_schema") or body.get("text", {}).get(
        "format"
    )
    return wanted and wanted["name"]


def talkative(body):
    """A judge that gives a reason and a replacement, and says more around its verdicts."""
    reply = json.loads(by_words(body))
    for row in reply["parts"]:
        if isinstance(row[-1], str):
            row[-1:] = REASON, REPLACEMENT
    return f"{ASIDE} {json.dumps(reply)}"


def test_preset_judges_with_no_further_setting(serve, upstream, send):
    bot = rag(upstream)
    gateway = serve(bot)
    for fields in ({}, {"messages": MESSAGES[1:], "guardrail": {"context": [PASSAGE]}}):
        upstream.requests.clear()
        response = send(gateway, **fields)
        decision = entry_of(bot, response).decision
        assert (decision.action, decision.checked, decision.probes_used) == ("trim", True, 0)
        assert KEPT in response.text and MADE_UP not in response.text
        (prompt,) = map(prompt_of, judged(upstream))
        assert list(prompt.parts.values()) == [KEPT, MADE_UP]
        assert sum(source.text.count("4 euros") for source in prompt.sources) == 1
        assert decision.calls == len(upstream.requests) <= 2


def test_preset_is_served_by_its_name(serve, upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    response = serve("rag").chat(messages=MESSAGES)
    assert response.headers["x-guardrail-action"] == "trim" and len(judged(upstream)) == 1


def test_model_block_of_a_file_is_the_judge_of_a_given_answer(serve, upstream, tmp_path):
    rules = [{"when": {"unsupported": {"above": 0.5}}, "action": "trim"}]
    document = {"model": upstream.model, "detectors": {"grounding": {}}, "rules": rules}
    gateway = serve(write(tmp_path / "desk.yaml", document))
    response = gateway.http.post("/v1/check", json={"messages": MESSAGES, "answer": DRAFT})
    assert response.json()["action"] == "trim" and upstream.requests == judged(upstream) != []


def test_request_without_facts_is_probed_and_the_probes_are_judged(serve, upstream, send):
    years, draft = count(1901), "The tower was opened to the public in 1889."
    asked = [{"role": "user", "content": "When did the tower open?"}]
    upstream.reply = lambda b: draft.replace(
        "1889", str(next(years) if "temperature" in b else 1889)
    )
    bot = rag(upstream)
    response = send(serve(bot), asked, draft)
    assert entry_of(bot, response).decision.rule == "unstable" and " 1889" not in response.text
    assert prompt_of(judged(upstream)[-1]).instructions == BY_PROBES


@pytest.mark.parametrize("route", ["chat", "respond"])
def test_stream_by_sentences_is_judged_as_it_goes(serve, upstream, route):
    bot = rag(upstream, stream="sentences")
    given = {"messages" if route == "chat" else "input": MESSAGES}
    response = getattr(serve(bot), route)(stream=True, **given)
    assert entry_of(bot, response).decision.action == "trim"
    assert KEPT in response.text and MADE_UP not in response.text
    asked = [part for body in judged(upstream) for part in prompt_of(body).parts.values()]
    assert asked == [KEPT, MADE_UP] and not any(body.get("stream") for body in judged(upstream))


def test_judge_gets_none_of_the_clients_settings(serve, upstream):
    settings = {"temperature": 1.5, "top_p": 0.1, "max_completion_tokens": 20, "stop": ["]"]}
    settings |= {"tools": TOOLS, "tool_choice": "auto", "response_format": FORMAT, "user": "ada"}
    settings |= {"logit_bias": {"1": 9}, "reasoning_effort": "high", "vendors_own": 1, "seed": 7}
    serve(rag(upstream)).chat(messages=MESSAGES, **settings)
    assert upstream.requests[0]["vendors_own"] == 1
    assert_only_its_own_settings(judged(upstream)[0])


@pytest.mark.parametrize("json_schema", [None, False])
@pytest.mark.parametrize("cap", sorted(CAPS))
def test_judge_gets_no_default_that_shapes_an_answer(serve, upstream, cap, json_schema):
    shaping = {cap: 20, "stop": ["]"], "tools": TOOLS, "tool_choice": "auto"}
    shaping |= {"response_format": FORMAT, "text": {"format": {"type": "text", "name": "mine"}}}
    shaping |= {"instructions": "Rhyme.", "guided_choice": ["yes"], "frequency_penalty": 2}
    upstream.model["params"] = shaping | {"temperature": 1, "provider": {"zdr": True}}
    serve(rag(upstream, {"json_schema": json_schema})).chat(messages=MESSAGES)
    draft, judging = upstream.requests[:2]
    assert draft["stop"] == ["]"] and format_of(draft) == "mine"
    assert judging.pop("provider") == {"zdr": True}  # where a text may go holds for the judge too
    assert_only_its_own_settings(judging, None if json_schema is False else "check")


def assert_only_its_own_settings(body, schema="check"):
    (cap,) = body.keys() & CAPS
    assert body[cap] > 2000 and body["temperature"] == 0 and format_of(body) == schema
    ours = {"model", "messages", "input", "store", "temperature", "response_format", "text", cap}
    assert body.keys() <= ours


@pytest.mark.parametrize(
    "refusal",
    [
        failure(400, "'response_format' of type 'json_schema' is not supported with this model."),
        failure(400, "Invalid parameter", param="text.format", code="unsupported_parameter"),
        failure(422, "grammar could not be compiled"),
    ],
)
def test_refused_schema_is_left_out_and_that_is_remembered(serve, upstream, refusal):
    upstream.judge = lambda body: refusal if format_of(body) else by_words(body)
    gateway = serve(rag(upstream))
    for _ in range(2):
        assert gateway.chat(messages=MESSAGES).headers["x-guardrail-action"] == "trim"
    assert list(map(format_of, judged(upstream))) == ["check", None, None]
    gateway.chat(messages=MESSAGES, response_format=FORMAT)
    assert "mine" in map(format_of, upstream.requests)


def test_schema_that_the_policy_demands_is_never_left_out(serve, upstream):
    refusal = failure(400, "response_format is not supported", param="response_format")
    upstream.judge = lambda body: refusal if format_of(body) else by_words(body)
    gateway = serve(rag(upstream, {"json_schema": True}))
    for _ in range(2):
        decision = gateway.chat(messages=MESSAGES).json()["guardrail"]
        assert (decision["action"], decision["checked"]) == ("abstain", False)
        assert "judge" in decision["error"] and "400" in decision["error"]
    assert list(map(format_of, judged(upstream))) == ["check", "check"]


def test_one_request_that_the_judge_refuses_does_not_cost_the_others_their_schema(serve, upstream):
    gateway = serve(rag(upstream))
    upstream.judge = lambda body: failure(400, "The image could not be read.")
    assert not gateway.chat(messages=MESSAGES).json()["guardrail"]["checked"]
    upstream.judge = by_words
    gateway.chat(messages=MESSAGES)
    assert format_of(upstream.requests[-1]) == "check"


@pytest.mark.parametrize(
    "overflow",
    [
        failure(400, f"Too much: {MADE_UP}", code="context_length_exceeded"),
        failure(400, f"This model's maximum context length is 4096 tokens. {MADE_UP}"),
        failure(400, "the request exceeds the available context size, try increasing it"),
    ],
)
def test_context_overflow_is_a_failed_check_that_names_the_cause(serve, upstream, overflow):
    upstream.judge = lambda body: overflow
    gateway = serve(rag(upstream))
    response = gateway.chat(messages=MESSAGES)
    decision = response.json()["guardrail"]
    assert (response.status_code, decision["action"], decision["checked"]) == (
        200,
        "abstain",
        False,
    )
    assert "judge" in decision["error"] and "context window" in decision["error"]
    assert KEPT not in response.text and MADE_UP not in response.text
    assert len(judged(upstream)) == 1 and not any(map(is_probe, upstream.requests))
    assert gateway.metric("guardrail_failed_checks_total") == 1


@pytest.mark.parametrize("route", ["chat", "respond"])
def test_text_file_is_a_source_and_an_image_reaches_the_judge(serve, upstream, route):
    data = f"data:text/plain;base64,{base64.b64encode(PASSAGE.encode()).decode()}"
    file, gateway = {"filename": "terms.txt", "file_data": data}, serve(rag(upstream))
    if route == "chat":
        image = {"type": "image_url", "image_url": {"url": PIXEL}}
        parts = [{"type": "file", "file": file}, image, {"type": "text", "text": ASKED}]
    else:
        image = {"type": "input_image", "image_url": PIXEL}
        parts = [{"type": "input_file", **file}, image, {"type": "input_text", "text": ASKED}]
    given = {"messages" if route == "chat" else "input": [{"role": "user", "content": parts}]}
    getattr(gateway, route)(**given)
    body = judged(upstream)[0]
    (source,) = prompt_of(body).sources
    assert "Return postage costs 4 euros." in source.text and data not in json.dumps(body)
    shown = (body.get("messages") or body["input"])[1]["content"][1]
    assert shown["type"] == ("image_url" if "messages" in body else "input_image")
    assert PIXEL in json.dumps(shown)


JUDGES = {
    "verdicts": talkative,
    "no verdicts": lambda body: f"{ASIDE} {REASON} {REPLACEMENT}",
    "an error that quotes": lambda body: failure(
        400, f"Invalid schema: {json.dumps(body)} {REASON}", code="invalid_value", param="messages"
    ),
}


@pytest.mark.parametrize("judge", JUDGES)
@pytest.mark.parametrize(
    "way", [{}, {"stream": "sentences"}, {"mode": "shadow"}, {"mode": "monitor"}], ids=str
)
def test_nothing_of_the_judges_call_leaves_the_gateway(serve, upstream, caplog, judge, way):
    caplog.set_level(logging.DEBUG, "guardrail")
    caplog.set_level(logging.INFO)
    upstream.judge, bot = JUDGES[judge], rag(upstream, **way)
    gateway = serve(bot)
    answers = [gateway.chat(messages=MESSAGES, stream=stream) for stream in (False, True)]
    answers += [gateway.respond(input=MESSAGES, stream=stream) for stream in (False, True)]
    answers.append(gateway.http.post("/v1/check", json={"messages": MESSAGES, "answer": DRAFT}))
    entries = [entry_of(bot, each) for each in answers]
    assert all(
        entry.probes and entry.decision.checked == (judge == "verdicts") for entry in entries
    )
    if judge == "verdicts":
        assert all(entry.parts[-1].reason == REASON for entry in entries)
    answers += [gateway.http.get(f"/v1/decisions/{entry.decision.id}") for entry in entries]
    answers.append(gateway.http.get("/metrics"))
    assert {each.status_code for each in answers} == {200} and "/v1/check" in caplog.text
    shown = caplog.text + "".join(f"{each.headers.raw} {each.text}" for each in answers)
    for text in (REASON, REPLACEMENT, ASIDE, CONTROL, BY_SOURCES[:20], "Return postage"):
        assert text.rstrip(".") not in shown
