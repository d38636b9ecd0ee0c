"""Alembic migrations of the audit log. They are applied on first use."""
