import importlib
from dataclasses import replace
from hashlib import sha256

import pytest
import sqlalchemy as sa

from guardrail import AuditError, InputError, Request
from guardrail.audit import AuditLog
from guardrail.audit.storage import schema
from guardrail.audit.storage.chain import START, SigningKeys
from guardrail.audit.storage.query import rows
from tests.audit.traffic import commit, connection, record, sql

D, E = "guardrail_decisions", "guardrail_events"


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(importlib.import_module("guardrail.audit.storage.verify"), "_PAGE", 4)


def fill(log):
    """Rows 1 to 5 are decisions, 6 is a label, and 7 a decision again."""
    long = replace(record(user="ann", awaits_review=True), request=Request.of("Why? " * 200))
    ids = commit(log, [record(), record(), long, record(), record()])
    log.label(ids[0], True, note="checked")
    return [*ids, None, *commit(log, [record()])]


def copy_of(seq, to):
    names = ", ".join(c.name for c in schema.decisions.c if c.name not in ("seq", "id"))
    source = f"SELECT {to}, 'forged', {names} FROM {D} WHERE seq = {seq}"
    return f"INSERT INTO {D} (seq, id, {names}) {source}"


def rehash():
    """Rewrite the chain as someone without the key can."""
    keys, previous = SigningKeys(None, {}), START
    with connection() as opened:
        tables = (schema.decisions, schema.events)
        chained = [(row, table) for table in tables for row in rows(opened, table.select())]
        for row, table in sorted(chained, key=lambda pair: pair[0]["seq"]):
            previous = keys.link(previous, table, row | {"key_id": None})
            update = table.update().where(table.c.seq == row["seq"])
            opened.execute(update, {"hash": previous, "key_id": None})
        opened.execute(schema.head.update(), {"hash": previous, "key_id": None, "seal": None})


def cut_off_the_last_row():
    sql(
        f"DELETE FROM {D} WHERE seq = 7",
        f"UPDATE guardrail_head SET seq = 6, hash = (SELECT hash FROM {E})",
    )


@pytest.mark.parametrize(
    ("statements", "kind", "seq"),
    [
        ([f"UPDATE {E} SET correct = false"], "changed", 6),
        (["UPDATE guardrail_contents SET body = '{}' WHERE seq = 4"], "changed", 4),
        (["UPDATE guardrail_contents SET body = '{}' WHERE seq = 6"], "changed", 6),
        (["DELETE FROM guardrail_contents WHERE seq = 2"], "changed", 2),
        (["UPDATE guardrail_blobs SET data = 'other'"], "changed", 3),
        (["DELETE FROM guardrail_links WHERE length(digest) = 32"], "changed", 3),
        (["DELETE FROM guardrail_queue"], "changed", 3),
        (["UPDATE guardrail_revisions SET document = '{}'"], "changed", 1),
        ([f"DELETE FROM {D} WHERE seq = 1"], "removed", 1),
        ([f"DELETE FROM {D} WHERE seq IN (4, 5)"], "removed", 4),
        ([f"DELETE FROM {E}"], "removed", 6),
        ([f"DELETE FROM {D} WHERE seq = 7"], "removed", 7),
        ([copy_of(1, to=0)], "inserted", 0),
        ([copy_of(1, to=6)], "inserted", 6),
        ([copy_of(1, to=8)], "inserted", 8),
        (
            [
                f"UPDATE {D} SET seq = 8 WHERE seq = 7",
                copy_of(1, to=7),
                "UPDATE guardrail_head SET seq = 8",
            ],
            "inserted",
            7,
        ),
    ],
)
def test_the_first_row_that_was_tampered_with_is_named(log, statements, kind, seq):
    fill(log)
    assert log.verify().rows == 7

    sql(*statements)

    result = log.verify()
    assert (result.ok, result.fault.kind, result.fault.seq) == (False, kind, seq)
    assert f"row {seq}" in result.fault.message


