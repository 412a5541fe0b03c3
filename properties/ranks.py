"""Four real gloo ranks on loopback, started on first use and kept for every later example."""

import copyreg
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

WORLD_SIZE = 4
MEGATRON_PIN = "megatron-core==0.21.0"
DEADLINE = 300
"""Seconds for one call. The first call includes the library's import."""
GRACE = 30
"""Seconds left for the other ranks once one has raised, since they may be waiting for it."""


class Ranks:
    def __init__(self):
        self.processes, self.pipes = [], []

    def run(self, function, size, *arguments):
        """Call `function(group, *arguments)` on the first `size` ranks, and list the results.

        The function must be defined at the top of a module. If a rank raises, so does this.
        """
        if not self.processes:
            self.start()
        for pipe in self.pipes[:size]:
            pipe.send_bytes(pickle.dumps((function, size, arguments)))
        try:
            replies = self.collect(self.pipes[:size])
        except BaseException:
            self.stop()
            raise
        errors = [reply for reply in replies.values() if isinstance(reply, Exception)]
        if len(replies) < size or 0 < len(errors) < size:
            self.stop()  # A collective may be half done.
        if errors:
            raise errors[0]
        if late := sorted({*range(size)} - replies.keys()):
            raise TimeoutError(f"ranks {late} did not answer within {DEADLINE} seconds")
        return [replies[rank] for rank in range(size)]

    def collect(self, pipes):
        replies, end = {}, time.monotonic() + DEADLINE
        waiting = {pipe: rank for rank, pipe in enumerate(pipes)}
        while waiting and (ready := wait(list(waiting), max(end - time.monotonic(), 0))):
            for pipe in ready:
                replies[waiting.pop(pipe)] = reply = pickle.loads(pipe.recv_bytes())
                if isinstance(reply, Exception):
                    end = min(end, time.monotonic() + GRACE)
        return replies

    def start(self, megatron=None):
        context = multiprocessing.get_context("forkserver")
        # Imported once by the fork server, and not once by each rank.
        context.set_forkserver_preload(
            ["torch.distributed.tensor.experimental", "pytest", "seqcheck.strategies"]
        )
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(WORLD_SIZE):
            ours, theirs = context.Pipe()
            arguments = (rank, theirs, f"{self.folder.name}/store", megatron)
            process = context.Process(target=serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def stop(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []


class MegatronRanks(Ranks):
    """Megatron-Core imports on a CPU only after torch is patched, so it has ranks of its own."""

    def start(self):
        from seqcheck import CannotCheck
        from seqcheck.environments.building import environment

        try:
            installed = environment((MEGATRON_PIN,), (), print).overlay
        except CannotCheck as error:
            pytest.skip(f"{MEGATRON_PIN} could not be installed in seqcheck's cache: {error}")
        super().start(megatron=str(installed))


def serve(rank, pipe, store, megatron):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(WORLD_SIZE),
        LOCAL_WORLD_SIZE=str(WORLD_SIZE),
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
    )
    torch.set_num_threads(1)
    if megatron:
        from seqcheck.stand_ins.device import pretend
        from seqcheck.targets.megatron.stand_ins import add_typing_override

        sys.path.insert(0, megatron)
        pretend()
        add_typing_override()
        # Megatron replaces the function that unpickles a tensor, and pytest cannot import it.
        copyreg.pickle(torch.Tensor, lambda tensor: (torch.from_numpy, (tensor.numpy(),)))
    timeout = timedelta(seconds=DEADLINE)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD_SIZE, rank)
    groups = {n: dist.new_group(list(range(n)), timeout) for n in range(1, WORLD_SIZE + 1)}
    while True:
        message = pipe.recv_bytes()
        try:
            function, size, arguments = pickle.loads(message)
            reply = function(groups[size], *arguments)
        except Exception as error:
            error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
            reply = error
        pipe.send_bytes(pickle.dumps(reply))


RANKS, MEGATRON = Ranks(), MegatronRanks()
