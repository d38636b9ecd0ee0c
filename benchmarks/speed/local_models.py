"""What the guard costs on a local model, beside a plain `generate` on the same weights.

    python -m benchmarks local-speed [--rounds N] [--text-model NAME]

It runs on the accelerator, if there is one, and times by the clock. Otherwise times are CPU times
on one thread, so other work on the machine disturbs them little. The sides take turns, and each
round has a new picture, so nothing is left over from the round before.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from benchmarks.vision.images import drawn

VISION, TEXT = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
DEVICE = torch.accelerator.current_accelerator(check_available=True)
SHORT = "Is there a triangle in the image? Answer yes or no."
TOKENS = 64
EUQ = {"euq": {}}
PROBES = {"euq": {}, "inv_entropy": {"perturber": "reframe", "probes": 4, "checker": "words"}}

Side = Callable[[str, int], object]


class Bench:
    """One loaded model, and the two ways to get an answer from it."""

    def __init__(self, name: str) -> None:
        torch.set_num_threads(1)
        transformers.logging.disable_progress_bar()
        self.sees = name == VISION
        auto = "AutoModelForImageTextToText" if self.sees else "AutoModelForCausalLM"
        self.model = getattr(transformers, auto).from_pretrained(
            name, dtype="auto" if DEVICE else "float32", device_map=DEVICE
        )
        self.long = "What is shown in this picture?" if self.sees else "How does an engine work?"
        self.processor = transformers.AutoProcessor.from_pretrained(name)
        self.folder = tempfile.TemporaryDirectory()

    def force_length(self, forced: bool) -> None:
        self.model.generation_config.min_new_tokens = TOKENS if forced else None

    def plain(self, question: str, seed: int) -> str:
        parts = [{"type": "image"}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": parts if self.sees else question}]
        text = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        image = {"images": self._images(seed), "do_image_splitting": False} if self.sees else {}
        inputs = self.processor(text=text, return_tensors="pt", **image)
        inputs = inputs.to(self.model.device)
        with torch.inference_mode():
            ids = self.model.generate(**inputs, max_new_tokens=TOKENS)
        return self.processor.decode(ids[0, inputs["input_ids"].shape[1] :])

    def guarded(self, detectors: dict[str, object]) -> Side:
        """A whole decision: draft, signals, rules and the audit row."""
        from guardrail import Guard, Policy
        from guardrail.adapters.transformers import TransformersModel

        rules = [{"name": "torn", "when": {"conflict": {"above": 0.9}}, "action": "abstain"}]
        policy = {"version": 1, "name": "speed", "detectors": detectors, "rules": rules}
        guard = Guard(
            Policy.load(policy | {"deadline_seconds": 900}),
            model=TransformersModel(self.model, self.processor, split_images=False),
            audit=f"sqlite:///{self.folder.name}/audit.db",
        )

        def ask(question: str, seed: int, tokens: int = TOKENS) -> None:
            decision = guard.ask(question, images=self._images(seed), params={"max_tokens": tokens})
            if not decision.checked:
                raise RuntimeError(decision.reason)

        self.force_length(False)
        ask(SHORT, -1, 2)  # opens the audit log
        return ask

    def _images(self, seed: int) -> list[object]:
        return [drawn("drawing", seed)] if self.sees and seed >= 0 else []


def time_ratio(label: str, plain: Side, guarded: Side, question: str, seeds: range) -> None:
    pairs, clock = [], time.perf_counter if DEVICE else time.process_time
    for side in (plain, guarded) if DEVICE else ():
        side(question, len(seeds))  # the first pass of each shape chooses its kernels
    for seed in seeds:
        spent = {}
        for side in (plain, guarded) if seed % 2 else (guarded, plain):
            start = clock()
            side(question, seed)
            spent[side] = clock() - start
        pairs.append((spent[plain], spent[guarded]))
    ratios = [ours / theirs for theirs, ours in pairs]
    theirs, ours = map(statistics.median, zip(*pairs, strict=True))
    spread = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {label} | {theirs:.2f} s | {ours:.2f} s | {spread} |", flush=True)


def peak_memory(name: str, is_guarded: bool) -> float:
    """The peak MB during one answer: on the accelerator, or else resident, by Linux's /proc."""
    bench = Bench(name)
    side = bench.guarded(EUQ) if is_guarded else bench.plain
    bench.force_length(True)
    if DEVICE:
        torch.accelerator.reset_peak_memory_stats()
        side(bench.long, 0)
        return torch.accelerator.max_memory_allocated() / 2**20
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
    side(bench.long, 0)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def times(name: str, rounds: int) -> None:
    bench, short_name = Bench(name), name.split("/")[1]
    cases = [(f"{short_name} with EUQ, {TOKENS} tokens: time", EUQ, bench.long)]
    if bench.sees:
        cases.append(("Draft and 4 probes on one image, yes or no", PROBES, SHORT))
        cases.append((f"Draft and 4 probes on one image, {TOKENS} tokens each", PROBES, bench.long))
    for label, detectors, question in cases:
        guarded = bench.guarded(detectors)
        bench.force_length(question != SHORT)
        time_ratio(label, bench.plain, guarded, question, range(rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--text-model", default=TEXT)
    args = parser.parse_args()
    print("| Measure | Plain | Guarded | Ratio: median (range) |\n|---|---|---|---|", flush=True)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for name in (VISION, args.text_model):
            fresh.submit(times, name, args.rounds).result()
            plain, ours = (fresh.submit(peak_memory, name, side).result() for side in (False, True))
            label = f"{name.split('/')[1]} with EUQ, {TOKENS} tokens: peak memory"
            print(f"| {label} | {plain:.0f} MB | {ours:.0f} MB | {ours / plain:.3f} |", flush=True)
