"""Puts what TP ranks read at a head together, as the labels and weights of a pass's positions.

A head may be called on all positions, a rank's stretch of them, or any chunk or selection. Each
rank may hold all of the vocabulary or a slice of it. Slices and stretches are in the ranks' order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from seqcheck.core.fields import IGNORE
from seqcheck.core.observation import Array
from seqcheck.trace.events import Backward, Event, unpacked
from seqcheck.trace.passes import UNKNOWN

_SLACK = 0.2
"""How far the slices' shares may be from the label's weight. A z-loss adds a little."""


class LastPart(NamedTuple):
    """The last part of a forward pass, on one rank."""

    readings: list[tuple[Backward, Event]]
    rows: Any
    """A fingerprint of each position of its last hidden state."""


@dataclass
class Labels:
    """The fields of a `Pass` that come from its head."""

    targets: Array
    errors: Array
    weights: dict[Backward, Array] = field(default_factory=dict)
    losses: Array | None = None
    states: Array | None = None
    sizes: Array | None = None
    doubt: str = ""
    disagreement: str = ""


@dataclass
class _Reading:
    """One call of a head, with an entry for each of its rows."""

    backward: Backward
    head: int
    labels: Array
    weights: Array
    errors: Array
    losses: Array | None
    states: Array | None
    sizes: Array | None
    doubt: str
    disagreement: str = ""
    cells: Array = field(default_factory=lambda: np.zeros(0, int))
    """The cell of each row, or -1. It is empty if the rows could not be placed."""


def labels_of(
    tokens: Array, ends: Sequence[LastPart], *, is_one_of_many: bool, is_sure: bool
) -> Labels:
    """Return a pass's labels. `is_sure` says that every rank of the job was seen."""
    readings = []
    for same in zip(*(end.readings for end in ends), strict=False):
        readings += _of_one_call(tokens, ends, same)
    found = Labels(np.full(tokens.shape, IGNORE), np.zeros(tokens.shape))
    is_covered = any(len(each.cells) == tokens.size for each in readings)
    for each in _of_the_main_head(tokens, readings):
        _add(found, each)
    if not readings or not (is_covered or all(len(each.cells) for each in readings)):
        found.targets[:] = UNKNOWN
        found.doubt = next(
            (each.doubt for each in readings if each.doubt),
            "the head's input is no part of a hidden state" if readings else "no head followed",
        )
    if found.disagreement:
        found.targets[found.targets != IGNORE] = UNKNOWN
        found.weights = {key: grid * np.nan for key, grid in found.weights.items()}
        found.doubt = "the logits that were seen are no whole softmax"
        found.disagreement = found.disagreement if is_one_of_many and is_sure else ""
    return found


def _add(found: Labels, reading: _Reading) -> None:
    """Add a call to the labels. A loop may take its backward passes row by row, or loss by loss."""
    placed = reading.cells >= 0
    cells = reading.cells[placed]
    before = found.targets.ravel()[cells]
    labels = reading.labels[placed]
    clash = (before != IGNORE) & (labels != IGNORE) & (before != labels)
    found.targets.flat[cells] = np.where(clash, UNKNOWN, np.maximum(before, labels))
    found.errors.flat[cells] = np.maximum(found.errors.ravel()[cells], reading.errors[placed])
    weights = found.weights.setdefault(reading.backward, np.zeros(found.targets.shape))
    np.add.at(weights.ravel(), cells, reading.weights[placed])
    if reading.states is not None:
        if found.states is None or found.losses is None:
            found.states = np.full((*found.targets.shape, reading.states.shape[1]), np.nan)
            found.losses = np.full(found.targets.shape, np.nan)
        found.states.reshape(found.targets.size, -1)[cells] = reading.states[placed]
        if reading.losses is not None:
            live = labels != IGNORE
            found.losses.flat[cells[live]] = reading.losses[placed][live]
    if reading.sizes is not None:
        found.sizes = np.zeros(found.targets.shape) if found.sizes is None else found.sizes
        found.sizes.flat[cells] += reading.sizes[placed]
    found.doubt = found.doubt or reading.doubt
    found.disagreement = found.disagreement or reading.disagreement


def _agreement(tokens: Array, labels: Array, cells: Array) -> int:
    """Return how many labels are the next token, whichever axis the sequence lies along."""
    placed = cells >= 0
    following = (np.roll(tokens, -1, axis).ravel()[cells[placed]] for axis in (0, 1))
    return max(int((each == labels[placed]).sum()) for each in following)


