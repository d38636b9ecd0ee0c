"""LangChain's chat models in the guard's roles, and the guard's models in LangChain's."""

import asyncio
import subprocess
import sys

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel, FakeListLLM
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser

from guardrail import Guard, ModelError, PolicyError
from guardrail.adapters.langchain import (
    AdapterChatModel,
    GuardedChatModel,
    GuardMiddleware,
    guarded,
)
from guardrail.adapters.langchain.messages import read
from guardrail.testing import confident, guessing
from tests.adapters.langchain.support import (
    DRAFT,
    INPUT,
    PROMPT,
    QUESTION,
    Author,
    asked,
    chat_model,
    decision_of,
    guesses,
    leaks,
    tool_call,
)
from tests.policies import on_disagreement, policy
from tests.upstream import HANG, RESET, Raw, failure, is_probe

PARAPHRASES = "Who is the author of Middlemarch?\nMiddlemarch was written by whom?"


async def test_chat_models_answer_paraphrase_and_take_escalations(upstream):
    weak = guesses()
    replies = {"rewriter": PARAPHRASES, "strong": "George Eliot"}
    upstream.reply = lambda body: replies.get(body["model"]) or weak(body)
    rules = on_disagreement("escalate", to=upstream.model)
    guard = Guard(
        policy({"perturber": "paraphrase", "probes": 2}, rules=rules),
        model=chat_model(upstream),
        paraphraser=chat_model(upstream, "rewriter"),
        escalate_to=chat_model(upstream, "strong"),
    )
    for decision in (guard.ask(QUESTION), await guard.aask(QUESTION)):
        assert (decision.text, decision.model) == ("George Eliot", "mock")
        assert (decision.escalation.model, decision.notes) == ("strong", ())
    assert set(PARAPHRASES.splitlines()) < set(map(asked, upstream.requests))


@pytest.mark.parametrize(
    "model", [FakeListChatModel(responses=["Eliot"]), FakeListLLM(responses=["Eliot"])]
)
def test_model_with_no_temperature_or_seed_works(model):
    assert Guard(policy(), model=model).ask(QUESTION).text == "Eliot"


def test_chain_is_not_a_model(chat):
    with pytest.raises(PolicyError, match="guarded"):
        Guard(policy(), model=PROMPT | chat)


def test_only_known_params_reach_the_model(chat, upstream):
    params = {"max_tokens": 5, "stop": ".", "extra_headers": {"x": "y"}, "model": "dear"}
    Guard(policy(), model=chat).ask(QUESTION, params=params)
    sent = {(b["max_completion_tokens"], *b["stop"], b["model"]) for b in upstream.requests}
    assert sent == {(5, ".", "mock")}


def test_model_from_yaml(upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("LIBRARY_KEY", "test")
    (path := tmp_path / "policy.yaml").write_text(f"""
model:
  provider: langchain
  name: openai:mock
  base_url: {upstream.url}
  api_key_env: LIBRARY_KEY
  params: {{max_tokens: 9}}
detectors: {{inv_entropy: {{perturber: reframe, probes: 2}}}}
""")
    assert Guard(path).ask(QUESTION).text == "Paris"
    assert [body["max_completion_tokens"] for body in upstream.requests] == [9] * 3


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"name": "mystery"}, "provider:model"),
        ({"name": "cohere:command"}, "langchain-cohere"),
        ({"name": "openai:mock", "api_key_env": "UNSET_KEY"}, "set UNSET_KEY"),
    ],
)
def test_model_that_cannot_be_built_says_why(spec, complaint):
    with pytest.raises(PolicyError, match=complaint):
        Guard(policy(model={"provider": "langchain", **spec}))


@pytest.mark.parametrize(
    ("fault", "status", "calls"),
    [
        (failure(429, DRAFT, {"retry-after": "0"}), 429, 2),
        (failure(429, DRAFT, code="insufficient_quota"), 429, 1),
        (failure(401, DRAFT), 401, 1),
        (RESET, None, 2),
        (Raw(f"<html>{DRAFT}</html>"), None, 1),
    ],
)
def test_failed_draft_is_a_typed_error_that_quotes_nothing(chat, upstream, fault, status, calls):
    upstream.reply = lambda body: fault
    with pytest.raises(ModelError) as raised:
        Guard(policy(wait_for_draft=True, limits={"retries": 1}), model=chat).ask(QUESTION)
    error = raised.value
    assert (error.status, len(upstream.requests)) == (status, calls)
    assert not leaks(str(error), vars(error), error.__context__)


