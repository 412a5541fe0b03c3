"""`dp-partition`: each example is trained on once in an epoch, by one rank."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from seqcheck.core.result import Line
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation
from seqcheck.trace.dataset import SamplerChain
from seqcheck.trace.epochs import Epoch
from seqcheck.trace.run import Run
from seqcheck.trace.training import Training
from seqcheck.trace.vocabulary import example_name


def whole_epochs(run: Run, *, seed: int = 0, rerun: bool = False) -> list[Epoch]:
    """The uninterrupted epochs of one loader. `max_steps` may have cut the last one short."""
    wanted = (seed, rerun, None)
    found = [e for e in run.epochs if (e.first.seed, e.first.rerun, e.first.skipped) == wanted]
    return found[:-1] if run.loading and run.loading.max_steps else found


def partition_faults(run: Run, epoch: Epoch) -> Iterator[Violation]:
    assert run.loading is not None
    size, policy = len(run.source.rows), run.policy
    step = run.loading.step_size or epoch.largest_step or size + 1
    counts = epoch.counts(size)
    missing, repeated = np.flatnonzero(counts == 0), np.flatnonzero(counts > 1)
    missing = np.setdiff1d(missing, run.loading.unmarked)
    place = {"ranks": tuple(epoch.by_rank), "epoch": epoch.first.epoch}
    may_lose = step - 1 if policy.allows_tail("drop") else 0
    may_repeat = step - 1 if policy.allows_tail("repeat") else 0

    def hint(count: int, tail: str) -> str:
        # A tail that the target itself has promised is not the user's to change.
        if count >= step or (policy.dp_tail != "exact" and "dp_tail" not in run.case.declared):
            return ""
        tail = tail if policy.dp_tail == "exact" else "either"
        return f" That is less than a step. If it is meant, declare it: --set dp_tail={tail}."

    if len(missing) > may_lose:
        message = f"No rank gets example {example_name(int(missing[0]))}."
        if len(missing) > 1:
            message += f" Of {size} examples, {len(missing)} are lost."
        message += hint(len(missing), "drop")
        seen = np.count_nonzero(counts)
        violation = Violation("lost", message, epoch.table()).placed(**place)
        yield violation.measuring(
            "examples seen", Bound("at least", seen + len(missing) - may_lose), seen
        )
    elif (repeats := (counts[repeated] - 1).sum()) > may_repeat:
        example = int(repeated[0])
        message = f"Example {example_name(example)} is dealt {counts[example]} times."
        if policy.allows_tail("repeat"):
            message += " That is more than it takes to fill the last step."
        message += hint(repeats, "repeat")
        violation = Violation("repeated", message, epoch.table(example)).placed(**place)
        yield violation.measuring("repeated examples", Bound("at most", may_repeat), repeats)


@rule("dp-partition", "loader", when=whole_epochs, reads=Observes.FIRST_EPOCH)
def dp_partition(run: Run) -> Iterator[Violation]:
    """DP ranks see each sample once, less declared repeats or drops.

    To give every rank as many batches, a loader may repeat or drop examples, but fewer than one
    step takes. Ranks that shuffle differently, or shard twice, lose far more, and raise no error.
    """
    yield from partition_faults(run, run.epochs[0])


@dp_partition.also(when=lambda samplers: len(samplers.splits) > 1)
def _sharded_once(samplers: SamplerChain) -> Iterator[Violation]:
    """Accelerate's `prepare` shards the batches of a sampler that has sharded them already."""
    outer, inner, *_ = samplers.splits
    message = (
        f"The loader's sampler keeps 1/{inner} of the data for this rank, and Accelerate then "
        f"keeps 1/{outer} of that. The rest is trained on by no rank. Use a sampler that is not "
        "distributed, or do not prepare the loader."
    )
    yield Violation("sharded twice", message, expected=1, found=len(samplers.splits))


class _Use(NamedTuple):
    example: int
    rank: int
    step: int


def _uses(training: Training) -> list[list[_Use]]:
    """By step."""
    return [
        [_Use(example, b.seen.rank, step.number) for b in step.batches for example in b.examples]
        for step in training.steps
    ]


def _step_size(training: Training) -> int:
    return max(map(len, _uses(training)))


def missing_records(training: Training) -> list[int]:
    assert training.source is not None
    seen = {use.example for uses in _uses(training) for use in uses}
    needed = {s.example for s in training.source.sequences if s.kept and not s.droppable}
    return sorted(needed - seen)


