"""The provider anthropic, against a loopback API that checks signatures and keeps a cache."""

import re
import time

import pytest

from guardrail import Guard, InputError, ModelError, Policy, PolicyError, Request
from guardrail.adapters.anthropic import AnthropicModel
from guardrail.values.answer import ToolCall, Usage
from tests.adapters import shop
from tests.adapters.shop import ASKED, PAGE, QUESTION, REFUND, RIGHT, WRONG, leaks
from tests.claude import Claude, blocks_of, error, prompt_of, text, thinking, tool_use
from tests.policies import policy
from tests.upstream import Events, Raw

MARK = {"anthropic": {"cache_control": {"type": "ephemeral"}}}
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 2000}}
DOCUMENT = {
    "type": "document",
    "source": {"type": "text", "media_type": "text/plain", "data": PAGE},
    "citations": {"enabled": True},
}
CITED = {"type": "char_location", "cited_text": PAGE, "document_index": 0}


@pytest.fixture
def claude():
    with Claude() as server:
        server.judges = shop.verdicts
        yield server


@pytest.fixture
def model(claude):
    return AnthropicModel("claude", base_url=claude.url)


def rag(claude, **params):
    return Guard(Policy.load("rag").document() | {"model": claude.model | {"params": params}})


async def whole(model, request):
    return await model.generate(request)


async def streamed(model, request):
    *pieces, answer = [item async for item in model.stream(request)]
    assert "".join(piece.text for piece in pieces) == answer.text
    return answer


def test_wrong_answer_is_mended_by_the_same_model(claude):
    claude.says = lambda body: [thinking("Zebedee would know."), text(WRONG)]
    decision = rag(claude, **THINKS).ask(ASKED)
    assert (decision.text, decision.calls, leaks(decision), claude.refusals) == (RIGHT, 3, [], [])
    draft, *judging = claude.requests
    assert (draft["system"], draft["max_tokens"]) == ([text(PAGE)], 10_192)
    assert all(prompt_of(each) and "thinking" not in each for each in judging)
    path, headers = claude.heads[0]
    assert (path, "anthropic-version" in headers) == ("/v1/messages", True)


