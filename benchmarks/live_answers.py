"""The `openai` preset's decisions on long answers from a real model, one by one, to be read.

    python -m benchmarks.live_answers
    python -m benchmarks.live_answers --out new.jsonl --base-url http://127.0.0.1:11434/v1

The checker is `words`. The first command replays live_answers.jsonl. The second puts its questions
to a server, and records the answers in `--out`. Give those rows `correct`, and name the file again
with no server for the table.
"""

import argparse
from collections import Counter
from pathlib import Path

from benchmarks.scoring import Judged, head, judged, line
from guardrail import Policy
from guardrail.evaluation import evaluate
from guardrail.evaluation.reader import Rows

RECORDED = Path(__file__).with_suffix(".jsonl")
ACTIONS = ("allow", "warn", "abstain")


def policy() -> Policy:
    probing = {"inv_entropy": {"perturber": "reframe", "probes": 5, "checker": "words"}}
    return Policy.load("openai").replace(detectors=probing, deadline_seconds=1800)


def record(base_url: str, name: str, out: Path) -> None:
    """With every probe, so that a later version can ask for more of them than this one."""
    params = {"temperature": 0, "max_tokens": 400}
    model = {"provider": "openai", "name": name, "base_url": base_url, "params": params}
    asking = policy().replace(model=model, measure="all", early_stopping=False)
    questions = [{"id": row.id, "question": row.question} for row in Rows(RECORDED)]
    evaluate(questions, asking, out=out, concurrency=2)


def show(found: Judged) -> None:
    print(f"\n{found.row.id}. {found.row.question}\n\n{found.row.response}\n\n=> {found.action}")
    for part in found.parts:
        if rivals := [quote.text for quote in part.quotes if quote.stance == "contradicted"]:
            print(f"   {part.text}", *rivals, sep="\n      against: ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--base-url")
    parser.add_argument("--model", default="smollm2")
    arguments = parser.parse_args()
    if arguments.base_url:
        if not arguments.out:
            parser.error("--base-url needs --out")
        record(arguments.base_url, arguments.model, arguments.out)
    found = judged(Rows(arguments.out or RECORDED), policy())
    for each in found:
        show(each)
    counts = Counter((each.row.correct, each.action) for each in found)
    head("Answers", "Allowed", "Warned", "Withheld")
    for correct, label in {True: "right", False: "wrong", None: "unlabelled"}.items():
        if any(cells := [counts[correct, action] for action in ACTIONS]):
            line(f"{sum(cells)} {label}", *cells)


if __name__ == "__main__":
    main()
