"""A ready guard may have no model, and its callers are told what the policy lacks."""

import pytest

from guardrail import Guard

CHECK = {
    "question": "When does it open?",
    "answer": "It opens at 9.",
    "guardrail": {"context": "It opens at 9."},
}


def policy(**options):
    rule = {"name": "unsupported", "when": {"unsupported": {"above": 0.5}}, "action": "abstain"}
    return {"version": 1, "name": "bot", "detectors": {"grounding": options}, "rules": [rule]}


@pytest.mark.parametrize("source", [policy(), "rag"])
def test_check_without_a_judge_names_both_ways_out(serve, source, upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    response = serve(Guard(source)).http.post("/v1/check", json=CHECK)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (501, "policy_unusable")
    assert "Give a model" in error["message"] and "local checker" in error["message"]
    assert response.headers["x-should-retry"] == "false"
    assert upstream.requests == []


def test_local_checker_checks_but_cannot_draft(serve):
    gateway = serve(Guard(policy(checker="words")))
    assert gateway.http.post("/v1/check", json=CHECK).json()["action"] == "allow"
    for response in (gateway.chat(), gateway.chat(stream=True), gateway.respond()):
        assert (response.status_code, "names no model" in response.text) == (501, True)
