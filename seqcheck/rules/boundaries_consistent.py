"""The rule on the fields that say where documents start."""

from collections.abc import Iterator

import numpy as np

from seqcheck.core.fields import CU_SEQLENS, MAX_SEQLEN
from seqcheck.core.observation import Array
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation, at, in_batch
from seqcheck.trace.batch import Batch
from seqcheck.trace.boundaries import physical_offsets
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.untraced import UntracedBatch


def run_together_hint(batch: TracedBatch) -> str:
    """SFT documents that no field separates may have been joined on purpose."""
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
def boundaries_consistent(batch: TracedBatch) -> Iterator[Violation]:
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
            violation = at(batch, cell, "unmarked", message, show="position", field="position_ids")
            yield violation.measuring("presence", True, False)
    for key, starts in batch.declared_starts.items():
        segment = np.cumsum(starts)
        marked = np.diff(segment[cells]) > 0
        # Offsets run through the whole batch, so they must also separate one row from the next.
        judged = same_row | key.startswith("cu_")
        for cell in cells[1:][(marked != due) & judged][:1]:
            cause = f"{key} {'misses the boundary' if batch.starts[cell] else 'splits a document'}"
            lines = {f"by {key}": segment - 1, "document": np.cumsum(batch.starts) - 1}
            message = f"{cause} before {batch.name(cell)}."
            violation = at(batch, cell, cause, message, show="position", field=key, lines=lines)
            yield violation.measuring("document start", batch.starts[cell], not batch.starts[cell])


@boundaries_consistent.also(when=lambda batch: len(batch.declared) > 1 and not batch.is_shard)
def _fields_agree(batch: UntracedBatch) -> Iterator[Violation]:
    """With no trace to say which field is right, they must at least agree."""
    splits = {key: batch.splits_in_rows(starts) for key, starts in batch.declared.items()}
    for key, cells in splits.items():
        for other, others in splits.items():
            for cell in np.setdiff1d(cells, others, assume_unique=True)[:1]:
                message = f"{key} starts a document by {batch.name(cell)}, and {other} does not."
                yield at(batch, cell, "fields differ", message, field=other)


@boundaries_consistent.also(when=_has_offsets)
def _offsets_cover_the_batch(batch: Batch) -> Iterator[Violation]:
    metadata, size = batch.fields.metadata, batch.tokens.size
    row_firsts = np.searchsorted(batch.cells, np.arange(1, batch.rows) * batch.width)
    row_firsts = row_firsts[(row_firsts > 0) & (row_firsts < len(batch.cells))]
    for key, offsets in physical_offsets(batch.fields).items():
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
def _unpadded_offsets_add_up(batch: TracedBatch) -> Iterator[Violation]:
    """Beside padded offsets, the plain ones add up the documents' own lengths."""
    metadata, encoding, due = batch.fields.metadata, batch.source.encoding, batch.lengths
    physical = physical_offsets(batch.fields)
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
def _max_seqlen_fits(batch: Batch) -> Iterator[Violation]:
    if isinstance(batch, UntracedBatch) and not batch.declared:
        return  # Nothing says where its documents end.
    longest = int(batch.lengths.max())
    padded = [
        np.diff(offsets).max(initial=0) for offsets in physical_offsets(batch.fields).values()
    ]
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
def _dense_mask_separates(batch: TracedBatch) -> Iterator[Violation]:
    for row, attends in batch.attention():
        start = row * batch.width
        real = batch.real[start : start + batch.width]
        document = np.cumsum(batch.starts[start : start + batch.width])
        leaks = attends & real & real[:, None] & (document[:, None] > document)
        for query, key in np.argwhere(leaks)[:1] + start:
            message = f"The dense mask lets {batch.name(query)} attend to {batch.name(key)}."
            yield at(batch, query, "dense mask", message, show="position", field="attention_mask")


def _wrong_offsets(batch: Batch, key: str, cause: str, why: str) -> Violation:
    offsets = batch.fields.metadata[key]
    violation = in_batch(batch, cause, f"{key} is {_show(offsets)}, but {why}.", field=key)
    return violation.measuring("value", Bound("not", offsets.tolist()), offsets)


def _show(numbers: Array) -> str:
    flat = numbers.ravel().tolist()
    return str(flat) if len(flat) <= 10 else f"{str(flat[:7])[:-1]}, ..., {flat[-1]}]"
