"""Matches the shards that ranks hold with the batch that they came from."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from seqcheck.core.fields import LAST_STAGE_KEYS, TOKENS
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Array, Observation, Snapshot
from seqcheck.core.policy import Policy
from seqcheck.trace.grid import Fields, Misaligned, read
from seqcheck.trace.traced import TracedBatch


@dataclass(frozen=True)
class Shard:
    rank: int
    index: int
    """Which of that rank's micro-batches it is."""
    fields: Fields
    dense_mask: Array | None
    """[rows, this shard's queries, all keys], where the batch has such a mask."""

    @property
    def tokens(self) -> Array:
        return self.fields.tokens

    @property
    def positions(self) -> Array:
        """Its position ids. If it has none they count from 0, as the model's would."""
        if self.fields.positions is not None:
            return self.fields.positions
        return np.broadcast_to(np.arange(self.tokens.shape[1]), self.tokens.shape)


@dataclass(frozen=True)
class ShardedBatch:
    """One batch and its shards, in the order of their ranks."""

    whole: TracedBatch
    shards: list[Shard]

    def joined(self, grid_of: Callable[[Shard], Array]) -> Array:
        """Return one grid of every shard, flattened and put end to end."""
        return np.concatenate([grid_of(shard).ravel() for shard in self.shards])

    @cached_property
    def tokens(self) -> Array:
        return self.joined(lambda shard: shard.tokens)

    def first_lost(self, cells: Array, values: Array, held: Array) -> int | None:
        """Return the first of these cells whose token no shard holds with the same value.

        `values` has an entry for each cell of the batch, and `held` one for each of the shards'.
        """
        lost = surplus((self.whole.tokens[cells], values[cells]), (self.tokens, held))
        return next(iter(cells[lost]), None)


@dataclass(frozen=True)
class Unmatched:
    """Shards that cannot be read, a batch that reached no rank, or else shards of no batch."""

    problem: str = ""
    whole: TracedBatch | None = None


def roles(layout: Layout, rank: int, observation: Observation) -> Sequence[frozenset[str]]:
    """Return the pipeline roles of each of a rank's model inputs."""
    if observation.sharding and observation.sharding.roles:
        return observation.sharding.roles
    stage = layout.coordinates(rank).pp
    role = frozenset(name for name, at in (("first", 0), ("last", layout.pp - 1)) if at == stage)
    return [role] * len(observation.model_input)


def sharding_groups(layout: Layout, observations: Sequence[Observation]) -> list[list[int]]:
    """Return the groups of ranks that share a batch, on the first stage and first TP rank."""
    groups = defaultdict(list)
    for rank, observation in enumerate(observations):
        here = layout.coordinates(rank)
        sharding = observation.sharding
        if here.tp == here.pp == 0:
            given = sharding.group if sharding else None
            groups[here.dp if given is None else given].append(rank)
    return list(groups.values())


def loading_ranks(layout: Layout, observations: Sequence[Observation]) -> list[int]:
    """Return the ranks whose collated batches together make one pass over the data."""
    sharding = observations[0].sharding
    loaders = layout.sp if sharding and sharding.own_batches else 1
    return [rank for group in sharding_groups(layout, observations) for rank in group[:loaders]]


def match(
    layout: Layout, observations: Sequence[Observation], wholes: Sequence[TracedBatch]
) -> Iterator[ShardedBatch | Unmatched]:
    policy = observations[0].policy
    for group in sharding_groups(layout, observations):
        waiting = sorted(
            (w for w in wholes if w.seen_at.rank in group), key=lambda w: w.seen_at.number
        )
        by_rank = [_pipelines(layout, rank, observations) for rank in group]
        if len({len(steps) for steps in by_rank}) > 1:
            counts = ", ".join(
                f"rank {r} has {len(s)}" for r, s in zip(group, by_rank, strict=True)
            )
            yield Unmatched(f"The ranks hold different numbers of shards: {counts}.")
            continue
        for index, step in enumerate(zip(*by_rank, strict=True)):
            whole = None
            for copies in zip(*step, strict=False):
                try:
                    shards = [_shard(rank, index, snapshot, policy) for rank, snapshot in copies]
                except Misaligned as problem:
                    yield Unmatched(f"A shard cannot be read. {problem}")
                    waiting = []
                    continue
                if whole is None and waiting:
                    whole = max(waiting, key=lambda batch: _likeness(batch, shards))
                    waiting.remove(whole)
                yield ShardedBatch(whole, shards) if whole else Unmatched()
        yield from (Unmatched(whole=whole) for whole in waiting)


