import logging

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from guardrail import AuditError, InputError
from guardrail.audit import AuditLog, schema
from tests.audit.traffic import QUESTION, connection, everything_stored, guard, sql


def test_migrating_an_empty_database_gives_the_models_schema(log):
    handlers = list(logging.root.handlers)

    log.ping()

    with connection() as opened:
        options = {"version_table": schema.VERSION_TABLE, "compare_type": True}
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
