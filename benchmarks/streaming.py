"""What streaming through a guard costs in time, and how far `sentences` departs from `whole`.

    python -m benchmarks.streaming delay [--rounds 20]
    python -m benchmarks.streaming agreement FILE [--limit N]

For delay, the upstream is a server on loopback that starts after 300 ms and writes 30 words a
second, and the sides take turns. For agreement, each row's response arrives a word at a time, and
the next word waits for the guard, so that every sentence is judged at the earliest moment. The
checker is `words`.
"""

import argparse
import asyncio
import json
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks import gateway_rig as rig
from benchmarks.gateway_streaming import DELAY, PASSAGE, PAUSE
from benchmarks.gateway_upstream import RECITE, question
from benchmarks.scoring import with_checker
from guardrail import Guard, Request
from guardrail.adapters.openai import OpenAIModel
from guardrail.judging.drafting import Drafting
from guardrail.judging.judge import Judge
from guardrail.judging.record import Record
from guardrail.judging.sentences import Sentences
from guardrail.testing import ScriptedModel
from guardrail.values.answer import Answer, Piece

MARKS = ("text", "sentence", "end")


async def timed(texts: AsyncIterator[str]) -> dict[str, float]:
    began, text, found = time.perf_counter(), "", {}
    async for piece in texts:
        text += piece
        for mark, is_there in (("text", text), ("sentence", re.search(r"\.(\s|$)", text))):
            if is_there:
                found.setdefault(mark, time.perf_counter() - began)
    assert text.endswith("every day."), "an answer that was cut short is less work"
    return found | {"end": time.perf_counter() - began}


async def delay(rounds: int, url: str, folder: str) -> None:
    model = OpenAIModel("mock", base_url=url)

    async def bare(messages: list[dict]) -> AsyncIterator[str]:
        async for item in model.stream(Request.of(messages)):
            if isinstance(item, Piece):
                yield item.text

    guards = {
        value: Guard(
            with_checker("rag", "words").replace(**{key: value}),
            model=model,
            audit=f"sqlite:///{folder}/{value}.db",
        )
        for key, value in (("mode", "monitor"), ("stream", "sentences"), ("stream", "whole"))
    }
    sides = {"upstream": bare} | {name: guard.astream for name, guard in guards.items()}
    found = defaultdict(list)
    for turn in range(rounds + 1):
        system = {"role": "system", "content": RECITE + PASSAGE.format(n=turn)}
        for name, stream in sides.items():
            times = await timed(stream([system, {"role": "user", "content": question(turn)}]))
            found[name] += [times] * (turn > 0)  # the first warms up
            await guards["monitor"].aflush()
    print("| Side | First text, ms | Times | First sentence, ms | Times | End, ms | Times |")
    print("|---|---|---|---|---|---|---|")
    for name, times in found.items():
        medians = [
            [median(t[m] for t in side) for side in (times, found["upstream"])] for m in MARKS
        ]
        print(f"| {name} | {' | '.join(f'{1000 * a:.0f} | {a / b:.2f}' for a, b in medians)} |")


async def by_sentence(judge: Judge, request: Request, response: str) -> tuple[Record, int]:
    """The outcome, and how many characters went out before the draft was whole."""
    drafting = Drafting(judge.using(ScriptedModel(response)), request, {})
    sentences = Sentences(drafting, judge.policy, opens_thinking=False)
    for word in re.findall(r"\s*\S+|\s+", response):
        drafting.text += word
        await sentences.advance()
    early = len(sentences.text)
    return sentences.outcome(await drafting.judged(Answer(response))), early


def served(record: Record) -> set[int]:
    """The offsets of the draft's letters and digits that the caller got."""
    text = record.draft.text if record.answer else ""
    cut = {at for start, end in record.decision.removed for at in range(start, end)}
    return {at for at, letter in enumerate(text) if letter.isalnum()} - cut


async def agreement(file: Path, limit: int | None) -> None:
    judge = Judge(with_checker("rag", "words").replace(stream="sentences"))
    totals, ends = Counter(), Counter()
    for row in map(json.loads, islice(file.open(encoding="utf-8"), limit)):
        request, response = Request.of(row["question"], context=row["context"]), row["response"]
        began = time.process_time()
        streamed, early = await by_sentence(judge, request, response)
        totals["seconds"] += time.process_time() - began
        whole = await judge.judge(request, given=Answer(response))
        letters = {at for at, letter in enumerate(response) if letter.isalnum()}
        wrong = letters & {at for span in row.get("spans") or () for at in range(*span[:2])}
        totals.update(rows=1, wrong=len(wrong), right=len(letters - wrong), early=early)
        totals["sent"] += len(streamed.answer.text if streamed.answer else "")
        totals["same"] += streamed.decision.text.strip() == whole.decision.text.strip()
        ends[whole.decision.action, streamed.decision.action] += 1
        for side, got in (("whole", served(whole)), ("sentences", served(streamed))):
            totals[side, "wrong"] += len(got & wrong)
            totals[side, "right"] += len(got - wrong)
            totals[side, "answers"] += bool(got & wrong)
    print("| `stream` | Right text served | Wrong text served | Answers with wrong text |")
    print("|---|---|---|---|")
    for side in ("whole", "sentences"):
        pairs = (("right", "right"), ("wrong", "wrong"), ("answers", "rows"))
        print(
            f"| `{side}` | {' | '.join(f'{totals[side, a] / totals[b]:.1%}' for a, b in pairs)} |"
        )
    rows = totals["rows"]
    print(f"{rows} rows, of which {totals['same'] / rows:.1%} got the same text")
    print(f"{totals['early'] / totals['sent']:.1%} of the served text left before the draft's end")
    print(f"{1000 * totals['seconds'] / rows:.0f} ms of CPU an answer")
    print("actions (whole, sentences):", dict(ends))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    measures = parser.add_subparsers(dest="measure", required=True)
    measures.add_parser("delay").add_argument("--rounds", type=int, default=20)
    rows = measures.add_parser("agreement")
    rows.add_argument("file", type=Path)
    rows.add_argument("--limit", type=int)
    given = parser.parse_args()
    if given.measure == "agreement":
        asyncio.run(agreement(given.file, given.limit))
        return
    with rig.upstream(DELAY, PAUSE) as api, tempfile.TemporaryDirectory() as folder:
        asyncio.run(delay(given.rounds, api.url, folder))


if __name__ == "__main__":
    main()
