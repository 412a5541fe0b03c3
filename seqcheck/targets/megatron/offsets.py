"""The recipe that reads GPTDataset, with the documents at any offset of its data file.

The tokens before them are filler: a hole in the .bin file, which Megatron's own builder indexes.
"""

import gc
import tempfile
from functools import partial
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from torch.utils.data import default_collate

from seqcheck.targets.megatron.dataset_recipes import add_documents, open_gpt_dataset, read_samples
from seqcheck.targets.megatron.sparse import holes_are_free
from seqcheck.targets.recipe import Record

LONGEST_FILLER = (1 << 31) - (1 << 24)
"""An index holds each length as an int32, and a traced document may be added to this one."""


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
    with tempfile.TemporaryDirectory() as folder:
        prefix, dtype = f"{folder}/data", np.dtype(token_dtype).type
        write = partial(write_after_filler, prefix, dtype=dtype, merged=merged)
        if filler == "other_split":
            count = write(documents, tokens_before, joined=False)
            indices = np.arange(count - len(documents), count, dtype=np.int32)
            read_samples(record, open_gpt_dataset(prefix, indices, None, **settings), first_reads)
            return
        # The sample index has a row for each sample, so only wide samples keep it small.
        size = sum(map(len, documents))
        width = 1 << max(16, size.bit_length(), tokens_before.bit_length() // 2)
        samples_before = -(-tokens_before // width)
        after: list[Any] = [np.zeros(width, np.int32)] if filler == "around" else []
        count = write(documents + after, samples_before * width, joined=True)
        dataset = in_file_order(prefix, count, **settings | {"seq_length": width})
        # The documents start a sample. Their last token is only a label, so one token fills none.
        for index in np.flatnonzero(dataset.shuffle_index == samples_before) if size > 1 else ():
            sample = {key: row[: size - 1] for key, row in dataset[index].items()}
            record("collated", default_collate([sample]))


def write_after_filler(
    prefix: str,
    documents: list[list[int]],
    tokens_before: int,
    joined: bool,
    dtype: Any,
    merged: bool,
) -> int:
    """Returns how many documents the file has. If `joined`, the last filler document and the first
    given one are one long document."""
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
    add_documents(builder, documents)
    if merged:
        builder.finalize(f"{prefix}-shard.idx")
        whole.add_index(f"{prefix}-shard")
        gc.freeze()  # add_index collects garbage. The next need not go through what survived.
    whole.finalize(f"{prefix}.idx")
    return len(lengths) + len(documents)


def in_file_order(prefix: str, count: int, **settings: Any) -> Any:
    """A GPTDataset that is given its documents in the order that its own shuffle undoes."""
    # The order does not depend on the width, and the widest samples are the quickest to index.
    shuffled = open_gpt_dataset(prefix, np.arange(count, dtype=np.int32), None, 1 << 30)
    indices = np.argsort(shuffled.document_index).astype(np.int32)
    return open_gpt_dataset(prefix, indices, None, **settings)
