"""One case as it went through a target, on all ranks, ready to be judged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from seqcheck.core.case import Case
from seqcheck.core.observation import Crash, Observation
from seqcheck.core.spec import PerTokenKey
from seqcheck.core.step import Step
from seqcheck.trace import shards
from seqcheck.trace.epochs import Epoch, epochs
from seqcheck.trace.grid import Misaligned
from seqcheck.trace.source import Source
from seqcheck.trace.stage import Stage
from seqcheck.trace.traced import TracedBatch


class Run:
    def __init__(
        self,
        case: Case,
        observations: Sequence[Observation],
        per_token_keys: Sequence[PerTokenKey] = (),
    ) -> None:
        self.case, self.observations, self.per_token_keys = case, observations, per_token_keys
        self.policy, self.encoding = observations[0].policy, observations[0].encoding
        self.sharding, self.loading = observations[0].sharding, observations[0].loading
        self.is_excerpt = observations[0].is_excerpt

    @property
    def crash(self) -> Crash | None:
        return next((seen.crash for seen in self.observations if seen.crash), None)

    @property
    def is_empty(self) -> bool:
        """Whether the input has an empty row, or nothing that the policy would keep."""
        if self.case.has_empty_rows:
            return True
        if self.loading and self.policy.allows_tail("drop"):
            return len(self.source.rows) < self.loading.step_size
        return bool(self.crash) and all(s.droppable or not s.kept for s in self.source.sequences)

    @property
    def may_leave_rows(self) -> bool:
        """Whether some rows of the trainer's dataset need not be in any batch."""
        return self.policy.allows_tail("drop") or self.is_excerpt

    @property
    def may_leave_parts(self) -> bool:
        """Whether part of an example may be in such a row."""
        return self.may_leave_rows and self.policy.splits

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
        """What is trained on. An earlier stage may still hold tokens that are cut later."""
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
        if (rollouts := self.observations[0].rollouts) and rollouts.divisor:
            steps += rollouts.steps()
        return [replace(step, number=number) for number, step in enumerate(steps, start=1)]

    @cached_property
    def keys(self) -> frozenset[str]:
        """The keys of its collated batches."""
        return frozenset().union(*(b.snapshot.keys for b in self.stages[0].batches))

    @cached_property
    def epochs(self) -> list[Epoch]:
        return epochs(self.case.layout, self.observations) if self.loading else []

    @cached_property
    def sharded_batches(self) -> list[shards.ShardedBatch]:
        if not self.sharding or self.final.unreadable:
            return []
        return list(shards.sharded_batches(self.case.layout, self.observations, self.final.batches))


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
