"""Megatron's real datasets over given tokens, and the recipes that read them."""

import copy
import json
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.datasets.utils import Split
from torch.utils.data import default_collate

from seqcheck.targets.recipe import Record
from seqcheck.trace.vocabulary import EOS, IGNORE, PAD

Messages = list[dict[str, str]]


class IdTokenizer:
    """What the datasets ask of a tokenizer. A message's text is its token ids."""

    eod = eos = EOS
    vocab_size = 1 << 30

    def __init__(self, pad: int | None) -> None:
        self.unique_identifiers = {"class": "IdTokenizer"}
        if pad is not None:
            self.pad = pad

    def tokenize_conversation(self, conversation: Messages, **_: Any) -> tuple[Any, Any]:
        parts = [np.array(message["content"].split(), np.int64) for message in conversation]
        trained = np.repeat(
            [message["role"] == "assistant" for message in conversation], list(map(len, parts))
        )
        trained[:1] = False  # A real template opens with a header, which is never a target.
        tokens = np.concatenate(parts)
        return tokens, np.where(trained, tokens, IGNORE)


def dataset_config(kind: Any, seq_length: int, pad: int | None, **settings: Any) -> Any:
    """Settings that this release lacks are left out."""
    off = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask")
    names = {field.name for field in fields(kind)}
    given = {k: v for k, v in (dict.fromkeys(off, False) | settings).items() if k in names}
    # With no blend named, no index is cached, so ranks share nothing on disk.
    return kind(random_seed=1, sequence_length=seq_length, tokenizer=IdTokenizer(pad), **given)


def gpt_dataset(
    documents: list[list[int]], folder: str, samples: int | None, *given: Any, **settings: Any
) -> Any:
    prefix = f"{folder}/data"
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.int32)
    add_documents(builder, documents)
    builder.finalize(f"{prefix}.idx")
    indices = np.arange(len(documents), dtype=np.int32)
    return open_gpt_dataset(prefix, indices, samples, *given, **settings)


def add_documents(builder: Any, documents: list[list[int]]) -> None:
    for document in documents:
        builder.add_item(torch.tensor(document))
        builder.end_document()


def open_gpt_dataset(
    prefix: str,
    indices: Any,
    samples: int | None,
    seq_length: int,
    pad: int | None = None,
    **settings: Any,
) -> Any:
    """A training split of so many samples; or, with None, one pass with a padded last sample."""
    config = dataset_config(
        GPTDatasetConfig, seq_length, pad, drop_last_partial_validation_sequence=False, **settings
    )
    indexed = GPTDataset.build_low_level_dataset(prefix, config)
    split = Split.train if samples else Split.valid
    return GPTDataset(indexed, prefix, indices, samples, split, config)


def sft_dataset(
    samples: list[Messages], folder: str | None, seq_length: int, pad: int = PAD, **settings: Any
) -> Any:
    """The samples are read back from a JSONL file in the folder, if there is one."""
    from megatron.training.datasets import sft_dataset as sft

    kind = getattr(sft, "SFTDatasetConfig", GPTDatasetConfig)
    config = dataset_config(kind, seq_length, pad, **settings)
    path, count = folder and f"{folder}/data.jsonl", len(samples)
    if path:
        Path(path).write_text("".join(json.dumps({"messages": line}) + "\n" for line in samples))
        samples = sft.SFTDataset.build_low_level_dataset(path, config)
    return sft.SFTDataset(samples, path, np.arange(count), count, Split.train, config)


def read_sft_dataset(
    record: Record, samples: list[Messages], first_reads: int, **settings: Any
) -> None:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or each load makes a web request.
    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = Path(folder)
        read_samples(record, sft_dataset(samples, folder, **settings), first_reads)


def read_samples(record: Record, unread: Any, first_reads: int) -> None:
    """Record each sample as an unused dataset gives it. If reading one of the first few samples
    beforehand changes any of them, record the changed ones instead."""
    indices = range(len(unread))
    batches = [default_collate([copy.copy(unread)[index]]) for index in indices]
    for first in indices[:first_reads]:
        dataset = copy.copy(unread)
        dataset[first]
        again = [default_collate([dataset[index]]) for index in indices]
        if not all(a[k].equal(b[k]) for a, b in zip(batches, again, strict=True) for k in a):
            batches = again
            break
    for batch in batches:
        record("collated", batch)
