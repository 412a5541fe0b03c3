"""Finds where a rare stretch of any record's text stands in a long text, in linear time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.reference.columns import spans

WINDOW = 32
_LEAST_WINDOW = 16
_RARE = 4
"""A window is an anchor if no more texts have it. A text with none gets its rarest."""
_FILTER_BITS = 24
_PRIME = np.uint64(0x9E3779B97F4A7C15)


class Hits(NamedTuple):
    places: Array
    texts: Array
    pieces: Array
    """Counted within the text."""
    offsets: Array
    """Where the window starts in its piece."""


def _hashes(data: bytes, size: int, places: Array | slice) -> Array:
    """Return a hash of the `size` bytes at each place. `data` ends in a window of spare bytes."""
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    total = np.uint64(size)
    for start in range(0, size, 8):
        word = words[start:][places] & np.uint64((1 << 8 * min(size - start, 8)) - 1)
        total = (total ^ word) * _PRIME
        total ^= total >> np.uint64(29)
    return np.asarray(total)


class Anchors:
    """Indexes texts, each of which is a list of pieces."""

    def __init__(self, texts: Sequence[Sequence[bytes]]) -> None:
        counts = np.array([len(pieces) for pieces in texts], np.int64)
        lengths = np.array([len(piece) for pieces in texts for piece in pieces], np.int64)
        data = b"".join(piece for pieces in texts for piece in pieces) + bytes(WINDOW + 8)
        windows = -(-lengths // WINDOW)
        piece = np.repeat(np.arange(len(lengths)), windows)
        sizes = np.minimum(lengths, WINDOW)[piece]
        offsets = np.minimum(spans(0 * windows, windows) * WINDOW, lengths[piece] - sizes)
        places = (np.cumsum(lengths) - lengths)[piece] + offsets
        owners = np.repeat(np.arange(len(texts)), counts)[piece]
        hashes = np.zeros(len(piece), np.uint64)
        for size in np.unique(sizes).tolist():
            hashes[sizes == size] = _hashes(data, size, places[sizes == size])
        chosen = _chosen(hashes, owners, sizes)
        self.counts: list[int] = np.bincount(owners[chosen], minlength=len(texts)).tolist()
        self._hashes = hashes[chosen]
        self._sizes = np.unique(sizes[chosen]).tolist()
        self._facts = (owners[chosen], spans(0 * counts, counts)[piece][chosen], offsets[chosen])
        self._may_be = np.zeros(1 << _FILTER_BITS, bool)
        self._may_be[self._hashes >> np.uint64(64 - _FILTER_BITS)] = True

    def hits_in(self, text: bytes) -> Hits:
        data = text + bytes(WINDOW + 8)
        places = [np.zeros(0, np.int64)]
        anchors = [np.zeros(0, np.int64)]
        for size in self._sizes:
            hashes = _hashes(data, size, slice(len(text)))
            likely = np.flatnonzero(self._may_be[hashes >> np.uint64(64 - _FILTER_BITS)])
            first = self._hashes.searchsorted(hashes[likely])
            counts = self._hashes.searchsorted(hashes[likely], "right") - first
            places.append(np.repeat(likely, counts))
            anchors.append(spans(first, counts))
        found = np.concatenate(anchors)
        return Hits(np.concatenate(places), *(fact[found] for fact in self._facts))


def _chosen(hashes: Array, owners: Array, sizes: Array) -> Array:
    """Return the windows that serve as anchors, in the order of their hashes."""
    order = np.lexsort((owners, hashes))
    is_new = np.ones(len(order), bool)
    is_new[1:] = (hashes[order][1:] != hashes[order][:-1]) | (np.diff(owners[order]) != 0)
    order = order[is_new]
    _, counts = np.unique(hashes[order], return_counts=True)
    sharing = np.repeat(counts, counts)
    owners = owners[order]
    sizes = sizes[order]
    is_anchor = (sharing <= _RARE) & (sizes >= _LEAST_WINDOW)
    # A few bytes stand in many rows by chance, however few records have them as a whole piece.
    cost = sharing * 4.0 ** np.maximum(8 - sizes, 0)
    best_first = np.lexsort((-sizes, cost, owners))
    best = best_first[np.diff(owners[best_first], prepend=-1) != 0]
    is_anchor[best[~np.isin(owners[best], owners[is_anchor])]] = True
    return np.asarray(order[is_anchor])
