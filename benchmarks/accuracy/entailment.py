"""The checker `entailment` beside `words`, on sources that it was not trained or chosen on.

    python -m benchmarks entailment DATA [--sets SET ...] [--model NAME --languages CODE ...]

A failed check counts as the most doubtful answer. `--scores FILE` keeps the model's outputs, so
that a run can be stopped and repeated; use one file for each model. `--worst N` prints mistakes.
"""

import argparse
import hashlib
import json
import random
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks.accuracy.training_rows import RAGTRUTH, is_held_out
from benchmarks.scoring import head, judged, line, source_of
from guardrail import Policy
from guardrail.adapters.sentence_transformers.networks import Reader
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import overlaps

UNSEEN = ("mtrag", "modern_rag", "fect", "faithbench")
THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5)


def key_of(window):
    return hashlib.sha256(json.dumps(window).encode()).hexdigest()[:20]


def keep_scores(file):
    """Have the model read only the windows whose outputs are not in the file."""
    file.touch()
    kept, run = dict(map(json.loads, file.read_text().splitlines())), Reader._run

    def replay(reader, windows):
        for window in windows:
            if (key := key_of(window)) not in kept:
                kept[key] = run(reader, [window])[0].tolist()
                with file.open("a") as out:
                    print(json.dumps([key, kept[key]]), file=out)
        return [np.array(kept[key_of(window)]) for window in windows]

    Reader._run = replay


def rows_of(data, name):
    """The rows to report. `modern_rag` has RAGTruth's sources, so it loses the same ones."""
    rows = Rows(next(data.glob(f"*/{name}.jsonl")))
    is_split = name in (*RAGTRUTH, "modern_rag", "assistants")
    return [row for row in rows if not is_split or is_held_out(row.source)]


def drawn(rows, each):
    """At most `each` right rows and as many wrong ones. That biases F1, but not the AUROC."""
    rows = random.Random(0).sample(rows, len(rows))
    return [
        row for label in (True, False) for row in [r for r in rows if r.correct is label][:each]
    ]


def doubts(found):
    return np.array([each.signals.get("unsupported", 1) for each in found])


def checked(ours, words):
    return [pair for pair in zip(ours, words, strict=True) if "unsupported" in pair[0].signals]


def interval(found):
    """A 95% interval for the AUROC, from resampling whole sources."""
    wrong, scores = np.array([not each.row.correct for each in found]), doubts(found)
    sources, own = np.unique([source_of(each.row) for each in found], return_inverse=True)
    draws = np.random.default_rng(0).multinomial(
        len(sources), [1 / len(sources)] * len(sources), 300
    )
    usable = [each for each in draws[:, own] if each[wrong].any() and each[~wrong].any()]
    aurocs = [roc_auc_score(wrong, scores, sample_weight=each) for each in usable]
    return "{:.2f} to {:.2f}".format(*np.quantile(aurocs, [0.025, 0.975]))


def report(name, ours, words):
    wrong = np.array([not each.row.correct for each in ours])
    flagged = doubts(ours) > 0.5
    line(
        name,
        len(ours),
        sum("unsupported" not in each.signals for each in ours),
        f"{roc_auc_score(wrong, doubts(words)):.3f}",
        f"{roc_auc_score(wrong, doubts(ours)):.3f} ({interval(ours)})",
        f"{f1_score(wrong, doubts(words) > 0.5):.3f}",
        f"{f1_score(wrong, flagged):.3f}",
        f"{flagged[wrong].mean():.0%}",
        f"{flagged[~wrong].mean():.0%}",
    )


def by_threshold(found):
    wrong = np.array([not each.row.correct for each in found])
    head("Threshold", "F1", "Wrong flagged", "Right flagged")
    for threshold in THRESHOLDS:
        flagged = doubts(found) > threshold
        shares = (f"{flagged[among].mean():.0%}" for among in (wrong, ~wrong))
        line(threshold, f"{f1_score(wrong, flagged):.3f}", *shares)


def reliability(found):
    """Whether a part's score is the probability that it is wrong."""
    parts = [
        (p.score, overlaps((p.start, p.end), e.row.spans or ())) for e in found for p in e.parts
    ]
    scores, wrong = np.array(parts).T
    head("Score", "Parts", "Mean score", "Wrong")
    for low, high in ((0, 0.1), (0.1, 0.3), (0.3, 0.5), (0.5, 0.8), (0.8, 1)):
        if (own := (low < scores) & (scores <= high)).any():
            line(
                f"{low} to {high}",
                own.sum(),
                f"{scores[own].mean():.2f}",
                f"{wrong[own].mean():.2f}",
            )


def mistakes(found, count):
    read = [each for each in found if each.parts and "unsupported" in each.signals]
    for each in sorted(read, key=lambda e: -abs(e.signals["unsupported"] - (not e.row.correct)))[
        :count
    ]:
        row, worst = each.row, max(each.parts, key=lambda part: part.score)
        missed = [row.response[start:end] for start, end in row.spans or ()]
        said = f"doubts {worst.text!r}, by {worst.quotes}" if row.correct else f"misses {missed}"
        print(f"\n{row.id}, at {worst.score:.2f}, {said}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=[*RAGTRUTH, "assistants", *UNSEEN])
    parser.add_argument("--model")
    parser.add_argument("--languages", nargs="+")
    parser.add_argument("--each", type=int, help="draw at most this many right and wrong rows")
    parser.add_argument("--by-group", action="store_true")
    parser.add_argument("--scores", type=Path)
    parser.add_argument("--worst", type=int, default=0)
    args = parser.parse_args()
    if args.scores:
        keep_scores(args.scores)
    checkers = {"name": "entailment", "model": args.model, "languages": args.languages}, "words"
    policies = [Policy.load({"detectors": {"grounding": {"checker": each}}}) for each in checkers]

    head(
        "Set",
        "Rows",
        "Failed",
        "AUROC, `words`",
        "AUROC",
        "F1, `words`",
        "F1",
        "Wrong flagged",
        "Right flagged",
    )
    found = {}
    for name in args.sets:
        rows = drawn(rows_of(args.data, name), args.each)
        found[name] = [judged(rows, policy) for policy in policies]
        report(f"`{name}`", *found[name])
        if len(read := checked(*found[name])) < len(rows):
            report("… less the failed", *zip(*read, strict=True))
        for group in sorted({row.group for row in rows}) if args.by_group else ():
            report(f"… {group}", *([e for e in own if e.row.group == group] for own in found[name]))
    if found.keys() >= set(RAGTRUTH):
        together = [[each for name in RAGTRUTH for each in found[name][n]] for n in (0, 1)]
        report("RAGTruth together", *together)
        by_threshold(together[0])
        reliability(together[0])
    mistakes([each for ours, _ in found.values() for each in ours], args.worst)
