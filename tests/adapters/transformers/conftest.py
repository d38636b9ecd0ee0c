"""Real small models for what models do, and tiny random ones for what the adapter does.

They run on the accelerator, if there is one.
"""

import pytest
import torch
import transformers

from guardrail.adapters.transformers import TransformersModel

TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEVICE = torch.accelerator.current_accelerator(check_available=True) or "cpu"
TINY = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """Small products gain nothing from more, and crawl when the cores are busy."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="package")
def smollm():
    return TransformersModel(TEXT, dtype="float32", params={"max_tokens": 12})


@pytest.fixture(scope="package")
def smolvlm():
    return TransformersModel(VISION, dtype="float32", params={"max_tokens": 4})


@pytest.fixture(scope="package")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TEXT)


@pytest.fixture
def tiny_text(tokenizer):
    """Builds a random model of any architecture around the real tokenizer."""

    def build(kind="llama", **changes):
        sizes = TINY | {"num_key_value_heads": 2, "max_position_embeddings": 256}
        tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(kind, **sizes | tokens | changes)
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()

    return build


@pytest.fixture(scope="package")
def processor():
    """SmolVLM's own, for pictures of 64 pixels."""
    processor = transformers.AutoProcessor.from_pretrained(VISION)
    processor.image_processor.max_image_size = {"longest_edge": 64}
    processor.image_processor.size = {"longest_edge": 128}
    processor.image_seq_len = 1
    return processor


@pytest.fixture
def tiny_vision(processor):
    config = transformers.AutoConfig.from_pretrained(VISION)
    config.vision_config.update(TINY | {"image_size": 64})
    config.text_config.update(TINY | {"num_key_value_heads": 2, "head_dim": 8})
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype="float32")
    return model.to(DEVICE).eval()
