"""One case as it went through a target, on all ranks, ready to be judged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from seqcheck.core.case import Case
from seqcheck.core.observation import Array, LoaderPass, Observation
from seqcheck.core.spec import PerTokenKey
from seqcheck.core.step import Step
from seqcheck.trace import shards
from seqcheck.trace.grid import Misaligned
from seqcheck.trace.source import Source
from seqcheck.trace.traced import Stage, TracedBatch

Batches = tuple[tuple[int, ...], ...]


class Epoch:
    """One pass over a loader, with what all the loading ranks drew in it."""

    def __init__(self, by_rank: dict[int, LoaderPass]) -> None:
        self.by_rank = by_rank
        self.first = next(iter(by_rank.values()))
        """The first rank's pass. Its epoch and seed are those of all ranks."""
        self.number = self.first.epoch
        self.order = {rank: seen.batches for rank, seen in by_rank.items()}
        self.batches = [batch for seen in by_rank.values() for batch in seen.batches]

    def counts(self, examples: int) -> Array:
        """Return how often each example was drawn."""
        drawn = [index for batch in self.batches for index in batch]
        return np.bincount(np.array(drawn, np.int64), minlength=examples)


class Run:
    def __init__(
        self,
        case: Case,
        observations: Sequence[Observation],
        per_token_keys: Sequence[PerTokenKey] = (),
    ) -> None:
        self.case = case
        self.observations = observations
        self.per_token_keys = per_token_keys
        self.first = first = observations[0]
        self.policy = first.policy
        self.encoding = first.encoding
        self.sharding = first.sharding
        self.loading = first.loading
        self.crash = next((seen.crash for seen in observations if seen.crash), None)
        self.may_leave_rows = self.policy.allows_tail("drop") or first.is_excerpt
        """Whether some rows of the trainer's dataset need not be in any batch."""
        self.may_leave_parts = self.may_leave_rows and self.policy.splits
        """Whether part of a split example may be in a row that no batch holds."""

    @property
    def is_empty(self) -> bool:
        """Whether the input has an empty row, or nothing that the policy would keep."""
        if self.case.has_empty_rows:
            return True
        if self.loading and self.policy.allows_tail("drop"):
            return len(self.source.rows) < self.loading.step_size
        return bool(self.crash) and all(s.droppable or not s.kept for s in self.source.sequences)

    @cached_property
    def source(self) -> Source:
        return Source(self.case, self.encoding, self.policy)

    @cached_property
    def stages(self) -> list[Stage]:
        """The stages at which whole batches were seen, earliest first."""
        ranks = shards.loading_ranks(self.case.layout, self.observations)
        mine = [
            seen if rank in ranks else Observation() for rank, seen in enumerate(self.observations)
        ]
        stages = [Stage("collated", [seen.collated for seen in mine], self.source)]
        if not self.sharding and any(seen.model_input for seen in mine):
            stages.append(Stage("model_input", [seen.model_input for seen in mine], self.source))
        return stages

    @property
    def final(self) -> Stage:
        """The last stage, which is what is trained on. An earlier one may not be truncated yet."""
        return self.stages[-1]

    @property
    def unreadable(self) -> list[Misaligned]:
        return [problem for stage in self.stages for problem in stage.unreadable]

    @property
    def batches(self) -> list[TracedBatch]:
        return [batch for stage in self.stages for batch in stage.batches]

    @cached_property
    def steps(self) -> list[Step]:
        """The optimizer steps that were measured, or else those in which rollouts were scored."""
        steps = [step for seen in self.observations for step in seen.steps]
        if (rollouts := self.first.rollouts) and rollouts.divisor:
            steps += rollouts.steps()
        return [replace(step, number=number) for number, step in enumerate(steps, start=1)]

    @property
    def collated(self) -> list[TracedBatch]:
        return self.stages[0].batches

    @property
    def keys(self) -> frozenset[str]:
        """The keys of its collated batches."""
        return self.stages[0].keys

    @cached_property
    def epochs(self) -> list[Epoch]:
        ranks = shards.loading_ranks(self.case.layout, self.observations) if self.loading else []
        passes = {r: loading.passes for r in ranks if (loading := self.observations[r].loading)}
        alike = zip(*passes.values(), strict=True)
        return [Epoch(dict(zip(passes, same, strict=True))) for same in alike]

    @cached_property
    def matches(self) -> list[shards.ShardedBatch | shards.Unmatched]:
        """Each batch with its shards, and the batches or shards that could not be matched."""
        if not self.sharding or self.final.unreadable:
            return []
        return list(shards.match(self.case.layout, self.observations, self.final.batches))

    @property
    def sharded_batches(self) -> list[shards.ShardedBatch]:
        return [each for each in self.matches if isinstance(each, shards.ShardedBatch)]


@dataclass(frozen=True)
class Comparison:
    """Two runs that differ in one option, which should change no meaning."""

    base: Run
    variant: Run


@dataclass(frozen=True)
class OtherRows:
    """A run, and one with the same options on two plain rows of unequal lengths."""

    run: Run
    other: Run
