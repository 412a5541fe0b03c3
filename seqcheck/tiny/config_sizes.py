"""Shrinks a transformers config to a tiny model's, by rules on the names of its fields.

A command's processes import this file, so it imports nothing of seqcheck's.
"""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

Fields = dict[str, Any]
HEAD = 8
"""The size of an attention head."""
_DEPTH = re.compile(r"(num_(hidden_|..coder_)?|n_|..coder_)layers?|depth|num_blocks")
_LAYER_NUMBERS = re.compile(r".*(layer_ids|_idxs|layer_indices|(?<!no_rope)_layers)")
_MIXERS = ("conv", "linear_attention", "full_attention")
_NOISE = re.compile(r"drop|jitter|noise|aux_loss|z_loss")
"""The fields for randomness and extra losses, which would make a sound step differ from a rerun."""
_NEEDED = re.compile(r"head_dim|num_key_value_heads|.*experts(_per_tok)?|indexer_.*")
"""The fields that a model needs, though its default config may leave them at None."""
_NOT_ARCHITECTURE = re.compile(r"_.*|.*dtype|quantization_config|auto_map|transformers_version")
_ALWAYS = {
    "use_cache": False, "output_router_logits": False, "disable_ngram_loss": True,
    "use_mamba_kernels": False, "initializer_range": 0.3,
}  # fmt: skip
_CAUSAL = {"is_decoder": (False, True), "causal": (False, True), "attn_type": ("bi", "uni")}
"""For each field, the value that lets a model see ahead, and the one that makes it causal."""
_ROPE_LISTS = ("short_factor", "long_factor")
_OF_TOKENS = re.compile(r".*vocab.*|.*_token_(id|index)")


class Tokens(NamedTuple):
    """A vocabulary to put in place of the config's own."""

    size: int
    ids: dict[str, int]
    """Those of `pad`, `bos` and `eos`."""
    other: int
    """The id of any other special token."""


def _numbers(heads: int) -> dict[str, int]:
    """Map patterns of field names to tiny sizes. The first that matches a whole name counts."""
    width = HEAD * heads
    return {
        r".*(experts_per_tok(en)?|moe_(top_?)?k)|top_k_experts": 2,
        r".*shared_experts?|(.*_)?n_groups?|topk_group|num_expert_group|indexer_kv_heads": 1,
        r".*experts|zero_expert_num": 4,
        r"qk_head_dim": 2 * HEAD,
        r".*(head_?dim|head_size|d_head)|dim_head|kv_channels|query_pre_attn_scalar": HEAD,
        r".*heads?|num_query_groups|o_groups": heads,
        r"rotary_dim": HEAD // 2,
        r".*(rank|d_state|state_size|chunk_size|_budget)": 16,
        r".*compress(ion|_ratio)": 4,
        r"attention_hidden_size": 2 * width,
        r".*(hidden_size|intermediate_size|ffn_dim|embed(ding)?_(dim|size)|_width).*": width,
        r"d_model|n_embd|emb_dim|d_inner|dff|dim_ff|feed_forward_size|.*_(proj|mid)_dim": width,
        r"(base|latent|output)_channels|(codebook|hidden|output|projection)_dim": width,
        r"num_embeddings": width,
        r"first_k_dense_replace|num_dense_layers|.*_layer_(offset|start_index|index_start)": 1,
        r"n_layers_per_.*": 1,
        r".*_layer_(period|index_end)|.*layers_per_stack": 2,
        r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    }


