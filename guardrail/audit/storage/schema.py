"""The tables. Any change here needs a migration.

Decisions and events share one sequence and one hash chain. They are append-only, except that an
unfinished decision is filled in once, by an event that keeps what it replaces. All that is
textual or personal lies in contents, links and blobs, which can be erased: a chained row holds
only a salted digest of it. JSON is kept as text, so that it reads back byte for byte as hashed.
"""

from datetime import UTC, datetime
from typing import Any, Final

import sqlalchemy as sa

VERSION = "0003"
"""The newest migration."""
VERSION_TABLE = "guardrail_version"
UNFINISHED: Final = "unfinished"
"""The action of a row that was committed before its decision, and has no outcome yet."""
INDEXED = ("action", "rule", "policy", "revision", "model", "failed", "sampled", "unchecked")
"""The columns of a decision that a `Filter` can match on."""


class Moment(sa.TypeDecorator[datetime]):
    """A time in UTC. SQLite holds it as ISO text of a fixed width, which sorts as times do."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> sa.types.TypeEngine[Any]:
        return sa.Text() if dialect.name == "sqlite" else sa.DateTime(timezone=True)

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> Any:
        return iso(value) if value and dialect.name == "sqlite" else value

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        if isinstance(value, datetime):
            return value.astimezone(UTC)
        try:
            return datetime.fromisoformat(value)
        except (TypeError, ValueError):
            return value  # NULL, or a tampered value that `verify` must be able to report


def iso(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="microseconds")


metadata = sa.MetaData()
_Seq = sa.BigInteger().with_variant(sa.Integer, "sqlite")  # there, INTEGER is the row's own key


def _key(name: str, kind: Any = _Seq) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def _column(name: str, kind: Any = sa.Text) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _only(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


# A single row that holds the head of the hash chain. Writers take turns by locking it.
head = sa.Table(
    "guardrail_head",
    metadata,
    _key("id", sa.Integer),
    _column("seq", _Seq),
    _column("hash"),
    sa.Column("key_id", sa.Text),
    sa.Column("seal", sa.Text),
)

decisions = sa.Table(
    "guardrail_decisions",
    metadata,
    _key("seq"),
    _column("id"),
    _column("created_at", Moment),
    _column("action"),
    sa.Column("rule", sa.Text),
    _column("policy"),
    _column("revision"),
    _column("model"),
    _column("mode"),
    _column("released", sa.Boolean),
    _column("checked", sa.Boolean),
    _column("failed", sa.Boolean),
    _column("awaits_review", sa.Boolean),
    _column("sampled", sa.Boolean),
    _column("calls", sa.Integer),
    _column("probes_used", sa.Integer),
    _column("input_tokens", sa.BigInteger),
    _column("output_tokens", sa.BigInteger),
    _column("latency_ms", sa.BigInteger),
    _column("signals"),
    _column("details"),
    _column("revision_digest"),
    _column("content_digest"),
    sa.Column("key_id", sa.Text),
    _column("hash"),
    sa.Column("unchecked", sa.Text),
    sa.Column("not_needed", sa.Text),
    sa.Column("cached_tokens", sa.BigInteger),
    sa.Column("draft_cost", sa.Double),
    sa.Column("check_cost", sa.Double),
    sa.Column("cache_write_tokens", sa.BigInteger),
    sa.Column("retried", sa.Boolean),
    sa.Index("guardrail_decisions_id", "id", unique=True),
    sa.Index("guardrail_decisions_time", "created_at", "seq"),
    *(sa.Index(f"guardrail_decisions_{name}", name, "created_at", "seq") for name in INDEXED),
)

# Events after a decision: outcome, review, label, feedback, erase or prune.
events = sa.Table(
    "guardrail_events",
    metadata,
    _key("seq"),
    _column("created_at", Moment),
    _column("kind"),
    sa.Column("decision_seq", _Seq),
    sa.Column("correct", sa.Boolean),
    _column("details"),
    sa.Column("content_digest", sa.Text),
    sa.Column("key_id", sa.Text),
    _column("hash"),
    sa.Column("rest_correct", sa.Boolean),  # see Label.rest_correct
    sa.Index("guardrail_events_decision", "decision_seq", "seq"),
    sa.Index("guardrail_events_kind", "kind", "seq"),
    sa.Index(
        "guardrail_events_one_review", "decision_seq", unique=True, **_only("kind = 'review'")
    ),
)

revisions = sa.Table(
    "guardrail_revisions", metadata, _key("digest", sa.Text), _column("id"), _column("document")
)

# The erasable part of a decision or an event. question and draft are excerpts, for lists.
contents = sa.Table(
    "guardrail_contents",
    metadata,
    _key("seq"),
    _column("salt"),
    _column("question"),
    _column("draft"),
    _column("tags"),
    _column("body"),
)

# Images and long texts, each stored once under its digest.
blobs = sa.Table(
    "guardrail_blobs", metadata, _key("digest", sa.Text), _column("data", sa.LargeBinary)
)

# Links each row to the digests of its blobs, its user and its tags, indexed both ways.
links = sa.Table(
    "guardrail_links",
    metadata,
    _key("seq"),
    _key("digest", sa.Text),
    _column("created_at", Moment),
    sa.Index("guardrail_links_digest", "digest", "created_at", "seq"),
)

# The terms of each decision. Each database has its own kind of table for this: see search.py.
search = sa.table(
    "guardrail_search",
    sa.column("rowid", sa.BigInteger),
    sa.column("seq", sa.BigInteger),
    sa.column("words"),
)

# Pending reviews and webhook deliveries, by decision. A row is deleted when its work is done.
queue = sa.Table(
    "guardrail_queue",
    metadata,
    _key("seq"),
    _column("kind"),
    sa.Column("policy", sa.Text),
    sa.Column("reviewer", sa.Text),
    sa.Column("session", sa.Text),
    sa.Column("held_until", Moment),
    sa.Index("guardrail_queue_kind", "kind", "seq"),
    sa.Index("guardrail_queue_policy", "policy", "kind", "seq"),
    sa.Index("guardrail_queue_session", "session"),
)
deliveries = sa.Table(
    "guardrail_deliveries",
    metadata,
    _key("seq"),
    _column("attempts", sa.Integer),
    _column("due_at", Moment),
    sa.Column("error", sa.Text),
    sa.Index("guardrail_deliveries_due", "due_at"),
)
