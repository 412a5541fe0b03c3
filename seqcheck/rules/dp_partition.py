"""`dp-partition`: each example is trained on once in an epoch, by one rank."""

import numpy as np

from seqcheck.core.result import Line
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import MOST_RANKS, Bound, Violation, Violations
from seqcheck.trace.dataset import SamplerChain
from seqcheck.trace.run import Batches, Epoch, Run
from seqcheck.trace.table import window
from seqcheck.trace.vocabulary import example_name


def whole_epochs(run: Run, *, seed: int = 0, rerun: bool = False) -> list[Epoch]:
    """Return one loader's uninterrupted epochs, less a last one that `max_steps` cut short."""
    wanted = (seed, rerun, None)
    found = [e for e in run.epochs if (e.first.seed, e.first.rerun, e.first.skipped) == wanted]
    return found[:-1] if run.loading and run.loading.max_steps else found


def batches_line(label: str, batches: Batches, marked: list[int]) -> Line:
    shown = window(len(batches), marked[-1] if marked else 0)
    cells = tuple(f"[{' '.join(map(example_name, batches[index]))}]" for index in shown)
    marks = tuple(shown.index(index) for index in marked if index in shown)
    return Line(label=label, cells=cells or ("-",), marks=marks)


def in_epoch(epoch: Epoch, cause: str, message: str, example: int | None = None) -> Violation:
    """Return a violation with each rank's batches, and those that hold the example marked."""
    table = []
    for rank, batches in list(epoch.order.items())[:MOST_RANKS]:
        holding = [index for index, batch in enumerate(batches) if example in batch]
        table.append(batches_line(f"rank {rank}", batches, holding))
    return Violation(cause, message, tuple(table), ranks=tuple(epoch.order), epoch=epoch.number)


def partition_faults(run: Run, epoch: Epoch) -> Violations:
    assert run.loading is not None
    size = len(run.source.rows)
    policy = run.policy
    largest_step = max(map(len, epoch.batches), default=0) * len(epoch.by_rank)
    step = run.loading.step_size or largest_step or size + 1
    counts = epoch.counts(size)
    missing = np.setdiff1d(np.flatnonzero(counts == 0), run.loading.unmarked).tolist()
    repeated = np.flatnonzero(counts > 1).tolist()
    may_lose = step - 1 if policy.allows_tail("drop") else 0
    may_repeat = step - 1 if policy.allows_tail("repeat") else 0

    def hint(count: int, tail: str) -> str:
        # A tail that the target itself has promised is not the user's to change.
        if count >= step or (policy.dp_tail != "exact" and "dp_tail" not in run.case.declared):
            return ""
        tail = tail if policy.dp_tail == "exact" else "either"
        return f" That is less than a step. If it is meant, declare it: --set dp_tail={tail}."

    if len(missing) > may_lose:
        message = f"No rank gets example {example_name(missing[0])}."
        if len(missing) > 1:
            message += f" Of {size} examples, {len(missing)} are lost."
        message += hint(len(missing), "drop")
        seen = np.count_nonzero(counts)
        yield in_epoch(epoch, "lost", message).measuring(
            "examples seen", Bound("at least", seen + len(missing) - may_lose), seen
        )
        may_repeat += len(missing)  # A repeat in a lost example's place is the same fault.
    if (repeats := (counts[repeated] - 1).sum()) > may_repeat:
        example = repeated[0]
        message = f"Example {example_name(example)} is dealt {counts[example]} times."
        if policy.allows_tail("repeat"):
            message += " That is more than it takes to fill the last step."
        message += hint(repeats, "repeat")
        violation = in_epoch(epoch, "repeated", message, example)
        yield violation.measuring("repeated examples", Bound("at most", may_repeat), repeats)


@rule("dp-partition", "loader", when=whole_epochs, reads=Observes.FIRST_EPOCH)
def dp_partition(run: Run) -> Violations:
    """DP ranks see each sample once, less declared repeats or drops.

    To give every rank as many batches, a loader may repeat or drop examples, but fewer than one
    step takes. Ranks that shuffle differently, or shard twice, lose far more, and raise no error.
    """
    yield from partition_faults(run, run.epochs[0])


@dp_partition.also(when=lambda samplers: len(samplers.splits) > 1)
def _sharded_once(samplers: SamplerChain) -> Violations:
    """Report a distributed sampler whose batches Accelerate's `prepare` shards again."""
    outer, inner, *_ = samplers.splits
    message = (
        f"The loader's sampler keeps 1/{inner} of the data for this rank, and Accelerate then "
        f"keeps 1/{outer} of that. The rest is trained on by no rank. Use a sampler that is not "
        "distributed, or do not prepare the loader."
    )
    yield Violation("sharded twice", message)
