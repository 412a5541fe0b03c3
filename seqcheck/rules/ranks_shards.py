"""Rules on the shards that context and sequence parallelism cut a batch into."""

from collections.abc import Iterator

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.batch import Batch
from seqcheck.trace.boundaries import physical_offsets
from seqcheck.trace.run import Run
from seqcheck.trace.shard_table import across_ranks
from seqcheck.trace.shards import Shard, ShardedBatch, surplus
from seqcheck.trace.vocabulary import IGNORE


@rule("shards-reassemble", "ranks", applies=lambda run: bool(run.sharded_batches))
def shards_reassemble(run: Run) -> Iterator[Violation]:
    """The CP or SP shards together carry the unsharded meaning.

    Each shard is read alone, as a model reads it. Labels that are cut before they are shifted lose
    one target at every cut, and a length that the cut does not divide loses tokens.
    """
    for sharded in run.sharded_batches:
        if sharded.problem:
            yield Violation("unreadable", sharded.problem)
        elif sharded.whole is None:
            yield Violation("no batch", "The ranks hold shards of a batch that nobody loaded.")
        elif not sharded.shards:
            names = [sharded.whole.document_name(d) for d in range(len(sharded.whole.lengths))]
            yield Violation("no shards", f"The batch with {', '.join(names[:4])} reached no rank.")
        else:
            yield from _same_cells(sharded, sharded.whole)


def _same_cells(sharded: ShardedBatch, whole: Batch) -> Iterator[Violation]:
    shards, name_of = sharded.shards, whole.source.name_of
    # A token must stay in its row, unless the rows themselves were flattened or dealt out.
    by_row = all(len(shard.fields.tokens) == whole.rows for shard in shards)
    rows = np.arange(whole.tokens.size) // max(whole.width, 1) * by_row
    held = np.concatenate([shard.fields.tokens.ravel() for shard in shards])
    held_rows = (
        np.concatenate([np.indices(s.fields.tokens.shape)[0].ravel() for s in shards]) * by_row
    )
    real = whole.cells
    for cell in real[surplus((whole.tokens[real], rows[real]), (held, held_rows))][:1]:
        moved = whole.source.origin(whole.tokens[cell]) >= 0 and whole.tokens[cell] in held
        fate = "is in another row" if moved else "is in no shard"
        yield Violation("lost", f"{whole.name(cell)} {fate}.", across_ranks(sharded, cell))
        return
    traced = np.flatnonzero(whole.source.origin(held) >= 0)
    for token in held[traced[surplus((held[traced],), (whole.tokens,))]][:1]:
        cells = np.flatnonzero(whole.tokens == token)
        if cells.size:
            yield Violation(
                "repeated",
                f"{name_of(token)} is held more than once.",
                across_ranks(sharded, cells[0]),
            )
        else:
            yield Violation(
                "foreign", f"{name_of(token)} comes from another batch.", across_ranks(sharded, 0)
            )
        return
    for shard in shards:
        if shard.fields.mask is not None:
            hidden = (shard.fields.mask == 0) & (whole.source.origin(shard.fields.tokens) >= 0)
            for token in shard.fields.tokens[hidden][:1]:
                yield Violation("hidden", f"On rank {shard.rank} the mask hides {name_of(token)}.")
    if whole.fields.predicts is not None:
        yield from _same_targets(sharded, whole, held)


def _same_targets(sharded: ShardedBatch, whole: Batch, held: Array) -> Iterator[Violation]:
    name_of = whole.source.name_of
    predicts = np.concatenate([shard.predicts.ravel() for shard in sharded.shards])
    live, held_live = np.flatnonzero(whole.live), np.flatnonzero(predicts != IGNORE)
    before, after = (
        (whole.tokens[live], whole.predicts[live]),
        (held[held_live], predicts[held_live]),
    )
    for cell in live[surplus(before, after)][:1]:
        message = (
            f"{whole.name(cell)} should predict {name_of(whole.predicts[cell])}, and does so in "
            "no shard."
        )
        if not any(shard.fields.shifted for shard in sharded.shards):
            message += (
                " Shift the labels before the cut, and return them as shift_labels. If a sharder's "
                "`labels` is shifted already, declare it: --set labels_shifted=true."
            )
        yield Violation("target lost", message, across_ranks(sharded, cell, "predicts"))
        return
    for index in held_live[surplus(after, before)][:1]:
        message = (
            f"In a shard {name_of(held[index])} predicts {name_of(predicts[index])}, and in the "
            "batch it does not."
        )
        cell = int(np.argmax(whole.tokens == held[index]))
        yield Violation("target added", message, across_ranks(sharded, cell, "predicts"))


