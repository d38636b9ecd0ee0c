"""No answer is released without its row, whatever happens to processes and to the database."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import sqlalchemy as sa

from guardrail import AuditError, Guard, PolicyError, Request
from guardrail.audit import AuditLog, writer
from guardrail.testing import confident
from tests.audit.traffic import QUESTION, commit, connection, guard, record, sql
from tests.policies import policy

ROOT = Path(__file__).parents[3]

# Forked from one interpreter, which saves importing everything eight times. Nothing has touched
# the database by then. The doomed ones die in the middle of a transaction that has all its rows.
CROWD = """
import os, signal, sys
import alembic.command, psycopg
from guardrail.audit.storage.chain import Appender
from tests.audit.traffic import QUESTION, guard

def work(is_doomed):
    for number in range(15):
        if is_doomed and number == 5:
            flush = Appender.flush
            Appender.flush = lambda end: (flush(end), os.kill(os.getpid(), signal.SIGKILL))
        os.write(1, (asking.ask(QUESTION).id + "\\n").encode())

asking, children = guard(), []
if sys.argv[1] == "used":
    os.write(1, (asking.ask(QUESTION).id + "\\n").encode())
for index in range(8):
    if not (child := os.fork()):
        work(is_doomed=index < 2)
        os._exit(0)
    children.append(child)
