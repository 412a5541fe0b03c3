"""Turns the batches that a job's loader made, or that its model was given, into segments of tokens.

A segment is a row without its padding, or the part of one that the batch's fields mark off.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seqcheck.core.data_summary import LargestBatch
from seqcheck.core.fields import IGNORE
from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy
from seqcheck.preflighting.data.totals import BatchTotals
from seqcheck.preflighting.documents import Documents
from seqcheck.trace.grid import Misaligned
from seqcheck.trace.observed_passes import as_batch
from seqcheck.trace.passes import UNKNOWN, Pass
from seqcheck.trace.untraced import Context, UntracedBatch, read_untraced

Arrays = dict[str, Array]
_CONTEXT = Context(policy=Policy(), sharded=False, attention=None)
_COMPARED = 64
"""So many of each rank's first batches are searched for what its model was seen to train."""
_DENSE_MASK = "has_dense_mask"
_OF_BOUNDARIES = ("attention_mask", "position_ids", "seq_idx", "cu_seq")


def saved_batches(path: Path) -> Iterator[Arrays]:
    """Yield the batches that `observer/loaders.py` saved."""
    with path.open("rb") as file:
        while (line := file.readline()).endswith(b"\n"):
            header = json.loads(line)
            batch = {}
            for name, shape in header["shapes"].items():
                values = np.frombuffer(file.read(4 * int(np.prod(shape))), np.int32)
                batch[name] = values.reshape(shape).astype(np.int64)
            yield batch | ({_DENSE_MASK: np.ones(1, bool)} if header[_DENSE_MASK] else {})


class Reading(NamedTuple):
    """A way to take a batch's tensors for tokens and labels. With no names, their keys say it."""

    tokens: str = ""
    labels: str = ""
    """It holds ids, or else flags the tokens that are labels."""
    is_shifted: bool = False

    def grids(self, batch: Arrays) -> list[UntracedBatch]:
        if not self.tokens:
            return read_untraced(batch, _CONTEXT)
        tokens = np.atleast_2d(batch[self.tokens])
        labels = batch[self.labels].reshape(tokens.shape)
        if labels.max(initial=0) <= 1:
            following = np.roll(tokens, -1, axis=1)
            following[:, -1] = IGNORE
            labels = np.where(labels > 0, following if self.is_shifted else tokens, IGNORE)
        known = {name: grid for name, grid in batch.items() if name.startswith(_OF_BOUNDARIES)}
        key = "shift_labels" if self.is_shifted else "labels"
        labels = np.where(labels < 0, IGNORE, labels)
        return read_untraced({**known, "input_ids": tokens, key: labels}, _CONTEXT)


def scores_sequences(passes: Sequence[Pass]) -> bool:
    """True for a reward model or a classifier, whose gradient enters at one token of each row."""
    return all(not each.is_decoded and each.live.sum(axis=1).max() <= 1 for each in passes)


def of_pass(seen: Pass) -> UntracedBatch:
    """An unread label is taken to be the next token. A scored sequence counts as all labels."""
    fields = as_batch(seen)
    unread = seen.targets == UNKNOWN
    if scores_sequences([seen]):
        unread = np.roll(np.logical_or.accumulate(unread[:, ::-1], axis=1)[:, ::-1], -1, axis=1)
        unread[:, -1] = False
    fields["shift_labels"][unread] = np.roll(seen.tokens, -1, axis=1)[unread]
    return read_untraced(fields, _CONTEXT)[0]


def reading_of(files: Sequence[Path], passes: Sequence[Pass]) -> Reading | None:
    """Return the reading under which the loader's batches say what the model was seen to train."""
    batches = [batch for file in files for batch in islice(saved_batches(file), _COMPARED)]
    if not batches or not passes:
        return None
    first = batches[0]
    alike = [(a, b) for a, b in product(first, first) if first[a].shape == first[b].shape]
    others = [Reading(*names, shifted) for names in alike for shifted in (False, True)]
    observed = _pairs(map(of_pass, passes))
    for reading in (Reading(), *others):
        try:
            given = _pairs(grid for batch in batches for grid in reading.grids(batch))
        except (Misaligned, KeyError, ValueError):
            continue
        if _agree(observed, given):
            return reading
    return None


def _pairs(grids: Iterable[UntracedBatch]) -> tuple[Array, Array]:
    """Return a number for each three tokens in a row, apart by whether the last is a label."""
    trained = [np.zeros(0, np.int64)]
    others = [np.zeros(0, np.int64)]
    for grid in grids:
        tokens = grid.tokens.astype(np.int64)
        due = np.where(grid.live, grid.predicts, np.roll(tokens, -1))
        codes = (np.roll(tokens, 1) << 42) ^ (tokens << 21) ^ due
        inner = ~grid.padding & ~np.roll(grid.padding, 1)
        inner[grid.segments] = False
        trained.append(codes[inner & grid.live])
        inner[grid.segments - 1] = False
        others.append(codes[inner & ~grid.live & ~np.roll(grid.padding, -1)])
    return np.concatenate(trained), np.concatenate(others)


