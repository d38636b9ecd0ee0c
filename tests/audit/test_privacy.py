import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from guardrail import Answer, AuditError, Guard, InputError, ModelError, PolicyError, ToolCall
from guardrail.audit import AuditLog, Filter, privacy, retention
from guardrail.testing import ScriptedModel, confident
from guardrail.values.scores import PartScore, TokenScore
from tests.audit.test_entries import picture
from tests.audit.traffic import (
    QUESTION,
    commit,
    escalating,
    everything_stored,
    guard,
    judged,
    record,
    sql,
)
from tests.policies import on_disagreement, policy

SECRET = "ann@example.org"
REDACTED = {"redactor": f"{__name__}:redact"}


def redact(text):
    return re.sub(r"\w+@\w+\.org", "[email]", text)


def explode(text):
    raise ValueError(text)


def ask_with_the_secret_everywhere(**keys):
    call = ToolCall("mail", f'{{"to": "{SECRET}"}}')
    failing = ModelError("a probe failed", detail=SECRET)
    first = ScriptedModel(f"Write to {SECRET}. Or ring.", [failing, f"Not {SECRET}", "Oak", "Elm"])
    rules = on_disagreement("escalate", to={"provider": "openai", "name": "strong"})
    stronger = ScriptedModel(Answer(SECRET, tool_calls=(call,)))
    asking = Guard(policy(rules=rules, **keys), model=first, escalate_to=stronger)
    decision = asking.ask(
        [
            {"role": "system", "content": f"The customer is {SECRET}. " * 50},
            {"role": "user", "content": f"Who is {SECRET}?", "name": SECRET},
        ],
        images=[picture()],
        user=SECRET,
        params={"metadata": {"role": SECRET}, "user": SECRET},
    )
    assert decision.escalation.tool_calls == (call,)
    asking.audit.label(decision.id, True, note=f"I rang {SECRET}")
    return decision


def hide_accounts(text):
    return re.sub(r"\d{9}", "[account]", text)


@pytest.mark.parametrize("audit", [{"store": "digests"}, {"redactor": f"{__name__}:hide_accounts"}])
def test_a_number_is_filtered_like_text(log, audit):
    number = 731904562
    params = {"user": number, "seed": number, "account": float(number), "metadata": {"n": [number]}}

    decision = guard(audit=audit).ask(QUESTION, user=number, params=params | {"max_tokens": 50})

    assert str(number).encode() not in everything_stored()
    entry = log.get(decision.id)
    assert entry.params["max_tokens"] == (entry.digest("50") or 50)
    assert entry.settings["max_tokens"] == entry.params["max_tokens"]
    assert log.erase(user=number) == 1


def test_a_long_draft_is_filtered_once_however_many_parts_it_has(monkeypatch):
    sentences = [f"Order {n} left." for n in range(300)]
    draft = " ".join(["Send Bearer abcdefghij0123456789abcdefghij.", *sentences])
    parts = tuple(PartScore("sentence", sentence, 0.0) for sentence in sentences)
    read, readable = [], privacy.TextFilter.readable
    monkeypatch.setattr(
        privacy.TextFilter, "readable", lambda own, text: read.append(text) or readable(own, text)
    )

    (one,) = commit(log := AuditLog(), [replace(record(), draft=Answer(draft), parts=parts)])

    assert sum(map(len, read)) < 3 * len(draft)
    assert [part.text for part in log.get(one).parts] == sentences


def days_ago(days):
    return datetime.now(UTC) - timedelta(days=days)


def test_digests_keep_no_text_or_image_but_prove_what_they_were(log):
    decision = ask_with_the_secret_everywhere(audit={"store": "digests"})

    entry, stored = log.get(decision.id), everything_stored()
    for private in (SECRET.encode(), b"Or ring", b"Oak", picture()[40:80]):
        assert private not in stored
    assert entry.stored == "digests"
    assert entry.draft == entry.digest(f"Write to {SECRET}. Or ring.") != entry.digest("Other")
    assert entry.decision.signals == decision.signals
    assert (log.outcome(decision.id).text, list(log.labelled())) == ("", [])
    assert log.erase(user=SECRET) == 1
    assert log.verify().ok


def test_the_redactor_sees_all_that_is_stored_and_nothing_that_is_served(log):
    decision = ask_with_the_secret_everywhere(audit=REDACTED)
    tagged = guard(confident(SECRET), audit=REDACTED).ask(QUESTION, tags={"from": SECRET})

    entry = log.get(decision.id)
    assert SECRET.encode() not in everything_stored()
    assert (entry.draft, entry.question) == ("Write to [email]. Or ring.", "Who is [email]?")
    assert tagged.text == SECRET
    assert [summary.id for summary in log.list(Filter(user=SECRET))] == [decision.id]


def test_tokens_do_not_spell_what_the_redactor_took_out(log):
    tokens = tuple(TokenScore(text, {"conflict": 0.1}) for text in ("ann", "@example", ".org"))
    like = judged(policy(audit=REDACTED), confident(SECRET))

    (stored,) = commit(log, [replace(like, tokens=tokens)])

    assert [token.text for token in log.get(stored).tokens] == ["", "", ""]


def test_a_redactor_that_fails_releases_and_tells_nothing():
    asking = guard(audit={"redactor": f"{__name__}:explode"})

    with pytest.raises(AuditError, match=r"raised ValueError$"):
        asking.ask(QUESTION)
    assert asking.audit.list() == []


