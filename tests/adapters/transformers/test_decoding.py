"""Sampling, thinking, log probabilities, streams, and the end of an answer."""

import asyncio
import copy
import re
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
import torch

from guardrail import Guard, InputError, ModelError
from guardrail.adapters.transformers import TransformersModel
from guardrail.adapters.transformers.passes import Sampling, settled
from guardrail.detectors.euq import EUQ
from guardrail.uncertainty import belief
from tests.adapters.transformers.support import assert_same_trace, passes_through, request

TEMPLATE = "{{ messages[-1].content }}\n{{ OPENING if enable_thinking is not false else 'Now:' }}"


@pytest.fixture
def model(tiny_text):
    return tiny_text()


@pytest.fixture
def adapter(model, tokenizer):
    return TransformersModel(model, tokenizer)


def make_it_write(model, ids):
    """Every answer of this model is these tokens."""
    step = [0]

    def choose(_, inputs, logits):
        logits[:, -1, ids[step[0] % len(ids)]] += 100
        step[0] += 1

    model.lm_head.register_forward_hook(choose)


async def texts(adapter, **params):
    asked = (request(seed=seed, **params) for seed in range(3))
    return {answer.text for answer in await asyncio.gather(*map(adapter.generate, asked))}


async def test_checkpoints_narrow_sampling_holds_for_the_draft_and_not_for_probes(model, adapter):
    model.generation_config.update(do_sample=True, temperature=1.0, top_p=0.001, top_k=1)
    assert await texts(adapter) == await texts(adapter, temperature=0)
    assert len(await texts(adapter, temperature=1)) == 3


async def test_top_k_is_honoured(adapter):
    assert await texts(adapter, temperature=5, top_k=1) == await texts(adapter)
    draft = await adapter.generate(request(temperature=5, top_k=2, logprobs=True, top_logprobs=2))
    for (_, own), top in zip(draft.token_logprobs, draft.top_logprobs, strict=True):
        assert own >= min(top.values())
    assert not draft.notes


async def test_log_probabilities_are_those_of_the_model(adapter):
    asked = request(logprobs=True, top_logprobs=3)
    draft, aside = [await adapter.generate(replace(asked, purpose=p)) for p in ("draft", "aside")]
    tokens, logprobs = zip(*aside.token_logprobs, strict=True)
    assert (tokens, aside.trace) == (draft.trace.tokens, None)
    np.testing.assert_allclose(np.exp(logprobs), draft.trace.probability, atol=1e-5)
    assert [max(top.values()) for top in aside.top_logprobs] == list(logprobs)
    assert not (await adapter.generate(request())).token_logprobs


async def test_tokens_that_decode_to_one_text_add_up(model, adapter, tokenizer):
    def tie(_, inputs, logits):  # halves of characters, which all decode to U+FFFD
        logits[:, -1, tokenizer.convert_tokens_to_ids(["Ã", "Ä"])] = 100

    model.lm_head.register_forward_hook(tie)
    draft = await adapter.generate(request(max_tokens=1, logprobs=True, top_logprobs=2))
    assert draft.top_logprobs == ({"\ufffd": pytest.approx(0, abs=1e-4)},)


def test_sampling_uses_only_operations_that_apple_silicon_has(model):
    """torch ships its table of kernels, so this needs no Mac."""
    table = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    lacking = {
        entry.partition("(")[0].partition(".")[0]
        for entry in table.split("- func: ")
        if re.search(r"^ +CPU, CUDA:", entry, re.MULTILINE) and "MPS" not in entry
    }
    sampling = Sampling.of({"temperature": 1, "top_p": 0.9, "top_k": 5}, model.generation_config, 0)
    with torch.profiler.profile() as profile:
        sampling.choose(torch.arange(9.0))
    used = {event.name.removeprefix("aten::") for event in profile.events() if not event.cpu_parent}
    assert "take" in lacking and "sort" in used
    assert not used & lacking


@pytest.fixture
def thinker(tokenizer):
    def build(opening, *special):
        own = copy.deepcopy(tokenizer)
        own.add_tokens(list(special), special_tokens=True)
        own.chat_template = TEMPLATE.replace("OPENING", repr(opening))
        return own

    return build


