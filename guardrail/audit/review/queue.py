"""The review queue: which drafts wait, and which reviewer has reserved each."""

import heapq
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import sqlalchemy as sa

from guardrail.audit.entry import Waiting
from guardrail.audit.storage.content import sha256, storable
from guardrail.audit.storage.encode import short_name
from guardrail.audit.storage.schema import queue
from guardrail.base.errors import InputError, unknown

_HOLD = timedelta(minutes=10)
_FREE = {"reviewer": None, "session": None, "held_until": None}


@dataclass(frozen=True)
class ReviewQueue:
    """The waiting drafts of one kind or both, and of one policy or all."""

    kind: Waiting | None = None
    policy: str | None = None

    def __post_init__(self) -> None:
        if self.kind and self.kind not in get_args(Waiting):
            raise InputError(unknown("kind", self.kind, get_args(Waiting)))

    def page(self, connection: sa.Connection, limit: int, *conditions: Any) -> list[int]:
        """Return the oldest row numbers. Each kind is queried separately, to use its index."""
        query = sa.select(queue.c.seq).where(*self._scope, *conditions)
        query = query.order_by(queue.c.seq).limit(limit)
        kinds = [self.kind] if self.kind else get_args(Waiting)
        pages = [connection.scalars(query.where(queue.c.kind == kind)).all() for kind in kinds]
        return list(heapq.merge(*pages))[:limit]

    def sizes(self, connection: sa.Connection) -> dict[str, int]:
        query = sa.select(queue.c.kind, sa.func.count()).where(*self._scope).group_by(queue.c.kind)
        counts = {row[0]: row[1] for row in connection.execute(query)}
        return dict.fromkeys(get_args(Waiting), 0) | counts

    def claim(
        self,
        connection: sa.Connection,
        reviewer: str,
        session: str,
        wanted: int | None,
        after: int | None,
    ) -> int | None:
        """Reserve one draft for a session, and free its others. This needs the chain's lock."""
        now, session = datetime.now(UTC), sha256(storable(session).encode())
        is_mine = queue.c.session == session
        is_free = sa.or_(queue.c.held_until.is_(None), queue.c.held_until < now, is_mine)
        seq: int | None
        if wanted is not None:
            seq = connection.scalar(sa.select(queue.c.seq).where(queue.c.seq == wanted, is_free))
        else:
            held = connection.scalar(sa.select(queue.c.seq).where(is_mine)) or 0
            first = queue.c.seq == held if after is None else queue.c.seq > after
            found = self.page(connection, 1, first, is_free) or self.page(connection, 1, is_free)
            seq = found[0] if found else None
        if seq is not None:
            hold = {"reviewer": short_name(reviewer), "session": session, "held_until": now + _HOLD}
            connection.execute(queue.update().where(is_mine), _FREE)
            connection.execute(queue.update().where(queue.c.seq == seq), hold)
        return seq

    @property
    def _scope(self) -> list[sa.ColumnElement[bool]]:
        return [] if self.policy is None else [queue.c.policy == short_name(self.policy)]
