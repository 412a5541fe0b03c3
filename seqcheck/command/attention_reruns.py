"""Probes attention by running a job again with some tokens changed, on whatever ranks it uses."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from seqcheck.command.reruns import NOT_REPEATABLE, RerunPlan, Reruns
from seqcheck.core.observation import Array
from seqcheck.rules.documents_probed import probed_batches, sees_its_own_past_alone
from seqcheck.trace.passes import Probe
from seqcheck.trace.training import MicroBatch, Training
from seqcheck.trace.windows import Window

OWN_PAST, NOTHING_ELSE = range(2)
_LONG_DOCUMENT = 32
"""A longer one is disturbed at its start, so that a window shows."""


def probe_attention(training: Training, reruns: Reruns, only: int | None = None) -> None:
    """Give the recorded micro-batches their probes.

    Each row is tested in turn for seeing its `OWN_PAST` and `NOTHING_ELSE`, or `only` for one.
    """
    numbers = {window.number for window in reruns.recorded}
    batches = [b for b in training.batches if b.step in numbers and b.seen.cells is not None]
    if not training.source and all(map(_may_be_transposed, batches)):
        training.rerun_doubts["attention"] = "The labels do not show which axis is the sequence."
        return
    rows = np.cumsum([0, *(each.batch.rows for each in batches)]).tolist()
    for each in batches:
        # Until a finding calls for a control, a rerun is taken to repeat the first run.
        each.seen.probes = [Probe(*np.zeros((2, *each.seen.tokens.shape), bool))]
    for turn in (0, 1) if only is None else (0,):
        chosen = [_cells(each, row, turn, only) for each, row in zip(batches, rows, strict=False)]
        for each, probe in _probes(reruns, batches, chosen):
            each.seen.probes.append(probe)
    if not any(len(each.seen.probes) > 1 for each in batches):
        training.rerun_doubts["attention"] = NOT_REPEATABLE
    elif any(any(sees_its_own_past_alone(s)) for s in training.steps if probed_batches(s)):
        nothing = [each.seen.probes[0].cells for each in batches]
        controls = {id(each): probe for each, probe in _probes(reruns, batches, nothing)}
        for each in batches:
            control = controls.get(id(each))
            each.seen.probes = [control, *each.seen.probes[1:]] if control else []


def _may_be_transposed(each: MicroBatch) -> bool:
    seen = each.seen
    following = (seen.targets[:, :-1] == seen.tokens[:, 1:]).sum()
    return bool(each.batch.rows > each.batch.width and 4 * following < seen.live.sum())


def _cells(each: MicroBatch, first_row: int, turn: int, only: int | None) -> Array:
    """Return the cells to disturb.

    In one kind of row they are the padding and every second document, which the rest must not see.
    In the other they are one cell of each document, which only its later cells must see.
    """
    shape = each.seen.tokens.shape
    chosen = np.zeros(shape, bool)
    rows = zip(chosen, each.documents.reshape(shape), each.seen.live, strict=True)
    for number, (row, documents, live) in enumerate(rows, start=first_row):
        held = np.unique(documents[documents >= 0])
        if ((number + turn) % 2 if only is None else only) == NOTHING_ELSE:
            start = number // 2 % 2 if len(held) > 2 else 0
            row[(documents < 0) | np.isin(documents, held[start:-1:2])] = True
            continue
        for place, document in enumerate(held, start=number // 2 + turn):
            cells = np.flatnonzero(documents == document)
            trained = np.flatnonzero(live[cells])
            if trained.size:
                middle = min(trained[len(trained) // 2] + 1, len(cells) - 1)
                cell = (middle, 0, max(trained[0] - 1, 0))[place % 3]
                row[cells[0 if len(cells) > _LONG_DOCUMENT else cell]] = True
    return chosen


def _probes(
    reruns: Reruns, batches: list[MicroBatch], chosen: list[Array]
) -> Iterator[tuple[MicroBatch, Probe]]:
    disturbed: dict[int, dict[str, list[int]]] = defaultdict(dict)
    for window in reruns.recorded:
        own = [(b, c) for b, c in zip(batches, chosen, strict=True) if b.step == window.number]
        numbers = [int(n) for each, cells in own for n in np.asarray(each.seen.cells)[cells]]
        for part in window.parts:
            for rank, lookup in part.lookups:
                cells = np.flatnonzero(np.isin(np.asarray(part.cells), numbers))
                disturbed[rank][lookup] = cells.tolist()
    again = reruns.run(RerunPlan(reruns.recorded[-1].number, disturbed))
    moved = {w.number: _moved(w, again[w.number]) for w in reruns.recorded if w.number in again}
    for each, cells in zip(batches, chosen, strict=True):
        if each.step in moved:
            yield each, Probe(cells, moved[each.step][each.seen.cells])


def _moved(first: Window, again: Window) -> Array:
    """Return how far each cell's state moved, as a share of the usual distance between states."""
    found = []
    for one, other in zip(first.parts, again.parts, strict=True):
        if one.states is None or other.states is None:
            found.append(np.full(one.tokens.size, np.nan))
            continue
        states = one.states.reshape(one.tokens.size, -1)
        known = states[np.isfinite(states).all(axis=1)]
        size = np.linalg.norm(known, axis=1).mean() if len(known) else np.nan
        change = other.states.reshape(states.shape) - states
        found.append(np.linalg.norm(change, axis=1) / max(size, 1e-30))
    return np.concatenate(found)
