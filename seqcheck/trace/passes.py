"""A forward pass of the whole model, however many ranks had a part in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from seqcheck.core.fields import IGNORE
from seqcheck.core.observation import Array
from seqcheck.trace.events import Backward

UNKNOWN = -1
"""The label of a position that has a gradient, which could not be decoded."""
NOT_FINITE = "the gradient is not finite"
"""The observer's doubt of such a forward pass."""
NO_CROSS_ENTROPY = "the gradient is not that of a cross-entropy"
"""How the observer's doubt of such a forward pass begins."""
_GRIDS = ("tokens", "targets", "errors", "sizes", "positions", "mask", "text", "cells", "pieces")


class Probe(NamedTuple):
    """The cells that were disturbed, and how far each cell's last hidden state moved."""

    cells: Array
    moved: Array


@dataclass(kw_only=True)
class Pass:
    """One forward pass that a gradient reached. Arrays are [rows, width]."""

    rank: int
    """The first of the ranks that looked its tokens up."""
    tokens: Array
    targets: Array
    weights: dict[Backward, Array]
    """In each backward pass that reached its head. NaN where unknown."""
    errors: Array
    """How far each weight may be off, as a share of itself."""
    backwards: set[Backward] = field(default_factory=set)
    """Those that went through it, on any stage."""
    positions: Array | None = None
    mask: Array | None = None
    text: Array | None = None
    """What each token adds to its row's text. Only a process's first pass has it."""
    probes: list[Probe] = field(default_factory=list)
    doubt: str = ""
    """Why its labels or weights are unknown."""
    disagreement: str = ""
    """What its TP ranks disagree on, if they do not compute one loss."""
    table: int = 0
    """Identifies its embedding module, on its rank."""
    sizes: Array | None = None
    """Where the loss is no cross-entropy, the size of each position's gradient."""
    dtype: str = "float32"
    has_fp8: bool = False
    has_attention: bool = False
    """A layer or a function was seen that is meant to mix positions."""
    window: int | None = None
    """The attention window in the model's config."""
    smoothing: float | None = None
    """Its label smoothing, if that was read from whole logits."""
    random: bool = False
    """It drew random numbers, as dropout does."""
    dropout_is_off: bool = False
    communicates: bool = False
    pieces: Array | None = None
    """Where it may be ranks' separate rows and no shards of one, which rank's each cell is."""

    # The rest serves to compare it with a rerun.
    cells: Array | None = None
    """A number for each cell that no other in the step has."""
    lookups: list[tuple[int, str]] = field(default_factory=list)
    """Each rank that looked its tokens up, and its name for that lookup."""
    losses: Array | None = None
    states: Array | None = None
    """A few of each position's logits or hidden features, along a third axis."""

    @property
    def live(self) -> Array:
        return np.asarray(self.targets != IGNORE)

    @property
    def is_half(self) -> bool:
        return self.dtype.endswith("float16")

    @property
    def may_have_overflowed(self) -> bool:
        """True if it ran in fp16 and its gradient is not finite, as a loss scaler expects."""
        return self.dtype == "float16" and self.doubt == NOT_FINITE

    @property
    def unread(self) -> int:
        return int((self.targets == UNKNOWN).sum())

    @property
    def is_decoded(self) -> bool:
        """True if enough labels were read for the rules to judge those."""
        return bool(5 * self.unread <= self.live.sum())


def rearranged(parts: Sequence[Pass], arrange: Callable[[list[Array]], Array]) -> Pass:
    """Return one pass made of several. `arrange` makes one grid from the parts' grids."""

    def of(name: str) -> Any:
        grids = [getattr(part, name) for part in parts]
        return None if any(grid is None for grid in grids) else arrange(grids)

    return replace(
        parts[0],
        **{name: of(name) for name in _GRIDS},
        weights={
            key: arrange([part.weights.get(key, np.zeros(part.tokens.shape)) for part in parts])
            for key in dict.fromkeys(key for part in parts for key in part.weights)
        },
        backwards={key for part in parts for key in part.backwards},
        probes=[
            Probe(*(arrange(list(grids)) for grids in zip(*same, strict=True)))
            for same in zip(*(part.probes for part in parts), strict=False)
        ],
        doubt=next((part.doubt for part in parts if part.doubt), ""),
        disagreement=next((part.disagreement for part in parts if part.disagreement), ""),
        losses=None,
        states=None,
    )
