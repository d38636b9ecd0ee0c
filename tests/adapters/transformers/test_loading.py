import asyncio
import copy
import subprocess
import sys

import pytest
import torch

from guardrail import Guard, PolicyError
from guardrail.adapters.transformers import TransformersModel
from tests.adapters.transformers.support import request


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
