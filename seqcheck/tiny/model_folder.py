"""Writes the tiny Llama and the tokenizer that `{model}` names in a command.

The files are written by hand, and not saved by transformers: importing transformers takes longer
than a tiny run, seqcheck's environment may lack it, and its release 4 cannot load what its release
5 saves.
"""

import json
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.tiny.models import CAUSAL, CHAT_TEMPLATE, llama_fields, word_level_tokenizer
from seqcheck.trace.vocabulary import BOS, EOS, FIRST_TRACED, NONE, PAD, UNK, word

WIDTH = 64
LAYERS = 2
HEADS = 4
_SPREAD = 0.15


class ChatForm(NamedTuple):
    template: str
    end: str
    """How it spells the token that ends an answer, which is then the tokenizer's EOS."""


def vocabulary_for(largest_id: int) -> int:
    return max(largest_id + 256 - largest_id % 256, 512)


def write_llama(folder: Path, vocabulary: int, seed: int, *, samples: bool) -> None:
    """With `samples`, the model soon generates EOS."""
    folder.mkdir()
    config = llama_fields(vocabulary, WIDTH, LAYERS, HEADS, _SPREAD) | {
        "architectures": [CAUSAL],
        "model_type": "llama",
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))
    weights = _weights(vocabulary, seed)
    if samples:
        _end_after_a_few_tokens(weights)
    (folder / "model.safetensors").write_bytes(_safetensors(weights))


def add_tokenizer(
    folder: Path, vocabulary: int, *, bos: bool, has_pad: bool, chat: ChatForm | None
) -> None:
    """Write the tokenizer of a saved model, and put its special tokens in the model's configs."""
    template, end = chat or (CHAT_TEMPLATE, word(EOS))
    ids = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD if has_pad else None}
    config = json.loads((folder / "config.json").read_text()) | ids
    if "text_config" in config:
        config["text_config"] |= ids
    files = {
        "config.json": config,
        "generation_config.json": ids,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": word(BOS),
            "eos_token": end,
            "pad_token": word(PAD) if has_pad else None,
            "unk_token": word(UNK),
            "model_max_length": 4096,
            "model_input_names": ["input_ids", "attention_mask"],
            "padding_side": "right",
            # Trainers that read this file themselves use plain Jinja, which lacks these tags.
            "chat_template": re.sub(r"{%-? *(end)?generation *-?%}", "", template),
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    # transformers prefers this one, and no other library reads it.
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "default.jinja").write_text(template, encoding="utf-8")
    tokenizer = word_level_tokenizer(vocabulary, bos, splits_words=True)
    for token, text in {EOS: end, NONE: str(None)}.items():
        tokenizer = tokenizer.replace(f'"{word(token)}"', json.dumps(text))
    (folder / "tokenizer.json").write_text(tokenizer)


def _weights(vocabulary: int, seed: int) -> dict[str, Array]:
    generator = np.random.default_rng(seed)

    def matrix(rows: int) -> Array:
        return generator.normal(0, _SPREAD, (rows, WIDTH))

    weights = {"model.embed_tokens": matrix(vocabulary), "lm_head": matrix(vocabulary)}
    weights["model.norm"] = np.ones(WIDTH)
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        weights |= {f"{layer}.self_attn.{name}_proj": matrix(WIDTH) for name in "qkvo"}
        weights |= {f"{layer}.mlp.{name}_proj": matrix(WIDTH) for name in ("gate", "up", "down")}
        weights |= {f"{layer}.{n}_layernorm": np.ones(WIDTH) for n in ("input", "post_attention")}
    return {f"{name}.weight": values.astype("<f4") for name, values in weights.items()}


def _end_after_a_few_tokens(weights: dict[str, Array]) -> None:
    """Change the weights so that sampling soon gives EOS, and hardly any other special token.

    A Llama's head has no bias, so one hidden feature is made constant and serves as one.
    """
    for name, values in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            values[0] = 0
    weights["model.embed_tokens.weight"][:, 0] = 8
    bias = weights["lm_head.weight"][:, 0]
    bias[:] = 0
    bias[:FIRST_TRACED] = -4
    weights["lm_head.weight"][EOS] = 0
    bias[EOS] = np.log(len(bias) / 4) / 4


def _safetensors(weights: dict[str, Array]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, values in weights.items():
        start = end
        end += values.nbytes
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + b"".join(v.tobytes() for v in weights.values())
