"""Cutting a batch along the sequence for context parallelism and Ulysses, and undoing the cut."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from seqcheck.core.fields import ATTENTION_MASK, BY_KEY, TOKENS
from seqcheck.core.layout import Layout
from seqcheck.reference.arguments import Batch, as_arrays, like, one_of
from seqcheck.reference.columns import Array, spans
from seqcheck.reference.loss import shift_labels
from seqcheck.reference.packed import boundaries

Cut = Literal["zigzag", "per_document", "contiguous"]


def shard_columns(
    width: int,
    layout: Layout,
    rank: int,
    *,
    cut: Cut = "zigzag",
    cu_seqlens: Sequence[int] | Array | None = None,
    local_cp_size: int | None = None,
) -> Array:
    """The columns that a rank holds: its part of the CP cut, then its Ulysses part (clauses 9-11).

    >>> shard_columns(8, Layout(cp=2), 0).tolist()
    [0, 1, 6, 7]
    >>> shard_columns(8, Layout(cp=2), 0, cut="per_document", cu_seqlens=[0, 4, 8]).tolist()
    [0, 3, 4, 7]
    """
    index, size = _cp_place(layout, rank, local_cp_size)
    columns = spans(*_chunks(width, index, size, layout.sp, cut, cu_seqlens))
    return np.split(columns, layout.sp)[layout.coordinates(rank).sp]


def shard(batch: Mapping[str, Any], layout: Layout, rank: int, *, cut: Cut = "zigzag") -> Batch:
    """A rank's part of a batch. Labels are shifted, and positions given, before the cut.

    Boundaries stay whole. A `local_cp_size` in the batch selects hybrid CP.

    >>> part = shard({"input_ids": [[5, 6, 7, 8]], "labels": [[5, 6, 7, 8]]}, Layout(sp=2), 0)
    >>> part["input_ids"].tolist(), part["shift_labels"].tolist(), part["position_ids"].tolist()
    ([[5, 6]], [[6, 7]], [[0, 1]])
    """
    whole = as_arrays(shift_labels(batch))
    shape = _shape(whole)
    if shape is None:
        return like(whole, batch)
    if "position_ids" not in whole and whole.keys() & TOKENS.keys:
        whole["position_ids"] = _positions(whole, shape)
    columns = _columns(whole, shape, layout, rank, cut)
    part = dict(whole)
    for key, axis in _axes(whole, shape[1]).items():
        part[key] = whole[key].take(columns, axis=axis)
    return like(part, batch)


def unshard(
    shards: Mapping[int, Mapping[str, Any]], layout: Layout, *, cut: Cut = "zigzag"
) -> Batch:
    """The inverse of `shard`, given the shard of every rank that shares the batch, by rank.

    >>> layout, batch = Layout(cp=2), {"tokens": [[5, 6, 7, 8]]}
    >>> unshard({rank: shard(batch, layout, rank) for rank in (0, 1)}, layout)["tokens"].tolist()
    [[5, 6, 7, 8]]
    """
    if not shards:
        raise ValueError("there are no shards to put together")
    parts = {rank: as_arrays(part) for rank, part in shards.items()}
    some_rank, first = next(iter(parts.items()))
    local = _shape(first)
    if local is None:
        return like(first, shards[some_rank])
    size = _cp_place(layout, some_rank, _local_cp_size(first))[1] * layout.sp
    shape = (local[0], local[1] * size)
    whole = dict(first)
    axes = _axes(first, local[1])
    for key, axis in axes.items():
        whole[key] = np.empty(
            (*first[key].shape[:axis], shape[1], *first[key].shape[axis + 1 :]), first[key].dtype
        )
    filled = np.zeros(shape[1], bool)
    for rank, part in parts.items():
        columns = _columns(part, shape, layout, rank, cut)
        filled[columns] = True
        for key, axis in axes.items():
            whole[key][(slice(None),) * axis + (columns,)] = part[key]
    if not filled.all():
        raise ValueError(
            f"ranks {sorted(parts)} do not hold column {filled.argmin()}; pass all {size} shards"
        )
    return like(whole, shards[some_rank])


def _shape(batch: Batch) -> tuple[int, int] | None:
    """Return the [rows, width] of the per-token fields, if any. A mask may have other axes."""
    shapes = {
        key: np.shape(batch[key])
        for key, field in BY_KEY.items()
        if key in batch and field.sharded and field is not ATTENTION_MASK
    }
    if not shapes:
        return None
    rows, width = max(shape if len(shape) == 2 else (0, 0) for shape in shapes.values())
    if not all(
        BY_KEY[key].fits(shape, (rows, width))
        and (len(shape) > 1 or BY_KEY[key].per == "token or row")
        for key, shape in shapes.items()
    ):
        raise ValueError(f"per-token fields must share one [rows, width] shape, not {shapes}")
    return rows, width


def _axes(batch: Batch, width: int) -> dict[str, int]:
    """Return the sequence axis of each field that has one. A dense mask is cut by query rows."""
    axes = {}
    for key, value in batch.items():
        field = BY_KEY.get(key)
        dimensions = np.ndim(value)
        if field is ATTENTION_MASK:
            axis = 2 if dimensions == 4 else 1
        else:
            axis = max(dimensions - 1, 1) if field else 1
        if (not field or field.sharded) and dimensions > axis and value.shape[axis] == width:
            axes[key] = axis
    return axes


def _positions(batch: Batch, shape: tuple[int, int]) -> Array:
    offsets = boundaries(batch)
    if offsets is not None and offsets[-1] == shape[0] * shape[1]:
        return spans(np.zeros_like(offsets[1:]), np.diff(offsets)).reshape(shape)
    if np.shape(batch.get("attention_mask", 0)) == shape:
        return np.asarray(np.cumsum(batch["attention_mask"] != 0, axis=1) - 1).clip(min=0)
    return np.tile(np.arange(shape[1]), (shape[0], 1))


def _local_cp_size(batch: Batch) -> int | None:
    return int(np.ravel(batch["local_cp_size"])[0]) if "local_cp_size" in batch else None


def _columns(batch: Batch, shape: tuple[int, int], layout: Layout, rank: int, cut: Cut) -> Array:
    if cut == "per_document" and shape[0] != 1:
        raise ValueError(
            f"a per_document cut needs one flat row, not {shape[0]}; use padding_free=True"
        )
    return shard_columns(
        shape[1],
        layout,
        rank,
        cut=cut,
        cu_seqlens=boundaries(batch),
        local_cp_size=_local_cp_size(batch),
    )


def _cp_place(layout: Layout, rank: int, local_cp_size: int | None) -> tuple[int, int]:
    """Return a rank's index in its CP group, and that group's size."""
    here = layout.coordinates(rank)
    if local_cp_size is None:
        return here.cp, layout.cp
    if local_cp_size < 1 or layout.dp * layout.cp % local_cp_size:
        raise ValueError(
            f"local_cp_size={local_cp_size} does not divide the {layout.dp * layout.cp} DP x "
            "CP ranks"
        )
    return (here.dp * layout.cp + here.cp) % local_cp_size, local_cp_size


def _chunks(
    width: int, index: int, size: int, sp: int, cut: Cut, cu_seqlens: Sequence[int] | Array | None
) -> tuple[Array, Array]:
    """Return the starts and lengths of the chunks that CP rank `index` of `size` holds."""
    one_of("cut", cut, "zigzag", "per_document", "contiguous")
    parts = size if cut == "contiguous" or size == 1 else 2 * size
    multiple = int(np.lcm(parts, size * sp))
    if width % multiple:
        raise ValueError(
            f"cutting {width} columns {size * sp} ways ({cut}) would lose tokens; "
            f"pad to {width + -width % multiple}, a multiple of {multiple}"
        )
    offsets = np.array([0, width])
    if cut == "per_document":
        if cu_seqlens is None:
            raise ValueError("a per_document cut needs cu_seqlens")
        offsets = np.asarray(cu_seqlens, np.int64).ravel()
        if offsets[0] != 0 or offsets[-1] != width or (np.diff(offsets) < 0).any():
            raise ValueError(
                f"cu_seqlens must rise from 0 to the width, {width}, not {offsets.tolist()}"
            )
    lengths = np.diff(offsets)
    if (uneven := lengths % parts != 0).any():
        document = uneven.argmax()
        length = lengths[document]
        raise ValueError(
            f"cutting document {document}, of {length} tokens, {size} ways would lose tokens; "
            f"pad it to {length + -length % parts}, a multiple of {parts}"
        )
    chunk = lengths // parts
    mine = np.array([index] if parts == size else [index, parts - 1 - index])
    return (offsets[:-1, None] + chunk[:, None] * mine).ravel(), np.repeat(chunk, len(mine))