def _of_the_main_head(tokens: Array, readings: list[_Reading]) -> list[_Reading]:
    """Return the placed readings, less those of heads that predict further ahead."""
    placed = [each for each in readings if len(each.cells)]
    if len({each.head for each in placed}) < 2:
        return placed
    owners = np.full(tokens.size, -1)
    main = []
    for each in sorted(placed, key=lambda each: -_agreement(tokens, each.labels, each.cells)):
        cells = each.cells[each.cells >= 0]
        if 2 * np.isin(owners[cells], (-1, each.head)).sum() > len(cells):
            owners[cells] = each.head
            main.append(each)
    return main


def _of_one_call(
    tokens: Array, ends: Sequence[LastPart], same: Sequence[tuple[Backward, Event]]
) -> list[_Reading]:
    """Return one reading of a call that TP ranks made together, or one of each rank's stretch."""
    events = [event for _, event in same]
    if len(events) > 1 and all("slice" in event for event in events):
        whole = _decoded_together(tokens, events)
        same = [(same[0][0], whole)] if whole else same
        events = [event for _, event in same]
    best: tuple[int, list[_Reading]] = (-1, [_alone(*same[0])])
    for cells in _placements(tokens.shape, ends, events):
        is_shared = all(np.array_equal(each, cells[0]) for each in cells)
        readings = [_together(same)] if is_shared else [_alone(*each) for each in same]
        for reading, own in zip(readings, cells, strict=False):
            reading.cells = own
        score = sum(_agreement(tokens, each.labels, each.cells) for each in readings)
        best = (score, readings) if score > best[0] else best
    return best[1]


def _cuts(shape: Sequence[int], part: Sequence[int], ranks: int) -> Iterator[list[Array]]:
    """Yield each way in which ranks' tensors of one shape can cover a grid: the cells of each."""
    cells = np.arange(np.prod(shape)).reshape(shape)
    for grid in (cells, cells.T):
        if list(part) in (list(grid.shape), [grid.size]):
            yield [grid.ravel()] * ranks
        if ranks == 1:
            continue
        for whole in (grid, grid.ravel()):
            for axis in range(whole.ndim):
                stretches = np.array_split(whole, ranks, axis)
                if all(list(each.shape) == list(part) for each in stretches):
                    yield [each.ravel() for each in stretches]


def _placements(
    shape: Sequence[int], ends: Sequence[LastPart], events: list[Event]
) -> Iterator[list[Array]]:
    """Yield the ways to place a call's rows: by their shape, or else by their values."""
    hidden = [np.array(end.rows) for end in ends if end.rows is not None]
    is_whole = np.prod(events[0]["shape"]) == np.prod(shape)
    rows = events[0].get("rows")
    if is_whole and rows and hidden and np.isin(rows, hidden[0]).all():
        is_whole = len(rows) != hidden[0].size  # They may be sorted, by whether they have a label.
    if is_whole or rows is None or (hidden and rows == hidden[0].ravel().tolist()):
        yield from _cuts(shape, events[0]["shape"], len(events))
    elif len(hidden) == len(ends):
        for cut in _cuts(shape, hidden[0].shape, len(ends)):
            values = np.zeros(shape, int)
            for own, cells in zip(hidden, cut, strict=True):
                values.flat[cells] = own.ravel()
            found = [_by_value(event, values) for event in events]
            if all(each is not None for each in found):
                yield [each for each in found if each is not None]


def _by_value(event: Event, values: Array) -> Array | None:
    """Return the cell of each row, or None if a trained row is not among the cells' values.

    Positions with the same past have one value. So a chunk is looked for as a whole, and the rows
    of a selection are taken to be in order.
    """
    rows = np.array(event["rows"])
    cells = np.arange(values.size).reshape(values.shape)
    for grid in (cells, cells.T):
        for whole, axis in ((grid, 1), (grid, 0), (grid.reshape(1, -1), 1)):
            size, rest = divmod(len(rows), whole.shape[1 - axis])
            if rest or not 0 < size <= whole.shape[axis]:
                continue
            firsts = (whole[0] if axis else whole[:, 0])[: whole.shape[axis] - size + 1]
            for start in np.flatnonzero(values.flat[firsts] == rows[0]):
                chunk = whole.take(range(start, start + size), axis).ravel()
                if np.array_equal(values.flat[chunk], rows):
                    return chunk
    free: dict[int, list[int]] = {}
    for cell, value in enumerate(values.ravel().tolist()):
        free.setdefault(value, []).append(cell)
    found = []
    latest = -1
    for row in rows.tolist():
        options = free.get(row, [])
        found.append(next((c for c in options if c > latest), options[0] if options else -1))
        if options:
            latest = found[-1]
            options.remove(latest)
    placed = np.array(found)
    return None if (placed[np.array(event["labels"]) != IGNORE] < 0).any() else placed


