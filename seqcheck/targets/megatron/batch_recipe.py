"""The recipe of megatron.batch: load a micro-batch on each replica, and run `get_batch`."""

from typing import Any

import torch

from seqcheck.targets.megatron.entry import BATCH_KEYS, GetBatch, get_batch, stage_roles
from seqcheck.targets.megatron.rank_setup import (
    job_arguments,
    load_samples,
    micro_batches,
    place_of,
    start_groups,
)
from seqcheck.targets.packed_params import with_params_as_fields
from seqcheck.targets.recipe import Record


def distribute_batch(
    record: Record,
    data: dict[str, Any],
    arguments: dict[str, Any],
    hybrid_groups: bool,
    ranks_per_sample: int,
    mtp_before_last_stage: bool,
    as_int32: str | None,
    omit_mask: bool,
    get_batch: GetBatch = get_batch,
) -> None:
    """Record a replica's micro-batch, and what `get_batch` gives each of this rank's stages.

    `as_int32` and `omit_mask` imitate a custom loader.
    """
    args = job_arguments(arguments, mtp_before_last_stage)
    start_groups(args, hybrid=hybrid_groups)
    virtual = args.virtual_pipeline_model_parallel_size
    vp_stages = list(range(virtual)) if virtual else [None]
    roles = tuple(stage_roles(args, vp_stage) for vp_stage in vp_stages)
    stage, peer, tp_rank = place_of(args)
    replica = peer // ranks_per_sample
    size = args.micro_batch_size
    record.place = (replica, roles)
    batch = None
    if tp_rank == 0 and (args.sft or any(roles)):
        samples = load_samples(args, data)
        (batch,) = micro_batches(samples[replica * size : (replica + 1) * size], size)
        if args.hybrid_context_parallel:
            batch["local_cp_size"] = torch.tensor([ranks_per_sample], dtype=torch.int32)
        if stage == 0:
            record.add_collated(batch)
        if as_int32:
            batch[as_int32] = batch[as_int32].int()
        if omit_mask:
            del batch["attention_mask"]
    for vp_stage in vp_stages:
        given = get_batch(iter([dict(batch)]) if batch else None, args, vp_stage)
        read = {key: given.get(key) for key in (*BATCH_KEYS, "packed_seq_params")}
        record.add_model_input(with_params_as_fields(read))
