"""The hash chain: hash(n) = H(hash(n - 1), table, row n), with H = SHA-256 or, keyed, its HMAC."""

from __future__ import annotations

import hmac
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from guardrail.audit.storage import schema
from guardrail.audit.storage.content import Content, sha256, to_json
from guardrail.audit.storage.database import Database, refuse_newer, stored_version
from guardrail.base.errors import AuditError

KEY = "GUARDRAIL_AUDIT_KEY"
OLD_KEYS = "GUARDRAIL_AUDIT_OLD_KEYS"
START = "0" * 64

_canonical = json.JSONEncoder(
    sort_keys=True,
    separators=(",", ":"),
    default=lambda value: schema.iso(value) if isinstance(value, datetime) else repr(value),
).encode
_HEAD = sa.select(schema.head, stored_version.scalar_subquery().label("version"))
_LOCK_HEAD = _HEAD.with_for_update(of=schema.head)
_INSERTS: dict[str, dict[sa.Table, Any]] = {
    name: {
        table: insert(table).on_conflict_do_nothing()
        if table in (schema.blobs, schema.revisions, schema.deliveries)
        else insert(table)
        for table in schema.metadata.tables.values()
    }
    for name, insert in (("sqlite", sqlite.insert), ("postgresql", postgresql.insert))
}
_MOVE_HEAD = schema.head.update()
_FILL_IN = schema.decisions.update().where(schema.decisions.c.seq == sa.bindparam("place"))
_FILLED_IN = set(schema.decisions.c.keys()) - {"seq", "id", "created_at", "key_id", "hash"}
_TRIAL_BYTES = 32_000
"""The size of a trial write. It exceeds most decisions, so a nearly full disk fails it."""


def row_digest(row: Mapping[str, Any]) -> str:
    """Hash a row. NULLs are left out, so that a later release can add a column."""
    return sha256(_canonical({name: v for name, v in row.items() if v is not None}).encode())


@dataclass(frozen=True)
class SigningKeys:
    """The fingerprint of the key that signs new rows, and all known keys by fingerprint."""

    current: str | None
    known: Mapping[str, bytes] = field(repr=False)

    @classmethod
    def of(cls, key: str | None) -> SigningKeys:
        key = (key or os.environ.get(KEY, "")).strip()
        secrets = [os.fsencode(text) for text in (key, *os.environ.get(OLD_KEYS, "").split())]
        known = {hmac.digest(s, b"key id", "sha256").hex()[:8]: s for s in secrets if s}
        return cls(next(iter(known)) if key else None, known)

    def sign(self, key_id: str | None, *values: object) -> str:
        message = _canonical(values).encode()
        if key_id is None:
            return sha256(message)
        return hmac.digest(self.known[key_id], message, "sha256").hex()

    def link(self, previous: str, table: sa.Table, row: Mapping[str, Any]) -> str:
        """A row's hash. NULLs are left out, so that a later release can add a column."""
        values = {name: v for name, v in row.items() if v is not None and name != "hash"}
        return self.sign(row["key_id"], previous, table.name, values)

    def seal(self, key_id: str | None, seq: int, last: str) -> str | None:
        """Sign the head of a keyed chain, so that it cannot be truncated without the key."""
        return key_id and self.sign(key_id, "head", seq, last)

    def require(self, key_id: str | None) -> None:
        if key_id is not None and key_id not in self.known:
            raise AuditError(
                f"the audit log is keyed, with a key that is not set here (fingerprint {key_id}). "
                f"Put it in {KEY}, or in {OLD_KEYS} if a new key has replaced it."
            )


