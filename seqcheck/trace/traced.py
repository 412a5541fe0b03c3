"""A traced batch: which cells are real, where documents start, and what each should predict."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from seqcheck.core.observation import Array, Snapshot
from seqcheck.trace.align import Alignment
from seqcheck.trace.batch import Batch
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


class TracedBatch(Batch):
    """A batch of generated rows, in which the example and offset of every token are known."""

    def __init__(self, alignment: Alignment, seen: Array, snapshot: Snapshot, at: SeenAt) -> None:
        super().__init__(alignment.fields, alignment.source.policy)
        self._alignment = alignment
        self._seen = seen
        self.snapshot = snapshot
        self.seen_at = at
        self.title = f"{at.stage.replace('_', ' ')} batch"
        self.source: Source = alignment.source
        self.origin = alignment.origin
        """For each cell, its token's index in the source, or -1."""

    @cached_property
    def strays(self) -> Array:
        """The cells that have no origin, but are attended to or trained, so are not padding."""
        others = np.flatnonzero((self.origin < 0) & ~self._alignment.pad_like)
        if self.fields.mask is not None:
            real = self.fields.mask.ravel()[others] != 0
        else:
            real = np.isin(others, self._alignment.loose)
            real |= self.predicts[others - 1] == self.tokens[others]
        return np.asarray(others[real])

    @cached_property
    def real(self) -> Array:
        real: Array = self.origin >= 0
        real[self.strays] = True
        return real

    @cached_property
    def padding(self) -> Array:
        return ~self.real

    @property
    def is_flat(self) -> bool:
        return self.rows == 1 and len(self.lengths) > 1 and not self.snapshot.is_pack

    @property
    def declared_starts(self) -> dict[str, Array]:
        return self._alignment.declared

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
        first[1:] = np.diff(np.cumsum(self._alignment.breaks, dtype=np.int32)[cells]) > 0
        if not source.policy.cross_documents and len(source.tokens):
            # A document can start only where the origins stop counting up, or at a split.
            jumps = np.flatnonzero((np.diff(home) != 1) | source.opens[home[1:]]) + 1
            now = home[jumps]
            before = home[jumps - 1]
            traced = (self.origin[cells[jumps]] >= 0) & (self.origin[cells[jumps - 1]] >= 0)
            again = (
                source.opens[now] & traced & ((now <= before) | (source.policy.overflow == "split"))
            )
            first[jumps] |= again | (source.sequence_of[now] != source.sequence_of[before])
        starts = np.zeros(self.tokens.size, bool)
        starts[cells[first]] = True
        return starts

    @cached_property
    def bounds(self) -> Array:
        """Document d is `cells[bounds[d]:bounds[d + 1]]`."""
        return np.append(np.flatnonzero(self.starts[self.cells]), len(self.cells))

    @property
    def lengths(self) -> Array:
        return np.diff(self.bounds)

    def documents(self) -> list[Array]:
        return np.split(self.cells, self.bounds[1:-1]) if len(self.cells) else []

    @property
    def shares_rows(self) -> bool:
        """Whether some row holds more than one document."""
        return bool((np.diff(self.cells[self.bounds[:-1]] // max(self.width, 1)) == 0).any())

    @cached_property
    def due_positions(self) -> Array:
        """The position that each real cell should have, counted from its document's start."""
        positions = np.full(self.tokens.size, -1)
        firsts = self.bounds[:-1] - self.source.policy.first_position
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
        given = self.fields.positions.ravel()[self.cells[self.bounds[:-1]]]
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
        if self.source.policy.cross_documents:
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
            only_a_label = source.closes[after] & ~source.opens[after] & (self._seen[after] == 0)
            due = only_a_label | (predicts == source.next_target[origins])
            expected[ends[due]] = source.next_target[origins[due]]
        if source.policy.cross_documents:
            joined = self.continues[ends] & (predicts == self.tokens.take(ends + 1, mode="clip"))
            following = self.origin.take(ends + 1, mode="clip")
            joined &= source.supervised[following] | source.special[following]
            if self.fields.shifted:
                joined |= source.closes[origins] & np.isin(predicts, source.tokens[source.opens])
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
