"""Add the tokens written to a provider's cache, and whether a tool call was retried.

Rows may now have the action `revise`. Older releases cannot read those, and refuse this version.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("guardrail_decisions", sa.Column("cache_write_tokens", sa.BigInteger))
    op.add_column("guardrail_decisions", sa.Column("retried", sa.Boolean))
