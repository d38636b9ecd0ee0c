"""A real LiteLLM proxy on loopback. `make test-litellm` runs this in an environment of its own."""

import json
import os
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from itertools import filterfalse
from pathlib import Path

import httpx2
import openai
import pytest

from guardrail import Policy
from guardrail.audit import AuditLog, Filter
from tests.adapters import shop
from tests.adapters.shop import ASKED, INVENTED, REFUND, RIGHT, WRONG, leaks
from tests.upstream import RESET, Raw, Upstream, chunks, completion, failure, is_judging, response

pytestmark = pytest.mark.skipif(not find_spec("litellm"), reason="run `make test-litellm`")
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

KEY = "sk-only-for-this-test-proxy"
OFFLINE = {
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "true",
    "LITELLM_LOCAL_BLOG_POSTS": "true",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "true",
}
VARIANTS = {
    "rag": {},
    "sentences": {"stream": "sentences"},
    "monitor": {"mode": "monitor"},
    "shadow": {"mode": "shadow"},
}


def config(url, folder):
    def deployment(name, model, **settings):
        own = {"model": f"openai/{model}", "api_base": url, "api_key": f"key-{model}"}
        return {"model_name": name, "litellm_params": own | settings}

    def guardrail(name, changes):
        path = folder / f"{name}.yaml"
        path.write_text(json.dumps(Policy.load("rag").document() | changes))
        own = {"guardrail": "guardrail.adapters.litellm.HallucinationGuardrail"}
        own |= {"mode": "post_call", "policy": str(path) if changes else "rag"}
        return {"guardrail_name": name, "litellm_params": own}

    return {
        "model_list": [
            deployment("shop", "one"),
            deployment("shop", "two"),
            deployment("flaky", "down"),
            deployment("spare", "three"),
            deployment("any/*", "*"),
            deployment("guarded", "four", guardrails=["rag"], stop=["END"]),
        ],
        "router_settings": {"num_retries": 0, "fallbacks": [{"flaky": ["spare"]}]},
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": KEY},
        "guardrails": [guardrail(*each) for each in VARIANTS.items()],
    }


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("litellm")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = f"sqlite:///{folder / 'audit.db'}"
    with Upstream() as upstream, (folder / "output").open("w") as output:
        (folder / "config.yaml").write_text(json.dumps(config(upstream.url, folder)))
        command = [Path(sys.executable).with_name("litellm"), "--config", "config.yaml"]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        variables = os.environ | OFFLINE | {"GUARDRAIL_AUDIT_URL": log}
        variables["OPENAI_BASE_URL"] = "http://127.0.0.1:9/v1"
        proxy = subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output)
        try:
            while not is_listening(port):
                assert proxy.poll() is None, (folder / "output").read_text()
                time.sleep(0.2)
            url = f"http://127.0.0.1:{port}/v1"
            yield openai.OpenAI(base_url=url, api_key=KEY, max_retries=0), upstream, AuditLog(log)
        finally:
            proxy.terminate()
            proxy.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def upstream(running):
    server = running[1]
    server.requests, server.heads = [], []
    server.reply, server.judge = lambda body: RIGHT, shop.judge
    return server


@pytest.fixture
def ask(running, upstream):
    """Returns the message, the decision, and all that the client was sent."""

    def ask(stream=False, guardrails=("rag",), model="shop", messages=ASKED, **fields):
        extra = {"guardrails": list(guardrails)} if guardrails else {}
        asked = {"model": model, "messages": messages, "extra_body": extra, **fields}
        if not stream:
            reply = running[0].chat.completions.create(**asked)
            return reply.choices[0].message, reply.model_extra.get("guardrail"), reply
        with running[0].chat.completions.stream(**asked) as events:
            seen = [event.chunk for event in events if event.type == "chunk"]
            message = events.get_final_completion().choices[0].message
        decisions = [each.guardrail for each in seen if "guardrail" in each.model_extra]
        return message, next(iter(decisions), None), seen

    return ask


@either_way
def test_right_answer_is_served_and_logged(ask, running, stream):
    labels = {"guardrail_user": "u17", "guardrail_tags": {"app": "shop"}}
    message, decision, _ = ask(stream, metadata=labels)
    assert (message.content, decision["action"], decision["calls"]) == (RIGHT, "allow", 2)
    assert [each["message"] for each in decision["citations"]] == [0, 0]
    entry = running[2].get(decision["id"])
    assert (entry.draft, entry.user, entry.tags) == (RIGHT, "u17", {"app": "shop"})
    assert "key-" not in repr(entry) and KEY not in repr(entry)


@pytest.mark.parametrize(("stream", "name"), [(False, "rag"), (True, "rag"), (True, "sentences")])
def test_wrong_answer_is_mended(ask, upstream, stream, name):
    upstream.reply = lambda body: WRONG
    message, decision, seen = ask(stream, [name])
    assert (message.content, decision["action"], leaks(seen)) == (RIGHT, "revise", [])


