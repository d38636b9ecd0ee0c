"""Limits on bodies and on wrong keys, and the line that each request leaves in the log."""

import json
import logging

import pytest

from guardrail.server.bodies import MAX_VALUES
from tests.server.running import QUESTION, SECRET, eventually, guard


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_too_many_values_are_refused_but_commas_in_text_do_not_count(serve, upstream):
    gateway = serve(guard(upstream))
    for values in ([0] * MAX_VALUES, [{'"': "\\"}] * MAX_VALUES):
        response = gateway.chat(vendor=values)
        assert (response.status_code, "JSON values" in response.text) == (413, True)
    assert upstream.requests == []
    assert gateway.chat(vendor='",[{' * MAX_VALUES).status_code == 200


def test_texts_that_are_not_ascii_have_a_limit_of_their_own(serve, upstream, monkeypatch):
    monkeypatch.setattr("guardrail.server.bodies.MAX_WIDE_CHARACTERS", 10)
    gateway = serve(guard(upstream))
    response = gateway.chat(vendor={"Zürich": ["Málaga"]})
    assert (response.status_code, "not ASCII" in response.text) == (413, True)
    assert gateway.chat(vendor=["Zürich", "x" * 100]).status_code == 200


def test_long_prompt_is_refused_before_it_is_searched(serve, upstream, monkeypatch):
    monkeypatch.setattr("guardrail.Request._with", lambda *_: pytest.fail("it was searched"))
    gateway, turns = serve(guard(upstream)), [{"role": "user", "content": "x" * 400_001}]
    context = {"guardrail": {"context": ["A passage."]}}
    for response in (
        gateway.chat(messages=turns, **context),
        gateway.respond(input=turns, **context),
        gateway.message(messages=turns, **context),
        gateway.http.post("/v1/check", json={"messages": turns, "answer": "No.", **context}),
    ):
        assert (response.status_code, "limits.prompt_chars" in response.text) == (400, True)


def test_wrong_keys_lock_an_address_out_but_not_a_key_in_use(serve, upstream, monkeypatch):
    monkeypatch.setenv("GUARDRAIL_API_KEYS", "used,unused")
    gateway = serve(guard(upstream))
    assert gateway.chat(bearer("used")).status_code == 200
    statuses = [gateway.chat(bearer(f"typo{n}")).status_code for n in range(31)]
    assert statuses == [401] * 30 + [429]
    assert int(gateway.chat(bearer("unused")).headers["retry-after"]) <= 60
    assert "policies" not in gateway.http.get("/healthz", headers=bearer("unused")).json()
    assert gateway.chat(bearer("used")).status_code == 200


def test_each_request_is_one_line_of_json_without_text(serve, upstream, caplog):
    upstream.reply = lambda body: SECRET
    gateway = serve(guard(upstream))
    with caplog.at_level(logging.INFO, "guardrail.server.requests"):
        id = gateway.chat(stream=True).headers["x-guardrail-decision"]
        gateway.http.get(f"/v1/decisions/{SECRET}?q={SECRET}")
        eventually(lambda: len(caplog.messages) == 2)
    first, second = map(json.loads, caplog.messages)
    assert (first["decision_id"], first["action"], first["status"]) == (id, "allow", 200)
    assert (second["route"], second["status"]) == ("/v1/decisions/{id}", 404)
    assert SECRET not in caplog.text and QUESTION[0]["content"] not in caplog.text
