"""Run the migrations on the connection that the audit log has locked. No logging is set up."""

from alembic import context

from guardrail.audit.storage.schema import VERSION_TABLE, metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
    render_as_batch=True,
)
context.run_migrations()
