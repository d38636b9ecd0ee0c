"""Add costs, reasons for not checking, reviewers' claims and the search index.

Every new column of a chained table starts as NULL, which a row's hash leaves out.
"""

import json
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

from guardrail.audit.storage import search
from guardrail.audit.storage.content import keep_blobs, restore_blobs
from guardrail.audit.storage.decode import blob_data
from guardrail.audit.storage.query import StoredRow, rows
from guardrail.audit.storage.schema import INDEXED, contents, decisions, links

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


_PAGE = 200
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError)
"""Errors from a damaged row. The migration ignores them, and `verify` reports the row later."""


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
    _index_old_decisions(connection)


def _index_old_decisions(connection: sa.Connection) -> None:
    columns = (decisions.c[name] for name in ("seq", "id", "created_at", *INDEXED))
    query = sa.select(*columns, contents.c.body).order_by(decisions.c.seq).limit(_PAGE)
    query = query.outerjoin_from(decisions, contents, contents.c.seq == decisions.c.seq)
    last = 0
    while page := rows(connection, query.where(decisions.c.seq > last)):
        first, last = page[0]["seq"], page[-1]["seq"]
        linked = defaultdict(list)
        for link in rows(connection, links.select().where(links.c.seq.between(first, last))):
            linked[link["seq"]].append(link["digest"])
        found = [
            (row, [*search.of_row(row, linked[row["seq"]]), *_words(connection, row)])
            for row in page
            if isinstance(row["created_at"], datetime)
        ]
        search.add(connection, found)


def _words(connection: sa.Connection, row: StoredRow) -> list[str]:
    with suppress(*_DAMAGE):
        body: dict[str, Any] = json.loads(row["body"] or "{}")
        needed = keep_blobs(body, "question", "draft", "escalation")
        restore_blobs(body, blob_data(connection, [needed]))
        return search.of_texts(body)
    return []
