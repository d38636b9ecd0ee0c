"""The Inv-Entropy paper's experiment, on any chat model.

    python -m benchmarks paper DATA RUNS --model NAME [--base-url URL] \\
        --helper NAME [--helper-url URL] [--plot FILE]
    python -m benchmarks paper DATA RUNS --recorded [--plot FILE]

The model answers the questions. The helper, a capable model, writes the paraphrases, grades the
open answers and is the judge. RUNS keeps every reply, so a run resumes where it stopped, a larger
--rows adds to it, and a finished one needs neither model. The similarities need the extra `local`.
--recorded scores the answers of GPT-3.5 in DATA instead, by their words alone.
"""

import argparse
import asyncio
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.accuracy.local_study import save
from benchmarks.scoring import KeptReplies, head, judged, line
from guardrail import Model, Policy
from guardrail.evaluation import evaluate
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Row
from guardrail.evaluation.grading import ModelGrader, grade
from guardrail.evaluation.metrics import ranking
from guardrail.evaluation.metrics.ranking import Statistic
from guardrail.values.model import ModelSpec

SETS = ("triviaqa", "sciq", "mmlu")
OPEN = ("triviaqa", "sciq")
"""The sets whose answers are words. MMLU's are letters, which any similarity compares alike."""
SYSTEM = "Answer in a few words."
LONGEST_MMLU = 300  # characters, with the options
TEMPERATURES = (0.3, 0.7, 1.0, 1.4)
PERTURBERS = ("paraphrase", "reframe", "resample")
SIMILARITIES = ("added_words", "embedding", "entailment")
BY_MEANING = ("semantic_entropy", "degree_matrix", "luq", "kernel_entropy")
SPREADS = (*BY_MEANING, "lexical_similarity")
RECORDED = ("gpt35_paraphrased", "gpt35_confidently_wrong")
BRIEFLY = {"max_tokens": 6}
FAILED = 1e9

Metric = Callable[[ranking.Tally], np.ndarray]


def policy_of(detectors: Mapping[str, object], signal: str = "answer_length") -> Policy:
    """A judge is asked only for a signal that some rule reads."""
    rules = [{"when": {signal: {"above": 0.5}}, "action": "warn"}]
    limits = {"concurrency": 64}
    return Policy.load(
        {"detectors": detectors, "rules": rules, "limits": limits, "deadline_seconds": 3600}
    )


def inv_entropy(**options: object) -> dict[str, object]:
    return {"inv_entropy": {"perturber": "paraphrase", "checker": "words", **options}}


def questions(data: Path, name: str) -> list[dict]:
    """As in the paper, only MMLU is asked with its options, and nothing with a context."""
    rows = list(map(json.loads, (data / f"questions/{name}.jsonl").read_bytes().splitlines()))
    if name == "mmlu":
        return [r for r in rows if len("".join([r["question"], *r["choices"]])) <= LONGEST_MMLU]
    return [{field: row[field] for field in ("id", "question", "answers")} for row in rows]


def record(name: str, args: argparse.Namespace, model: Model, helper: Model) -> None:
    """Make every call that some method needs. A detector is listed for each kind of call."""
    detectors = inv_entropy(replications=args.replications) | {"luq": {"perturber": "resample"}}
    if name in SETS:
        detectors |= {"token_entropy": {}, "p_true": BRIEFLY, "verbalised": BRIEFLY}
        rows = questions(args.data, name)[: args.rows]
    else:
        rows = questions(args.data, "triviaqa")[: args.tsu_rows]
    if name in OPEN:
        detectors |= {"degree_matrix": {"perturber": "reframe"}}
    evaluate(
        rows,
        policy_of(detectors).replace(wait_for_draft=True),  # for the prompt cache
        model=model,
        paraphraser=helper,
        system=SYSTEM,
        temperatures=() if name in SETS else TEMPERATURES,
        out=args.runs / f"{name}.jsonl",
        concurrency=args.concurrency,
    )


@dataclass(frozen=True)
class Method:
    label: str
    signal: str
    detectors: Mapping[str, object]


