"""Rules on which examples a loader deals to which rank, and in what order."""

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from seqcheck.core.result import Line
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.epochs import Batches, Epoch, batches_line
from seqcheck.trace.run import Run
from seqcheck.trace.vocabulary import example_name

ENOUGH_TO_SHUFFLE = 8
"""Two shuffles of this many examples agree once in 40,320 times, and two must agree twice over."""


def _whole(run: Run, *, seed: int = 0, rerun: bool = False) -> list[Epoch]:
    """The uninterrupted epochs of one loader."""
    wanted = (seed, rerun, None)
    return [e for e in run.epochs if (e.first.seed, e.first.rerun, e.first.skipped) == wanted]


def _partitions(run: Run, epoch: Epoch) -> Iterator[Violation]:
    assert run.loading is not None
    size, step, tail = len(run.source.rows), run.loading.step_size, run.policy.dp_tail
    counts = epoch.counts(size)
    missing, repeated = np.flatnonzero(counts == 0), np.flatnonzero(counts > 1)
    if len(missing) > (step - 1) * (tail == "drop"):
        message = f"No rank gets example {example_name(int(missing[0]))}."
        more = f" Of {size} examples, {len(missing)} are lost." * (len(missing) > 1)
        yield Violation("lost", message + more, epoch.table())
    elif (counts[repeated] - 1).sum() > (step - 1) * (tail == "repeat"):
        example = int(repeated[0])
        message = f"Example {example_name(example)} is dealt {counts[example]} times."
        more = " That is more than it takes to fill the last step." * (tail == "repeat")
        yield Violation("repeated", message + more, epoch.table(example))


@rule("dp-partition", "loader", applies=lambda run: bool(run.epochs))
def dp_partition(run: Run) -> Iterator[Violation]:
    """DP ranks see each sample once, less declared repeats or drops.

    To give every rank as many batches, a loader may repeat or drop examples, but fewer than one
    step takes. Ranks that shuffle differently, or shard twice, lose far more, and raise no error.
    """
    yield from _partitions(run, run.epochs[0])


@rule("epoch-complete", "loader", applies=lambda run: bool(run.epochs))
def epoch_complete(run: Run) -> Iterator[Violation]:
    """Every pass yields everything, and as many batches as `len()` says.

    Schedules and accumulation windows are worked out from the length. A rank that has a batch more
    than the others waits for them for ever.
    """
    first, *later = _whole(run)
    for epoch in () if any(_partitions(run, first)) else later:
        for violation in _partitions(run, epoch):
            message = f"In epoch {epoch.first.epoch}: {violation.message}"
            yield Violation(violation.cause, message, violation.table)
    for epoch in (first, *later):
        for rank, seen in epoch.by_rank.items():
            if seen.promised not in (None, len(seen.batches)):
                message = (
                    f"On rank {rank}, len() is {seen.promised}, and epoch {seen.epoch} yields "
                    f"{len(seen.batches)}."
                )
                yield Violation("length", message, epoch.table())
        steps = {rank: sum(map(bool, batches)) for rank, batches in epoch.order.items()}
        if run.policy.dp_tail != "exact" and len(set(steps.values())) > 1:
            most, least = max(steps, key=steps.__getitem__), min(steps, key=steps.__getitem__)
            message = (
                f"The ranks should take equally many steps. Rank {most} takes {steps[most]}, and "
                f"rank {least} takes {steps[least]}."
            )
            yield Violation("uneven", message, epoch.table())


def _difference(labels: tuple[str, str], found: Batches, due: Batches) -> tuple[Line, ...]:
    at = next(i for i, (a, b) in enumerate(zip_longest(found, due)) if a != b)
    return batches_line(labels[0], due, [at]), batches_line(labels[1], found, [at])


@rule("order-follows-seed", "loader", applies=lambda run: bool(_whole(run, rerun=True)))
def order_follows_seed(run: Run) -> Iterator[Violation]:
    """Order depends on seed and epoch, and on nothing else.

    A sampler that never hears of the epoch repeats one order, so the same examples share a batch,
    or are dropped, every time. An order that a second run does not repeat cannot be resumed.
    """
    assert run.loading is not None
    epochs = _whole(run)
    for epoch, again in zip(epochs, _whole(run, rerun=True), strict=False):
        for rank, batches in epoch.order.items():
            if again.order[rank] != batches:
                message = f"With the same seed, epoch {epoch.first.epoch} differs on rank {rank}."
                table = _difference(("first run", "second run"), again.order[rank], batches)
                yield Violation("not repeated", message, table)
    drawn = np.count_nonzero(epochs[0].counts(len(run.source.rows)))
    if not run.loading.shuffles or drawn < ENOUGH_TO_SHUFFLE:
        return
    if len(epochs) > 2 and all(epoch.order == epochs[0].order for epoch in epochs):
        message = f"The loader shuffles, and all {len(epochs)} epochs have one order."
        yield Violation("same every epoch", message, epochs[0].table())
    others = _whole(run, seed=1)
    if len(others) > 1 and all(a.order == b.order for a, b in zip(epochs, others, strict=False)):
        message = "The loader shuffles, and another seed gives the same order."
        yield Violation("seed ignored", message, epochs[0].table())


def _resumed(run: Run) -> list[Epoch]:
    return [epoch for epoch in run.epochs if epoch.first.skipped is not None]


@rule("resume-is-suffix", "loader", applies=lambda run: bool(_resumed(run)))
def resume_is_suffix(run: Run) -> Iterator[Violation]:
    """A resumed run is the rest of an uninterrupted one.

    A run that comes back in another order trains on some examples twice and on others never, each
    time that it is pre-empted.
    """
    whole = _whole(run)
    for resumed in _resumed(run):
        number, skipped = resumed.first.epoch, resumed.first.skipped
        for rank, batches in resumed.order.items():
            if batches != (rest := whole[number].order[rank][skipped:]):
                message = (
                    f"Resumed at batch {skipped} of epoch {number}, rank {rank} does not get the "
                    "batches that were left."
                )
                table = _difference(("left", "resumed"), batches, rest)
                yield Violation("later epoch" if number else "first epoch", message, table)
                return
