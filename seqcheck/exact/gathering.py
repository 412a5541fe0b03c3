"""What each rank records of a step, and how the ranks' shards become whole micro-batches."""

from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from seqcheck.core.fields import BY_KEY
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Array, Snapshot
from seqcheck.reference import shard_columns


class RecordedForward(TypedDict):
    inputs: dict[str, Any]
    hidden: Any
    """The last hidden states. Some trainers never compute logits in one piece."""


class RecordedStep(TypedDict):
    """One optimizer step on one rank, or a whole evaluation."""

    before: dict[str, Any]
    """The whole weights, by name."""
    forwards: list[RecordedForward]
    after: dict[str, Any] | None
    """None if no update followed the forward passes."""
    loss: float | None
    """The loss that the trainer logged."""
    is_evaluation: NotRequired[bool]


class GatheredForward(NamedTuple):
    inputs: Snapshot
    hidden: Array


def gather(steps: list[RecordedStep], layout: Layout) -> list[list[GatheredForward]]:
    """On rank 0, return each step's whole micro-batches, from all ranks. Others get no steps."""
    import torch.distributed as dist

    everyone = from_every_rank([[*map(_copied, step["forwards"])] for step in steps])
    if len(everyone) > 1 and dist.get_rank():
        return []
    groups = [layout.group(first, "cp", "sp") for first in layout.group(0, "dp")]
    return [
        [
            _joined(shards, layout)
            for group in groups
            for shards in zip(*(by_rank[rank] for rank in group), strict=False)
        ]
        for by_rank in zip(*everyone, strict=False)
    ]


def _copied(forward: RecordedForward) -> GatheredForward:
    known = {key: value for key, value in forward["inputs"].items() if key in BY_KEY}
    return GatheredForward(Snapshot.of(known), np.asarray(forward["hidden"]))


def _joined(shards: tuple[GatheredForward, ...], layout: Layout) -> GatheredForward:
    """Return the forward pass that the CP or SP peers' shards make together."""
    if len(shards) == 1:
        return shards[0]
    first = shards[0].inputs.arrays
    width = sum(shard.inputs.arrays["input_ids"].shape[1] for shard in shards)
    order = np.arange(width)
    # torch's CP cuts contiguously where the zigzag does not divide the width.
    if layout.cp > 1 and not width % (2 * layout.cp):
        held = [shard_columns(width, Layout(cp=layout.cp), rank) for rank in range(layout.cp)]
        order = np.argsort(np.concatenate(held))

    def whole(parts: list[Any]) -> Array:
        return np.concatenate(parts, axis=1)[:, order]

    arrays = {
        key: whole([shard.inputs.arrays[key] for shard in shards])
        if array.shape == first["input_ids"].shape
        else array
        for key, array in first.items()
    }
    return GatheredForward(Snapshot(arrays), whole([shard.hidden for shard in shards]))


def from_every_rank(value: Any) -> list[Any]:
    """Return the value that each rank gives, in the order of the ranks."""
    import torch.distributed as dist

    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