@pytest.mark.parametrize("name", ["redact", "nowhere:redact", f"{__name__}:SECRET"])
def test_a_redactor_that_cannot_work_is_refused_with_the_policy(name):
    with pytest.raises(PolicyError):
        guard(audit={"redactor": name})


def test_a_redactor_named_only_by_the_database_is_never_imported(log, monkeypatch):
    decision = escalating(audit=REDACTED).ask(QUESTION)
    monkeypatch.setattr(privacy, "_redactors", {})

    with pytest.raises(InputError, match="--policy"):
        log.resolve(decision.id, "correct", text=SECRET)
    assert log.resolve(decision.id, "reject").status == "rejected"


def test_keys_never_reach_the_log(log, monkeypatch):
    keys = [
        "own-variable-key-value",
        "sk-proj-" + "a1" * 12,
        "in-a-header",
        "in-params",
        "in-a-url",
    ]
    monkeypatch.setenv("MY_KEY", keys[0])
    block = {
        **{"provider": "openai", "name": "m", "api_key_env": "MY_KEY"},
        "base_url": f"http://127.0.0.1:9/v1?key={keys[4]}",
        "options": {"default_headers": {"X-Auth": keys[2]}},
    }
    model = ScriptedModel(ModelError("401", detail=f"Wrong key: {keys[0]}, {keys[1]}"))

    with pytest.raises(ModelError) as raised:
        Guard(policy(model=block), model=model).ask(
            f"Is {keys[0]} a task-specific-identifier-2024?",
            params={"extra_body": {"api_key": keys[3]}, "max_tokens": 5},
        )

    assert [key for key in keys if key.encode() in everything_stored()] == []
    entry = log.get(raised.value.decision_id)
    assert entry.question == "Is [key] a task-specific-identifier-2024?"
    assert entry.params["max_tokens"] == 5


def test_erasing_a_user_leaves_no_trace_of_them_and_the_chain_intact(log):
    decision = ask_with_the_secret_everywhere()
    reviewed = escalating(SECRET).ask(QUESTION, user=SECRET, tags={"from": SECRET})
    log.resolve(reviewed.id, "correct", text=SECRET * 100, note=SECRET, reviewer="kim")
    failed = ScriptedModel("Eliot", [ModelError(f"no {SECRET}", detail=SECRET)])
    guard(failed).ask(QUESTION, user=SECRET)
    other = guard().ask(QUESTION, user="bob")
    head = log.verify().head
    assert SECRET.encode() in everything_stored()

    assert log.erase(user=SECRET) == 3

    stored = everything_stored()
    assert SECRET.encode() not in stored
    assert picture()[40:80] not in stored
    entry = log.get(decision.id)
    assert (entry.stored, entry.draft, entry.user, entry.decision.text) == (
        "erased",
        None,
        None,
        "",
    )
    assert (entry.decision.signals, entry.decision.reason) == (decision.signals, decision.reason)
    assert log.get(reviewed.id).review.reviewer == "kim"
    assert log.get(other.id).draft == "George Eliot"
    assert log.verify(head).ok
    assert log.erase(user=SECRET) == 0
    assert len(list(log.entries())) == 4


def test_a_shared_image_goes_with_its_last_decision(log):
    first, second = (guard().ask(QUESTION, images=[picture()]).id for _ in range(2))

    log.erase(first)
    assert len(log.get(second).images[0]) > 3000
    assert log.verify().ok

    log.erase(second)
    assert sql("SELECT * FROM guardrail_blobs") == []


def test_an_erased_draft_leaves_the_queue_and_takes_no_more_text(log):
    decision = escalating().ask(QUESTION)

    log.erase(decision.id)

    assert (log.queue(), log.outcome(decision.id).status) == ([], "erased")
    with pytest.raises(InputError, match="erased"):
        log.resolve(decision.id, "approve")
    with pytest.raises(InputError, match="erased"):
        log.feedback(decision.id, False, note=SECRET)
    with pytest.raises(InputError, match="either"):
        log.erase()
    assert log.verify().ok


def test_pruning_removes_what_is_old_and_leaves_the_chain_intact(log, monkeypatch):
    monkeypatch.setattr(retention, "_STEP", 2)
    old = commit(log, [record(created_at=days_ago(100), awaits_review=n == 0) for n in range(5)])
    early_head = log.verify().head
    young, straggler = commit(log, [record(), record(created_at=days_ago(100), user=SECRET)])
    log.label(old[1], True, note=SECRET)
    head = log.verify().head

    pruned = log.prune("90d")

    assert (pruned.decisions, pruned.unreviewed, pruned.erased) == (5, 1, 1)
    assert [(s.id, s.erased) for s in log.list()] == [(young, False), (straggler, True)]
    assert SECRET.encode() not in everything_stored()
    assert log.verify(head).pruned_through == 5
    assert log.verify(head).ok
    assert log.verify(early_head).ok
    assert log.verify("2" + early_head[1:]).fault.kind == "unverifiable"

    sql("DELETE FROM guardrail_decisions WHERE seq = 6")
    assert (log.verify().fault.kind, log.verify().fault.seq) == ("removed", 6)


def test_a_log_can_be_pruned_to_nothing_again_and_again(log):
    for _ in range(2):
        guard().ask(QUESTION)
        assert log.prune("0s").decisions == 1
        assert (log.list(), log.verify().ok) == ([], True)
