"""Ways to read a batch, and strategies and marks that several chapters share."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from seqcheck import reference

IGNORE = -100

multiples = st.none() | st.integers(1, 9)
max_lengths = st.integers(1, 9)
group_sizes = st.integers(2, 4)

long = pytest.mark.long


def on(argument, adapters, **marks):
    """Run a property on each adapter of a dict. A keyword marks the adapter of that name."""
    assert marks.keys() <= adapters.keys()
    cases = [pytest.param(f, id=name, marks=marks.get(name, ())) for name, f in adapters.items()]
    return pytest.mark.parametrize(argument, cases)


def known_fault(reason, raises=AssertionError):
    """Strict, so that a fix upstream is noticed."""
    return pytest.mark.xfail(reason=reason, raises=raises, strict=True)


def lists(batch):
    return {key: np.asarray(value).tolist() for key, value in batch.items() if value is not None}


def joined(rows, key="input_ids"):
    return [item for row in rows for item in row[key]]


def unpadded(batch, key="input_ids"):
    """Each row of a field, where `attention_mask` is 1."""
    rows = zip(np.asarray(batch[key]), np.asarray(batch["attention_mask"]), strict=True)
    return [values[mask == 1].tolist() for values, mask in rows]


def documents(values, offsets):
    return [values[start:end] for start, end in pairwise(offsets)]


def predictions(token_rows, label_rows):
    """What unshifted labels train: (a token, the token that it must predict), in order."""
    return [
        (int(token), int(label))
        for tokens, labels in zip(token_rows, label_rows, strict=True)
        for token, label in zip(tokens[:-1], labels[1:], strict=True)
        if label != IGNORE
    ]


def wanted_predictions(rows):
    return predictions([row["input_ids"] for row in rows], [row["labels"] for row in rows])


def with_advantages(rows):
    """A token's advantage is half its id, so it shows which token it belongs to. Padding's is 0."""
    return [row | {"advantages": [token / 2 for token in row["input_ids"]]} for row in rows]


def megatron_batch(rows, **options):
    """Rows with the keys, shapes and dtypes of Megatron's loaders, whose labels come shifted."""
    batch = reference.shift_labels(reference.collate_sft(rows, return_tensors="pt", **options))
    fields = {
        "tokens": batch["input_ids"],
        "labels": batch["shift_labels"],
        "loss_mask": (batch["shift_labels"] != IGNORE).float(),
        "position_ids": batch["position_ids"],
    }
    if "advantages" in batch:
        fields["advantages"] = batch["advantages"]
    for key in ("cu_seqlens", "cu_seqlens_padded"):
        if key in batch:
            fields[key] = batch[key][None]
    if "max_seqlen" in batch:
        fields["max_seqlen"] = torch.tensor([batch["max_seqlen"]], dtype=torch.int32)
    return fields


def with_causal_mask(batch):
    """Megatron's dense mask, [rows, 1, queries, keys], in which True means "may not attend"."""
    rows, width = batch["tokens"].shape
    return batch | {"attention_mask": torch.ones(rows, 1, width, width, dtype=torch.bool).triu(1)}
