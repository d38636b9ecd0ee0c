"""A chat API that costs next to nothing, so that a benchmark measures what stands in front of it.

    python -m benchmarks.gateway.upstream PORT SECONDS PAUSE

It answers after SECONDS, in a sentence whose wording varies, and rewords a question when asked to.
One question in four gets answers that disagree. Each word takes PAUSE seconds to write.
As a judge of sources, it passes every part but MADE_UP.
"""

import asyncio
import json
import re
import sys
from itertools import count

import uvicorn

from guardrail.checkers.prompts import BY_SOURCES

ANSWERS = (
    "Bridge {n} over the river was designed by {who}, and it opened to traffic in 1894.",
    "It was designed by {who}. The bridge opened in 1894, after eight years of work.",
    "The designer of bridge {n} was {who}, whose crossing has been in use since 1894.",
)
PEOPLE = ("Horace Jones", "Ada Finch", "Tom Weir", "Lena Brook", "Omar Said", "Ida Marsh")
REWORDINGS = (
    "Who was the designer of bridge {n} over the river?",
    "By whom was river bridge {n} designed?",
    "Which person designed bridge {n} across the river?",
    "Who drew up the design for bridge {n} on the river?",
    "Whose design is bridge {n} over the river?",
)
LONGEST = 100_000  # a longer body is not parsed, which would delay the other calls
RECITE = "Recite this: "
"""The rest of that line of the first message is the answer."""
MADE_UP = "A toll of 12 euros has been charged since last spring."
HEAD = {"id": "chatcmpl-1", "created": 1, "model": "mock"}
USAGE = {"prompt_tokens": 18, "completion_tokens": 21, "total_tokens": 39}
calls = count()


def question(number: int) -> str:
    """No two are alike, so that no cache can flatter the guard."""
    return f"Who designed bridge {number} over the river?"


def reply(prompt: str) -> str:
    number, call = int(re.findall(r"\d+", f"1 {prompt}")[-1]), next(calls)
    if prompt.startswith("Reword"):
        return "\n".join(REWORDINGS).format(n=number)
    who = PEOPLE[call % len(PEOPLE) if number % 4 == 0 else 0]
    return ANSWERS[call % len(ANSWERS)].format(n=number, who=who)


def verdicts(messages: list[dict]) -> str:
    """It reads only the prompt's id and its parts."""
    rows = [
        [int(number), "side", 90, "The sources name no toll.", ""]
        if part == MADE_UP
        else [int(number), "main", 5, int(number) + 1]
        for number, part in re.findall(r"^([1-9]\d*) (.*)", messages[-1]["content"], re.MULTILINE)
    ]
    id = int(messages[1]["content"].split(maxsplit=2)[1])
    return json.dumps({"id": id, "facts": True, "parts": [*rows, [0, "side", 99]]})


def answer(messages: list[dict]) -> str:
    if messages[0]["content"] == BY_SOURCES:
        return verdicts(messages)
    _, is_told, text = messages[0]["content"].partition(RECITE)
    return text.partition("\n")[0] if is_told else reply(messages[-1]["content"])


def api(delay: float, pause: float):
    async def app(scope, receive, send):
        raw, more = b"", True
        while more:
            event = await receive()
            raw, more = (raw + event.get("body", b""))[:LONGEST], event.get("more_body")
        body = json.loads(raw) if 0 < len(raw) < LONGEST else {"messages": [{"content": ""}]}
        words = re.findall(r"\s*\S+", answer(body["messages"]))
        await asyncio.sleep(delay)
        await (streamed if body.get("stream") else whole)(words, pause, send)

    return app


async def whole(words: list[str], pause: float, send) -> None:
    message = {"role": "assistant", "content": "".join(words)}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    data = json.dumps({**HEAD, "object": "chat.completion", "choices": [choice], "usage": USAGE})
    await asyncio.sleep(pause * len(words))
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": data.encode()})


async def streamed(words: list[str], pause: float, send) -> None:
    def event(delta: dict, finish_reason: str | None = None, **fields: object) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        chunk = {**HEAD, "object": "chat.completion.chunk", "choices": [choice], **fields}
        return f"data: {json.dumps(chunk)}\n\n".encode()

    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for word in words:
        await send(
            {"type": "http.response.body", "body": event({"content": word}), "more_body": True}
        )
        await asyncio.sleep(pause)
    ending = event({}, "stop", usage=USAGE) + b"data: [DONE]\n\n"
    await send({"type": "http.response.body", "body": ending})


def run(app, port: int) -> None:
    options = {"log_level": "warning", "lifespan": "off", "timeout_keep_alive": 75}
    uvicorn.run(app, host="127.0.0.1", port=port, **options)


if __name__ == "__main__":
    run(api(float(sys.argv[2]), float(sys.argv[3])), int(sys.argv[1]))
