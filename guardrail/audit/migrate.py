"""Bring a database to this release's schema, however many processes try at once."""

import sqlalchemy as sa

from guardrail.audit.schema import VERSION, VERSION_TABLE
from guardrail.base.errors import AuditError

_POSTGRES_LOCK = int.from_bytes(b"guardrai")

stored_version: sa.Select[str] = sa.select(sa.column("version_num")).select_from(
    sa.table(VERSION_TABLE)
)


def version(connection: sa.Connection) -> str | None:
    """The schema's version, or ``None`` before the first migration."""
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return refuse_newer(connection.scalar(stored_version))


def refuse_newer(found: str | None) -> str | None:
    if found is not None and found > VERSION:
        raise AuditError(
            f"the audit log has schema {found}, from a newer release; this one knows {VERSION}. "
            "Nothing was changed. Run: pip install --upgrade uncertainty-guardrail"
        )
    return found


def upgrade(connection: sa.Connection) -> None:
    """Migrate inside a write transaction. Alembic is not thread-safe: callers take turns."""
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRES_LOCK)))
    if version(connection) != VERSION:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "guardrail.migrations:.")
        command.upgrade(config, "head")
