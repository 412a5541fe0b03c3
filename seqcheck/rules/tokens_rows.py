"""Rules on how examples are arranged in rows: in pairs, and in packed bins."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violations, in_batch, in_records
from seqcheck.trace.dataset import RecordFlag, Records
from seqcheck.trace.run import Run
from seqcheck.trace.source import Source
from seqcheck.trace.table import lines
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.vocabulary import example_name, is_desirable


class _Slot(NamedTuple):
    """A row or a document, with the examples and the side that its ordinary tokens come from."""

    examples: frozenset[int]
    side: str
    tokens: Array
    """Its tokens, and then the last one's target, since a token may appear only as a label."""

    def __str__(self) -> str:
        names = "+".join(map(example_name, sorted(self.examples))) or "?"
        return f"{names} {self.side}".strip()


def _slots(batch: TracedBatch) -> list[_Slot]:
    source = batch.source
    if batch.rows <= 2 and batch.shares_rows and batch.declared_starts:
        parts = batch.documents()
    else:
        parts = np.split(
            batch.cells, np.searchsorted(batch.cells, np.arange(1, batch.rows) * batch.width)
        )[: batch.rows]
    slots = []
    for cells in parts:
        origins = batch.origin[cells[source.origin(batch.tokens[cells]) >= 0]]
        examples = {source.sequences[i].example for i in np.unique(source.sequence_of[origins])}
        telling = origins[~source.shared[origins]]
        side = source.sequence_at(telling[0]).side if telling.size else ""
        content = np.append(batch.tokens[cells], batch.predicts[cells[-1:]])
        slots.append(_Slot(frozenset(examples), side, content))
    return slots


@rule(
    "pairs-aligned",
    "tokens",
    needs="It needs pairs: --kind preference.",
    when=lambda run: run.case.kind != "sft" and bool(run.batches),
    concerns=lambda spec: spec.inputs.kinds != ("sft",),
)
def pairs_aligned(run: Run) -> Violations:
    """Each chosen row meets its own rejected row and prompt.

    The loss splits the batch in two halves and subtracts one from the other, row by row. It warns
    when truncation leaves the two sides equal, since such a pair teaches nothing. An unpaired
    completion must meet its own label.
    """
    for stage in run.stages:
        by_call = defaultdict(list)
        for batch in stage.batches:
            by_call[batch.seen_at].append(batch)
        for batches in by_call.values():
            slots = [slot for batch in batches for slot in _slots(batch)]
            if run.case.kind == "preference":
                yield from _halves_match(slots, batches[0], final=stage is run.final)
            elif batches[0].fields.desirable is not None:
                yield from _labels_match(slots, batches[0], batches[0].fields.desirable.ravel())


@pairs_aligned.also(when=lambda records: records.pairs)
def _sides_differ(records: Records) -> Violations:
    same = records.having(RecordFlag.SAME_SIDES)
    equal = records.having(RecordFlag.EQUAL_SIDES | RecordFlag.TRAINED) & ~same
    text = f"chosen and rejected are equal once they are cut to {records.limit}, and teach nothing."
    yield from in_records(equal, "equal", text)
    text = "chosen and rejected are the same to begin with, and teach nothing."
    yield from in_records(same, "identical", text)


def _made_equal(first: _Slot, second: _Slot, source: Source) -> bool:
    """Whether sides that differ in the dataset are equal in the batch."""
    if not np.array_equal(first.tokens, second.tokens):
        return False
    given = (source.given[example] for example in first.examples)
    return any(not np.array_equal(chosen.tokens, rejected.tokens) for chosen, rejected in given)


def _halves_match(slots: list[_Slot], batch: TracedBatch, *, final: bool) -> Violations:
    half, odd = divmod(len(slots), 2)
    if odd:
        yield in_batch(
            batch, "odd", f"The batch has {len(slots)} sequences, which cannot be pairs."
        )
        return
    for index, (first, second) in enumerate(zip(slots[:half], slots[half:], strict=True)):
        if len(first.examples | second.examples) > 1:
            cause = "other example"
            message = "mixes tokens of different examples"
        elif first.side == "rejected" or second.side == "chosen":
            cause = "swapped"
            message = "does not have chosen first and rejected second"
        elif final and _made_equal(first, second, batch.source):
            cause = "equal"
            message = "has the same tokens on both sides once it is truncated"
        else:
            continue
        shown = range(max(0, index - 3), min(half, index + 4))
        chosen = [slots[i] for i in shown]
        rejected = [slots[half + i] for i in shown]
        table = lines(
            {"pair": shown, "as chosen": chosen, "as rejected": rejected}, [shown.index(index)]
        )
        message = f"Pair {index} {message}."
        violation = in_batch(batch, cause, message, table=table, warning=cause == "equal")
        found = [first.tokens[:-1].tolist(), second.tokens[:-1].tolist()]
        yield violation.measuring("pair", Bound("not", found), found, row=index)


def _labels_match(slots: list[_Slot], batch: TracedBatch, labels: Array) -> Violations:
    if len(slots) != len(labels):
        yield in_batch(batch, "odd", f"The batch has {len(labels)} labels for {len(slots)} rows.")
        return
    for row, (slot, label) in enumerate(zip(slots, labels, strict=True)):
        if len(slot.examples) > 1:
            yield in_batch(batch, "other example", f"Row {row} mixes tokens of different examples.")
        elif any(is_desirable(example) != bool(label) for example in slot.examples):
            message = f"Row {row}, example {slot}, has the wrong label."
            violation = in_batch(batch, "other label", message, row=row)
            yield violation.measuring("label", not label, bool(label))


def _is_packed(batch: TracedBatch) -> bool:
    policy = batch.policy
    # Bins that are repeated to fill a step were not packed beside each other.
    evident = batch.shares_rows and policy.packs is None and not policy.allows_tail("repeat")
    return policy.limit is not None and batch.rows > 1 and bool(policy.packs or evident)


@rule(
    "packing-efficient",
    "tokens",
    needs="If it packs rows up to a limit: --set packs=true.",
    when=_is_packed,
    warning=True,
    concerns=lambda spec: "sft" in spec.inputs.kinds,
)
def packing_efficient(batch: TracedBatch) -> Violations:
    """No two bins packed together could be merged.

    Every first-fit or best-fit packer achieves this. One that does not spends compute on padding.
    """
    yield from _mergeable(batch, batch.real.reshape(batch.rows, -1).sum(axis=1))


def _packs(run: Run) -> list[TracedBatch]:
    """Return the packed rows, if the packer is declared to pack well.

    Most packers fill one row at a time, and would fail.
    """
    is_declared = run.policy.packs and run.policy.limit
    return [batch for batch in run.final.batches if is_declared and batch.snapshot.is_pack]


@packing_efficient.also(when=lambda run: len(_packs(run)) > 1)
def _packed_dataset_efficient(run: Run) -> Violations:
    yield from _mergeable(_packs(run)[0], np.array([len(pack.cells) for pack in _packs(run)]))


def _mergeable(batch: TracedBatch, filled: Array) -> Violations:
    limit = batch.policy.limit or 0
    first, second = sorted(np.argsort(filled, kind="stable")[:2])
    together = filled[first] + filled[second]
    if together <= limit:
        message = (
            f"Rows {first} and {second} hold {filled[first]} and {filled[second]} tokens, "
            f"and would fit in one row of {limit}."
        )
        violation = in_batch(batch, "mergeable", message)
        yield violation.measuring("emptiest rows", Bound("at least", limit + 1), together)
