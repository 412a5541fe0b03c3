"""Micro-batches from Megatron's real datasets, and the arguments of the job that reads them."""

import tempfile
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from torch.utils.data import default_collate

from seqcheck.targets.megatron.dataset_recipes import Messages, gpt_dataset, sft_dataset
from seqcheck.targets.megatron.entry import Batch
from seqcheck.trace.vocabulary import PAD


def job_arguments(arguments: dict[str, Any], mtp_before_last_stage: bool) -> Any:
    """`arguments` are Megatron's own."""
    args = SimpleNamespace(**arguments, pipeline_model_parallel_layout=None)
    if mtp_before_last_stage:
        pp, virtual = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size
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
    """With `both`, a sample has its boundaries without padding too, as a custom loader's may."""
    padding = {"context_parallel_size": pad_for_cp, "sequence_parallel_size": pad_for_tp}
    data = sft_dataset(packs, None, args.seq_length, **padding)
    samples = [data[index] for index in range(len(packs))]
    for sample in samples if both else ():
        before = torch.nn.functional.pad(sample["tokens"].ne(PAD).cumsum(0), (1, 0))
        padded = sample["cu_seqlens_padded"] = sample["cu_seqlens"]
        sample["cu_seqlens"] = before[padded].int()
    return samples


def micro_batches(samples: Sequence[Batch], size: int) -> list[Batch]:
    return [default_collate(samples[at : at + size]) for at in range(0, len(samples), size)]
