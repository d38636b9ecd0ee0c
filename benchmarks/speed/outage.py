"""Does a monitor under load lose any outcome while its database is away?

    python -m benchmarks outage [--seconds 60] [--postgres SERVER_URL]

Clients ask without a pause, half of them in streams, and the judge answers only when the queue of
checks is full and the outage has started. PostgreSQL drops and refuses all connections to a
database that is made for this run. SQLite's file is locked by another connection.
"""

import argparse
import asyncio
import gc
import logging
import sqlite3
import tempfile
import tracemalloc
from contextlib import closing, contextmanager
from uuid import uuid4

import sqlalchemy as sa

from guardrail import AuditError, Guard
from guardrail.pipeline.backlog import outcomes
from guardrail.testing import ScriptedModel

CLIENTS = 32
ANSWER = "The Pro plan costs $12.50 per month. It keeps 30 days of history."
POLICY = {
    "detectors": {"grounding": {}},
    "rules": [{"when": {"unsupported": {"above": 0.5}}, "action": "trim"}],
    "mode": "monitor",
    "deadline_seconds": 3600,
    "limits": {"concurrent_checks": 64},
}


class SlowModel(ScriptedModel):
    may_judge = asyncio.Event()

    async def generate(self, request):
        await (self.may_judge.wait() if request.purpose == "aside" else asyncio.sleep(0.1))
        self.requests.clear()
        return await super().generate(request)


@contextmanager
def sqlite():
    @contextmanager
    def outage():
        with closing(sqlite3.connect(f"{folder}/audit.db", timeout=60)) as other:
            other.execute("BEGIN IMMEDIATE")
            yield

    with tempfile.TemporaryDirectory() as folder:
        yield f"sqlite:///{folder}/audit.db", outage


@contextmanager
def postgres(server):
    import psycopg

    @contextmanager
    def outage():
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        ours = f"FROM pg_stat_activity WHERE datname = '{name}'"
        admin.execute(f"SELECT pg_terminate_backend(pid) {ours}")
        yield
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")

    name = f"outage_{uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield sa.make_url(server).set(database=name).render_as_string(False), outage
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


async def measure(url, outage, seconds):
    guard = Guard(POLICY, model=SlowModel(ANSWER), audit=url)
    served, refused, is_over = [], [], asyncio.Event()

    async def ask(streams):
        context = [ANSWER, f"Order {uuid4().hex} is on its way. " * 80]
        if not streams:
            return await guard.aask("What is the Pro plan?", context=context)
        async with guard.astream("What is the Pro plan?", context=context) as stream:
            async for _ in stream:
                pass
        return stream.decision

    async def client(streams):
        while not is_over.is_set():
            try:
                served.append((await ask(streams)).id)
            except AuditError:
                refused.append(None)
                await asyncio.sleep(0.2)

    await ask(streams=False)
    tracemalloc.start()
    clients = asyncio.gather(*(client(number % 2) for number in range(CLIENTS)))
    while guard.pending < guard.policy.limits.pending_checks:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    with outage():
        SlowModel.may_judge.set()
        await asyncio.sleep(seconds)
        gc.collect()
        print(f"at the outage's end, {guard.pending:,} outcomes are pending")
        print(f"{outcomes.kept:,} of them are kept, counted as {outcomes.size / 1e6:.0f} MB")
        print(f"the process holds {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB more in all")
    tracemalloc.stop()
    await asyncio.sleep(3)
    is_over.set()
    await clients
    is_flushed = await guard.aflush()
    recorded = {entry.decision.id for entry in guard.audit.entries() if entry.draft == ANSWER}
    print(f"served {len(served):,}, refused {len(refused):,}, lost {len({*served} - recorded):,}")
    print(f"flushed: {is_flushed}; the chain is intact: {guard.audit.verify().ok}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--postgres", metavar="SERVER_URL")
    arguments = parser.parse_args()
    logging.getLogger("guardrail").setLevel(logging.ERROR)
    with postgres(arguments.postgres) if arguments.postgres else sqlite() as (url, outage):
        asyncio.run(measure(url, outage, arguments.seconds))


if __name__ == "__main__":
    main()
