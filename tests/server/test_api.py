"""The routes beside chat completions."""

import json

from guardrail.audit import NewLabel
from tests.policies import RULES
from tests.server.running import QUESTION, SECRET, UNSURE, eventually, guard, unstable
from tests.upstream import Raw, completion

ASKED = QUESTION[0]["content"]


def test_existing_answer_is_checked_with_probes_alone(serve, upstream):
    http = serve(guard(upstream)).http
    right = http.post("/v1/check", json={"question": ASKED, "answer": "Paris", "top_k": 3})
    assert (right.json()["text"], right.json()["calls"]) == ("Paris", 2)
    assert [body["top_k"] for body in upstream.requests] == [3, 3]
    wrong = http.post("/v1/check", json={"model": "bot", "messages": QUESTION, "answer": "Rome"})
    assert (wrong.headers["x-guardrail-action"], wrong.json()["text"]) == ("abstain", UNSURE)


def test_check_says_what_is_missing(serve, upstream):
    http = serve(guard(upstream, limits={"prompt_chars": 100})).http
    for body, cause in (
        ({"answer": "Paris"}, "either question or messages"),
        ({"answer": "Paris", "question": ASKED, "messages": QUESTION}, "either question or"),
        ({"question": ASKED}, "answer: field required"),
        ({"question": ASKED, "answer": "x" * 101}, "limits.prompt_chars"),
    ):
        response = http.post("/v1/check", json=body)
        assert response.status_code == 400 and cause in response.text
    assert upstream.requests == []


def test_outcome_shows_the_draft_only_once_a_person_has_approved_it(serve, upstream):
    upstream.reply = unstable()
    bot = guard(upstream, action="escalate")
    gateway = serve(bot)
    id = gateway.chat().headers["x-guardrail-decision"]
    waiting = gateway.http.get(f"/v1/decisions/{id}")
    assert waiting.json()["status"] == "pending" and SECRET not in waiting.text
    bot.audit.resolve(id, "approve", reviewer="ana")
    outcome = gateway.http.get(f"/v1/decisions/{id}").json()
    assert (outcome["status"], outcome["text"]) == ("approved", SECRET)


def test_decision_is_found_in_whichever_log_has_it(serve, upstream, tmp_path, monkeypatch):
    first = guard(upstream)
    monkeypatch.setenv("GUARDRAIL_AUDIT_URL", f"sqlite:///{tmp_path / 'second.db'}")
    gateway = serve(first, guard(upstream, name="second"))
    for name in ("bot", "second"):
        id = gateway.chat(model=name).headers["x-guardrail-decision"]
        assert gateway.http.get(f"/v1/decisions/{id}").json()["text"] == "Paris"
    for unknown in ("0" * 32, id[:8], "%00", "%25", "x" * 2000):
        assert gateway.http.get(f"/v1/decisions/{unknown}").status_code == 404


def test_feedback_is_stored_with_the_decision(serve, upstream):
    bot = guard(upstream)
    gateway = serve(bot)
    id = gateway.chat().headers["x-guardrail-decision"]

    def send(id, **body):
        return gateway.http.post(f"/v1/decisions/{id}/feedback", json=body)

    assert send(id, correct="no").status_code == 400
    assert "Did you mean" in send(id, corect=False).text
    assert send("0" * 32, correct=False).status_code == 404
    assert send(id, correct=False, note="It is Lyon.").status_code == 200
    assert [(label.correct, label.note) for label in bot.audit.get(id).labels] == [
        (False, "It is Lyon.")
    ]


def test_feedback_can_mark_what_is_wrong(serve, upstream):
    upstream.reply = lambda body: "It is Lyon."
    bot = guard(upstream)
    gateway = serve(bot)
    id = gateway.chat().headers["x-guardrail-decision"]

    def send(spans):
        body = {"correct": False, "spans": spans}
        return gateway.http.post(f"/v1/decisions/{id}/feedback", json=body).status_code

    for spans in ([6, 10], [[6]], [["6", 10]], [[10, 6]], [[-1, 3]], [[6, 10**30]]):
        assert send(spans) == 400, spans
    assert send([[6, 10]]) == 200
    assert [label.spans for label in bot.audit.get(id).labels] == [((6, 10),)]


