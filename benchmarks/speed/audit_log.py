"""Does the audit log stay quick, and its commands small, at ten times the size?

    python -m benchmarks audit-log [--rows 1000000] [--postgres SERVER_URL] [--keep FOLDER]

It fills one log with a tenth of the rows and one with all of them, through the real chain. Pages
are timed on the two in turn, and the lower quartile of 41 is shown.
Export, verify and replay each run as a command, for their memory.
"""

import argparse
import asyncio
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import sqlalchemy as sa

from guardrail import Policy, Request
from guardrail.audit import AuditLog, Filter
from guardrail.audit.storage.chain import Chain, SigningKeys
from guardrail.audit.storage.content import content_digest, tag_link, to_json, user_link
from guardrail.audit.storage.database import Database
from guardrail.audit.storage.encode import Encoder
from guardrail.audit.storage.schema import head
from guardrail.audit.writer import store
from guardrail.pipeline.pipeline import Pipeline
from guardrail.testing import ScriptedModel

START = datetime(2026, 1, 1, tzinfo=UTC)
OLD_HOUR = {"since": START, "until": START + timedelta(hours=1)}
POLICY = {
    "name": "scale",
    "detectors": {"inv_entropy": {"perturber": "reframe", "probes": 3, "checker": "words"}},
    "rules": [
        {"name": "made-up", "when": {"disagreement": {"above": 0.9}}, "action": "escalate"},
        {"name": "unstable", "when": {"disagreement": {"above": 0.5}}, "action": "abstain"},
    ],
}
STRICTER = POLICY | {"rules": [{"when": {"disagreement": {"above": 0.3}}, "action": "abstain"}]}
PAGES = {
    "newest": Filter(),
    "action (1%)": Filter(action="escalate"),
    "action (none)": Filter(action="refuse"),
    "rule": Filter(rule="unstable"),
    "model": Filter(model="small"),
    "failed (none)": Filter(failed=True),
    "user": Filter(user="u1"),
    "tag": Filter(tags={"app": "app3"}),
    "tag and action": Filter(tags={"app": "app3"}, action="abstain"),
    "policy and action (none)": Filter(policy="scale", action="refuse"),
    "policy and user": Filter(policy="scale", user="u1"),
    "tag and action (none)": Filter(tags={"app": "app3"}, action="refuse"),
    "two filters that never meet (10%, 1%)": Filter(action="abstain", rule="made-up"),
    "an old hour": Filter(**OLD_HOUR),
    "a word that all have": Filter(search="middlemarch"),
    "a word that 1% have": Filter(search="topic7"),
    "a word that 0.1% have": Filter(search="product7"),
    "an order number that one has": Filter(search="order 100017"),
    "a word that none has": Filter(search="zebra"),
    "a common word and a missing one": Filter(search="middlemarch zebra"),
    "two words and a policy": Filter(search="eliot topic7", policy="scale"),
    "a common word and an action (none)": Filter(search="eliot", action="refuse"),
    "a common word in an old hour": Filter(search="eliot", **OLD_HOUR),
    "the start of a word that all have": Filter(search="middle*"),
}


def templates():
    """Real decisions on a scripted model, in a mix of actions, with a shared system prompt."""
    policy, encoder = Policy.load(POLICY), Encoder()
    messages = [
        {"role": "system", "content": "Answer questions on English literature briefly. " * 20},
        {"role": "user", "content": "Who wrote Middlemarch?"},
    ]
    others = ["Dickens", "Austen", "Hardy"]
    mix = []
    for differing, share in {0: 75, 1: 14, 2: 10, 3: 1}.items():
        probes = others[:differing] + ["George Eliot"] * (3 - differing)
        model = ScriptedModel("George Eliot", probes, name="small" if differing % 2 else "large")
        record = asyncio.run(Pipeline.of(policy, model).run(Request.of(messages)))
        mix += [encoder.encode(record)] * share
    return mix


def fill(url, stop):
    """Top a log up with copies, a second apart, each with its own id, salt, tag and user.

    A user has 100. Each is also indexed under an order number of its own, one of 100 topics and
    one of 1,000 products.
    """
    chain = Chain(Database(url, timeout=30, create=True), SigningKeys.of(None))
    with chain.database.reading() as connection:
        start = connection.scalar(sa.select(head.c.seq))
    mix, rng = templates(), random.Random(start)

    def copy(number):
        one, app = rng.choice(mix), f"app{rng.randrange(10)}"
        own = {"salt": rng.randbytes(16).hex(), "tags": to_json({"app": app})}
        columns = one.content.columns | own
        links = one.content.links | {tag_link("app", app), user_link(f"u{number // 100}")}
        blobs = one.content.blobs if number == 0 else {}
        digest = content_digest(columns, links)
        row = {"id": rng.randbytes(16).hex(), "created_at": START + timedelta(seconds=number)}
        content = replace(one.content, columns=columns, links=links, blobs=blobs, digest=digest)
        drawn = f"topic{rng.randrange(100)}", f"product{rng.randrange(1000)}"
        words = [*one.words, "order", str(100_000 + number), *drawn]
        return replace(one, row=one.row | row, content=content, words=words)

    # PostgreSQL ends a writer that keeps it idle, as a large batch on a busy machine does.
    step = 10_000 if url.startswith("sqlite") else 1000
    for first in range(start, stop, step):
        store(chain, [copy(n) for n in range(first, min(first + step, stop))])
        print(f"\r{min(first + step, stop):,} rows", end="", file=sys.stderr)
    print(file=sys.stderr)
    chain.database.close()


