"""Rules on the shards that context and sequence parallelism cut a batch into."""

from collections.abc import Iterator

import numpy as np

from seqcheck.core.fields import CU_SEQLENS, LABELS, PADDED_CU_SEQLENS, SEQ_IDX, TOKENS
from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Place, Violation, first, in_shards
from seqcheck.trace.boundaries import physical_offsets
from seqcheck.trace.run import Run
from seqcheck.trace.shards import Shard, ShardedBatch, surplus
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.vocabulary import IGNORE


@rule(
    "shards-reassemble",
    "ranks",
    needs="It needs a layout that shards: --layout cp=2.",
    when=lambda run: run.sharded_batches,
    reads=Observes.SHARDS,
)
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
            message = f"The batch with {', '.join(names[:4])} reached no rank."
            violation = Violation("no shards", message).placed(stage="model_input")
            for token in sharded.whole.tokens[sharded.whole.cells[:1]]:
                violation = violation.placed(token=token).measuring(
                    "count", Bound("at least", 1), 0
                )
            yield violation
        else:
            yield from _same_cells(sharded, sharded.whole)


def _same_cells(sharded: ShardedBatch, whole: TracedBatch) -> Iterator[Violation]:
    shards, name_of = sharded.shards, whole.source.name_of
    # A token must stay in its row, unless the rows themselves were flattened or dealt out.
    by_row = all(len(shard.fields.tokens) == whole.rows for shard in shards)
    rows = np.arange(whole.tokens.size) // max(whole.width, 1) * by_row
    held = np.concatenate([shard.fields.tokens.ravel() for shard in shards])
    held_rows = (
        np.concatenate([np.indices(s.fields.tokens.shape)[0].ravel() for s in shards]) * by_row
    )

    def counted(violation: Violation, token: int) -> Violation:
        due, found = (np.count_nonzero(ids == token) for ids in (whole.tokens, held))
        return violation.placed(token=token).measuring("count", due, found)

    real = whole.cells
    for cell in real[surplus((whole.tokens[real], rows[real]), (held, held_rows))][:1]:
        moved = whole.source.origin(whole.tokens[cell]) >= 0 and whole.tokens[cell] in held
        fate = "is in another row" if moved else "is in no shard"
        yield counted(
            in_shards(sharded, cell, "lost", f"{whole.name(cell)} {fate}."), whole.tokens[cell]
        )
        return
    traced = np.flatnonzero(whole.source.origin(held) >= 0)
    for token in held[traced[surplus((held[traced],), (whole.tokens,))]][:1]:
        cells = np.flatnonzero(whole.tokens == token)
        cause, fate = (
            ("repeated", "is held more than once")
            if cells.size
            else ("foreign", "comes from another batch")
        )
        cell = cells[0] if cells.size else 0
        yield counted(in_shards(sharded, cell, cause, f"{name_of(token)} {fate}."), token)
        return
    for shard in shards:
        if shard.fields.mask is not None:
            hidden = (shard.fields.mask == 0) & (whole.source.origin(shard.fields.tokens) >= 0)
            for token in shard.fields.tokens[hidden][:1]:
                violation = Violation(
                    "hidden", f"On rank {shard.rank} the mask hides {name_of(token)}."
                )
                place = {"stage": "model_input", "ranks": (shard.rank,), "token": token}
                yield violation.placed(**place).measuring("mask", 1, 0)
    if whole.fields.predicts is not None:
        yield from _same_targets(sharded, whole, held)
    for name, values in whole.fields.others.items():
        if all(name in shard.fields.others for shard in shards):
            carried = np.concatenate([shard.fields.others[name].ravel() for shard in shards])
            lost = surplus((whole.tokens[real], values.ravel()[real]), (held, carried))
            for cell in real[lost][:1]:
                message = f"In the shards, {whole.name(cell)} has another token's {name}."
                yield in_shards(sharded, cell, f"{name} moved", message).placed(field=name)


