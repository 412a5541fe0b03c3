"""A `get_batch` with a planted mistake, chosen by `mistake`. It runs on forked ranks."""

import os
import signal
import time

import torch
import torch.distributed as dist

import seqcheck
from seqcheck import reference

KEYS = ("tokens", "labels", "position_ids", "loss_mask")


def _talk(mistake, rank):
    """Collectives beside the batch's own. Rank 1 is the one that errs."""
    odd, x = rank == 1, torch.ones(4)
    match mistake:
        case "skipped" if not odd:
            dist.broadcast(x, 0)
        case "extra" if odd:
            dist.broadcast(x, 0)
        case "larger" | "smaller":
            dist.broadcast(torch.ones(4 + odd * (1 if mistake == "larger" else -1)), 0)
        case "transposed_shape":
            dist.broadcast(torch.ones((2, 3) if odd else (3, 2)), 0)
        case "dtype":
            dist.broadcast(x.int() if odd else x, 0)
        case "source":
            dist.broadcast(x, rank)
        case "operation":
            dist.all_reduce(x) if odd else dist.broadcast(x, 0)
        case "reduction":
            dist.all_reduce(x, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)
        case "strided":
            dist.broadcast(torch.ones(8)[::2] if odd else x, 0)
        case "group_order":
            for group in GROUPS[::-1] if odd else GROUPS:
                dist.all_reduce(x, group=group)
        case "gather_size":
            dist.all_gather([torch.ones(4 + odd)] * 2, torch.ones(4 + odd))
        case "splits":
            dist.all_to_all_single(torch.ones(4), x, [2, 2], [1, 3] if odd else [2, 2])
        case "both_receive":
            dist.recv(x, 1 - rank)
        case "send_size":
            dist.recv(torch.ones(5), 0) if odd else dist.send(x, 1)
        case "never_waited" if odd:
            dist.all_reduce(x, async_op=True)
        case "asynchronous":
            # All of this is legal, though the ranks issue and wait in different orders.
            works = [
                dist.all_reduce(x.clone(), group=g, async_op=True)
                for g in (GROUPS[::-1] if odd else GROUPS)
            ]
            works += [dist.isend(x, 1 - rank), dist.irecv(x.clone(), 1 - rank)]
            dist.barrier()
            for work in works[::-1] if odd else works:
                work.wait()
            dist.recv(x.clone()) if odd else dist.send(x, 1)
            dist.all_gather_object([None, None], "a" * rank)
            dist.gather(x, None if odd else [x.clone(), x.clone()], 0)
            dist.scatter(x.clone(), None if odd else [x, x], 0)
            dist.all_gather_into_tensor(torch.ones(8), x)
            dist.all_to_all_single(torch.ones(2 + 4 * odd), x, [1 + 2 * odd] * 2, [1, 3])
        case "raises" if odd:
            raise KeyError("planted")
        case "dies" if odd:
            os.kill(os.getpid(), signal.SIGKILL)
        case "sleeps" if odd:
            time.sleep(600)
        case "floods" if odd:
            while True:
                os.write(1, b"flood\n" * 100_000)
    if mistake in ("raises", "dies", "sleeps", "floods"):
        dist.barrier()


GROUPS = []


def make_groups(layout):
    GROUPS.extend([dist.new_group(), dist.new_group(backend="gloo")])


def get_batch(loader, layout, micro_batch_size, seq_length, packed, mistake=None):
    rank = dist.get_rank()
    here = layout.coordinates(rank)
    if pids := os.environ.get("RANK_PIDS"):
        with open(pids, "a") as file:
            print(os.getpid(), os.getppid(), file=file)
    _talk(mistake, rank)
    batch = next(loader) if loader else None
    if layout.tp > 1:
        batch = reference.broadcast_batch(batch)
        for key in ("labels", "tokens") if mistake == "order" and rank else ("tokens", "labels"):
            dist.broadcast(batch[key], 0)
    batch = reference.shard(
        batch,
        layout,
        rank,
        cut="per_document" if packed and mistake != "whole_sequence" else "zigzag",
    )
    if mistake == "same_shard":
        batch = reference.broadcast_batch(batch)
    if mistake == "own_positions":
        batch["position_ids"] = torch.arange(batch["tokens"].shape[1]).expand_as(batch["tokens"])
    batch = reference.stage_fields(batch, layout, rank)
    return {} if mistake == "bare_middle" and 0 < here.pp < layout.pp - 1 else batch


target = seqcheck.Target(get_batch, kind="get_batch", setup=make_groups, cut="per_document")
