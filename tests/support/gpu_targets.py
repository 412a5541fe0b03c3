"""Code that is right on a CPU, and goes wrong on a GPU in the way that `mistake` chooses."""

import os

import torch
import torch.distributed as dist

import seqcheck
from seqcheck import reference

GROUPS = []


def make_group(layout):
    GROUPS.append(dist.new_group(backend="gloo"))


def exchange(tensor, sent, received, group=None):
    """Rank 0 sends a message with each tag of `sent`, and rank 1 asks for those of `received`."""
    if dist.get_rank() == 0:
        works = [dist.isend(tensor, 1, group, tag) for tag in sent]
    else:
        works = [dist.irecv(tensor.clone(), 0, group, tag) for tag in received]
    for work in works:
        work.wait()


def get_batch(loader, layout, micro_batch_size, seq_length, mistake=None):
    device = "cuda" if torch.cuda.is_available() and mistake != "stays_on_cpu" else "cpu"
    on_cpu, moved = torch.ones(2), torch.ones(2).to(device)
    match mistake:
        case "collective":
            dist.broadcast(on_cpu, 0)
        case "moved_back":
            dist.all_reduce(moved.cpu() + 1)
        case "arithmetic":
            moved * torch.arange(2)
        case "model":
            torch.nn.Linear(2, 1).to(device)(on_cpu)
        case "numpy":
            moved.numpy()
        case "kernel":
            torch.cuda.CUDAGraph()
        case "receives_swapped":
            exchange(moved, sent=(1, 2), received=(2, 1))
        case "stays_on_cpu":
            return next(loader)
        case None:
            # All of this is legal on a GPU node.
            dist.broadcast(on_cpu, 0, group=GROUPS[0])
            dist.all_gather_object([None] * layout.world_size, "text")
            dist.all_reduce(moved * torch.tensor(2.0) + torch.ones(2, device=moved.device))
            exchange(on_cpu, sent=(1, 2), received=(2, 1), group=GROUPS[0])
            exchange(moved, sent=(1, 2), received=(1, 2))
            exchange(moved, sent=(1, 1), received=(0, 0))
            moved[torch.tensor([0])].copy_(on_cpu[:1])
            assert moved.is_cuda and not on_cpu.is_cuda
            assert moved.device.index == int(os.environ["LOCAL_RANK"])
    place = {} if mistake == "default_device" else {"device": device}
    return reference.broadcast_batch(next(loader) if loader else None, **place)


target = seqcheck.Target(get_batch, kind="get_batch", setup=make_group)
