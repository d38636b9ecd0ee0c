"""Index the decisions that a log held before it had a search index."""

import json
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from guardrail.audit.storage import search
from guardrail.audit.storage import search as terms
from guardrail.audit.storage.content import keep_blobs, restore_blobs
from guardrail.audit.storage.decode import blob_data
from guardrail.audit.storage.query import StoredRow, rows
from guardrail.audit.storage.schema import INDEXED, contents, decisions, links

_PAGE = 200
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError)
"""A damaged row must not stop a migration, after which `verify` can name it."""


def fill(connection: sa.Connection) -> None:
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
            (row, [*terms.of_row(row, linked[row["seq"]]), *_words(connection, row)])
            for row in page
            if isinstance(row["created_at"], datetime)
        ]
        search.add(connection, found)


def _words(connection: sa.Connection, row: StoredRow) -> list[str]:
    with suppress(*_DAMAGE):
        body: dict[str, Any] = json.loads(row["body"] or "{}")
        needed = keep_blobs(body, "question", "draft", "escalation")
        restore_blobs(body, blob_data(connection, [needed]))
        return terms.of_texts(body)
    return []
