"""Rules on the shards that context and sequence parallelism cut a batch into."""

import numpy as np

from seqcheck.core.fields import CU_SEQLENS, LABELS, PADDED_CU_SEQLENS, SEQ_IDX, TOKENS
from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation, Violations, first, first_of, in_shards
from seqcheck.trace.run import Run
from seqcheck.trace.shards import ShardedBatch, surplus
from seqcheck.trace.vocabulary import IGNORE


@rule(
    "shards-reassemble",
    "ranks",
    needs="It needs a layout that shards: --layout cp=2.",
    when=lambda run: run.matches,
    reads=Observes.SHARDS,
)
def shards_reassemble(run: Run) -> Violations:
    """The CP or SP shards together carry the unsharded meaning.

    Each shard is read alone, as a model reads it. Labels that are cut before they are shifted lose
    one target at every cut, and a length that the cut does not divide loses tokens.
    """
    for each in run.matches:
        if isinstance(each, ShardedBatch):
            yield from _same_cells(each)
        elif whole := each.whole:
            names = [whole.document_name(d) for d in range(len(whole.lengths))]
            message = f"The batch with {', '.join(names[:4])} reached no rank."
            violation = Violation("no shards", message, stage="model_input")
            if whole.cells.size:
                token = whole.tokens[whole.cells[0]]
                violation = violation.measuring("count", Bound("at least", 1), 0, token=token)
            yield violation
        elif each.problem:
            yield Violation("unreadable", each.problem)
        else:
            yield Violation("no batch", "The ranks hold shards of a batch that nobody loaded.")


def _same_cells(sharded: ShardedBatch) -> Violations:
    whole = sharded.whole
    shards = sharded.shards
    name_of = whole.source.name_of
    # A token must stay in its row, unless the rows themselves were flattened or dealt out.
    by_row = all(len(shard.tokens) == whole.rows for shard in shards)
    rows = np.arange(whole.tokens.size) // whole.width * by_row
    held = sharded.tokens
    held_rows = sharded.joined(lambda shard: np.indices(shard.tokens.shape)[0]) * by_row

    def counted(violation: Violation, token: int) -> Violation:
        due, found = (np.count_nonzero(ids == token) for ids in (whole.tokens, held))
        return violation.measuring("count", due, found, token=token)

    if (cell := sharded.first_lost(whole.cells, rows, held_rows)) is not None:
        token = whole.tokens[cell]
        moved = whole.source.origin(token) >= 0 and token in held
        fate = "is in another row" if moved else "is in no shard"
        yield counted(in_shards(sharded, cell, "lost", f"{whole.name(cell)} {fate}."), token)
        return
    traced = np.flatnonzero(whole.source.origin(held) >= 0)
    if (token := first_of(held[traced[surplus((held[traced],), (whole.tokens,))]])) is not None:
        cell = int(np.argmax(whole.tokens == token))
        cause = "repeated" if token in whole.tokens else "foreign"
        fate = "is held more than once" if cause == "repeated" else "comes from another batch"
        yield counted(in_shards(sharded, cell, cause, f"{name_of(token)} {fate}."), token)
        return
    for shard in shards:
        if shard.fields.mask is not None:
            hidden = (shard.fields.mask == 0) & (whole.source.origin(shard.tokens) >= 0)
            if (token := first_of(shard.tokens[hidden])) is not None:
                message = f"On rank {shard.rank} the mask hides {name_of(token)}."
                violation = Violation("hidden", message, stage="model_input", ranks=(shard.rank,))
                yield violation.measuring("mask", 1, 0, token=token)
    if whole.has_targets:
        yield from _same_targets(sharded)
    for name, values in whole.fields.others.items():
        if all(name in shard.fields.others for shard in shards):
            carried = np.concatenate([shard.fields.others[name].ravel() for shard in shards])
            if (cell := sharded.first_lost(whole.cells, values.ravel(), carried)) is not None:
                message = f"In the shards, {whole.name(cell)} has another token's {name}."
                yield in_shards(sharded, cell, f"{name} moved", message)


