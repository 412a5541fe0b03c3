"""Tiny models that take images, with their processors. `seqcheck script` pastes all of this.

There are three styles. `fixed` is a Llava that spends four tokens on any image, and `single` is a
Llava that spends one. Like SmolVLM's, their template takes a message's content only as a list of
parts. `grid` is a Qwen2-VL, whose tokens follow the image's size, with positions on three axes.

All the pixels of an image have the image's number as their value, so each can be traced.
"""

import copy
from functools import cache
from typing import Any
from unittest.mock import patch

from seqcheck.tiny.models import fixed_seed, tiny_config, with_content
from seqcheck.trace.vocabulary import IMAGE, OPENS_IMAGE, SHADES, word

SIDE = 4
"""The pixels along each side of one token's part of an image."""
ACROSS = {"single": 1, "fixed": 2}
"""For each style of Llava, the tokens along each side of an image."""
NO_VIDEO = 12


def image_mark(style: str) -> str:
    return word(IMAGE) if style == "single" else word(OPENS_IMAGE) + word(IMAGE)


def parts_template(style: str, template: str) -> str:
    """Return the template, made to take lists of text and images."""
    whole = "parts" if style == "grid" else "raise_exception('Content must be a list of parts.')"
    return (
        (
            f"{{% macro joined(parts) %}}{{% if parts is string %}}{{{{ {whole} }}}}{{% else %}}"
            "{% for part in parts %}"
            f"{{{{ part.text if part.type == 'text' else '{image_mark(style)}' }}}}"
            "{% endfor %}{% endif %}{% endmacro %}"
        )
        + with_content("joined(message.content)")
        + template
    )


def vision_model(style: str, attention: str = "sdpa", **_: Any) -> Any:
    return copy.deepcopy(vision_prototype(style, attention))


@cache
def vision_prototype(style: str, attention: str) -> Any:
    import transformers

    with fixed_seed():
        config = qwen_config() if style == "grid" else llava_config(ACROSS[style])
        model_class = transformers.AutoModelForImageTextToText
        return model_class.from_config(config, attn_implementation=attention)


def llava_config(across: int) -> Any:
    """Return the config of a Llava whose images are `across` tokens wide and high."""
    import transformers

    vision = transformers.CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=1,
        num_hidden_layers=2,
        image_size=across * SIDE,
        patch_size=SIDE,
    )
    return transformers.LlavaConfig(
        vision_config=vision,
        text_config=tiny_config(),
        image_token_index=IMAGE,
        image_seq_length=across**2,
    )


def qwen_config() -> Any:
    import transformers

    text = tiny_config().to_diff_dict()
    del text["model_type"]
    text["rope_parameters"] |= {"mrope_section": [2, 1, 1]}
    return transformers.Qwen2VLConfig(
        text_config=text,
        vision_config={
            "depth": 1,
            "embed_dim": 8,
            "num_heads": 1,
            "mlp_ratio": 1,
            "hidden_size": text["hidden_size"],
            "patch_size": SIDE // 2,
        },
        image_token_id=IMAGE,
        vision_start_token_id=OPENS_IMAGE,
        video_token_id=NO_VIDEO,
        vision_end_token_id=NO_VIDEO,
    )


def vision_processor(style: str, tokenizer: Any) -> Any:
    import transformers

    def class_of(name: str) -> Any:
        return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)

    template = parts_template(style, tokenizer.chat_template)
    if style == "grid":
        size = {"shortest_edge": SIDE**2, "longest_edge": 64 * SIDE**2}
        images = class_of("Qwen2VLImageProcessor")(
            size=size, patch_size=SIDE // 2, do_normalize=False
        )
        tokenizer.image_token = word(IMAGE)
        tokenizer.video_token = word(NO_VIDEO)
        # Skip the check for a video processor, which would need torchvision.
        with patch.object(transformers.Qwen2VLProcessor, "check_argument_for_proper_class"):
            return transformers.Qwen2VLProcessor(images, tokenizer, chat_template=template)
    side = SIDE * ACROSS[style]
    sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    return transformers.LlavaProcessor(
        class_of("CLIPImageProcessor")(**sizes, do_normalize=False),
        tokenizer,
        patch_size=SIDE,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        image_token=word(IMAGE),
        chat_template=template,
    )


def with_pictures(row: dict[str, Any]) -> dict[str, Any]:
    """Return the row with a real image in place of each (number, token rows, token columns)."""
    from PIL import Image

    def picture(number: int, rows: int, columns: int) -> Any:
        return Image.new("RGB", (columns * SIDE, rows * SIDE), (number % SHADES,) * 3)

    if "image" in row:
        return row | {"image": picture(*row["image"])}
    return row | {"images": [picture(*each) for each in row["images"]]} if "images" in row else row


def image_inputs(style: str, input_ids: Any, images: list[list[int]]) -> dict[str, Any]:
    """Return the image tensors that the model needs beside these tokens, without its processor."""
    import torch

    if not images:
        return {}
    shades = torch.tensor([number % SHADES / 255 for number, _, _ in images])
    if style != "grid":
        side = SIDE * ACROSS[style]
        return {"pixel_values": shades.view(-1, 1, 1, 1).expand(-1, 3, side, side)}
    grids = torch.tensor([[1, 2 * rows, 2 * columns] for _, rows, columns in images])
    patches = shades.repeat_interleave(grids.prod(1))[:, None]
    return {
        "pixel_values": patches.expand(-1, 3 * 2 * (SIDE // 2) ** 2),
        "image_grid_thw": grids,
        "mm_token_type_ids": (input_ids == IMAGE).long(),
    }
