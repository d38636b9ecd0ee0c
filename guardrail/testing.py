"""Scripted models, for testing a policy or an application without a real one."""

import asyncio
from collections.abc import Sequence
from itertools import cycle
from typing import TypeAlias

from guardrail.values.answer import Answer
from guardrail.values.request import Request

__all__ = ["ScriptedModel", "confident", "guessing"]

Reply: TypeAlias = str | Answer | Exception


class ScriptedModel:
    """Gives ``draft`` for every draft and ``probes`` in turn for probes; by default they agree.

    A reply that is an exception is raised. ``aside`` answers other calls: by default the call for
    paraphrases gets nothing, so that ``reframe`` steps in. ``requests`` lists what was asked.
    """

    def __init__(
        self,
        draft: Reply,
        probes: Sequence[Reply] = (),
        *,
        aside: Reply = "",
        delay: float = 0,
        name: str = "scripted",
    ) -> None:
        self.name = name
        self.requests: list[Request] = []
        self._delay = delay
        self._replies = {
            "draft": cycle([draft]),
            "probe": cycle(probes or [draft]),
            "aside": cycle([aside]),
        }

    async def generate(self, request: Request) -> Answer:
        self.requests.append(request)
        reply = next(self._replies[request.purpose])
        await asyncio.sleep(self._delay)
        if isinstance(reply, Exception):
            raise reply
        return Answer(reply) if isinstance(reply, str) else reply


def confident(answer: str) -> ScriptedModel:
    """A model that gives the same answer however it is asked."""
    return ScriptedModel(answer)


def guessing(draft: str) -> ScriptedModel:
    """A model whose every probe gives another answer than the draft."""
    others = ("Quartz", "Marigold", "Lantern", "Walnut", "Harbour", "Falcon", "Velvet", "Juniper")
    return ScriptedModel(draft, others)
