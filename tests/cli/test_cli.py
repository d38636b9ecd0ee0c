import json

import pytest

from guardrail.policy.policy import presets
from tests.upstream import failure, is_probe


@pytest.fixture
def ask(guardrail, upstream):
    return lambda *args: guardrail("ask", "--policy", "openai", "--base-url", upstream.url, *args)


def test_withheld_answer_is_a_success_and_its_draft_is_in_audit_show(guardrail, ask, upstream):
    upstream.reply = lambda body: "Lyon" if is_probe(body) else "Paris"
    status, out, _ = ask("What is the capital of France?", "--json")
    decision = json.loads(out)
    assert (status, decision["action"], "Paris" in out) == (0, "abstain", False)
    _, shown, _ = guardrail("audit", "show", decision["id"])
    assert "Paris" in shown and "Lyon" in shown


def test_answer_stays_text_in_the_terminal(ask, upstream):
    upstream.reply = lambda body: "[bold]Paris\x1b[2J"
    status, out, _ = ask("What is the capital of France?")
    assert status == 0
    assert out.startswith("[bold]Paris\\x1b[2J\n")
    assert "allow" in out and "disagreement" in out


@pytest.mark.parametrize(
    "args, cause",
    [
        ([""], "empty"),
        (["Why?", "--image", "no.png"], "no.png"),
        (["Why?", "--tag", "a"], "KEY=VALUE"),
        (["Why?", "--policy", "no.yaml"], "no.yaml"),
        (["Why?", "--base-url", "host"], "http://"),
    ],
)
def test_wrong_input_gets_a_message_and_status_2(ask, args, cause):
    status, out, err = ask(*args)
    assert (status, out, cause in err) == (2, "", True)


def test_failing_model_gets_status_1(ask, upstream):
    upstream.reply = lambda body: failure(404)
    status, _, err = ask("Why?")
    assert (status, "check the model's name" in err) == (1, True)


@pytest.mark.parametrize("preset", presets())
def test_init_writes_a_valid_policy_and_never_overwrites(guardrail, preset):
    assert guardrail("init", "--preset", preset)[0] == 0
    assert json.loads(guardrail("policy", "check", "policy.yaml", "--json")[1])["valid"]
    status, _, err = guardrail("init")
    assert (status, "exists already" in err) == (2, True)


def test_schema_is_json(guardrail):
    assert "rules" in json.loads(guardrail("policy", "schema")[1])["properties"]