def sizes_to_try(
    config: Any, heads: int, *, is_default: bool, tokens: Tokens | None
) -> Iterator[Fields]:
    """Yield arguments for the config's class, the most faithful first.

    With no `tokens`, the config keeps its own vocabulary.
    """
    for repeats in (1, 2):  # Layers that share their weights come in twos at least.
        sizes = _tiny_fields(config, heads, is_default, tokens, repeats)
        yield sizes
    if "num_key_value_heads" in sizes:  # Some kinds of layer double the KV heads.
        yield sizes | {"num_key_value_heads": heads // 2}
    if not is_default:
        yield {name: value for name, value in sizes.items() if not name.startswith("rope_")}


def _tiny_fields(
    config: Any, heads: int, is_default: bool, tokens: Tokens | None, repeats: int
) -> Fields:
    """Return the arguments for the config's class that give a tiny model of the same kind.

    Fields that hold no size keep their values. A default config stands for all checkpoints, so it
    is made causal, and gets the kinds of layer that it leaves out. Each kind of layer comes
    `repeats` times.
    """
    stored = config.to_dict()
    fields = _unusual(config) | _sized(stored, heads) | _of_tokens(stored, tokens)
    for name, part in vars(config).items():
        if hasattr(part, "to_diff_dict"):
            named = {"model_type": part.model_type} if part.model_type else {}
            fields[name] = named | _tiny_fields(part, heads, is_default, tokens, repeats)
    fields |= _fewer_layers(stored | fields, stored, heads, repeats)
    source = modeling_source(config)
    if "vocab_size" in stored and "mrope_section" in source:
        fields |= _rope_by_axis(stored | fields)
    if not is_default:
        fields |= _rope_factors(stored)
    elif tokens:
        if "text_config" in stored:
            # Checkpoints have these fields, so the model reads them though its config lacks them.
            read = re.findall(r"self\.config\.(\w+_token_id|vocab_size)\b", source)
            fields |= _of_tokens({name: 2 for name in read if not hasattr(config, name)}, tokens)
        if stored.get("vocabulary_map", {}) is None:
            fields["vocabulary_map"] = {"<image>": tokens.other}
        for name, (off, on) in _CAUSAL.items():
            if vars(config).get(name) == off and f"config.{name}" in source:
                fields[name] = on
        fields |= _other_mixers(stored | fields, source)
    return fields | _related(stored, heads)


def _unusual(config: Any) -> Fields:
    """Return the fields in which a config differs from its class's default.

    The class derives the other fields from the new sizes.
    """
    try:
        usual = type(config)().to_dict()
    except Exception:
        usual = {}
    return {
        name: value
        for name, value in config.to_dict().items()
        if value != usual.get(name) and not _NOT_ARCHITECTURE.fullmatch(name)
    }


def _sized(stored: Fields, heads: int) -> Fields:
    """Return new values for the fields that hold a size or a source of noise."""
    numbers = _numbers(heads)
    fields: Fields = {}
    for name, value in stored.items():
        size = next((size for rule, size in numbers.items() if re.fullmatch(rule, name)), None)
        if name in _ALWAYS:
            fields[name] = _ALWAYS[name]
        elif _NOISE.search(name) and type(value) is float:
            fields[name] = 0.0
        elif size is None or _OF_TOKENS.fullmatch(name):
            continue
        elif (type(value) is int and value > 1) or (value is None and _NEEDED.fullmatch(name)):
            fields[name] = size
        elif isinstance(value, list):
            fields[name] = [size] * len(value)
    return fields


def _of_tokens(stored: Fields, tokens: Tokens | None) -> Fields:
    """Return the values of the fields that hold a vocabulary's size or a token id."""
    own = {name: value for name, value in stored.items() if _OF_TOKENS.fullmatch(name)}
    if tokens is None:
        return own
    fields: Fields = {}
    for name, value in own.items():
        if "vocab" not in name and value is not None:
            fields[name] = tokens.ids.get(name.partition("_")[0], tokens.other)
        elif type(value) is int and value > 1:
            fields[name] = tokens.size
        elif isinstance(value, list):
            fields[name] = [tokens.size] * len(value)
    return fields


def _rope_factors(stored: Fields) -> Fields:
    """Scaled RoPE may list a factor for each pair of a head's dimensions."""
    fields: Fields = {}
    for name in ("rope_parameters", "rope_scaling"):
        rope = stored.get(name) or {}
        share = (stored | rope).get("partial_rotary_factor") or 1
        pairs = int(HEAD * share) // 2
        if listed := {key: rope[key][:pairs] for key in rope if key in _ROPE_LISTS}:
            fields[name] = rope | listed
    return fields


def _fewer_layers(sized: Fields, stored: Fields, heads: int, repeats: int) -> Fields:
    """Return the fields that keep only the first layer of each kind, and two layers at least."""
    depths = {n: v for n, v in stored.items() if _DEPTH.fullmatch(n) and type(v) is int}
    depth = depths.get("num_hidden_layers") or max(depths.values(), default=0)
    lists = {name: value for name, value in sized.items() if isinstance(value, list | tuple)}
    numbered = {
        name: value
        for name, value in lists.items()
        if _LAYER_NUMBERS.fullmatch(name) and all(type(item) is int for item in value)
    }
    each = {n: v for n, v in lists.items() if len(v) == depth > 0 and n not in numbered}
    kinds = [
        [values[layer] for values in each.values() if type(values[layer]) is not float]
        + [layer in layers for layers in numbered.values()]
        for layer in range(depth)
    ]
    kept = sorted({kinds.index(kind) for kind in kinds}) or [0]
    kept = (kept if len(kept) > 1 else kept * 2) * repeats
    fields: Fields = {name: [values[layer] for layer in kept] for name, values in each.items()}
    for name, layers in numbered.items():
        # A list with an entry for every layer says which layer each shares weights with. In the
        # tiny model, each layer has its own.
        every = len(layers) == depth
        fields[name] = [new for new, old in enumerate(kept) if every or old in layers]
    if own := {int(at): values for at, values in (stored.get("per_layer_config") or {}).items()}:
        fields["per_layer_config"] = {
            new: own[old] | _sized(own[old], heads) | _related(own[old], heads)
            for new, old in enumerate(kept)
            if old in own
        }
    return fields | dict.fromkeys(depths, len(kept))


def _rope_by_axis(fields: Fields) -> Fields:
    """Return the field that shares a tiny head's RoPE frequencies among an image's three axes."""
    # transformers 5.0.0 renamed the field.
    name = "rope_parameters" if "rope_parameters" in fields else "rope_scaling"
    rope = fields.get(name) or {"rope_type": "default"}
    if "rope_type" not in rope and "type" not in rope:  # It has a table for each kind of layer.
        return {}
    pairs = int(HEAD * (fields | rope).get("partial_rotary_factor", 1)) // 2
    third = pairs // 3
    return {name: rope | {"mrope_section": [third, third, pairs - 2 * third]}}


def _other_mixers(fields: Fields, source: str) -> Fields:
    """Return the fields that give a hybrid model both attention and its other kind of layer.

    Its checkpoints have both, but its default config may have only one.
    """
    if "attn_layer_indices" in fields:
        return {"attn_layer_indices": [1]}
    kinds = set(fields.get("layer_types") or ())
    if "layer_types" not in fields or len(kinds) > 1 or not kinds <= set(_MIXERS):
        return {}
    known = [kind for kind in _MIXERS[:-1] if f'"{kind}"' in source]
    return {"layer_types": [known[0], _MIXERS[-1]]} if known else {}


def modeling_source(config: Any) -> str:
    """Return the source of the module that defines the config's model, or "" if there is none."""
    try:
        module = import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
        return inspect.getsource(module)
    except (ImportError, OSError):
        return ""


def _related(stored: Fields, heads: int) -> Fields:
    """Return the fields whose values must agree with other sizes."""
    fields: Fields = {}
    # A state-space layer widens its input, and then splits it over its heads.
    if expand := stored.get("mamba_expand", stored.get("expand")):
        head = r"mamba_(d_head|head_?dim)" + ("|head_dim" if "expand" in stored else "")
        fields = {name: expand * HEAD for name in stored if re.fullmatch(head, name)}
        if stored.get("mamba_d_ssm"):
            fields["mamba_d_ssm"] = expand * HEAD * heads
    if stored.get("num_key_value_heads") == 1:  # TP and Ulysses split the KV heads.
        fields["num_key_value_heads"] = heads
    if 0 < (stored.get("qk_nope_head_dim") or 0) < (stored.get("head_dim") or 0):
        # A latent attention head has a part with RoPE and a part without.
        fields["head_dim"] = 2 * HEAD
    if runs := stored.get("attention_types"):  # Each run is a list of kinds, and its repeat count.
        fields["attention_types"] = [[(runs[0][0] * 2)[:2], 1]]
    if languages := stored.get("languages"):
        fields["default_language"] = languages[0]
    return fields
