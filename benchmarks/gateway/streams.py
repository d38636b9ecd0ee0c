"""The gateway under streaming clients.

    python -m benchmarks gateway-streams delay [--rounds 20]
    python -m benchmarks gateway-streams load [--requests 10000]

For delay, the upstream starts after 300 ms and writes 30 words a second, and the sides take turns.
For load, it writes as fast as it can to 100 clients of a monitor, which SIGTERM ends.
"""

import argparse
import asyncio
import json
import re
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.gateway import rig
from benchmarks.gateway.upstream import RECITE, question
from guardrail.audit import AuditLog

CLIENTS, DELAY, PAUSE = 100, 0.3, 1 / 30
PASSAGE = (
    "Bridge {n} over the river was designed by Horace Jones, and it opened to traffic in 1894. "
    "The work took eight years. Each of its two towers is 65 metres high. "
    "About 40,000 people cross it every day."
)


async def read(session: aiohttp.ClientSession, url: str, messages: list[dict]) -> dict:
    """When the first text, the first full sentence and the end arrived, and the decision's id."""
    key = "input" if url.endswith("responses") else "messages"
    began, text, found = time.perf_counter(), "", {}
    async with session.post(url, json={"model": "bench", key: messages, "stream": True}) as reply:
        reply.raise_for_status()
        async for line in reply.content:
            if line.startswith(b"data: {"):
                text += text_of(json.loads(line[5:]))
                for mark, is_there in (("text", text), ("sentence", re.search(r"\.(\s|$)", text))):
                    if is_there:
                        found.setdefault(mark, time.perf_counter() - began)
    assert text.endswith("."), "an answer that was cut short is less work"
    id = reply.headers.get("x-guardrail-decision")
    return found | {"end": time.perf_counter() - began, "id": id}


def text_of(event: dict) -> str:
    assert "error" not in event or not event["error"], event
    if choices := event.get("choices"):
        return choices[0]["delta"].get("content") or ""
    return event.get("delta", "")


def grounded(api: rig.Server, folder: Path, **keys: str) -> dict:
    rules = [{"when": {"unsupported": {"above": 0.5}}, "action": "trim"}]
    policy = rig.policy(api, f"sqlite:///{folder}/audit.db", 1)
    return policy | {"detectors": {"grounding": {"checker": "words"}}, "rules": rules, **keys}


def delay(rounds: int) -> None:
    async def take_turns(urls: dict[str, str]) -> dict[str, list[dict]]:
        found = defaultdict(list)
        async with aiohttp.ClientSession() as session:
            for turn in range(rounds + 1):
                system = {"role": "system", "content": RECITE + PASSAGE.format(n=turn)}
                messages = [system, {"role": "user", "content": question(turn)}]
                for name, url in urls.items():
                    times = await read(session, url, messages)
                    found[name] += [times] * (turn > 0)  # the first warms up
        return found

    with ExitStack() as stack:
        api = stack.enter_context(rig.upstream(DELAY, PAUSE))
        urls = {"upstream": f"{api.url}/chat/completions"}
        for key, value in (("mode", "monitor"), ("stream", "sentences"), ("stream", "whole")):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = stack.enter_context(rig.gateway(folder, grounded(api, folder, **{key: value})))
            for route in ("chat/completions", "responses"):
                urls[f"{value}, {route}"] = f"{server.url}/{route}"
        found = asyncio.run(take_turns(urls))
    print("| Side | First text, ms | Times | First sentence, ms | Times | End, ms | Times |")
    print("|---|---|---|---|---|---|---|")
    for name, times in found.items():
        cells = []
        for mark in ("text", "sentence", "end"):
            own, bare = (median(each[mark] for each in side) for side in (times, found["upstream"]))
            cells.append(f"{1000 * own:.0f} | {own / bare:.2f}")
        print(f"| {name} | {' | '.join(cells)} |")


def load(requests: int) -> None:
    ids = []

    async def send(session: aiohttp.ClientSession, number: int) -> None:
        url = f"{server.url}/{'responses' if number % 2 else 'chat/completions'}"
        messages = [{"role": "user", "content": question(number)}]
        ids.append((await read(session, url, messages))["id"])

    with tempfile.TemporaryDirectory() as folder, rig.upstream() as api:
        url, step = f"sqlite:///{folder}/audit.db", requests // 10
        with rig.gateway(Path(folder), rig.policy(api, url, 1) | {"mode": "monitor"}) as server:
            print("| Requests | Resident MB | Requests per CPU second |\n|---|---|---|")
            for done in range(step, requests + 1, step):
                before = server.cpu_seconds
                rig.load(send, range(done - step, done), CLIENTS)
                rate = step / (server.cpu_seconds - before)
                print(f"| {done:,} | {server.resident_mb:.1f} | {rate:.0f} |", flush=True)
        log = AuditLog(url)
        decisions = (log.get(id).decision for id in ids)
        ends = Counter(
            each.unchecked or ("checked" if each.checked else "failed") for each in decisions
        )
        print(f"{len(ids):,} answers, {sum(1 for _ in log.entries()):,} rows: {dict(ends)}")
        print(f"The chain verifies: {log.verify().ok}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["delay", "load"])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--requests", type=int, default=10_000)
    given = parser.parse_args()
    if given.measure == "delay":
        delay(given.rounds)
    else:
        load(given.requests)