def _same_targets(sharded: ShardedBatch) -> Violations:
    whole = sharded.whole
    name_of = whole.source.name_of
    held = sharded.tokens
    predicts = sharded.joined(lambda shard: shard.fields.targets)
    if (
        cell := sharded.first_lost(np.flatnonzero(whole.live), whole.predicts, predicts)
    ) is not None:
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
    for index in first(
        surplus((held, predicts), (whole.tokens, whole.predicts)) & (predicts != IGNORE)
    ):
        message = (
            f"In a shard {name_of(held[index])} predicts {name_of(predicts[index])}, and in the "
            "batch it does not."
        )
        cell = int(np.argmax(whole.tokens == held[index]))
        violation = in_shards(sharded, cell, "target added", message, show="predicts")
        yield violation.measuring("target", IGNORE, predicts[index])


def _cut_is_declared(run: Run) -> bool:
    declared = run.sharding is not None and run.sharding.cut != "any" and not run.sharding.pads
    return declared and bool(run.sharded_batches)


@rule(
    "layout-matches-metadata",
    "ranks",
    needs='It needs shards, and the cut that attention expects: Target(..., cut="zigzag").',
    when=_cut_is_declared,
    reads=Observes.SHARDS,
)
def layout_matches_metadata(run: Run) -> Violations:
    """The cut is the one that the boundaries tell attention and RoPE to expect.

    Ring attention works out each token's place from the rank, the cut and `cu_seqlens`. Shards that
    hold all the tokens, in another arrangement, are attended to in the wrong order.
    """
    assert run.sharding is not None
    for sharded in run.sharded_batches:
        for index in range(len(sharded.shards)):
            yield from _in_place(sharded, index, run.sharding.cut, run.case.layout.sp)


def _only_ulysses_cuts(run: Run) -> bool:
    layout = run.case.layout
    return layout.cp == 1 < layout.sp and bool(run.sharded_batches) and not _cut_is_declared(run)


@layout_matches_metadata.also(when=_only_ulysses_cuts)
def _in_rank_order(run: Run) -> Violations:
    """Check that the shards are in rank order, which is how Ulysses joins them."""
    for sharded in run.sharded_batches:
        whole = sharded.whole
        grids = [shard.tokens for shard in sharded.shards]
        if len({len(grid) for grid in grids}) != 1:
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


