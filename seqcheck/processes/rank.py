"""The main loop of one forked rank: join the process group, then run cases until it is killed."""

import faulthandler
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from seqcheck.core import secrets
from seqcheck.core.case import Case
from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.core.observation import Crash, Observation
from seqcheck.processes import channel
from seqcheck.processes.lifetime import flush_output
from seqcheck.stand_ins import device
from seqcheck.stand_ins.gpu.patching import report_uses
from seqcheck.targets.driver import Driver, seed_globally
from seqcheck.targets.stopwatch import Stopwatch, counted
from seqcheck.targets.user.probes import Probe

if TYPE_CHECKING:
    from seqcheck.processes.collective_hooks import CollectiveHooks

LOG_RESET_SIZE = 4 << 20
"""A log that has grown past this many bytes is emptied before the next case."""
CASE_HEADING = "== "
_FEW_RANKS = 8


class Probing(NamedTuple):
    """A message that the driver is about to call a collator, to learn its conventions."""

    case: Case


class Called(NamedTuple):
    """A message that a stand-in has been called."""

    description: str


@dataclass(frozen=True)
class RankSetup:
    rank: int
    world_size: int
    distributed: bool
    scratch: Path
    logs: Path | None
    """The folder in which the rank's log is kept, once the secrets in it are masked."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def log(self) -> Path:
        return self.scratch / f"rank-{self.rank}.log"

    def keep_log(self, start: int, *, has_ended: bool) -> int:
        """Copy the log from byte `start`, and return where the next copy starts.

        While the rank runs, a last line that is not whole is left, since it may end in a secret.
        """
        size = self.log.stat().st_size
        if self.logs is None or size == start:
            return start
        with self.log.open("rb") as file:
            start = file.seek(start if start < size else 0)  # The log may have been emptied.
            new = file.read()
        new = new if has_ended else new[: new.rfind(b"\n") + 1]
        kept = self.logs / self.log.name
        with kept.open("a" if kept.stat().st_size <= LOG_RESET_SIZE else "w") as file:
            file.write(secrets.masker()(new.decode(errors="replace")))
        return start + len(new)

    @property
    def stack(self) -> Path:
        return self.scratch / f"rank-{self.rank}.stack"


def run_rank(
    driver: Driver | None, build: Callable[[Probe], Driver], setup: RankSetup, controller: str
) -> None:
    """Run the controller's cases on the driver.

    With no driver, the first request is to `build` one. That imports or calls the target, so the
    controller watches it as it does a case.
    """
    log = _redirect_output(setup)
    connection = channel.connect(controller)
    rank = setup.rank
    pid = os.getpid()
    # torchrun has set this, and on several nodes it differs from the rank.
    local_rank = int(os.environ.setdefault("LOCAL_RANK", str(rank))) if setup.distributed else None
    device.take_gpu(local_rank)
    _seed(rank)
    lock = threading.Lock()

    def send(message: Any) -> None:
        if os.getpid() != pid:  # This is a process that the target forked.
            return
        # `connection.send` would build a pickler, with all of torch's reducers, for each message.
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with lock:
            connection.send_bytes(data)

    def exit_if_forked() -> None:
        if os.getpid() != pid:
            os._exit(0)

    def probe(case: Case, observe: Callable[[], Observation]) -> Observation:
        if case.key in fatal:
            return Observation(crash=fatal[case.key])
        setup.stopwatch.set(0, running=False)
        send(Probing(case))
        observation = observe()
        exit_if_forked()
        return observation

    join = _meet_peers(connection, setup, send, is_local=os.path.isabs(controller))
    hooks = join() if driver else None
    send("ready")
    report_uses(lambda description: send(Called(description)))
    while True:
        request = connection.recv()
        answer: Any
        try:
            # Among several ranks, seqcheck's own code may be waiting for a peer that hangs.
            with setup.stopwatch.timing(), counted(setup.distributed and driver is not None):
                if driver is None:
                    fatal: dict[str, Crash] = request
                    driver = build(probe)
                    answer = driver.spec
                    hooks = join()
                    _seed(rank)
                else:
                    case, played_rank = request
                    _log_case(log, setup, case)
                    answer = driver.observe(case, played_rank)
                    answer.on_gpu |= bool(hooks and hooks.on_gpu)
                    answer.collectives = hooks.reset() if hooks else 0
        except CannotCheck as error:
            answer = error
        except Exception:
            if setup.distributed:  # It may have lost a peer, which the controller will name.
                raise
            answer = SetupFailed(f"seqcheck could not run the target.\n{traceback.format_exc(-3)}")
        exit_if_forked()
        flush_output()
        send(answer)


def _redirect_output(setup: RankSetup) -> int:
    """Send prints to the rank's log, and stacks to their own file. Return the log."""
    log = os.open(setup.log, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    stacks = os.open(setup.stack, os.O_WRONLY)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
    import resource  # Windows has none, and must get as far as being told that it cannot fork.

    # Shrinking a segfault would otherwise write dozens of core files.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return os.dup(log)


def _log_case(log: int, setup: RankSetup, case: Case) -> None:
    try:
        if os.fstat(log).st_size > LOG_RESET_SIZE:
            os.ftruncate(log, 0)
        os.write(log, f"{CASE_HEADING}{case.key}\n".encode())
    except OSError as error:
        raise SetupFailed(f"Cannot write {setup.log}: {error.strerror}.") from None


def _seed(rank: int) -> None:
    """Seed each rank differently, as real ranks are. The state that forks share hides faults."""
    seed_globally(rank)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _meet_peers(
    connection: Connection, setup: RankSetup, send: Callable[[Any], None], *, is_local: bool
) -> Callable[[], "CollectiveHooks | None"]:
    """Learn where the ranks meet. Return a call that joins them, once the target is loaded."""
    rank = setup.rank
    world_size = setup.world_size
    listener = None
    file = setup.scratch / "store"
    if setup.distributed and rank == 0:
        file.unlink(missing_ok=True)
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((channel.own_address(connection), 0), backlog=1024)
    connection.send(rank)
    if rank == 0:
        connection.send(listener and listener.getsockname()[:2])
    place = connection.recv()

    def join() -> "CollectiveHooks":
        import torch.distributed as dist

        from seqcheck.processes.collective_hooks import CollectiveHooks

        address, port = place
        os.environ.update(
            RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_ADDR=address, MASTER_PORT=str(port)
        )
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(world_size))
        if world_size > _FEW_RANKS:
            # gloo then connects two ranks only when they first talk, and most pairs never do.
            os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
        if world_size > _FEW_RANKS and is_local:
            # Each client of a TCPStore asks DNS for a name, and a burst of those waits 5 s.
            store = dist.FileStore(str(file), world_size)
        else:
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
        return CollectiveHooks(send)

    return join if setup.distributed else lambda: None
