"""A help desk's passages, policies for them, and a model whose stream a test directs."""

import asyncio
import threading

from guardrail import Answer
from guardrail.testing import ScriptedModel
from guardrail.values.answer import Piece

QUESTION = "What does the Pro plan offer?"
FACTS = [
    "The Pro plan costs $12.50 per month.",
    "The Pro plan keeps 30 days of history.",
    "Support answers within two days.",
    "Exports are in CSV format.",
]
PRICE, HISTORY, SUPPORT, EXPORTS = FACTS
CONTEXT = [" ".join(FACTS)]
INVENTED = "Zanzibar customers get a 14-day free trial."
TRIMMED = "Part of this answer was left out, because it could not be confirmed."
ABSTAINED = "I am not sure enough to answer that."


def grounded(action="trim", **keys):
    rules = [
        {"name": "unsupported", "when": {"unsupported": {"above": 0.5}}, "action": action},
        {"when": {"refusal": {"above": 0.5}}, "action": "abstain", "pass_on": True},
    ]
    return {"name": "desk", "detectors": {"grounding": {}}, "rules": rules, **keys}


class Directed:
    """Streams its steps: a text or piece is sent, an error raised, and a function awaited.

    ``calls`` counts its drafts. A call to the judge goes to ``judge``, which by default answers as
    `words` would.
    """

    name = "directed"

    def __init__(self, *steps, judge=None, **answer):
        self.steps, self._answer = steps, answer
        self.judge = judge or ScriptedModel("")
        self.calls = 0
        self.cut_short = threading.Event()

    async def generate(self, request):
        if request.purpose == "aside":
            return await self.judge.generate(request)
        return [item async for item in self.stream(request)][-1]

    async def stream(self, request):
        self.calls += 1
        text = ""
        try:
            for step in self.steps:
                if isinstance(step, Exception):
                    raise step
                if callable(step):
                    await step()
                    continue
                piece = step if isinstance(step, Piece) else Piece(step)
                text += piece.text
                yield piece
        except (GeneratorExit, asyncio.CancelledError):
            self.cut_short.set()
            raise
        yield Answer(text, **self._answer)


async def forever():
    await asyncio.Event().wait()


class Gate:
    """A step that waits until the test opens it."""

    def __init__(self):
        self._open = threading.Event()
        self.open = self._open.set

    async def __call__(self):
        while not self._open.is_set():  # noqa: ASYNC110  It is opened from another thread.
            await asyncio.sleep(0.002)