class Appender:
    """Appends rows while the chain is locked. They are inserted when the `with` block ends."""

    def __init__(self, connection: sa.Connection, keys: SigningKeys) -> None:
        self.connection = connection
        self._keys = keys
        self._rows: dict[sa.Table, list[Mapping[str, Any]]] = defaultdict(list)
        self._finished: list[Mapping[str, Any]] = []
        head = _checked_head(connection, _LOCK_HEAD, keys)
        self._seq: int = head.seq
        self._hash: str = head.hash

    def append(self, table: sa.Table, values: Mapping[str, Any], content: Content | None) -> int:
        """Append a row to the hash chain, and return its sequence number."""
        self._seq += 1
        seq = self._seq
        row = {**values, "seq": seq, "key_id": self._keys.current}
        row["content_digest"] = content and content.digest
        row["hash"] = self._hash = self._keys.link(self._hash, table, row)
        self._rows[table].append(row)
        if content:
            self.add_content(row, content)
        return seq

    def finish(
        self, row: Mapping[str, Any], values: Mapping[str, Any], content_digest: str
    ) -> Mapping[str, Any]:
        """Fill in an unfinished decision, and return its new row.

        The row keeps its place, time and hash. An outcome event holds the values that were
        replaced, from which that hash follows, and a digest of the row as it is now.
        """
        now = {**row, **values, "created_at": row["created_at"], "content_digest": content_digest}
        was = {name: value for name, value in row.items() if now[name] != value}
        self.event("outcome", row["seq"], {"was": was, "now": row_digest(now)})
        self._finished.append({"place": row["seq"], **{name: now[name] for name in _FILLED_IN}})
        return now

    def add_content(self, row: Mapping[str, Any], content: Content) -> None:
        self.add(schema.contents, seq=row["seq"], **content.columns)
        for digest in content.links:
            self.add(schema.links, seq=row["seq"], digest=digest, created_at=row["created_at"])
        for digest, data in content.blobs.items():
            self.add(schema.blobs, digest=digest, data=data)

    def event(
        self,
        kind: str,
        decision_seq: int | None,
        details: Mapping[str, Any],
        *,
        correct: bool | None = None,
        rest_correct: bool | None = None,
        content: Content | None = None,
    ) -> None:
        values = {
            "created_at": datetime.now(UTC),
            "kind": kind,
            "decision_seq": decision_seq,
            "correct": correct,
            "rest_correct": rest_correct,
            "details": to_json(details),
        }
        self.append(schema.events, values, content)

    def add(self, table: sa.Table, **row: Any) -> None:
        """Insert a row that is not chained."""
        self._rows[table].append(row)

    def flush(self) -> None:
        if self._finished:
            self.connection.execute(_FILL_IN, self._finished)
        for table, rows in self._rows.items():
            self.connection.execute(_INSERTS[self.connection.dialect.name][table], rows)
        if self._rows:
            key_id = self._keys.current
            seal = self._keys.seal(key_id, self._seq, self._hash)
            head = {"seq": self._seq, "hash": self._hash, "key_id": key_id, "seal": seal}
            self.connection.execute(_MOVE_HEAD, head)


@dataclass(frozen=True)
class Chain:
    """The hash chain in one database, with the keys that sign it."""

    database: Database
    keys: SigningKeys

    @contextmanager
    def appending(self) -> Iterator[Appender]:
        """A write transaction that excludes all others, in any process."""
        with self.database.writing() as connection:
            appender = Appender(connection, self.keys)
            yield appender
            appender.flush()

    def check(self) -> None:
        """Raise if the schema, key or head would prevent an append. This takes no lock."""
        with self.database.reading() as connection:
            _checked_head(connection, _HEAD, self.keys)

    def try_writing(self) -> None:
        """Test that the log is writable, by inserting and then deleting a trial row."""
        trial = {"digest": "trial", "data": os.urandom(_TRIAL_BYTES)}
        with self.appending() as appender:
            appender.connection.execute(schema.blobs.insert(), trial)
            appender.connection.execute(
                schema.blobs.delete().where(schema.blobs.c.digest == "trial")
            )


def _checked_head(connection: sa.Connection, query: sa.Executable, keys: SigningKeys) -> Any:
    head = connection.execute(query).first()
    if head is None:
        raise AuditError("the audit log has lost its head. Run: guardrail audit verify")
    refuse_newer(head.version)
    keys.require(head.key_id)
    if head.key_id and not keys.current:
        raise AuditError(f"the audit log is keyed, so writing to it needs {KEY}")
    if head.seal != keys.seal(head.key_id, head.seq, head.hash):
        raise AuditError("the audit log's head was changed. Run: guardrail audit verify")
    return head