def _pipelines(
    layout: Layout, rank: int, observations: Sequence[Observation]
) -> list[list[tuple[int, Snapshot]]]:
    """Return, for each step, the first stage's input with the last's labels, then any MTP copy."""
    by_role = defaultdict(list)
    for member in layout.group(rank, "pp"):
        inputs = observations[member].model_input
        for role, snapshot in zip(roles(layout, member, observations[member]), inputs, strict=True):
            for name in role:
                by_role[name].append((member, snapshot))
    steps = []
    for index, ((_, first), (_, last)) in enumerate(
        zip(by_role["first"], by_role["last"], strict=False)
    ):
        targets = {key: array for key, array in last.arrays.items() if key in LAST_STAGE_KEYS}
        joined = Snapshot(first.arrays | targets, unreadable=first.unreadable)
        steps.append([(rank, joined), *by_role["mtp"][index : index + 1]])
    return steps


def _shard(rank: int, index: int, snapshot: Snapshot, policy: Policy) -> Shard:
    arrays = dict(snapshot.arrays)
    dense = arrays.pop("attention_mask") if np.ndim(arrays.get("attention_mask", 0)) > 2 else None
    # State-space layers gather the sequence, so their seq_idx may cover all of it, or the shard.
    arrays.pop("seq_idx", None)
    if not arrays.keys() & TOKENS.keys:
        raise Misaligned(f"Rank {rank} holds no tokens, only {', '.join(arrays) or 'nothing'}.")
    (fields,) = read(Snapshot(arrays, unreadable=snapshot.unreadable), policy)
    if fields.problems:
        raise Misaligned(f"On rank {rank}, {fields.problems[0].message}")
    return Shard(rank, index, fields, dense if dense is None or dense.ndim == 3 else dense[:, 0])


def _likeness(whole: TracedBatch, shards: Sequence[Shard]) -> int:
    """Return minus the number of ordinary tokens that only the batch, or only the shards, hold."""
    held = np.concatenate([whole.source.origin(shard.tokens.ravel()) for shard in shards])
    own = whole.source.origin(whole.tokens)
    size = len(whole.source.tokens) + 1
    difference = np.bincount(held + 1, minlength=size) - np.bincount(own + 1, minlength=size)
    return -int(np.abs(difference[1:]).sum())


def surplus(these: Sequence[Array], those: Sequence[Array]) -> Array:
    """Return, for each tuple of `these`, whether it is left once `those` cancel equal ones.

    This is a multiset difference. Each argument holds one array for each member of the tuples.
    """
    keys = np.zeros(len(these[0]) + len(those[0]), np.int64)
    for column in map(np.concatenate, zip(these, those, strict=True)):
        values, codes = np.unique(column, return_inverse=True)
        keys = keys * len(values) + codes
    mine = keys[: len(these[0])]
    theirs = np.sort(keys[len(these[0]) :])
    order = np.argsort(mine, kind="stable")
    ordered = mine[order]
    occurrence = np.arange(len(mine)) - np.searchsorted(ordered, ordered)
    available = np.searchsorted(theirs, ordered, "right") - np.searchsorted(theirs, ordered)
    left = np.empty(len(mine), bool)
    left[order] = occurrence >= available
    return left
