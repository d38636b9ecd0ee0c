"""Whether reading ten times the rows takes ten times as long, in the same memory.

    python -m benchmarks.reading

Each run is a fresh process that checks every row of a Ragas export, and then goes through them.
The time that imports take is left out, as it would flatter the ratio.
"""

import argparse
import csv
import json
import resource
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import openpyxl

from guardrail import InputError
from guardrail.evaluation.reader import Rows
from guardrail.policy.settings import Limits


def records(count):
    for n in range(count):
        yield {
            "user_input": f"How long is the warranty on model {n}?",
            "retrieved_contexts": [f"Model {n} is covered for 24 months. " * 5, "No café, sorry."],
            "response": f"Model {n} has a warranty of two years.",
            "reference": "24 months",
        }


def write(path, count):
    table = ([*map(str, record.values())] for record in records(count))
    header = [*next(records(1))]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in (header, *table):
            sheet.append(row)
        book.save(path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([header, *table])
        else:
            file.writelines(json.dumps(record) + "\n" for record in records(count))


def read(path):
    """CPU seconds, and the process's peak memory in MB."""
    Rows(path, limit=2, limits=Limits())
    started = time.process_time()
    rows = Rows(path, limits=Limits())
    assert sum(1 for _ in rows) == len(rows)
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def apart(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def refusals(folder):
    with (
        zipfile.ZipFile(folder / "unpacks to 1 GB.xlsx", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("xl/worksheets/sheet1.xml", "w") as part,
    ):
        part.writelines([b" " * 10**6] * 1000)
    for name, line in (("one line of 300 MB.csv", b"a"), ("300 MB.json", b"[1,\n")):
        with (folder / name).open("wb") as file:
            file.writelines([line * (10**6 // len(line))] * 300)
    for path in sorted(folder.iterdir()):
        started = time.process_time()
        try:
            Rows(path)
        except InputError:
            print(f"{path.name}: refused in {time.process_time() - started:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000, help="in the smaller file")
    parser.add_argument("--formats", nargs="+", default=["csv", "jsonl", "xlsx"])
    args = parser.parse_args()
    sizes = (args.rows, 10 * args.rows)
    print(f"| Format | {sizes[0]:,} rows | {sizes[1]:,} rows | Time | Memory |\n{'|---' * 5}|")
    for suffix in args.formats:
        with TemporaryDirectory() as folder:
            paths = [Path(folder, f"{size}.{suffix}") for size in sizes]
            for path, size in zip(paths, sizes, strict=True):
                apart(write, path, size)
            before, large, after = (apart(read, paths[n]) for n in (0, 1, 0))
        small = [(a + b) / 2 for a, b in zip(before, after, strict=True)]
        cells = [f"{seconds:.1f} s, {megabytes:.0f} MB" for seconds, megabytes in (small, large)]
        cells += [f"{large[0] / small[0]:.1f} times", f"{large[1] / small[1]:.2f} times"]
        print(f"| {suffix} | {' | '.join(cells)} |", flush=True)
    with TemporaryDirectory() as folder:
        refusals(Path(folder))


if __name__ == "__main__":
    main()
