"""Two replicas on one PostgreSQL take concurrent requests, and one is killed half way through.

    python -m benchmarks replicas URL [--requests 5000] [--clients 100]

URL is a database that may be written to; `.ci/postgres start` makes one. A client whose connection
breaks asks the other replica, as a load balancer would. The exit status is 1 if an answer that a
client received has no row that says the same, or if `guardrail audit verify` fails.
"""

import argparse
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from benchmarks.gateway import rig
from benchmarks.gateway.upstream import question
from guardrail.audit import AuditLog


@dataclass(frozen=True)
class Result:
    answers_by_replica: tuple[int, int]
    cut_off: int
    """Requests that were on their way to the replica, or in it, when it was killed."""
    rows: int
    answers_without_their_row: int
    verified: bool
    seconds: float


def trial(url: str, requests: int, clients: int) -> Result:
    received, by_replica, cut_off = {}, Counter(), []
    with tempfile.TemporaryDirectory() as name, rig.upstream() as api:
        folder, policy = Path(name), rig.policy(api, url, probes=2)
        with rig.gateway(folder, policy) as survivor, rig.gateway(folder, policy) as victim:

            async def send(session, number):
                server = victim if number % 2 and number < requests // 2 else survivor
                if number == requests // 2:
                    victim.process.kill()
                try:
                    reply = await rig.ask(session, server, number)
                except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                    cut_off.append(number)
                    server, reply = survivor, await rig.ask(session, survivor, number)
                by_replica[server] += 1
                text = reply["choices"][0]["message"]["content"]
                received[reply["guardrail"]["id"]] = question(number), text

            started = time.perf_counter()
            rig.load(send, range(requests), clients)
            seconds = round(time.perf_counter() - started, 1)
        verify = [*rig.GUARDRAIL, "audit", "verify", "--policy", folder / "policy.yaml"]
        verified = subprocess.run(verify, env=rig.ENVIRONMENT).returncode == 0
    with closing(AuditLog(url)) as log:
        rows = {entry.decision.id: (entry.question, entry.decision.text) for entry in log.entries()}
    missing = len(received.items() - rows.items())
    answers = by_replica[survivor], by_replica[victim]
    return Result(answers, len(cut_off), len(rows), missing, verified, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=100)
    result = trial(**vars(parser.parse_args()))
    print(result)
    raise SystemExit(bool(result.answers_without_their_row) or not result.verified)