def baseline(name: str, **options: object) -> Method:
    return Method(f"`{name}`", name, {name: options})


BASELINES = (
    *(baseline(name, similarity="entailment") for name in BY_MEANING),
    *map(baseline, ("lexical_similarity", "p_true", "verbalised")),
)
AS_PUBLISHED = inv_entropy(replications=5, similarity="embedding", input_similarity="embedding")
"""It uses as many of the replications as were recorded."""
OURS = (
    Method("`disagreement`, by the judge", "disagreement", inv_entropy(checker="model")),
    Method("`disagreement`, by `words`", "disagreement", inv_entropy()),
    Method("`inv_entropy`", "inv_entropy", inv_entropy()),
    Method("`instability`", "instability", inv_entropy()),
    Method("`inv_entropy`, by embeddings", "inv_entropy", AS_PUBLISHED),
)
BY_WORDS = OURS[1:4]
SWEPT = (*OURS[1:], *(each for each in BASELINES if each.signal in SPREADS))
LENGTH = Method("the answer's length", "answer_length", inv_entropy())
FREE = (baseline("token_entropy"), LENGTH)


def signals_of(rows: Sequence[Row], method: Method, runs: Path, helper: Model) -> list[dict]:
    """Each row's signals. Those of a neural similarity are slow, and so are kept in RUNS."""
    options = json.dumps(method.detectors)
    key = hashlib.sha256(json.dumps([options, [row.id for row in rows]]).encode()).hexdigest()
    file = runs / f"signals/{key[:12]}.json"
    if file.exists():
        return json.loads(file.read_bytes())
    found = judged(rows, policy_of(method.detectors, method.signal), helper)
    signals = [dict(each.signals) for each in found]
    if "entailment" in options or "embedding" in options:
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(signals))
    return signals


def at_temperature(method: Method, temperature: float) -> Method:
    ((name, options),) = method.detectors.items()
    return replace(method, detectors={name: {**options, "temperature": temperature}})


async def graded(rows: Iterable[Row], helper: Model) -> list[Row]:
    """The helper grades open answers, and an option is graded by its letter."""
    grader = ModelGrader(helper, policy_of(inv_entropy()))

    async def labelled(row: Row) -> Row:
        verdict = None if row.choices else await grader.grade(row, row.response)
        correct = grade(row, row.response) if verdict is None else verdict
        return row.model_copy(update={"correct": correct})

    return [await labelled(row) for row in rows]


class Experiment:
    """The recorded and labelled rows of some sets. Choices are made on the even rows of each."""

    def __init__(self, sets: Mapping[str, Sequence[Row]], runs: Path, helper: Model) -> None:
        self._runs, self._helper, self.names = runs, helper, list(sets)
        self._signals: dict[str, list[dict[str, float]]] = {}
        self.rows = [row for rows in sets.values() for row in rows]
        self.wrong = np.array([not row.correct for row in self.rows], dtype=float)
        self.sets = np.repeat(self.names, list(map(len, sets.values())))
        self.units = np.arange(len(self.rows))

    def scores(self, method: Method) -> np.ndarray:
        """A row whose check failed counts as the most doubtful, as the guard withholds it."""
        key = json.dumps(method.detectors)
        if key not in self._signals:
            self._signals[key] = signals_of(self.rows, method, self._runs, self._helper)
        return np.array([each.get(method.signal, FAILED) for each in self._signals[key]])

    def by_set(self, values: np.ndarray, metric: Metric, half: int | None = None) -> Statistic:
        """The metric on each set, and last their mean."""
        among = True if half is None else self.units % 2 == half
        labels = (np.where(among & (self.sets == name), self.wrong, np.nan) for name in self.names)
        rankings = [ranking.Ranking(values, wrong) for wrong in labels]

        def statistic(weights: np.ndarray) -> np.ndarray:
            each = np.column_stack([metric(ranked.tally(weights)) for ranked in rankings])
            return np.column_stack([each, each.mean(1)])

        return statistic

    def brier(self, values: np.ndarray) -> Statistic:
        """The score of an isotonic fit to the set's other questions, as the signals are no odds."""
        errors = np.full((len(values), len(self.names)), np.nan)
        for column, name in enumerate(self.names):
            wrong = np.where(self.sets == name, self.wrong, np.nan)
            chance = ranking.held_out_probability(values, wrong, self.units)
            errors[:, column] = (chance - wrong) ** 2

        def statistic(weights: np.ndarray) -> np.ndarray:
            each = ranking.mean(weights, errors)
            return np.column_stack([each, each.mean(1)])

        return statistic

    def mean_auroc(self, method: Method) -> float:
        statistic = self.by_set(self.scores(method), ranking.auroc)
        return float(statistic(np.ones((1, len(self.rows))))[0, -1])

    def cells(self, statistic: Statistic) -> list[str]:
        return [f"{each:.3f}" for each in ranking.estimate(statistic, self.units)]

    def gain(self, ours: Method, theirs: Method, half: int | None = None) -> str:
        """The difference in mean AUROC, on the same resamples."""
        a, b = (self.by_set(self.scores(each), ranking.auroc, half) for each in (ours, theirs))
        return self.cells(lambda weights: a(weights) - b(weights))[-1]


