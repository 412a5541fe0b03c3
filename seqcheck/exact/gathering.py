"""Brings the forward passes of all ranks together, as whole micro-batches."""

from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from seqcheck import reference
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Array, Snapshot


class GatheredForward(NamedTuple):
    inputs: Snapshot
    hidden: Array
    """The last hidden states. Some trainers never compute logits in one piece."""


def gather(steps: list[list[GatheredForward]], layout: Layout) -> list[list[GatheredForward]]:
    """On rank 0, each step with the whole micro-batches of all ranks. Elsewhere, nothing."""
    if layout.world_size == 1:
        return steps
    everyone = from_every_rank(steps)
    if dist.get_rank():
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


def _joined(shards: tuple[GatheredForward, ...], layout: Layout) -> GatheredForward:
    if len(shards) == 1:
        return shards[0]
    first = shards[0].inputs.arrays
    width = sum(shard.inputs.arrays["input_ids"].shape[1] for shard in shards)
    order = np.arange(width)
    # torch's CP cuts contiguously where the zigzag does not divide the width.
    if layout.cp > 1 and not width % (2 * layout.cp):
        cut = Layout(cp=layout.cp)
        held = [reference.shard_columns(width, cut, rank) for rank in range(layout.cp)]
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
    import torch.distributed as dist

    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
