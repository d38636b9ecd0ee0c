"""What it costs to check long texts with `words`, as ratios within one run.

    python -m benchmarks.reading_speed DATA [--baseline OTHER/.venv/bin/python]

The texts are real answers and passages, joined up to a length. None is used twice, so that no
cache helps. Each time is that of a whole decision with a scripted model, audit commit included.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Awaitable, Iterator
from itertools import count, cycle
from pathlib import Path

from guardrail import Decision, Guard, Request
from guardrail.testing import ScriptedModel

ROUNDS, TURNS = 15, 5
API_SECONDS = 0.3
QUESTION = "What does the passage say?"


def rows(data: Path) -> list[dict]:
    file = data / "production" / "ragtruth_summary.jsonl"
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def joined(texts: Iterator[str], words: int) -> str:
    found: list[str] = []
    while len(found) < words:
        found += f"{next(texts).strip()}\n\n".split(" ")
    return " ".join(found[:words])


def probing_seconds(guard: Guard, data: Path, words: int) -> float:
    """The median CPU time for a draft and five probes, which summarise the same articles."""
    by_source: dict[str, list[str]] = {}
    for row in rows(data):
        by_source.setdefault(row["source"], []).append(row["response"])
    writers = [cycle([each[n % len(each)] for each in by_source.values()]) for n in range(6)]
    times = []
    for _ in range(ROUNDS + 1):
        draft, *probes = (joined(texts, words) for texts in writers)
        scripted = guard.using(ScriptedModel(draft, probes))
        start = time.process_time()
        assert scripted.ask(QUESTION).probes_used == 5
        times.append(time.process_time() - start)
    return statistics.median(times[1:])


def probing(data: Path, baseline: Path | None) -> None:
    """Each version runs this file in a process of its own, in turns."""

    def seconds(python: str | Path, words: int) -> float:
        script = [python, "-c", Path(__file__).read_text(), data.resolve(), "--words", str(words)]
        with tempfile.TemporaryDirectory() as folder:
            return float(subprocess.check_output(script, cwd=folder))

    runs = [(sys.executable, 300), (sys.executable, 3000), *[(baseline, 300)] * bool(baseline)]
    turns = [[seconds(*run) for run in runs] for _ in range(TURNS)]
    short, long, *before = (statistics.median(each) for each in zip(*turns, strict=True))
    print(f"300 words, 5 probes: {short * 1000:.0f} ms; ten times the text: {long / short:.1f}")
    for each in before:
        print(f"the baseline: {each * 1000:.0f} ms, so {short / each:.2f} times that")


async def grounding(guard: Guard, data: Path) -> None:
    found = rows(data)
    answers = cycle(row["response"] for row in found)
    passages = cycle(dict.fromkeys(row["context"] for row in found))
    serials = count()

    def ask(words: int, delay: float) -> Awaitable[Decision]:
        model = ScriptedModel(joined(answers, 300), delay=delay)
        context = f"Report {next(serials)}.\n\n{joined(passages, words)}"  # the articles recur
        return guard.using(model).aask(QUESTION, context=[context])

    async def timed(work, clock=time.perf_counter) -> float:
        start = clock()
        await work
        return clock() - start

    async def peak(words: int) -> int:
        asked = ask(words, 0)
        tracemalloc.start()
        await asked
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert (await ask(4000, 0)).checked
    api, request = ScriptedModel("Yes.", delay=API_SECONDS), Request.of(QUESTION)
    turns = [
        (
            await timed(api.generate(request)),
            await timed(ask(4000, API_SECONDS)),
            await timed(ask(4000, 0), time.process_time),
            await timed(ask(40_000, 0), time.process_time),
        )
        for _ in range(ROUNDS)
    ]
    bare, guarded, short, long = map(statistics.median, zip(*turns, strict=True))
    print(f"300 words against 4,000: {guarded / bare:.3f} times a bare call; {short:.3f} s of CPU")
    memory = await peak(40_000) / await peak(4000)
    print(f"ten times the context: {long / short:.1f} times the CPU, {memory:.1f} times the memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds production/")
    parser.add_argument("--baseline", type=Path, help="the Python of another version")
    parser.add_argument("--words", type=int, help="only time the probes, at this length")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        audit = f"sqlite:///{folder}/audit.db"
        if arguments.words:
            policy = {"detectors": {"inv_entropy": {"perturber": "reframe", "probes": 5}}}
            print(probing_seconds(Guard(policy, audit=audit), arguments.data, arguments.words))
            return
        probing(arguments.data, arguments.baseline and arguments.baseline.absolute())
        asyncio.run(grounding(Guard("rag", model=ScriptedModel(""), audit=audit), arguments.data))


if __name__ == "__main__":
    main()
