"""How well `grounding` with `words` finds unsupported answers, and what the `rag` preset serves.

    python -m benchmarks words DATA [--refit]

The shipped weights were fitted to the RAGTruth sets, so each fifth of their sources is scored with
weights from the other four. The other sets are scored with the shipped weights. `--refit` fits
the shipped weights again, to all the RAGTruth rows, and rewrites `words.json` in the package.
"""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score, precision_recall_curve, precision_score, recall_score

from benchmarks.scoring import (
    Judged,
    auroc,
    head,
    held_out,
    judged,
    line,
    share,
    source_of,
    with_checker,
)
from guardrail import checkers
from guardrail.base.errors import CheckFailed
from guardrail.calibration.fitting import fit_weights
from guardrail.checkers.index import index_of
from guardrail.checkers.weights import Example, Weights, shipped
from guardrail.checkers.words import Words, example_of
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Row
from guardrail.policy.settings import Limits
from guardrail.text.reading import read
from guardrail.text.words import words

FOLDS = 5
FITTED = ("ragtruth_qa", "ragtruth_summary", "ragtruth_data")
UNSEEN = ("modern_rag", "memerag", "faithbench")
THRESHOLD = 0.5  # the preset's


def example(row: Row) -> Example:
    return example_of(row.request(Limits()), row.response, row.correct, row.document().get("spans"))


def fold_of(row: Row) -> int:
    return source_of(row) % FOLDS


def scored(row: Row, weights: Weights) -> Judged:
    """An answer whose check fails has no score, and is withheld."""
    request, signals = row.request(Limits()), {"answer_length": len(words(row.response))}
    draft = read(row.response, request.question)
    try:
        check = Words().with_weights(weights).supported(draft, index_of(request))
    except CheckFailed:
        return Judged(row, "abstain", signals)
    score = max((1 - each.support for each in check.findings.values()), default=0)
    return Judged(row, "trim" if score > THRESHOLD else "allow", signals | {"unsupported": score})


def every_set(folder: Path) -> dict[str, list[Judged]]:
    sets = {name: list(Rows(folder / f"{name}.jsonl")) for name in (*FITTED, *UNSEEN)}
    fitting = [(fold_of(row), example(row)) for name in FITTED for row in sets[name]]
    without = [
        fit_weights([each for f, each in fitting if f != fold], Weights()) for fold in range(FOLDS)
    ]
    return {
        name: [scored(row, without[fold_of(row)] if name in FITTED else shipped()) for row in rows]
        for name, rows in sets.items()
    }


def score_of(found: Judged) -> float:
    return found.signals.get("unsupported", 1)


def best_threshold(found: Sequence[Judged]) -> float:
    precision, recall, thresholds = precision_recall_curve(
        [not each.row.correct for each in found], [score_of(each) for each in found]
    )
    return thresholds[np.argmax((precision * recall / (precision + recall + 1e-12))[:-1])]


def f1(found: Sequence[Judged]) -> str:
    """For each fold, at the threshold that is best on the others."""
    above = [best_threshold([e for e in found if fold_of(e.row) != n]) for n in range(FOLDS)]
    wrong = [not each.row.correct for each in found]
    flagged = [score_of(each) >= above[fold_of(each.row)] for each in found]
    figures = (100 * each(wrong, flagged) for each in (f1_score, precision_score, recall_score))
    return "F1 {:.1f}, precision {:.1f}, recall {:.1f}".format(*figures)


def altered(found: Iterable[Judged]) -> list[str]:
    return [f"{share(found, 'is_altered', correct=correct):.0%}" for correct in (True, False)]


def report(data: Path) -> None:
    sets = every_set(data / "production")
    head("Set", "AUROC", "held out", "Length", "Right, flagged", "Wrong, flagged", "Failed checks")
    for name, found in sets.items():
        areas = [auroc(rows, "unsupported") for rows in (found, held_out(found))]
        areas.append(auroc(found, "answer_length"))
        failed = sum(each.is_withheld for each in found)
        line(f"`{name}` ({len(found)})", *(f"{a:.3f}" for a in areas), *altered(found), failed)
    print(f"\nRAGTruth, by example: {f1([each for name in FITTED for each in sets[name]])}")

    found = judged(Rows(data / "cases" / "helpdesk.jsonl"), with_checker("rag", "words"))
    for correct, kind in ((True, "right"), (False, "wrong")):
        rows = [each for each in found if each.row.correct is correct]
        print(f"helpdesk: {sum(e.is_altered for e in rows)} of {len(rows)} {kind} answers altered")


def refit(folder: Path) -> None:
    examples = [example(row) for name in sorted(FITTED) for row in Rows(folder / f"{name}.jsonl")]
    text = json.dumps(fit_weights(examples, Weights()).model_dump(), indent=2)
    (Path(checkers.__file__).parent / "words.json").write_text(f"{text}\n")
    print(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds production/ and cases/")
    parser.add_argument("--refit", action="store_true", help="only rewrite the shipped weights")
    arguments = parser.parse_args()
    if arguments.refit:
        refit(arguments.data / "production")
    else:
        report(arguments.data)
