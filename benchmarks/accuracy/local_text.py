"""EUQ and the preset local-text, on SmolLM2-360M.

    python -m benchmarks local-text DATA CACHE

CACHE keeps the model's answers. This then makes the calibration that the preset ships with:

    guardrail calibrate CACHE/text.jsonl --policy policies/local-text.yaml \\
        --out policies/local-text.calibration.json
"""

import argparse
from pathlib import Path

from rich.console import Console
from rich.progress import track

from benchmarks.accuracy.local_study import Study, record, save
from guardrail import Policy
from guardrail.evaluation.datasets.reader import Rows

SETS = {"sciq": 96, "triviaqa": 80, "nq_open": 32, "mmlu": 16, "squad2": 16}
BATCH = 16
_QUESTION_ALONE = {"context": None, "choices": (), "letter": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    args = parser.parse_args()
    model, batches = Policy.load("local-text").model.build(), {}
    for name, count in SETS.items():
        rows = list(Rows(args.data / f"questions/{name}.jsonl", limit=count))
        if name == "sciq":  # its context usually states the answer
            rows = [row.model_copy(update=_QUESTION_ALONE) for row in rows]
        batches |= {f"{name}-{i:03d}": rows[i : i + BATCH] for i in range(0, count, BATCH)}
    recorded = [
        row
        for name, batch in track(batches.items(), "Asking", console=Console(stderr=True))
        for row in record(model, batch, args.cache / f"text/{name}.jsonl")
    ]
    save(recorded, args.cache / "text.jsonl")
    Study(recorded).report("local-text")
