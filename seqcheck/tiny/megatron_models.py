"""Tiny real Megatron models, with the same weights in every layout."""

from contextlib import nullcontext
from dataclasses import fields
from typing import Any
from unittest.mock import patch

import torch
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from torch.nn.utils import parameters_to_vector

LONGEST = 1 << 16


def stage_count(args: Any) -> Any:
    """Return the number of pipeline stages, virtual ones included, of a job or a config."""
    return args.pipeline_model_parallel_size * (args.virtual_pipeline_model_parallel_size or 1)


def tiny_config(args: Any, *, alone: bool = False) -> Any:
    """Return a config with a layer or two for each stage. `alone` leaves out the parallelism."""
    tp = args.tensor_model_parallel_size
    cp = args.context_parallel_size
    stages = stage_count(args)
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    copied = ["mtp_num_layers", "calculate_per_token_loss", "transformer_impl", "is_hybrid_model"]
    if not alone:
        copied += [
            "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size",
            "virtual_pipeline_model_parallel_size", "sequence_parallel",
            "pipeline_model_parallel_layout", "variable_seq_lengths",
        ]  # fmt: skip
    given = {
        "num_layers": 2 * stages if args.is_hybrid_model else max(stages, 2),
        "hidden_size": 16 * tp,
        "ffn_hidden_size": 16 * tp,
        "num_attention_heads": 2 * tp,
        "num_query_groups": tp,
        "mamba_num_heads": 2 * tp * cp,
        "mamba_num_groups": tp * cp,
        "mamba_head_dim": 8,
        "mamba_state_dim": 8,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "bf16": args.bf16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "finalize_model_grads_func": finalize_model_grads,
        **{name: getattr(args, name) for name in copied},
    }
    if given.get("virtual_pipeline_model_parallel_size"):  # Megatron's parser sets these too.
        given |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
    known = {field.name for field in fields(TransformerConfig)}
    return TransformerConfig(**{name: value for name, value in given.items() if name in known})


def tiny_chunks(args: Any, *, alone: bool = False) -> list[Any]:
    """Build this rank's part of the model: one chunk for each of its virtual stages."""
    config = tiny_config(args, alone=alone)
    virtual = config.virtual_pipeline_model_parallel_size
    uses_engine = args.transformer_impl != "local"
    if uses_engine:
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
    chunks = []
    for vp_stage in range(virtual) if virtual else [None]:
        common = {
            "vocab_size": args.padded_vocab_size,
            "max_sequence_length": LONGEST,
            "pre_process": parallel_state.is_pipeline_first_stage(False, vp_stage),
            "post_process": parallel_state.is_pipeline_last_stage(False, vp_stage),
            "share_embeddings_and_output_weights": True,
            "position_embedding_type": "rope",
            "vp_stage": vp_stage,
        }
        if args.is_hybrid_model:
            chunks.append(hybrid_chunk(config, None if uses_engine else layer, common))
            continue
        mtp = None
        if config.mtp_num_layers:
            mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, uses_engine, vp_stage)
        chunks.append(GPTModel(config, layer, mtp_block_spec=mtp, **common))
    return [chunk.to(config.params_dtype).to(args.device) for chunk in chunks]


def hybrid_chunk(config: Any, layer: Any, common: dict[str, Any]) -> Any:
    """Build a chunk of a hybrid model, in which each stage has a Mamba and an attention layer.

    Megatron's own spec needs TransformerEngine. Without that, the parts come from the GPT `layer`.
    """
    from megatron.core.models.hybrid import hybrid_block, hybrid_layer_specs, hybrid_model
    from megatron.core.ssm import mamba_layer, mamba_mixer

    stack = hybrid_layer_specs.hybrid_stack_spec
    if layer is not None:
        parts = layer.submodules
        attention = layer.submodules.self_attention.submodules
        linears = mamba_mixer.MambaMixerSubmodules(attention.linear_qkv, attention.linear_proj)
        mixer = ModuleSpec(mamba_mixer.MambaMixer, submodules=linears)
        mamba = mamba_layer.MambaLayerSubmodules(parts.input_layernorm, mixer, parts.self_attn_bda)
        kept = ("input_layernorm", "self_attention", "self_attn_bda")
        attending = type(parts)(**{name: getattr(parts, name) for name in kept})
        layers = hybrid_block.HybridStackSubmodules(
            mamba_layer=ModuleSpec(mamba_layer.MambaLayer, submodules=mamba),
            attention_layer=ModuleSpec(layer.module, submodules=attending),
        )
        if hasattr(layers, "final_norm"):  # The field is new in 0.21.0.
            layers.final_norm = parts.input_layernorm
        else:
            hybrid_block.TENorm = parts.input_layernorm
        stack = ModuleSpec(hybrid_block.HybridStack, submodules=layers)
    stages = stage_count(config)
    pattern = "|".join(["M*" * (config.num_layers // 2 // stages)] * stages)
    return hybrid_model.HybridModel(config, stack, hybrid_layer_pattern=pattern, **common)


def checkpoint_pieces(chunks: list[Any]) -> list[Any]:
    """Return the pieces of whole tensors that these chunks would write to a checkpoint."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    states = []
    for chunk in chunks:
        # Beside MTP's copy of the embedding, the head has a weight that nothing uses or saves.
        unused = chunk.mtp_process and not chunk.pre_process and hasattr(chunk, "output_layer")
        with patch.dict(chunk.output_layer._parameters, weight=None) if unused else nullcontext():
            states.append(chunk.sharded_state_dict(metadata={"dp_cp_group": group}))
    apply_factories(dict(enumerate(states)))
    return [piece for piece in nested_values(states) if isinstance(piece, ShardedTensor)]


def set_weights(chunks: list[Any], shapes: dict[str, tuple[int, ...]]) -> Any:
    """Set the chunks' weights so that they are slices of one fixed whole model.

    `shapes` are those of the whole model's tensors. Return each element's *place*: its index in all
    those tensors laid end to end. An element that is in no checkpoint is unused, and has -1.
    """
    sizes = [torch.Size(shape).numel() for shape in shapes.values()]
    numbers = dict(zip(shapes, torch.arange(sum(sizes)).split(sizes), strict=True))
    values = 0.2 * torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0))
    for name in shapes:
        if "norm" in name:
            values[numbers[name]] += 1
    parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
    own = [parameter.data for parameter in parameters]
    for parameter in parameters:
        parameter.data = torch.full(parameter.shape, -1.0, dtype=torch.float64)
    # A checkpoint's pieces are views of the parameters.
    for piece in checkpoint_pieces(chunks):
        lengths = (*[1] * piece.prepend_axis_num, *piece.local_shape)
        part = tuple(slice(at, at + n) for at, n in zip(piece.global_offset, lengths, strict=True))
        piece.data.detach().copy_(
            numbers[piece.key].view(shapes[piece.key])[part].reshape(piece.local_shape)
        )
    places = parameters_to_vector(parameters).long().numpy()
    for parameter, data in zip(parameters, own, strict=True):
        parameter.data = data.copy_(values[parameter.long()])
    return places