def _cut_is_declared(run: Run) -> bool:
    declared = run.sharding is not None and run.sharding.cut != "any"
    return declared and any(d.whole is not None and d.shards for d in run.sharded_batches)


@rule("layout-matches-metadata", "ranks", applies=_cut_is_declared)
def layout_matches_metadata(run: Run) -> Iterator[Violation]:
    """The cut is the one that the boundaries tell attention and RoPE to expect.

    Ring attention works out each token's place from the rank, the cut and `cu_seqlens`. Shards that
    hold all the tokens, in another arrangement, are attended to in the wrong order.
    """
    assert run.sharding is not None
    for sharded in run.sharded_batches:
        if sharded.whole is not None:
            for index, shard in enumerate(sharded.shards):
                yield from _in_place(run, sharded, sharded.whole, index, shard)


def _in_place(
    run: Run, sharded: ShardedBatch, whole: Batch, index: int, shard: Shard
) -> Iterator[Violation]:
    assert run.sharding is not None
    cut, sp = run.sharding.cut, run.case.layout.sp
    cp = len(sharded.shards) // sp
    rows = len(shard.fields.tokens)
    if not rows or whole.tokens.size % rows:
        yield Violation("rows", f"Rank {shard.rank} holds {rows} rows of a batch of {whole.rows}.")
        return
    width = whole.tokens.size // rows
    told = next(iter(physical_offsets(shard.fields).values()), None)
    loaded = next(iter(physical_offsets(whole.fields).values()), None)
    if (
        told is not None
        and loaded is not None
        and rows == 1
        and set(told.tolist()) != set(loaded.tolist())
    ):
        message = (
            f"Rank {shard.rank} has boundaries {told.tolist()}, and its batch has "
            f"{np.unique(loaded).tolist()}."
        )
        yield Violation("boundaries", message)
        return
    offsets = told if cut == "per_document" and told is not None else np.array([0, width])
    parts = cp if cut == "contiguous" or cp == 1 else 2 * cp
    if (offsets % parts).any() or (cp > 1 and offsets[-1] != width) or width % (cp * sp):
        message = (
            f"A {cut} cut over {cp * sp} ranks needs multiples of {max(parts, cp * sp)} up to "
            f"{width}, not {offsets.tolist()}."
        )
        yield Violation("indivisible", message)
        return
    columns = np.arange(width)
    if cp > 1:
        lengths = np.diff(offsets)
        chunk = (columns - np.repeat(offsets[:-1], lengths)) * parts // np.repeat(lengths, lengths)
        owner = chunk if cut == "contiguous" else np.minimum(chunk, parts - 1 - chunk)
        columns = columns[owner == index // sp]
    columns = columns.reshape(sp, -1)[index % sp]
    cells = np.arange(rows)[:, None] * width + columns
    if shard.fields.tokens.shape != cells.shape:
        message = (
            f"Rank {shard.rank} holds {shard.fields.tokens.shape[1]} columns, and a {cut} cut "
            f"gives it {len(columns)}."
        )
        yield Violation("misplaced", message, across_ranks(sharded, 0))
        return
    for cell, token in zip(
        *(a[whole.tokens[cells] != shard.fields.tokens][:1] for a in (cells, shard.fields.tokens)),
        strict=True,
    ):
        message = (
            f"A {cut} cut gives rank {shard.rank} {whole.name(cell)} where it holds "
            f"{whole.source.name_of(token)}."
        )
        yield Violation("misplaced", message, across_ranks(sharded, cell))
    dense = whole.fields.dense_mask
    if dense is not None and shard.dense_mask is not None and rows == whole.rows:
        due = dense[: len(shard.dense_mask), columns]
        if not np.array_equal(due, shard.dense_mask):
            yield Violation(
                "dense mask",
                f"Rank {shard.rank}'s dense mask is not the rows of its own tokens, with all key "
                "columns.",
            )
