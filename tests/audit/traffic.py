"""Decisions for the audit log's tests: real ones on scripted models, and copies made to measure."""

import asyncio
import os
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from uuid import uuid4

import sqlalchemy as sa

from guardrail import Guard, Policy, Request
from guardrail.pipeline.pipeline import Pipeline
from guardrail.testing import confident, guessing
from tests.policies import on_disagreement, policy

QUESTION = "Who wrote Middlemarch?"


def guard(model=None, **keys):
    return Guard(policy(**keys), model=model or confident("George Eliot"))


def escalating(draft="Jane Austen", **keys):
    return guard(guessing(draft), rules=on_disagreement("escalate"), **keys)


def judged(settings=None, model=None):
    judge = Pipeline.of(Policy.load(settings or policy()), model or confident("George Eliot"))
    return asyncio.run(judge.run(Request.of(QUESTION)))


_ordinary = cache(judged)


def record(like=None, *, user=None, tags=None, **changes):
    """A copy of a record, with a new id and with changes to its decision."""
    like = like or _ordinary()
    decision = like.decision.model_copy(
        update={"id": uuid4().hex, "created_at": datetime.now(UTC), **changes}
    )
    return replace(like, decision=decision, user=user, tags=tags or {})


def commit(log, records):
    async def all_of_them():
        await asyncio.gather(*map(log.commit, records))

    asyncio.run(all_of_them())
    return [one.decision.id for one in records]


@contextmanager
def connection():
    """The test's database, behind the log's back."""
    url = os.environ["GUARDRAIL_AUDIT_URL"].replace("postgresql:", "postgresql+psycopg:")
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with engine.begin() as opened:
        yield opened


def sql(*statements):
    with connection() as opened:
        for statement in statements:
            result = opened.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def everything_stored():
    """Every value in every table and, for SQLite, every byte of its files."""
    with connection() as opened:
        tables = sa.inspect(opened).get_table_names()
        rows = [row for name in tables for row in opened.exec_driver_sql(f"SELECT * FROM {name}")]
        values = [v if isinstance(v, bytes) else str(v).encode() for row in rows for v in row]
        if opened.dialect.name == "sqlite":
            # In another process: closing a file here would drop this one's locks on it.
            files = [opened.engine.url.database + suffix for suffix in ("", "-wal")]
            values.append(subprocess.run(["cat", *files], capture_output=True).stdout)
    return b"\n".join(values)
