"""Finds the origin of every cell of every batch in one pass over a dataset.

An ordinary token's id gives its origin. Two kinds of id occur in several sequences, and are placed
by context: a pair's prompt belongs to the side whose completion follows it, and a special token
belongs to the sequence whose ordinary tokens it is next to. The few special tokens that are next to
none are then assigned to the sequences that still lack them.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.trace.batch import Batch
from seqcheck.trace.grid import Fields
from seqcheck.trace.source import Source

_SURE = 16
"""The score of a cell that is known to be real. It is more than all weaker hints together."""


class Alignment(Batch):
    """A batch of generated rows, with the steps that work out the origins of its cells."""

    seen: Array
    """How often each source token is in the batches that were aligned together."""

    def __init__(self, fields: Fields, source: Source) -> None:
        super().__init__(fields, source.policy)
        self.source = source
        self.origin = source.origin(self.tokens)
        """For each cell, its token's index in the source, or -1."""
        unplaced = self.origin < 0
        self.pad_like = unplaced & np.isin(self.tokens, source.encoding.pad_ids)
        if self.mask is not None:
            unplaced &= ~self.pad_like | (self.mask != 0)
        loose = np.flatnonzero(unplaced)
        self.loose = loose[np.isin(self.tokens[loose], source.tokens[source.special])]
        """The cells that hold a special token and have no origin yet."""

    @cached_property
    def breaks(self) -> Array:
        """The cells that begin a row, or, where examples are joined, a declared document."""
        breaks = np.zeros(self.tokens.size, bool)
        breaks[:: self.width or 1] = True
        if self.policy.cross_documents and self.declared_starts:
            breaks |= next(iter(self.declared_starts.values()))
        return breaks

    def surely_real(self, cells: Array) -> Array:
        """True for the cells that the mask shows or, with no mask, that hold no pad id."""
        if self.mask is None:
            return ~self.pad_like[cells]
        return self.mask[cells].astype(bool)

    def settle_prompts(self, taken: set[int]) -> None:
        """Move each prompt that belongs to a rejected sequence off the chosen side."""
        source = self.source
        cells = np.flatnonzero(self.origin >= 0)
        origins = self.origin[cells]
        shared = source.shared[origins]
        sequences = source.sequence_of[origins]
        same_row = np.diff(cells // self.width) == 0
        joined = (
            shared[:-1] & shared[1:] & same_row & (np.diff(origins) > 0) & (np.diff(sequences) == 0)
        )
        firsts = np.flatnonzero(shared & np.r_[True, ~joined])
        lasts = np.flatnonzero(shared & np.r_[~joined, True])
        for first, last in zip(firsts, lasts, strict=True):
            chosen = int(sequences[first])
            after = last + 1
            followed = after < len(cells) and same_row[last] and not shared[after]
            if self.fields.side:
                rejected = self.fields.side == "rejected"
            elif followed and sequences[after] in (chosen, chosen + 1):
                rejected = sequences[after] != chosen
            else:
                rejected = chosen in taken
                taken ^= {chosen}
            if rejected:
                distance = source.sequences[chosen + 1].start - source.sequences[chosen].start
                self.origin[cells[first:after]] += distance

    def spread(self, *, beyond: bool) -> None:
        """Give each loose special token the origin next to its neighbour's.

        With `beyond`, that origin may lie in the part that should have been truncated.
        """
        for step in (1, -1):
            while self.loose.size and self._spread_once(step, beyond):
                pass

    def _spread_once(self, step: int, beyond: bool) -> bool:
        source = self.source
        cells = self.loose
        later = cells if step == 1 else cells + 1
        cells = cells[(later < self.tokens.size) & ~self.breaks.take(later, mode="clip")]
        neighbour = self.origin[cells - step]
        guess = np.clip(neighbour + step, 0, len(source.tokens) - 1)
        ok = (neighbour >= 0) & (guess == neighbour + step)
        ok &= source.tokens[guess] == self.tokens[cells]
        ok &= source.sequence_of[guess] == source.sequence_of[neighbour]
        if beyond:
            ok &= self.surely_real(cells)
        else:
            ok &= source.kept[guess] & ~source.opens[np.maximum(guess, neighbour)]
            if self.fields.shifted:
                ok &= ~source.closes[guess] | self.surely_real(cells)
        self.place(cells[ok], guess[ok])
        return bool(ok.any())

    def place(self, cells: Array, origins: Array) -> None:
        self.origin[cells] = origins
        self.loose = self.loose[self.origin[self.loose] < 0]

    def best_place(self, tokens: Array) -> tuple[int, int] | None:
        """Return the score and first cell of the likeliest loose run of these tokens."""
        cells = self.loose[self.loose + len(tokens) <= self.tokens.size]
        for offset, token in enumerate(tokens):
            at = cells + offset
            fits = (self.tokens[at] == token) & np.isin(at, self.loose)
            cells = cells[fits & ~self.breaks[at] if offset else fits]
        if not cells.size:
            return None
        # A row's start is likelier than the place after a document, unless a field marks that.
        scores = (
            _SURE * self.surely_real(cells) + 3 * self.breaks[cells] + (self.origin[cells - 1] >= 0)
        )
        if self.has_targets:
            # In a correct batch, a cell that has a label or is one is not padding.
            predicted = self.live[cells - 1] & ~self.breaks[cells]
            scores += _SURE * (self.live[cells] | predicted)
            scores[predicted & self._left_uncut(cells)] = 0
        for starts in self.declared_starts.values():
            scores += starts[cells] * 3
        after = cells + len(tokens)
        scores += 2 * ((after % self.width != 0) & ~self.pad_like.take(after, mode="clip"))
        return int(scores.max()), int(cells[scores.argmax()])

    def _left_uncut(self, cells: Array) -> Array:
        """True for each cell that holds the next token of its left neighbour's example.

        That is a token past the limit or, in a shifted row, the last one, which should be only a
        label.
        """
        source = self.source
        before = self.origin[cells - 1]
        after = np.minimum(before + 1, len(source.tokens) - 1)
        uncut: Array = ~source.kept[after] | (source.closes[after] & self.fields.shifted)
        uncut &= (before >= 0) & (after > before)
        uncut &= source.sequence_of[after] == source.sequence_of[before]
        uncut &= source.tokens[after] == self.tokens[cells]
        for starts in self.declared_starts.values():
            uncut &= ~starts[cells]
        return uncut


def align(alignments: Sequence[Alignment], source: Source) -> None:
    """Give an origin to each of the batches' prompt tokens and special tokens that can have one."""
    if source.case.kind == "preference":
        completions = (count(alignments, source) > 0) & ~source.shared
        present = set(source.sequence_of[completions].tolist())
        # A bare prompt is the rejected side's if only the chosen completion was seen.
        taken = {index for index in present if index % 2 == 0 and index + 1 not in present}
        for alignment in alignments:
            alignment.settle_prompts(taken)
    if not any(alignment.loose.size for alignment in alignments):
        return
    for alignment in alignments:
        alignment.spread(beyond=False)
    seen = count(alignments, source)

    def may_be_gone(run: Array) -> bool:
        sequence = source.sequence_at(run[0])
        return sequence.droppable and not seen[sequence.span].any()

    unplaced = sorted(_unplaced_runs(source, seen), key=lambda run: (may_be_gone(run), -len(run)))
    for run in unplaced:
        _place_run(run, alignments, source, surely=may_be_gone(run))

    def place_repeats() -> None:
        for run in unplaced:
            while _place_run(run, alignments, source, surely=True):
                pass

    # If examples may be repeated to fill a step, a repeat is likelier than a missed truncation.
    if source.policy.allows_tail("repeat"):
        place_repeats()
    for alignment in alignments:
        alignment.spread(beyond=True)
    place_repeats()


def count(alignments: Sequence[Alignment], source: Source) -> Array:
    """Return how often each source token was seen."""
    seen = np.zeros(len(source.tokens) + 1, np.int64)
    for alignment in alignments:
        seen += np.bincount(alignment.origin + 1, minlength=len(seen))
    return seen[1:]


def _unplaced_runs(source: Source, seen: Array) -> Iterator[Array]:
    """Yield the runs of unseen special tokens that may have no ordinary token beside them."""
    missing = source.kept & source.special & (seen == 0)
    if source.policy.cross_documents or source.policy.overflow == "wrap":
        yield from np.flatnonzero(missing)[:, None]
        return
    for first in np.flatnonzero(missing & source.opens):
        last = first
        while not source.closes[last] and missing[last + 1]:
            last += 1
        if source.closes[last]:
            yield np.arange(first, last + 1)


def _place_run(
    run: Array, alignments: Sequence[Alignment], source: Source, *, surely: bool
) -> bool:
    side = source.sequence_at(run[0]).side
    places = []
    for alignment in alignments:
        if alignment.loose.size and alignment.fields.side in ("", side):
            # A shifted row may lack its last token.
            lengths = (len(run), len(run) - 1) if alignment.fields.shifted else (len(run),)
            for length in filter(None, lengths):
                found = alignment.best_place(source.tokens[run[:length]])
                if found and (not surely or found[0] >= _SURE):
                    places.append((length, *found, alignment))
    if not places:
        return False
    length, _, cell, alignment = max(places, key=lambda place: place[:2])
    alignment.place(cell + np.arange(length), run[:length])
    return True
