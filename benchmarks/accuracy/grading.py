"""How often the default grader agrees with people.

    python -m benchmarks grading DATA

The rows of graded_by_people.jsonl are split by a hash of the question. The grader was developed on
the first half; the second is the one to report.
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np
from sklearn.metrics import cohen_kappa_score

from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Row
from guardrail.evaluation.grading import grade
from guardrail.evaluation.metrics.ranking import estimate, mean
from guardrail.text.words import words


def is_held_out(row: Row) -> bool:
    return hashlib.sha256(row.question.encode()).digest()[0] % 2 == 1


def contains(row: Row, response: str) -> bool:
    """The usual baseline: an accepted answer stands in the response, word for word."""
    said = f" {' '.join(words(response))} "
    return any(f" {' '.join(words(answer))} " in said for answer in row.answers)


def line(name: str, rows: list[Row], grader=grade) -> str:
    labels = np.array([row.correct for row in rows])
    grades = np.array([grader(row, row.response) for row in rows])
    units = np.unique([row.question for row in rows], return_inverse=True)[1]
    agree = (labels == grades)[:, None].astype(float)
    [agreement] = estimate(lambda weights: mean(weights, agree), units)
    return (
        f"| {name} | {len(rows)} | {agreement:.1%} | {cohen_kappa_score(labels, grades):.2f} "
        f"| {grades[~labels].mean():.1%} | {1 - grades[labels].mean():.1%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds recorded/")
    recorded = parser.parse_args().data / "recorded"
    rows = list(Rows(recorded / "graded_by_people.jsonl"))
    held_out = [row for row in rows if is_held_out(row)]
    print("| Rows | n | Agreement | Cohen's κ | Wrong, graded right | Right, graded wrong |")
    print("|---|---|---|---|---|---|")
    print(line("held-out half", held_out))
    print(line("held-out half, plain containment", held_out, contains))
    print(line("development half", [row for row in rows if not is_held_out(row)]))
    for name in ("gpt35_paraphrased", "gpt35_confidently_wrong", "llama13b_sampled"):
        print(line(f"`{name}`", list(Rows(recorded / f"{name}.jsonl"))))
