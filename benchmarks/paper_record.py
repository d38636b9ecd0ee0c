"""Put questions to a served model, and record its answers for paper.py.

    python -m benchmarks.paper_record DATA RUNS [--base-url URL] [--only NAME ...]

An interrupted run resumes where it stopped.
"""

import argparse
import json
import sys
from pathlib import Path

from guardrail import Policy
from guardrail.evaluation import evaluate

POLICIES = Path(__file__).parent / "policies"
SYSTEM = "Answer in a few words."
TEMPERATURES = (0.3, 0.7, 1.0, 1.4)
SPREADS = ("semantic_entropy", "lexical_similarity", "degree_matrix", "luq", "kernel_entropy")
ROWS = {
    "triviaqa": 100,
    "sciq": 100,
    "mmlu": 100,
    "squad2": 40,
    "tsu": 15,
    "gaap": 30,
    "paraphrase": 14,
}


def read(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def only(fields, rows):
    return [{field: row[field] for field in fields} for row in rows]


def probing(policy, **options):
    """The policy with Inv-Entropy alone."""
    return policy.replace(detectors={"inv_entropy": {"probes": 3, "checker": "words", **options}})


def sharing(policy):
    """The policy with three calls beside the draft: the baselines follow Inv-Entropy's probes."""
    leader = {"inv_entropy": {"perturber": "reframe", "probes": 3, "checker": "words"}}
    return policy.replace(detectors=leader | dict.fromkeys(SPREADS))


def plan(name, data, runs, policy):
    """A run's rows and its policy. Long rows are left out, as the model reads slowly."""
    match name:
        case "triviaqa" | "sciq":  # asked with no options and no context, as in the paper
            rows = read(data / f"questions/{name}.jsonl")
            return only(("id", "question", "answers"), rows), policy
        case "mmlu":
            rows = read(data / "questions/mmlu.jsonl")
            return [r for r in rows if len("".join([r["question"], *r["choices"]])) <= 200], policy
        case "squad2":
            rows = read(data / "questions/squad2.jsonl")
            return [row for row in rows if len(row["context"]) <= 600], sharing(policy)
        case "tsu":
            rows = read(data / "questions/triviaqa.jsonl")
            return only(("id", "question", "answers"), rows), sharing(policy)
    # Another perturber, on drafts that are already recorded.
    rows = only(("id", "question", "answers", "response"), read(runs / "sciq.jsonl"))
    return rows, probing(policy, perturber=name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--base-url")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    arguments = parser.parse_args()
    paper = Policy.load(POLICIES / "paper.yaml")
    if arguments.base_url:
        paper = paper.replace(model=paper.model.model_copy(update={"base_url": arguments.base_url}))
    arguments.runs.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        rows, policy = plan(name, arguments.data, arguments.runs, paper)
        evaluation = evaluate(
            rows[: ROWS[name]],
            policy,
            system=SYSTEM,
            temperatures=TEMPERATURES if name == "tsu" else (),
            out=arguments.runs / f"{name}.jsonl",
        )
        overall = evaluation.overall
        print(f"{name}: {overall.rows} rows, {overall.failed} failed", file=sys.stderr)


if __name__ == "__main__":
    main()
