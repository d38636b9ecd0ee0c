"""Requests in flight together do no more work than they would one after another."""

import asyncio
from collections import Counter

from guardrail import Guard
from guardrail.testing import ScriptedModel
from guardrail.text import reading
from guardrail.text.grounds import sources
from tests.judging.streaming import FACTS, QUESTION, grounded
from tests.policies import policy

AT_ONCE = 40


def counted(monkeypatch, module, name):
    calls, real = Counter(), getattr(module, name)

    def counting(first, *rest):
        calls[first] += 1
        return real(first, *rest)

    monkeypatch.setattr(module, name, counting)
    return calls


async def test_each_answer_is_read_once(monkeypatch):
    read, guard = counted(monkeypatch, reading, "split"), Guard(policy({"probes": 3}))
    drafts = [f"Bridge {n} was built by Ada Finch." for n in range(AT_ONCE)]
    models = [ScriptedModel(draft, [f"Yes. {draft}"], delay=0.01) for draft in drafts]
    await asyncio.gather(*(guard.using(model).aask("Who built it?") for model in models))
    assert {read[text] for draft in drafts for text in (draft, f"Yes. {draft}")} == {1}


async def test_a_context_is_not_indexed_again_for_each_sentence(monkeypatch):
    indexed = counted(monkeypatch, sources, "Sources")
    guard = Guard(grounded(stream="sentences"), model=ScriptedModel(" ".join(FACTS), pause=0.01))

    async def streamed(number):
        context = [*FACTS, f"This is handbook {number}."]
        return [item async for item in guard.astream(QUESTION, context=context)]

    await asyncio.gather(*map(streamed, range(AT_ONCE)))
    assert len(indexed) == AT_ONCE
    assert max(indexed.values()) <= 2  # the first check may overtake the head start
