"""Add costs, reasons for not checking, reviewers' claims and the search index.

Every new column of a chained table starts as NULL, which a row's hash leaves out.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

from guardrail.audit.storage import reindex

revision = "0002"
down_revision = "0001"

MOMENT = sa.DateTime(timezone=True).with_variant(sa.Text, "sqlite")
COLUMNS: dict[str, dict[str, Any]] = {
    "guardrail_decisions": {
        "unchecked": sa.Text(),
        "not_needed": sa.Text(),
        "cached_tokens": sa.BigInteger(),
        "draft_cost": sa.Double(),
        "check_cost": sa.Double(),
    },
    "guardrail_events": {"rest_correct": sa.Boolean()},
    "guardrail_queue": {
        "policy": sa.Text(),
        "reviewer": sa.Text(),
        "session": sa.Text(),
        "held_until": MOMENT,
    },
}
SEARCH = {
    "sqlite": [
        "CREATE VIRTUAL TABLE guardrail_search USING fts5(words, seq UNINDEXED,"
        " tokenize = \"ascii tokenchars '_'\", detail = none, columnsize = 0)"
    ],
    "postgresql": [
        "CREATE TABLE guardrail_search"
        " (rowid BIGINT PRIMARY KEY, seq BIGINT NOT NULL, words TSVECTOR NOT NULL)",
        "CREATE INDEX guardrail_search_words ON guardrail_search USING gin (words)"
        " WITH (gin_pending_list_limit = 256)",
    ],
}


def upgrade() -> None:
    for table, columns in COLUMNS.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
    op.create_index(
        "guardrail_decisions_unchecked", "guardrail_decisions", ["unchecked", "created_at", "seq"]
    )
    op.execute(
        "UPDATE guardrail_queue SET policy ="
        " (SELECT policy FROM guardrail_decisions d WHERE d.seq = guardrail_queue.seq)"
    )
    op.create_index("guardrail_queue_policy", "guardrail_queue", ["policy", "kind", "seq"])
    op.create_index("guardrail_queue_session", "guardrail_queue", ["session"])

    connection = op.get_bind()
    for statement in SEARCH[connection.dialect.name]:
        op.execute(statement)
    reindex.fill(connection)
