"""The life of one forked rank: join the world, then observe cases until told to stop."""

import faulthandler
import os
import pickle
import random
import signal
import socket
import sys
import threading
from datetime import timedelta
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import numpy as np

from seqcheck.errors import CannotCheck
from seqcheck.targets.driver import Driver

LOOPBACK = "127.0.0.1"


def log_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.log"


def stack_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.stack"


def serve(driver: Driver, folder: Path, rank: int, world_size: int, distributed: bool) -> None:
    log = os.open(log_path(folder, rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    stacks = os.open(stack_path(folder, rank), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
    _seed(rank)
    connection = Client(str(folder / "socket"))
    lock = threading.Lock()

    def tell(message: Any) -> None:
        # `send` would build a new pickler, with all of torch's reducers, for each announcement.
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with lock:
            connection.send_bytes(data)

    gate = None
    if distributed:
        from seqcheck.ranks.gate import Gate

        _join(connection, rank, world_size)
        gate = Gate(tell)
    else:
        tell((rank, 0))
        connection.recv()
    tell("ready")
    while True:
        case = connection.recv()
        os.ftruncate(log, 0)
        try:
            observation = driver.observe(case, rank)
        except CannotCheck as error:
            tell(error)
            continue
        observation.collectives = gate.reset() if gate else 0
        sys.stdout.flush()
        tell(observation)


def _seed(rank: int) -> None:
    """Real ranks start with different random states. Forks share one, which would hide faults."""
    random.seed(rank)
    np.random.seed(rank)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(rank)


def _join(connection: Connection, rank: int, world_size: int) -> None:
    import torch.distributed as dist

    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0), backlog=1024) if rank == 0 else None
    connection.send((rank, listener.getsockname()[1] if listener else 0))
    port = connection.recv()
    sizes = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
    }
    os.environ.update(
        {name: str(n) for name, n in sizes.items()}, MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port)
    )
    store = dist.TCPStore(
        LOOPBACK,
        port,
        world_size,
        is_master=rank == 0,
        timeout=timedelta(minutes=10),
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
