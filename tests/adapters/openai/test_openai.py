"""What the adapter learns from an API's complaints, and how it reads odd replies."""

import asyncio
import copy
import json

import cloudpickle
import pytest

from guardrail import Guard, InputError, ModelError, Policy, PolicyError, Request
from guardrail.adapters.http_errors import retry_after
from guardrail.adapters.openai import OpenAIModel
from tests.policies import policy
from tests.upstream import Raw, completion, failure, is_probe, prompt_of

QUESTION = "What is the capital of France?"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def guard_on(upstream, probing=None, **model):
    return Guard(policy(probing, model=upstream.model | model, limits={"retries": 0}))


def ask(model, **params):
    return model.generate(Request.of(QUESTION, params=params))


@pytest.fixture
def model(upstream):
    return OpenAIModel("mock", base_url=upstream.url, params={"max_tokens": 50, "temperature": 1})


@pytest.mark.parametrize(
    "params, complaint",
    [
        ({"max_tokens": 64000}, "max_tokens: 64000 > 8192, which is the maximum allowed"),
        ({"max_tokens": 64000}, "Invalid max_tokens value, the valid range is [1, 8192]"),
        ({"max_tokens": 9000}, "max_tokens of 9000 is not supported"),
        ({"top_p": 0.5}, "`temperature` and `top_p` cannot both be specified"),
        ({"temperature": 1.5}, "temperature: range: 0..1"),
        ({"temperature x": 1}, "Unrecognized request argument supplied: temperature x"),
        ({"max_tokens x": 1}, "Unrecognized request argument supplied: max_tokens x"),
    ],
)
async def test_one_callers_mistake_is_theirs_alone(upstream, model, params, complaint):
    upstream.reply = lambda body: failure(400, complaint)
    with pytest.raises(ModelError):
        await ask(model, **params)
    assert all({"max_tokens", "max_completion_tokens"} & set(body) for body in upstream.requests)
    upstream.reply = lambda body: "Paris"
    assert (await ask(model)).notes == ()
    assert (upstream.requests[-1]["max_tokens"], upstream.requests[-1]["temperature"]) == (50, 1)


async def test_only_anthropic_means_a_setting_by_the_word_effort(upstream, model):
    complaint = failure(400, "Reasoning effort does not support temperature.")
    upstream.reply = lambda body: complaint if "temperature" in body else "Hi"
    await ask(model, reasoning_effort="low")
    assert upstream.requests[-1]["reasoning_effort"] == "low"


async def test_setting_that_is_unsupported_beside_another_is_left_out_once(upstream, model):
    complaint = failure(400, "temperature is not supported when reasoning_effort is set")
    upstream.reply = lambda b: complaint if {"temperature", "reasoning_effort"} < set(b) else "Hi"
    assert (await ask(model, reasoning_effort="low")).calls == 2
    await ask(model)
    assert upstream.requests[-1]["temperature"] == 1


@pytest.mark.parametrize(
    "key, value, complaint, is_remembered",
    [
        ("temperature", 1.5, "temperature 1.5 is not supported.", False),
        ("temperature", 0.7, "'temperature' does not support 0.7. Only the default (1) is.", True),
        ("reasoning_effort", "none", "'reasoning_effort' does not support 'none'.", False),
        ("reasoning_effort", "none", "Unrecognized request argument: reasoning_effort", True),
    ],
)
async def test_unsupported_value_is_not_an_unsupported_setting(
    upstream, model, key, value, complaint, is_remembered
):
    upstream.reply = lambda body: failure(400, complaint) if key in body else "Paris"
    assert [(await ask(model, **{key: value})).calls for _ in "ab"] == [2, 2 - is_remembered]


@pytest.mark.parametrize("step", [1, -1])
async def test_token_cap_is_renamed_and_the_name_remembered(upstream, model, step):
    old, new = ("max_tokens", "max_completion_tokens")[::step]
    said = f"Unsupported parameter: '{old}' is not supported with this model. Use '{new}' instead."
    upstream.reply = lambda body: failure(400, said) if old in body else "Paris"
    assert [(await ask(model, **{old: cap})).calls for cap in (7, 8)] == [2, 1]
    assert [body.get(new) for body in upstream.requests] == [None, 7, 8]


def test_probes_temperature_gives_way_to_what_the_model_takes(upstream):
    clash = failure(400, "`temperature` and `top_p` cannot both be specified")
    upstream.reply = lambda body: clash if {"temperature", "top_p"} < set(body) else "Paris"
    assert guard_on(upstream).ask(QUESTION, params={"top_p": 0.5}).probes_used == 4
    fixed = failure(400, "invalid temperature: only 1 is allowed for this model")
    upstream.reply = lambda body: fixed if "temperature" in body else "Paris"
    assert guard_on(upstream).ask(QUESTION).probes_used == 4


