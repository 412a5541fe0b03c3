"""The reference against TRL's and transformers' own collators and packer."""

from functools import cache

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from transformers import DataCollatorWithFlattening
from trl.data_utils import pack_dataset
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from seqcheck import reference

torch.set_num_threads(1)
datasets.disable_progress_bars()


def ids(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(2, 50_000, length).tolist() for length in lengths]


def sft(lengths):
    return [{"input_ids": row, "labels": row.copy()} for row in ids(lengths)]


def pairs():
    columns = (ids([512] * 32, 1), ids(range(1536, 1536 - 32 * 16, -16), 2), ids([1280] * 32, 3))
    return [
        dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), row, strict=True))
        for row in zip(*columns, strict=True)
    ]


MILLION = [1536, 2560] * 256
FLAT = {"padding_free": True}
WORK = {
    "trl_padded": (
        lambda: sft(range(2048, 1024, -16)),
        DataCollatorForLanguageModeling(0),
        reference.collate_sft,
        {},
    ),
    "trl_padding_free": (
        lambda: sft(MILLION),
        DataCollatorForLanguageModeling(0, **FLAT),
        reference.collate_sft,
        FLAT,
    ),
    "trl_dpo": (pairs, DataCollatorForPreference(0), reference.collate_preference, {}),
    "transformers_flattening": (
        lambda: sft(MILLION),
        DataCollatorWithFlattening(),
        reference.collate_sft,
        FLAT,
    ),
}


@cache
def rows_of(work):
    return WORK[work][0]()


@pytest.mark.parametrize("form", ["lists", "arrow", "numpy"])
@pytest.mark.parametrize("work", WORK)
def test_collate(compare, work, form):
    _, peer, collate, options = WORK[work]
    rows = peer_rows = given = rows_of(work)
    if form == "arrow":
        given = pa.Table.from_pylist(rows)
    elif form == "numpy":
        given = [{key: np.array(value) for key, value in row.items()} for row in rows]
        # The DPO collator joins with `+`, which adds arrays, so it can only be given lists.
        peer_rows = rows if work == "trl_dpo" else given

    def ours():
        return collate(given, return_tensors="pt", **options)

    mine, theirs = ours(), peer(peer_rows)
    shared = mine.keys() & theirs.keys()
    assert len(shared) == 3
    for key in shared:
        # transformers and TRL do not mask a padded row's first label. Nothing predicts it.
        assert torch.equal(mine[key][:, key == "labels" :], theirs[key][:, key == "labels" :])
    arrays = [value.numpy() for value in mine.values() if torch.is_tensor(value)]
    targets = {"lists": 12 if work == "transformers_flattening" else 10, "arrow": 40}
    peers = {"the library": (lambda: peer(peer_rows), targets.get(form))}
    if form == "arrow":
        peers["a plain copy"] = (lambda: [array.copy() for array in arrays], 1 / 3)
    compare(ours, **peers)


def test_pack(compare):
    lengths = np.random.default_rng(0).lognormal(5.5, 0.8, 100_000).clip(8, 3000).astype(np.int32)
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    table = pa.table(
        {"input_ids": pa.ListArray.from_arrays(offsets, np.arange(offsets[-1], dtype=np.int32))}
    )
    dataset = datasets.Dataset(table, fingerprint="benchmark")

    def ours():
        return reference.pack(table, max_length=2048, window=1000)

    def theirs():
        return pack_dataset(dataset, 2048, "bfd").data.table

    mine, packed = ours(), theirs()
    for name in ("input_ids", "seq_lengths"):
        a, b = (t.column(name).combine_chunks() for t in (mine, packed))
        assert np.array_equal(a.offsets, b.offsets) and np.array_equal(a.flatten(), b.flatten())
    compare(ours, rounds=5, TRL=(theirs, 5))
