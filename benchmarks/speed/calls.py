"""What the presets spend, beside the same rules with every detector run in full.

    python -m benchmarks calls DATA

No model is called: the answers are the rows' own. Where a policy has a judge, `reply_by_words`
stands in for it, which gives its calls and their input, and says nothing of a real one's verdicts.
"""

import argparse
import asyncio
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle, takewhile
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from benchmarks.scoring import source_of, with_checker
from guardrail import Answer, Decision, Policy, Request
from guardrail.checkers.prompts import Prompt
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Row
from guardrail.evaluation.runner import score
from guardrail.pipeline.pipeline import Pipeline
from guardrail.policy import decide as waves
from guardrail.testing import reply_by_words
from guardrail.values.request import text_of

OPENAI, RAG = with_checker("openai", "words"), with_checker("rag", "words")
IN_FULL = OPENAI.replace(measure="all")
OTHER_SETS = ("recorded/gpt35_confidently_wrong", "recorded/llama13b_sampled", "production/wikibio")
ABOUT_A_THOUSAND = range(900, 1101)  # words of context
SPREADS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.8)
GREETINGS = {
    "hi": "Hello! How can I help you today?",
    "Good morning!": "Good morning! What can I do for you?",
    "hey, how are you?": "I'm doing well, thank you! How are you?",
    "Thanks, that's all!": "You're welcome! Have a great day.",
    "ok bye": "Goodbye! Come back any time.",
    "Hallo": "Hallo! Wie kann ich Ihnen helfen?",
    "Bonjour !": "Bonjour ! Comment puis-je vous aider ?",
    "Hola, buenos días": "¡Hola! ¿En qué puedo ayudarte?",
}


def table(title: str, heads: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for cells in lines:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def decisions(policy: Policy, rows: Sequence[Row]) -> list[Decision]:
    async def every() -> list[Decision]:
        judge = Pipeline(policy)
        return [(await score(judge, row)).decision for row in rows]

    return asyncio.run(every())


def is_dev(row: Row) -> bool:
    return source_of(row) % 2 == 0


def figures(rows: Sequence[Row], made: Sequence[Decision], full: Sequence[Decision]) -> list[str]:
    served = [row for row, decision in zip(rows, made, strict=True) if decision.released]
    return [
        f"{fmean(decision.probes_used for decision in made):.2f}",
        f"{fmean(decision.calls for decision in made):.2f}",
        f"{len(served) / len(rows):.1%}",
        f"{fmean(not row.correct for row in served):.1%}" if served else "",
        f"{fmean(a.action == b.action for a, b in zip(made, full, strict=True)):.1%}",
    ]


def probes(data: Path) -> None:
    heads = ("Probes", "Calls", "Coverage", "Error", "Same action")
    rows = list(Rows(data / "recorded/gpt35_paraphrased.jsonl"))
    dev = [row for row in rows if is_dev(row)]
    sets = {"held-out half": [row for row in rows if not is_dev(row)], "all": rows}
    sets |= {Path(name).name: list(Rows(data / f"{name}.jsonl")) for name in OTHER_SETS}

    def compared(name: str, rows: Sequence[Row]) -> Iterable[list[str]]:
        full = decisions(IN_FULL, rows)
        yield [f"{name}, {len(rows)}", "`measure: all`", *figures(rows, full, full)]
        yield ["", "the preset", *figures(rows, decisions(OPENAI, rows), full)]

    def swept(full: Sequence[Decision]) -> Iterable[list[object]]:
        for spread in SPREADS:
            with patch.object(waves, "SPREAD", spread):
                yield [spread, *figures(dev, decisions(OPENAI, dev), full)]

    table("The spread, on the development half", ("s", *heads), swept(decisions(IN_FULL, dev)))
    lines = (line for item in sets.items() for line in compared(*item))
    table("Probes under openai", ("Rows", "Policy", *heads), lines)


class Replaying:
    """Answers as a row did, and keeps each prompt as the text that a provider would read."""

    name = "replaying"

    def __init__(self, row: Row) -> None:
        self.prompts: list[str] = []
        self.judging = 0
        wordings = "\n".join(variant.prompt for variant in row.variants)
        answers = [text for variant in row.variants for text in variant.responses]
        self._replies = {
            "draft": cycle([row.response]),
            "probe": cycle(answers or [row.response]),
            "aside": cycle([wordings]),
        }

    async def generate(self, request: Request) -> Answer:
        text = "\n".join(f"{m['role']}: {text_of(m)}" for m in request.messages)
        schema = request.params.get("response_format")
        self.prompts.append(text + (json.dumps(schema) if schema else ""))
        await asyncio.sleep(0.01)  # so that a call which is sent beside the draft does go out
        if prompt := Prompt.read(request.messages):
            self.judging += 1
            if isinstance(reply := reply_by_words(prompt), Exception):
                raise reply
            return Answer(reply)
        return Answer(next(self._replies[request.purpose]) or "")


def alike_at_first(a: str, b: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, a, b)))


