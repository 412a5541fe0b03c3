"""The recipes of megatron.batch: load a micro-batch on each replica, and run `get_batch`."""

import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from torch.utils.data import default_collate

from seqcheck.targets.megatron.data import Messages, gpt_dataset, sft_dataset
from seqcheck.targets.megatron.entry import Batch, GetBatch, accepted, get_batch, stage_roles
from seqcheck.targets.recipe import Record


def pretraining_batch(
    record: Record, documents: list[list[int]], samples: int, blended: bool, **job: Any
) -> None:
    def load(args: Any, indices: range) -> Batch:
        mask = args.create_attention_mask_in_dataloader
        with tempfile.TemporaryDirectory() as folder:
            data = gpt_dataset(
                documents, folder, samples, args.seq_length, create_attention_mask=mask
            )
            if blended:  # As with several data paths. Each sample then carries a `dataset_id`.
                data = BlendedDataset([data], [1.0], len(data), data.config)
            batch: Batch = default_collate([data[index] for index in indices])
        return batch

    distribute_batch(record, load, **job)


def sft_batch(record: Record, samples: list[Messages], pad_for_cp: int, **job: Any) -> None:
    def load(args: Any, indices: range) -> Batch:
        data = sft_dataset(samples, None, args.seq_length, context_parallel_size=pad_for_cp)
        batch: Batch = default_collate([data[index] for index in indices])
        if args.hybrid_context_parallel:
            batch["local_cp_size"] = torch.tensor([job["ranks_per_sample"]], dtype=torch.int32)
        return batch

    distribute_batch(record, load, **job)


def distribute_batch(
    record: Record,
    load: Callable[[Any, range], Batch],
    arguments: dict[str, Any],
    hybrid_groups: bool,
    ranks_per_sample: int,
    mtp_before_last_stage: bool,
    as_int32: str | None,
    omit_mask: bool,
    get_batch: GetBatch = get_batch,
) -> None:
    """`arguments` are Megatron's own. `as_int32` and `omit_mask` imitate a custom loader."""
    args = SimpleNamespace(**arguments, pipeline_model_parallel_layout=None)
    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    virtual = args.virtual_pipeline_model_parallel_size
    if not parallel_state.model_parallel_is_initialized():
        start = parallel_state.initialize_model_parallel
        # Hybrid CP is called dynamic from 0.20.0.
        hybrid = accepted(start, dynamic_context_parallel=hybrid_groups)
        start(
            tp,
            pp,
            context_parallel_size=args.context_parallel_size,
            create_gloo_process_groups=False,
            **hybrid or {"hybrid_context_parallel": hybrid_groups},
        )
    parallel_state.set_virtual_pipeline_model_parallel_world_size(virtual)
    if mtp_before_last_stage:
        layers = [["decoder"] for _ in range(pp * (virtual or 1))]
        layers[0], layers[-2:] = ["embedding", "decoder"], [["decoder", "mtp"], ["loss"]]
        args.pipeline_model_parallel_layout = PipelineParallelLayerLayout(layers, pp)

    vp_stages = list(range(virtual)) if virtual else [None]
    roles = tuple(stage_roles(args, vp_stage) for vp_stage in vp_stages)
    pp_rank, rank_in_stage = divmod(dist.get_rank(), dist.get_world_size() // pp)
    replica, size = rank_in_stage // tp // ranks_per_sample, args.micro_batch_size
    record("place", (replica, roles))
    batch = None
    if rank_in_stage % tp == 0 and (args.sft or any(roles)):
        batch = load(args, range(replica * size, (replica + 1) * size))
        if pp_rank == 0:
            record("collated", batch)
        if as_int32:
            batch[as_int32] = batch[as_int32].int()
        if omit_mask:
            del batch["attention_mask"]
    for vp_stage in vp_stages:
        record("model_input", get_batch(iter([dict(batch)]) if batch else None, args, vp_stage))
