"""Rules on which examples a loader gives to which rank, and in what order."""

from dataclasses import replace
from itertools import chain, islice

import numpy as np

from seqcheck.core.result import Line, group_by
from seqcheck.core.spec import Observes
from seqcheck.rules.dp_partition import batches_line, in_epoch, partition_faults, whole_epochs
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation, Violations, common_prefix
from seqcheck.trace.run import Batches, Epoch, Run

ENOUGH_TO_SHUFFLE = 8
"""Two shuffles of this many examples agree once in 40,320 times, and two must agree twice over."""
WEIGHT_TOLERANCE = 1e-3
"""A resumed run repeats the same operations. On a GPU their order within a kernel may differ."""


@rule("epoch-complete", "loader", when=whole_epochs, reads=Observes.EPOCHS)
def epoch_complete(run: Run) -> Violations:
    """Every pass yields everything, and as many batches as `len()` says.

    Schedules and accumulation windows are worked out from the length. A rank that has a batch more
    than the others waits for them for ever.
    """
    first, *later = whole_epochs(run)
    # A fault that the first epoch has too is reported by dp-partition.
    reported = {violation.cause for violation in partition_faults(run, first)}
    for epoch in later:
        for violation in partition_faults(run, epoch):
            if violation.cause not in reported:
                message = f"In epoch {epoch.number}: {violation.message}"
                yield replace(violation, message=message)
    for epoch in (first, *later):
        for rank, seen in epoch.by_rank.items():
            if seen.promised not in (None, len(seen.batches)):
                message = (
                    f"On rank {rank}, len() is {seen.promised}, and epoch {seen.epoch} yields "
                    f"{len(seen.batches)}."
                )
                violation = in_epoch(epoch, "length", message)
                yield violation.measuring("length", seen.promised, len(seen.batches), ranks=(rank,))
        # An empty batch is no step, unless it may hold examples that do not show.
        hides = run.policy.splits or bool(run.loading and run.loading.unmarked)
        steps = {r: sum(hides or bool(b) for b in batches) for r, batches in epoch.order.items()}
        if run.policy.dp_tail != "exact" and len(set(steps.values())) > 1:
            most = max(steps, key=steps.__getitem__)
            least = min(steps, key=steps.__getitem__)
            message = (
                f"The ranks should take equally many steps. Rank {most} takes {steps[most]}, and "
                f"rank {least} takes {steps[least]}."
            )
            spread = steps[most] - steps[least]
            yield in_epoch(epoch, "uneven", message).measuring("step spread", 0, spread)