def test_every_column_of_a_decision_is_covered(log):
    ids = fill(log)
    second = schema.decisions.c.seq == 2
    with connection() as opened:
        (row,) = rows(opened, schema.decisions.select().where(second))
    others = {bool: lambda v: not v, int: lambda v: v + 1, str: lambda v: v + " "}
    others |= {type(row["created_at"]): lambda v: v.replace(year=2000)}

    for name, value in row.items():
        if name == "seq":
            continue
        is_text = isinstance(schema.decisions.c[name].type, sa.Text)
        other = ("x" if is_text else 1.5) if value is None else others[type(value)](value)
        for stored in (other, value):
            with connection() as opened:
                opened.execute(sa.update(schema.decisions).where(second), {name: stored})
            if stored != value:
                fault = log.verify().fault
                assert (fault.seq, fault.decision_id.strip()) == (2, ids[1]), name
    assert log.verify().ok


def test_a_value_that_cannot_be_read_is_a_fault_and_not_a_crash():
    log = AuditLog()
    ids = fill(log)
    sql(f"UPDATE {D} SET created_at = 'then', signals = '{{' WHERE seq = 2")

    assert log.verify().fault.seq == 2
    for read in (lambda: log.get(ids[1]), log.list):
        with pytest.raises(AuditError, match=r"row 2 .* damaged"):
            read()


def test_a_saved_head_shows_up_a_chain_that_was_rewritten_or_cut(log):
    fill(log)
    head = log.verify().head
    assert log.verify(head.upper() + "\r\n").ok
    assert log.verify(f"0:{START}").ok

    sql(f"UPDATE {D} SET action = 'refuse' WHERE seq = 2")
    rehash()
    assert log.verify().ok
    assert log.verify(head).fault.kind == "changed"

    cut_off_the_last_row()
    assert log.verify().ok
    assert (log.verify(head).fault.kind, log.verify(head).fault.seq) == ("removed", 7)
    with pytest.raises(InputError, match="number and its hash"):
        log.verify("abc")


def test_a_keyed_chain_cannot_be_rewritten_without_the_key(audit_url):
    log = AuditLog(key="a long secret key")
    fill(log)
    assert log.verify().keyed_from == 1

    sql(f"UPDATE {D} SET action = 'refuse' WHERE seq = 2")
    rehash()

    assert "no row is keyed" in log.verify().fault.message


def test_a_keyed_chain_cannot_be_cut_short_without_the_key(audit_url):
    log = AuditLog(key="a long secret key")
    fill(log)

    cut_off_the_last_row()

    assert (log.verify().fault.kind, log.verify().fault.seq) == ("removed", 7)
    with pytest.raises(AuditError, match="head was changed"):
        commit(log, [record()])


def test_a_key_can_be_added_and_replaced_but_not_forgotten(audit_url, monkeypatch):
    commit(AuditLog(), [record()])
    monkeypatch.setenv("GUARDRAIL_AUDIT_KEY", "first")
    commit(AuditLog(), [record()])

    for key in ("", "second"):
        monkeypatch.setenv("GUARDRAIL_AUDIT_KEY", key)
        with pytest.raises(AuditError, match="GUARDRAIL_AUDIT_KEY"):
            commit(AuditLog(), [record()])
        assert AuditLog().verify().fault.kind == "unverifiable"

    monkeypatch.setenv("GUARDRAIL_AUDIT_OLD_KEYS", "first")
    commit(AuditLog(), [record()])
    result = AuditLog().verify()
    assert (result.ok, result.rows, result.keyed_from) == (True, 3, 2)


def test_the_hash_of_a_row_never_changes():
    row = {"seq": 1, "kind": "erase", "correct": None, "key_id": None}
    message = f'["{START}","guardrail_events",{{"kind":"erase","seq":1}}]'

    assert (
        SigningKeys(None, {}).link(START, schema.events, row)
        == sha256(message.encode()).hexdigest()
    )
