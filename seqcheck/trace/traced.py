"""A traced batch: which cells are real, where documents start, and what each should predict."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from seqcheck.core.observation import Array, Snapshot
from seqcheck.trace.align import Alignment, align, count
from seqcheck.trace.grid import Fields, Misaligned, read
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import BOS, IGNORE


class SeenAt(NamedTuple):
    """Where a batch was seen."""

    stage: str
    rank: int
    number: int
    """Which of that rank's batches it is, from 0."""


class DenseRow(NamedTuple):
    """One row of a batch under a dense mask."""

    start: int
    """Its first cell."""
    attends: Array
    """Whether each query may attend to each key."""
    real: Array
    documents: Array
    """The number of each cell's document."""


class TracedBatch(Alignment):
    """A batch of generated rows, in which the example and offset of every token are known."""

    def __init__(self, fields: Fields, source: Source, snapshot: Snapshot, at: SeenAt) -> None:
        super().__init__(fields, source)
        self.snapshot = snapshot
        self.seen_at = at
        self.title = f"{at.stage.replace('_', ' ')} batch"

    @cached_property
    def strays(self) -> Array:
        """The cells that have no origin, but are attended to or trained, so are not padding."""
        others = np.flatnonzero((self.origin < 0) & ~self.pad_like)
        if self.mask is not None:
            real = self.mask[others] != 0
        else:
            real = np.isin(others, self.loose)
            real |= self.predicts[others - 1] == self.tokens[others]
        return others.compress(real)

    @cached_property
    def real(self) -> Array:
        real: Array = self.origin >= 0
        real[self.strays] = True
        return real

    @cached_property
    def is_flat(self) -> bool:
        return self.rows == 1 and len(self.lengths) > 1 and not self.snapshot.is_pack

    @cached_property
    def home(self) -> Array:
        """Each real cell's origin. A stray gets that of the neighbour in its document."""
        home = self.origin[self.cells]
        traced = np.flatnonzero(home >= 0) if self.strays.size else home[:0]
        if traced.size:
            strays = np.flatnonzero(home < 0)
            after = np.searchsorted(traced, strays)
            left = traced.take(after - 1, mode="clip")
            right = traced.take(after, mode="clip")
            rows = self.cells // self.width
            leads = (rows[left] != rows[strays]) | (self.tokens[self.cells[strays]] == BOS)
            home[strays] = home[np.where(leads, right, left)]
        return home

    @cached_property
    def starts(self) -> Array:
        """Whether each cell is the first of a document."""
        source = self.source
        cells = self.cells
        home = self.home
        first = np.ones(len(cells), bool)
        first[1:] = np.diff(np.cumsum(self.breaks, dtype=np.int32)[cells]) > 0
        if not self.policy.cross_documents and len(source.tokens):
            # A document can start only where the origins stop counting up, or at a split.
            jumps = np.flatnonzero((np.diff(home) != 1) | source.opens[home[1:]]) + 1
            now = home[jumps]
            before = home[jumps - 1]
            traced = (self.origin[cells[jumps]] >= 0) & (self.origin[cells[jumps - 1]] >= 0)
            again = (
                source.opens[now] & traced & ((now <= before) | (self.policy.overflow == "split"))
            )
            first[jumps] |= again | (source.sequence_of[now] != source.sequence_of[before])
        starts = np.zeros(self.tokens.size, bool)
        starts[cells[first]] = True
        return starts

    @cached_property
    def bounds(self) -> Array:
        """Document d is `cells[bounds[d]:bounds[d + 1]]`."""
        return np.append(np.flatnonzero(self.starts[self.cells]), len(self.cells))

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.bounds)

    def documents(self) -> list[Array]:
        return np.split(self.cells, self.bounds[1:-1]) if len(self.cells) else []

    @property
    def shares_rows(self) -> bool:
        """Whether some row holds more than one document."""
        return 0 in np.diff(np.flatnonzero(self.starts) // self.width)

    @cached_property
    def due_positions(self) -> Array:
        """The position that each real cell should have, counted from its document's start."""
        positions = np.full(self.tokens.size, -1)
        firsts = self.bounds[:-1] - self.policy.first_position
        if self.policy.positions_run_on and len(self.cells):
            firsts = firsts - self._offsets_in_examples()
        positions[self.cells] = np.arange(len(self.cells)) - np.repeat(firsts, self.lengths)
        return positions

    @property
    def positions(self) -> Array:
        """The positions that the batch gives, or else those that are due."""
        given = self.fields.positions
        return self.due_positions if given is None else given.ravel()

    def _offsets_in_examples(self) -> Array:
        """Return, for each document, how many tokens of its example precede it."""
        source = self.source
        homes = self.home[self.bounds[:-1]]
        starts = np.array([sequence.kept.start for sequence in source.sequences])
        offsets: Array = np.where(homes < 0, 0, homes - starts[source.sequence_of[homes]])
        if self.fields.positions is None:
            return offsets
        # An end token that stands alone could be any example's.
        given = self.positions[self.starts]
        is_lone = source.special[homes] & (self.lengths == 1)
        return np.where(is_lone, given - self.policy.first_position, offsets)

    @cached_property
    def continues(self) -> Array:
        """Whether the next cell holds the next token of the same document."""
        continues = np.zeros(self.tokens.size, bool)
        continues[:-1] = self.real[:-1] & self.real[1:] & ~self.starts[1:]
        return continues

    @cached_property
    def in_order(self) -> Array:
        """Whether the next cell holds the token that follows this one in its example."""
        in_order = self.continues & (self.origin >= 0)
        in_order[:-1] &= np.diff(self.origin) == 1
        if self.policy.cross_documents:
            in_order[:-1] &= np.diff(self.source.sequence_of.take(self.origin, mode="clip")) == 0
        return in_order

    @cached_property
    def expected(self) -> Array:
        """The id that each cell should predict, or IGNORE.

        Where two ids would be right, this is the one that the cell does predict.
        """
        source = self.source
        if not len(source.tokens):
            return np.full(self.tokens.size, IGNORE)
        expected = np.where(self.in_order, source.next_target[self.origin], IGNORE)
        ends = np.flatnonzero(~self.in_order & (self.origin >= 0))
        origins = self.origin[ends]
        predicts = self.predicts[ends]
        if self.fields.shifted:
            after = np.minimum(origins + 1, len(source.tokens) - 1)
            only_a_label = source.closes[after] & ~source.opens[after] & (self.seen[after] == 0)
            due = only_a_label | (predicts == source.next_target[origins])
            expected[ends[due]] = source.next_target[origins[due]]
        if self.policy.cross_documents:
            joined = self.continues[ends] & (predicts == self.tokens.take(ends + 1, mode="clip"))
            following = self.origin.take(ends + 1, mode="clip")
            joined &= source.supervised[following] | source.special[following]
            if self.fields.shifted:
                joined |= source.closes[origins] & np.isin(predicts, source.tokens[source.opens])
                # A start token that ends a row could be any example's.
                is_lone = source.opens[origins] & source.special[origins] & ~self.continues[ends]
                joined |= is_lone & np.isin(predicts, source.next_target[source.opens])
            expected[ends[joined]] = predicts[joined]
        return expected

    def attention(self) -> Iterator[DenseRow]:
        """Yield each row of a batch that has a dense mask."""
        dense = self.fields.dense_mask
        if dense is None or not len(self.cells):
            return
        # True, false, 1 and 0 all mean "attend" somewhere. A token always attends to itself.
        row, column = divmod(self.cells[0], self.width)
        allowed = dense[row, column, column]
        for row, mask in enumerate(dense):
            cells = slice(row * self.width, (row + 1) * self.width)
            documents = np.cumsum(self.starts[cells])
            yield DenseRow(cells.start, mask == allowed, self.real[cells], documents)

    def name(self, cell: int | np.integer) -> str:
        if self.origin[cell] >= 0:
            return self.source.name_at(int(self.origin[cell]))
        return self.source.name_of(int(self.tokens[cell])) if self.real[cell] else "pad"

    def document_name(self, document: int) -> str:
        home = self.home[self.bounds[document]]
        return self.source.sequence_at(home).name if home >= 0 else "a document"


class Stage:
    """All the batches that were seen at one stage, traced together."""

    def __init__(self, name: str, by_rank: Sequence[Sequence[Snapshot]], source: Source) -> None:
        self.name = name
        self.source = source
        self.unreadable: list[Misaligned] = []
        self.batches: list[TracedBatch] = []
        for rank, snapshots in enumerate(by_rank):
            for index, snapshot in enumerate(snapshots):
                try:
                    for fields in read(snapshot, source.policy):
                        at = SeenAt(name, rank, index)
                        self.batches.append(TracedBatch(fields, source, snapshot, at))
                except Misaligned as problem:
                    self.unreadable.append(problem)
        align(self.batches, source)
        self.seen = count(self.batches, source)
        for batch in self.batches:
            batch.seen = self.seen
        self.has_targets = any(batch.has_targets for batch in self.batches)
        self.keys = frozenset(key for batch in self.batches for key in batch.snapshot.keys)
        self.shifted = any(batch.fields.shifted for batch in self.batches)

    @cached_property
    def trained(self) -> Array:
        """Whether each source token is the target of the token before it."""
        trained = np.zeros(len(self.source.tokens) + 1, bool)
        for batch in self.batches:
            scored = batch.live & (batch.predicts == batch.expected) & (batch.origin >= 0)
            trained[batch.origin[scored] + 1] = True
        return trained[:-1]
