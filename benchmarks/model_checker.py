"""What the checker `model` gives on a real server, row by row, beside `words`.

    python -m benchmarks.model_checker DATA/cases/helpdesk.jsonl --base-url http://127.0.0.1:8080/v1

Rows need `response` and `correct`. Those that state nothing are passed over. With `--audit`, the
log keeps the checking model's replies, for `guardrail audit show`.
"""

import argparse
import asyncio
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from guardrail import Answer, Guard
from guardrail.evaluation.reader import Rows
from guardrail.policy.settings import Limits
from guardrail.text.reading import read

RULES = [{"name": "unsupported", "when": {"unsupported": {"above": 0.5}}, "action": "abstain"}]


def guard(checker, audit):
    detectors = {"grounding": {"checker": checker}}
    return Guard({"detectors": detectors, "rules": RULES, "deadline_seconds": 600}, audit=audit)


async def compare(rows, guards, concurrency):
    slots, counts = asyncio.Semaphore(concurrency), Counter()

    async def judge(row):
        label = "right" if row.correct else "wrong"
        for name, own in guards.items():
            async with slots:
                ruling = await own.run(row.request(Limits()), given=Answer(row.response))
            decision = ruling.decision
            counts[name, label, decision.action if decision.checked else "failed"] += 1
            print(row.id, label, name, decision.action, decision.error or "", flush=True)

    await asyncio.gather(*map(judge, rows))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", type=Path)
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", default="local")
    parser.add_argument("--json-schema", action="store_true")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--audit", help="a database URL")
    args = parser.parse_args()
    rows = [r for r in Rows(args.rows) if read(r.response, r.question).statements][: args.limit]
    checker = {
        "name": "model",
        "model": {"provider": "openai", "name": args.model, "base_url": args.base_url},
        "json_schema": args.json_schema,
        "max_tokens": args.max_tokens,
    }
    with TemporaryDirectory() as folder:
        audit = args.audit or f"sqlite:///{folder}/audit.db"
        guards = {"words": guard("words", audit), "model": guard(checker, audit)}
        counts = asyncio.run(compare(rows, guards, args.concurrency))
    print("\n| Checker | Answers | Passed | Stopped | Failed check |\n|---|---|---|---|---|")
    for name in guards:
        for label in ("right", "wrong"):
            cells = (str(counts[name, label, end]) for end in ("allow", "abstain", "failed"))
            print(f"| `{name}` | {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
