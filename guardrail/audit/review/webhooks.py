"""Send outcomes at least once, signed as Standard Webhooks prescribes (standardwebhooks.com).

A delivery is queued in its review's own transaction, and stays queued until it gets a 2xx.
"""

from __future__ import annotations

import base64
import hmac
import os
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from pydantic import BaseModel

from guardrail.audit.entry import Entry, Outcome, UnknownDecision
from guardrail.audit.storage.chain import Appender
from guardrail.audit.storage.content import to_json
from guardrail.audit.storage.database import Database
from guardrail.audit.storage.query import StoredRow, rows
from guardrail.audit.storage.schema import decisions, deliveries
from guardrail.pipeline.record import Revision

_TIMEOUT_SECONDS = 5
_LEASE = timedelta(seconds=60)
"""If a sender dies, another takes over after this long."""
_ROUND = 100


class Deliveries(BaseModel, frozen=True):
    """The result of one round of sending. `pending` counts the webhooks still undelivered."""

    delivered: int
    failed: int
    pending: int
    errors: tuple[str, ...]


def enqueue(appender: Appender, seq: int, revision: Revision) -> None:
    """Queue the outcome of a decision for delivery, if its policy has a webhook."""
    if "webhook" in revision.policy.get("review", {}):
        appender.add(deliveries, seq=seq, attempts=0, due_at=datetime.now(UTC), error=None)


def deliver(
    database: Database,
    read: Callable[[str], Entry],
    *,
    force: bool = False,
    only: int | None = None,
) -> Deliveries:
    query = sa.select(deliveries, decisions.c.id).order_by(deliveries.c.due_at)
    query = query.join_from(deliveries, decisions, deliveries.c.seq == decisions.c.seq)
    if only is not None:
        query = query.where(deliveries.c.seq == only)
    if not force:
        query = query.where(deliveries.c.due_at <= datetime.now(UTC)).limit(_ROUND)
    with database.reading() as connection:
        due = rows(connection, query)
    results: list[str | None] = []
    unreachable: dict[str, str] = {}
    for job in due:
        if not _claim(database, job):
            continue
        try:
            entry = read(job["id"])
        except UnknownDecision:  # pruned just now
            continue
        webhook = entry.revision.policy["review"]["webhook"]
        results.append(error := _send(entry.outcome, unreachable, **webhook))
        _record_attempt(database, job, error)
    with database.reading() as connection:
        pending = connection.scalar(sa.select(sa.func.count()).select_from(deliveries))
    errors = [error for error in results if error]
    return Deliveries(
        delivered=len(results) - len(errors),
        failed=len(errors),
        pending=pending or 0,
        errors=tuple(dict.fromkeys(errors)),
    )


def signature(secret: str, message_id: str, timestamp: int, body: bytes) -> str:
    is_encoded = secret.startswith("whsec_")
    key = base64.b64decode(secret.removeprefix("whsec_") + "==") if is_encoded else secret.encode()
    signed = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return "v1," + base64.b64encode(signed).decode()


def pause(attempts: int) -> timedelta:
    """Return the delay after `attempts` failures: 2, 4, 8 seconds and so on, up to an hour."""
    return timedelta(seconds=min(2 ** min(attempts, 12), 3600))


def _claim(database: Database, job: StoredRow) -> bool:
    is_unclaimed = deliveries.c.seq == job["seq"], deliveries.c.attempts == job["attempts"]
    claim = {"attempts": job["attempts"] + 1, "due_at": datetime.now(UTC) + _LEASE}
    with database.writing() as connection:
        return connection.execute(deliveries.update().where(*is_unclaimed), claim).rowcount == 1


def _record_attempt(database: Database, job: StoredRow, error: str | None) -> None:
    this = deliveries.c.seq == job["seq"]
    with database.writing() as connection:
        if error is None:
            connection.execute(deliveries.delete().where(this))
        else:
            retry = {"error": error, "due_at": datetime.now(UTC) + pause(job["attempts"] + 1)}
            connection.execute(deliveries.update().where(this), retry)


def _send(outcome: Outcome, unreachable: dict[str, str], url: str, secret_env: str) -> str | None:
    """Post an outcome and return any error. An unreachable URL is tried only once per round."""
    import httpx2

    if not (secret := os.environ.get(secret_env, "").strip()):
        return f"{secret_env} is not set, and a webhook is never sent unsigned"
    if url in unreachable:
        return unreachable[url]
    body = to_json(outcome.model_dump(mode="json")).encode()
    message_id, now = f"{outcome.decision_id}-{outcome.status}", int(time.time())
    try:
        signed = signature(secret, message_id, now, body)
    except ValueError:
        return f"{secret_env} starts with whsec_, but the rest of it is not base64"
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(now),
        "webhook-signature": signed,
    }
    try:
        with httpx2.stream(
            "POST", url, content=body, headers=headers, timeout=_TIMEOUT_SECONDS
        ) as reply:
            return None if reply.is_success else f"the webhook answered {reply.status_code}"
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        unreachable[url] = f"the webhook could not be reached ({type(error).__name__})"
        return unreachable[url]
