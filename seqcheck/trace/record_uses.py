"""Which of the generated records an observed job trained on, epoch by epoch."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from seqcheck.trace.training import Training
from seqcheck.trace.vocabulary import example_name


class RecordUse(NamedTuple):
    unit: int
    rank: int
    step: int


@dataclass
class Round:
    """An epoch, as its steps show it."""

    number: int
    carried: set[int]
    """The units of a step that may have ended the epoch before, or begun this one."""
    steps: list[list[RecordUse]] = field(default_factory=list)
    firsts: dict[int, RecordUse] = field(default_factory=dict)
    repeats: list[tuple[RecordUse, RecordUse]] = field(default_factory=list)
    """Each use that is neither a unit's first nor fills the last step, after that first."""

    @property
    def units(self) -> set[int]:
        return self.firsts.keys() | self.carried

    @property
    def order(self) -> list[set[int]]:
        return [{use.unit for use in uses} for uses in self.steps]


class RecordUses:
    """The *units* that are counted are the records or, where a record may be split, their tokens.

    With `resumed`, the steps of the jobs that this one resumes come before its own.
    """

    def __init__(self, training: Training, *, resumed: bool = False) -> None:
        source = training.source
        assert source is not None
        self.training = training
        self.by_token = training.policy.splits
        self.noun = "token" if self.by_token else "record"
        self.name = source.name_at if self.by_token else example_name
        earlier = training.earlier_steps if resumed else []
        self.steps = [
            [
                RecordUse(unit, each.seen.rank, number if resumed else step.number)
                for each in step.batches
                for unit in (each.origins(source) if self.by_token else each.examples)
            ]
            for number, step in enumerate([*earlier, *training.steps], start=1)
        ]
        self.step_size = max(map(len, self.steps))
        if training.first_run and training.first_run.source:
            self.step_size = max(self.step_size, RecordUses(training.first_run).step_size)
        self.counts = Counter(use.unit for uses in self.steps for use in uses)
        # A limit counts the tokens of the job's template too.
        templated = training.excerpts[0][0].source if training.excerpts else source
        self.lengths = {
            s.example: len(s.kept) for s in templated.sequences if s.kept and not s.droppable
        }
        """The length of each record that is to be trained on."""
        self._needed = set(self.lengths)
        self.records = len(source.rows)
        if self.by_token:
            kept = [s for s in source.sequences if s.kept and not s.droppable]
            self._needed = {origin for s in kept for origin in s.kept if not source.special[origin]}
            self.records = len(self._needed)
            # A row's last label may be no input of any row.
            batches = (each for step in (*earlier, *training.steps) for each in step.batches)
            labels = np.concatenate([each.seen.targets.ravel() for each in batches])
            self._needed -= set(source.origin(labels.clip(0)).tolist())
        self.evaluated = dict(self._evaluations())
        """By the number of the step that followed, the units that the model was evaluated on."""
        self.held_out = set[int]().union(*self.evaluated.values()) - self.counts.keys()
        self.epochs = self._epochs()

    def _evaluations(self) -> Iterator[tuple[int, set[int]]]:
        source = self.training.source
        assert source is not None
        for step, ids in self.training.evaluations.items():
            origins = source.origin(np.array(sorted(ids)))
            origins = origins[origins >= 0]
            examples = {source.sequence_at(origin).example for origin in origins}
            yield step, set(origins.tolist()) if self.by_token else examples

    def missing(self, epoch: Round) -> list[int]:
        return sorted(self._needed - self.held_out - epoch.units)

    @property
    def is_displaced(self) -> bool:
        """True for one epoch's worth of uses, with some units repeated and some missing."""
        is_one_epoch = 0 <= self.counts.total() - self.records < self.training.data_ranks
        is_short = bool(self._needed - self.held_out - self.counts.keys())
        return is_one_epoch and is_short and len(set(self.counts.values())) > 1

    def _epochs(self) -> list[Round]:
        """The next epoch may begin once less than a step is left, which a loader may drop."""
        epochs = [Round(1, set())]
        can_end = not self.is_displaced
        for uses in self.steps:
            epoch = epochs[-1]
            units = {use.unit for use in uses}
            is_all_but_over = can_end and len(self.counts) - len(epoch.units) < self.step_size
            is_repeat = is_all_but_over and units and units <= epoch.firsts.keys()
            if is_repeat or (can_end and self._has_ended(epoch) and units & epoch.firsts.keys()):
                epochs.append(epoch := Round(len(epochs) + 1, set()))
            again = [(epoch.firsts.setdefault(use.unit, use), use) for use in uses]
            again = [(first, use) for first, use in again if first is not use]
            epoch.steps.append(uses)
            if not (again and can_end and len(self.counts) - len(epoch.units) < self.step_size):
                epoch.repeats += again
                continue
            # A first step that holds all the records twice was not merely filled up.
            if uses is self.steps[0] and not self.training.first_run:
                epoch.repeats += again if len(again) >= len(units) > 1 else []
            epochs.append(Round(len(epochs) + 1, units))
        return [epoch for epoch in epochs if epoch.steps]

    def _has_ended(self, epoch: Round) -> bool:
        """True if the latest step, after full ones, is short, as only an epoch's last is."""
        sizes = list(map(len, epoch.steps))
        is_even = set(sizes[:-1]) == {self.step_size} and not epoch.repeats and not self.by_token
        return is_even and sizes[-1] < self.step_size

    def has_gaps(self, epoch: Round) -> bool:
        """True if records were read in file order and some in the middle were skipped.

        An early stop cannot explain that.
        """
        order = [sorted(units) for units in epoch.order if units]
        in_order = len(order) > 2 and all(a[-1] < b[0] for a, b in pairwise(order))
        return in_order and any(order[0][0] < unit < order[-1][0] for unit in self.missing(epoch))

    @property
    def loaders_ended(self) -> int:
        """How often one rank read a DataLoader of all the records to its end."""
        ends = (process.all("epoch") for process in self.training.job)
        return max(sum(event["records"] == self.records for event in own) for own in ends)

    def may_leave(self, epoch: Round) -> bool:
        """True if the units that an epoch lacks may be those of steps that were never taken."""
        training = self.training
        first = training.first_run
        if training.unseen or (first and first.source and RecordUses(first).held_out):
            return True  # In a shorter run, the held-out records may never be evaluated.
        has_fixed_steps = False
        if first and first.source and training.source:
            # Its number of steps is fixed if that does not follow the number of records.
            more_steps = len(training.steps) - len(first.steps)
            has_more = len(training.source.rows) > len(first.source.rows)
            has_fixed_steps = more_steps == 0 if has_more else more_steps >= 0
        return epoch is self.epochs[-1] and bool(training.may_stop or has_fixed_steps)