@either_way
def test_invention_is_withheld_with_its_reasoning(ask, upstream, stream):
    upstream.reply = lambda body: INVENTED if stream else completion(INVENTED, reasoning=INVENTED)
    message, decision, seen = ask(stream)
    assert (message.content, decision["released"], leaks(seen)) == (decision["message"], False, [])


@either_way
def test_tool_loop_with_a_call_that_is_sent_back(ask, upstream, stream):
    upstream.reply = shop.clerk(reasoning_content="Zebedee would know.")
    message, decision, seen = ask(stream, tools=[REFUND])
    [call] = message.tool_calls
    assert (call.function.arguments, decision["retried"]) == ('{"amount": 84.9}', True)
    assert leaks(seen) == []
    function = {"name": "refund", "arguments": call.function.arguments}
    turn = {"role": "assistant", "tool_calls": [{"id": call.id, "function": function}]}
    turn["tool_calls"][0]["type"] = "function"
    result = {"role": "tool", "tool_call_id": call.id, "content": "refunded"}
    message, _, _ = ask(stream, messages=[*ASKED, turn, result], tools=[REFUND])
    assert message.content == "I refunded 84.90 euros."
    assert upstream.requests[-2]["messages"][2]["reasoning_content"] == "Zebedee would know."


def test_call_that_stays_wrong_is_withheld(ask, upstream):
    upstream.reply = shop.clerk(first=(84.9, 849), second=(84.9, 849))
    message, decision, seen = ask(tools=[REFUND])
    assert (message.tool_calls, decision["released"], leaks(seen)) == (None, False, [])


@pytest.mark.parametrize(("stream", "name"), [(False, "rag"), (True, "rag"), (True, "sentences")])
@pytest.mark.parametrize("model", ["shop", "shop", "flaky", "any/five"])
def test_judge_is_the_deployment_that_answered(ask, upstream, model, stream, name):
    upstream.reply = lambda body: failure(500) if body["model"] == "down" else RIGHT
    _, decision, _ = ask(stream, [name], model=model)
    *_, draft = filterfalse(is_judging, upstream.requests)
    judges = {each["model"] for each in filter(is_judging, upstream.requests)}
    assert judges == {draft["model"]} == {decision["model"]}
    assert len({headers["authorization"] for _, headers in upstream.heads[-2:]}) == 1


@either_way
def test_guardrail_of_a_model_runs_once_and_its_settings_spare_the_judge(ask, upstream, stream):
    _, decision, _ = ask(stream, guardrails=(), model="guarded")
    draft, judging = upstream.requests
    assert (decision["action"], draft["stop"], judging.get("stop")) == ("allow", ["END"], None)


@either_way
@pytest.mark.parametrize("mode", ["monitor", "shadow"])
def test_watching_changes_nothing(ask, upstream, running, mode, stream):
    upstream.reply = lambda body: WRONG
    assert ask(stream, [mode], user=(user := f"{mode} {stream}"))[0].content == WRONG
    assert [entry.decision.mode for entry in running[2].entries(Filter(user=user))] == [mode]
    while not any(map(is_judging, upstream.requests)):
        time.sleep(0.05)
    assert ask(stream, [mode], n=2)[0].content == WRONG


def test_usage_is_streamed_only_if_asked_for(ask):
    assert [each.usage for each in ask(True)[2] if each.usage] == []
    assert ask(True, stream_options={"include_usage": True})[2][-1].usage.prompt_tokens == 10


def test_failed_check_withholds(ask, upstream):
    upstream.judge = lambda body: failure(400, INVENTED)
    _, decision, seen = ask()
    assert (decision["action"], decision["checked"], leaks(seen)) == ("abstain", False, [])


def test_stream_that_breaks_off_is_an_error_without_its_text(ask, upstream):
    upstream.reply = lambda body: chunks(INVENTED, RESET)
    with pytest.raises((openai.APIError, httpx2.HTTPError)) as raised:
        ask(True)
    assert leaks(raised.value) == []


@either_way
def test_several_answers_are_refused(ask, upstream, stream):
    upstream.reply = lambda body: INVENTED
    with pytest.raises(openai.BadRequestError, match="leave out n"):
        ask(stream, n=2)


@either_way
@pytest.mark.parametrize("route", ["responses", "messages", "completions"])
def test_other_routes_serve_nothing_unchecked(running, upstream, route, stream):
    whole = response(INVENTED).body | {"created_at": 1, "model": "one", "object": "response"}
    whole["usage"]["total_tokens"] = 12

    def reply(body):
        return Raw(whole) if "input" in body and not stream else INVENTED

    upstream.reply = reply
    field = {"responses": "input", "messages": "messages", "completions": "prompt"}[route]
    asked = {"model": "shop", field: "Hello" if field == "prompt" else ASKED[1:], "stream": stream}
    asked |= {"max_tokens": 50, "guardrails": ["rag"]}
    headers = {"authorization": f"Bearer {KEY}"}
    reply = httpx2.post(f"{running[0].base_url}{route}", json=asked, headers=headers, timeout=60)
    assert ("only /v1/chat/completions" in reply.text, leaks(reply.text)) == (True, [])
