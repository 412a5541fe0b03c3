"""Megatron's sequence parallelism, which cuts activations inside the TP group and not the batch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from seqcheck.core.layout import Layout
from seqcheck.reference.columns import Array


def split_activations(activations: ArrayLike, layout: Layout, rank: int, *, axis: int = 0) -> Array:
    """Return a TP rank's contiguous piece of its CP shard's activations (clause 13).

    >>> split_activations([0, 1, 2, 9, 10, 11], Layout(tp=3, cp=2), 1).tolist()
    [2, 9]
    """
    array = np.asarray(activations)
    length = array.shape[axis]
    ways = layout.cp * layout.sp
    if length % layout.tp:
        multiple = int(np.lcm(ways * layout.tp, 2 * layout.cp if layout.cp > 1 else 1))
        whole = length * ways
        raise ValueError(
            f"splitting {length} positions over {layout.tp} TP ranks would lose tokens; "
            f"pad the sequence to {whole + -whole % multiple}, a multiple of {multiple}"
        )
    return np.split(array, layout.tp, axis=axis)[layout.coordinates(rank).tp]


def gather_activations(pieces: Sequence[ArrayLike], *, axis: int = 0) -> Array:
    """Undo `split_activations`, given the pieces in the order of their TP ranks."""
    return np.concatenate(pieces, axis)
