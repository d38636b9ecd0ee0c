"""Search by the full-text index, and what the index must not keep."""

import sqlite3
import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from guardrail import InputError, Request
from guardrail.audit import AuditLog, CopiesRemain, Filter
from guardrail.audit.storage import search
from guardrail.testing import confident
from tests.audit.traffic import commit, everything_stored, guard, judged, record, sql

MESSAGE = (
    "Hello. " + "Some history of this case. " * 60 + "It is order ORD-48213, from the Café Łódź. "
    "我的订单还没到。 किताब कहाँ है. Where is my parcel?"
)
DRAFT = "It left the depot. " * 60 + "Expect it on Thursday."
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def found(log, words=None, **where):
    return [summary.id for summary in log.list(Filter(search=words, **where))]


def asking(text, **changes):
    return replace(record(**changes), request=Request.of(text))


def test_words_are_found_anywhere_in_the_message_and_the_draft(log):
    like = replace(judged(model=confident(DRAFT)), request=Request.of(MESSAGE))
    wanted, _ = commit(log, [record(like, user="ann"), record()])

    for words in (
        *("48213", "ord-48213", "#48213", "482*", "thursday PARCEL", "cafe", "ŁÓDŹ", "订单", "到"),
        *("किताब", '"depot"', "parcel' & depot:*", wanted[:8], wanted[:20].upper()),
    ):
        assert found(log, words) == [wanted], words
    for words in ("482", "parcel zebra", "单订", "parcel OR zebra", "NEAR(", "'", "*", "\0", "_"):
        assert found(log, words) == [], words
    where = Filter(search="48213")
    (summary,) = log.list(where)
    assert (summary.message, summary.user) == (MESSAGE[:500], "ann")
    assert [entry.decision.id for entry in log.entries(where)] == [wanted]
    assert log.stats(where)[0].decisions == 1
    with pytest.raises(InputError, match="at most 1,000"):
        Filter(search="word " * 500)


def test_pages_of_a_search_and_of_several_filters_follow_the_list(log, monkeypatch):
    monkeypatch.setattr(search, "_FIRST_WINDOW", 2)
    minutes = [number * 37 % 180 for number in range(180)]  # committed out of order
    records = [
        asking(
            "A refund?" if minute % 3 else "A repair?",
            created_at=NOON + timedelta(minutes=minute // 2),
            action="warn" if minute % 5 else "allow",
            tags={"app": "a"},
        )
        for minute in minutes
    ]
    commit(log, records)
    everything = log.list(limit=200)
    period = {"since": NOON + timedelta(minutes=9), "until": NOON + timedelta(minutes=81)}

    for where, is_wanted in (
        (Filter(search="repair"), lambda s: "repair" in s.question),
        (Filter(action="allow", tags={"app": "a"}), lambda s: s.action == "allow"),
        (
            Filter(search="refund", action="warn", **period),
            lambda s: (
                (s.question, s.action) == ("A refund?", "warn")
                and period["since"] <= s.created_at < period["until"]
            ),
        ),
    ):
        listed = []
        while page := log.list(where, 17, before=listed[-1].id if listed else None):
            listed += page
        assert listed == list(filter(is_wanted, everything))


@pytest.mark.parametrize("most", [1, 32])
def test_a_star_finds_every_word_that_starts_so(log, monkeypatch, most):
    monkeypatch.setattr(search, "_MOST_COMPLETIONS", most)
    ids = commit(log, [asking(word) for word in ("refund", "refunds", "refundé", "refuse", "ref")])

    assert found(log, "refund* eliot") == ids[2::-1]


def test_the_same_date_twice_means_that_day(log):
    _, today, _ = commit(log, [record(created_at=NOON + timedelta(days=d)) for d in (-1, 0, 1)])

    assert found(log, since="2026-03-01", until="2026-03-01") == [today]
    assert found(log, "eliot", since="2026-03-01", until="2026-03-02") == [today]


def test_a_text_with_more_words_than_the_index_takes_is_still_stored(log):
    words = " ".join(f"{number:040}" for number in range(30_000))

    ids = commit(log, [asking(f"first {words}")])

    assert found(log, "first eliot") == ids


@pytest.mark.parametrize("how", ["erase", "prune"])
def test_removed_words_leave_the_index_and_its_files(log, how, monkeypatch):
    monkeypatch.setattr(search, "_MERGED_PAGES", 3)
    (secret,) = commit(log, [asking("I am Zbigniewa.", user="u1", created_at=NOON)])
    for batch in range(6):  # each is a segment, and some are merged
        commit(log, [asking(" ".join(f"w{batch}x{n}" for n in range(900)))])
    assert b"bigniewa" in everything_stored().replace(b"Zbigniewa", b"")

    log.erase(user="u1") if how == "erase" else log.prune("2026-03-02")

    assert b"bigniewa" not in everything_stored()
    assert found(log, "zbigniewa") == found(log, user="u1", action="allow") == []
    assert (secret in found(log, action="allow", failed=False)) == (how == "erase")
    assert (len(found(log, "w3x7")), log.verify().ok) == (1, True)


def hide_the_name(text):
    return text.replace("Zbigniewa", "[name]")


@pytest.mark.parametrize("audit", [{"store": "digests"}, {"redactor": f"{__name__}:hide_the_name"}])
def test_the_index_has_only_what_is_stored(log, audit):
    decision = guard(confident("Zbigniewa did."), audit=audit).ask("Did Zbigniewa order it?")

    assert b"bigniewa" not in everything_stored()
    assert found(log, "order") == ([] if "store" in audit else [decision.id])
    assert found(log, decision.id[:8]) == [decision.id]


def test_an_erasure_during_a_backup_says_what_remains_and_holds_up_nobody(tmp_path):
    log, said = AuditLog(timeout=1), []
    commit(log, [asking("I am Zbigniewa.", user="u1")])
    backup = sqlite3.connect(tmp_path / "audit.db")
    backup.executescript("BEGIN; SELECT * FROM guardrail_contents")

    def erase():
        with pytest.raises(CopiesRemain, match=r"1 erased.*backup.*Erase again") as raised:
            log.erase(user="u1")
        said.append(raised.value)

    (erasing := threading.Thread(target=erase)).start()
    while erasing.is_alive():
        commit(log, [record()])
    assert said and AuditLog(timeout=0.1).prune("9d").copies_remain
    assert sql("SELECT seq FROM guardrail_contents WHERE seq = 1") == []

    backup.close()
    assert log.erase(user="u1") == 0
    assert b"bigniewa" not in everything_stored()
