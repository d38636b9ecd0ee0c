"""What the `openai` preset does with long answers, under the checker `words`.

    python -m benchmarks long-answers DATA

No model is called: the rows hold their probes.
"""

import argparse
from pathlib import Path

from benchmarks.scoring import (
    Judged,
    auroc,
    by_part,
    head,
    held_out,
    judged,
    line,
    share,
    with_checker,
)
from guardrail.evaluation.datasets.reader import Rows

SETS = ("maths", "modern_rag", "phd", "code", "extraction")


def outcomes(found: list[Judged]) -> list[str]:
    """Withheld, and withheld or warned on: of the right answers, and then of the wrong ones."""
    return [
        " / ".join(f"{share(found, each, correct=correct):.1%}" for each in outcome)
        for correct in (True, False)
        for outcome in [("is_withheld", "is_altered")]
    ]


def report(data: Path) -> None:
    preset = with_checker("openai", "words")
    # The preset stops as soon as it can. To rank answers, each needs its score from every probe.
    scoring = preset.replace(measure="all", early_stopping=False)
    head("Set", "Rows", "Right: withheld / or warned", "Wrong: the same", "AUROC", "of length")
    for name in SETS:
        file = data / "production" / f"{name}.jsonl"
        decided, scored = (judged(Rows(file), policy) for policy in (preset, scoring))
        views = {"all": (decided, scored), "held out": (held_out(decided), held_out(scored))}
        for view, (acted, ranked) in views.items():
            areas = (f"{auroc(ranked, each):.3f}" for each in ("disagreement", "answer_length"))
            line(f"`{name}`", f"{view} ({len(acted)})", *outcomes(acted), *areas)

    found = judged(Rows(data / "production" / "wikibio.jsonl"), scoring)
    head("`wikibio`, AUROC by sentence", "`worst_part`", "`disagreement`")
    for view, rows in {"all": found, "held out": held_out(found)}.items():
        line(view, *(f"{by_part(rows, each):.3f}" for each in ("worst_part", "disagreement")))

    found = judged(Rows(data / "cases" / "wordings.jsonl"), preset)
    expected = sum(not each.is_altered if each.row.correct else each.is_withheld for each in found)
    print(f"\nwordings: {expected} of {len(found)} get the expected action")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds production/ and cases/")
    report(parser.parse_args().data)