def _owners(offsets: Array, ranks: int, parts: int) -> Array:
    """Return the CP rank of each column, where each document is cut into `parts` equal chunks.

    With twice as many chunks as ranks, the later half is dealt in reverse, which is the zigzag.
    """
    sizes = np.repeat(np.diff(offsets) // parts, parts)
    chunks = np.repeat(np.arange(len(sizes)) % parts, sizes)
    return np.asarray(np.minimum(chunks, 2 * ranks - 1 - chunks))


def _in_place(sharded: ShardedBatch, index: int, cut: str, sp: int) -> Violations:
    """Check that one shard holds the cells that the cut gives it."""
    whole = sharded.whole
    shard = sharded.shards[index]
    cp = len(sharded.shards) // sp
    rows = len(shard.tokens)

    def holds(violation: Violation, due: Array | None = None) -> Violation:
        place = {"ranks": (shard.rank,), "batch": shard.index, "field": shard.fields.token_key}
        found = shard.tokens.tolist()
        expected = Bound("not", found) if due is None else due
        return violation.measuring("value", expected, found, stage="model_input", **place)

    if not rows or whole.tokens.size % rows:
        yield holds(
            Violation("rows", f"Rank {shard.rank} holds {rows} rows of a batch of {whole.rows}.")
        )
        return
    width = whole.tokens.size // rows
    told = first_of(shard.fields.offsets.values())
    loaded = first_of(whole.fields.offsets.values())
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
        yield holds(Violation("indivisible", message))
        return
    columns = np.arange(width)
    if cp > 1:
        columns = columns[_owners(offsets, cp, parts) == index // sp]
    columns = columns.reshape(sp, -1)[index % sp]
    cells = np.arange(rows)[:, None] * width + columns
    if shard.tokens.shape != cells.shape:
        message = (
            f"Rank {shard.rank} holds {shard.tokens.shape[1]} columns, and a {cut} cut "
            f"gives it {len(columns)}."
        )
        yield holds(in_shards(sharded, 0, "misplaced", message), whole.tokens[cells])
        return
    for place in first(whole.tokens[cells] != shard.tokens):
        cell = cells.flat[place]
        token = shard.tokens.flat[place]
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


def _held(snapshot: Snapshot, *keys: str) -> str:
    """Return the first of the keys that the snapshot has, or an empty string."""
    return next((key for key in keys if key in snapshot.arrays), "")


def _told(run: Run) -> list[tuple[int, int, Snapshot, str]]:
    """Return each model input that says how it is packed, with its rank, index and offsets' key."""
    return [
        (rank, index, snapshot, key)
        for rank, seen in enumerate(run.observations)
        for index, snapshot in enumerate(seen.model_input)
        if snapshot.qkv_format
        and (key := _held(snapshot, *PADDED_CU_SEQLENS.keys, *CU_SEQLENS.keys))
    ]


@layout_matches_metadata.also(when=_told)
def _attention_is_told_of_every_token(run: Run) -> Violations:
    for rank, index, snapshot, key in _told(run):
        who = f"Rank {rank}"
        offsets = snapshot.arrays[key].ravel()
        shown = np.unique(offsets).tolist()
        ranks = int(np.max(snapshot.arrays.get("local_cp_size", run.case.layout.cp)))
        held = snapshot.arrays.get(_held(snapshot, *TOKENS.keys, LABELS.name))
        seq_idx = snapshot.arrays.get(SEQ_IDX.name)
        if snapshot.qkv_format != "thd":
            message = (
                f"{who} has the boundaries {shown}, and qkv_format is {snapshot.qkv_format}. "
                "Attention and RoPE read boundaries only under thd."
            )
            yield Violation("qkv_format", message)
        elif held is not None and (held.size * ranks != offsets[-1] or held.size > held.shape[-1]):
            message = (
                f"{who} holds {' x '.join(map(str, held.shape))} of {held.size * ranks} tokens, "
                f"and attention is told of one row with the boundaries {shown}."
            )
            violation = Violation(
                "not covered", message, stage="model_input", ranks=(rank,), batch=index
            )
            yield violation.measuring("value", Bound("not", offsets.tolist()), offsets, field=key)
        elif seq_idx is not None and seq_idx.size == offsets[-1]:
            starts = [0, *(np.flatnonzero(np.diff(seq_idx.ravel())) + 1).tolist(), seq_idx.size]
            if starts != shown:
                message = f"{who} has the boundaries {shown}, and its seq_idx changes at {starts}."
                yield Violation("seq_idx", message)


@layout_matches_metadata.also(when=lambda r: r.sharding and r.sharding.pads and r.matches)
def _padded_documents_are_cut_in_place(run: Run) -> Violations:
    """Check the shards of a cut that pads each document, against the padded boundaries."""
    for sharded in run.sharded_batches:
        whole = sharded.whole
        parts = 2 * len(sharded.shards)
        loaded, told = (
            np.unique(next(iter(fields.offsets.values()), 0))
            for fields in (whole.fields, sharded.shards[0].fields)
        )
        lengths = np.diff(told)
        if len(told) != len(loaded) or (lengths < np.diff(loaded)).any() or (lengths % parts).any():
            message = f"The boundaries {loaded.tolist()} are padded to {told.tolist()}."
            yield Violation("boundaries", message)
            continue
        offset = np.arange(told[-1]) - np.repeat(told[:-1], lengths)
        owners = _owners(told, len(sharded.shards), parts)
        is_loaded = offset < np.repeat(np.diff(loaded), lengths)
        cells = np.where(is_loaded, offset + np.repeat(loaded[:-1], lengths), -1)
        for index, shard in enumerate(sharded.shards):
            due = cells[owners == index]
            held = np.resize(shard.tokens, len(due))
            if (cell := first_of(due[(due >= 0) & (whole.tokens[due] != held)])) is not None:
                message = (
                    f"Rank {shard.rank} holds another token in the place of {whole.name(cell)}."
                )
                yield in_shards(sharded, cell, "misplaced", message)
