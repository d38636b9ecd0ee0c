"""What it costs to check long texts with `words`, as ratios within one run.

    python -m benchmarks.reading_speed DATA

The texts are real answers and passages, joined up to a length. None is used twice, so that no
cache helps. Each time is that of a whole decision with a scripted model, audit commit included.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Awaitable, Callable, Iterator
from itertools import count, cycle
from pathlib import Path

from benchmarks.scoring import with_checker
from guardrail import Decision, Guard, Request
from guardrail.testing import ScriptedModel

ROUNDS, LONG_ROUNDS = 15, 3
API_SECONDS = 0.3
QUESTION = "What does the passage say?"
RANDOM = random.Random(0)


def rows(data: Path) -> list[dict]:
    file = data / "production" / "ragtruth_summary.jsonl"
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def joined(texts: Iterator[str], words: int) -> str:
    found: list[str] = []
    while len(found) < words:
        found += f"{next(texts).strip()}\n\n".split(" ")
    return " ".join(found[:words])


def probing(guard: Guard, data: Path) -> None:
    """The median CPU time for a draft and five probes, which summarise the same articles."""
    by_source: dict[str, list[str]] = {}
    for row in rows(data):
        by_source.setdefault(row["source"], []).append(row["response"])
    writers = [cycle([each[n % len(each)] for each in by_source.values()]) for n in range(6)]

    def seconds(words: int) -> float:
        draft, *probes = (joined(texts, words) for texts in writers)
        scripted = guard.using(ScriptedModel(draft, probes))
        start = time.process_time()
        assert scripted.ask(QUESTION).probes_used == 5
        return time.process_time() - start

    turns = [(seconds(300), seconds(3000)) for _ in range(ROUNDS + 1)]
    short, long = map(statistics.median, zip(*turns[1:], strict=True))
    print(f"300 words, 5 probes: {short * 1000:.0f} ms; ten times the text: {long / short:.1f}")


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


def numbers(characters: int) -> str:
    """A CSV file of five numbers a line."""
    cells = (f"{RANDOM.uniform(1000, 9999):.2f}" for _ in count())
    return "\n".join(",".join(next(cells) for _ in range(5)) for _ in range(characters // 40))


def chinese(characters: int) -> str:
    """One line, with no space or full stop in it."""
    return "".join(chr(0x4E00 + RANDOM.randrange(3000)) for _ in range(characters))


# For each: its size in characters, and a function from a size to a question, draft and passage.
SHAPES: dict[str, tuple[int, Callable[[int], tuple[str, str, str]]]] = {
    "a CSV of numbers as context": (200_000, lambda n: (QUESTION, "It is 1234.56.", numbers(n))),
    "one Chinese line as passage": (160_000, lambda n: ("说了什么", chinese(40), chinese(n))),
    "one Chinese line as draft": (160_000, lambda n: ("说了什么", chinese(n), chinese(400))),
}


def shapes(guard: Guard) -> None:
    """Texts that are not prose should take time in proportion to their size too."""

    def seconds(question: str, draft: str, passage: str) -> float:
        start = time.process_time()
        decision = guard.using(ScriptedModel(draft)).ask(question, context=[passage])
        assert decision.checked and "unsupported" in decision.signals, decision
        return time.process_time() - start

    for name, (size, texts) in SHAPES.items():
        turns = [[seconds(*texts(n)) for n in (size // 10, size)] for _ in range(LONG_ROUNDS)]
        short, long = map(statistics.median, zip(*turns, strict=True))
        print(f"{name}, {size:,}: {long:.2f} s; {long / short:.1f} times a tenth's {short:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds production/")
    data = parser.parse_args().data
    options = {"perturber": "reframe", "probes": 5, "checker": "words"}
    rag = with_checker("rag", "words").replace(deadline_seconds=600)
    with tempfile.TemporaryDirectory() as folder:
        audit = f"sqlite:///{folder}/audit.db"
        probing(Guard({"detectors": {"inv_entropy": options}}, audit=audit), data)
        guard = Guard(rag, model=ScriptedModel(""), audit=audit)
        asyncio.run(grounding(guard, data))
        shapes(guard)


if __name__ == "__main__":
    main()
