"""Whether evaluating ten times the rows takes ten times as long, in the same memory.

    python -m benchmarks.eval_scaling DATA

Each run is a fresh process that reads, scores and measures, and writes every row out. The rows
are those of gpt35_paraphrased.jsonl over and over, each with a question of its own. The time that
imports take is left out, as it would flatter the ratio.
"""

import argparse
import json
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

SIZES = (1_000, 10_000)


def write_rows(source: Path, target: Path, count: int) -> None:
    with target.open("w") as file:
        for number, line in enumerate(islice(cycle(source.read_text().splitlines()), count)):
            row = json.loads(line) | {"id": number, "context": f"This is request {number}."}
            file.write(json.dumps(row) + "\n")


def measure(data: Path) -> tuple[float, float]:
    """CPU seconds, and the process's peak memory in MB."""
    import guardrail.evaluation.signal_metrics  # noqa: F401
    from benchmarks.scoring import with_checker
    from guardrail.evaluation import evaluate

    policy = with_checker("openai", "words")
    evaluate(data, policy, limit=2)
    started = time.process_time()
    evaluate(data, policy, out=data.with_suffix(".out"))
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds recorded/")
    source = parser.parse_args().data / "recorded" / "gpt35_paraphrased.jsonl"
    small, large = SIZES
    runs = {size: [] for size in SIZES}
    with tempfile.TemporaryDirectory() as folder:
        for size in (small, large, small):
            write_rows(source, path := Path(folder, f"{size}.jsonl"), size)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                runs[size].append(process.submit(measure, path).result())
    means = {size: list(map(statistics.fmean, zip(*runs[size], strict=True))) for size in SIZES}
    print("| Rows | CPU time | Peak memory |\n|---|---|---|")
    for size, (seconds, megabytes) in means.items():
        print(f"| {size:,} | {seconds:.1f} s | {megabytes:.0f} MB |")
    ratios = (a / b for a, b in zip(means[large], means[small], strict=True))
    print("| ratio | {:.1f} | {:.2f} |".format(*ratios))


if __name__ == "__main__":
    main()
