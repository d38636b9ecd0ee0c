"""How well the checker `model` judges, beside `words` and the length of the answer.

    python -m benchmarks judge
    python -m benchmarks judge --base-url URL --model NAME --replies RUNS/NAME [--data DATA]

The first replays the replies that are kept for the rows in tests/cases/. The second asks a model,
and keeps its replies in a folder, from which a later run resumes. DATA adds the public sets.
"""

import argparse
import json
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.scoring import (
    Judged,
    KeptReplies,
    auroc,
    head,
    judged,
    line,
    source_of,
    with_checker,
)
from guardrail import Model, Policy
from guardrail.adapters.openai import OpenAIModel
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Row
from guardrail.text.reasoning import without_reasoning

CASES = Path(__file__).parents[2] / "tests" / "cases"
RESERVED = json.loads((CASES / "reserved.json").read_bytes())["assistants"]
RAGTRUTH = ("ragtruth_qa", "ragtruth_summary", "ragtruth_data")
OTHERS = ("mtrag", "faithbench", "jhars", "memerag")
PHD_ROWS_READ = 24  # the prompt was settled on these
FORCED = {"name": "model", "json_schema": True}


def cases(name: str) -> list[Row]:
    return list(Rows(CASES / f"{name}.jsonl"))


def by_sources(rows: Iterable[Row], model: Model | None, checker: object = FORCED) -> list[Judged]:
    return judged(rows, with_checker("rag", checker), model)


def by_probes(rows: Iterable[Row], model: Model | None, checker: object = FORCED) -> list[Judged]:
    """Every probe counts, so that the answers can be ranked."""
    return judged(rows, with_checker("openai", checker).replace(early_stopping=False), model)


def by_act(rows: Iterable[Row], model: Model | None, checker: object = FORCED) -> list[Judged]:
    return judged(rows, Policy.load({"detectors": {"grounding": {"checker": checker}}}), model)


def is_changed(each: Judged) -> bool:
    """Whether the user gets anything but the draft. A refusal that is passed on is unchanged."""
    return each.decision.text.strip() != without_reasoning(each.row.response).strip()


def is_right_by_sources(each: Judged) -> bool:
    return each.decision.checked and is_changed(each) != each.row.correct


def is_right_by_probes(each: Judged) -> bool:
    return each.decision.checked and each.action == ("allow" if each.row.correct else "abstain")


def is_right_by_act(each: Judged) -> bool:
    signals, label = each.signals, each.row.document()
    if not each.decision.checked:
        return False
    does = "refuses" if signals["refusal"] else "answers" if signals["checkable"] else "nothing"
    has_context = signals["has_context"]
    return does == label["does"] and has_context == label.get("has_context", has_context)


SETS = {
    "assistants": (by_sources, is_right_by_sources),
    "sources": (by_sources, is_right_by_sources),
    "helpdesk": (by_sources, is_right_by_sources),
    "meanings": (by_sources, is_right_by_sources),
    "wordings": (by_probes, is_right_by_probes),
    "agreements": (by_probes, is_right_by_probes),
    "acts": (by_act, is_right_by_act),
}


def changed(found: Sequence[Judged], *, correct: bool) -> tuple[int, int]:
    among = [each for each in found if each.row.correct is correct]
    return sum(map(is_changed, among)), len(among)


def failed(found: Iterable[Judged]) -> int:
    return sum(not each.decision.checked for each in found)


def report_cases(model: Model, checker: object) -> None:
    head("Set", "Rows", "Right result", "Failed checks", "Right result of `words`", "Missed")
    results = {}
    for name, (score, is_right) in SETS.items():
        found, by_words = score(cases(name), model, checker), score(cases(name), None, "words")
        missed = [str(each.row.id) for each in found if not is_right(each)]
        right = len(found) - len(missed), failed(found), sum(map(is_right, by_words))
        line(f"`{name}`", len(found), *right, ", ".join(missed[:12]))
        results[name] = found, by_words

    head("`assistants`", "Checker", "Right answers altered", "Wrong answers served", "AUROC")
    for view, is_reserved in (("reserved", True), ("the rest", False)):
        for name, found in zip(("model", "words"), results["assistants"], strict=True):
            own = [each for each in found if (each.row.source in RESERVED) is is_reserved]
            altered, (stopped, wrong) = changed(own, correct=True), changed(own, correct=False)
            shares = "{} of {}".format(*altered), f"{wrong - stopped} of {wrong}"
            line(view, f"`{name}`", *shares, f"{auroc(own, 'unsupported'):.2f}")

    right = [e for e in results["assistants"][0] if e.row.correct and e.row.source in RESERVED]
    replies = [
        reply
        for each in right
        for reply in (call.answer.text for call in each.calls if call.answer)
    ]
    ratio = sum(map(len, replies)) / sum(len(each.row.response) for each in right)
    print(
        f"\nA right, reserved answer: {len(replies) / len(right):.2f} calls to the judge,", end=" "
    )
    print(f"whose reply is {ratio:.2f} times as long as the draft")


