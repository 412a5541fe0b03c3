"""A fork of the controller. It starts in milliseconds, and holds objects that have no address."""

import faulthandler
import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from multiprocessing.pool import Pool
from pathlib import Path
from threading import Thread

from seqcheck.processes import lifetime
from seqcheck.targets.user.constants import reachable

_EXIT_SECONDS = 10


def holds_threads(code: object) -> bool:
    """Whether it refers to a thread or a pool, for which it would wait for ever in a fork."""
    values = reachable(code) if lifetime.other_threads() else []
    return any(isinstance(value, Thread | Executor | Pool) for value in values)


class ForkedProcess:
    def __init__(self, run: Callable[[], object], log: Path, variables: Mapping[str, str]) -> None:
        def start() -> None:
            _detach(log)
            os.environ.update(variables)
            run()

        self.pid = lifetime.fork(start)
        self._code: int | None = None

    def poll(self) -> int | None:
        """Its exit code, if it has ended."""
        if self._code is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # The user's program ignores SIGCHLD, so the code is lost.
                pid, status = self.pid, 0
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code

    def end(self) -> None:
        """Ask it to kill its descendants and exit, and wait until it has."""
        deadline = time.monotonic() + _EXIT_SECONDS
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
        while self.poll() is None:
            if time.monotonic() > deadline:
                lifetime.kill_tree(self.pid)
            time.sleep(0.002)


def _detach(log: Path) -> None:
    """Let go of the controller's terminal, and of settings that would change what a target does."""
    # Collecting the controller's garbage here would run its finalizers, and remove its files.
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    faulthandler.disable()  # Under pytest, it writes to a copy of the terminal's descriptor.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("ignore")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
