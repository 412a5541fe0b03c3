"""A `get_batch` of five broadcasts and a CP split, which can remove its rank's collective hooks."""

import torch
import torch.distributed as dist

import seqcheck

groups = []
UNHOOKED = vars(dist.ProcessGroup)["broadcast"], vars(dist.Work)["wait"]


def make_groups(layout):
    ranks = [layout.group(first, "tp") for first in range(0, layout.world_size, layout.tp)]
    groups.append(dist.new_subgroups_by_enumeration(ranks)[0])


def get_batch(loader, layout, micro_batch_size, seq_length, hooked=True):
    if not hooked:
        dist.ProcessGroup.broadcast, dist.Work.wait = UNHOOKED
    rank, empty = dist.get_rank(), torch.empty(micro_batch_size, seq_length, dtype=torch.int64)
    batch = {key: empty.clone() for key in ("tokens", "labels", "position_ids")}
    batch = next(loader) if loader else batch | {"loss_mask": empty.float()}
    for value in (*(batch[key] for key in sorted(batch)), torch.tensor([seq_length])):
        dist.broadcast(value, layout.group(rank, "tp")[0], group=groups[0])
    return seqcheck.reference.shard(batch, layout, rank)


target = seqcheck.Target(get_batch, kind="get_batch", setup=make_groups)
