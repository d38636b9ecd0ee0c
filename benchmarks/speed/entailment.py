"""The CPU time of `entailment` against a pass of ModernBERT-base, and as the context grows.

    python -m benchmarks entailment-speed DATA [--rows 12] [--model FOLDER ...]

It runs on one thread, and the models take turns row by row, so that load affects them alike.
"""

import argparse
import resource
import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks.accuracy.entailment import rows_of
from benchmarks.scoring import head, line
from guardrail import Guard
from guardrail.adapters.sentence_transformers import networks, tagger

YARDSTICK = "answerdotai/ModernBERT-base"
INVENTED = " The Duke of Orsa banned this in 1907."  # stays in doubt, so that every window is read


def checking(model):
    """A function that checks an answer with this model, which is loaded and warm."""
    checker = {"name": "entailment", "model": model, "device": "cpu"}
    guard = Guard({"detectors": {"grounding": {"checker": checker}}, "deadline_seconds": 3600})

    def check(question, answer, context):
        assert guard.check(question, answer, context=context).checked

    check("Is it open?", "It is open.", ["The shop is open."])
    return check


def one_pass():
    tokenizer = AutoTokenizer.from_pretrained(YARDSTICK)
    model = AutoModel.from_pretrained(YARDSTICK, dtype=torch.float32).requires_grad_(False)

    def read(question, answer, context):
        model(**tokenizer("\n".join([question, *context]), answer, return_tensors="pt"))

    read("Is it open?", "It is open.", ["The shop is open."])
    return read


def seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=12)
    parser.add_argument("--model", nargs="+", default=[], help="others, beside the shipped one")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = rows_of(args.data, "ragtruth_qa")
    passages = "\n\n".join(dict.fromkeys(passage for row in rows for passage in row.context))
    rows = rows[:: len(rows) // args.rows][: args.rows]

    readers = {"`entailment`": checking(None)}
    head("Context", "CPU seconds", "Peak memory, MB")
    for length in (2_000, 20_000):  # first, since the peak never falls
        asked = rows[0].question, rows[0].response + INVENTED, [passages[:length]]
        spent = seconds(readers["`entailment`"], *asked)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        line(f"{length:,} characters", f"{spent:.2f}", peak)

    with patch.multiple(tagger, _has_int8=lambda _: False, _has_bfloat16=lambda _: False):
        readers["… in float32"] = checking(f"{networks.SHIPPED}/")  # another name loads it anew
    readers |= {name: checking(name) for name in args.model} | {YARDSTICK: one_pass()}
    spent = dict.fromkeys(readers, 0)
    for row in rows:
        for name, reader in readers.items():
            spent[name] += seconds(reader, row.question, row.response, row.context)
    head("Model", "CPU seconds for an answer", "Ratio")
    for name, total in spent.items():
        line(name, f"{total / len(rows):.2f}", f"{total / spent[YARDSTICK]:.2f}")
