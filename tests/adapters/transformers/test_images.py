import asyncio

import numpy as np
import pytest
import torch
import transformers

from guardrail import Guard, InputError, ModelError
from guardrail.adapters.transformers import TransformersModel, inputs
from tests.adapters.transformers.conftest import TINY
from tests.adapters.transformers.support import assert_same_trace, passes_through, picture, request


@pytest.fixture
def adapter(tiny_vision, processor):
    return TransformersModel(tiny_vision, processor)


@pytest.fixture
def llava(processor):
    tokenizer = processor.tokenizer
    config = transformers.LlavaConfig(
        vision_config=TINY
        | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16},
        text_config=TINY | {"model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_index=processor.image_token_id,
    )
    torch.manual_seed(0)
    return transformers.LlavaForConditionalGeneration(config), transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=processor.chat_template,
    )


def text_first(question):
    [message] = request(question, [picture()]).messages
    return request([{"role": "user", "content": message["content"][::-1]}])


@pytest.mark.parametrize("architecture", ["idefics3", "llava"])
@pytest.mark.parametrize(
    "ask",
    [
        lambda question: request(question, [picture()]),
        lambda question: request(question, [picture(0), picture(1)]),
        text_first,
        request,
    ],
    ids=["one image", "two images", "text first", "no image"],
)
async def test_sharing_images_gives_what_the_processor_alone_gives(
    ask, architecture, tiny_vision, processor, llava, monkeypatch
):
    loaded = llava if architecture == "llava" else (tiny_vision, processor)
    requests = [ask("What is it?"), ask("Tell me, what is that?")]
    sharing = TransformersModel(*loaded)
    shared = await asyncio.gather(*map(sharing.generate, requests))
    read = await sharing.read(requests[0], "A cat.")

    monkeypatch.setattr(inputs, "_SEPARABLE", ())
    general = TransformersModel(*loaded)
    assert_same_trace(read.trace, (await general.read(requests[0], "A cat.")).trace)
    for asked, draft in zip(requests, shared, strict=True):
        expected = await general.generate(asked)
        assert draft.usage == expected.usage
        assert len(draft.trace.input_features) == len(asked.images)
        assert_same_trace(draft.trace, expected.trace)


def test_draft_and_probes_are_one_batch_and_the_image_is_encoded_once(tiny_vision, adapter):
    encoded = passes_through(tiny_vision.model.connector)
    steps = passes_through(tiny_vision.lm_head)
    detectors = {"euq": {}, "inv_entropy": {"perturber": "reframe", "probes": 4}}
    rules = [{"when": {"conflict": {"above": 0.9}}, "action": "abstain"}]
    guard = Guard({"version": 1, "detectors": detectors, "rules": rules}, model=adapter)
    for _ in range(2):
        decision = guard.ask("Is there a cat?", images=[picture()], params={"max_tokens": 2})
    assert (decision.checked, decision.truncated, decision.calls) == (True, True, 5)
    assert len(encoded) == 1
    assert [rows for rows, *_ in steps] == [1, 5, 5] * 2


async def test_requests_on_different_images_are_one_batch_with_the_traces_of_each_alone(
    tiny_vision, processor, adapter
):
    asked = [("Who?", [0]), ("What is that?", [1]), ("Why not?", [2, 0]), ("Who?", [0])]
    requests = [request(question, list(map(picture, seeds))) for question, seeds in asked]
    steps = passes_through(tiny_vision.lm_head)
    await adapter.prepare()
    together = await asyncio.gather(*map(adapter.generate, requests))
    assert {rows for rows, *_ in steps} == {4}
    for each, answer in zip(requests, together, strict=True):
        alone = await TransformersModel(tiny_vision, processor).generate(each)
        assert_same_trace(answer.trace, alone.trace)
    assert not np.allclose(together[0].trace.input_features, together[1].trace.input_features)


async def test_request_that_comes_while_an_image_is_encoded_joins_the_batch(tiny_vision, adapter):
    steps, loop, late = passes_through(tiny_vision.lm_head), asyncio.get_running_loop(), []

    def send_another(*_):
        if not late:
            asking = adapter.generate(request(images=[picture(1)]))
            late.append(asyncio.run_coroutine_threadsafe(asking, loop))
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), loop).result()

    tiny_vision.model.connector.register_forward_hook(send_another)
    await adapter.generate(request(images=[picture()]))
    await asyncio.wrap_future(late[0])
    assert {rows for rows, *_ in steps} == {2}


async def test_image_that_runs_out_of_memory_fails_alone(tiny_vision, adapter):
    def allocate(_, inputs, __):
        if len(inputs[0]) > 3:  # tiles
            torch.empty(2**60, dtype=torch.uint8)

    tiny_vision.model.connector.register_forward_hook(allocate)
    asked = [request(images=[each]) for each in (picture().resize((60, 20)), picture())]
    small, large = await asyncio.gather(*map(adapter.generate, asked), return_exceptions=True)
    assert small.text
    assert isinstance(large, ModelError) and "ran out of memory" in str(large)


@pytest.mark.parametrize("count", [0, 1])
async def test_literal_image_tag_is_text(count, adapter):
    draft = await adapter.generate(request("What does <image> mean?", [picture()] * count))
    assert len(draft.trace.input_features) == count


async def test_transparent_image_is_read_on_white(adapter):
    clear, white = picture().convert("RGBA"), picture().point(lambda _: 255)
    clear.putalpha(0)
    drafts = [await adapter.generate(request(images=[image])) for image in (clear, white)]
    assert_same_trace(*(draft.trace for draft in drafts))


async def test_image_is_never_fetched(adapter, upstream):
    with pytest.raises(InputError, match="no address is fetched"):
        await adapter.generate(request(images=[f"{upstream.url}/cat.png"]))
    assert not upstream.requests


async def test_tiles_follow_the_callers_processor_unless_told(tiny_vision, processor, adapter):
    whole = TransformersModel(tiny_vision, processor, split_images=False)
    asked = request(images=[picture()])
    plain, tiled = await whole.generate(asked), await adapter.generate(asked)
    assert plain.usage.input_tokens < tiled.usage.input_tokens
    assert processor.image_processor.do_image_splitting


async def test_text_model_refuses_an_image(tiny_text, tokenizer):
    with pytest.raises(InputError, match="Use a vision-language model"):
        await TransformersModel(tiny_text(), tokenizer).generate(request(images=[picture()]))
