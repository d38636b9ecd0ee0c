"""Each vision architecture gives what `model.generate` gives. `make test-vision` runs these."""

import asyncio

import numpy as np
import pytest
import torch
import transformers

from guardrail import Guard, PolicyError
from guardrail.adapters.transformers import TransformersModel
from tests.adapters.transformers.support import (
    assert_same_trace,
    logit_gaps,
    passes_through,
    picture,
    request,
)

pytest.importorskip("torchvision", reason="these need the extra `vision`: make test-vision")

from tests.adapters.transformers.architectures import checkpoints

PICTURES = [picture(0), picture(1).resize((30, 64)), picture(2).resize((64, 64))]


@pytest.fixture(scope="module", params=checkpoints.ALL)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def folder(architecture, tmp_path_factory):
    folder = tmp_path_factory.mktemp(architecture.__name__)
    checkpoints.save(architecture, folder)
    return folder


@pytest.fixture
def loaded(folder):
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).to(device)
    return model, transformers.AutoProcessor.from_pretrained(folder)


def plain(model, processor, question, images):
    """The text, the length of the prompt and the logits, from transformers alone."""
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    written = model.generate(**inputs.to(model.device), **options)
    said = processor.decode(written.sequences[0, -6:]).strip()
    return said, inputs.input_ids.shape[1], torch.cat(written.logits).cpu()


@pytest.mark.parametrize("count", [0, 1, 2])
async def test_draft_is_that_of_a_plain_generate(count, loaded):
    draft = await TransformersModel(*loaded).generate(request("What is it?", PICTURES[:count]))
    text, length, logits = plain(*loaded, "What is it?", PICTURES[:count])
    assert (draft.text, draft.usage.input_tokens) == (text, length)
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    np.testing.assert_allclose(draft.trace.entropy, entropy, atol=1e-3)
    gaps = (logits.max(1, keepdim=True).values - logits).numpy()
    assert np.isclose(gaps, logit_gaps(draft.trace)[:, None], atol=1e-3).any(1).all()
    assert bool(len(draft.trace.input_features)) == bool(count)


async def test_the_image_bears_on_the_answer(loaded):
    adapter, asked = TransformersModel(*loaded), [request(images=[picture(n)]) for n in (0, 1)]
    one, other = [(await adapter.read(each, "a cat")).trace for each in asked]
    assert not np.allclose(one.features, other.features, atol=2e-3)


async def test_reading_an_answer_gives_what_writing_it_would(loaded):
    model, processor = loaded
    [cat] = processor.tokenizer.encode(" cat")
    model.generation_config.sequence_bias = [[[cat], 100.0]]
    model.generation_config.begin_suppress_tokens = [cat]
    model.generation_config.sequence_bias.append([processor.tokenizer.encode("a"), 50.0])
    adapter, asked = TransformersModel(*loaded), request(images=PICTURES[:1], max_tokens=3)
    draft = await adapter.generate(asked)
    assert draft.text == "a cat cat"
    assert_same_trace((await adapter.read(asked, draft.text)).trace, draft.trace)


@pytest.mark.parametrize(
    "shown",
    [[[0], [0], [0]], [[0], [1], [2]], [[0, 1], [], [1]], [[], [], []]],
    ids=["one image", "different images", "two, none and one", "no image"],
)
async def test_concurrent_requests_get_what_each_would_get_alone(shown, loaded):
    asked = zip(("What is it?", "Tell me, what is that?", "Cat?"), (2, 5, 1), shown, strict=True)
    requests = [request(q, [PICTURES[i] for i in own], max_tokens=n) for q, n, own in asked]
    adapter = TransformersModel(*loaded)
    await adapter.generate(request(images=PICTURES[2:], max_tokens=1))  # it must leave no state
    together = await asyncio.gather(*map(adapter.generate, requests))
    for each, answer in zip(requests, together, strict=True):
        alone = await TransformersModel(*loaded).generate(each)
        assert (answer.text, answer.usage) == (alone.text, alone.usage)
        assert_same_trace(answer.trace, alone.trace)


async def test_different_images_are_one_batch_and_each_is_encoded_once(architecture, loaded):
    model, adapter = loaded[0], TransformersModel(*loaded)
    encoded, steps = [], passes_through(model.get_output_embeddings())
    model.get_encoder("image").register_forward_hook(lambda *_: encoded.append(1))
    await adapter.prepare()
    for _ in range(2):
        await asyncio.gather(*(adapter.generate(request(images=[each])) for each in PICTURES))
    expected = (3, 3) if architecture in checkpoints.BATCHED else (1, 6)
    assert (max(rows for rows, *_ in steps), len(encoded)) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_policy_loads_the_checkpoint_and_checks_an_answer(dtype, folder):
    model = {"provider": "transformers", "name": str(folder), "dtype": dtype}
    rules = [{"when": {"conflict": {"above": 0.9}}, "action": "abstain"}]
    guard = Guard({"model": model, "detectors": {"euq": {}}, "rules": rules})
    assert guard.ask("What is it?", images=PICTURES[:1], params={"max_tokens": 8}).checked
    assert guard.check("What is it?", "A cat.", images=PICTURES[:1]).checked


async def test_phi4_multimodal_is_refused_by_name(tmp_path):
    transformers.Phi4MultimodalConfig().save_pretrained(tmp_path)
    with pytest.raises(PolicyError, match="the architecture phi4_multimodal is not supported"):
        await TransformersModel(tmp_path).prepare()
