"""Create the audit log."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

SEQ = sa.BigInteger().with_variant(sa.Integer, "sqlite")
MOMENT = sa.DateTime(timezone=True).with_variant(sa.Text, "sqlite")


def key(name: str, kind: Any = SEQ) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def index(table: str, name: str, *columns: str, **options: Any) -> None:
    op.create_index(f"guardrail_{table}_{name}", f"guardrail_{table}", columns, **options)


def upgrade() -> None:
    head = op.create_table(
        "guardrail_head",
        key("id", sa.Integer),
        *required(SEQ, "seq"),
        *required(sa.Text, "hash"),
        sa.Column("key_id", sa.Text),
        sa.Column("seal", sa.Text),
    )
    op.bulk_insert(head, [{"id": 1, "seq": 0, "hash": "0" * 64}])

    op.create_table(
        "guardrail_decisions",
        key("seq"),
        *required(sa.Text, "id"),
        *required(MOMENT, "created_at"),
        *required(sa.Text, "action"),
        sa.Column("rule", sa.Text),
        *required(sa.Text, "policy", "revision", "model", "mode"),
        *required(sa.Boolean, "released", "checked", "failed", "awaits_review", "sampled"),
        *required(sa.Integer, "calls", "probes_used"),
        *required(sa.BigInteger, "input_tokens", "output_tokens", "latency_ms"),
        *required(sa.Text, "signals", "details", "revision_digest", "content_digest"),
        sa.Column("key_id", sa.Text),
        *required(sa.Text, "hash"),
    )
    index("decisions", "id", "id", unique=True)
    index("decisions", "time", "created_at", "seq")
    for name in ("action", "rule", "policy", "revision", "model", "failed", "sampled"):
        index("decisions", name, name, "created_at", "seq")

    op.create_table(
        "guardrail_events",
        key("seq"),
        *required(MOMENT, "created_at"),
        *required(sa.Text, "kind"),
        sa.Column("decision_seq", SEQ),
        sa.Column("correct", sa.Boolean),
        *required(sa.Text, "details"),
        sa.Column("content_digest", sa.Text),
        sa.Column("key_id", sa.Text),
        *required(sa.Text, "hash"),
    )
    index("events", "decision", "decision_seq", "seq")
    index("events", "kind", "kind", "seq")
    is_review = sa.text("kind = 'review'")
    only_reviews = {"sqlite_where": is_review, "postgresql_where": is_review}
    index("events", "one_review", "decision_seq", unique=True, **only_reviews)

    op.create_table(
        "guardrail_revisions", key("digest", sa.Text), *required(sa.Text, "id", "document")
    )
    op.create_table(
        "guardrail_contents",
        key("seq"),
        *required(sa.Text, "salt", "question", "draft", "tags", "body"),
    )
    op.create_table("guardrail_blobs", key("digest", sa.Text), *required(sa.LargeBinary, "data"))
    op.create_table(
        "guardrail_links", key("seq"), key("digest", sa.Text), *required(MOMENT, "created_at")
    )
    index("links", "digest", "digest", "created_at", "seq")

    op.create_table("guardrail_queue", key("seq"), *required(sa.Text, "kind"))
    index("queue", "kind", "kind", "seq")
    op.create_table(
        "guardrail_deliveries",
        key("seq"),
        *required(sa.Integer, "attempts"),
        *required(MOMENT, "due_at"),
        sa.Column("error", sa.Text),
    )
    index("deliveries", "due", "due_at")
