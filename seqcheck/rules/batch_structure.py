"""Rules on positions and on the boundaries between documents."""

from collections.abc import Iterator

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.rules.rule import batch_rule, rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.batch import Batch
from seqcheck.trace.boundaries import physical_offsets
from seqcheck.trace.grid import CU_SEQLENS_KEYS, MAX_SEQLEN_KEYS
from seqcheck.trace.run import Run
from seqcheck.trace.shard_table import across_ranks
from seqcheck.trace.shards import ShardedBatch, surplus
from seqcheck.trace.table import at_cell


def _has_positions(run: Run) -> bool:
    return bool(run.sharded_batches) or any(b.fields.positions is not None for b in run.batches)


@rule("positions-correct", "batch", applies=_has_positions)
def positions_correct(run: Run) -> Iterator[Violation]:
    """Positions count up from the origin inside each document, also after sharding.

    RoPE reads distances from them, and packed attention reads boundaries. A shard that is given
    no positions counts from 0, as if it began the document.
    """
    for batch in run.batches:
        if batch.fields.positions is not None:
            positions, due = batch.fields.positions.ravel(), batch.due_positions
            for cell in np.flatnonzero(batch.real & (positions != due))[:1]:
                message = f"{batch.name(cell)} is at position {positions[cell]}, not {due[cell]}."
                if batch.starts[cell] and cell == batch.cells[0] and 0 < positions[cell] <= 2:
                    message += (
                        f" If that is meant, declare it: --set first_position={positions[cell]}."
                    )
                yield Violation(
                    "wrong position", message, at_cell(batch, cell, "position", expected=due)
                )
    for sharded in run.sharded_batches:
        yield from _positions_travel(sharded)


def _positions_travel(sharded: ShardedBatch) -> Iterator[Violation]:
    whole, shards = sharded.whole, sharded.shards
    if whole is None or not shards:
        return
    given = whole.fields.positions
    due = whole.due_positions if given is None else given.ravel()
    tokens = np.concatenate([shard.fields.tokens.ravel() for shard in shards])
    positions = np.concatenate([shard.positions.ravel() for shard in shards])
    cells = whole.cells[np.isin(whole.tokens[whole.cells], tokens)]
    for cell in cells[surplus((whole.tokens[cells], due[cells]), (tokens, positions))][:1]:
        message = f"{whole.name(cell)} is not at position {due[cell]} in any shard."
        if any(shard.fields.positions is None for shard in shards):
            message += " The shards have no position_ids, so each counts from 0."
        yield Violation("shard position", message, across_ranks(sharded, cell, "position"))


def run_together_hint(batch: Batch) -> str:
    """SFT documents that no field parts may have been joined on purpose."""
    if batch.declared_starts or batch.source.case.kind != "sft":
        return ""
    return " If documents are meant to run together, declare it: --set cross_documents=true."


def _has_boundaries(batch: Batch) -> bool:
    marked = batch.declared_starts.keys() - {"position_ids"} or batch.fields.metadata
    return bool(len(batch.cells) and (marked or batch.shares_rows))


@batch_rule("boundaries-consistent", when=_has_boundaries)
def boundaries_consistent(batch: Batch) -> Iterator[Violation]:
    """cu_seqlens, max_seqlen, seq_idx and positions describe the same documents.

    Attention, RoPE and state-space layers each read another of these fields. One that misses a
    boundary lets a document see its neighbour; one that adds a boundary cuts off its context.
    """
    cells = batch.cells
    same_row = np.diff(cells // batch.width) == 0
    due = batch.starts[cells[1:]]
    if not batch.declared_starts and batch.fields.dense_mask is None:
        for cell in cells[1:][due & same_row][:1]:
            message = f"{batch.name(cell)} starts a document in mid-row, and no field says so."
            message += run_together_hint(batch)
            yield Violation("unmarked", message, at_cell(batch, cell, "position"))
    for key, starts in batch.declared_starts.items():
        segment = np.cumsum(starts)
        marked = np.diff(segment[cells]) > 0
        # Offsets run through the whole batch, so they must also part one row from the next.
        judged = same_row | key.startswith("cu_")
        for cell in cells[1:][(marked != due) & judged][:1]:
            fault = "misses the boundary" if batch.starts[cell] else "splits a document"
            table = at_cell(
                batch,
                cell,
                "position",
                **{f"by {key}": segment - 1, "document": np.cumsum(batch.starts) - 1},
            )
            yield Violation(f"{key} {fault}", f"{key} {fault} before {batch.name(cell)}.", table)
    yield from _offsets_sound(batch)
    yield from _dense_mask_parts(batch)


def _offsets_sound(batch: Batch) -> Iterator[Violation]:
    metadata, size, encoding = batch.fields.metadata, batch.tokens.size, batch.source.encoding
    physical = physical_offsets(batch.fields)
    longest = {int(batch.lengths.max())}
    for key, offsets in physical.items():
        shown = f"{key} is {_show(metadata[key])}"
        if len(offsets) < 2 or metadata[key].flat[0] != 0 or (np.diff(offsets) < 0).any():
            yield Violation("offsets", f"{shown}, but offsets start at 0 and never fall.")
        elif not batch.cells[-1] < offsets[-1] <= size:
            message = (
                f"{shown}, but the real tokens end at {batch.cells[-1] + 1} and the batch "
                f"at {size}."
            )
            yield Violation("last offset", message)
        else:
            longest.add(int(np.diff(offsets).max()))
    for key in metadata.keys() & CU_SEQLENS_KEYS - physical.keys():
        # Beside padded offsets, the plain ones add up the documents' own lengths.
        lengths = np.diff(np.maximum.accumulate(np.atleast_2d(metadata[key]), axis=1)).ravel()
        lengths, due = lengths[lengths > 0][: len(batch.lengths)], batch.lengths
        as_padded = any(np.array_equal(metadata[key], metadata[other]) for other in physical)
        # Unscored, unmasked and equal to the padding, a last end token cannot be told from it.
        slack = batch.fields.shifted and encoding.eos_token_id in encoding.pad_ids
        agree = len(lengths) == len(due) and ((lengths >= due) & (lengths <= due + slack)).all()
        if not as_padded and not agree:
            message = f"{key} is {_show(metadata[key])}, but the documents are {_show(due)} long."
            yield Violation("lengths", message)
    for key in MAX_SEQLEN_KEYS:
        if key in metadata and (given := int(metadata[key].max(initial=0))) not in longest:
            message = (
                f"{key} is {given}, but the longest document has {batch.lengths.max()} tokens."
            )
            if given < batch.lengths.max():
                yield Violation("max_seqlen too small", f"{message} Attention will skip the rest.")
            elif given > max(longest):
                yield Violation(
                    "max_seqlen too large", f"{message} That only wastes time.", warning=True
                )


def _dense_mask_parts(batch: Batch) -> Iterator[Violation]:
    for row, attends in batch.attention():
        first = row * batch.width
        real = batch.real[first : first + batch.width]
        document = np.cumsum(batch.starts[first : first + batch.width])
        leaks = attends & real & real[:, None] & (document[:, None] > document)
        for query, key in np.argwhere(leaks)[:1] + first:
            message = f"The dense mask lets {batch.name(query)} attend to {batch.name(key)}."
            yield Violation("dense mask", message, at_cell(batch, query, "position"))


def _show(numbers: Array) -> str:
    flat = numbers.ravel().tolist()
    return str(flat) if len(flat) <= 10 else f"{str(flat[:7])[:-1]}, ..., {flat[-1]}]"
