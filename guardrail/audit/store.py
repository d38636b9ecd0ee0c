"""Put encoded decisions into the chain, or into the rows that their requests began with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import sqlalchemy as sa

from guardrail.audit import retention, search, terms
from guardrail.audit.chain import Appender, Chain
from guardrail.audit.encode import Encoded
from guardrail.audit.query import StoredRow, rows
from guardrail.audit.schema import UNFINISHED, contents, decisions, queue, revisions

_Indexed: TypeAlias = tuple[Mapping[str, Any], list[str]]
"""A row, and its terms for the search index."""
_STORED = (
    sa.select(decisions, contents.c.seq.is_(None).label("is_erased"))
    .outerjoin_from(decisions, contents, contents.c.seq == decisions.c.seq)
    .where(decisions.c.id.in_(sa.bindparam("ids", expanding=True)))
)


def store(chain: Chain, batch: Sequence[Encoded]) -> None:
    """Write decisions in one transaction."""
    used = {revision.digest: revision for one in batch for revision in one.revisions}
    decided = {one.row["id"] for one in batch if one.row["action"] != UNFINISHED}
    times = {one.row["id"]: one.row["created_at"] for one in batch}
    with chain.appending() as end:
        # Remembered by connection, so that a database which was replaced gets them again.
        stored = end.connection.info.setdefault("revisions", set())
        for digest in used.keys() - stored:
            end.add(revisions, digest=digest, id=used[digest].id, document=used[digest].document)
        found = rows(end.connection, _STORED, ids=sorted(times))
        begun = {r["id"]: r for r in found if r["action"] == UNFINISHED and r["id"] in decided}
        # An outcome may overtake a large start. Another request with the same id is refused.
        decided.update(r["id"] for r in found if r["created_at"] == times[r["id"]])
        if begun:
            still_used = {digest for one in batch for digest in one.content.blobs}
            retention.remove_contents(
                end.connection, [r["seq"] for r in begun.values()], still_used
            )
            search.remove(end.connection, begun.values())
        indexed = []
        for encoded in batch:
            if encoded.row["action"] == UNFINISHED and encoded.row["id"] in decided:
                continue  # its outcome is here already
            if row := begun.pop(encoded.row["id"], None):
                indexed.append(_finish(end, row, encoded))
            else:
                seq = end.append(decisions, encoded.row, encoded.content)
                indexed.append(_place(end, {**encoded.row, "seq": seq}, encoded))
        search.add(end.connection, indexed)
    stored.update(used)


def _finish(end: Appender, row: StoredRow, encoded: Encoded) -> _Indexed:
    is_erased = row.pop("is_erased")  # an erasure also holds for text that arrives after it
    finished = end.finish(row, encoded.row, encoded.content.digest)
    if is_erased:
        return finished, terms.of_row(finished)
    end.add_content(finished, encoded.content)
    return _place(end, finished, encoded)


def _place(end: Appender, row: Mapping[str, Any], encoded: Encoded) -> _Indexed:
    """Queue a decision for review, if it is due for one."""
    if row["awaits_review"] or row["sampled"]:
        kind = "escalation" if row["awaits_review"] else "spot_check"
        end.add(queue, seq=row["seq"], kind=kind, policy=row["policy"])
    return row, [*terms.of_row(row, encoded.content.links), *encoded.words]
