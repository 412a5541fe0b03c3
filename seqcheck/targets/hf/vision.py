"""A tiny Llava with its processor. These are plain, since `seqcheck script` pastes them."""

from functools import cache
from typing import Any

from seqcheck.targets.hf.tiny import tiny_config
from seqcheck.trace.vocabulary import IMAGE, word

IMAGE_SIZE = 8


@cache
def llava_prototype() -> Any:
    """Callers copy it."""
    import torch
    import transformers

    vision = transformers.CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=1,
        image_size=IMAGE_SIZE,
        patch_size=IMAGE_SIZE,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny_config(), image_token_index=IMAGE, image_seq_length=1
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return transformers.LlavaForConditionalGeneration(config)


def llava_processor(tokenizer: Any) -> Any:
    """It spends one token on an image."""
    import transformers

    pil = getattr(transformers, "CLIPImageProcessorPil", None) or transformers.CLIPImageProcessor
    crop = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    return transformers.LlavaProcessor(
        pil(size={"shortest_edge": IMAGE_SIZE}, crop_size=crop),
        tokenizer,
        patch_size=IMAGE_SIZE,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        image_token=word(IMAGE),
    )


def with_image(row: dict[str, Any]) -> dict[str, Any]:
    from PIL import Image

    images = [Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE))]
    return row | {"prompt": word(IMAGE) + row["prompt"], "images": images}
