"""The main loop of one forked rank: join the process group, then run cases until it is killed."""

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

LOG_RESET_SIZE = 4 << 20
"""A log that has grown past this many bytes is emptied before the next case."""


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


def run_rank(load: Callable[[], Driver], setup: RankSetup) -> None:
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

    def send(message: Any) -> None:
        # `connection.send` would build a pickler, with all of torch's reducers, for each message.
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with lock:
            connection.send_bytes(data)

    hooks = None
    if setup.distributed:
        from seqcheck.ranks.collective_hooks import CollectiveHooks

        _init_process_group(connection, rank, setup.world_size)
        hooks = CollectiveHooks(send)
    else:
        send((rank, None))
        connection.recv()
    send("ready")
    while True:
        case = connection.recv()
        try:
            _log_case(log, setup, case)
            observation = driver.observe(case, rank)
        except CannotCheck as error:
            send(error)
            continue
        observation.collectives = hooks.reset() if hooks else 0
        with suppress(OSError):
            sys.stdout.flush()
        send(observation)


def _log_case(log: int, setup: RankSetup, case: Case) -> None:
    try:
        if os.fstat(log).st_size > LOG_RESET_SIZE:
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


def _init_process_group(connection: Connection, rank: int, world_size: int) -> None:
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
