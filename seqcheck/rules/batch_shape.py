"""Rules on the shapes of a batch and on its masks."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from seqcheck.rules.rule import batch_rule, rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.batch import Batch
from seqcheck.trace.run import Run
from seqcheck.trace.table import at_cell


@rule("fields-aligned", "batch", applies=lambda run: bool(run.batches or run.final.unreadable))
def fields_aligned(run: Run) -> Iterator[Violation]:
    """Per-token fields share one shape and a sane dtype, and masks cover exactly the real tokens.

    A field of another shape is broadcast or rejected deep inside the model. A mask that hides a
    token, or shows padding, changes what every later token attends to.
    """
    for stage in run.stages:
        for problem in stage.unreadable:
            yield Violation("unreadable", f"The batch is not a grid of tokens. {problem}")
    for batch in run.batches:
        for problem in batch.fields.problems:
            yield Violation("dtype" if "not integers" in problem else "shape", problem)
        yield from _mask_covers(batch)
        yield from _dense_mask_covers(batch)
        yield from _on_declared_side(batch)
        yield from _padding_embeds(batch)


def _mask_covers(batch: Batch) -> Iterator[Violation]:
    mask = batch.fields.mask
    if mask is None:
        if batch.fields.dense_mask is None and not batch.declared_starts and batch.width:
            after_padding = batch.real[1:] & ~batch.real[:-1]
            for cell in np.flatnonzero(after_padding) + 1:
                if cell % batch.width:
                    message = f"Padding precedes {batch.name(cell)}, and no mask hides it."
                    yield Violation("padding shown", message, at_cell(batch, cell - 1, "mask"))
                    break
        return
    shown = mask.ravel() != 0
    for cell in np.flatnonzero(batch.real & ~shown)[:1]:
        message = f"The attention mask hides {batch.name(cell)}, which is a real token."
        yield Violation("token hidden", message, at_cell(batch, cell, "mask"))
    # Segment numbers may give padding a segment; boundaries-consistent judges those.
    if mask.max(initial=0) <= 1:
        for cell in np.flatnonzero(shown & ~batch.real)[:1]:
            message = "The attention mask marks padding as a real token."
            yield Violation("padding shown", message, at_cell(batch, cell, "mask"))


def _on_declared_side(batch: Batch) -> Iterator[Violation]:
    side = batch.source.policy.padding_side
    # Pairs under separate keys may have been joined for reading, which moves their padding.
    if side == "any" or batch.fields.mask is None or batch.fields.side or batch.shares_rows:
        return
    real = batch.real.reshape(batch.rows, batch.width)
    edge = 0 if side == "right" else batch.width - 1
    for row in np.flatnonzero(real.any(axis=1)):
        if not real[row, edge]:
            other = "left" if side == "right" else "right"
            message = f"Row {row} has padding on the {other}, and padding_side is {side}."
            yield Violation("side", message, at_cell(batch, row * batch.width + edge, "mask"))
            return


def _padding_embeds(batch: Batch) -> Iterator[Violation]:
    """A mask hides padding only from attention. The embedding looks it up all the same."""
    for cell in np.flatnonzero(~batch.real & (batch.tokens < 0))[:1]:
        message = f"The tokens are padded with {batch.tokens[cell]}, which no embedding has."
        yield Violation("negative id", message, at_cell(batch, cell, "mask"))


def _dense_mask_covers(batch: Batch) -> Iterator[Violation]:
    for row, attends in batch.attention():
        first = row * batch.width
        real = batch.real[first : first + batch.width]
        document = np.cumsum(batch.starts[first : first + batch.width])
        causal = np.tri(batch.width, dtype=bool)
        own = causal & real & (document[:, None] == document)
        faults = {
            "sees the future": (attends & ~causal, "attend to a later place, which holds"),
            "padding shown": (attends & causal & ~real, "attend to"),
            "token hidden": (own & ~attends, "not attend to"),
        }
        for cause, (wrong, verb) in faults.items():
            for query, key in np.argwhere(wrong & real[:, None])[:1] + first:
                message = f"The dense mask lets {batch.name(query)} {verb} {batch.name(key)}."
                yield Violation(cause, message, at_cell(batch, key, "mask"))


@batch_rule("length-bounded", when=lambda batch: batch.source.policy.limit is not None)
def length_bounded(batch: Batch) -> Iterator[Violation]:
    """No tensor, nor the storage behind it, is wider than the limit rounded up to the pad multiple.

    The limit is what memory was budgeted for. Padding to the longest raw example and cutting
    afterwards allocates the full width all the same, and a slice keeps that allocation alive.
    """
    policy = batch.source.policy
    assert policy.limit is not None
    bound = policy.round_up(policy.limit)
    promise = f"max_length is {policy.limit}"
    if bound != policy.limit:
        promise += f" ({bound} once rounded up)"
    flat = batch.rows == 1 and len(batch.lengths) > 1
    if flat:
        bound *= len(batch.lengths)
    stage = batch.place.stage.replace("_", " ")
    for key, (*_, width) in batch.fields.shapes.items():
        if width > bound:
            cell = int(batch.real.reshape(batch.rows, -1).sum(axis=1).argmax()) * batch.width
            table = at_cell(batch, cell + bound, "mask") if batch.width > bound else ()
            yield Violation(
                "too wide", f"In the {stage} batch {key} is {width} wide, but {promise}.", table
            )
            return
    for document in np.flatnonzero(batch.lengths > policy.round_up(policy.limit))[:1]:
        cell = batch.cells[batch.bounds[document] + policy.limit]
        message = (
            f"The {stage} batch has {batch.lengths[document]} tokens of "
            f"{batch.document_name(document)}, but {promise}."
        )
        yield Violation("too long", message, at_cell(batch, cell, "mask"))
    yield from _storage_bounded(batch, bound + batch.fields.shifted, promise)


def _storage_bounded(batch: Batch, bound: int, promise: str) -> Iterator[Violation]:
    """Several fields may be views of one allocation, which may then hold them all."""
    snapshot = batch.snapshot
    allowed: dict[int, int] = defaultdict(int)
    for key, (address, _) in snapshot.storage.items():
        if key in snapshot.arrays:
            allowed[address] += len(np.atleast_2d(snapshot.arrays[key])) * bound
    for key in batch.fields.shapes:
        # Positions and masks may be views of a constant table, which is allocated only once.
        if key in snapshot.storage and key.endswith(("input_ids", "tokens", "labels")):
            address, elements = snapshot.storage[key]
            if elements > allowed[address]:
                yield Violation(
                    "storage",
                    f"{key} shows {snapshot.arrays[key].size} elements of an allocation of "
                    f"{elements}: it was padded first and sliced later, though {promise}.",
                )


@batch_rule(
    "length-divisible", when=lambda batch: (batch.source.policy.pad_to_multiple_of or 1) > 1
)
def length_divisible(batch: Batch) -> Iterator[Violation]:
    """The width is the multiple that was asked for, or that the layout needs.

    Sharding cuts the width into equal parts, and fast kernels need aligned widths.
    """
    policy = batch.source.policy
    for key, (*_, width) in batch.fields.shapes.items():
        if width != policy.round_up(width):
            message = f"{key} is {width} wide, which is no multiple of {policy.pad_to_multiple_of}."
            yield Violation("remainder", message)
