"""How well `grounding` with `words` finds unsupported answers, and what the `rag` preset serves.

    python -m benchmarks.grounding DATA [--baseline OTHER/.venv/bin/guardrail]

The shipped weights were fitted to the RAGTruth sets, so each fifth of their sources is scored with
weights from the other four. The other sets are scored with the shipped weights.
"""

import argparse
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
    judged_by,
    line,
    share,
    source_of,
)
from benchmarks.word_weights import example
from guardrail import Policy
from guardrail.detectors.checkers.weights import Example, Weights, fit, shipped
from guardrail.detectors.checkers.words import unsupported
from guardrail.detectors.grounding import some_of
from guardrail.evaluation.reader import Rows
from guardrail.evaluation.rows import Row
from guardrail.text.words import words

FOLDS = 5
FITTED = ("ragtruth_qa", "ragtruth_summary", "ragtruth_data")
UNSEEN = ("modern_rag", "memerag", "faithbench")
THRESHOLD = 0.5  # the preset's


def fold_of(row: Row) -> int:
    return source_of(row) % FOLDS


def scored(row: Row, measured: Example, weights: Weights) -> Judged:
    score = some_of([unsupported(features, weights) for features in measured.features])
    signals = {"unsupported": score, "answer_length": len(words(row.response))}
    return Judged(row, "trim" if score > THRESHOLD else "allow", signals)


def every_set(folder: Path) -> dict[str, list[Judged]]:
    measured = {
        name: [(row, example(row)) for row in Rows(folder / f"{name}.jsonl")]
        for name in (*FITTED, *UNSEEN)
    }
    fitting = [pair for name in FITTED for pair in measured[name]]
    without = [
        fit([each for row, each in fitting if fold_of(row) != fold], Weights())
        for fold in range(FOLDS)
    ]
    return {
        name: [
            scored(row, each, without[fold_of(row)] if name in FITTED else shipped())
            for row, each in pairs
        ]
        for name, pairs in measured.items()
    }


def best_threshold(found: Sequence[Judged]) -> float:
    precision, recall, thresholds = precision_recall_curve(
        [not each.row.correct for each in found], [each.signals["unsupported"] for each in found]
    )
    return thresholds[np.argmax((precision * recall / (precision + recall + 1e-12))[:-1])]


def f1(found: Sequence[Judged]) -> str:
    """For each fold, at the threshold that is best on the others."""
    above = [best_threshold([e for e in found if fold_of(e.row) != n]) for n in range(FOLDS)]
    wrong = [not each.row.correct for each in found]
    flagged = [each.signals["unsupported"] >= above[fold_of(each.row)] for each in found]
    figures = (100 * each(wrong, flagged) for each in (f1_score, precision_score, recall_score))
    return "F1 {:.1f}, precision {:.1f}, recall {:.1f}".format(*figures)


def altered(found: Iterable[Judged]) -> list[str]:
    return [f"{share(found, 'is_altered', correct=correct):.0%}" for correct in (True, False)]


def report(data: Path, baseline: Path | None) -> None:
    sets = every_set(data / "production")
    head("Set", "AUROC", "held out", "Length", "Baseline", "Right, flagged", "Wrong, flagged")
    for name, found in sets.items():
        areas = [auroc(rows, "unsupported") for rows in (found, held_out(found))]
        areas.append(auroc(found, "answer_length"))
        before = "–"
        if baseline and found[0].row.variants:
            file = data / "production" / f"{name}.jsonl"
            before = f"{auroc(judged_by(baseline, file), 'disagreement'):.3f}"
        line(f"`{name}` ({len(found)})", *(f"{a:.3f}" for a in areas), before, *altered(found))
    print(f"\nRAGTruth, by example: {f1([each for name in FITTED for each in sets[name]])}")

    found = judged(Rows(data / "cases" / "helpdesk.jsonl"), Policy.load("rag"))
    for correct, kind in ((True, "right"), (False, "wrong")):
        rows = [each for each in found if each.row.correct is correct]
        print(f"helpdesk: {sum(e.is_altered for e in rows)} of {len(rows)} {kind} answers altered")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds production/ and cases/")
    parser.add_argument("--baseline", type=Path, help="the guardrail command of another version")
    arguments = parser.parse_args()
    report(arguments.data, arguments.baseline and arguments.baseline.absolute())


if __name__ == "__main__":
    main()
