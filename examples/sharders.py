"""Sharders, for `--kind sharder`. The second loses a target at every shard boundary."""

import torch.distributed as dist
from torch.nn.functional import pad

import seqcheck

groups = {}


def zigzag(batch, rank, world_size):
    batch["shift_labels"] = pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
    return cut_before_shifting(batch, rank, world_size)


def cut_before_shifting(batch, rank, world_size):
    mine = [rank, 2 * world_size - 1 - rank]
    return {
        key: value.unflatten(1, (2 * world_size, -1))[:, mine].flatten(1)
        for key, value in batch.items()
    }


def make_group(layout):
    groups["cp"] = dist.new_group(layout.group(0, "cp"))


def asks_its_group(batch, rank, world_size):
    return zigzag(batch, groups["cp"].rank(), groups["cp"].size())


from_a_group = seqcheck.Target(asks_its_group, kind="sharder", setup=make_group, layouts=["cp=2"])
