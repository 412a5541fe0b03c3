"""All the batches that were seen at one stage, traced together."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from seqcheck.core.observation import Array, Snapshot
from seqcheck.trace.align import align, count
from seqcheck.trace.grid import Misaligned, read
from seqcheck.trace.source import Source
from seqcheck.trace.traced import SeenAt, TracedBatch


class Stage:
    def __init__(self, name: str, by_rank: Sequence[Sequence[Snapshot]], source: Source) -> None:
        self.name = name
        self.source = source
        self.unreadable: list[Misaligned] = []
        grids = []
        for rank, snapshots in enumerate(by_rank):
            for index, snapshot in enumerate(snapshots):
                place = SeenAt(name, rank, index)
                try:
                    grids += [(fields, snapshot, place) for fields in read(snapshot, source.policy)]
                except Misaligned as problem:
                    self.unreadable.append(problem)
        alignments = align([fields for fields, _, _ in grids], source)
        self.seen = count(alignments, source)
        self.batches = [
            TracedBatch(alignment, self.seen, snapshot, place)
            for alignment, (_, snapshot, place) in zip(alignments, grids, strict=True)
        ]

    @property
    def has_targets(self) -> bool:
        return any(batch.fields.predicts is not None for batch in self.batches)

    @property
    def shifted(self) -> bool:
        return any(batch.fields.shifted for batch in self.batches)

    @cached_property
    def trained(self) -> Array:
        """Whether each source token is the target of the token before it."""
        trained = np.zeros(len(self.source.tokens) + 1, bool)
        for batch in self.batches:
            scored = batch.live & (batch.predicts == batch.expected) & (batch.origin >= 0)
            trained[batch.origin[scored] + 1] = True
        return trained[:-1]
