"""A real tokenizer and real models, small enough to build in memory."""

import copy
import math
from functools import cache
from typing import Any

from seqcheck.core.layout import Layout
from seqcheck.targets.hf import architectures
from seqcheck.trace.vocabulary import BOS, EOS, IMAGE, PAD, SPECIAL_WORDS, UNK, word

CAUSAL = "LlamaForCausalLM"
VOCABULARY = 768
"""The model's vocabulary. A case with more tokens than this is judged without a model."""

CHAT_TEMPLATE = (
    "{% if bos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}"
    "{% if message['role'] == 'user' %} <user>{{ message['content'] }}"
    "{% else %} <assistant> {% generation %}"
    # A span that began with a space would begin in no token, and be left out of the mask.
    "{{ (message['content'] ~ ' ' ~ eos_token) | trim }}{% endgeneration %}"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt %} <assistant>{% endif %}"
)


def tokenizer(
    *,
    pad_token_id: int = PAD,
    eos_token_id: int = EOS,
    bos: bool = False,
    size: int = 0,
    padding_side: str = "right",
) -> Any:
    """A word-level tokenizer for ids below `size`. It adds no end token, as most do not."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    size = max(size, pad_token_id + 1, eos_token_id + 1)
    size = VOCABULARY if size <= VOCABULARY else 1 << size.bit_length()
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_word_level(size, bos)),
        pad_token=word(pad_token_id),
        eos_token=word(eos_token_id),
        unk_token=word(UNK),
        padding_side=padding_side,
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
        **({"bos_token": word(BOS)} if bos else {}),
    )


@cache
def _word_level(size: int, bos: bool) -> str:
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    built = Tokenizer(models.WordLevel({word(token): token for token in range(size)}, word(UNK)))
    built.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    built.add_special_tokens(list(SPECIAL_WORDS.values()))
    if bos:
        built.post_processor = processors.TemplateProcessing(
            single=f"{word(BOS)} $A", special_tokens=[(word(BOS), BOS)]
        )
    return str(built.to_str())


def config(attention: str = "sdpa", heads: int = 4, **overrides: Any) -> Any:
    from transformers import LlamaConfig

    return LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=8 * heads,
        intermediate_size=8 * heads,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        # With the usual 0.02, attention is nearly uniform and a leak hardly moves the logits.
        initializer_range=0.3,
        bos_token_id=BOS,
        eos_token_id=EOS,
        use_cache=False,
        attn_implementation=attention,
        **overrides,
    )


def model(
    head: str = CAUSAL, attention: str = "sdpa", heads: int = 4, model_type: str = "llama"
) -> Any:
    """A new copy, with the same weights every time and on every rank."""
    return copy.deepcopy(_prototype(head, attention, heads, model_type))


def heads_for(layout: Layout) -> int:
    """Ulysses and TP deal the attention heads out."""
    return math.lcm(4, layout.sp * layout.tp)


@cache
def _prototype(head: str, attention: str, heads: int, model_type: str) -> Any:
    import torch
    import transformers

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if head == "LlavaForConditionalGeneration":
            return getattr(transformers, head)(_vision_config())
        if head == CAUSAL and model_type != "llama":
            return architectures.shrunk(model_type, config(attention, heads))
        labels = {"num_labels": 1, "pad_token_id": PAD} if "Classification" in head else {}
        return getattr(transformers, head)(config(attention, heads, **labels))


_PIXELS = 8


def _vision_config() -> Any:
    from transformers import CLIPVisionConfig, LlavaConfig

    vision = CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=1,
        image_size=_PIXELS,
        patch_size=_PIXELS,
    )
    return LlavaConfig(
        vision_config=vision, text_config=config(), image_token_index=IMAGE, image_seq_length=1
    )


def image_processor(words: Any) -> Any:
    """A Llava processor that spends one token on an image."""
    import transformers

    pil = getattr(transformers, "CLIPImageProcessorPil", None) or transformers.CLIPImageProcessor
    images = pil(size={"shortest_edge": _PIXELS}, crop_size={"height": _PIXELS, "width": _PIXELS})
    return transformers.LlavaProcessor(
        images,
        words,
        patch_size=_PIXELS,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        image_token=word(IMAGE),
    )


def image() -> Any:
    from PIL import Image

    return Image.new("RGB", (_PIXELS, _PIXELS))