def test_retry_after_is_passed_on(chat, upstream):
    upstream.reply = lambda body: failure(429, headers={"retry-after": "90"})
    with pytest.raises(ModelError) as raised:
        Guard(policy(), model=chat).ask(QUESTION)
    assert raised.value.retry_after == 90


@pytest.mark.parametrize("param", ["temperature", "seed"])
def test_rejected_setting_is_left_out_from_then_on(chat, upstream, param):
    rejection = failure(400, f"Unsupported parameter: '{param}'")
    upstream.reply = lambda body: rejection if param in body else "Eliot"
    guard = Guard(policy(), model=chat)
    assert guard.ask(QUESTION).calls == len(upstream.requests) > 5
    again = guard.ask(QUESTION)
    assert (again.calls, again.notes) == (5, (f"mock rejects {param}, so it was left out",))


async def test_hanging_probes_end_in_on_error_and_are_cancelled(chat, upstream):
    upstream.reply = lambda body: HANG if is_probe(body) else "Eliot"
    guard = Guard(policy({"probes": 1}, deadline_seconds=3), model=chat)
    decision = await guard.acheck(QUESTION, "Eliot")
    assert (decision.action, decision.checked) == ("abstain", False)
    for _ in upstream.requests:
        assert await asyncio.to_thread(upstream.hung_up.acquire, timeout=60)


@pytest.mark.parametrize(
    ("metadata", "truncated", "refused"),
    [
        ({"stop_reason": "max_tokens"}, True, False),
        ({"finish_reason": "MAX_TOKENS"}, True, False),
        ({"done_reason": "length"}, True, False),
        ({"incomplete_details": {"reason": "max_output_tokens"}}, True, False),
        ({"stop_reason": "refusal"}, False, True),
        ({"finish_reason": "SAFETY"}, False, True),
        ({"stopReason": "end_turn"}, False, False),
    ],
)
def test_each_providers_way_to_end_is_understood(metadata, truncated, refused):
    answer = read(AIMessage("x", response_metadata=metadata))
    assert (answer.finish_reason == "length", answer.refused) == (truncated, refused)


@pytest.mark.parametrize(("script", "action"), [(confident, "allow"), (guessing, "abstain")])
def test_scripted_model_plays_its_part_in_a_chain(guard, script, action):
    chain = PROMPT | AdapterChatModel(model=script("Eliot")) | StrOutputParser()
    assert chain.invoke(INPUT) == "Eliot"
    assert guarded(chain, guard).as_decision().invoke(INPUT).action == action


def test_euq_reads_a_local_model_in_every_wrapper():
    from guardrail.adapters.transformers import TransformersModel

    local = TransformersModel("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    chat = AdapterChatModel(model=local, max_tokens=2)
    guard = Guard({"detectors": {"euq": {}}, "deadline_seconds": 600})
    agent = create_agent(chat, middleware=[GuardMiddleware(guard)])
    decisions = [
        guarded(chat | StrOutputParser(), guard).as_decision().invoke(QUESTION).model_dump(),
        decision_of(next(GuardedChatModel(model=chat, guard=guard).stream(QUESTION))),
        decision_of(agent.invoke({"messages": [QUESTION]})["messages"][-1]),
        guard.using(chat).ask(QUESTION).model_dump(),
    ]
    for decision in decisions:
        assert (decision["calls"], decision["truncated"], decision["model"]) == (
            1,
            True,
            local.name,
        )
        assert decision["signals"]["conflict"] == pytest.approx(decisions[0]["signals"]["conflict"])


def test_tools_of_a_request_are_bound(chat, upstream):
    upstream.reply = lambda body: tool_call("Author", name="Eliot")
    params = chat.bind_tools([Author], tool_choice="Author").kwargs
    decision = Guard(policy(), model=chat).ask(QUESTION, params=params)
    assert (decision.checked, decision.tool_calls[0].name) == (True, "Author")
    assert all(params.items() <= body.items() for body in upstream.requests)


def test_only_the_middleware_needs_the_extra():
    code = """
import sys
sys.modules.update(dict.fromkeys(["langchain", "langgraph", "torch"]))
from guardrail.adapters.langchain import GuardedChatModel, guarded
policy = {"detectors": {"inv_entropy": {"perturber": "reframe", "checker": "words"}}}
print(guarded(lambda question: "Eliot", policy).invoke("Who wrote Middlemarch?"))
from guardrail.adapters.langchain import GuardMiddleware
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "Eliot\n"
    assert 'pip install "uncertainty-guardrail[langchain]"' in result.stderr