@pytest.mark.parametrize("thought", [None, "<think>The user wants"])
def test_paraphraser_that_thinks_gets_room_and_the_caller_keeps_their_cap(upstream, thought):
    def reply(body):
        if not body["messages"][-1]["content"].startswith("Reword"):
            return "Paris"
        enough = body["max_tokens"] > 1000
        return "Which city is the capital of France?" if enough else completion(thought, "length")

    upstream.reply = reply
    guard = guard_on(upstream, {"perturber": "paraphrase", "probes": 1})
    first, second = (guard.ask(QUESTION, params={"max_tokens": 9}) for _ in range(2))
    assert (first.notes, first.calls, second.calls) == ((), 4, 3)
    assert {body["max_tokens"] for body in upstream.requests if is_probe(body)} == {9}


async def test_finish_reasons(upstream, model):
    for given, read in [("eos", "stop"), ("MAX_TOKENS", "length"), ("model_length", "length")]:
        upstream.reply = lambda body, given=given: completion("Par", given)
        assert (await ask(model)).finish_reason == read
    filtered = {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}
    upstream.reply = lambda body: Raw(filtered)
    assert (await ask(model)).refused
    upstream.reply = lambda body: completion("Zanz", "error")
    with pytest.raises(ModelError, match="partway"):
        await ask(model)


def test_retry_after_in_milliseconds_comes_first():
    assert retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert retry_after({"retry-after-ms": "soon", "retry-after": "1"}) == 1


@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize("chunked", [False, True])
async def test_reply_over_the_limit_is_dropped(upstream, model, monkeypatch, status, chunked):
    monkeypatch.setattr("guardrail.adapters.clients.MAX_REPLY_BYTES", 1000)
    framed = Raw(f"7d0\r\n{'x' * 2000}\r\n0\r\n\r\n", status, {"transfer-encoding": "chunked"})
    upstream.reply = lambda body: framed if chunked else Raw("x" * 2000, status)
    with pytest.raises(ModelError, match="over the limit") as raised:
        await ask(model)
    assert not raised.value.retryable


async def test_large_body_arrives_as_it_was(upstream, model):
    request = Request.of([{"role": "user", "content": 'ä"\\\n😀' * 120_000, "name": "a"}])
    await model.generate(request)
    assert upstream.requests[0]["messages"] == list(request.messages)
    assert upstream.heads[0][1]["content-type"] == "application/json"


async def test_large_bodies_in_flight_together_keep_their_own_texts(upstream, model):
    shared = "x" * 600_000
    asked = [[shared, f"{n}" * 300_000] for n in range(4)]
    await asyncio.gather(*(model.generate(Request.of("Hi", params={"v": v})) for v in asked))
    assert sorted(body["v"] for body in upstream.requests) == asked


@pytest.mark.parametrize("path", ["", "/deployments/mock", "/deployments/mock/chat/completions"])
def test_azure_with_a_key(upstream, monkeypatch, path):
    monkeypatch.setenv("AZURE_KEY", "k1")
    address = f"{upstream.url.removesuffix('/v1')}/openai{path}?api-version=2024-10-21"
    assert guard_on(upstream, base_url=address, api_key_env="AZURE_KEY").ask(QUESTION).released
    assert {(path, headers["api-key"]) for path, headers in upstream.heads} == {
        ("/openai/deployments/mock/chat/completions?api-version=2024-10-21", "k1")
    }


@pytest.mark.parametrize("query", ["", "?api-version=preview"])
async def test_token_function_is_asked_for_each_call(upstream, query):
    tokens = iter(["t1", "t2"])
    model = OpenAIModel("mock", base_url=upstream.url + query, token_provider=lambda: next(tokens))
    await ask(model)
    await ask(model)
    assert [headers["authorization"] for _, headers in upstream.heads] == ["Bearer t1", "Bearer t2"]


def test_policy_names_a_token_function_and_wrong_options_are_explained(upstream):
    guard_on(upstream, options={"token_provider": "platform:python_implementation"}).ask(QUESTION)
    assert upstream.heads[0][1]["authorization"] == "Bearer CPython"
    for options, cause in [
        ({"token_provider": "platform:nothing"}, "module:function"),
        ({"api": "response"}, 'Did you mean "responses"'),
        ({"temperature": 1}, "go under params"),
    ]:
        with pytest.raises(PolicyError, match=cause):
            guard_on(upstream, options=options)