def _same_targets(sharded: ShardedBatch, whole: TracedBatch, held: Array) -> Iterator[Violation]:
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
        violation = in_shards(sharded, cell, "target lost", message, show="predicts")
        yield violation.measuring("target", whole.predicts[cell], IGNORE)
        return
    for index in held_live[surplus(after, before)][:1]:
        message = (
            f"In a shard {name_of(held[index])} predicts {name_of(predicts[index])}, and in the "
            "batch it does not."
        )
        cell = int(np.argmax(whole.tokens == held[index]))
        violation = in_shards(sharded, cell, "target added", message, show="predicts")
        yield violation.measuring("target", IGNORE, predicts[index])


def _cut_is_declared(run: Run) -> bool:
    declared = run.sharding is not None and run.sharding.cut != "any" and not run.sharding.pads
    return declared and any(d.whole is not None and d.shards for d in run.sharded_batches)


@rule(
    "layout-matches-metadata",
    "ranks",
    needs='Declare the cut that attention expects: Target(..., cut="zigzag").',
    when=_cut_is_declared,
    reads=Observes.SHARDS,
)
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


def _only_ulysses_cuts(run: Run) -> bool:
    layout, whole = run.case.layout, any(d.whole and d.shards for d in run.sharded_batches)
    return layout.cp == 1 < layout.sp and whole and not _cut_is_declared(run)


@layout_matches_metadata.also(when=_only_ulysses_cuts)
def _in_rank_order(run: Run) -> Iterator[Violation]:
    """Ulysses joins the shards in rank order before attention, so no cut needs declaring."""
    for sharded in run.sharded_batches:
        whole, grids = sharded.whole, [shard.fields.tokens for shard in sharded.shards]
        if whole is None or len({len(grid) for grid in grids}) != 1:
            continue
        joined = np.hstack(grids).ravel()
        found = joined[whole.source.origin(joined) >= 0]
        cells = np.flatnonzero(whole.source.origin(whole.tokens) >= 0)
        if np.array_equal(np.sort(found), np.sort(whole.tokens[cells])):
            for index in first(found != whole.tokens[cells]):
                message = (
                    "Ulysses joins the shards in rank order, which puts "
                    f"{whole.source.name_of(found[index])} in the place of "
                    f"{whole.name(cells[index])}."
                )
                yield in_shards(sharded, cells[index], "misplaced", message)


def _in_place(
    run: Run, sharded: ShardedBatch, whole: TracedBatch, index: int, shard: Shard
) -> Iterator[Violation]:
    assert run.sharding is not None
    cut, sp = run.sharding.cut, run.case.layout.sp
    cp = len(sharded.shards) // sp
    rows = len(shard.fields.tokens)

    def holds(violation: Violation, due: Array | None = None) -> Violation:
        place = {"ranks": (shard.rank,), "batch": shard.index, "field": shard.fields.token_key}
        found = shard.fields.tokens.tolist()
        expected = Bound("not", found) if due is None else due
        return violation.placed(stage="model_input", **place).measuring("value", expected, found)

    if not rows or whole.tokens.size % rows:
        yield holds(
            Violation("rows", f"Rank {shard.rank} holds {rows} rows of a batch of {whole.rows}.")
        )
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
        yield Violation("boundaries", message, expected=loaded.tolist(), found=told.tolist())
        return
    offsets = told if cut == "per_document" and told is not None else np.array([0, width])
    parts = cp if cut == "contiguous" or cp == 1 else 2 * cp
    if (offsets % parts).any() or (cp > 1 and offsets[-1] != width) or width % (cp * sp):
        message = (
            f"A {cut} cut over {cp * sp} ranks needs multiples of {max(parts, cp * sp)} up to "
            f"{width}, not {offsets.tolist()}."
        )
        yield holds(Violation("indivisible", message))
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
        yield holds(in_shards(sharded, 0, "misplaced", message), whole.tokens[cells])
        return
    for cell, token in zip(
        *(a[whole.tokens[cells] != shard.fields.tokens][:1] for a in (cells, shard.fields.tokens)),
        strict=True,
    ):
        message = (
            f"A {cut} cut gives rank {shard.rank} {whole.name(cell)} where it holds "
            f"{whole.source.name_of(token)}."
        )
        yield holds(in_shards(sharded, cell, "misplaced", message), whole.tokens[cells])
    dense = whole.fields.dense_mask
    if dense is not None and shard.dense_mask is not None and rows == whole.rows:
        due = dense[: len(shard.dense_mask), columns]
        if not np.array_equal(due, shard.dense_mask):
            yield Violation(
                "dense mask",
                f"Rank {shard.rank}'s dense mask is not the rows of its own tokens, with all key "
                "columns.",
            )