@contextmanager
def sqlite_logs(folder, rows):
    folder.mkdir(parents=True, exist_ok=True)
    small, large = (folder / f"{rows}-{size}.db" for size in ("small", "large"))
    fill(f"sqlite:///{small}", rows // 10)
    if not large.exists():
        shutil.copy(small, large)
    fill(f"sqlite:///{large}", rows)
    yield f"sqlite:///{small}", f"sqlite:///{large}"


@contextmanager
def postgres_logs(server, rows, keep):
    import psycopg

    urls, template = [], "template1"
    with psycopg.connect(server, autocommit=True) as admin, ExitStack() as stack:
        for size, count in (("small", rows // 10), ("large", rows)):
            name = f"audit_scale_{rows}_{size}"
            if not keep:
                stack.callback(admin.execute, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
            if not admin.execute("SELECT FROM pg_database WHERE datname = %s", [name]).rowcount:
                admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
            urls.append(sa.make_url(server).set(database=name).render_as_string(False))
            fill(urls[-1], count)
            with psycopg.connect(urls[-1], autocommit=True) as connection:
                connection.execute("VACUUM ANALYZE")  # as autovacuum would have, over days
            template = name
        yield urls


def time_pages(urls):
    logs = [AuditLog(url) for url in urls]
    # SQLite works in this process. Waits for a busy machine would pull every ratio towards 1.
    clock = time.process_time if urls[0].startswith("sqlite") else time.perf_counter
    known = logs[0].list(PAGES["an old hour"])[0].id
    jobs = {name: lambda log, where=where: log.list(where) for name, where in PAGES.items()}
    jobs["a page far back"] = lambda log: log.list(before=known)
    jobs["review queue"] = lambda log: log.queue()
    jobs["a policy's review queue"] = lambda log: log.queue(policy="scale")
    jobs["the start of an id"] = lambda log: log.list(Filter(search=known[:8]))
    jobs["one entry"] = lambda log: log.get(known)
    print("| 50 decisions by | small, ms | large, ms | ratio |\n|---|---|---|---|")
    for name, job in jobs.items():
        times = [[], []]
        for _ in range(41):
            for log, own in zip(logs, times, strict=True):
                started = clock()
                job(log)
                own.append(1000 * (clock() - started))
        small, large = (statistics.quantiles(own)[0] for own in times)
        print(f"| {name} | {small:.2f} | {large:.2f} | {large / small:.2f} |", flush=True)


def measure(*arguments):
    """A command's peak memory in MB, and its CPU seconds.

    The peak is read from /proc, since getrusage would count this process's memory before exec.
    """
    program = (
        "import atexit, re, sys, time; from guardrail.cli.app import main\n"
        "peak = lambda: re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]\n"
        "atexit.register(lambda: print(peak(), time.process_time(), file=sys.stderr)); main()"
    )
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    peak, seconds = done.stderr.split()[-2:]
    return int(peak) / 1024, float(seconds)


def measure_commands(urls, folder):
    (policy := folder / "stricter.yaml").write_text(json.dumps(STRICTER))
    print(
        "\n| Command | small, MB | large, MB | small, CPU s | large, CPU s |\n" + "|---" * 5 + "|"
    )
    for command in (["policy", "replay", policy], ["audit", "verify"], ["audit", "export"]):
        (mb, s), (large_mb, large_s) = (measure(*command, "--url", url) for url in urls)
        print(f"| {command[1]} | {mb:.0f} | {large_mb:.0f} | {s:.0f} | {large_s:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--postgres", help="a server on which two databases may be made")
    parser.add_argument("--keep", type=Path, help="keep the logs for another run; SQLite's go here")
    parser.add_argument("--only-pages", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rows = options.keep or Path(name), options.rows
        logs = (
            postgres_logs(options.postgres, rows, options.keep)
            if options.postgres
            else sqlite_logs(folder, rows)
        )
        with logs as urls:
            sizes = [log.get(log.list(limit=1)[0].id).seq for log in map(AuditLog, urls)]
            print("small: {:,} decisions; large: {:,}\n".format(*sizes))
            time_pages(urls)
            if not options.only_pages:
                measure_commands(urls, folder)