def test_gateway_sends_the_webhook_of_a_review(serve, upstream, monkeypatch):
    monkeypatch.setenv("GUARDRAIL_WEBHOOK_SECRET", "a-secret-of-some-length")
    monkeypatch.setattr("guardrail.server.app._WEBHOOK_SECONDS", 0.05)
    answer = unstable()
    upstream.reply = lambda body: answer(body) if "messages" in body else Raw({})
    bot = guard(upstream, action="escalate", review={"webhook": {"url": upstream.url}})
    id = serve(bot).chat().headers["x-guardrail-decision"]
    bot.audit.resolve(id, "approve", reviewer="ana")
    eventually(lambda: id in json.dumps(upstream.requests[-1]))


def test_metrics_count_decisions_calls_and_tokens(serve, upstream):
    gateway = serve(guard(upstream))
    gateway.chat()
    upstream.reply = unstable()
    gateway.chat(stream=True)
    gateway.chat(messages=[])
    for name, value in {
        'guardrail_decisions_total{action="allow",policy="bot"}': 1,
        'guardrail_decisions_total{action="abstain",policy="bot"}': 1,
        'guardrail_upstream_calls_total{policy="bot"}': 6,
        'guardrail_tokens_total{kind="input",policy="bot"}': 60,
        'guardrail_decision_seconds_count{policy="bot"}': 2,
        'guardrail_responses_total{status="200"}': 2,
        'guardrail_responses_total{status="400"}': 1,
    }.items():
        assert gateway.metric(name) == value, name


def test_metrics_count_money_cached_tokens_and_requests_that_tags_skip(serve, upstream):
    reply = completion("Paris")
    reply.body["usage"]["prompt_tokens_details"] = {"cached_tokens": 4}
    upstream.reply = lambda body: reply
    skip = {"when": {"tags": {"kind": "poem"}}, "action": "allow"}
    prices = {"mock": {"input": 1e6, "cached_input": 0, "output": 2e6}}
    gateway = serve(
        guard(
            upstream, prices=prices, rules=[skip, *RULES], measure="as_needed", early_stopping=False
        )
    )
    gateway.chat(prompt_cache_key="k")
    assert [body["prompt_cache_key"] for body in upstream.requests] == ["k"] * 3
    gateway.respond(guardrail={"tags": {"kind": "poem"}})
    for name, value in {
        'guardrail_cost_total{part="draft"': 20,
        'guardrail_cost_total{part="checks"': 20,
        'guardrail_tokens_total{kind="cached"': 16,
        'guardrail_unchecked_total{cause="skipped"': 1,
    }.items():
        assert gateway.metric(name) == value, name


def test_metrics_have_the_bound_that_reviewers_labels_give(serve, upstream, monkeypatch):
    monkeypatch.setattr("guardrail.server.app._BOUND_SECONDS", 0)
    bot = guard(upstream, review={"spot_check": 1})
    gateway = serve(bot)
    ids = [gateway.chat().headers["x-guardrail-decision"] for _ in range(12)]
    bot.audit.label_all(NewLabel(id, correct=True, reviewer="ada") for id in ids[:11])
    [bound] = bot.audit.bounds()
    eventually(lambda: gateway.metric('guardrail_error_bound{model="mock",policy="bot"}'))
    assert gateway.metric("guardrail_error_bound") == bound.at_most < 0.5
    assert gateway.metric('guardrail_spot_checks{model="mock",policy="bot",state="waiting"}') == 1


def test_metrics_count_lost_outcomes_while_the_database_is_away(serve, upstream, monkeypatch):
    monkeypatch.setenv("GUARDRAIL_AUDIT_URL", "sqlite:///unmounted/audit.db")
    monkeypatch.setattr("guardrail.pipeline.backlog.outcomes.lost", 3)
    assert serve(guard(upstream)).metric("guardrail_lost_outcomes_total") == 3
