"""Megatron's real datasets over given tokens, and the recipes that read them.

GPTDataset's documents can lie at any offset of the data file. The tokens before them are *filler*:
a hole in the .bin file, which Megatron's own builder indexes.
"""

import copy
import gc
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.datasets.utils import Split
from torch.utils.data import default_collate

from seqcheck.targets.megatron.megatron_releases import accepted
from seqcheck.targets.megatron.sparse import holes_are_free
from seqcheck.targets.recipe import Record
from seqcheck.trace.vocabulary import EOS, IGNORE, PAD

Messages = list[dict[str, str]]
LONGEST_FILLER = (1 << 31) - (1 << 24)
"""A filler document's limit. Its length is an int32, and a traced document may be joined on."""


class IdTokenizer:
    """The simplest tokenizer that the datasets accept. A message's text is its token ids."""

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
        trained[:1] = False  # A real template opens with a header, which is never a label.
        tokens = np.concatenate(parts)
        return tokens, np.where(trained, tokens, IGNORE)


def dataset_config(kind: Any, seq_length: int, pad: int | None, **settings: Any) -> Any:
    """Build a dataset config of this class, without the settings that this release lacks."""
    off = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask")
    given = accepted(kind, **dict.fromkeys(off, False) | settings)
    # With no blend named, no index is cached, so ranks share nothing on disk.
    return kind(random_seed=1, sequence_length=seq_length, tokenizer=IdTokenizer(pad), **given)


def open_gpt_dataset(
    prefix: str,
    indices: Any,
    seq_length: int,
    samples: int | None = None,
    pad: int | None = None,
    **settings: Any,
) -> Any:
    """Open a training split of so many samples or, given None, one pass with a padded end."""
    config = dataset_config(
        GPTDatasetConfig, seq_length, pad, drop_last_partial_validation_sequence=False, **settings
    )
    indexed = GPTDataset.build_low_level_dataset(prefix, config)
    split = Split.train if samples else Split.valid
    return GPTDataset(indexed, prefix, np.array(indices, np.int32), samples, split, config)


def sft_dataset(
    samples: list[Messages], folder: str | None, seq_length: int, pad: int = PAD, **settings: Any
) -> Any:
    """Build an SFTDataset. Given a folder, it reads the samples back from a JSONL file there."""
    from megatron.training.datasets import sft_dataset as sft

    kind = getattr(sft, "SFTDatasetConfig", GPTDatasetConfig)
    config = dataset_config(kind, seq_length, pad, **settings)
    path = folder and f"{folder}/data.jsonl"
    count = len(samples)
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
    """Record each sample as a dataset that was never read before gives it.

    If reading one of the first `first_reads` samples beforehand changes any sample, record the
    changed samples instead.
    """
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
        record.add_collated(batch)


def read_gpt_dataset(
    record: Record,
    documents: list[list[int]],
    first_reads: int,
    tokens_before: int,
    filler: str,
    token_dtype: str,
    merged: bool,
    **settings: Any,
) -> None:
    """Record the samples of documents that follow `tokens_before` tokens of filler."""
    with tempfile.TemporaryDirectory() as folder:
        prefix = f"{folder}/data"
        dtype = np.dtype(token_dtype).type
        write = partial(write_after_filler, prefix, dtype=dtype, merged=merged)
        if filler == "other_split":
            count = write(documents, tokens_before)
            indices = range(count - len(documents), count)
            read_samples(record, open_gpt_dataset(prefix, indices, **settings), first_reads)
            return
        # The sample index has a row for each sample, so only wide samples keep it small.
        size = sum(map(len, documents))
        width = 1 << max(16, size.bit_length(), tokens_before.bit_length() // 2)
        samples_before = -(-tokens_before // width)
        after: list[Any] = [np.zeros(width, np.int32)] if filler == "around" else []
        count = write(documents + after, samples_before * width, joined=True)
        # To read in file order, give the dataset the inverse of its own shuffle. The order does
        # not depend on the width, and the widest samples are the quickest to index.
        order = np.argsort(open_gpt_dataset(prefix, range(count), 1 << 30).document_index)
        dataset = open_gpt_dataset(prefix, order, **settings | {"seq_length": width})
        # The documents start a sample. Their last token is only a label, so one token fills none.
        if size < 2:
            return
        for index in np.flatnonzero(dataset.shuffle_index == samples_before):
            sample = {key: row[: size - 1] for key, row in dataset[index].items()}
            record.add_collated(default_collate([sample]))


def write_after_filler(
    prefix: str,
    documents: list[list[int]],
    tokens_before: int = 0,
    joined: bool = False,
    dtype: Any = np.int32,
    merged: bool = False,
) -> int:
    """Write a data file of filler and then the documents. Return how many documents it has.

    If `joined`, the last filler document and the first given one are one long document.
    """
    hole = tokens_before * np.dtype(dtype).itemsize
    if hole and not holes_are_free(hole):
        raise OSError(f"{tempfile.gettempdir()} cannot hold a sparse file of {hole} bytes.")
    whole = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    whole.data_file.seek(hole)
    # Merging copies a shard's .bin, and would fill a hole in it. So the hole is in the merged file.
    builder = IndexedDatasetBuilder(f"{prefix}-shard.bin", dtype=dtype) if merged else whole
    full, rest = divmod(tokens_before, LONGEST_FILLER)
    lengths = ([rest] if rest else []) + [LONGEST_FILLER] * full
    for number, length in enumerate(lengths, start=1):
        tokens: list[int] = []
        if joined and number == len(lengths):
            tokens, *documents = documents
        builder.add_document(tokens, [length + len(tokens)])
    for document in documents:
        builder.add_item(torch.tensor(document))
        builder.end_document()
    if merged:
        builder.finalize(f"{prefix}-shard.idx")
        whole.add_index(f"{prefix}-shard")
        gc.freeze()  # add_index collects garbage. Spare later calls a scan of what survived.
    whole.finalize(f"{prefix}.idx")
    return len(lengths) + len(documents)
