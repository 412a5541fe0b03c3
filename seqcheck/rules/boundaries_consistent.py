"""The rule on the fields that say where documents start."""

import numpy as np

from seqcheck.core.fields import CU_SEQLENS, MAX_SEQLEN
from seqcheck.core.observation import Array
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation, Violations, at, first_of, in_batch
from seqcheck.trace.batch import Batch
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.untraced import UntracedBatch


def run_together_hint(batch: TracedBatch) -> str:
    """Return how to declare joined documents, if no field separates these SFT documents."""
    if batch.declared_starts or batch.source.case.kind != "sft":
        return ""
    return " If documents are meant to run together, declare it: --set cross_documents=true."


def _has_boundaries(batch: TracedBatch) -> bool:
    marked = batch.declared_starts.keys() - {"position_ids"} or batch.fields.metadata
    return bool(len(batch.cells) and (marked or batch.shares_rows))


def _has_offsets(batch: Batch) -> bool:
    return bool(batch.fields.metadata and len(batch.cells)) and not batch.is_shard


@rule(
    "boundaries-consistent",
    "batch",
    needs="It needs packed rows, or a field such as cu_seqlens.",
    when=_has_boundaries,
    reads=Observes.BATCHES | Observes.BOUNDARIES,
)
def boundaries_consistent(batch: TracedBatch) -> Violations:
    """cu_seqlens, max_seqlen, seq_idx and positions describe the same documents.

    Attention, RoPE and state-space layers each read another of these fields. One that misses a
    boundary lets a document see its neighbour; one that adds a boundary cuts off its context.
    """
    cells = batch.cells
    same_row = np.diff(cells // batch.width) == 0
    due = batch.starts[cells[1:]]
    cell = first_of(cells[1:][due & same_row])
    if cell is not None and not batch.declared_starts and batch.fields.dense_mask is None:
        message = f"{batch.name(cell)} starts a document in mid-row, and no field says so."
        message += run_together_hint(batch)
        yield at(batch, cell, "unmarked", message, show="position").lacking("position_ids")
    for key, starts in batch.declared_starts.items():
        segment = np.cumsum(starts)
        marked = np.diff(segment[cells]) > 0
        # Offsets run through the whole batch, so they must also separate one row from the next.
        judged = same_row | key.startswith("cu_")
        if (cell := first_of(cells[1:][(marked != due) & judged])) is not None:
            cause = f"{key} {'misses the boundary' if batch.starts[cell] else 'splits a document'}"
            lines = {f"by {key}": segment - 1, "document": np.cumsum(batch.starts) - 1}
            message = f"{cause} before {batch.name(cell)}."
            violation = at(batch, cell, cause, message, "position", lines, field=key)
            yield violation.measuring("document start", batch.starts[cell], not batch.starts[cell])


@boundaries_consistent.also(when=lambda batch: len(batch.declared) > 1 and not batch.is_shard)
def _fields_agree(batch: UntracedBatch) -> Violations:
    """Check that the fields agree with each other, since no trace says which one is right."""
    splits = {key: batch.splits_in_rows(starts) for key, starts in batch.declared.items()}
    for key, cells in splits.items():
        for other, others in splits.items():
            if (cell := first_of(np.setdiff1d(cells, others, assume_unique=True))) is not None:
                message = f"{key} starts a document by {batch.name(cell)}, and {other} does not."
                yield at(batch, cell, "fields differ", message)


@boundaries_consistent.also(when=_has_offsets)
def _offsets_cover_the_batch(batch: Batch) -> Violations:
    metadata = batch.fields.metadata
    size = batch.tokens.size
    row_firsts = np.searchsorted(batch.cells, np.arange(1, batch.rows) * batch.width)
    row_firsts = row_firsts[(row_firsts > 0) & (row_firsts < len(batch.cells))]
    for key, offsets in batch.fields.offsets.items():
        if len(offsets) < 2 or metadata[key].flat[0] != 0 or (np.diff(offsets) < 0).any():
            yield _wrong_offsets(batch, key, "offsets", "offsets start at 0 and never fall")
        elif not batch.cells[-1] < offsets[-1] <= size:
            ends = f"the real tokens end at {batch.cells[-1] + 1} and the batch at {size}"
            yield _wrong_offsets(batch, key, "last offset", ends)
        # With a trace, the first check names the boundary that is missed.
        elif isinstance(batch, UntracedBatch) and not (
            np.isin(row_firsts, np.searchsorted(batch.cells, offsets)).all()
        ):
            yield _wrong_offsets(batch, key, "rows joined", "that runs one row into the next")


@boundaries_consistent.also(when=_has_offsets)
def _unpadded_offsets_add_up(batch: TracedBatch) -> Violations:
    """Check that plain offsets, given beside padded ones, add up the documents' lengths."""
    metadata = batch.fields.metadata
    encoding = batch.source.encoding
    due = batch.lengths
    physical = batch.fields.offsets
    for key in metadata.keys() & CU_SEQLENS.keys - physical.keys():
        lengths = np.diff(np.maximum.accumulate(np.atleast_2d(metadata[key]), axis=1)).ravel()
        lengths = lengths[lengths > 0][: len(due)]
        as_padded = any(np.array_equal(metadata[key], metadata[other]) for other in physical)
        # A last end token that has the pad id, no target and no mask looks like padding.
        slack = batch.fields.shifted and encoding.eos_token_id in encoding.pad_ids
        agree = len(lengths) == len(due) and ((lengths >= due) & (lengths <= due + slack)).all()
        if not as_padded and not agree:
            yield _wrong_offsets(batch, key, "lengths", f"the documents are {_show(due)} long")


@boundaries_consistent.also(when=_has_offsets)
def _max_seqlen_fits(batch: Batch) -> Violations:
    if isinstance(batch, UntracedBatch) and not batch.declared:
        return  # Nothing says where its documents end.
    longest = int(batch.lengths.max())
    padded = [np.diff(offsets).max(initial=0) for offsets in batch.fields.offsets.values()]
    most = max([longest, *padded])
    for key in (key for key in MAX_SEQLEN.keys if key in batch.fields.metadata):
        given = int(batch.fields.metadata[key].max(initial=0))
        facts = f"{key} is {given}, but the longest document has {longest} tokens."
        if given < longest:
            message = f"{facts} Attention will skip the rest."
            violation = in_batch(batch, "max_seqlen too small", message, field=key)
            yield violation.measuring("value", Bound("at least", longest), given)
        elif given > most and isinstance(batch, TracedBatch):
            message = f"{facts} That only wastes time."
            violation = in_batch(batch, "max_seqlen too large", message, field=key, warning=True)
            yield violation.measuring("value", Bound("at most", int(most)), given)


@boundaries_consistent.also(when=_has_boundaries)
def _dense_mask_separates(batch: TracedBatch) -> Violations:
    for start, attends, real, documents in batch.attention():
        leaks = attends & real & real[:, None] & (documents[:, None] > documents)
        if leaks.any():
            query, key = np.argwhere(leaks)[0] + start
            message = f"The dense mask lets {batch.name(query)} attend to {batch.name(key)}."
            yield at(batch, query, "dense mask", message, show="position")


def _wrong_offsets(batch: Batch, key: str, cause: str, why: str) -> Violation:
    offsets = batch.fields.metadata[key]
    violation = in_batch(batch, cause, f"{key} is {_show(offsets)}, but {why}.", field=key)
    return violation.measuring("value", Bound("not", offsets.tolist()), offsets)


def _show(numbers: Array) -> str:
    flat = numbers.ravel().tolist()
    return str(flat) if len(flat) <= 10 else f"{str(flat[:7])[:-1]}, ..., {flat[-1]}]"