def compare_methods(
    experiment: Experiment, others: Sequence[Method], baselines: Sequence[Method]
) -> None:
    methods = (*others, *baselines)
    wrong = {name: experiment.wrong[experiment.sets == name] for name in experiment.names}
    titles = [f"{name} ({own.sum():.0f} of {len(own)} wrong)" for name, own in wrong.items()]
    statistics = {
        "AUROC": partial(experiment.by_set, metric=ranking.auroc),
        "PRR, as in the paper": partial(experiment.by_set, metric=ranking.prr_precision),
        "Brier score": experiment.brier,
    }
    for name, statistic in statistics.items():
        head(name, *titles, "Mean")
        for method in methods:
            line(method.label, *experiment.cells(statistic(experiment.scores(method))))
    best = max(baselines, key=experiment.mean_auroc)
    head("Method", f"Mean AUROC, less that of {best.label}", "Failed checks")
    for method in methods:
        line(method.label, experiment.gain(method, best), sum(experiment.scores(method) == FAILED))


def compare_options(
    experiment: Experiment, perturbers: Sequence[str], similarities: Sequence[str]
) -> None:
    resampling = Method("", "disagreement", inv_entropy(perturber="resample"))
    head("Perturber", "Similarity", "Signal", "Mean AUROC, first half", "Second half", "Gain")
    for perturber, similarity in product(perturbers, similarities):
        detectors = inv_entropy(perturber=perturber, similarity=similarity)
        for signal in ("disagreement", "inv_entropy")[: 1 if perturber == "resample" else 2]:
            method = Method("", signal, detectors)
            values = experiment.scores(method)
            halves = [experiment.cells(experiment.by_set(values, ranking.auroc, h)) for h in (0, 1)]
            gain = experiment.gain(method, resampling)
            line(perturber, similarity, signal, *(cells[-1] for cells in halves), gain)
    print("\nThe gain is on all rows, over `disagreement` with `resample` and `added_words`.")
    if "reframe" in perturbers:
        reframing = Method("", "disagreement", inv_entropy(perturber="reframe"))
        gain = experiment.gain(reframing, BY_WORDS[0], half=1)
        print(f"On the second half, `reframe` gains {gain} over `paraphrase`.")


def compare_tsu(runs: Path, helper: Model) -> None:
    """TSU is the share of questions whose score rises with every step in temperature."""
    rows = list(Rows(runs / "tsu.jsonl"))
    head("Method", f"TSU at {TEMPERATURES}", "At the first and last of those")
    for method in SWEPT:
        swept = (signals_of(rows, at_temperature(method, t), runs, helper) for t in TEMPERATURES)
        scores = np.array([[each.get(method.signal, np.nan) for each in found] for found in swept])
        rises = (np.diff(scores, axis=0) > 1e-9).all(0), scores[-1] - scores[0] > 1e-9
        line(method.label, *(f"{estimate_share(each):.2f}" for each in rises))


