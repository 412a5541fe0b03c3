"""The passes over a loader, each with what all the loading ranks drew in it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seqcheck.core.layout import Layout
from seqcheck.core.observation import Array, LoaderPass, Observation
from seqcheck.core.result import Line
from seqcheck.trace.shards import loading_ranks
from seqcheck.trace.table import window
from seqcheck.trace.vocabulary import example_name

Batches = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Epoch:
    by_rank: dict[int, LoaderPass]

    @property
    def first(self) -> LoaderPass:
        """The first rank's pass. Its epoch and seed are those of all ranks."""
        return next(iter(self.by_rank.values()))

    @property
    def order(self) -> dict[int, Batches]:
        return {rank: seen.batches for rank, seen in self.by_rank.items()}

    @property
    def largest_step(self) -> int:
        """The number of ranks times the size of the largest batch."""
        sizes = (len(batch) for batches in self.order.values() for batch in batches)
        return max(sizes, default=0) * len(self.by_rank)

    def counts(self, examples: int) -> Array:
        """Return how often each example was drawn."""
        drawn = [index for batches in self.order.values() for batch in batches for index in batch]
        return np.bincount(np.array(drawn, np.int64), minlength=examples)

    def table(self, example: int | None = None) -> tuple[Line, ...]:
        """Return a table of each rank's batches, with those that hold the example marked."""
        lines = []
        for rank, batches in list(self.order.items())[:8]:
            holding = [index for index, batch in enumerate(batches) if example in batch]
            lines.append(batches_line(f"rank {rank}", batches, holding))
        return tuple(lines)


def batches_line(label: str, batches: Batches, marked: Sequence[int] = ()) -> Line:
    shown = window(len(batches), marked[-1] if marked else 0)
    cells = tuple(f"[{' '.join(map(example_name, batches[index]))}]" for index in shown)
    marks = tuple(shown.index(index) for index in marked if index in shown)
    return Line(label=label, cells=cells or ("-",), marks=marks)


def epochs(layout: Layout, observations: Sequence[Observation]) -> list[Epoch]:
    loadings = {rank: observations[rank].loading for rank in loading_ranks(layout, observations)}
    passes = {rank: loading.passes for rank, loading in loadings.items() if loading}
    return [
        Epoch(dict(zip(passes, same, strict=True))) for same in zip(*passes.values(), strict=True)
    ]
