"""The checker `entailment` beside `words`, cross-validated by source; and its shipped weights.

    python -m benchmarks entailment DATA CACHE [--refit] [--sets SET ...] [--also SET ...]

CACHE keeps the NLI model's scores, so a run can be stopped, and repeats in a minute. `--refit`
rewrites `entailment.json`; do that after each change to the features or weights of `words`.
"""

import argparse
import json
import sqlite3
import zlib
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy.words import example
from guardrail.adapters.sentence_transformers import checker as entailment
from guardrail.adapters.sentence_transformers.checker import EntailmentChecker, Rereading
from guardrail.adapters.sentence_transformers.networks import ENTAILMENT_MODEL, Classifier, shared
from guardrail.base.errors import CheckFailed
from guardrail.calibration.fitting import fit_weights
from guardrail.checkers.index import index_of
from guardrail.checkers.protocol import Finding
from guardrail.checkers.weights import Example, Weights, shipped
from guardrail.checkers.words import Words
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import overlaps
from guardrail.evaluation.metrics.ranking import estimate
from guardrail.policy.settings import Limits
from guardrail.text.reading import read

WORDS_FITTED_ON = ("ragtruth_summary", "ragtruth_qa", "ragtruth_data")
FOLDS = 5


class Scores:
    """The model's probabilities, kept on disk by premise and hypothesis."""

    def __init__(self, folder, model):
        folder.mkdir(parents=True, exist_ok=True)
        self._classifier = shared(Classifier, model, None)
        self._file = sqlite3.connect(folder / f"{Path(model).name}.db")
        self._file.execute("CREATE TABLE IF NOT EXISTS scores (premise, hypothesis, e, n, c)")
        self._known = {row[:2]: row[2:] for row in self._file.execute("SELECT * FROM scores")}

    def __call__(self, pairs):
        # One at a time, as padding a few pairs to the longest costs more than a batch saves.
        for pair in pairs:
            if pair not in self._known:
                self._known[pair] = found = self._classifier.outputs([pair])[0].tolist()
                with self._file:
                    self._file.execute("INSERT INTO scores VALUES (?,?,?,?,?)", (*pair, *found))
        return np.array([self._known[pair] for pair in pairs])


def checksum(row):
    """Choices were made on the rows where this is even."""
    return zlib.crc32(row.source.encode())


def fold_of(row):
    return checksum(row) // 2 % FOLDS


def reread(checker, of_words, row, scores):
    """For each part, what the checker found, and whether it is wrong.

    An answer whose check fails is withheld, so all its parts count as unsupported.
    """
    request = row.request(Limits())
    draft, index = read(row.response, request.question), index_of(request)
    try:
        by_words = Words().with_weights(of_words).supported(draft, index)
        found = {**by_words.findings, **checker.reread(draft, index, by_words, scores)}
    except CheckFailed:
        found = {part.start: Finding(0, 0) for part in draft.parts}
    return [
        (found[part.start], overlaps((part.start, part.end), row.spans or ()))
        for part in draft.parts
    ]


def fitted(answers):
    parts = [(f.features, wrong) for each in answers for f, wrong in each if type(f) is Rereading]
    return fit_weights([Example(*zip(*parts, strict=True))], Weights())


def doubts(answer, weights):
    """For each part: its doubt by `words`, that by `entailment`, and its label."""
    both = [
        (f.by_words, f.by_context(weights), wrong) if type(f) is Rereading else (f, f, wrong)
        for f, wrong in answer
    ]
    return [(1 - words.support, 1 - ours.support, wrong) for words, ours, wrong in both]


def cross_validated(checker, rows, for_words, scores):
    """Both sets of weights are fitted without the source of the row that they score."""
    examples = [(fold_of(row), example(row)) for row in for_words]
    folds = [*map(fold_of, rows)]
    held_out = {}
    for fold in range(FOLDS):
        training = [at for at, own in enumerate(folds) if own != fold]
        of_words = fit_weights([each for f, each in examples if f != fold], Weights())
        answers = [reread(checker, of_words, row, scores) for row in rows]
        weights = fitted(answers[at] for at in training)
        held_out |= {at: doubts(answers[at], weights) for at, f in enumerate(folds) if f == fold}
    return [(row, held_out[at]) for at, row in enumerate(rows)]


def report(name, scored):
    wrong = np.array([not row.correct for row, _ in scored])
    length = [len(row.response.split()) for row, _ in scored]
    signals = np.array([[max((p[n] for p in ps), default=0) for _, ps in scored] for n in (0, 1)])

    def aurocs(draws):
        found = [[roc_auc_score(wrong, s, sample_weight=w) for s in signals] for w in draws]
        return np.column_stack([found, np.diff(found)])

    words, ours, gain = estimate(aurocs, np.array([checksum(row) for row, _ in scored]))
    *by_part, labels = zip(*(part for _, parts in scored for part in parts), strict=True)
    cells = [
        f"{name} | {len(scored)} | {roc_auc_score(wrong, length):.3f} | {words.value:.3f}",
        f"{ours} | {gain:+.3f}",
        " → ".join(f"{roc_auc_score(labels, each):.3f}" for each in by_part if any(labels)),
        *(" → ".join(f"{np.mean(s[rows] > 0.5):.0%}" for s in signals) for rows in (wrong, ~wrong)),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--refit", action="store_true")
    parser.add_argument("--sets", nargs="+", default=["ragtruth_summary"], help="to fit on")
    parser.add_argument("--limit", type=int, help="the rows of each set that the model reads")
    parser.add_argument("--also", nargs="+", default=[], help="sets for the shipped weights")
    parser.add_argument("--model", default=ENTAILMENT_MODEL)
    args = parser.parse_args()
    checker = EntailmentChecker(model=args.model)
    scores = Scores(args.cache, args.model)
    names = {*WORDS_FITTED_ON, *args.sets, *args.also}
    sets = {name: [*Rows(args.data / f"production/{name}.jsonl")] for name in names}
    for_words = [row for name in WORDS_FITTED_ON for row in sets[name]]
    sets = {name: own[: args.limit] for name, own in sets.items()}
    rows = [row for name in args.sets for row in sets[name]]
    if args.refit:
        weights = fitted(reread(checker, shipped(), row, scores) for row in rows)
        text = json.dumps(weights.model_dump(), indent=2)
        Path(entailment.__file__).with_name("entailment.json").write_text(f"{text}\n")

    print(
        "| Set | Rows | Length | `words` | `entailment` | Gain | By part | Wrong flagged "
        f"| Right flagged |\n{'|---' * 9}|"
    )
    scored = iter(cross_validated(checker, rows, for_words, scores))
    for name in args.sets:
        own = [next(scored) for _ in sets[name]]
        report(f"`{name}`", own)
        for rest, half in enumerate(("even CRC-32, used for choices", "odd CRC-32, held out")):
            report(f"… {half}", [each for each in own if checksum(each[0]) % 2 == rest])
    for name in args.also:
        answers = ((row, reread(checker, shipped(), row, scores)) for row in sets[name])
        report(f"`{name}`", [(row, doubts(found, entailment.shipped())) for row, found in answers])
