"""Works out the sizes that make any causal architecture of transformers tiny."""

import json
import re
from functools import cache
from typing import Any

from seqcheck.core.errors import Unsupported
from seqcheck.targets.hf.tiny import model_of_type, tiny_config, tiny_model
from seqcheck.trace.vocabulary import PAD

MOST_PARAMETERS = 3_000_000
_TAKEN_FROM_LLAMA = (
    "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads",
    "initializer_range", "bos_token_id", "eos_token_id", "use_cache",
)  # fmt: skip
_LAYERS = 2
_SMALL = {
    "num_hidden_layers": _LAYERS, "head_dim": 8, "query_pre_attn_scalar": 8, "pad_token_id": None,
    "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "n_group": 1, "topk_group": 1, "kv_lora_rank": 16, "q_lora_rank": 16, "rotary_dim": 4,
}  # fmt: skip
_WIDTHS = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|word_embed_proj_dim")
_NOISE = re.compile(r"dropout|pdrop|layerdrop|jitter|aux_loss_coef|z_loss")
"""Randomness and extra losses, either of which would make a sound step differ from a rerun."""


@cache
def tiny_architecture(model_type: str, heads: int) -> str | None:
    """The `architecture` to give `tiny_model`, for a model about as large as the tiny Llama."""
    import torch
    from transformers import AutoConfig

    if model_type == "llama":
        return None
    try:
        full = AutoConfig.for_model(model_type).get_text_config()
        sizes = _sizes(full, tiny_config(heads=heads))
        with torch.device("meta"):
            size = model_of_type("sdpa", model_type, **sizes).num_parameters()
        if size > MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        architecture = json.dumps({"model_type": model_type, **sizes})
        model = tiny_model(heads=heads, architecture=architecture)
        tiny_model(attention="eager", heads=heads, architecture=architecture)
        ids = torch.arange(PAD + 1, 9)[None]
        if not torch.equal(model(input_ids=ids).logits, model(input_ids=ids).logits):
            raise ValueError("two passes over the same tokens differ")
    except Exception as error:
        reason = " ".join(str(error).split())[:160]
        raise Unsupported(f"No tiny model of type {model_type} can be built: {reason}") from None
    return architecture


def _sizes(full: Any, llama: Any) -> dict[str, Any]:
    stored, aliases = full.to_dict(), getattr(full, "attribute_map", {})
    wanted = {name: getattr(llama, name) for name in _TAKEN_FROM_LLAMA} | _SMALL
    if "qk_rope_head_dim" in stored:  # Latent attention derives its head size from this.
        del wanted["head_dim"]
    named = {aliases.get(name, name): value for name, value in wanted.items()}
    arguments = {name: value for name, value in named.items() if name in stored}
    for name, value in stored.items():
        if _WIDTHS.search(name) and type(value) is int:
            arguments[name] = llama.hidden_size
        elif _NOISE.search(name) and type(value) is float:
            arguments[name] = 0.0
    if kinds := stored.get("layer_types"):
        arguments["layer_types"] = (list(dict.fromkeys(kinds)) * _LAYERS)[:_LAYERS]
    return arguments
