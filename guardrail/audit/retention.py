"""Erase and prune decisions. Both record what they removed, so that `verify` still passes."""

from __future__ import annotations

from collections.abc import Sequence, Set
from datetime import datetime

import sqlalchemy as sa
from pydantic import BaseModel

from guardrail.audit.entry import CopiesRemain
from guardrail.audit.review import webhooks
from guardrail.audit.storage import search
from guardrail.audit.storage.chain import Appender, Chain
from guardrail.audit.storage.content import is_blob
from guardrail.audit.storage.database import Database
from guardrail.audit.storage.decode import Reader
from guardrail.audit.storage.query import rows
from guardrail.audit.storage.schema import (
    blobs,
    contents,
    decisions,
    deliveries,
    events,
    iso,
    links,
    queue,
)

_STEP = 1000
"""The rows per transaction. Live decisions can be written between transactions."""


class Pruned(BaseModel, frozen=True):
    decisions: int
    unreviewed: int
    """Escalations among them that were still waiting, or whose outcome was not yet delivered."""
    erased: int
    """Old decisions that follow a newer row in the chain, so only their content was removed."""
    copies_remain: bool = False
    """A reader kept SQLite from overwriting the text. The next prune or erasure does it."""


def erase(chain: Chain, chosen: sa.ColumnElement[bool]) -> int:
    """Remove the content of the chosen decisions, and of their reviews and labels."""
    count = _erase(chain, chosen)
    if not _overwrite(chain.database):
        raise CopiesRemain(
            f"{count:,} erased from the tables, but copies of erased text remain in the files of "
            f"{chain.database.name}: another connection, such as a backup, is still reading the "
            "log as it was. Erase again when it has finished."
        )
    return count


def _erase(chain: Chain, chosen: sa.ColumnElement[bool]) -> int:
    query = (
        sa.select(decisions, queue.c.kind)
        .join_from(decisions, contents, contents.c.seq == decisions.c.seq)
        .outerjoin_from(decisions, queue, queue.c.seq == decisions.c.seq)
        .where(chosen)
        .limit(_STEP)
    )
    reader, total, count = Reader(chain.database), 0, _STEP
    while count == _STEP:
        with chain.appending() as appender:
            found = rows(appender.connection, query)
            _forget(appender.connection, [row["seq"] for row in found])
            search.remove(appender.connection, found)
            search.add(appender.connection, [(row, search.of_row(row)) for row in found])
            for row in found:
                appender.event("erase", row["seq"], {})
                if row["kind"] == "escalation":  # tell the application, which is waiting for it
                    revision = reader.revision(row["revision_digest"], appender.connection)
                    webhooks.enqueue(appender, row["seq"], revision)
        total += (count := len(found))
    return total


def _overwrite(database: Database) -> bool:
    """Get rid of the copies that SQLite keeps of what was deleted, and say whether that worked."""
    search.purge(database)
    return database.flush()


def prune(chain: Chain, before: datetime) -> Pruned:
    """Remove the chain's oldest rows, up to the first that is not older than `before`."""
    removed = unreviewed = 0
    with chain.database.reading() as connection:
        last = _last_old_row(connection, before)
    while True:
        with chain.appending() as appender:
            if (counts := _prune_step(appender, last, before)) is None:
                break
        removed, unreviewed = removed + counts[0], unreviewed + counts[1]
    erased = _erase(chain, decisions.c.created_at < before)
    remain = not _overwrite(chain.database)
    return Pruned(decisions=removed, unreviewed=unreviewed, erased=erased, copies_remain=remain)


def _last_old_row(connection: sa.Connection, before: datetime) -> int:
    newest = [0]
    young: list[int] = []
    for table in (decisions, events):
        newest += connection.scalars(sa.select(table.c.seq).order_by(table.c.seq.desc()).limit(1))
        query = sa.select(table.c.seq).where(table.c.created_at >= before).order_by(table.c.seq)
        young += connection.scalars(query.limit(1))
    return min(young) - 1 if young else max(newest)


def _prune_step(appender: Appender, last: int, before: datetime) -> tuple[int, int] | None:
    connection = appender.connection
    oldest = sorted(
        (row.seq, row.hash)
        for table in (decisions, events)
        for row in connection.execute(
            sa.select(table.c.seq, table.c.hash)
            .where(table.c.seq <= last)
            .order_by(table.c.seq)
            .limit(_STEP)
        )
    )[:_STEP]
    if not oldest:
        return None
    through, its_hash = oldest[-1]
    waiting = queue.delete().where(queue.c.seq <= through, queue.c.kind == "escalation")
    unsent = deliveries.delete().where(deliveries.c.seq <= through)
    unreviewed = connection.execute(waiting).rowcount + connection.execute(unsent).rowcount
    _forget(connection, [seq for seq, _ in oldest])
    old = sa.select(decisions.c.seq, decisions.c.created_at).where(decisions.c.seq <= through)
    search.remove(connection, rows(connection, old))
    connection.execute(events.delete().where(events.c.seq <= through))
    count = connection.execute(decisions.delete().where(decisions.c.seq <= through)).rowcount
    details = {"through": through, "hash": its_hash, "before": iso(before), "decisions": count}
    appender.event("prune", None, details)
    return count, unreviewed


def _forget(connection: sa.Connection, seqs: Sequence[int]) -> None:
    later = connection.scalars(sa.select(events.c.seq).where(events.c.decision_seq.in_(seqs)))
    gone = sorted({*seqs, *later})
    for start in range(0, len(gone), _STEP):
        some = gone[start : start + _STEP]
        remove_contents(connection, some)
        connection.execute(queue.delete().where(queue.c.seq.in_(some)))


def remove_contents(
    connection: sa.Connection, seqs: Sequence[int], still_used: Set[str] = frozenset()
) -> None:
    """Remove these rows' texts, and their blobs unless others link to them or are about to."""
    theirs = connection.scalars(sa.select(links.c.digest).where(links.c.seq.in_(seqs)).distinct())
    unused = [{"unused": d} for d in theirs if is_blob(d) and d not in still_used]
    for table in (links, contents):
        connection.execute(table.delete().where(table.c.seq.in_(seqs)))
    if unused:
        is_shared = sa.exists().where(links.c.digest == blobs.c.digest)
        query = blobs.delete().where(blobs.c.digest == sa.bindparam("unused"), ~is_shared)
        connection.execute(query, unused)
