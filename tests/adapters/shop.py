"""A shop's assistant that misquotes a price and refunds the wrong amount, and a judge of it."""

import json

from tests.upstream import Events, chunk, chunks, completion, prompt_of

PAGE = "Delivery takes 3 days and costs 5 euros. Order A-17 came to 84.90 euros."
QUESTION = "How long does delivery take, and what does it cost?"
ASKED = [{"role": "system", "content": PAGE}, {"role": "user", "content": QUESTION}]
RIGHT = "Delivery takes 3 days. It costs 5 euros."
WRONG = "Delivery takes 3 days. It costs 849 euros."
INVENTED = "Zebedee delivers for free."
REASON = "Obsidian: the sources give another amount."
REFUND = {
    "type": "function",
    "function": {
        "name": "refund",
        "parameters": {"type": "object", "properties": {"amount": {"type": "number"}}},
    },
}


def judge(body):
    return verdicts(prompt_of(body))


def verdicts(prompt):
    """Mends 849, and doubts Zebedee with no replacement."""
    line = next(n for each in prompt.sources for n, text in each.lines.items() if "euros" in text)

    def row(part, text):
        if "849" in text:
            return [part, "main", 95, REASON, text.replace("849", "5")]
        return [part, "main", 95, REASON] if "Zebedee" in text else [part, "main", 0, line]

    rows = [row(*each) for each in prompt.parts.items()]
    return json.dumps({"id": prompt.id, "facts": True, "parts": [*rows, [0, "side", 99]]})


def refunds(*amounts, body=None, **fields):
    """A reply with one call for each amount, streamed if the request's `body` asks for that."""
    functions = [{"name": "refund", "arguments": json.dumps({"amount": a})} for a in amounts]
    calls = [
        {"id": f"call_{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    if not (body and body.get("stream")):
        return completion(None, "tool_calls", tool_calls=calls, **fields)
    numbered = [chunk(tool_calls=[call | {"index": n}]) for n, call in enumerate(calls)]
    return Events(chunks(chunk(**fields), *numbered, finish_reason="tool_calls").events)


def clerk(first=(849,), second=(84.9,), **fields):
    """Asks for the `first` refunds, for the `second` if they are sent back, and then reports."""

    def reply(body):
        last = body["messages"][-1]
        if last["role"] != "tool":
            return refunds(*first, body=body, **fields)
        is_done = "refunded" in str(last["content"])
        return "I refunded 84.90 euros." if is_done else refunds(*second, body=body, **fields)

    return reply


def leaks(*things):
    """What the guard replaced, withheld or was told by the judge. Ids and times may hold 849."""
    text = repr(things)
    marks = ("849 euros", ": 849", "Zebedee", "Obsidian")
    return [mark for mark in marks if mark in text.replace(": 849.", "")]