def _first_of(snapshot: Snapshot, *keys: str) -> tuple[str, Array | None]:
    return next(((k, snapshot.arrays[k]) for k in keys if k in snapshot.arrays), ("", None))


def _told(run: Run) -> list[tuple[Place, Snapshot, Array]]:
    """The model inputs that say how they are packed, each with where its documents lie."""
    told = []
    for rank, seen in enumerate(run.observations):
        for index, snapshot in enumerate(seen.model_input):
            key, offsets = _first_of(snapshot, *PADDED_CU_SEQLENS.keys, *CU_SEQLENS.keys)
            if snapshot.qkv_format and offsets is not None:
                place = Place(stage="model_input", ranks=(rank,), batch=index, field=key)
                told.append((place, snapshot, offsets.ravel()))
    return told


@layout_matches_metadata.also(when=_told)
def _attention_is_told_of_every_token(run: Run) -> Iterator[Violation]:
    for place, snapshot, offsets in _told(run):
        who, shown = f"Rank {place.ranks[0]}", np.unique(offsets).tolist()
        ranks = int(snapshot.arrays.get("local_cp_size", np.array(run.case.layout.cp)).max())
        _, held = _first_of(snapshot, *TOKENS.keys, LABELS.name)
        seq_idx = snapshot.arrays.get(SEQ_IDX.name)
        if snapshot.qkv_format != "thd":
            message = (
                f"{who} has the boundaries {shown}, and qkv_format is {snapshot.qkv_format}. "
                "Attention and RoPE read boundaries only under thd."
            )
            yield Violation("qkv_format", message, place=place)
        elif held is not None and (held.size * ranks != offsets[-1] or held.size > held.shape[-1]):
            message = (
                f"{who} holds {' x '.join(map(str, held.shape))} of {held.size * ranks} tokens, "
                f"and attention is told of one row with the boundaries {shown}."
            )
            violation = Violation("not covered", message, place=place)
            yield violation.measuring("value", Bound("not", offsets.tolist()), offsets)
        elif seq_idx is not None and seq_idx.size == offsets[-1]:
            starts = [0, *(np.flatnonzero(np.diff(seq_idx.ravel())) + 1).tolist(), seq_idx.size]
            if starts != shown:
                message = f"{who} has the boundaries {shown}, and its seq_idx changes at {starts}."
                yield Violation("seq_idx", message, place=place)


@layout_matches_metadata.also(when=lambda r: r.sharding and r.sharding.pads and r.sharded_batches)
def _padded_documents_are_cut_in_place(run: Run) -> Iterator[Violation]:
    """Where the cut pads each document itself, the padded boundaries say where its tokens lie."""
    for sharded in run.sharded_batches:
        whole, parts = sharded.whole, 2 * len(sharded.shards)
        if whole is None or not sharded.shards:
            continue
        loaded, told = (
            np.unique(next(iter(physical_offsets(fields).values()), 0))
            for fields in (whole.fields, sharded.shards[0].fields)
        )
        lengths = np.diff(told)
        if len(told) != len(loaded) or (lengths < np.diff(loaded)).any() or (lengths % parts).any():
            message = f"The boundaries {loaded.tolist()} are padded to {told.tolist()}."
            yield Violation("boundaries", message, expected=loaded.tolist(), found=told.tolist())
            continue
        offset = np.arange(told[-1]) - np.repeat(told[:-1], lengths)
        chunk = offset * parts // np.repeat(lengths, lengths)
        is_loaded = offset < np.repeat(np.diff(loaded), lengths)
        cells = np.where(is_loaded, offset + np.repeat(loaded[:-1], lengths), -1)
        for index, shard in enumerate(sharded.shards):
            due = cells[np.minimum(chunk, parts - 1 - chunk) == index]
            held = np.resize(shard.fields.tokens, len(due))
            for cell in due[(due >= 0) & (whole.tokens[due] != held)][:1]:
                message = (
                    f"Rank {shard.rank} holds another token in the place of {whole.name(cell)}."
                )
                yield in_shards(sharded, cell, "misplaced", message)
