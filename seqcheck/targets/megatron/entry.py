"""seqcheck's version of the `get_batch` in pretrain_gpt.py, a script that no wheel ships."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state, utils
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.multi_token_prediction import mtp_on_this_rank

from seqcheck.targets.megatron.releases import (
    BROADCAST_IN_CORE,
    DYNAMIC_CP,
    FLATTENED_PACKS,
    accepted,
    has_trait,
)

Batch = dict[str, Any]
GetBatch = Callable[[Iterator[Batch] | None, Any, int | None], Batch]
"""Takes a data iterator, the job's arguments and a virtual stage. Returns the model's input."""

BOUNDARY_KEYS = ("cu_seqlens", "cu_seqlens_padded", "max_seqlen")
TOKEN_KEYS = ("tokens", "labels", "loss_mask", "position_ids", "attention_mask")
BATCH_KEYS = (*TOKEN_KEYS, "local_cp_size", *BOUNDARY_KEYS)


def stage_roles(args: Any, vp_stage: int | None) -> frozenset[str]:
    """Return which of the roles `first`, `last` and `mtp` this pipeline stage has."""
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
    """Return the model's input on this rank, as the entry script would."""
    roles = stage_roles(args, vp_stage)
    if not roles and not args.sft:
        return {}
    batch = (batch_from_core if has_trait(BROADCAST_IN_CORE) else batch_before_0_18)(
        loader, args, roles
    )
    return with_packed_seq_params(batch, args)


def with_packed_seq_params(batch: Batch, args: Any) -> Batch:
    """Return a packed batch with `packed_seq_params`, made as the entry scripts make them.

    The scripts read the first row of the boundaries, and prefer the padded ones.
    """
    if batch.get("cu_seqlens") is None or batch.get("packed_seq_params") is not None:
        return batch
    offsets, padded, local = (batch.get(key) for key in (*BOUNDARY_KEYS[:2], "local_cp_size"))
    padded = None if padded is None else torch.atleast_2d(padded)[0]
    offsets = torch.atleast_2d(offsets)[0] if padded is None else padded
    longest = int(torch.as_tensor(batch["max_seqlen"]).max())
    optional = accepted(
        PackedSeqParams,
        local_cp_size=None if local is None else int(local),
        cp_group=batch.get("dynamic_cp_group") or batch.get("hybrid_cp_group"),
        # Megatron derives `seq_idx` from this.
        total_tokens=int(offsets[-1]) if args.is_hybrid_model else None,
        tokens_per_sample=args.seq_length,
    )
    params = PackedSeqParams("thd", offsets, offsets, padded, padded, longest, longest, **optional)
    return batch | {"packed_seq_params": params}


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
    if has_trait(FLATTENED_PACKS):
        batch = utils.flatten_batch_for_packed_sequences(batch)
    # The padding cut moves the boundaries, so with that cut a middle stage must cut too.
    if not roles and not args.pad_in_cut:
        return {key: batch[key] for key in BOUNDARY_KEYS}
    if has_trait(DYNAMIC_CP):
        groups = parallel_state.get_dynamic_data_context_parallel_groups
    else:
        groups = parallel_state.get_hybrid_data_context_parallel_groups
    cp_group = parallel_state.get_context_parallel_group()
    if not args.pad_in_cut:
        batch = utils.get_batch_on_this_cp_rank(batch, hybrid, cp_group, groups)
        return batch
    from megatron.core.context_parallel import get_batches_on_this_cp_rank

    cut = get_batches_on_this_cp_rank(
        batch,
        "zigzag",
        hybrid,
        cp_group,
        (),
        groups,
        use_per_sequence_balancing=True,
        sequence_parallel=args.sequence_parallel,
        tp_group=parallel_state.get_tensor_model_parallel_group(),
        tokens_per_sample=args.seq_length,
    )
    return dict(cut.get_batch(), packed_seq_params=cut.get_packed_seq_params())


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
