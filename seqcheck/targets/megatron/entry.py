"""seqcheck's version of the `get_batch` in pretrain_gpt.py, a script that no wheel ships."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core import parallel_state, utils
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.multi_token_prediction import mtp_on_this_rank

Batch = dict[str, Any]
GetBatch = Callable[[Iterator[Batch] | None, Any, int | None], Batch]
"""Takes a data iterator, the job's arguments and a virtual stage. Returns the model's input."""

BOUNDARY_KEYS = ("cu_seqlens", "cu_seqlens_padded", "max_seqlen")
TOKEN_KEYS = ("tokens", "labels", "loss_mask", "position_ids", "attention_mask")
BATCH_KEYS = (*TOKEN_KEYS, "local_cp_size", *BOUNDARY_KEYS)


def broadcast_is_in_core() -> bool:
    """From 0.18.0 the TP broadcast is in Megatron-Core, and takes its settings as arguments."""
    return hasattr(utils, "get_batch_on_this_tp_rank")


def accepted(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Those of the arguments that this release's function has."""
    return {k: v for k, v in arguments.items() if k in inspect.signature(function).parameters}


def stage_roles(args: Any, vp_stage: int | None) -> frozenset[str]:
    """Whether this pipeline stage is the first, is the last, and has the MTP layers."""
    place = {"ignore_virtual": False, "vp_stage": vp_stage}
    layers = accepted(
        mtp_on_this_rank,
        config=args,
        layout=args.pipeline_model_parallel_layout,
        mtp_num_layers=args.mtp_num_layers,
        pp_group=parallel_state.get_pipeline_model_parallel_group(),
    )
    roles = {
        "first": parallel_state.is_pipeline_first_stage(**place),
        "last": parallel_state.is_pipeline_last_stage(**place),
        "mtp": mtp_on_this_rank(**layers, **place),
    }
    return frozenset(name for name, held in roles.items() if held)


def get_batch(loader: Iterator[Batch] | None, args: Any, vp_stage: int | None) -> Batch:
    """What pretrain_gpt.py gives the model, with the boundaries as attention will read them."""
    roles = stage_roles(args, vp_stage)
    if not roles and not args.sft:
        return {}
    batch = (batch_from_core if broadcast_is_in_core() else batch_before_0_18)(loader, args, roles)
    if batch.get("cu_seqlens") is None:
        return batch
    offsets = batch["cu_seqlens"].ravel()
    padded = None if batch.get("cu_seqlens_padded") is None else batch["cu_seqlens_padded"].ravel()
    longest = int(batch["max_seqlen"].max())
    params = PackedSeqParams(
        qkv_format="thd",
        **{f"cu_seqlens_{side}": offsets for side in ("q", "kv")},
        **{f"cu_seqlens_{side}_padded": padded for side in ("q", "kv")},
        **{f"max_seqlen_{side}": longest for side in ("q", "kv")},
    )
    read = (params.cu_seqlens_q, params.cu_seqlens_q_padded, params.max_seqlen_q)
    return {key: batch.get(key) for key in BATCH_KEYS} | dict(zip(BOUNDARY_KEYS, read, strict=True))


def batch_from_core(loader: Iterator[Batch] | None, args: Any, roles: frozenset[str]) -> Batch:
    hybrid = args.hybrid_context_parallel
    loaded: Batch = dict.fromkeys(BATCH_KEYS) | next(loader) if loader else {}
    loaded |= {key: loaded[key].cuda() for key in BATCH_KEYS if loaded.get(key) is not None}
    # Some of these were renamed in 0.19 and in 0.21, but their order has stayed.
    batch: Batch = utils.get_batch_on_this_tp_rank(
        loaded,
        args.sft,
        hybrid,
        args.create_attention_mask_in_dataloader,
        parallel_state.get_tensor_model_parallel_src_rank(),
        parallel_state.get_tensor_model_parallel_group(),
        args.context_parallel_size,
        parallel_state.get_tensor_model_parallel_rank(),
        args.micro_batch_size,
        args.seq_length,
        "mtp" in roles,
        args.pipeline_model_parallel_size,
        parallel_state.is_pipeline_first_stage(),
        parallel_state.is_pipeline_last_stage(),
    )
    if hasattr(utils, "flatten_batch_for_packed_sequences"):  # new in 0.19.0
        batch = utils.flatten_batch_for_packed_sequences(batch)
    if not roles:
        return {key: batch[key] for key in BOUNDARY_KEYS}
    # Hybrid CP is called dynamic from 0.20.0.
    groups = getattr(parallel_state, "get_dynamic_data_context_parallel_groups", None)
    groups = groups or parallel_state.get_hybrid_data_context_parallel_groups
    batch = utils.get_batch_on_this_cp_rank(
        batch, hybrid, parallel_state.get_context_parallel_group(), groups
    )
    return {key: batch.get(key) for key in BATCH_KEYS}


def batch_before_0_18(loader: Iterator[Batch] | None, args: Any, roles: frozenset[str]) -> Batch:
    from megatron.training import global_vars
    from megatron.training.utils import get_batch_on_this_tp_rank

    global_vars.set_args(args)
    batch: Batch = get_batch_on_this_tp_rank(loader, "mtp" in roles)
    metadata = {key: batch.pop(key, None) for key in (*BOUNDARY_KEYS, "local_cp_size")}
    if not roles:
        return metadata
    if metadata["cu_seqlens"] is None:
        batch = utils.get_batch_on_this_cp_rank(batch)
    else:
        batch, _ = utils.get_thd_batch_on_this_cp_rank(
            batch, metadata["cu_seqlens"][0], metadata["cu_seqlens_padded"], metadata["max_seqlen"]
        )
    return batch | metadata
