"""The detector `logprobs` on a real server, with each pooling, beside the two free baselines.

    python -m benchmarks.logprobs DATA RUNS --base-url http://127.0.0.1:8080/v1

RUNS keeps the server's answers, so a run can be stopped, and repeats with no server.
"""

import argparse
from pathlib import Path
from typing import get_args

from guardrail.detectors.pooling import Pooling
from guardrail.evaluation import evaluate
from guardrail.evaluation.reader import Rows

SETS = ("sciq", "triviaqa")
SYSTEM = "Answer in one short sentence."
RULES = [{"name": "torn", "when": {"surprise": {"above": 0.6}}, "action": "abstain"}]


def policy(model, pooling="doubt"):
    detectors = {"logprobs": {"pooling": pooling}}
    return {"model": model, "detectors": detectors, "rules": RULES, "deadline_seconds": 300}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", default="local")
    parser.add_argument("--rows", type=int, default=150, help="of each set")
    args = parser.parse_args()
    params = {"temperature": 0, "max_tokens": 32}
    model = {"provider": "openai", "name": args.model, "base_url": args.base_url, "params": params}
    args.runs.mkdir(parents=True, exist_ok=True)
    for name in SETS:
        # SciQ's context and choices would give the answer away.
        rows = Rows(args.data / f"questions/{name}.jsonl", limit=args.rows)
        asked = [row.model_dump(include={"id", "question", "answers"}) for row in rows]
        out = args.runs / f"{name}.jsonl"
        live = evaluate(asked, policy(model), system=SYSTEM, out=out, concurrency=8).overall
        print(
            f"\n{name}: {live.rows} rows, {live.failed} failed, {live.calls:.1f} calls a row, "
            f"wrong {live.error_unguarded:.0%}; with the rule, served {live.coverage:.0%} "
            f"and wrong among them {live.error_allowed:.0%}"
        )
        for baseline in ("answer_length", "token_entropy"):
            print(f"  {baseline:18} AUROC {live.signals[baseline].auroc:.2f}")
        for pooling in get_args(Pooling):
            signals = evaluate(out, policy(model, pooling)).overall.signals
            for signal in ("surprise", "hesitation"):
                print(f"  {f'{signal}, {pooling}':18} AUROC {signals[signal].auroc:.2f}")


if __name__ == "__main__":
    main()
