"""A distributed `get_batch`: broadcast over TP, keep what the stage needs, and split for CP."""

import torch
import torch.distributed as dist

import seqcheck

DTYPES = {
    "tokens": torch.int64,
    "position_ids": torch.int64,
    "labels": torch.int64,
    "loss_mask": torch.float32,
}
groups = {}


def make_groups(layout):
    ranks = [layout.group(first, "tp") for first in range(0, layout.world_size, layout.tp)]
    groups["tp"], _ = dist.new_subgroups_by_enumeration(ranks)


def get_batch(loader, layout, micro_batch_size, seq_length):
    rank = dist.get_rank()
    here = layout.coordinates(rank)
    keys = ["tokens", "position_ids"] if here.pp == 0 else []
    if here.pp == layout.pp - 1:
        keys += ["labels", "loss_mask"]
    loaded = next(loader) if loader else {}
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    batch = {}
    for key in keys:
        value = (
            loaded[key] if loader else torch.empty(micro_batch_size, seq_length, dtype=DTYPES[key])
        ).to(device)
        dist.broadcast(value, layout.group(rank, "tp")[0], group=groups["tp"])
        chunks = value.chunk(2 * layout.cp, dim=1)
        batch[key] = torch.cat([chunks[here.cp], chunks[-1 - here.cp]], dim=1)
    return batch


target = seqcheck.Target(
    get_batch, kind="get_batch", setup=make_groups, cut="zigzag", layouts=["tp=2,cp=2", "tp=2,pp=3"]
)