def _agree(observed: tuple[Array, Array], given: tuple[Array, Array]) -> bool:
    """True if nearly every label is the loader's, and none of the loader's is left out."""
    labels, others = observed
    is_missing = np.isin(others, given[0]) & ~np.isin(others, given[1])
    is_added = np.isin(labels, given[1]) & ~np.isin(labels, given[0])
    is_known = np.isin(labels, given[0]) if labels.size else np.isin(others, given[1])
    return bool(
        is_known.size and is_known.mean() > 0.9 and not is_missing.any() and not is_added.any()
    )


class Segments:
    """Gathers the segments of many batches, and the batches' totals."""

    def __init__(self, tokenizer: Any) -> None:
        self._pad = getattr(tokenizer, "pad_token_id", None)
        self._pads_with_an_end = self._pad is not None and self._pad == tokenizer.eos_token_id
        self._parts = [Documents(*(np.zeros(0, kind) for kind in (np.int32, bool, int, int)))]
        self.totals = BatchTotals()
        self.has_dense_mask = False
        self.count = 0
        """The batches so far. Each segment has its batch's index in place of a record."""

    def add_file(self, path: Path, reading: Reading, *, is_counted: bool = True) -> None:
        for batch in saved_batches(path):
            self.has_dense_mask |= batch.pop(_DENSE_MASK, None) is not None
            self.add(reading.grids(batch), is_counted=is_counted)

    def add(self, grids: Sequence[UntracedBatch], *, is_counted: bool = True) -> None:
        padding = sum(map(self._add_grid, grids))
        self.count += 1
        if is_counted:
            rows = sum(grid.rows for grid in grids)
            width = max(grid.width for grid in grids)
            self.totals.add(LargestBatch(number=self.count, rows=rows, width=width), padding)

    def _add_grid(self, grid: UntracedBatch) -> int:
        """Return the number of its cells that are padding."""
        shape = (grid.rows, grid.width + 1)
        tokens = np.full(shape, -1, np.int32)
        labelled, is_real, starts = np.zeros((3, *shape), bool)
        tokens[:, :-1] = grid.fields.tokens
        labelled[:, 1:] = grid.live.reshape(grid.rows, -1)
        is_real[:, :-1] = self._real(grid, labelled[:, :-1])
        padding = grid.tokens.size - int(is_real.sum())
        if grid.fields.shifted:  # A document's last token may be a label, and no input.
            is_last = labelled & ~np.roll(is_real, -1, axis=1) & np.roll(is_real, 1, axis=1)
            tokens[is_last] = grid.predicts.reshape(grid.rows, -1)[is_last[:, 1:]]
            is_real |= is_last
        starts[np.divmod(grid.segments, grid.width)] = True
        lengths = np.add.reduceat(is_real.ravel(), np.flatnonzero(starts), dtype=np.int64)
        lengths = lengths[lengths > 0]
        batch = np.full(len(lengths), self.count)
        self._parts.append(Documents(tokens[is_real], labelled[is_real], lengths, batch))
        return padding

    def _real(self, grid: UntracedBatch, labelled: Array) -> Array:
        """Padding is masked, or is a run of one token that ends a row and is not trained on."""
        tokens = grid.fields.tokens
        is_real = tokens >= 0
        if grid.fields.mask is not None:
            is_real &= grid.fields.mask > 0
        is_idle = (tokens == tokens[:, -1:]) & ~labelled
        trailing = np.logical_and.accumulate(is_idle[:, ::-1], axis=1)[:, ::-1]
        is_pad = trailing.sum(axis=1) > 1
        if grid.fields.mask is None:
            is_pad |= tokens[:, -1] == self._pad
            is_real &= ~np.logical_and.accumulate((tokens == self._pad) & ~labelled, axis=1)
        else:
            is_pad &= tokens[:, -1] == self._pad
        padding = trailing & is_pad[:, None]
        if self._pads_with_an_end:
            # The first of them is the document's own end token, unless it has had that.
            padding &= np.roll(tokens, 1, axis=1) == tokens
        return np.asarray(is_real & ~padding)

    def joined(self) -> Documents:
        """Return all the segments so far. They are joined once, until more are added."""
        self._parts = [Documents.joined(self._parts)]
        return self._parts[0]