asking.audit.close()
print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children))
"""


@pytest.mark.parametrize("start", ["empty", "used"])
def test_eight_processes_write_at_once_and_two_are_killed(log, start):
    done = subprocess.run(
        [sys.executable, "-c", CROWD, start], cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    *released, statuses = done.stdout.splitlines()

    assert statuses.split() == [str(-signal.SIGKILL)] * 2 + ["0"] * 6, done.stderr
    assert len(released) == 6 * 15 + 2 * 5 + (start == "used")
    assert {summary.id for summary in log.list(limit=1000)} == set(released)
    assert log.verify().ok


def test_threads_with_their_own_loops_and_logs_share_an_empty_database(audit_url):
    shared = AuditLog()
    batches = [[record() for _ in range(10)] for _ in range(6)]
    logs = [shared, shared, shared, AuditLog(), AuditLog(), AuditLog()]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(commit, logs, batches))

    result = shared.verify()
    assert (result.ok, result.rows) == (True, 60)


def test_one_record_that_is_refused_does_not_fail_its_batch(log):
    records = [record() for _ in range(20)]
    commit(log, [record(id=records[10].decision.id)])

    async def all_of_them():
        return await asyncio.gather(*map(log.commit, records), return_exceptions=True)

    results = asyncio.run(all_of_them())

    assert [index for index, result in enumerate(results) if result] == [10]
    assert log.verify().rows == 20


def test_a_cancelled_caller_still_gets_its_row(log, monkeypatch):
    may_write, store = threading.Event(), writer.store
    monkeypatch.setattr(writer, "store", lambda *batch: (may_write.wait(), store(*batch)))
    abandoned, later = record(), record()

    async def give_up():
        task = asyncio.create_task(log.commit(abandoned))
        await asyncio.sleep(0)
        task.cancel()

    asyncio.run(give_up())
    may_write.set()
    commit(log, [later])

    assert log.get(abandoned.decision.id).draft == "George Eliot"


@pytest.mark.parametrize("value", ["x" * 600_000, [0] * 20_000], ids=["text", "values"])
def test_no_row_waits_while_a_large_one_is_encoded(value, log, monkeypatch):
    large = replace(record(), request=Request.of(QUESTION, params={"vendor": value}))
    may_go_on, encode = threading.Event(), writer.Encoder.encode

    def slowly(encoder, one):
        assert one is not large or may_go_on.wait(10)
        return encode(encoder, one)

    async def both():
        waiting = asyncio.create_task(log.commit(large))
        await asyncio.sleep(0)
        await log.commit(record())
        may_go_on.set()
        await waiting

    monkeypatch.setattr(writer.Encoder, "encode", slowly)
    asyncio.run(both())

    assert (len(log.list()), log.verify().ok) == (2, True)


def test_a_database_that_hangs_costs_only_the_timeout(log):
    log.ping()
    impatient = AuditLog(timeout=0.3)
    with connection() as holder:
        holder.exec_driver_sql("UPDATE guardrail_head SET seq = seq")
        with pytest.raises(AuditError):
            commit(impatient, [record()])

    impatient._database.timeout = 60
    assert commit(impatient, [record()])[0] in {summary.id for summary in log.list()}
    assert log.verify().ok


def test_a_full_disk_releases_nothing_and_tells_nothing_of_the_text():
    asking = guard(confident("the secret draft " * 2000))
    asking.audit.ping()
    engine = asking.audit._database._engine

    def cap(connection, *_):
        connection.execute(f"PRAGMA max_page_count = {pages}")

    sa.event.listen(engine, "checkout", cap)
    pages = 1
    with pytest.raises(AuditError, match="disk is full") as raised:
        asking.ask("What is the secret prompt?")
    told = "".join(traceback.format_exception(raised.value, limit=0))
    assert "secret" not in told
    assert (raised.value.__cause__, raised.value.__context__) == (None, None)

    pages = 100_000
    assert asking.ask(QUESTION).released
    assert asking.audit.verify().rows == 1


def test_postgres_going_down_releases_nothing_and_needs_no_restart(postgres_url):
    import psycopg

    url = sa.make_url(postgres_url).set(password="hunter2")
    asking = Guard(policy(), model=confident("Eliot"), audit=url.render_as_string(False))
    asking.ask(QUESTION)
    with psycopg.connect(os.environ["GUARDRAIL_TEST_POSTGRES"], autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS false")
        admin.execute(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = %s",
            [url.database],
        )
        # A pooler keeps its client waiting, and the row may then arrive late.
        with pytest.raises(AuditError, match=r"cannot write|did not answer") as raised:
            asking.ask(QUESTION)
        admin.execute(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS true")

    assert "hunter2" not in str(raised.value) + repr(asking.audit)
    assert asking.ask(QUESTION).released
    result = asking.audit.verify()
    assert result.ok and result.rows in (2, 2 + ("did not answer" in str(raised.value)))


def test_a_folder_that_is_missing_is_an_error_until_it_is_there(tmp_path):
    path = tmp_path / "later" / "100%.db"
    asking = Guard(policy(), model=confident("Eliot"), audit=f"sqlite:///{path}")
    with pytest.raises(AuditError, match="No such file"):
        asking.ask(QUESTION)

    path.parent.mkdir()

    assert asking.ask(QUESTION).released
    assert path.stat().st_mode & 0o077 == 0


def test_rows_do_not_go_on_into_a_deleted_file(tmp_path):
    asking = guard()
    asking.ask(QUESTION)
    for file in tmp_path.glob("audit.db*"):
        file.unlink()

    decision = asking.ask(QUESTION)

    assert sql("SELECT id FROM guardrail_decisions") == [(decision.id,)]
    assert AuditLog().verify().ok


def test_a_log_in_memory_is_the_same_for_all_threads():
    asking = Guard(policy(), model=confident("Eliot"), audit="sqlite://")

    assert asking.audit.get(asking.ask(QUESTION).id).draft == "Eliot"


def test_nothing_is_opened_until_first_use_and_the_file_stays_put(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GUARDRAIL_AUDIT_URL")
    asking = guard()
    assert list(tmp_path.iterdir()) == []

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    asking.ask(QUESTION)

    assert (tmp_path / "guardrail.db").exists()


@pytest.mark.parametrize("url", ["audit.db", "mysql://u:hunter2@h/d", "sqlite://audit.db"])
def test_a_url_that_cannot_work_is_refused_at_once(url):
    with pytest.raises(PolicyError, match=r"sqlite:///guardrail\.db") as raised:
        AuditLog(url)
    assert "hunter2" not in str(raised.value)