@pytest.mark.parametrize(
    ("opening", "tags", "written", "released"),
    [
        ("", (), "<think>secret</think>Paris", "Paris"),
        ("", ("[THINK]", "[/THINK]"), "[THINK]secret[/THINK]Paris", "Paris"),
        ("", ("<|channel>", "<channel|>"), "<|channel>thought secret<channel|>Paris", "Paris"),
        ("<think>\n", (), "secret</think>Paris", "Paris"),
        ("<think>\n", (), "secret, and cut off", None),
    ],
)
def test_thinking_is_neither_pooled_nor_released(
    opening, tags, written, released, thinker, tiny_text
):
    tokenizer = thinker(opening, *tags)
    model, ids = tiny_text(vocab_size=len(tokenizer)), tokenizer.encode(written)
    make_it_write(model, ids)
    rules = [{"when": {"surprise": {"above": 0.5}}, "action": "abstain"}]
    policy = {"detectors": {"euq": {}}, "rules": rules}
    guard = Guard(policy, model=TransformersModel(model, tokenizer))
    decision = guard.ask("Where?", params={"max_tokens": len(ids)})
    assert "secret" not in repr(decision) and decision.released == bool(released)
    if released:
        last = guard.audit.get(decision.id).tokens[-1]
        assert (decision.text, last.text) == (released, released)
        assert decision.signals["token_entropy"] == pytest.approx(last.scores["token_entropy"])


async def test_chat_template_kwargs_reach_the_template_and_an_aside_does_not_think(thinker, model):
    adapter = TransformersModel(model, thinker("<think>"))
    plain = request(chat_template_kwargs={"enable_thinking": False})
    asked = [request(), plain, replace(request(), purpose="aside")]
    answers = [await adapter.generate(each) for each in asked]
    assert [answer.text.startswith("<think>") for answer in answers] == [True, False, False]
    assert not answers[1].notes
    for bad in ("off", {"chat_template": "{{ 1 }}"}):
        with pytest.raises(InputError, match="chat_template_kwargs"):
            await adapter.generate(request(chat_template_kwargs=bad))


async def test_released_signals_count_the_step_that_ends_the_answer(model, adapter, tokenizer):
    longer = await adapter.generate(request(max_tokens=3))
    model.generation_config.eos_token_id = tokenizer.encode(longer.trace.tokens[2])
    ended = await TransformersModel(model, tokenizer).generate(request())
    assert (ended.trace.tokens, ended.finish_reason) == (longer.trace.tokens[:2], "stop")
    conflict, ignorance = belief.released(*longer.trace.released_weights.T, 16)
    signals = EUQ().score(ended.trace).signals
    assert signals["released_conflict"] == pytest.approx(conflict.mean())
    assert signals["released_ignorance"] == pytest.approx(ignorance.mean())


async def test_batch_that_runs_out_of_memory_is_split_and_only_its_cause_fails(model, adapter):
    asked = [request(q, temperature=1, seed=1) for q in ("Why?", "word " * 100, "Who?")]
    expected = await adapter.generate(asked[0])

    def allocate(_, inputs, __):
        if inputs[0].shape[1] > 90:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    model.get_input_embeddings().register_forward_hook(allocate)
    first, long, last = await asyncio.gather(*map(adapter.generate, asked), return_exceptions=True)
    assert_same_trace(first.trace, expected.trace)
    assert last.text
    assert isinstance(long, ModelError) and "ran out of memory on this request" in str(long)


async def test_stream_gives_the_draft_in_pieces_and_nothing_of_a_stop_string(adapter):
    tokens = (await adapter.generate(request())).trace.tokens
    asked = request(stop=tokens[3] + tokens[4])
    *pieces, answer = [item async for item in adapter.stream(asked)]
    assert len(pieces) == 3
    assert "".join(piece.text for piece in pieces) == answer.text
    assert_same_trace(answer.trace, (await adapter.generate(asked)).trace)


def test_half_a_character_is_not_streamed():
    assert settled(" Tokyo is \ufffd", ()) == "Tokyo is"


async def test_closing_a_stream_ends_the_call(model, adapter):
    passes = passes_through(model.get_input_embeddings())
    stream = adapter.stream(request(max_tokens=200))
    await anext(stream)
    await stream.aclose()
    await adapter.generate(request(max_tokens=1))
    assert len(passes) < 200
