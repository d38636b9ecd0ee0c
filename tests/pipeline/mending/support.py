"""A judge whose verdicts a test gives by the text of each part."""

import json

from guardrail import Guard, Policy
from guardrail.checkers.prompts import MENDED
from tests.pipeline.judges import Judged

QUESTION = "How long do refunds take?"
CONTEXT = ["Refunds take 14 days. They go to the card that was used.", "Shipping costs $5."]
WRONG, RIGHT, CARD = "Refunds take 30 days.", "Refunds take 14 days.", "Your card is credited."
REASON = "Quokka"


def judge(first, second=None):
    """Each argument maps words in a part to its row after the number. `second` may be an error."""

    def reply(prompt):
        rows = (second or {}) if prompt.instructions == MENDED else first
        if isinstance(rows, Exception):
            return rows
        parts = [
            [number, *next((row for words, row in rows.items() if words in text), ["main", 0, 1])]
            for number, text in prompt.parts.items()
        ]
        flags = rows.get("FLAGS", {})
        return json.dumps({"id": prompt.id, "parts": [*parts, [0, "side", 99]], **flags})

    return reply


def doubt(replacement=None, kind="main"):
    return [kind, 95, 1, REASON, *([] if replacement is None else [replacement])]


def rag(draft, first, second=None, **keys):
    model = Judged(draft, judge=judge(first, second), pause=0.001)
    return Guard(Policy.load("rag").replace(**keys), model=model)


def ask(draft, first, second=None, question=QUESTION, params=None, **keys):
    return rag(draft, first, second, **keys).ask(question, context=CONTEXT, params=params)
