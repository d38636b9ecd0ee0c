"""Print the tables that compare Inv-Entropy with its baselines. No language model is called.

    python -m benchmarks.paper DATA RUNS [--only TABLE ...]

RUNS holds what paper_record.py recorded. The neural similarities need the extra `local`. The
checker is `words`.
"""

import argparse
from pathlib import Path

from benchmarks.paper_record import POLICIES, SPREADS, TEMPERATURES, probing, read, sharing
from guardrail import Policy
from guardrail.evaluation import evaluate

SETS = {"triviaqa": "TriviaQA", "sciq": "SciQ", "mmlu": "MMLU"}
RECORDED = ("gpt35_paraphrased", "gpt35_confidently_wrong", "llama13b_sampled")
OURS = ("inv_entropy", "instability", "disagreement")
LIVE = (*SPREADS, "verbalised", "p_true", *OURS, "token_entropy", "answer_length")
NEURAL = {
    "semantic_entropy": "entailment",
    "degree_matrix": "entailment",
    "luq": "entailment",
    "kernel_entropy": "entailment",
    "inv_entropy": "embedding",
}


def load(name):
    return Policy.load(POLICIES / f"{name}.yaml")


def show(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)


def auroc(metrics, signal):
    found = metrics.signals.get(signal)
    if not (found and found.auroc):
        return "–"
    return f"{found.auroc:.2f}" + (f" ({found.rows} rows)" if found.rows < metrics.labelled else "")


def wrong(metrics):
    return f"{metrics.rows} rows, {metrics.error_unguarded.value:.0%} wrong"


def rescored(runs, name, policy):
    return evaluate(runs / f"{name}.jsonl", policy, regrade=True).overall


def by_method(runs, name):
    """Each method's label, with the metrics that hold it and its signal's name there."""
    plain, neural = (rescored(runs, name, load(policy)) for policy in ("paper", "published"))
    methods = {}
    for signal in LIVE:
        if signal in NEURAL:
            methods[f"`{signal}`, {NEURAL[signal]}"] = neural, signal
        methods[f"`{signal}`"] = plain, signal
    return methods


def paper(data, runs):
    sets = {title: by_method(runs, name) for name, title in SETS.items()}
    labels = [*sets["SciQ"]]
    header = [f"{title} ({wrong(methods[labels[0]][0])})" for title, methods in sets.items()]
    rows = [[label, *(auroc(*methods[label]) for methods in sets.values())] for label in labels]
    show("AUROC", ["Signal", *header], rows)

    def others(metrics, signal):
        found = metrics.signals[signal]
        estimates = (found.prr_precision, found.prr_rejection, found.brier)
        return " / ".join(f"{each.value:.2f}" if each else "–" for each in estimates)

    rows = [[label, *(others(*methods[label]) for methods in sets.values())] for label in labels]
    show("PRR as precision / PRR as rejection / Brier score", ["Signal", *sets], rows)


def context(data, runs):
    rows = read(runs / "squad2.jsonl")
    parts = {"All": rows, "Answerable": [row for row in rows if row["answers"]]}
    policy = sharing(load("paper"))
    found = {k: evaluate(part, policy, regrade=True).overall for k, part in parts.items()}
    header = [f"{title} ({wrong(metrics)})" for title, metrics in found.items()]
    signals = (*SPREADS, *OURS, "declined", "token_entropy", "answer_length")
    table = [[f"`{s}`", *(auroc(metrics, s) for metrics in found.values())] for s in signals]
    show("AUROC with retrieved context", ["Signal", *header], table)


def tsu(data, runs):
    policy = sharing(load("paper"))
    shares = evaluate(runs / "tsu.jsonl", policy, temperatures=TEMPERATURES).overall.tsu
    ends = evaluate(runs / "tsu.jsonl", policy, temperatures=TEMPERATURES[::3]).overall.tsu
    rows = [[f"`{s}`", f"{shares[s]:.2f}", f"{ends[s]:.2f}"] for s in (*SPREADS, *OURS)]
    show("TSU", ["Signal", "0.3, 0.7, 1.0, 1.4", "0.3, 1.4"], rows)


def perturbers(data, runs):
    rows = []
    resampling = probing(load("paper"), perturber="resample")
    for name, source in {"reframe": "sciq", "gaap": "gaap", "paraphrase": "paraphrase"}.items():
        found = rescored(runs, source, probing(load("paper"), perturber=name))
        plain = evaluate(runs / "sciq.jsonl", resampling, limit=found.rows, regrade=True).overall
        cells = [
            auroc(found, "inv_entropy"),
            auroc(found, "disagreement"),
            auroc(plain, "disagreement"),
        ]
        rows.append([f"`{name}` ({wrong(found)})", *cells])
    header = ["Perturber", "`inv_entropy`", "`disagreement`", "`disagreement` by `resample`"]
    show("AUROC on SciQ", header, rows)


def rewording(data, runs):
    rows = []
    for name in ("gpt35_confidently_wrong", "gpt35_paraphrased"):
        cells = []
        for perturber in ("resample", "paraphrase"):
            policy = probing(load("recorded"), perturber=perturber, probes=9)
            found = evaluate(data / f"recorded/{name}.jsonl", policy).overall
            cells.append(auroc(found, "disagreement"))
        rows.append([f"`{name}` ({wrong(found)})", *cells])
    show("AUROC of `disagreement`", ["Recording", "`resample`", "`paraphrase`"], rows)


def recorded(data, runs):
    policy = load("recorded")
    found = {name: evaluate(data / f"recorded/{name}.jsonl", policy).overall for name in RECORDED}
    rows = [[f"`{s}`", *(auroc(metrics, s) for metrics in found.values())] for s in policy.signals]
    header = [f"`{name}` ({wrong(metrics)})" for name, metrics in found.items()]
    show("AUROC on recorded sets", ["Signal", *header], rows)


def main():
    tables = {t.__name__: t for t in (paper, context, tsu, perturbers, rewording, recorded)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    arguments = parser.parse_args()
    for name in arguments.only:
        tables[name](arguments.data, arguments.runs)


if __name__ == "__main__":
    main()
