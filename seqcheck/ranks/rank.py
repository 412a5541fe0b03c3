"""The life of one forked rank: join the world, then observe cases until told to stop."""

import faulthandler
import os
import pickle
import random
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from seqcheck.core.case import Case
from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.ranks import channel
from seqcheck.targets import device
from seqcheck.targets.driver import Driver

LOG_KEPT = 4 << 20
"""A log that has grown past this many bytes starts again at the next case."""


@dataclass(frozen=True)
class RankSetup:
    rank: int
    world_size: int
    distributed: bool
    scratch: Path
    logs: Path

    @property
    def log(self) -> Path:
        return self.logs / f"rank-{self.rank}.log"

    @property
    def stack(self) -> Path:
        return self.scratch / f"rank-{self.rank}.stack"


def live(load: Callable[[], Driver], setup: RankSetup) -> None:
    log = os.open(setup.log, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    stacks = os.open(setup.stack, os.O_WRONLY)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
    connection, rank = channel.connect(), setup.rank
    driver = load()
    _seed(rank)
    lock = threading.Lock()

    def tell(message: Any) -> None:
        # `send` would build a new pickler, with all of torch's reducers, for each announcement.
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with lock:
            connection.send_bytes(data)

    gate = None
    if setup.distributed:
        from seqcheck.ranks.collective_hooks import CollectiveHooks

        _join(connection, rank, setup.world_size)
        gate = CollectiveHooks(tell)
    else:
        tell((rank, None))
        connection.recv()
    tell("ready")
    while True:
        case = connection.recv()
        try:
            _announce(log, setup, case)
            observation = driver.observe(case, rank)
        except CannotCheck as error:
            tell(error)
            continue
        observation.collectives = gate.reset() if gate else 0
        with suppress(OSError):
            sys.stdout.flush()
        tell(observation)


def _announce(log: int, setup: RankSetup, case: Case) -> None:
    try:
        if os.fstat(log).st_size > LOG_KEPT:
            os.ftruncate(log, 0)
        os.write(log, f"== {case.key}\n".encode())
    except OSError as error:
        raise SetupFailed(f"Cannot write {setup.log}: {error.strerror}.") from None


def _seed(rank: int) -> None:
    """Real ranks start with different random states. Forks share one, which would hide faults."""
    random.seed(rank)
    np.random.seed(rank)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(rank)


def _join(connection: Connection, rank: int, world_size: int) -> None:
    import torch
    import torch.distributed as dist

    # Left to itself, the store would listen on every interface.
    own = (channel.own_address(connection), 0)
    listener = socket.create_server(own, backlog=1024) if rank == 0 else None
    connection.send((rank, listener.getsockname()[:2] if listener else None))
    address, port = connection.recv()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    # torchrun has set these, and on several nodes they differ from the above.
    local_rank = int(os.environ.setdefault("LOCAL_RANK", str(rank)))
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(world_size))
    if not device.on_cpu():
        torch.cuda.set_device(local_rank)
    store = dist.TCPStore(
        address,
        port,
        world_size,
        is_master=rank == 0,
        timeout=timedelta(minutes=10),
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )
    dist.init_process_group(device.backend(), store=store, rank=rank, world_size=world_size)
