"""`dp-partition`: each example is trained on once in an epoch, by one rank."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from seqcheck.core.result import Line
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import MOST_RANKS, Bound, Violation, Violations
from seqcheck.trace.dataset import SamplerChain
from seqcheck.trace.run import Batches, Epoch, Run
from seqcheck.trace.table import lines, window
from seqcheck.trace.training import Training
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


class _Use(NamedTuple):
    unit: int
    rank: int
    step: int


class RecordUses:
    """Which of the generated records a job trained on, and when.

    The *units* that are counted are the records or, where a record may be split, their tokens.
    """

    def __init__(self, training: Training) -> None:
        source = training.source
        assert source is not None
        self.training = training
        self.by_token = training.policy.splits
        self.noun = "token" if self.by_token else "example"
        self.name = source.name_at if self.by_token else example_name
        self.steps = [
            [
                _Use(unit, each.seen.rank, step.number)
                for each in step.batches
                for unit in (each.origins if self.by_token else each.examples)
            ]
            for step in training.steps
        ]
        self.step_size = max(map(len, self.steps))
        self.counts = Counter(use.unit for uses in self.steps for use in uses)
        kept = [s for s in source.sequences if s.kept and not s.droppable]
        needed = {sequence.example for sequence in kept}
        self.records = len(source.rows)
        if self.by_token:
            needed = {origin for s in kept for origin in s.kept if not source.special[origin]}
            self.records = len(needed)
            # A row's last label may be no input of any row.
            labels = np.concatenate([each.seen.targets.ravel() for each in training.batches])
            needed -= set(source.origin(labels.clip(0)).tolist())
        self.missing = sorted(needed - self.counts.keys())

    @property
    def stops_early(self) -> bool:
        """Whether the records that are missing may be those of steps that were never asked for."""
        if not self.missing or not self.training.whole or self.training.unseen:
            return bool(self.missing)
        epochs = (event for process in self.training.job for event in process.all("epoch"))
        if any(event["records"] == self.records for event in epochs):
            return False
        return len(self.missing) >= self.step_size and not self.has_gaps

    @property
    def has_gaps(self) -> bool:
        """True if records were read in file order and some in the middle were skipped.

        An early stop cannot explain that.
        """
        order = [sorted(use.unit for use in uses) for uses in self.steps if uses]
        in_order = len(order) > 2 and all(a[-1] < b[0] for a, b in pairwise(order))
        return in_order and any(order[0][0] < e < order[-1][0] for e in self.missing)

    def repeats(self) -> list[tuple[_Use, _Use]]:
        """Return each record's repeated uses in the first epoch, but for filling its last step."""
        # One epoch's worth of rows, with some repeated and some missing, is no second epoch.
        one_epoch = 0 <= self.counts.total() - self.records < self.training.data_ranks
        displaced = one_epoch and self.missing and len(set(self.counts.values())) > 1
        firsts: dict[int, _Use] = {}
        repeats: list[tuple[_Use, _Use]] = []
        for uses in self.steps:
            again = []
            for use in uses:
                if (earlier := firsts.setdefault(use.unit, use)) is not use:
                    again.append((earlier, use))
            # The next epoch may begin once less than a step is left, which a loader may drop.
            if again and len(self.counts) - len(firsts) < self.step_size and not displaced:
                doubled = len(again) >= len(firsts) > 1 and uses is self.steps[0]
                return repeats + (again if doubled else [])
            repeats += again
        return repeats


def record_uses(training: Training) -> RecordUses | None:
    """Return None unless the job trained on the generated records."""
    return RecordUses(training) if training.source else None


@dp_partition.also(
    when=lambda job: (used := record_uses(job)) and (not used.stops_early or used.repeats())
)
def _each_record_once(training: Training) -> Violations:
    used = RecordUses(training)
    missing = used.missing
    if repeats := used.repeats():
        counts = used.counts.values()
        spread = max(counts) - (0 if missing else min(counts))
        on_one_rank = any(one.rank == other.rank for one, other in repeats)
        in_one_step = sum(one.step == other.step for one, other in repeats) > len(repeats) / 2
        few = len(missing) >= used.step_size and len(repeats) < len(counts) / 2
        drawn = on_one_rank and not in_one_step and (spread >= 3 or few)
        if used.by_token:  # Windows of a stream may be drawn anywhere, or overlap.
            drawn = on_one_rank or not in_one_step
        one, other = repeats[0]
        message = (
            f"{used.noun.title()} {used.name(one.unit)} is trained on in step {one.step} on rank "
            f"{one.rank}, and again in step {other.step} on rank {other.rank}, before the "
            "epoch is over."
        )
        if drawn:
            message += " That is right only if records are meant to be drawn with replacement."
        shown = next(uses for uses in used.steps if other in uses)[:12]
        marks = [i for i, use in enumerate(shown) if use.unit == one.unit]
        names = [used.name(use.unit) for use in shown]
        table = lines({"rank": [use.rank for use in shown], used.noun: names}, marks)
        yield Violation("repeated", message, table, drawn, size=len(repeats))
    elif missing and not training.unseen:
        lost = ", ".join(map(used.name, missing[:8]))
        if len(missing) > 8:
            lost += f" and {len(missing) - 8} more"
        what = "tokens" if used.by_token else "records"
        message = f"{len(missing)} of {used.records} {what} are never trained on: {lost}."
        if len(missing) >= used.step_size or used.has_gaps:
            yield Violation("lost", message, size=len(missing))
        elif not training.policy.allows_tail("drop") and not used.by_token:
            message += " That is less than a step. If it is meant, declare it: --set dp_tail=drop."
            yield Violation("tail lost", message, warning=True, size=len(missing))
