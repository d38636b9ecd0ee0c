import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from standardwebhooks import Webhook

from guardrail import Answer, InputError, ToolCall
from guardrail.audit import AlreadyResolved, AuditLog
from guardrail.audit.review import webhooks
from guardrail.testing import ScriptedModel, guessing
from tests.audit.traffic import QUESTION, commit, escalating, guard, judged, record, sql
from tests.policies import policy

SECRET = "whsec_c2lnbmluZyBrZXkgZm9yIHRlc3Rz"
ALL = {"spot_check": 1}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.received.append((dict(self.headers), body))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setenv("GUARDRAIL_WEBHOOK_SECRET", SECRET)
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.received, server.statuses = [], []
        server.review = {"webhook": {"url": f"http://127.0.0.1:{server.server_port}/hook"}}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_each_verdict_gives_the_application_its_outcome(log):
    ids = [escalating().ask(QUESTION).id for _ in range(3)]
    assert [summary.id for summary in log.queue()] == ids
    assert [summary.id for summary in log.queue("escalation", 1, after=ids[0])] == ids[1:2]
    pending = log.outcome(ids[0])
    assert (pending.status, pending.released) == ("pending", False)
    assert "Austen" not in pending.model_dump_json()

    outcomes = [
        log.resolve(ids[0], "approve", reviewer="kim"),
        log.resolve(ids[1], "correct", text="George Eliot"),
        log.resolve(ids[2], "reject", note="Austen is made up"),
    ]

    assert [(outcome.status, outcome.released, outcome.text) for outcome in outcomes] == [
        ("approved", True, "Jane Austen"),
        ("corrected", True, "George Eliot"),
        ("rejected", False, "I cannot answer that."),
    ]
    assert [log.outcome(one) for one in ids] == outcomes
    assert [log.get(one).correct for one in ids] == [True, False, False]
    assert log.queue_size() == {"escalation": 0, "spot_check": 0}
    assert log.verify().ok


def test_approval_releases_the_very_tool_call_that_was_held(log):
    call = ToolCall("pay", '{"sum": 5}', "c1")
    model = ScriptedModel(Answer("", tool_calls=(call,)))
    decision = guard(model, rules=[], default="escalate", on_tool_call="check").ask(QUESTION)

    assert log.outcome(decision.id).tool_calls == ()
    assert log.resolve(decision.id, "approve").tool_calls == (call,)


def test_of_reviewers_who_try_at_once_exactly_one_wins(log):
    decision, start = escalating().ask(QUESTION), threading.Barrier(6)

    def review(name):
        own = AuditLog()
        own.ping()
        start.wait()
        try:
            return own.resolve(decision.id, "correct", reviewer=name, text=name).text
        except AlreadyResolved:
            return None

    with ThreadPoolExecutor(6) as pool:
        winners = [name for name in pool.map(review, "abcdef") if name]

    assert winners == [log.outcome(decision.id).text]
    assert log.verify().rows == 2


@pytest.mark.parametrize(
    ("verdict", "text", "message"),
    [("aprove", None, 'mean "approve"'), ("correct", " ", "needs"), ("reject", "x", "Use a note")],
)
def test_a_mistaken_review_leaves_the_draft_waiting(verdict, text, message):
    asking = escalating()
    decision = asking.ask(QUESTION)

    with pytest.raises(InputError, match=message):
        asking.audit.resolve(decision.id, verdict, text=text)
    assert asking.audit.outcome(decision.id).status == "pending"


def test_a_spot_check_never_releases_a_withheld_draft(log):
    decision = guard(guessing("Jane Austen"), review=ALL).ask(QUESTION)
    assert log.queue()[0].waiting == "spot_check"

    outcome = log.resolve(decision.id, "approve")

    assert (outcome.status, outcome.released, outcome.text) == ("final", False, decision.text)


def test_spot_checks_are_the_stated_share_and_leave_the_global_seed_alone():
    log, like = AuditLog(), judged(policy(review={"spot_check": 0.25}))
    state = random.getstate()

    commit(log, [record(like) for _ in range(600)])

    assert 85 < log.queue_size()["spot_check"] < 215  # six standard deviations
    assert random.getstate() == state