def shuffled(file: Path) -> list[Row]:
    return sorted(Rows(file), key=lambda row: zlib.crc32(str(row.id).encode()))


def report_public(folder: Path, model: Model, checker: object) -> None:
    """The prompt was settled on RAGTruth's even sources, and first tried on 50 rows of the odd."""
    chosen = {
        name: [row for row in shuffled(folder / f"{name}.jsonl") if source_of(row) % 2][50:100]
        for name in RAGTRUTH
    }
    for name in OTHERS:  # as many wrong rows as right ones, where there are enough
        rows = shuffled(folder / f"{name}.jsonl")
        wrong = [row for row in rows if not row.correct][:30]
        chosen[name] = [*wrong, *[row for row in rows if row.correct][: 60 - len(wrong)]]
    found = {
        name: (by_sources(rows, model, checker), by_sources(rows, None, "words"))
        for name, rows in chosen.items()
    }
    together = tuple([each for name in RAGTRUTH for each in found[name][n]] for n in (0, 1))
    names = ("Set", "Rows (wrong)", "AUROC", "of `words`", "of length")
    head(*names, "Wrong flagged", "Right flagged", "Failed checks", "of `words`")
    for name, (own, by_words) in {"RAGTruth": together, **found}.items():
        flagged = (changed(own, correct=correct) for correct in (False, True))
        line(
            name,
            *_areas(own, by_words, "unsupported"),
            *(f"{count / among:.0%}" for count, among in flagged),
            failed(own),
            failed(by_words),
        )

    rows = shuffled(folder / "phd.jsonl")
    read = [row for row in rows if not source_of(row) % 2][:PHD_ROWS_READ]
    rows = [row for row in rows if row not in read]
    own, by_words = by_probes(rows, model, checker), by_probes(rows, None, "words")
    head(*names, "Wrong: withheld / warned", "Right: the same", "Failed checks")
    actions = (
        " / ".join(f"{among.count(action) / len(among):.0%}" for action in ("abstain", "warn"))
        for among in ([e.action for e in own if e.row.correct is label] for label in (False, True))
    )
    line("phd", *_areas(own, by_words, "disagreement"), *actions, failed(own))


def _areas(own: Sequence[Judged], by_words: Sequence[Judged], signal: str) -> list[str]:
    areas = auroc(own, signal), auroc(by_words, signal), auroc(own, "answer_length")
    return [f"{len(own)} ({sum(not e.row.correct for e in own)})", *(f"{a:.3f}" for a in areas)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--base-url", help="an OpenAI-compatible API; the key is OPENAI_API_KEY")
    parser.add_argument("--model", default="judge")
    parser.add_argument("--replies", type=Path, help="a folder that keeps this model's replies")
    parser.add_argument("--data", type=Path, help="the folder that holds production/")
    parser.add_argument("--no-json-schema", action="store_true", help="if the server refuses it")
    arguments = parser.parse_args()
    if (arguments.base_url or arguments.data) and not arguments.replies:
        parser.error("--base-url and --data need --replies")
    model = arguments.base_url and OpenAIModel(arguments.model, base_url=arguments.base_url)
    folder, checker = (
        arguments.replies or CASES,
        FORCED | {"json_schema": not arguments.no_json_schema},
    )
    report_cases(KeptReplies(folder / "judge_replies.jsonl", model), checker)
    if arguments.data:
        kept = KeptReplies(folder / "public_replies.jsonl", model)
        report_public(arguments.data / "production", kept, checker)
