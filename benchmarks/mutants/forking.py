"""Runs a function in a forked process, or on forked gloo ranks, under a deadline."""

import multiprocessing
import multiprocessing.connection
import os
import resource
import signal
import tempfile
import time
import warnings
from datetime import timedelta

import psutil
import torch.distributed as dist

DEADLINE = 300
COLLECTIVE_DEADLINE = 8
CPU_SECONDS = 20
SPARE_BYTES = 1 << 30


class Died(Exception):
    """The process raised, crashed, or ran past a limit."""


def forked(*functions):
    """What each function returns, when all run at once in processes of their own."""
    context, children = multiprocessing.get_context("fork"), []
    try:
        for function in functions:
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(function, theirs))
            process.start()
            theirs.close()
            children.append((process, ours))
        results, end = {}, time.monotonic() + DEADLINE
        while waiting := [pipe for _, pipe in children if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, end - time.monotonic())
            if not ready:
                raise Died
            results |= {pipe: pipe.recv() for pipe in ready}
        return [results[pipe] for _, pipe in children]
    except EOFError:
        raise Died from None
    finally:
        for process, pipe in children:
            process.kill()
            process.join()
            pipe.close()


def _serve(function, pipe):
    """A mutant may loop, allocate without end, or make gloo abort with a long message."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    warnings.simplefilter("ignore")
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pipe.send(function())


def on_ranks(size, function):
    """What `function(rank)` returns on each rank of a gloo world, on loopback."""

    def as_rank(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        timeout = timedelta(seconds=COLLECTIVE_DEADLINE)
        dist.distributed_c10d.default_pg_timeout = timeout
        store = dist.FileStore(f"{folder}/store", size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        result = function(rank)
        dist.barrier()
        return result

    with tempfile.TemporaryDirectory() as folder:
        return forked(*(lambda rank=rank: as_rank(rank) for rank in range(size)))
