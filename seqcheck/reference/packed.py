"""The metadata that describes a packed batch to attention and to state-space layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seqcheck.core.fields import CU_SEQLENS, PADDED_CU_SEQLENS
from seqcheck.reference.arguments import Batch, as_arrays, like
from seqcheck.reference.columns import Array


def boundaries(batch: Batch) -> Array | None:
    """Return the offsets at which documents start in memory, padding included, if there are any."""
    for key in (*PADDED_CU_SEQLENS.keys, *CU_SEQLENS.keys):
        if key in batch:
            return np.ravel(batch[key]).astype(np.int64)
    return None


def seq_idx(cu_seqlens: Sequence[int] | Array, total_tokens: int) -> Array:
    """Each position's document number, for Mamba. A tail is one more document (clause 14).

    >>> seq_idx([0, 3, 5], 8).tolist()
    [[0, 0, 0, 1, 1, 2, 2, 2]]
    """
    offsets = np.append(np.ravel(cu_seqlens), total_tokens)
    if offsets[0] != 0 or (np.diff(offsets) < 0).any():
        raise ValueError(
            f"cu_seqlens must rise from 0 to at most {total_tokens}, not {offsets[:-1].tolist()}"
        )
    return np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))[None]


def packed_seq_params(batch: Mapping[str, Any], *, total_tokens: int | None = None) -> Batch:
    """The arguments of Megatron's `PackedSeqParams` for a batch or a shard of one (clause 14).

    Lengths are Python ints, so that attention never waits on the device to read one.
    `total_tokens` adds `seq_idx`.

    >>> params = packed_seq_params({"cu_seqlens": [0, 3, 5], "cu_seqlens_padded": [0, 4, 8]})
    >>> params["cu_seqlens_q"].tolist(), params["max_seqlen_q"]
    ([0, 3, 5], 4)
    """
    arrays = as_arrays(batch)
    offsets = boundaries(arrays)
    if offsets is None:
        raise ValueError(f"the batch is not packed: it has no cu_seqlens, only {list(batch)}")
    padded = offsets.astype(np.int32) if "cu_seqlens_padded" in arrays else None
    params: Batch = {"qkv_format": "thd"}
    for role in ("q", "kv"):
        params[f"cu_seqlens_{role}"] = np.ravel(arrays.get("cu_seqlens", offsets)).astype(np.int32)
        params[f"cu_seqlens_{role}_padded"] = padded
        params[f"max_seqlen_{role}"] = int(np.diff(offsets).max(initial=0))
    if "local_cp_size" in arrays:
        params["local_cp_size"] = int(np.ravel(arrays["local_cp_size"])[0])
    if total_tokens is not None:
        params |= {"total_tokens": int(total_tokens), "seq_idx": seq_idx(offsets, total_tokens)}
    return like(params, batch)