def test_key_comes_from_the_environment_and_is_in_no_error(claude, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    with pytest.raises(PolicyError, match="set ANTHROPIC_API_KEY"):
        AnthropicModel("claude")._key()
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-secret")
    claude.says = lambda body: error(401, "authentication_error", "invalid key sk-secret")
    guard = rag(claude)
    with pytest.raises(ModelError, match="401; check the key") as raised:
        guard.ask(ASKED)
    assert "sk-secret" in str(claude.heads[0][1])
    assert "sk-secret" not in repr(guard.audit.get(raised.value.decision_id))


@pytest.mark.parametrize("ask", [whole, streamed])
async def test_blocks_become_one_answer_and_keep_their_citations(claude, model, ask):
    said = [text("It costs "), text("5 euros.", citations=[CITED]), tool_use("refund", amount=5)]
    claude.says = lambda body: [thinking("Let me see."), *said]
    asked = [{"role": "user", "content": [DOCUMENT, text(QUESTION)]}]
    answer = await ask(model, Request.of(asked, params={"tools": [REFUND]}))
    assert (answer.text, answer.finish_reason) == ("It costs 5 euros.", "tool_calls")
    assert answer.tool_calls == (ToolCall("refund", '{"amount": 5}', "toolu_1"),)
    assert answer.native["anthropic"]["content"][1:] == said
    assert claude.requests[0]["messages"] == asked


async def test_chat_settings_and_turns_are_translated(claude, model):
    calls = shop.refunds(1, 2).body["choices"][0]["message"]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    results = [
        {"role": "tool", "tool_call_id": "call_0", "content": [image]},
        {"role": "tool", "tool_call_id": "call_1", "content": "", "anthropic": {"is_error": True}},
    ]
    params = {"tools": [REFUND], "tool_choice": "required", "parallel_tool_calls": False}
    params |= {"stop": "END", "max_completion_tokens": 9, "seed": 1, "logprobs": True, "user": "u"}
    params |= {"anthropic": {"top_k": 5, "betas": ["one", "two"]}}
    answer = await model.generate(Request.of([*ASKED, calls, *results], params=params))
    [body] = claude.requests
    assert [turn["role"] for turn in body["messages"]] == ["user", "assistant", "user"]
    shown, failed = body["messages"][2]["content"]
    assert (shown["content"][0]["source"]["data"], failed["is_error"]) == ("AAAA", True)
    assert body["tool_choice"] == {"type": "any", "disable_parallel_tool_use": True}
    assert (body["stop_sequences"], body["max_tokens"], body["top_k"]) == (["END"], 9, 5)
    assert claude.heads[0][1]["anthropic-beta"] == "one,two"
    assert answer.notes == ("claude rejects logprobs, so it was left out",)


async def test_cache_reads_and_writes_are_input_tokens(model):
    request = Request.of([{"role": "system", "content": [text(PAGE) | MARK]}, ASKED[1]])
    assert (await model.generate(request)).usage == Usage(200, 10, 0, 100)
    assert (await streamed(model, request)).usage == Usage(200, 10, 100, 0)


async def test_tokens_of_a_compaction_are_counted(claude, model):
    own = {"input_tokens": 10, "output_tokens": 5}
    steps = [{"type": "compaction", "input_tokens": 900, "output_tokens": 70}]
    usage = own | {"iterations": [*steps, own | {"type": "message"}]}
    claude.says = lambda body: Raw({"content": [text("Hi")], "stop_reason": "", "usage": usage})
    assert (await model.generate(Request.of(QUESTION))).usage == Usage(910, 75)


def test_cache_reads_and_writes_have_their_own_prices(claude):
    price = {"input": 3e6, "cache_write": 3.75e6, "cached_input": 0.3e6, "output": 15e6}
    guard = Guard(Policy.load("rag").replace(model=claude.model, prices={"claude": price}))
    claude.says = lambda body: RIGHT
    asked = [{"role": "system", "content": [text(PAGE) | MARK]}, ASKED[1]]
    costs = [guard.ask(asked).cost.draft for _ in ("written", "read")]
    assert costs == pytest.approx([300 + 375 + 150, 300 + 30 + 150])


MARKED = [
    {"role": "system", "content": [text("Be brief.") | MARK]},
    {"role": "user", "content": [text("Who wrote Emma?") | MARK]},
]


def of_probes(claude, kind):
    return [each[f"cache_{kind}_input_tokens"] for each in claude.usages[1:]]


def test_probes_wait_for_the_drafts_cache_and_only_read_it(claude):
    def says(body):
        if "cache_control" in body:  # the draft, which probes would overtake
            time.sleep(0.2)
        return "Austen"

    claude.says = says
    Guard(policy(model=claude.model)).ask(MARKED, params=MARK)
    assert (of_probes(claude, "creation"), of_probes(claude, "read")) == ([0] * 4, [100] * 4)


@pytest.mark.parametrize("whose", ["request", "model"])
def test_probes_run_no_hosted_tool_and_fill_no_cache_of_their_own(claude, whose):
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    params = {"tools": [hosted, REFUND | MARK], "mcp_servers": [{"name": "crm"}]}
    own, given = (params, {}) if whose == "model" else ({}, params)
    Guard(policy(model=claude.model | {"params": own})).ask(MARKED, params=given)
    draft, *probes = claude.requests
    assert "web_search" in str(draft) and "mcp_servers" in draft
    assert not re.search("web_search|mcp_servers|cache_control", str(probes))
    assert of_probes(claude, "creation") == [0] * 4


def test_judge_reads_a_document_without_its_cache_mark(claude):
    claude.says = lambda body: [text("It costs "), text("5 euros.", citations=[CITED])]
    content = [DOCUMENT | MARK["anthropic"], text(QUESTION)]
    decision = rag(claude).ask([{"role": "user", "content": content}])
    assert (decision.text, decision.action) == ("It costs 5 euros.", "allow")
    assert [each["cache_creation_input_tokens"] for each in claude.usages] == [100, 0]


def clerk(body):
    last = blocks_of(body)[-1]
    if last["type"] != "tool_result":
        return [thinking("Zebedee says so."), tool_use("refund", amount=849)]
    if "refunded" in str(last):
        return [thinking("Done."), text("I refunded 84.90 euros.")]
    return [thinking("I misread it."), tool_use("refund", "toolu_2", amount=84.9)]


@pytest.mark.parametrize("is_remembered", [True, False], ids=["same process", "another"])
async def test_thinking_survives_a_retried_call(claude, monkeypatch, is_remembered):
    claude.says, guard, params = clerk, rag(claude, **THINKS), {"tools": [REFUND]}
    result = await guard.run(Request.of(ASKED, params=params))
    assert (result.decision.retried, leaks(result.decision), claude.refusals) == (True, [], [])
    if not is_remembered:
        monkeypatch.setattr("guardrail.adapters.anthropic.model._withheld", {})
    turn = result.answer.native["choices"][0]["message"]
    done = {"role": "tool", "tool_call_id": "toolu_2", "content": "refunded"}
    decision = await guard.aask([*ASKED, turn, done], params=params)
    assert decision.text == "I refunded 84.90 euros."
    kinds = [block["type"] for block in blocks_of(claude.requests[-2])[1:]]
    assert kinds.count("thinking") == (2 if is_remembered else 0)
    assert (bool(claude.refusals), bool(decision.notes)) == (not is_remembered,) * 2


async def test_probe_leaves_out_thinking_that_its_rewording_would_break(claude, model):
    claude.says = clerk
    request = Request.of(ASKED, params={"tools": [REFUND], **THINKS})
    done = {"role": "tool", "tool_call_id": "toolu_1", "content": "refunded"}
    turns = [*ASKED, (await model.generate(request)).as_message(), done]
    await model.generate(Request.of(turns, params=request.params).as_probe("Well?", temperature=0))
    assert claude.refusals == []


def test_what_a_hosted_tool_found_is_a_source(claude):
    found = {"type": "web_fetch_tool_result", "tool_use_id": "srv_1", "content": {"data": PAGE}}
    claude.says = lambda body: [found, text(RIGHT)]
    assert rag(claude).ask(QUESTION).action == "allow"
    assert PAGE[:20] in str(claude.requests[1]["messages"])


@pytest.mark.parametrize(
    ("reason", "ours", "refused"),
    [
        ("max_tokens", "length", False),
        ("pause_turn", "length", False),
        ("model_context_window_exceeded", "length", False),
        ("stop_sequence", "stop", False),
        ("refusal", "content_filter", True),
    ],
)
async def test_stop_reasons(claude, model, reason, ours, refused):
    start = {"type": "content_block_start", "index": 0, "content_block": text("Hm")}
    end = {"type": "message_delta", "delta": {"stop_reason": reason}}
    claude.says = lambda body: Events([start, end])
    answer = await streamed(model, Request.of(QUESTION))
    assert (answer.finish_reason, answer.refused) == (ours, refused)


@pytest.mark.parametrize(
    ("reply", "status", "code", "retryable"),
    [
        (error(529, "overloaded_error", "Overloaded"), 529, None, True),
        (Events([error(0, "overloaded_error", "Zebedee").body]), 529, None, True),
        (Events([{"type": "message_start", "message": {}}]), 502, None, True),
        (error(400, "x", "prompt is too long: 9 > 8"), 400, "context_length_exceeded", False),
    ],
)
async def test_errors(claude, model, reply, status, code, retryable):
    claude.says = lambda body: reply
    with pytest.raises(ModelError) as raised:
        await streamed(model, Request.of(QUESTION))
    failure = raised.value
    assert (failure.status, failure.code, failure.retryable) == (status, code, retryable)
    assert leaks(str(failure)) == []


async def test_tokens_are_counted_without_an_answer(claude, model):
    assert await model.count_tokens(Request.of(ASKED, params={"max_tokens": 5})) == 2
    assert "max_tokens" not in claude.requests[0]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "tool", "content": "no id"},
        {"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"arguments": "{"}}]},
    ],
)
async def test_what_the_api_cannot_take_is_refused_before_a_call(claude, model, message):
    with pytest.raises(InputError):
        await model.generate(Request.of([*ASKED, message]))
    assert claude.requests == []


async def test_function_cannot_turn_into_a_hosted_tool(claude, model):
    tool = {"type": "function", "function": {"name": "web_search", "type": "web_search_20250305"}}
    await model.generate(Request.of(QUESTION, params={"tools": [tool]}))
    assert "type" not in claude.requests[0]["tools"][0]
