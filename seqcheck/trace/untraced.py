"""A real batch, with as much of its structure as its own fields prove.

Nothing says which example a token came from, and without a mask nothing says which cells are
padding. So a cell counts as real only on evidence, and rules judge those cells alone.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.policy import Policy
from seqcheck.trace.boundaries import declared_starts, physical_offsets
from seqcheck.trace.grid import KNOWN_KEYS, SIDES, TOKEN_KEYS, Fields, read
from seqcheck.trace.vocabulary import IGNORE

_KEYS = {
    prefix + key for prefix in ("", "prompt_", *(f"{s}_" for s in SIDES)) for key in KNOWN_KEYS
}


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What is known about a batch besides its fields."""

    policy: Policy
    sharded: bool | None = None
    pad_token_id: int | None = None
    attention: str | None = "sdpa"
    """The transformers backend that will read it, or None for a model of another library."""
    cache: bool = False


class Grid:
    """Arrays are flat: cell = row * width + column."""

    def __init__(self, fields: Fields, setting: Setting, *, stride: int = 0) -> None:
        self.fields, self.setting, self.policy = fields, setting, setting.policy
        self.rows, self.width = fields.tokens.shape
        self.tokens = fields.tokens.ravel()
        self.stride = stride
        """Elements from one row of tokens to the next, in the allocation behind them."""
        self.has_targets = fields.predicts is not None

    @cached_property
    def predicts(self) -> Array:
        return self.fields.targets.ravel()

    @cached_property
    def live(self) -> Array:
        """Whether each cell predicts a target."""
        return np.asarray(self.predicts != IGNORE)

    @cached_property
    def real(self) -> Array:
        """The cells that are surely no padding."""
        if self.fields.mask is not None:
            return np.asarray(self.fields.mask.ravel() != 0)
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
    def cells(self) -> Array:
        return np.flatnonzero(self.real)

    @cached_property
    def sharded(self) -> bool:
        """Labels must be shifted before a cut, so a batch that comes shifted may be a shard."""
        if self.setting.sharded is not None:
            return self.setting.sharded
        offsets = physical_offsets(self.fields).values()
        whole = any(ends.size and ends.max() <= self.tokens.size for ends in offsets)
        return self.fields.shifted and not whole

    @cached_property
    def declared(self) -> dict[str, Array]:
        """For each field that marks boundaries, the cells at which it starts a document."""
        marks = declared_starts(self.fields, self.policy.first_position)
        if self.fields.positions is not None:
            # A fall to anywhere but the origin is a cut's doing, or positions-correct's business.
            marks["position_ids"] = self.fields.positions.ravel() == self.policy.first_position
        # A shard carries the offsets of the whole batch.
        return {
            key: np.flatnonzero(starts)
            for key, starts in marks.items()
            if not (self.sharded and key.startswith("cu_"))
        }

    @cached_property
    def row_starts(self) -> Array:
        return np.arange(0, self.tokens.size, self.width)

    @cached_property
    def starts(self) -> Array:
        """The first cell of each segment: a row, a document by any field, or some padding."""
        return np.unique(np.concatenate([self.row_starts, *self.declared.values()]))

    def per_segment(self, flags: Array) -> Array:
        """Whether each segment has any of the flagged cells."""
        return np.logical_or.reduceat(flags, self.starts)

    def partings(self, starts: Array) -> Array:
        """The real cells that these starts part from an earlier real cell of the same row."""
        after = np.unique(np.searchsorted(self.cells, starts))
        after = after[(after > 0) & (after < len(self.cells))]
        cells: Array = self.cells[after]
        same_row: Array = cells // self.width == self.cells[after - 1] // self.width
        return cells.compress(same_row)

    def place(self, cell: int | np.integer) -> str:
        """Messages name places and never tokens, which would put a user's text in a log."""
        row, column = divmod(int(cell), self.width)
        side = f" of the {self.fields.side} side" if self.fields.side else ""
        return f"row {row}, column {column}{side}"


def grids(batch: Mapping[str, Any], setting: Setting) -> list[Grid]:
    """Raises `Misaligned` if the tokens are not a grid."""
    kept = {key: value for key, value in batch.items() if key in _KEYS and value is not None}
    for key, value in list(kept.items()):
        dimensions = getattr(value, "ndim", 2 if isinstance(value, list | tuple) else None)
        # Dense and block masks are too large to copy, and multimodal positions have more axes.
        if key.endswith(("attention_mask", "position_ids")) and dimensions not in (1, 2):
            del kept[key]
    tokens = next((kept[key] for key in TOKEN_KEYS if key in kept), None)
    strides: tuple[int, ...] = getattr(tokens, "stride", tuple)()
    if isinstance(tokens, np.ndarray):
        strides = tuple(step // tokens.itemsize for step in tokens.strides)
    stride = strides[0] if len(strides) == 2 else 0
    return [
        Grid(fields, setting, stride=stride) for fields in read(Snapshot.of(kept), setting.policy)
    ]