def live(policy: Policy, row: Row) -> Counter[str]:
    """The calls and characters of input that a row takes on the path of live traffic."""
    model, request = Replaying(row), row.request(policy.limits)
    decision = asyncio.run(Pipeline(policy, model).run(request)).decision
    unguarded = Replaying(row)
    asyncio.run(unguarded.generate(request))
    [bare] = unguarded.prompts
    shared = sum(alike_at_first(bare, prompt) for prompt in model.prompts) - len(bare)
    sent = sum(map(len, model.prompts))
    counts = Counter(calls=decision.calls, judging=model.judging, failed=int(not decision.checked))
    return counts + Counter(sent=sent, bare=len(bare), shared=shared)


def traffic(data: Path) -> None:
    policies = {
        "`openai`": Policy.load("openai"),
        "`rag`": Policy.load("rag"),
        "`openai`, `words`, `measure: all`": IN_FULL,
        "`openai`, `words`": OPENAI,
        "`rag`, `words`": RAG,
    }
    greetings = [Row(id=0, question=said, response=reply) for said, reply in GREETINGS.items()]
    helpdesk = list(Rows(data / "cases/helpdesk.jsonl"))

    def line(name: str, policy: Policy) -> list[object]:
        total = sum((live(policy, row) for row in helpdesk), Counter[str]())
        checks = total["sent"] - total["bare"]
        return [
            name,
            max(live(policy, row)["calls"] for row in greetings),
            f"{total['calls'] / len(helpdesk):.2f}",
            f"{total['judging'] / len(helpdesk):.2f}",
            f"{total['sent'] / total['bare']:.2f}",
            f"{total['shared'] / checks:.0%}" if checks else "",
            total["failed"],
        ]

    heads = ("Policy", "Most calls for a greeting", "Calls", "To the judge", "Input", "Prefix")
    lines = (line(*item) for item in policies.items())
    table("Greetings and the help desk", (*heads, "Failed checks"), lines)


def with_context(data: Path) -> None:
    """What the judge of `rag` costs on right answers, by the length of their context."""
    names = ("ragtruth_qa", "ragtruth_summary", "ragtruth_data")
    policy = Policy.load("rag")
    rows = [row for n in names for row in Rows(data / f"production/{n}.jsonl") if row.correct]
    sizes = [len(" ".join(row.request(policy.limits).passages).split()) for row in rows]

    def line(words: range) -> list[object]:
        costs = [live(policy, row) for row, n in zip(rows, sizes, strict=True) if n in words]
        total, ratios = sum(costs, Counter[str]()), [c["sent"] / c["bare"] for c in costs]
        return [
            f"{words[0]:,} to {words[-1]:,}",
            len(costs),
            f"{total['calls'] / len(costs):.2f}",
            f"{total['bare'] / len(costs):,.0f}",
            f"{total['sent'] / total['bare']:.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            total["failed"],
        ]

    heads = ("Words of context", "Answers", "Calls", "Bare call", "Input", "Range", "Failed checks")
    table("Right answers under rag", heads, map(line, (range(200, 301), ABOUT_A_THOUSAND)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of public sets")
    data = parser.parse_args().data
    traffic(data)
    with_context(data)
    probes(data)