@epoch_complete.also(when=lambda run: run.epochs and run.epochs[0].first.updates is not None)
def _every_batch_is_in_an_update(run: Run) -> Violations:
    assert run.loading is not None
    for epoch in whole_epochs(run):
        seen = epoch.first
        if seen.updates != (due := -(-len(seen.batches) // run.loading.accumulation)):
            message = (
                f"Epoch {seen.epoch} has {len(seen.batches)} batches, which at "
                f"{run.loading.accumulation} to a step make {due} updates. It has {seen.updates}."
            )
            yield in_epoch(epoch, "updates", message).measuring("updates", due, seen.updates)
    taken = sum(epoch.first.updates or 0 for epoch in run.epochs)
    if (most := run.loading.max_steps) and taken != most:
        violation = Violation("max_steps", f"With max_steps={most}, it makes {taken} updates.")
        yield violation.measuring("all updates", most, taken)


def _difference(label: str, due: Batches, other_label: str, found: Batches) -> tuple[Line, ...]:
    at = common_prefix(found, due)
    return batches_line(label, due, [at]), batches_line(other_label, found, [at])


@rule(
    "order-follows-seed",
    "loader",
    when=lambda run: whole_epochs(run, rerun=True),
    reads=Observes.RERUNS,
)
def order_follows_seed(run: Run) -> Violations:
    """Order depends on seed and epoch, and on nothing else.

    A sampler that never hears of the epoch repeats one order, so the same examples share a batch,
    or are dropped, every time. An order that a second run does not repeat cannot be resumed.
    """
    assert run.loading is not None
    epochs = whole_epochs(run)
    for epoch, again in zip(epochs, whole_epochs(run, rerun=True), strict=False):
        for rank, batches in epoch.order.items():
            if again.order[rank] != batches:
                message = f"With the same seed, epoch {epoch.number} differs on rank {rank}."
                table = _difference("first run", batches, "second run", again.order[rank])
                violation = Violation("not repeated", message, table, ranks=(rank,))
                yield violation.measuring("rerun order", batches, again.order[rank])
    drawn = np.count_nonzero(epochs[0].counts(len(run.source.rows)))
    if not run.loading.shuffles or drawn < ENOUGH_TO_SHUFFLE:
        return

    def one_order(cause: str, message: str, quantity: str) -> Violation:
        return in_epoch(epochs[0], cause, message).measuring(quantity, Bound("at least", 2), 1)

    if len(epochs) > 2 and all(epoch.order == epochs[0].order for epoch in epochs):
        message = f"The loader shuffles, and all {len(epochs)} epochs have one order."
        yield one_order("same every epoch", message, "orders by epoch")
    others = whole_epochs(run, seed=1)
    if len(others) > 1 and all(a.order == b.order for a, b in zip(epochs, others, strict=False)):
        message = "The loader shuffles, and another seed gives the same order."
        yield one_order("seed ignored", message, "orders by seed")


def _resumed(run: Run) -> list[Epoch]:
    return [epoch for epoch in run.epochs if epoch.first.skipped is not None]


@rule(
    "resume-is-suffix",
    "loader",
    needs="It needs a case that resumes: --set resume_from_checkpoint=true.",
    when=_resumed,
    reads=Observes.RESUMING,
)
def resume_is_suffix(run: Run) -> Violations:
    """A resumed run is the rest of an uninterrupted one, and ends with the same weights.

    A run that comes back in another order trains on some examples twice and on others never, each
    time that it is pre-empted.
    """
    # A trainer's checkpoints come from its second run.
    whole = whole_epochs(run, rerun=_resumed(run)[0].first.resumed_from is not None)
    # A loader alone is resumed anew in each epoch. A trainer's run goes on to the end.
    runs = group_by(_resumed(run), lambda epoch: epoch.first.resumed_from or id(epoch))
    for epochs in runs.values():
        # Within one run, each of these follows from the one before it.
        faults = (
            _other_batches(epochs, whole),
            _other_updates(epochs, whole),
            _other_weights(epochs[0]),
        )
        yield from islice(chain(*faults), 1)


def _other_batches(resumed: list[Epoch], whole: list[Epoch]) -> Violations:
    for epoch in resumed:
        number = epoch.number
        skipped = epoch.first.skipped
        for rank, batches in epoch.order.items():
            if batches != (rest := whole[number].order[rank][skipped:]):
                message = (
                    f"Resumed at batch {skipped} of epoch {number}, rank {rank} does not get the "
                    "batches that were left."
                )
                table = _difference("left", rest, "resumed", batches)
                violation = Violation("later epoch" if number else "first epoch", message, table)
                yield violation.measuring(
                    "resumed order", rest, batches, ranks=(rank,), epoch=number
                )


def _other_updates(resumed: list[Epoch], whole: list[Epoch]) -> Violations:
    step = resumed[0].first.resumed_from
    if step is None:
        return
    for epoch in resumed:
        due = sum(each.first.updates or 0 for each in whole[: epoch.number + 1])
        if (reached := epoch.first.last_step) != due:
            message = (
                f"Resumed from step {step}, it trains on the right batches and ends epoch "
                f"{epoch.number} at step {reached}. An uninterrupted run ends it at step {due}."
            )
            violation = Violation("updates", message)
            yield violation.measuring("resumed steps", due, reached, epoch=epoch.number)


def _other_weights(resumed: Epoch) -> Violations:
    for rank, seen in resumed.by_rank.items():
        if seen.weight_error is not None and not seen.weight_error <= WEIGHT_TOLERANCE:
            message = (
                f"Resumed from step {seen.resumed_from}, it trains on the right batches and "
                f"ends with other weights, off by {seen.weight_error:.1%} of all that "
                "training moved them."
            )
            violation = Violation("weights", message, ranks=(rank,))
            most = Bound("at most", WEIGHT_TOLERANCE)
            yield violation.measuring("weight error", most, seen.weight_error)
