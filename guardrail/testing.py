"""Scripted models, for testing a policy or an application without a real one."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from itertools import cycle
from typing import TypeAlias

from guardrail.detectors.checkers.prompts import Prompt
from guardrail.detectors.checkers.stand_in import reply_by_words
from guardrail.values.answer import Answer, Piece
from guardrail.values.request import Request

__all__ = ["ScriptedModel", "confident", "guessing"]

Reply: TypeAlias = str | Answer | Exception


class ScriptedModel:
    """Gives ``draft`` for every draft and ``probes`` in turn for probes; by default they agree.

    A call to the judge gets the verdicts of the checker `words`, unless ``judge`` lists replies to
    give in turn. ``aside`` answers any other call, and the judge's too if there is no other.
    By default the call for paraphrases gets nothing, so that ``reframe`` steps in.

    A reply that is an exception is raised. ``requests`` lists what was asked. A stream gives the
    draft word by word, with ``pause`` seconds between the words.
    """

    def __init__(
        self,
        draft: Reply,
        probes: Sequence[Reply] = (),
        *,
        aside: Reply = "",
        judge: Sequence[Reply] = (),
        delay: float = 0,
        name: str = "scripted",
        pause: float = 0,
    ) -> None:
        self.name = name
        self.requests: list[Request] = []
        self._delay, self._pause = delay, pause
        self._judge = cycle(judge) if judge else None
        self._spare_aside = aside
        self._replies = {
            "draft": cycle([draft]),
            "probe": cycle(probes or [draft]),
            "aside": cycle([aside]),
        }

    async def generate(self, request: Request) -> Answer:
        self.requests.append(request)
        reply = self._reply_to(request)
        await asyncio.sleep(self._delay)
        if isinstance(reply, Exception):
            raise reply
        return Answer(reply) if isinstance(reply, str) else reply

    async def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        answer = await self.generate(request)
        for word in re.findall(r"\s*\S+|\s+", answer.text):
            yield Piece(word)
            await asyncio.sleep(self._pause)
        yield answer

    def _reply_to(self, request: Request) -> Reply:
        prompt = Prompt.read(request.messages) if request.purpose == "aside" else None
        if prompt and self._judge:
            return next(self._judge)
        if prompt:
            return self._spare_aside or reply_by_words(prompt)
        if request.purpose == "aside":
            self._spare_aside = ""
        return next(self._replies[request.purpose])


def confident(answer: str) -> ScriptedModel:
    """A model that gives the same answer however it is asked."""
    return ScriptedModel(answer)


def guessing(draft: str) -> ScriptedModel:
    """A model whose every probe gives another answer than the draft."""
    others = ("Quartz", "Marigold", "Lantern", "Walnut", "Harbour", "Falcon", "Velvet", "Juniper")
    return ScriptedModel(draft, others)