def stops_early(training: Training) -> bool:
    """Whether the records that are missing may be those of steps that were never asked for."""
    assert training.source is not None
    missing, records = missing_records(training), len(training.source.rows)
    if not missing or not training.whole:
        return bool(missing)
    if any(e["records"] == records for process in training.job for e in process.all("epoch")):
        return False
    return len(missing) >= _step_size(training) and not _has_gaps(training)


def _has_gaps(training: Training) -> bool:
    """In the order of the file, a gap is no matter of where the run ends."""
    order = [sorted(use.example for use in uses) for uses in _uses(training) if uses]
    in_order = len(order) > 2 and all(a[-1] < b[0] for a, b in pairwise(order))
    return in_order and any(order[0][0] < e < order[-1][0] for e in missing_records(training))


def has_whole_records(training: Training) -> bool:
    policy = training.policy
    return bool(training.source) and not policy.splits


def _repeats(training: Training) -> list[tuple[_Use, _Use]]:
    """The records that came again in the first epoch, but for those that fill its last step."""
    steps, size = _uses(training), _step_size(training)
    unseen = {use.example for uses in steps for use in uses}
    counts = Counter(use.example for uses in steps for use in uses)
    assert training.source is not None
    # As many as an epoch has, and some in place of others: no second epoch accounts for that.
    one_epoch = 0 <= counts.total() - len(training.source.rows) < training.world
    displaced = one_epoch and missing_records(training) and len(set(counts.values())) > 1
    firsts: dict[int, _Use] = {}
    repeats: list[tuple[_Use, _Use]] = []
    for uses in steps:
        unseen -= {use.example for use in uses}
        again = []
        for use in uses:
            if (earlier := firsts.setdefault(use.example, use)) is not use:
                again.append((earlier, use))
        # The next epoch may begin once less than a step is left, which a loader may drop.
        if again and len(unseen) < size and not displaced:
            doubled = len(again) >= len(firsts) > 1 and uses is steps[0]
            return repeats + (again if doubled else [])
        repeats += again
    return repeats


def _names(examples: list[int]) -> str:
    more = f" and {len(examples) - 8} more" if len(examples) > 8 else ""
    return ", ".join(map(example_name, examples[:8])) + more


@dp_partition.also(
    when=lambda job: has_whole_records(job) and (not stops_early(job) or _repeats(job))
)
def _each_record_once(training: Training) -> Iterator[Violation]:
    assert training.source is not None
    missing, records = missing_records(training), len(training.source.rows)
    if repeats := _repeats(training):
        counts = Counter(use.example for uses in _uses(training) for use in uses)
        spread = max(counts.values()) - (0 if missing else min(counts.values()))
        on_one_rank = any(one.rank == other.rank for one, other in repeats)
        in_one_step = sum(one.step == other.step for one, other in repeats) > len(repeats) / 2
        few = len(missing) >= _step_size(training) and len(repeats) < len(counts) / 2
        drawn = on_one_rank and not in_one_step and (spread >= 3 or few)
        one, other = repeats[0]
        message = (
            f"Example {example_name(one.example)} is trained on in step {one.step} on rank "
            f"{one.rank}, and again in step {other.step} on rank {other.rank}, before the "
            "epoch is over."
        )
        if drawn:
            message += " That is right only if records are meant to be drawn with replacement."
        shown = [use for uses in _uses(training) for use in uses if use.step == other.step][:12]
        marks = tuple(i for i, use in enumerate(shown) if use.example == one.example)
        table = (
            Line(label="rank", cells=tuple(str(use.rank) for use in shown)),
            Line(label="example", cells=tuple(example_name(u.example) for u in shown), marks=marks),
        )
        yield Violation("repeated", message, table, warning=drawn, size=len(repeats))
    elif missing and not stops_early(training):
        message = f"{len(missing)} of {records} records are never trained on: {_names(missing)}."
        is_tail = len(missing) < _step_size(training) and not _has_gaps(training)
        if is_tail:
            message += " That is less than a step. If it is meant, declare it: --set dp_tail=drop."
        if not (is_tail and training.policy.allows_tail("drop")):
            cause = "tail lost" if is_tail else "lost"
            yield Violation(cause, message, warning=is_tail, size=len(missing))
