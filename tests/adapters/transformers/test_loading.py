import asyncio
import copy
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import peft
import pytest
import torch
import transformers

from guardrail import Guard, PolicyError
from guardrail.adapters.transformers import TransformersModel
from tests.adapters.transformers.support import assert_same_trace, logit_gaps, request


@pytest.fixture
def folder(tiny_text, tokenizer, tmp_path):
    tiny_text().to(torch.bfloat16).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def guard(**model):
    rules = [{"when": {"conflict": {"above": 0.9}}, "action": "abstain"}]
    block = {"provider": "transformers", "params": {"max_tokens": 3}} | model
    return Guard({"version": 1, "model": block, "detectors": {"euq": {}}, "rules": rules})


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_policy_loads_a_folder_and_leaves_the_torch_seed_alone(folder, dtype):
    before = torch.get_rng_state()
    decision = guard(name=str(folder), dtype=dtype).ask("Why?")
    assert (decision.checked, decision.usage.output_tokens) == (True, 3)
    assert torch.equal(torch.get_rng_state(), before)


def test_request_overrides_the_policys_params(folder):
    decision = guard(name=str(folder)).ask("Why?", params={"max_tokens": 2})
    assert decision.usage.output_tokens == 2


def test_adapter_shows_its_params_for_a_certificate_to_be_held_against():
    assert TransformersModel("any/name", params={"max_tokens": 5}).params == {"max_tokens": 5}


def test_building_the_adapter_imports_no_torch():
    code = (
        "import sys; from guardrail.adapters.transformers import TransformersModel as M; "
        "M('any/name'); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "./nowhere"}, "no such folder"),
        ({"device": "gpu"}, 'device "gpu" cannot be used'),
        ({"device": "cuda:99"}, 'device "cuda:99" cannot be used'),
        ({"dtype": "float23"}, 'Did you mean "float32"'),
        ({"options": {"split_image": True}}, 'Did you mean "split_images"'),
        ({"options": {"split_images": "maybe"}}, "true or false"),
        ({"options": {"device_map": "atuo"}}, 'Did you mean "auto"'),
        ({"options": {"device_map": "auto"}, "device": "cpu"}, "not both"),
    ],
)
def test_mistake_in_the_model_block_is_named(folder, changes, message):
    with pytest.raises(PolicyError, match=message):
        guard(**{"name": str(folder)} | changes).ask("Why?")


async def test_failed_load_is_reported_and_tried_again(folder):
    weights, adapter = folder / "model.safetensors", TransformersModel(folder)
    whole = weights.read_bytes()
    weights.write_bytes(whole[:100])
    with pytest.raises(PolicyError, match="could not be loaded"):
        await adapter.prepare()
    weights.write_bytes(whole)
    assert all(await asyncio.gather(adapter.generate(request()), adapter.generate(request())))


async def test_loaded_model_that_cannot_work_says_what_to_change(tiny_text, tokenizer):
    model, bare = tiny_text(), copy.copy(tokenizer)
    bare.chat_template = None
    with pytest.raises(PolicyError, match="needs its processor"):
        TransformersModel(model)
    with pytest.raises(PolicyError, match="used as it is"):
        TransformersModel(model, tokenizer, device="cpu")
    with pytest.raises(PolicyError, match="AutoModelForCausalLM"):
        await TransformersModel(model.model, tokenizer).prepare()
    with pytest.raises(PolicyError, match="no chat template"):
        await TransformersModel(model, bare).prepare()


def with_lora(model, *targets):
    config = peft.LoraConfig(target_modules=["q_proj", *targets], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("targets", [(), ("lm_head",)], ids=["layers", "head too"])
async def test_peft_model_gives_what_its_merged_weights_give(targets, tiny_text, tokenizer):
    tuned = with_lora(tiny_text(), *targets)
    draft = await TransformersModel(tuned, tokenizer).generate(request())
    merged = await TransformersModel(tuned.merge_and_unload(), tokenizer).generate(request())
    assert_same_trace(draft.trace, merged.trace)


async def test_adapters_folder_is_loaded_on_its_base(folder, tokenizer, tmp_path):
    tuned = with_lora(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32"))
    tuned.save_pretrained(tmp_path / "adapter")
    before = torch.get_rng_state()
    draft = await TransformersModel(tmp_path / "adapter", device="cpu").generate(request())
    assert torch.equal(torch.get_rng_state(), before)
    expected = await TransformersModel(tuned, tokenizer).generate(request())
    assert_same_trace(draft.trace, expected.trace)


async def test_adapter_that_adds_to_the_prompt_is_refused_by_name(tiny_text, tokenizer):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(PolicyError, match="PromptTuningConfig"):
        await TransformersModel(peft.get_peft_model(tiny_text(), config), tokenizer).prepare()


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward"])
async def test_compiled_model_is_run_with_its_hooks(how, tiny_text, tokenizer):
    model, compiled = tiny_text(), []
    expected = await TransformersModel(model, tokenizer).generate(request())
    options = {"backend": lambda graph, _: compiled.append(graph) or graph}
    if how == "wrapped":
        model = torch.compile(model, **options)
    elif how == "in place":
        model.compile(**options)
    else:
        model.forward = torch.compile(model.forward, **options)
    draft = await TransformersModel(model, tokenizer).generate(request())
    assert_same_trace(draft.trace, expected.trace)
    assert not compiled


@pytest.mark.parametrize(
    ("body", "head"), [("cpu", "cpu"), ("cuda:0", "cpu"), ("cpu", "cuda:0")], ids=str
)
async def test_device_map_places_the_head_apart(body, head, folder):
    if body != head and not torch.cuda.is_available():
        pytest.skip("no GPU")
    spread = TransformersModel(folder, dtype="float32", device_map={"model": body, "lm_head": head})
    drafts = await asyncio.gather(*(spread.generate(request(q)) for q in ("Why?", "Why not?")))
    whole = TransformersModel(folder, device="cpu")
    assert_same_trace(drafts[0].trace, (await whole.generate(request("Why?"))).trace)
    read = [(await model.read(request(), "Eliot.")).trace for model in (spread, whole)]
    assert_same_trace(*read)


async def test_head_that_is_offloaded_to_disk_is_read(folder, tokenizer, tmp_path):
    places = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": tmp_path}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **places)
    draft = await TransformersModel(model, tokenizer).generate(request())
    whole = await TransformersModel(folder, device="cpu").generate(request())
    np.testing.assert_allclose(logit_gaps(draft.trace), logit_gaps(whole.trace), atol=1e-4)
    assert model.lm_head.weight.is_meta


@pytest.mark.skipif(find_spec("torchvision") is not None, reason="the extra is installed")
async def test_architecture_that_needs_the_extra_gives_the_install_command(tokenizer, tmp_path):
    transformers.Qwen2_5_VLConfig().save_pretrained(tmp_path)
    transformers.Qwen2VLImageProcessorPil().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(PolicyError, match=r'pip install "uncertainty-guardrail\[vision\]"'):
        await TransformersModel(tmp_path).prepare()