def test_only_a_reviewers_label_on_a_random_draw_counts_as_sampled(log):
    drawn, thumbed, unlabelled = (guard(review=ALL).ask(QUESTION).id for _ in range(3))
    picked, escalated = guard().ask(QUESTION).id, escalating().ask(QUESTION).id
    with pytest.raises(InputError, match="not waiting"):
        log.resolve(picked, "approve")

    log.label(drawn, False)
    log.label(drawn, True)
    log.feedback(drawn, False)
    log.feedback(thumbed, False)
    log.label(picked, False)
    log.resolve(escalated, "reject")

    assert [(e.decision.id, e.correct, e.sampled) for e in log.labelled()] == [
        (drawn, True, True),
        (thumbed, False, False),
        (picked, False, False),
        (escalated, False, False),
    ]
    (total,) = log.stats()
    assert (total.error.wrong, total.error.n) == (0, 1)
    assert [summary.id for summary in log.queue()] == [thumbed, unlabelled]
    assert log.verify().ok


def test_the_webhook_is_signed_as_other_libraries_expect(log, hook):
    decision = escalating(review=hook.review).ask(QUESTION)

    outcome = log.resolve(decision.id, "approve")

    ((headers, body),) = hook.received
    assert json.loads(body) == outcome.model_dump(mode="json")
    checker = openai.OpenAI(api_key="unused", base_url="http://127.0.0.1:9").webhooks
    checker.verify_signature(body, headers, secret=SECRET)
    with pytest.raises(openai.InvalidWebhookSignatureError):
        checker.verify_signature(body + b" ", headers, secret=SECRET)


@pytest.mark.parametrize("secret", [SECRET, "a plain secret, in words"])
def test_the_standards_own_verifier_takes_both_forms_of_secret(hook, monkeypatch, secret):
    monkeypatch.setenv("GUARDRAIL_WEBHOOK_SECRET", secret)
    asking = escalating(review=hook.review)

    asking.audit.resolve(asking.ask(QUESTION).id, "approve")

    ((headers, body),) = hook.received
    verifier = Webhook(secret if secret.startswith("whsec_") else secret.encode())
    assert verifier.verify(body, dict(headers))["text"] == "Jane Austen"


def test_the_webhook_is_retried_until_it_is_delivered(log, hook, monkeypatch):
    monkeypatch.setattr(webhooks, "pause", lambda attempts: timedelta(hours=attempts == 1))
    hook.statuses = [500, 307, 404]
    log.resolve(escalating(review=hook.review).ask(QUESTION).id, "approve")
    assert (log.deliver().pending, len(hook.received)) == (1, 1)

    assert log.deliver(force=True).errors == ("the webhook answered 307",)
    rounds = [AuditLog().deliver() for _ in range(3)]

    assert [(r.delivered, r.failed, r.pending) for r in rounds] == [(0, 1, 1), (1, 0, 0), (0, 0, 0)]
    assert len({(headers["webhook-id"], body) for headers, body in hook.received}) == 1


def test_the_pause_between_attempts_doubles_up_to_an_hour():
    assert [webhooks.pause(n).total_seconds() for n in (1, 2, 3, 10**6)] == [2, 4, 8, 3600]


def test_replicas_that_deliver_at_once_send_each_outcome_once(log, hook):
    for _ in range(5):
        log.resolve(escalating(review=hook.review).ask(QUESTION).id, "reject", deliver=False)

    with ThreadPoolExecutor(3) as pool:
        rounds = list(pool.map(lambda _: AuditLog().deliver(), range(3)))

    assert sum(one.delivered for one in rounds) == len(hook.received) == 5


def test_a_webhook_is_kept_while_it_cannot_be_signed_or_sent(hook, monkeypatch):
    log = AuditLog()
    nowhere = {"webhook": {"url": "http://127.0.0.1:9/hook"}}
    monkeypatch.delenv("GUARDRAIL_WEBHOOK_SECRET")
    for review in (nowhere, hook.review):
        log.resolve(escalating(review=review).ask(QUESTION).id, "approve")
    assert hook.received == []
    assert "is not set" in sql("SELECT error FROM guardrail_deliveries")[0][0]

    monkeypatch.setenv("GUARDRAIL_WEBHOOK_SECRET", SECRET)
    result = log.deliver(force=True)

    assert (result.delivered, result.pending) == (1, 1)
    assert "could not be reached" in result.errors[0]


def test_the_application_hears_when_a_waiting_draft_is_erased(log, hook):
    log.erase(escalating(review=hook.review).ask(QUESTION).id)

    log.deliver()

    assert [json.loads(body)["status"] for _, body in hook.received] == ["erased"]
