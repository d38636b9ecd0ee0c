"""A shop's bot under the preset rag, with a judge that mends one sentence and doubts one amount."""

import json
from functools import partial
from itertools import count

from guardrail import Guard, Policy
from tests import claude
from tests.server.running import SECRET
from tests.upstream import completion, prompt_of

ASKED = "What are the terms for returning a kettle?"
KEPT = "A kettle can be returned within 30 days of delivery."
MADE_UP, MENDED = "Postage costs 12 euros.", "Return postage costs 4 euros."
PASSAGE = f"{KEPT} {MENDED}"
ORDER = "Please refund my order, which cost 84.90 euros."
REASON = "Quartz is the reason."


def rag(upstream, **changes):
    return Guard(Policy.load("rag").replace(name="bot", model=upstream.model, **changes))


def judging(prompt, replacement=MENDED, kind="main"):
    """Each part passes, by the line of the sources that holds it, unless it is known as wrong."""
    lines = {n: line for source in prompt.sources for n, line in source.lines.items()}

    def row(number, part):
        if part == MADE_UP:
            return [number, kind, 95, max(lines), REASON, replacement]
        if SECRET in part or "849" in part:
            return [number, "main", 95, max(lines), REASON]
        return [number, "main", 0, next((n for n in lines if part in lines[n]), max(lines))]

    rows = [*(row(*each) for each in prompt.parts.items()), [0, "side", 99]]
    return json.dumps({"id": prompt.id, "facts": True, "parts": rows})


def script(upstream, *drafts, kind="main"):
    """Have either kind of upstream give these drafts, and then the last one again.

    A list stands for a call to `refund` with each of its amounts. `kind` is what the judge takes
    the made-up sentence for.
    """
    turns, ids, judge = count(), count(), partial(judging, kind=kind)

    def reply(body):
        draft = drafts[min(next(turns), len(drafts) - 1)]
        if isinstance(draft, str):
            return draft
        uses = [claude.tool_use("refund", f"call_{next(ids)}", amount=each) for each in draft]
        if isinstance(upstream, claude.Claude):
            return uses
        functions = [{"name": "refund", "arguments": json.dumps(use["input"])} for use in uses]
        calls = [
            {"id": use["id"], "type": "function", "function": function}
            for use, function in zip(uses, functions, strict=True)
        ]
        return completion(None, "tool_calls", tool_calls=calls)

    if isinstance(upstream, claude.Claude):
        upstream.says, upstream.judges = reply, judge
    else:
        upstream.reply, upstream.judge = reply, lambda body: judge(prompt_of(body))
