"""A tiny random checkpoint of each vision architecture, made from its own classes."""

import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer

PAGE = "What is it? Tell me, what is that?\n\nIs there a cat in the image? user assistant " * 3
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
EYES = SIZES | {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
TILINGS = [[32, 64], [64, 32], [64, 64]]
TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}\n{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


class Kit:
    """A tokenizer with an architecture's special tokens, and what follows from it."""

    def __init__(self, image, *others, **named):
        trained = ByteLevelBPETokenizer()
        special = ["<pad>", "<s>", "</s>", *others, *named.values()]
        trained.train_from_iterator([PAGE], 400, special_tokens=special, show_progress=False)
        self.tokenizer = hf.TokenizersBackend(
            tokenizer_object=trained._tokenizer,
            pad_token="<pad>",
            bos_token="<s>",
            eos_token="</s>",
            extra_special_tokens=named or None,
        )
        self.id = self.tokenizer.convert_tokens_to_ids
        self.chat = {"tokenizer": self.tokenizer, "chat_template": TEMPLATE.replace("IMAGE", image)}

    def text(self, **changes):
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        sizes = {"vocab_size": len(self.tokenizer), "num_key_value_heads": 2, "head_dim": 16}
        return SIZES | tokens | sizes | changes


def qwen(config, processor, videos=hf.Qwen2VLVideoProcessor, **eyes):
    start, image, end = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
    kit = Kit(start + image + end, start, image, end, "<|video_pad|>")
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    return config(
        text_config=kit.text(rope_parameters=rope),
        vision_config={"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 8} | eyes,
        image_token_id=kit.id(image),
        video_token_id=kit.id("<|video_pad|>"),
        vision_start_token_id=kit.id(start),
        vision_end_token_id=kit.id(end),
    ), processor(
        hf.Qwen2VLImageProcessor(patch_size=8, min_pixels=16**2, max_pixels=64**2),
        video_processor=videos(),
        **kit.chat,
    )


def qwen2_vl():
    return qwen(hf.Qwen2VLConfig, hf.Qwen2VLProcessor, embed_dim=32)


def qwen2_5_vl():
    eyes = {"out_hidden_size": 32, "intermediate_size": 32, "fullatt_block_indexes": [1]}
    return qwen(hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, window_size=32, **eyes)


def qwen3_vl():
    eyes = {"out_hidden_size": 32, "intermediate_size": 32, "deepstack_visual_indexes": [0, 1]}
    return qwen(hf.Qwen3VLConfig, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, **eyes)


def clip_like(config, processor, images, **changes):
    kit = Kit("<image>\n", "<image>")
    return config(
        text_config=kit.text(model_type="llama"),
        vision_config=EYES | {"model_type": "clip_vision_model"},
        image_token_index=kit.id("<image>"),
        **changes,
    ), processor(
        images(size={"shortest_edge": 32}, crop_size=SQUARE, **changes),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        **kit.chat,
    )


def llava():
    return clip_like(hf.LlavaConfig, hf.LlavaProcessor, hf.CLIPImageProcessor)


def llava_next():
    classes = hf.LlavaNextConfig, hf.LlavaNextProcessor, hf.LlavaNextImageProcessor
    return clip_like(*classes, image_grid_pinpoints=TILINGS)


def llava_onevision():
    kit = Kit("<image>", "<image>", "<video>")
    return hf.LlavaOnevisionConfig(
        text_config=kit.text(model_type="qwen2"),
        vision_config=EYES | {"model_type": "siglip_vision_model"},
        image_token_index=kit.id("<image>"),
        video_token_index=kit.id("<video>"),
        image_grid_pinpoints=TILINGS,
    ), hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=TILINGS),
        video_processor=hf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        **kit.chat,
    )


def internvl():
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    kit = Kit("<IMG_CONTEXT>\n", context_image_token="<IMG_CONTEXT>", **marks)
    return hf.InternVLConfig(
        text_config=kit.text(model_type="qwen2"),
        vision_config=EYES,
        image_token_id=kit.id("<IMG_CONTEXT>"),
    ), hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=2),
        video_processor=hf.InternVLVideoProcessor(),
        image_seq_length=4,
        **kit.chat,
    )


def pixtral_like(config, merge):
    kit = Kit("[IMG]", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    return config(
        text_config=kit.text(model_type="mistral", sliding_window=None),
        vision_config=EYES | {"model_type": "pixtral", "image_size": 64, "head_dim": 16},
        image_token_index=kit.id("[IMG]"),
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    ), hf.PixtralProcessor(
        hf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=8),
        patch_size=8,
        spatial_merge_size=merge,
        **kit.chat,
    )


def pixtral():
    return pixtral_like(hf.LlavaConfig, merge=1)


def mistral3():
    return pixtral_like(hf.Mistral3Config, merge=2)


def gemma3():
    kit = Kit("<boi>", boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    return hf.Gemma3Config(
        text_config=kit.text(sliding_window=8, layer_types=["sliding_attention", "full_attention"]),
        vision_config=EYES,
        mm_tokens_per_image=4,
        image_token_index=kit.id("<soft>"),
        initializer_range=0.2,
    ), hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=SQUARE), image_seq_length=4, **kit.chat)


def gemma4():
    marks = {
        f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "image", "audio", "boa", "eoa")
    }
    kit = Kit("<image>", "<|video|>", **marks)
    text = kit.text(
        sliding_window=8,
        layer_types=["sliding_attention", "full_attention"],
        use_bidirectional_attention="vision",
        final_logit_softcapping=5.0,
        vocab_size_per_layer_input=len(kit.tokenizer),
        hidden_size_per_layer_input=8,
    )
    return hf.Gemma4Config(
        text_config=text,
        vision_config=SIZES | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4},
        image_token_id=kit.id("<image>"),
    ), hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        video_processor=hf.Gemma4VideoProcessor(),
        **kit.chat,
    )


def smol(config, processor, images, **more):
    tiles = (f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
    marks = "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles
    kit = Kit("<image>", *marks)
    return config(
        text_config=kit.text(model_type="llama"),
        vision_config=EYES,
        image_token_id=kit.id("<image>"),
        pad_token_id=0,
    ), processor(
        images(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        image_seq_len=4,
        **kit.chat | more,
    )


def idefics3():
    return smol(hf.Idefics3Config, hf.Idefics3Processor, hf.Idefics3ImageProcessor)


def smolvlm():
    classes = hf.SmolVLMConfig, hf.SmolVLMProcessor, hf.SmolVLMImageProcessor
    return smol(*classes, video_processor=hf.SmolVLMVideoProcessor())


def mllama():
    kit = Kit("<|image|>", "<|image|>", "<|python_tag|>")
    eyes = {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    return hf.MllamaConfig(
        text_config=kit.text(cross_attention_layers=[1]),
        vision_config=EYES | eyes | {"vision_output_dim": 64},
        image_token_index=kit.id("<|image|>"),
    ), hf.MllamaProcessor(hf.MllamaImageProcessor(size=SQUARE), **kit.chat)


BATCHED = [
    *(qwen2_vl, qwen2_5_vl, qwen3_vl, llava, llava_next, llava_onevision, internvl),
    *(pixtral, mistral3, gemma3, gemma4, idefics3, smolvlm),
]
ALL = [*BATCHED, mllama]


def save(architecture, folder):
    config, processor = architecture()
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    # Gates and projections that start at zero would keep the image from the text.
    for weight in model.parameters():
        if not weight.any():
            weight.data.normal_(std=0.3)
    model.generation_config.suppress_tokens = list(processor.tokenizer.added_tokens_decoder)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
