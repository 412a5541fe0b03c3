"""Rules on how wide a batch is."""

from collections import Counter

from seqcheck.core.explain import share
from seqcheck.core.fields import keys_where
from seqcheck.core.layout import width_multiple
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation, Violations, at, in_batch, in_records
from seqcheck.trace.batch import Batch
from seqcheck.trace.dataset import EpochTotals, Prompts
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.untraced import UntracedBatch

_ID_KEYS = keys_where(lambda field: field.holds == "token ids")


def _promise(batch: Batch) -> str:
    limit = batch.policy.limit or 0
    bound = batch.policy.round_up(limit)
    return f"max_length is {limit}" + (f" ({bound} once rounded up)" if bound != limit else "")


@rule(
    "length-bounded",
    "batch",
    needs="If it has a limit, give it: --set max_length=N.",
    when=lambda batch: batch.policy.limit and not batch.is_shard,
)
def length_bounded(batch: Batch) -> Violations:
    """No tensor, nor the storage behind it, is wider than the limit rounded up to the pad multiple.

    The limit is what memory was budgeted for. Padding to the longest raw example and truncating
    afterwards allocates the full width all the same, and a slice keeps that allocation alive.
    """
    limit = batch.policy.limit or 0
    longest = widest = batch.policy.round_up(limit)
    if batch.is_flat:
        # Without a trace, the documents that have no target cannot be counted.
        widest = longest * len(batch.lengths) if isinstance(batch, TracedBatch) else batch.width
    for key, (*_, width) in batch.fields.shapes.items():
        if width > widest:
            message = f"In the {batch.title} {key} is {width} wide, but {_promise(batch)}."
            violation = in_batch(batch, "too wide", message)
            if batch.rows and batch.width > widest:
                row = batch.real.reshape(batch.rows, -1).sum(axis=1).argmax()
                violation = at(batch, row * batch.width + widest, "too wide", message, "mask")
            yield violation.measuring("width", Bound("at most", widest), width, field=key)
            return
    if batch.width > longest and (batch.lengths > longest).any():
        document = int((batch.lengths > longest).argmax())
        message = (
            f"The {batch.title} has {batch.lengths[document]} tokens of "
            f"{batch.document_name(document)}, but {_promise(batch)}."
        )
        if isinstance(batch, TracedBatch):
            cell = batch.cells[batch.bounds[document] + limit]
            yield at(batch, cell, "too long", message, show="mask").measuring("count", 0, 1)
        else:
            yield in_batch(batch, "too long", message)
    if isinstance(batch, TracedBatch):
        yield from _storage_bounded(batch, widest + batch.fields.shifted)
    elif isinstance(batch, UntracedBatch) and batch.stride > widest + batch.fields.shifted:
        message = f"It was padded to {batch.stride} and sliced later, though {_promise(batch)}."
        yield in_batch(batch, "storage", message)


def _storage_bounded(batch: TracedBatch, widest: int) -> Violations:
    """Check the allocations behind the ids. One that several fields share may hold them all."""
    snapshot = batch.snapshot
    allowed: Counter[int] = Counter()
    for key, (address, _) in snapshot.storage.items():
        if key in snapshot.arrays:
            array = snapshot.arrays[key]
            allowed[address] += (len(array) if array.ndim > 1 else 1) * widest
    for key in batch.fields.shapes:
        # Positions and masks may be views of a constant table, which is allocated only once.
        if key in snapshot.storage and key.endswith(_ID_KEYS):
            address, elements = snapshot.storage[key]
            if elements > allowed[address]:
                message = (
                    f"{key} shows {snapshot.arrays[key].size} elements of an allocation of "
                    f"{elements}: it was padded first and sliced later, though {_promise(batch)}."
                )
                violation = in_batch(batch, "storage", message, field=key)
                yield violation.measuring(
                    "allocation", Bound("at most", allowed[address]), elements
                )


@rule(
    "length-divisible",
    "batch",
    needs="If it rounds widths up: --set pad_to_multiple_of=N.",
    when=lambda batch: (batch.policy.pad_to_multiple_of or 1) > 1 and not batch.is_shard,
)
def length_divisible(batch: Batch) -> Violations:
    """The width is the multiple that was asked for, or that the layout needs.

    Sharding splits the width into equal parts, and fast kernels need aligned widths.
    """
    multiple = batch.policy.pad_to_multiple_of
    for key, (*_, width) in batch.fields.shapes.items():
        if width != batch.policy.round_up(width):
            message = f"{key} is {width} wide, which is no multiple of {multiple}."
            violation = in_batch(batch, "remainder", message, field=key)
            yield violation.measuring("width", Bound("a multiple of", multiple), width)


@length_divisible.also(when=lambda totals: totals.layout.cp * totals.layout.sp > 1)
def _layout_divides_widths(totals: EpochTotals) -> Violations:
    layout = totals.layout
    batches = totals.widths.total()
    for multiple, effect, warning in (
        (layout.cp * layout.sp, "cannot be cut into equal shards", False),
        (width_multiple(layout), "cannot be cut zigzag", True),
    ):
        if odd := [width for width in totals.widths.elements() if width % multiple]:
            message = (
                f"{len(odd):,} of {batches:,} batches ({share(len(odd), batches)}) have a width "
                f"that is no multiple of {multiple}, and {effect} on {layout}."
            )
            yield Violation("remainder", message, warning=warning)


@length_bounded.also(when=lambda prompts: prompts.positions)
def _completions_have_room(prompts: Prompts) -> Violations:
    text = (
        f"with max_completion_length={prompts.longest_completion:,}, they may run past the "
        f"model's {prompts.positions:,} positions. TRL does not cut a prompt."
    )
    overlong = prompts.lengths + prompts.longest_completion > (prompts.positions or 0)
    yield from in_records(overlong, "no room to complete", text)