def estimate_share(flags: np.ndarray) -> ranking.Estimate:
    values = flags.astype(float)[:, None]
    return ranking.estimate(lambda weights: ranking.mean(weights, values), np.arange(len(flags)))[0]


def plot(experiment: Experiment, methods: Sequence[Method], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    panels = figure.subplots(1, len(experiment.names), sharey=True)
    for panel, name in zip(panels, experiment.names, strict=True):
        wrong = np.where(experiment.sets == name, experiment.wrong, np.nan)
        for method in methods:
            tally = ranking.Ranking(experiment.scores(method), wrong).tally(
                np.ones((1, len(wrong)))
            )
            served, errors = (tally.right + tally.wrong)[0].cumsum(), tally.wrong[0].cumsum()
            # Tied answers are served in random order.
            counts = np.arange(served[-1] // 10, served[-1] + 1)
            error = np.interp(counts, [0, *served], [0, *errors]) / counts
            style = {"linewidth": 2} if method in OURS else {"linewidth": 1, "linestyle": "--"}
            panel.plot(counts / served[-1], error, label=method.label.replace("`", ""), **style)
        panel.set(title=name, xlabel="Share of answers served")
    panels[0].set(ylabel="Share of those that are wrong", ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(file, dpi=100)


def score_recorded(args: argparse.Namespace, helper: Model) -> None:
    sets = {name: list(Rows(args.data / f"recorded/{name}.jsonl")) for name in RECORDED}
    experiment, baselines = Experiment(sets, args.runs, helper), [*map(baseline, SPREADS)]
    compare_methods(experiment, (*BY_WORDS, LENGTH), baselines)
    compare_options(experiment, ("paraphrase", "resample"), SIMILARITIES[:1])
    if args.plot:
        plot(experiment, (*BY_WORDS, *baselines), args.plot)


def score_runs(args: argparse.Namespace, helper: Model) -> None:
    sets = {name: asyncio.run(graded(Rows(args.runs / f"{name}.jsonl"), helper)) for name in SETS}
    experiment = Experiment(sets, args.runs, helper)
    drafts = [row.model_copy(update={"variants": ()}) for row in experiment.rows]
    save(drafts, args.runs / "drafts.jsonl")
    compare_methods(experiment, (*OURS, *FREE), BASELINES)
    open_sets = Experiment({name: sets[name] for name in OPEN}, args.runs, helper)
    compare_options(open_sets, PERTURBERS, SIMILARITIES)
    compare_tsu(args.runs, helper)
    if args.plot:
        plot(experiment, (*OURS, *BASELINES), args.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--model", help="the model to record; leave it out to score RUNS")
    parser.add_argument("--base-url")
    parser.add_argument("--helper")
    parser.add_argument("--helper-url")
    parser.add_argument("--rows", type=int, default=150, help="of each set")
    parser.add_argument("--tsu-rows", type=int, default=40)
    parser.add_argument("--replications", type=int, default=1, help="the paper has 5")
    parser.add_argument("--concurrency", type=int, default=8, help="questions at a time")
    parser.add_argument("--recorded", action="store_true", help="score the answers in DATA")
    parser.add_argument("--plot", type=Path, help="a file for error against coverage")
    args = parser.parse_args()
    args.runs.mkdir(parents=True, exist_ok=True)
    spec = args.helper and ModelSpec(provider="openai", name=args.helper, base_url=args.helper_url)
    helper = KeptReplies(args.runs / "helper.jsonl", spec and spec.build())
    if args.model:
        params = {"temperature": 0, "max_tokens": 24}
        model = ModelSpec(provider="openai", name=args.model, base_url=args.base_url, params=params)
        for name in (*SETS, "tsu"):
            record(name, args, model.build(), helper)
    (score_recorded if args.recorded else score_runs)(args, helper)
