"""A chat API that costs next to nothing, so that a benchmark measures what stands in front of it.

    python -m benchmarks.gateway_upstream PORT [SECONDS]

It answers after SECONDS, in a sentence whose wording varies, and rewords a question when asked to.
One question in four gets answers that disagree.
"""

import asyncio
import json
import re
import sys
from itertools import count

import uvicorn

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
LONGEST = 10_000  # a longer body is not parsed, which would delay the other calls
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


def api(delay: float):
    async def app(scope, receive, send):
        body, more = b"", True
        while more:
            event = await receive()
            body, more = (body + event.get("body", b""))[:LONGEST], event.get("more_body")
        is_read = 0 < len(body) < LONGEST
        text = reply(json.loads(body)["messages"][-1]["content"] if is_read else "")
        message = {"role": "assistant", "content": text}
        completion = {
            **{"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "mock"},
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 18, "completion_tokens": 21, "total_tokens": 39},
        }
        data = json.dumps(completion).encode()
        await asyncio.sleep(delay)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data})

    return app


def run(app, port: int) -> None:
    options = {"log_level": "warning", "lifespan": "off", "timeout_keep_alive": 75}
    uvicorn.run(app, host="127.0.0.1", port=port, **options)


if __name__ == "__main__":
    run(api(float(sys.argv[2]) if len(sys.argv) > 2 else 0), int(sys.argv[1]))
