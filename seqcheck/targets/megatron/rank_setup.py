"""What each rank sets up for a Megatron job: process groups, arguments and micro-batches."""

import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from torch.utils.data import default_collate

from seqcheck.targets.megatron.dataset_recipes import (
    Messages,
    open_gpt_dataset,
    sft_dataset,
    write_after_filler,
)
from seqcheck.targets.megatron.entry import Batch
from seqcheck.targets.megatron.releases import accepted
from seqcheck.trace.vocabulary import PAD


def state_now() -> dict[str, Any]:
    return {name: value for name, value in vars(parallel_state).items() if name.isupper()}


UNSTARTED = state_now()
"""The globals of `parallel_state` before it has any process group."""


def start_job(arguments: dict[str, Any], *, hybrid: bool = False, for_model: bool = False) -> Any:
    """Put the job's process groups in force, and return Megatron's `args`.

    `for_model` also makes the groups of `on_one_rank`.
    """
    args = SimpleNamespace(**arguments, pipeline_model_parallel_layout=None)
    pp = args.pipeline_model_parallel_size
    virtual = args.virtual_pipeline_model_parallel_size
    embedding_stages = {0, pp - 1}
    if args.mtp_before_last_stage:
        layers = [["decoder"] for _ in range(pp * (virtual or 1))]
        layers[0] = ["embedding", "decoder"]
        layers[-2:] = [["decoder", "decoder", "mtp"], ["loss"]]
        args.pipeline_model_parallel_layout = PipelineParallelLayerLayout(layers, pp)
        if for_model:  # An MTP layer has a copy of the embedding, whose gradient joins the sum.
            embedding_stages.add(pp - 2)
    if for_model:
        groups_of(True)
    # Hybrid CP is called dynamic from 0.20.0.
    dynamic = accepted(parallel_state.initialize_model_parallel, dynamic_context_parallel=hybrid)
    state = groups_of(
        for_model,
        tuple(sorted(embedding_stages)),
        tensor_model_parallel_size=args.tensor_model_parallel_size,
        pipeline_model_parallel_size=pp,
        context_parallel_size=args.context_parallel_size,
        **(dynamic or {"hybrid_context_parallel": hybrid}),
    )
    vars(parallel_state).update(state)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(virtual)
    return args


@cache
def groups_of(for_model: bool, embedding_stages: Sequence[int] = (0,), **layout: int) -> Any:
    """Make a layout's process groups, and return the globals of `parallel_state` that hold them."""
    vars(parallel_state).update(UNSTARTED)
    create = parallel_state.create_group
    with patch.object(parallel_state, "create_group", create if for_model else once(create)):
        parallel_state.initialize_model_parallel(
            create_gloo_process_groups=False,
            get_embedding_ranks=lambda ranks: [ranks[stage] for stage in embedding_stages],
            **layout,
        )
    return state_now()


def once(create_group: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `create_group`, so that groups of the same ranks are one group.

    Megatron makes some 20 groups for each rank, and gloo gives each a thread that polls. Sharing is
    safe with no model, since all collectives then block.
    """
    made: dict[tuple[int, ...], Any] = {}

    def shared(ranks: list[int], *args: Any, **kwargs: Any) -> Any:
        if tuple(ranks) not in made:
            made[tuple(ranks)] = create_group(ranks, *args, **kwargs)
        return made[tuple(ranks)]

    return shared


def on_one_rank() -> Any:
    """Return a context in which Megatron sees no TP, PP or CP."""
    return patch.multiple(parallel_state, **groups_of(True))


def place_of(args: Any) -> tuple[int, int, int]:
    """Return this rank's pipeline stage, its index among the DP and CP ranks, and its TP rank."""
    per_stage = dist.get_world_size() // args.pipeline_model_parallel_size
    stage, rank_in_stage = divmod(dist.get_rank(), per_stage)
    return stage, *divmod(rank_in_stage, args.tensor_model_parallel_size)


def pretraining_samples(
    args: Any, documents: list[list[int]], count: int, blended: bool = False, **settings: Any
) -> list[Batch]:
    mask = args.create_attention_mask_in_dataloader
    with tempfile.TemporaryDirectory() as folder:
        prefix = f"{folder}/data"
        indices = range(write_after_filler(prefix, documents))
        data = open_gpt_dataset(
            prefix, indices, args.seq_length, count, create_attention_mask=mask, **settings
        )
        if blended:  # As with several data paths. Each sample then carries a `dataset_id`.
            data = BlendedDataset([data], [1.0], len(data), data.config)
        return [data[index] for index in range(count)]


def sft_samples(
    args: Any, packs: list[Messages], both: bool = False, **settings: Any
) -> list[Batch]:
    """Return SFTDataset's samples of the packs.

    With `both`, a sample has unpadded boundaries beside the padded ones, as a custom loader's may.
    """
    data = sft_dataset(packs, None, args.seq_length, **settings)
    samples = [data[index] for index in range(len(packs))]
    if both:
        for sample in samples:
            before = torch.nn.functional.pad(sample["tokens"].ne(PAD).cumsum(0), (1, 0))
            padded = sample["cu_seqlens_padded"] = sample["cu_seqlens"]
            sample["cu_seqlens"] = before[padded].int()
    return samples


def micro_batches(args: Any, data: dict[str, Any]) -> list[Batch]:
    """Return the micro-batches of all DP replicas."""
    samples = sft_samples(args, **data) if args.sft else pretraining_samples(args, **data)
    size = args.micro_batch_size
    return [default_collate(samples[at : at + size]) for at in range(0, len(samples), size)]
