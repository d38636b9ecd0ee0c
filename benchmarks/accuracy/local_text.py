"""EUQ and the preset local-text, on a local language model.

    python -m benchmarks local-text DATA CACHE [--model NAME] [--dtype bfloat16]
    python -m benchmarks local-text DATA CACHE --model NAME --drafts RUNS/drafts.jsonl

CACHE keeps the model's answers. The second command traces those of `paper` in their place,
and has the model answer any row of that file that has no response.
This makes the calibration that the preset ships with:

    guardrail calibrate CACHE/NAME.jsonl --policy policies/local-text.yaml \\
        --out policies/local-text.calibration.json
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks.accuracy.local_study import held_out, record, report, save, with_model
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Row

SETS = {"sciq": 96, "triviaqa": 80, "nq_open": 32, "mmlu": 16, "squad2": 16}
BATCH = 16
_QUESTION_ALONE = {"context": None, "choices": (), "letter": None}


def questions(data: Path) -> Iterator[Row]:
    for name, count in SETS.items():
        for row in Rows(data / f"questions/{name}.jsonl", limit=count):
            # SciQ's context usually states the answer.
            yield row.model_copy(update=_QUESTION_ALONE) if name == "sciq" else row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--dtype")
    parser.add_argument("--drafts", type=Path)
    args = parser.parse_args()
    policy = with_model("local-text", args.model, args.dtype)
    model, cache = policy.model.build(), args.cache / Path(policy.model.name).name
    asked, rows = list(Rows(args.drafts) if args.drafts else questions(args.data)), []
    for start in range(0, len(asked), BATCH):
        rows += record(model, asked[start : start + BATCH], cache / f"{start:03d}.jsonl")
    save(rows, cache.parent / f"{cache.name}.jsonl")
    report(rows, [each.decision for each in held_out(rows, policy)])
