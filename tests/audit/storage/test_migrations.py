import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from guardrail import AuditError, InputError
from guardrail.audit import AuditLog, Filter
from guardrail.audit.storage import schema
from tests.audit.traffic import QUESTION, connection, everything_stored, guard, sql
from tests.released.test_stored import as_far_as
from tests.server.running import eventually

RELEASED = Path(__file__).parents[2] / "released"
VERSIONS = {"bb7c217": "0001", "48bfb51": "0002"}


@pytest.fixture(params=VERSIONS)
def released(request, audit_url, tmp_path):
    """A release's database. PostgreSQL gets that release's schema, and the same rows."""
    folder, version = RELEASED / request.param, VERSIONS[request.param]
    shutil.copy(folder / "audit.db", tmp_path / "audit.db")
    if audit_url.startswith("postgres"):
        source = sa.create_engine(f"sqlite:///{tmp_path}/audit.db", poolclass=sa.NullPool)
        with source.connect() as old, connection() as new:
            config = Config(attributes={"connection": new})
            config.set_main_option("script_location", "guardrail.migrations:.")
            command.upgrade(config, version)
            (tables := sa.MetaData()).reflect(new)
            for table in tables.sorted_tables:
                new.execute(table.delete())
                is_index = table.name == schema.search.name
                query = f"SELECT {'rowid, ' * is_index}* FROM {table.name}"
                for row in old.exec_driver_sql(query).mappings().all():
                    new.execute(table.insert(), dict(row))
    assert sql("SELECT * FROM guardrail_version") == [(version,)]
    return [json.loads(line) for line in (folder / "export.jsonl").read_text().splitlines()]


def test_the_released_database_migrates_whole_and_can_be_searched(released, log):
    ((seq, last),) = sql("SELECT seq, hash FROM guardrail_head")

    assert as_far_as(released, [entry.document() for entry in log.entries()]) == released
    assert log.verify(f"{seq}:{last}").ok
    for row in released:
        words = f"{row['question']} {row['draft'] or ''}" if row["stored"] == "text" else None
        where = Filter(search=words, action=row["action"], policy=row["policy"], user=row["user"])
        assert row["id"] in [summary.id for summary in log.list(where, 1000)]
    waiting = log.queue()
    assert all(one in log.queue(policy=one.policy) for one in waiting)

    log.resolve(waiting[0].id, "reject", spans=[(0, 1)])
    guard().ask(QUESTION)
    assert (log.erase(released[0]["id"]), log.verify(f"{seq}:{last}").ok) == (1, True)


def test_a_damaged_row_does_not_stop_the_migration(released, log):
    sql("UPDATE guardrail_contents SET body = '[' WHERE seq = 1")

    assert log.verify().fault.seq == 1


@pytest.mark.parametrize("audit_url", ["postgres"], indirect=True)
def test_an_old_replica_commits_before_the_migration_or_is_stopped_by_it(released, log):
    def waiting(count):
        blocked = "datname = current_database() AND wait_event_type = 'Lock'"
        return sql(f"SELECT count(*) FROM pg_stat_activity WHERE {blocked}") == [(count,)]

    def lock_the_head(replica):  # as every release does before it writes
        query = "SELECT (SELECT version_num FROM guardrail_version) FROM guardrail_head FOR UPDATE"
        return replica.exec_driver_sql(query).scalar()

    def later():
        with connection() as replica:
            return lock_the_head(replica)

    with ThreadPoolExecutor() as pool, connection() as earlier:
        lock_the_head(earlier)
        migrated = pool.submit(log.ping)
        eventually(lambda: waiting(1) or migrated.done())
        assert not migrated.done()
        version = pool.submit(later)
        eventually(lambda: waiting(2))

    assert (version.result(), log.verify().ok) == (schema.VERSION, True)


def test_migrating_an_empty_database_gives_the_models_schema(log):
    handlers = list(logging.root.handlers)

    log.ping()

    with connection() as opened:
        options = {"version_table": schema.VERSION_TABLE, "compare_type": True}
        options["include_name"] = lambda name, *_: not str(name).startswith(schema.search.name)
        context = MigrationContext.configure(opened, opts=options)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.VERSION
    assert logging.root.handlers == handlers


def test_the_applications_own_alembic_table_is_left_alone(log):
    sql(
        "CREATE TABLE alembic_version (version_num TEXT)",
        "INSERT INTO alembic_version VALUES ('z')",
    )

    assert guard().ask(QUESTION).released
    assert sql("SELECT * FROM alembic_version") == [("z",)]


def test_a_migration_that_fails_leaves_nothing_behind(log):
    sql("CREATE TABLE guardrail_queue (mine TEXT)")
    with pytest.raises(AuditError, match="already exists"):
        log.ping()
    with connection() as opened:
        assert sa.inspect(opened).get_table_names() == ["guardrail_queue"]

    sql("DROP TABLE guardrail_queue")

    assert log.verify().ok


def test_a_database_from_a_newer_release_is_refused_untouched(audit_url):
    sql(
        "CREATE TABLE guardrail_version (version_num TEXT)",
        "INSERT INTO guardrail_version VALUES ('9999')",
    )
    before = everything_stored()

    for use in (lambda: guard().ask(QUESTION), AuditLog().list, lambda: AuditLog().prune("1d")):
        with pytest.raises(AuditError, match="newer release"):
            use()

    assert everything_stored() == before


def test_a_running_guard_stops_when_a_newer_release_migrates(audit_url):
    asking = guard()
    asking.ask(QUESTION)
    sql("UPDATE guardrail_version SET version_num = '9999'")

    with pytest.raises(AuditError, match="newer release"):
        asking.ask(QUESTION)


def test_reading_creates_no_log(audit_url, tmp_path):
    with pytest.raises(InputError, match="no audit log"):
        AuditLog(create=False).list()

    assert list(tmp_path.iterdir()) == []
    with connection() as opened:
        assert sa.inspect(opened).get_table_names() == []
