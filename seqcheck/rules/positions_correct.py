"""The rule on `position_ids`."""

import numpy as np

from seqcheck.core.fields import POSITIONS
from seqcheck.core.observation import Array
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violations, at, first, in_shards
from seqcheck.trace.run import Run
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.untraced import UntracedBatch


def _axes(batch: TracedBatch) -> list[Array]:
    """Return each axis of the batch's positions. On generated text, all axes count alike."""
    side = batch.fields.side
    shape = batch.fields.tokens.shape
    given = batch.snapshot.arrays.get(f"{side}_{POSITIONS.name}" if side else POSITIONS.name)
    if given is not None and given.ndim == 3 and POSITIONS.fits(given.shape, shape):
        return list(POSITIONS.by_axis(given, shape))
    return [] if batch.fields.positions is None else [batch.fields.positions]


@rule(
    "positions-correct",
    "batch",
    needs="It needs position_ids in the output.",
    when=_axes,
    reads=Observes.BATCHES | Observes.TOKENS | Observes.SHARDS,
)
def positions_correct(batch: TracedBatch) -> Violations:
    """Positions count up from the origin inside each document, also after sharding.

    RoPE reads distances from them, and packed attention reads boundaries. A shard that is given
    no positions counts from 0, as if it began the document.
    """
    axes = _axes(batch)
    due = batch.due_positions
    for axis, positions in enumerate(map(np.ravel, axes)):
        for cell in first(batch.real & (positions != due)):
            on = f" on axis {axis}" if len(axes) > 1 else ""
            message = f"{batch.name(cell)} is at position {positions[cell]}{on}, not {due[cell]}."
            origin = batch.origin[cell]
            in_example = origin - batch.source.sequence_at(origin).kept.start if origin >= 0 else 0
            if in_example > 0 and positions[cell] == in_example:
                message += " If it is meant to run on, declare it: --set positions_run_on=true."
            elif batch.starts[cell] and cell == batch.cells[0] and 0 < positions[cell] <= 2:
                message += f" If that is meant, declare it: --set first_position={positions[cell]}."
            lines = ({f"axis {axis}": positions} if on else {}) | {"expected": due}
            violation = at(batch, cell, "wrong position", message, "position", lines)
            yield violation.measuring("position", due[cell], positions[cell])


@positions_correct.also(when=lambda run: run.matches)
def _kept_in_shards(run: Run) -> Violations:
    for sharded in run.sharded_batches:
        whole = sharded.whole
        due = whole.positions
        tokens = sharded.tokens
        positions = sharded.joined(lambda shard: shard.positions)
        cells = whole.cells[np.isin(whole.tokens[whole.cells], tokens)]
        if (cell := sharded.first_lost(cells, due, positions)) is not None:
            message = f"{whole.name(cell)} is not at position {due[cell]} in any shard."
            if any(shard.fields.positions is None for shard in sharded.shards):
                message += " The shards have no position_ids, so each counts from 0."
            violation = in_shards(sharded, cell, "shard position", message, show="position")
            found = positions[tokens == whole.tokens[cell]][0]
            yield violation.measuring("position", due[cell], found)


@positions_correct.also(
    when=lambda batch: batch.fields.positions is not None and not batch.is_shard
)
def _runs_start_at_origin(batch: UntracedBatch) -> Violations:
    """Check that each run of consecutive positions starts at the origin.

    With no trace to say where documents start, any run may be one.
    """
    assert batch.fields.positions is not None
    positions = batch.fields.positions.ravel()
    origin = batch.policy.first_position
    begins = positions == origin
    begins[1:] |= positions[1:] - 1 != positions[:-1]
    begins[batch.row_starts] = True
    if batch.mask is not None:
        begins[1:] |= batch.real[1:] & ~batch.real[:-1] & (positions[1:] != origin)
    runs = np.flatnonzero(begins)
    for cell in runs[(positions[runs] != origin) & np.logical_or.reduceat(batch.real, runs)]:
        earlier = batch.cells[: np.searchsorted(batch.cells, cell)][-1:]
        earlier = earlier[earlier // batch.width == cell // batch.width]
        if earlier.size and positions[earlier[0]] + 1 == positions[cell]:
            continue  # The count steps over padding in mid-row.
        hint = "" if earlier.size else " Pass sharded=True for a shard, or declare first_position."
        message = (
            f"The position at {batch.name(cell)} is {positions[cell]}, which neither follows the "
            f"one before it nor is {origin}.{hint}"
        )
        yield at(batch, cell, "wrong position", message)
        return