def _alone(backward: Backward, event: Event) -> _Reading:
    losses = None
    if "label_logits" in event:
        losses = np.subtract(event["normalisers"], event["label_logits"])
    labels, weights, errors = (np.array(event[name]) for name in ("labels", "weights", "errors"))
    weights = np.where(labels == UNKNOWN, np.nan, weights)
    head = event.get("head", 0)
    states, sizes = (np.array(event[n]) if n in event else None for n in ("states", "sizes"))
    return _Reading(backward, head, labels, weights, errors, losses, states, sizes, event["doubt"])


def _together(same: Sequence[tuple[Backward, Event]]) -> _Reading:
    """Return the reading of rows that every rank holds: as copies, or as slices of the logits."""
    reading = _alone(*same[0])
    events = [event for _, event in same]
    if any(event["doubt"] or "size" not in event for event in events):
        reading.doubt = next((event["doubt"] for event in events if event["doubt"]), "")
        if reading.doubt:
            reading.labels = np.where(reading.labels == IGNORE, IGNORE, UNKNOWN)
        return reading
    names = ("normalisers", "labels")
    if all(event[name] == events[0][name] for event in events for name in names):
        events = events[:1]
    labels, weights, errors, shares, normalisers = (
        np.array([event[name] for event in events])
        for name in ("labels", "weights", "errors", "shares", "normalisers")
    )
    rows = np.arange(labels.shape[1])
    owner = np.where(labels >= 0, abs(weights), -1).argmax(axis=0)
    offsets = np.cumsum([0, *(event["size"] for event in events)])
    own = labels[owner, rows]
    reading.labels = np.where(own >= 0, own + offsets[owner], IGNORE)
    reading.labels[(labels == UNKNOWN).any(axis=0)] = UNKNOWN
    reading.weights = np.where(reading.labels == UNKNOWN, np.nan, weights.sum(axis=0))
    reading.weights[reading.labels == IGNORE] = 0
    reading.errors = errors[owner, rows]
    normaliser = np.logaddexp.reduce(normalisers, axis=0)
    if reading.states is not None:
        reading.states = np.sum([event["states"] for event in events], axis=0)
    if reading.losses is not None:
        reading.losses = normaliser - np.array([e["label_logits"] for e in events])[owner, rows]
    total = shares.sum(axis=0)
    size = np.maximum(abs(total), abs(reading.weights))
    # A z-loss on a position with no label has a share too, and a small one.
    size = np.maximum(size, np.nanmax(size, initial=0) * (reading.labels == IGNORE))
    is_unbalanced = abs(total - reading.weights) > _SLACK * size
    is_own_softmax = (abs(shares - total * np.exp(normalisers - normaliser)) > size / 20).any(
        axis=0
    )
    inputs = [event["rows"] for event in events if len(event["rows"] or ()) == len(rows)]
    if len(events) == 1:
        is_a_slice = 4 * is_unbalanced.sum() > (reading.labels != IGNORE).sum()
        reading.disagreement = "TP tokens" if is_a_slice else ""
    elif any(each != inputs[0] for each in inputs):
        reading.disagreement = "TP hidden states"
    elif is_own_softmax.any():
        reading.disagreement = "TP softmax"
    elif (is_unbalanced | ((labels >= 0).sum(axis=0) > 1)).any():
        reading.disagreement = "TP labels"
    return reading


def _decoded_together(tokens: Array, events: list[Event]) -> Event | None:
    """Return the reading of a fused loss, from the ranks' slices of a small head. None if it fails.

    The ranks' hidden states may be stretches, and their gradients partial sums.
    """
    from seqcheck.observer.hidden_states import read_arrays

    def of(name: str) -> list[Array]:
        return [unpacked(event[name]).reshape(-1, event["width"]) for event in events]

    head = np.concatenate(of("slice"))
    hidden = of("hidden")
    gradients = of("gradient")
    shape = events[0]["shape"]
    if len(hidden[0]) == tokens.size:
        options = [(hidden[0], gradients[0]), (hidden[0], np.sum(gradients, axis=0))]
        found = (read_arrays(head, *option) for option in options)
        return next(({**each, "shape": shape} for each in found if not each["doubt"]), None)
    stretches = [read_arrays(head, *each) for each in zip(hidden, gradients, strict=True)]
    for event, each in zip(events, stretches, strict=True):
        event |= each
    return None
