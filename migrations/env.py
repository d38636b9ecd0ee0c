"""Runs on the connection that ``guardrail.audit.migrate`` has locked, and configures no logging."""

from alembic import context

from guardrail.audit.schema import VERSION_TABLE, metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
    render_as_batch=True,
)
context.run_migrations()
