"""Collation. Lengths are cut first, so nothing wider than the result is ever allocated."""

from typing import Literal

import numpy as np

from seqcheck.core.fields import CARRIED
from seqcheck.reference.arguments import IGNORE, Batch, one_of, positive, returned
from seqcheck.reference.columns import (
    Array,
    Column,
    Rows,
    carried,
    cells,
    column_names,
    copy_spans,
    offsets_of,
)

TruncationMode = Literal["keep_start", "keep_end"]
PaddingSide = Literal["right", "left"]
MASK_COLUMNS = ("completion_mask", "assistant_masks")


def collate_sft(
    rows: Rows,
    *,
    pad_token_id: int = 0,
    max_length: int | None = None,
    truncation_mode: TruncationMode = "keep_start",
    padding_side: PaddingSide = "right",
    padding_free: bool = False,
    pad_to_multiple_of: int | None = None,
    pad_documents_to_multiple_of: int | None = None,
    return_tensors: Literal["np", "pt"] = "np",
) -> Batch:
    """Collate rows of `input_ids`, with optional `labels`, masks and `seq_lengths` (clauses 1-3).

    >>> batch = collate_sft([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}], padding_free=True)
    >>> batch["labels"].tolist(), batch["position_ids"].tolist(), batch["cu_seqlens"].tolist()
    ([[-100, 6, 7, -100, 9]], [[0, 1, 2, 0, 1]], [0, 3, 5])
    """
    positive(pad_documents_to_multiple_of=pad_documents_to_multiple_of)
    one_of("padding_side", padding_side, "right", "left")
    ids = Column(rows, "input_ids")
    names = column_names(rows)
    packed = "seq_lengths" in names
    if packed:
        owners, starts, counts = _packed_documents(Column(rows, "seq_lengths"), ids, max_length)
    else:
        starts, counts = _kept(ids.lengths, max_length, truncation_mode)
        owners = np.arange(len(counts))
    if pad_documents_to_multiple_of and not padding_free:
        raise ValueError("pad_documents_to_multiple_of needs padding_free=True")

    if padding_free:
        ends = offsets_of(_round_up(counts, pad_documents_to_multiple_of))
        shape = (1, _width(ends[-1:], pad_to_multiple_of))
        at = ends[:-1]
    else:
        filled = ids.lengths if packed else counts
        shape, at = _rectangle(filled, pad_to_multiple_of, padding_side)
        at = at[owners] + (starts if packed else 0)
    grid = _Grid(shape, at, counts)

    def read(column: Column, fill: int) -> Array:
        out = grid.blank(fill)
        column.must_match(ids).copy(out, at, starts, counts, owners if packed else None)
        return out

    input_ids = read(ids, pad_token_id)
    labels = (
        read(Column(rows, "labels"), IGNORE)
        if "labels" in names
        else grid.refill(input_ids, IGNORE)
    )
    for name in MASK_COLUMNS:
        if name in names:
            labels[read(Column(rows, name), 1) == 0] = IGNORE
    labels[at[counts > 0]] = IGNORE
    batch = {"input_ids": input_ids.reshape(shape), "labels": labels.reshape(shape)}
    if padding_free or packed:
        batch |= _boundaries(grid, joins_padding=bool(pad_documents_to_multiple_of))
    else:
        batch |= {"attention_mask": grid.mask(), "position_ids": grid.positions()}
    for field in (field for field in CARRIED if field.name in names):
        values = carried(rows, field.name, ids.lengths)
        out = np.full(grid.size, field.pad, values.dtype)
        copy_spans(out, at, values, offsets_of(ids.lengths)[owners] + starts, counts)
        batch[field.name] = out.reshape(shape)
    return returned(batch, return_tensors)


def collate_preference(
    rows: Rows,
    *,
    pad_token_id: int = 0,
    max_length: int | None = None,
    truncation_mode: TruncationMode = "keep_start",
    padding_side: PaddingSide = "right",
    pad_to_multiple_of: int | None = None,
    return_tensors: Literal["np", "pt"] = "np",
) -> Batch:
    """Collate `prompt_ids`, `chosen_ids` and `rejected_ids`: chosen rows, then rejected (clause 4).

    >>> pair = {"prompt_ids": [5, 6], "chosen_ids": [7, 8], "rejected_ids": [9]}
    >>> collate_preference([pair], max_length=3, truncation_mode="keep_end")["input_ids"].tolist()
    [[6, 7, 8], [5, 6, 9]]
    """
    sides = ("chosen_ids", "rejected_ids")
    batch = _prompted(
        rows, sides, pad_token_id, max_length, truncation_mode, padding_side, pad_to_multiple_of
    )
    return returned(batch, return_tensors)


def collate_unpaired(
    rows: Rows,
    *,
    pad_token_id: int = 0,
    max_length: int | None = None,
    truncation_mode: TruncationMode = "keep_start",
    padding_side: PaddingSide = "right",
    pad_to_multiple_of: int | None = None,
    return_tensors: Literal["np", "pt"] = "np",
) -> Batch:
    """Collate `prompt_ids`, `completion_ids` and a boolean `label`, as KTO takes them (clause 4).

    >>> row = {"prompt_ids": [5], "completion_ids": [6, 7], "label": False}
    >>> batch = collate_unpaired([row])
    >>> batch["completion_mask"].tolist(), batch["label"].tolist()
    ([[0, 1, 1]], [False])
    """
    sides = ("completion_ids",)
    batch = _prompted(
        rows, sides, pad_token_id, max_length, truncation_mode, padding_side, pad_to_multiple_of
    )
    return returned(batch | {"label": np.array(cells(rows, "label"), bool)}, return_tensors)


