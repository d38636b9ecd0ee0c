"""Inv-Entropy beside its baselines, as in its paper.

    python -m benchmarks paper DATA RUNS --record [RUN ...] [--base-url URL]
    python -m benchmarks paper DATA RUNS [--only TABLE ...]

The first puts questions to a served model, keeps its answers in RUNS, and resumes where it stopped.
The second prints the tables, and calls no language model. The neural similarities need the extra
`local`. The checker is `words`.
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


def load(name):
    return Policy.load(POLICIES / f"{name}.yaml")


def record(names, data, runs, base_url):
    base = load("paper")
    if base_url:
        base = base.replace(model=base.model.model_copy(update={"base_url": base_url}))
    runs.mkdir(parents=True, exist_ok=True)
    for name in names:
        rows, policy = plan(name, data, runs, base)
        overall = evaluate(
            rows[: ROWS[name]],
            policy,
            system=SYSTEM,
            temperatures=TEMPERATURES if name == "tsu" else (),
            out=runs / f"{name}.jsonl",
        ).overall
        print(f"{name}: {overall.rows} rows, {overall.failed} failed", file=sys.stderr)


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
    parser.add_argument("--record", nargs="*", choices=ROWS, help="every run, if none is named")
    parser.add_argument("--base-url", help="the server to record from")
    arguments = parser.parse_args()
    if arguments.record is not None:
        record(arguments.record or ROWS, arguments.data, arguments.runs, arguments.base_url)
        return
    for name in arguments.only:
        tables[name](arguments.data, arguments.runs)
