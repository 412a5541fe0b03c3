"""What each rank sets up for a Megatron job: process groups, arguments and micro-batches."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from torch.utils.data import default_collate

from seqcheck.targets.megatron.dataset_recipes import Messages, gpt_dataset, sft_dataset
from seqcheck.targets.megatron.entry import Batch
from seqcheck.targets.megatron.releases import accepted
from seqcheck.trace.vocabulary import PAD

STATES: dict[str, dict[str, Any]] = {}
"""The saved globals of `parallel_state`, by use. Groups are made only once in a process."""


def start_groups(args: Any, *, hybrid: bool = False, for_model: bool = False) -> None:
    """Put the layout's process groups in force. `for_model` also makes those of `on_one_rank`."""
    start = parallel_state.initialize_model_parallel
    pp = args.pipeline_model_parallel_size
    # An MTP layer has a copy of the embedding, so its stage joins the group that sums those.
    early_mtp = for_model and args.pipeline_model_parallel_layout is not None
    stages = sorted({0, pp - 2, pp - 1} if early_mtp else {0, pp - 1})
    layout = {
        "tensor_model_parallel_size": args.tensor_model_parallel_size,
        "pipeline_model_parallel_size": pp,
        "context_parallel_size": args.context_parallel_size,
        "get_embedding_ranks": lambda ranks: [ranks[stage] for stage in stages],
        # Hybrid CP is called dynamic from 0.20.0.
        **(accepted(start, dynamic_context_parallel=hybrid) or {"hybrid_context_parallel": hybrid}),
    }
    if not STATES:
        STATES["none"] = state_now()
    for use, given in {**({"alone": {}} if for_model else {}), str(stages): layout}.items():
        if use not in STATES:
            vars(parallel_state).update(STATES["none"])
            create = parallel_state.create_group
            with patch.object(
                parallel_state, "create_group", create if for_model else once(create)
            ):
                start(create_gloo_process_groups=False, **given)
            STATES[use] = state_now()
    vars(parallel_state).update(STATES[str(stages)])
    virtual = args.virtual_pipeline_model_parallel_size
    parallel_state.set_virtual_pipeline_model_parallel_world_size(virtual)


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


def state_now() -> dict[str, Any]:
    return {name: value for name, value in vars(parallel_state).items() if name.isupper()}


@contextmanager
def on_one_rank() -> Iterator[None]:
    """Within the block, make Megatron see no TP, PP or CP."""
    with patch.multiple(parallel_state, **STATES["alone"]):
        yield


def place_of(args: Any) -> tuple[int, int, int]:
    """Return this rank's pipeline stage, its index among the DP and CP ranks, and its TP rank."""
    per_stage = dist.get_world_size() // args.pipeline_model_parallel_size
    stage, rank_in_stage = divmod(dist.get_rank(), per_stage)
    return stage, *divmod(rank_in_stage, args.tensor_model_parallel_size)


def job_arguments(arguments: dict[str, Any], mtp_before_last_stage: bool) -> Any:
    """Return Megatron's `args`, with a pipeline layout if MTP comes before the last stage."""
    args = SimpleNamespace(**arguments, pipeline_model_parallel_layout=None)
    if mtp_before_last_stage:
        pp = args.pipeline_model_parallel_size
        virtual = args.virtual_pipeline_model_parallel_size
        layers = [["decoder"] for _ in range(pp * (virtual or 1))]
        layers[0] = ["embedding", "decoder"]
        layers[-2:] = [["decoder", "decoder", "mtp"], ["loss"]]
        args.pipeline_model_parallel_layout = PipelineParallelLayerLayout(layers, pp)
    return args


def pretraining_samples(
    args: Any, documents: list[list[int]], count: int, blended: bool = False, **settings: Any
) -> list[Batch]:
    mask = args.create_attention_mask_in_dataloader
    with tempfile.TemporaryDirectory() as folder:
        data = gpt_dataset(
            documents, folder, count, args.seq_length, create_attention_mask=mask, **settings
        )
        if blended:  # As with several data paths. Each sample then carries a `dataset_id`.
            data = BlendedDataset([data], [1.0], len(data), data.config)
        return [data[index] for index in range(count)]


def sft_samples(
    args: Any, packs: list[Messages], pad_for_cp: int, pad_for_tp: int = 0, both: bool = False
) -> list[Batch]:
    """Return SFTDataset's samples of the packs.

    With `both`, a sample has unpadded boundaries beside the padded ones, as a custom loader's may.
    """
    padding = {"context_parallel_size": pad_for_cp, "sequence_parallel_size": pad_for_tp}
    data = sft_dataset(packs, None, args.seq_length, **padding)
    samples = [data[index] for index in range(len(packs))]
    if both:
        for sample in samples:
            before = torch.nn.functional.pad(sample["tokens"].ne(PAD).cumsum(0), (1, 0))
            padded = sample["cu_seqlens_padded"] = sample["cu_seqlens"]
            sample["cu_seqlens"] = before[padded].int()
    return samples


def load_samples(args: Any, data: dict[str, Any]) -> list[Batch]:
    return sft_samples(args, **data) if args.sft else pretraining_samples(args, **data)


def micro_batches(samples: Sequence[Batch], size: int) -> list[Batch]:
    return [default_collate(samples[at : at + size]) for at in range(0, len(samples), size)]