def _prompted(
    rows: Rows,
    names: tuple[str, ...],
    pad: int,
    max_length: int | None,
    mode: str,
    side: str,
    multiple: int | None,
) -> Batch:
    """Collate each prompt with each of the named completions, one block of rows for each name."""
    sides = [Column(rows, name) for name in names]
    prompt = Column(rows, "prompt_ids")
    one_of("padding_side", side, "right", "left")
    owners = np.concatenate([np.arange(len(prompt.lengths))] * len(sides))
    prompts = prompt.lengths[owners]
    starts, counts = _kept(prompts + np.concatenate([s.lengths for s in sides]), max_length, mode)
    of_prompt = np.minimum(np.maximum(prompts - starts, 0), counts)
    shape, at = _rectangle(counts, multiple, side)
    grid = _Grid(shape, at, counts)
    input_ids = grid.blank(pad)
    prompt.copy(input_ids, at, starts, of_prompt, owners)
    to = at + of_prompt
    skipped = np.maximum(starts - prompts, 0)
    rest = counts - of_prompt
    for index, completion in enumerate(sides):
        part = slice(index * len(prompt.lengths), (index + 1) * len(prompt.lengths))
        completion.copy(input_ids, to[part], skipped[part], rest[part])
    # A row's first token has nothing to be predicted from.
    unscored = np.minimum(np.maximum(of_prompt, 1), counts)
    return {
        "input_ids": input_ids.reshape(shape),
        "attention_mask": grid.mask(),
        "completion_mask": _Grid(shape, at + unscored, counts - unscored).mask(),
    }


def _kept(lengths: Array, max_length: int | None, mode: str) -> tuple[Array, Array]:
    """Return where the kept part of each example starts, and how long it is."""
    positive(max_length=max_length)
    one_of("truncation_mode", mode, "keep_start", "keep_end")
    counts = lengths if max_length is None else np.minimum(lengths, max_length)
    return (lengths - counts if mode == "keep_end" else np.zeros_like(lengths)), counts


def _packed_documents(
    seq_lengths: Column, ids: Column, max_length: int | None
) -> tuple[Array, Array, Array]:
    """Return each document's row, its start in that row, and its length."""
    counts = seq_lengths.flat()
    owners = np.repeat(np.arange(len(ids.lengths)), seq_lengths.lengths)
    totals = np.bincount(owners, counts, len(ids.lengths))
    if (counts < 0).any() or (totals != ids.lengths).any():
        raise ValueError("each row's seq_lengths must add up to its number of input_ids")
    if max_length is not None and ids.lengths.max(initial=0) > max_length:
        raise ValueError(
            f"a packed row has {ids.lengths.max()} tokens; pack to {max_length} instead"
        )
    return owners, offsets_of(counts)[:-1] - offsets_of(ids.lengths)[owners], counts


def _round_up(lengths: Array, multiple: int | None) -> Array:
    return np.asarray(lengths + -lengths % (multiple or 1))


def _width(lengths: Array, multiple: int | None) -> int:
    positive(pad_to_multiple_of=multiple)
    return int(_round_up(lengths, multiple).max(initial=0))


def _rectangle(lengths: Array, multiple: int | None, side: str) -> tuple[tuple[int, int], Array]:
    """Return the shape that holds rows of these lengths, and the flat cell at which each begins."""
    width = _width(lengths, multiple)
    at = np.arange(len(lengths)) * width
    return (len(lengths), width), (at + width - lengths if side == "left" else at)


class _Grid:
    """Spans of real tokens in a flat [rows, width] array; the gaps between them are padding."""

    def __init__(self, shape: tuple[int, int], at: Array, counts: Array) -> None:
        self.shape = shape
        self.at = at
        self.counts = counts
        self.size = shape[0] * shape[1]

    def blank(self, pad: int) -> Array:
        """Return a flat array of padding. It is left unfilled if the spans will cover it all."""
        if self.counts.sum() == self.size:
            return np.empty(self.size, np.int64)
        return np.full(self.size, pad, np.int64) if pad else np.zeros(self.size, np.int64)

    def refill(self, values: Array, pad: int) -> Array:
        out = self.blank(pad)
        copy_spans(out, self.at, values, self.at, self.counts)
        return out

    def mask(self) -> Array:
        """Return 1 for real cells and 0 for padding. Built as runs, each cell is written once."""
        edges = np.zeros(2 * len(self.at) + 2, np.int64)
        edges[1:-1:2] = self.at
        edges[2::2] = self.at + self.counts
        edges[-1] = self.size
        return (np.arange(len(edges) - 1) & 1).repeat(edges[1:] - edges[:-1]).reshape(self.shape)

    def positions(self) -> Array:
        out = self.blank(0)
        pattern = np.arange(self.counts.max(initial=0))
        copy_spans(out, self.at, pattern, np.zeros_like(self.at), self.counts)
        return out.reshape(self.shape)


def _boundaries(grid: _Grid, *, joins_padding: bool) -> Batch:
    """Return the positions, `cu_seqlens` and `max_seqlen` of packed documents.

    Padding is a segment of its own. With `joins_padding`, it extends the document before it.
    """
    real = grid.counts > 0
    at = grid.at[real]
    counts = grid.counts[real]
    rows = np.arange(grid.shape[0] + 1) * grid.shape[1]
    offsets = np.unique(np.concatenate([at, rows] if joins_padding else [at, at + counts, rows]))
    lengths = np.diff(offsets)
    batch = {
        "position_ids": _Grid(grid.shape, offsets[:-1], lengths).positions(),
        "cu_seqlens": (offsets_of(counts) if joins_padding else offsets).astype(np.int32),
        "max_seqlen": int(lengths.max(initial=0)),
    }
    return batch | ({"cu_seqlens_padded": offsets.astype(np.int32)} if joins_padding else {})
