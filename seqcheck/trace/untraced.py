"""A real batch, with as much of its structure as its own fields prove.

Nothing says which example a token came from, and without a mask nothing says which cells are
padding. So a cell counts as real only on evidence, and rules judge those cells alone.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from seqcheck.core.fields import BY_KEY, TOKENS, unnamed
from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.policy import Policy
from seqcheck.trace.batch import Batch
from seqcheck.trace.grid import Fields, read


@dataclass(frozen=True, kw_only=True)
class Context:
    """What is known about a batch besides its fields."""

    policy: Policy
    sharded: bool | None = None
    pad_token_id: int | None = None
    attention: str | None = "sdpa"
    """The transformers backend that will read it, or None for a model of another library."""
    cache: bool = False


class UntracedBatch(Batch):
    def __init__(self, fields: Fields, context: Context, stride: int = 0) -> None:
        super().__init__(fields, context.policy)
        self.context = context
        self.stride = stride
        """Elements from one row of tokens to the next, in the allocation behind them."""

    @cached_property
    def real(self) -> Array:
        """The cells that are surely no padding."""
        if self.mask is not None:
            return self.mask.astype(bool)
        if self.has_targets:
            real = self.live.copy()
            if not self.fields.shifted:
                real[1:] |= self.live[:-1]
            return real
        # Padding repeats one id at an end of its row.
        tokens = self.fields.tokens
        after = np.logical_or.accumulate(tokens != tokens[:, :1], axis=1)
        before = np.logical_or.accumulate((tokens != tokens[:, -1:])[:, ::-1], axis=1)[:, ::-1]
        return np.ravel(after & before)

    @cached_property
    def is_shard(self) -> bool:
        """True if it may be a CP or SP shard. Shards come with their labels already shifted."""
        if self.context.sharded is not None:
            return self.context.sharded
        offsets = self.fields.offsets.values()
        whole = any(ends.size and ends.max() <= self.tokens.size for ends in offsets)
        return self.fields.shifted and not whole

    @cached_property
    def declared(self) -> dict[str, Array]:
        """For each field that marks boundaries, the cells at which it starts a document."""
        marks = dict(self.declared_starts)
        if self.fields.positions is not None:
            # A fall to anywhere but the origin comes from sharding, or breaks positions-correct.
            marks["position_ids"] = self.fields.positions.ravel() == self.policy.first_position
        # A shard carries the offsets of the whole batch.
        return {
            key: np.flatnonzero(starts)
            for key, starts in marks.items()
            if not (self.is_shard and key.startswith("cu_"))
        }

    @cached_property
    def row_starts(self) -> Array:
        return np.arange(0, self.tokens.size, self.width)

    @cached_property
    def segments(self) -> Array:
        """The first cell of each segment: a row, a document by any field, or some padding."""
        return np.unique(np.concatenate([self.row_starts, *self.declared.values()]))

    @cached_property
    def padding(self) -> Array:
        return np.zeros(self.tokens.size, bool) if self.mask is None else ~self.real

    @cached_property
    def is_flat(self) -> bool:
        return self.rows == 1 and len(self.segments) > 1

    @cached_property
    def lengths(self) -> Array:
        ends = np.searchsorted(self.cells, np.append(self.segments[1:], self.tokens.size))
        counts = np.diff(ends, prepend=0)
        if self.mask is None and self.fields.positions is not None and self.cells.size:
            # Without a mask, a prompt is not known to be real, but it lies before its targets.
            return np.asarray((self.cells[ends - 1] + 1 - self.segments)[counts > 0])
        return np.asarray(counts[counts > 0])

    def per_segment(self, flags: Array) -> Array:
        """Whether each segment has any of the flagged cells."""
        return np.logical_or.reduceat(flags, self.segments)

    def splits_in_rows(self, starts: Array) -> Array:
        """Return the real cells that these starts part from an earlier one in the same row."""
        after = np.unique(np.searchsorted(self.cells, starts))
        after = after[(after > 0) & (after < len(self.cells))]
        cells: Array = self.cells[after]
        same_row: Array = cells // self.width == self.cells[after - 1] // self.width
        return cells.compress(same_row)


def _has_unshifted_labels(arrays: Mapping[str, Array]) -> bool:
    """True for torchtune's `tokens` and `labels`, which look like Megatron's but are unshifted."""
    tokens = arrays.get("tokens")
    labels = arrays.get("labels")
    if tokens is None or labels is None or "loss_mask" in arrays or tokens.shape != labels.shape:
        return False
    return bool((labels == tokens)[labels >= 0].all())


def _is_readable(key: str, value: Any, tokens: Any) -> bool:
    """False for a dense or block mask, which is too large to copy, and a model's own positions."""
    dimensions = getattr(value, "ndim", 2 if isinstance(value, list | tuple) else None)
    if dimensions in (1, 2) or not key.endswith(("attention_mask", "position_ids")):
        return True
    shape, grid = (tuple(getattr(array, "shape", ())) for array in (value, tokens))
    return key in BY_KEY and len(grid) == 2 and BY_KEY[key].fits(shape, grid)


def read_untraced(batch: Mapping[str, Any], context: Context) -> list[UntracedBatch]:
    """Return the grids of a real batch. Raises `Misaligned` if its tokens are not a grid."""
    others = unnamed(map(str, batch))
    tokens: Any = next((batch[key] for key in TOKENS.keys if batch.get(key) is not None), None)
    kept = {
        key: value
        for key, value in batch.items()
        if str(key) not in others and _is_readable(key, value, tokens)
    }
    snapshot = Snapshot.of(kept)
    if _has_unshifted_labels(snapshot.arrays):
        snapshot.arrays[TOKENS.name] = snapshot.arrays.pop("tokens")
    strides: tuple[int, ...] = getattr(tokens, "stride", tuple)()
    if isinstance(tokens, np.ndarray):
        strides = tuple(step // tokens.itemsize for step in tokens.strides)
    stride = strides[0] if len(strides) == 2 and len(tokens) > 1 else 0
    grids = read(snapshot, context.policy)
    return [UntracedBatch(fields, context, stride) for fields in grids]
