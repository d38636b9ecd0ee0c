"""Does the audit log stay quick, and its commands small, at ten times the size?

    python -m benchmarks.audit_scale [--rows 1000000] [--postgres SERVER_URL] [--keep FOLDER]

It fills one log with a tenth of the rows and one with all of them, through the real chain. Pages
are timed on the two in turn, and the lower quartile of 41 is shown.
Export, verify and replay each run as a command, for their memory.
"""

import argparse
import asyncio
import json
import os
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
from guardrail.audit.chain import Chain, SigningKeys
from guardrail.audit.content import content_digest, tag_link, to_json, user_link
from guardrail.audit.database import Database
from guardrail.audit.encode import Encoder
from guardrail.audit.store import store
from guardrail.judging.judge import Judge
from guardrail.testing import ScriptedModel

START = datetime(2026, 1, 1, tzinfo=UTC)
POLICY = {
    "detectors": {"inv_entropy": {"perturber": "reframe", "probes": 3}},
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
    "user": Filter(user="u17"),
    "tag": Filter(tags={"app": "app3"}),
    "tag and action": Filter(tags={"app": "app3"}, action="abstain"),
    "an old hour": Filter(since=START + timedelta(hours=1), until=START + timedelta(hours=2)),
    "text (common)": Filter(search="middlemarch"),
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
        record = asyncio.run(Judge.of(policy, model).judge(Request.of(messages)))
        mix += [encoder.encode(record)] * share
    return mix


def fill(url, start, stop):
    """Add copies, a second apart, each with its own id, salt, tag and user (100 to a user)."""
    chain = Chain(Database(url, timeout=30, create=True), SigningKeys.of(None))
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
        return replace(one, row=one.row | row, content=content)

    # PostgreSQL ends a writer that keeps it idle, as a large batch on a busy machine does.
    step = 10_000 if url.startswith("sqlite") else 1000
    for first in range(start, stop, step):
        store(chain, [copy(n) for n in range(first, min(first + step, stop))])
        print(f"\r{min(first + step, stop):,} rows", end="", file=sys.stderr)
    print(file=sys.stderr)
    chain.database.close()


@contextmanager
def sqlite_logs(folder, rows):
    small, large = folder / "small.db", folder / "large.db"
    if not large.exists():
        fill(f"sqlite:///{small}", 0, rows // 10)
        shutil.copy(small, large)
        fill(f"sqlite:///{large}", rows // 10, rows)
    yield f"sqlite:///{small}", f"sqlite:///{large}"


@contextmanager
def postgres_logs(server, rows):
    import psycopg

    names = [f"audit_scale_{size}_{os.getpid()}" for size in ("small", "large")]
    urls = [sa.make_url(server).set(database=name).render_as_string(False) for name in names]
    with psycopg.connect(server, autocommit=True) as admin, ExitStack() as stack:
        for name in names:
            stack.callback(admin.execute, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
        admin.execute(f"CREATE DATABASE {names[0]}")
        fill(urls[0], 0, rows // 10)
        admin.execute(f"CREATE DATABASE {names[1]} TEMPLATE {names[0]}")
        fill(urls[1], rows // 10, rows)
        for url in urls:  # as autovacuum would have, had the rows come over days
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute("ANALYZE")
        yield urls


def time_pages(urls):
    logs = [AuditLog(url) for url in urls]
    # SQLite works in this process. Waits for a busy machine would pull every ratio towards 1.
    clock = time.process_time if urls[0].startswith("sqlite") else time.perf_counter
    known = logs[0].list(PAGES["an old hour"])[0].id
    jobs = {name: lambda log, where=where: log.list(where) for name, where in PAGES.items()}
    jobs["a page far back"] = lambda log: log.list(before=known)
    jobs["review queue"] = lambda log: log.queue()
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
    parser.add_argument("--keep", type=Path, help="a folder for SQLite's logs, to use them again")
    parser.add_argument("--only-pages", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rows = options.keep or Path(name), options.rows
        logs = (
            postgres_logs(options.postgres, rows) if options.postgres else sqlite_logs(folder, rows)
        )
        with logs as urls:
            sizes = [log.get(log.list(limit=1)[0].id).seq for log in map(AuditLog, urls)]
            print("small: {:,} decisions; large: {:,}\n".format(*sizes))
            time_pages(urls)
            if not options.only_pages:
                measure_commands(urls, folder)


if __name__ == "__main__":
    main()
