"""Does writing a decision take time in proportion to its text, whatever the text is?

    python -m benchmarks.audit_write [--characters 20000]

Each kind of text is the message and the draft of a decision, at one size and at ten times that.
Every 50 characters of the draft are a part, with a quote. It is committed to SQLite through a
redactor, and the least CPU time of five is shown.
"""

import argparse
import asyncio
import io
import re
import tempfile
import time
from dataclasses import replace
from itertools import count
from uuid import uuid4

from guardrail import Answer, Policy, Request
from guardrail.audit import AuditLog
from guardrail.judging.judge import Judge
from guardrail.testing import confident
from guardrail.values.scores import PartScore, Quote

KEY = "Bearer abcdefghij0123456789abcdefghij "
KINDS = {
    "prose": lambda n: f"Order {n} left the depot on day {n % 28}. ",
    "prose with one key": lambda n: KEY if n == 3 else f"Order {n} left the depot today. ",
    "a key in every sentence": lambda n: f"Send {KEY}with order {n}. ",
    "an address in every sentence": lambda n: f"Write to u{n}@example.org today. ",
    "starts of keys": lambda n: "sk-Bearer sk-",
    "one word": lambda n: "a",
    "spaces": lambda n: " ",
    "all words different": lambda n: f"w{n} ",
    "Chinese": lambda n: chr(0x4E00 + n * n % 20011),
    "combining marks": lambda n: "\u0301\u0316",
    "almost an image": lambda n: "data:image/png;base64," if n == 0 else "QUJD!",
}


def redact(text):
    return re.sub(r"\b\w{1,64}@example\.org", "[email]", text)


def written(kind, characters):
    text, pieces = io.StringIO(), map(kind, count())
    while text.tell() < characters:
        text.write(next(pieces))
    return text.getvalue()


def with_text(record, text):
    pieces = {start: text[start : start + 50] for start in range(0, len(text), 50)}
    parts = tuple(
        PartScore("part", piece, 0.1, at, at + 50, quotes=(Quote("confirmed", piece, "passage"),))
        for at, piece in pieces.items()
    )
    decision = record.decision.model_copy(update={"id": uuid4().hex, "text": text})
    request = Request(({"role": "user", "content": text},), reword=text[-50:])
    return replace(record, decision=decision, request=request, draft=Answer(text), parts=parts)


async def milliseconds(log, record):
    started = time.process_time()
    await log.commit(record)
    return 1000 * (time.process_time() - started)


async def run(characters, folder):
    audit = {"redactor": f"{__name__}:redact"}
    policy = Policy.load({"detectors": {"grounding": {"checker": "words"}}, "audit": audit})
    record = await Judge.of(policy, confident("Paris.")).judge(Request.of("Which city?"))
    print(f"| Text | {characters:,} characters | {10 * characters:,} | Ratio |\n|---|---|---|---|")
    for name, kind in KINDS.items():
        log = AuditLog.for_policy(policy, f"sqlite:///{folder}/{uuid4().hex}.db")
        await log.commit(record)
        texts = [written(kind, size) for size in (characters, 10 * characters)]
        runs = [[await milliseconds(log, with_text(record, t)) for t in texts] for _ in range(5)]
        small, large = map(min, zip(*runs, strict=True))
        print(f"| {name} | {small:.1f} | {large:.1f} | {large / small:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--characters", type=int, default=20_000)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(parser.parse_args().characters, folder))


if __name__ == "__main__":
    main()
