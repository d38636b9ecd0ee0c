"""What a guard adds to calls to an API: latency, and CPU per decision with its audit commit.

    python -m benchmarks overhead [--probes 5] [--rounds 30]

The API is a mock in another process, and the audit log is SQLite on disk. The sides take turns, one
request at a time, so no commit is shared between decisions. Figures are medians over the rounds.
"""

import argparse
import asyncio
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from itertools import count
from statistics import median

import openai

from benchmarks.gateway import rig
from benchmarks.gateway.upstream import question
from guardrail import Guard
from guardrail.detectors import paraphrase

Side = Callable[[str], Awaitable[object]]

DELAY = 0.3
PER_CPU_ROUND = 10
PERTURBERS = ("reframe", "paraphrase")
numbers = count()


def guarded(api: rig.Server, folder: str, probes: int, perturber: str) -> Side:
    guard = Guard(rig.policy(api, f"sqlite:///{folder}/audit.db", probes, perturber))

    async def ask(text):
        decision = await guard.aask(text)
        assert decision.probes_used == probes and decision.checked and not decision.notes, decision

    return ask


def bare(api: rig.Server, probes: int = 0, perturber: str | None = None) -> Side:
    """The calls that the guard would make, by the SDK alone."""
    create = openai.AsyncOpenAI(base_url=api.url, api_key="none").chat.completions.create

    async def ask(text):
        messages = [{"role": "user", "content": text}]
        draft = asyncio.ensure_future(create(model="mock", messages=messages))
        if perturber == "paraphrase":
            aside = paraphrase.request(text, probes)
            await create(model="mock", messages=aside.messages, **aside.params)
        params = ({"temperature": 0.7, "seed": seed} for seed in range(probes))
        await asyncio.gather(draft, *(create(model="mock", messages=messages, **p) for p in params))

    return ask


async def compare(sides: dict[str, Side], clock, rounds: int, each: int = 1) -> dict[str, float]:
    """Milliseconds per request on the given clock."""
    times = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, ask in sides.items():
            started = clock()
            for _ in range(each):
                await ask(question(next(numbers)))
            times[name].append((clock() - started) * 1000 / each)
    return {name: median(found[1:]) for name, found in times.items()}  # the first warms up


async def report(probes: int, rounds: int) -> None:
    def row(measure, ours, baseline):
        print(f"| {measure} | {ours:.1f} ms | {baseline:.1f} ms | {ours / baseline:.2f} |")

    print("| Measure | Guard | Baseline | Ratio |\n|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        rig.upstream(DELAY) as slow,
        rig.upstream() as api,
    ):
        sides = {name: guarded(slow, folder, probes, name) for name in PERTURBERS}
        latency = await compare({**sides, "bare": bare(slow)}, time.perf_counter, rounds)
        for name in PERTURBERS:
            row(f"Latency with `{name}`, against one bare call", latency[name], latency["bare"])
        for name in PERTURBERS:
            sides = {"guard": guarded(api, folder, probes, name), "bare": bare(api, probes, name)}
            cpu = await compare(sides, time.process_time, rounds, PER_CPU_ROUND)
            row(f"CPU with `{name}`, against the same calls by the SDK", cpu["guard"], cpu["bare"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--probes", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=30)
    for variable in os.environ.keys() - rig.ENVIRONMENT.keys():
        del os.environ[variable]
    asyncio.run(report(**vars(parser.parse_args())))
