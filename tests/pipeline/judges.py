"""A model whose judge a test writes as a function of the prompt, and replies for such a judge."""

import asyncio
import inspect
import json

from guardrail import Answer
from guardrail.checkers.prompts import BY_PROBES, Prompt
from guardrail.testing import ScriptedModel, reply_by_words
from guardrail.values.answer import Usage

JUDGING_USAGE = Usage(100, 10)


class Judged(ScriptedModel):
    """``judge`` may be async. ``prompts`` lists what it was asked."""

    def __init__(self, draft="", probes=(), *, judge=reply_by_words, **keys):
        super().__init__(draft, probes, **keys)
        self.prompts, self._reply = [], judge

    async def generate(self, request):
        if (prompt := Prompt.read(request.messages)) is None:
            return await super().generate(request)
        self.requests.append(request)
        self.prompts.append(prompt)
        reply = self._reply(prompt)
        reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        return Answer(reply, usage=JUDGING_USAGE)


def verdicts(prompt, grade=0, *, claims=True, facts=True):
    """The same grade for every part."""
    if prompt.instructions != BY_PROBES:
        cited = [1] * (facts and claims and not grade)
        rows = [[part, "main" if claims else "none", grade, *cited] for part in prompt.parts]
        return json.dumps({"id": prompt.id, "facts": facts, "parts": [*rows, [0, "side", 99]]})
    others = [{"parts": [*([part, grade] for part in prompt.parts), [0, 30]]}] * len(prompt.others)
    none = [] if claims else list(prompt.parts)
    return json.dumps({"id": prompt.id, "none": none, "others": others})


def declining(prompt):
    """The verdicts of `words`, from a judge that reads the draft as a refusal."""
    return json.dumps(json.loads(reply_by_words(prompt)) | {"declines": True})


def asked(judge, calls):
    """A step that waits until the judge has got this many calls."""

    async def wait():
        while len(judge.prompts) < calls:  # noqa: ASYNC110
            await asyncio.sleep(0.002)

    return wait
