"""Packing examples into rows of at most `max_length` tokens."""

from bisect import bisect_left, insort
from collections import deque
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from seqcheck.core.fields import CARRIED
from seqcheck.reference.arguments import one_of, positive
from seqcheck.reference.collate import MASK_COLUMNS
from seqcheck.reference.columns import (
    Array,
    Column,
    Rows,
    carried,
    cells,
    column_names,
    is_arrow,
    offsets_of,
    spans,
)

PER_TOKEN_COLUMNS = ("input_ids", "labels", *MASK_COLUMNS)


def pack(
    rows: Rows,
    *,
    max_length: int,
    strategy: Literal["best_fit", "wrapped"] = "best_fit",
    overflow: Literal["cut", "split", "drop"] = "cut",
    window: int | None = None,
) -> Any:
    """Pack `input_ids`, with labels, masks and the like (clause 5). Other columns are left out.

    Best fit adds `seq_lengths`. `window` packs that many rows at a time, not all together. Arrow
    comes back as an Arrow table, and anything else as a list of dicts of arrays.

    >>> rows = [{"input_ids": [5]}, {"input_ids": [6, 7]}, {"input_ids": [8, 9]}]
    >>> [row["input_ids"].tolist() for row in pack(rows, max_length=3)]
    [[6, 7, 5], [8, 9]]
    """
    positive(max_length=max_length or 0, window=window)
    one_of("strategy", strategy, "best_fit", "wrapped")
    one_of("overflow", overflow, "cut", "split", "drop")
    ids = Column(rows, "input_ids")
    columns = [
        Column(rows, name).must_match(ids)
        for name in PER_TOKEN_COLUMNS
        if name in column_names(rows)
    ]
    step = window or max(len(ids.lengths), 1)
    if strategy == "wrapped":
        owners = np.arange(len(ids.lengths))
        starts = np.zeros_like(owners)
        counts = ids.lengths
        per_bin = None
        edges = offsets_of(counts)[np.append(owners[::step], len(owners))].tolist()
        firsts = [np.arange(a, b, max_length) for a, b in pairwise(edges)]
        bins = np.concatenate([*firsts, edges[-1:]])
    else:
        owners, starts, counts = _pieces(ids.lengths, max_length, overflow)
        order, per_bin = _best_fit(counts, owners // step, max_length)
        owners = owners[order]
        starts = starts[order]
        counts = counts[order]
        bins = offsets_of(counts)[per_bin]

    packed = {}
    for name in (field.name for field in CARRIED if field.name in column_names(rows)):
        kept = spans(offsets_of(ids.lengths)[owners] + starts, counts)
        packed[name] = np.split(carried(rows, name, ids.lengths)[kept], bins[1:-1])
    if is_arrow(rows):
        table = _as_table(rows, columns, (owners, starts, counts), bins, per_bin)
        for name, parts in packed.items():
            table = table.append_column(name, [parts[: len(table)]])
        return table
    for column in columns:
        out = np.empty(bins[-1], np.int64)
        column.copy(out, offsets_of(counts)[:-1], starts, counts, owners)
        packed[column.name] = np.split(out, bins[1:-1])
    if per_bin is not None:
        packed["seq_lengths"] = np.split(counts, per_bin[1:-1])
    return [{name: parts[i] for name, parts in packed.items()} for i in range(len(bins) - 1)]


def _pieces(lengths: Array, limit: int, overflow: str) -> tuple[Array, Array, Array]:
    """Return the row, start and length of each piece that fits a bin. Empty rows give none."""
    if overflow == "split":
        per_row = -(-lengths // limit)
    else:
        per_row = ((lengths > 0) & ((lengths <= limit) | (overflow == "cut"))).astype(np.int64)
    owners = np.repeat(np.arange(len(lengths)), per_row)
    starts = spans(np.zeros_like(per_row), per_row) * limit
    return owners, starts, np.minimum(lengths[owners] - starts, limit)


def _best_fit(counts: Array, windows: Array, limit: int) -> tuple[Array, Array]:
    """Return the pieces in the order of their bins, and the offsets of the bins in that order.

    Longest first, each piece goes to the bin with the least room that takes it; of several, to
    the one that has waited longest.
    """
    order = np.lexsort((-counts, windows))
    bins: list[int] = []
    opened = 0
    for lengths in np.split(counts[order], np.flatnonzero(np.diff(windows[order])) + 1):
        rooms: list[int] = []
        waiting: dict[int, deque[int]] = {}
        for length in lengths.tolist():
            at = bisect_left(rooms, length)
            if at == len(rooms):
                room = limit
                chosen = opened
                opened += 1
            else:
                room = rooms[at]
                queue = waiting[room]
                chosen = queue.popleft()
                if not queue:
                    del rooms[at], waiting[room]
            bins.append(chosen)
            room -= length
            if room in waiting:
                waiting[room].append(chosen)
            elif room:
                waiting[room] = deque((chosen,))
                insort(rooms, room)
    bin_of = np.array(bins, np.int64)
    return order[np.argsort(bin_of, kind="stable")], offsets_of(np.bincount(bin_of))


def _as_table(
    rows: Rows,
    columns: list[Column],
    pieces: tuple[Array, Array, Array],
    bins: Array,
    per_bin: Array | None,
) -> Any:
    """Return the bins as an Arrow table. Values keep their type, so none is widened."""
    import pyarrow as pa

    owners, starts, counts = pieces
    table = {}
    for column in columns:
        values = cells(rows, column.name).flatten()
        if per_bin is not None and len(counts):
            firsts = offsets_of(column.lengths)[owners] + starts
            flat = values.to_numpy(zero_copy_only=False)
            ends = (firsts + counts).tolist()
            parts = [flat[a:b] for a, b in zip(firsts.tolist(), ends, strict=True)]
            values = pa.array(np.concatenate(parts))
        table[column.name] = pa.LargeListArray.from_arrays(bins, values)
    if per_bin is not None:
        table["seq_lengths"] = pa.LargeListArray.from_arrays(per_bin, counts)
    return pa.table(table)
