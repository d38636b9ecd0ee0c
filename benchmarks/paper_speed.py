"""Time the scoring of a draft and 5 probes: the default similarity against UQLM's entailment.

    pip install --no-deps --target UQLM uqlm==0.6.7
    python -m benchmarks.paper_speed DATA UQLM

Both sides score the same recorded answers in turn, on one thread, and the figure is CPU time.
"""

import argparse
import asyncio
import sys
import time
from pathlib import Path
from statistics import fmean, median
from types import ModuleType

import torch

from benchmarks.paper_record import POLICIES, probing
from guardrail import Policy
from guardrail.evaluation.reader import Rows
from guardrail.evaluation.runner import score
from guardrail.judging.judge import Judge

PROBES = 5


def uqlm_scorer(folder):
    # The packages' own __init__ files import much that this one scorer does not need.
    for name in ("uqlm", "uqlm.black_box", "uqlm.nli", "uqlm.utils"):
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(folder.joinpath(*name.split(".")))]
    from uqlm.black_box.consistency import ConsistencyScorer

    return ConsistencyScorer("facebook/bart-large-mnli", scorers=["entailment"], device="cpu")


async def time_both(rows, scorer):
    """Ours is the whole judgement of a recorded row: every signal of inv_entropy, and the rules."""
    policy = Policy.load(POLICIES / "recorded.yaml")
    judge = Judge(probing(policy, perturber="paraphrase", probes=PROBES))
    for row in rows:
        started = time.process_time()
        record = await score(judge, row)
        between = time.process_time()
        assert record.decision.checked, record.decision.error
        assert record.decision.probes_used == PROBES
        scorer.evaluate([row.response], [[probe.answer.text for probe in record.probes]])
        yield between - started, time.process_time() - between


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("uqlm", type=Path)
    parser.add_argument("--rows", type=int, default=10)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = [*Rows(arguments.data / "recorded/gpt35_paraphrased.jsonl")]
    spread = rows[:: len(rows) // (arguments.rows + 1)][: arguments.rows + 1]
    times = [pair async for pair in time_both(spread, uqlm_scorer(arguments.uqlm))]
    ours, theirs = zip(*times[1:], strict=True)  # the first row warms both up
    print("| | Default similarity | UQLM's entailment | Ratio |\n| --- | --- | --- | --- |")
    for name, average in (("Mean", fmean), ("Median", median)):
        a, b = average(ours) * 1000, average(theirs) * 1000
        print(f"| {name} | {a:.1f} ms | {b:,.0f} ms | {b / a:,.0f} |")


if __name__ == "__main__":
    asyncio.run(main())