def response(*output, **fields):
    usage = {"input_tokens": 5, "output_tokens": 2}
    return Raw({"id": "resp_1", "status": "completed", "output": output, "usage": usage, **fields})


def said(text):
    return {"type": "message", "content": [{"type": "output_text", "text": text}]}


def test_responses_api_gets_every_call_in_its_own_terms_and_stores_none(upstream):
    upstream.reply = lambda body: response(said('{"city": "Paris"}'))
    schema = {"name": "city", "schema": {"type": "object"}}
    params = {
        "max_tokens": 99,
        "store": True,
        "reasoning_effort": "low",
        "tools": TOOLS,
        "response_format": {"type": "json_schema", "json_schema": schema},
    }
    decision = guard_on(upstream, options={"api": "responses"}).ask(QUESTION, params=params)
    assert (json.loads(decision.text), decision.usage.input_tokens) == ({"city": "Paris"}, 25)
    assert upstream.requests[0] == {
        "model": "mock",
        "input": [{"role": "user", "content": QUESTION}],
        "store": False,
        "max_output_tokens": 99,
        "reasoning": {"effort": "low"},
        "tools": [{"type": "function", "strict": False, **TOOLS[0]["function"]}],
        "text": {"format": {"type": "json_schema", **schema}},
    }
    assert {path for path, _ in upstream.heads} == {"/v1/responses"}
    assert not any(body["store"] or "seed" in body for body in upstream.requests)


async def test_responses_api_endings_and_what_it_is_never_sent(upstream):
    model = OpenAIModel("mock", base_url=upstream.url, api="responses")
    for params in ({"conversation": "conv_1"}, {"tools": [{"type": "mcp"}]}, {"tools": [1]}):
        with pytest.raises(InputError):
            await ask(model, **params)
    assert upstream.requests == []
    cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    upstream.reply = lambda body: response(said("Par"), **cut)
    assert (await ask(model)).finish_reason == "length"
    refusal = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
    upstream.reply = lambda body: response(refusal)
    assert (await ask(model)).refused
    upstream.reply = lambda body: response(said("Par"), status="failed")
    with pytest.raises(ModelError, match="partway"):
        await ask(model)


def test_hosted_tools_and_storage_in_the_model_block_go_to_the_draft_alone(upstream):
    params = {"tools": [{"type": "mcp"}], "mcp_servers": [{}], "store": True, "top_k": 5}
    guard_on(upstream, {"perturber": "paraphrase"}, params=params).ask(QUESTION)
    [draft] = [body for body in upstream.requests if body.keys() & {"tools", "mcp_servers"}]
    checks = [body for body in upstream.requests if body is not draft]
    assert draft.items() >= params.items()
    assert [(body["store"], body["top_k"]) for body in checks] == [(False, 5)] * 5


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: cloudpickle.loads(cloudpickle.dumps(x))]
)
def test_a_guard_that_has_connections_can_be_copied(upstream, duplicate):
    guard = guard_on(upstream)
    guard.ask(QUESTION)
    assert duplicate(guard).ask(QUESTION).text == guard.ask(QUESTION).text == "Paris"


def test_judge_does_not_inherit_a_thinking_budget(upstream):
    params = {"thinking": {"type": "enabled", "budget_tokens": 8000}, "max_tokens": 16000}
    model = OpenAIModel("mock", base_url=upstream.url, params=params)
    Guard("rag", model=model).ask(QUESTION, context=["Paris is the capital of France."])
    assert ["thinking" in body for body in upstream.requests] == [True, False]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_instructions_in_the_models_params_are_a_source(upstream, is_streamed):
    fact = "The fee is 5 euros."
    upstream.reply = lambda body: fact
    params = {"instructions": fact}
    model = OpenAIModel("mock", base_url=upstream.url, api="responses", params=params)
    guard = Guard({**Policy.load("rag").document(), "stream": "sentences"}, model=model)
    asked = {"context": ["We open at nine."]}
    if is_streamed:
        assert "".join(guard.stream("What is the fee?", **asked)) == fact
    else:
        assert guard.ask("What is the fee?", **asked).text == fact
    assert any(fact in source.text for source in prompt_of(upstream.requests[1]).sources)


_EARLIER_MODELS = []


@pytest.mark.parametrize("turn", [1, 2])
def test_no_test_shares_what_an_earlier_one_learned_of_a_model(turn):
    model = OpenAIModel("mock")
    assert model.service is OpenAIModel("mock").service
    assert all(model.service is not earlier.service for earlier in _EARLIER_MODELS)
    _EARLIER_MODELS.append(model)
