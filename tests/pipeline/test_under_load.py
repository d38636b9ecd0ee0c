"""Requests in flight together do no more work than they would one after another."""

import asyncio
import gc
import threading
import time
import tracemalloc
from collections import Counter

import pytest

from guardrail import Guard
from guardrail.audit import writer
from guardrail.checkers import index, words
from guardrail.testing import ScriptedModel
from guardrail.text import reading
from tests.pipeline.streaming import FACTS, PRICE, QUESTION, grounded
from tests.policies import policy

AT_ONCE = 40
BY_WORDS = {"grounding": {"checker": "words"}}


def counted(monkeypatch, module, name):
    calls, real = Counter(), getattr(module, name)

    def counting(first, *rest):
        calls[tuple(first) if isinstance(first, list) else first] += 1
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
    indexed = counted(monkeypatch, index, "Index")
    model = ScriptedModel(" ".join(FACTS), pause=0.01)
    guard = Guard(grounded(stream="sentences", detectors=BY_WORDS), model=model)

    async def streamed(number):
        context = [*FACTS, f"This is handbook {number}."]
        return [item async for item in guard.astream(QUESTION, context=context)]

    await asyncio.gather(*map(streamed, range(AT_ONCE)))
    assert len(indexed) == AT_ONCE
    assert set(indexed.values()) == {1}


async def test_long_checks_by_words_take_turns_so_that_the_first_are_done_in_time(monkeypatch):
    steps, index_of = [], words.index_of

    def indexing(request):
        steps.append("begun")
        time.sleep(0.01)  # any other thread that may run does so now
        found = index_of(request)
        steps.append("done")
        return found

    monkeypatch.setattr(words, "index_of", indexing)
    guard = Guard(grounded(detectors=BY_WORDS))
    contexts = [[PRICE, f"Handbook {number} {'.' * 31_000}"] for number in range(16)]
    checks = (guard.acheck(QUESTION, PRICE, context=context) for context in contexts)
    assert {decision.action for decision in await asyncio.gather(*checks)} == {"allow"}
    assert steps == ["begun", "done"] * 16


@pytest.mark.parametrize(
    "keys", [{}, {"stream": "sentences"}, {"mode": "monitor"}, {"detectors": BY_WORDS}], ids=str
)
def test_nothing_of_a_large_context_stays_in_memory(keys, monkeypatch):
    monkeypatch.setattr(writer, "_IDLE_SECONDS", 0.01)
    model = ScriptedModel(" ".join(FACTS), pause=0.001)
    guard = Guard(grounded(**keys), model=model)
    guard.ask(QUESTION, context=FACTS)  # which loads all that is loaded once
    guard.flush()
    length = 60_000

    def large_blocks_left():
        filler = f"Handbook {'.' * length}"
        with guard.stream(QUESTION, context=[*FACTS, filler]) as stream:
            assert "".join(stream) == " ".join(FACTS)
        guard.flush()
        del filler, stream
        model.requests.clear()
        for thread in threading.enumerate():
            if thread.name == "guardrail-audit":  # it has its last batch until it ends, when idle
                thread.join(10)
        gc.collect()
        return [trace.size for trace in tracemalloc.take_snapshot().traces if trace.size >= length]

    tracemalloc.start()
    try:
        assert large_blocks_left() == []
    finally:
        tracemalloc.stop()
